"""A model whose every answer is known, and ways to ask both judges about it."""

import json
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from kit import QUIET
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai
from lightning_xai.cli import main

ACCURACY = "recorder/val/accuracy"


class Signs(L.LightningModule):
    """Right on every row, but in the epochs `wrong`, where it is wrong on every row."""

    def __init__(self, wrong=(), lr=0.0):
        super().__init__()
        self.wrong, self.lr, self.net = wrong, lr, nn.Linear(3, 2, bias=False)
        self.point(0)

    def point(self, epoch):
        side = -1.0 if epoch in self.wrong else 1.0
        self.net.weight.data[:] = torch.tensor([[0, 0, 0], [side * (4 + epoch), 0, 0]])

    def on_train_epoch_start(self):
        self.point(self.current_epoch)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def rows(count=64, seed=0):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs[:, 0] > 0).long()


def data(*tensors):
    return DataLoader(TensorDataset(*(tensors or rows())), 32)


def make(*callbacks, folder="run", **options):
    saves = any(isinstance(one, L.pytorch.callbacks.Checkpoint) for one in callbacks)
    defaults = {"logger": False, "max_epochs": 2, "enable_checkpointing": saves, "default_root_dir": folder}
    return L.Trainer(callbacks=list(callbacks), **QUIET | defaults | options)


def failure(trainer, module=None, validation=None, **options):
    """Fit, and return why the gates have failed, or an empty text."""
    try:
        trainer.fit(module or Signs(), data(), validation or data(), **options)
    except xai.GateFailed as error:
        return str(error)
    return ""


def check(*arguments, folder="run"):
    return main(["check", folder, *map(str, arguments)])


def verdict(folder="run"):
    path = Path(folder, "xai", "verdict.json")
    return json.loads(path.read_text()) if path.exists() else {"passed": False}
