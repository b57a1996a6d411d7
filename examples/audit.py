"""From a finding to its cause and a fix, on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence).

A fifth of the training labels are made wrong, and 100 validation images are copied into the training set with
a little noise. Shirts and T-shirts are hard to tell apart as they are. `default_callbacks()` names all three.
Then the flagged samples are dropped, and a paired test shows that the model that trains on the rest is
better.

    python examples/audit.py [--data-dir data] [--log-dir runs/audit]
"""

import argparse
import logging
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import FashionMNIST

import lightning_xai as xai


class Garments(TensorDataset):
    classes = (
        "T-shirt",
        "trousers",
        "pullover",
        "dress",
        "coat",
        "sandal",
        "shirt",
        "sneaker",
        "bag",
        "boot",
    )


class GarmentClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 49, 128), nn.ReLU(), nn.Linear(128, 10)),
        )

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-3)


def load(folder, train, count):
    data = FashionMNIST(folder, train, download=True)
    return Garments(data.data[:count, None] / 255, data.targets[:count].clone())


def plant(training, validation):
    """Return a training set with wrong labels and leaks, and the indices of the wrong labels."""
    random = torch.Generator().manual_seed(0)
    images, labels = (one.clone() for one in training.tensors)
    wrong = 100 + torch.randperm(len(labels) - 100, generator=random)[: len(labels) // 5]
    labels[wrong] = (labels[wrong] + torch.randint(1, 10, wrong.shape, generator=random)) % 10
    copies, labels[:100] = validation[:100]
    images[:100] = (copies + 0.02 * torch.randn(copies.shape, generator=random)).clamp(0, 1)
    return Garments(images, labels), set(wrong.tolist())


def train(name, training, validation, log_dir):
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        max_epochs=10,
        devices=1,
        callbacks=xai.default_callbacks(),
        logger=TensorBoardLogger(log_dir, name, default_hp_metric=False),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    print(f"\n{name}")
    trainer.fit(GarmentClassifier(), DataLoader(training, 64, shuffle=True), DataLoader(validation, 250))
    return trainer.log_dir


def right(log_dir):
    rows = xai.load_run(log_dir).ledger("val").to_pandas()
    return rows["prediction"] == rows["label"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--log-dir", default="runs/audit")
    arguments = parser.parse_args()
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")

    clean, validation = load(arguments.data_dir, True, 12_000), load(arguments.data_dir, False, 3000)
    faulty, planted = plant(clean, validation)
    train("control", clean, validation, arguments.log_dir)
    before = train("faulty", faulty, validation, arguments.log_dir)

    suspects = set(xai.functional.suspect_labels(before, "train")["id"].to_pylist())
    leaks = xai.functional.find_duplicates(before).to_pandas().query("stage == 'val'")
    print(
        f"\nIts {len(suspects):,} suspects hold {len(suspects & planted):,} of the {len(planted):,} wrong "
        "labels."
    )
    print(f"Its {len(leaks)} leaks hold {(leaks['id'] < 100).sum()} of the 100 copies.")

    kept = sorted(set(range(len(faulty))) - suspects - set(leaks["twin_id"]))
    after = train("cleaned", Subset(faulty, kept), validation, arguments.log_dir)
    old, new = right(before).drop(leaks["id"]), right(after).drop(leaks["id"])
    paired = xai.functional.paired_errors(old, new)
    print(
        f"\nOn the {len(old):,} images that had not leaked, accuracy rose from {old.mean():.1%} to "
        f"{new.mean():.1%}:"
    )
    print(f"{paired.only_b} became right and {paired.only_a} wrong (p = {paired.p_value:.2g}).")
