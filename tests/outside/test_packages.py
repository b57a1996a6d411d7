"""Unedited modules of other packages give their own accuracy under `default_callbacks()`."""

import lightning as L
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from kit import QUIET, images, loader, network
from lightly.utils.benchmarking import KNNClassifier, LinearClassifier
from pytorch_tabular import TabularModel, config, models
from torch.utils.data import DataLoader, StackDataset
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset, LightningNodeData
from torchgeo.trainers import ClassificationTask
from torchmetrics import Accuracy

import lightning_xai as xai


def fit(package, module, *data, **options):
    trainer = package.Trainer(callbacks=xai.default_callbacks(**options), max_epochs=2, logger=False, **QUIET)
    trainer.fit(module, *data)
    return trainer.callback_metrics, xai.load_run(".").last()


@pytest.mark.parametrize(
    ("task", "loss", "classes"), [("multiclass", "ce", 3), ("multiclass", "focal", 3), ("binary", "bce", 2)]
)
def test_torchgeo(task, loss, classes):
    pixels, labels = images(66, classes, size=(32, 32))
    data = DataLoader(StackDataset(image=pixels, label=labels), 16)
    module = ClassificationTask(
        "resnet18", task=task, loss=loss, num_classes=None if task == "binary" else classes
    )
    logged, stored = fit(L, module, data, data)
    assert stored.scalars["recorder/val/accuracy"] == pytest.approx(float(logged["val_OverallAccuracy"]))
    assert {"saliency", "shortcuts"} <= set(stored.callbacks)
    assert stored.scalars["recorder/val/verified"] == 1


def test_lightlys_linear_probe():
    module = LinearClassifier(network()[:-1], 16, feature_dim=8, num_classes=3, topk=(1, 2))
    logged, stored = fit(pl, module, loader(seed=1), loader())
    assert stored.scalars["recorder/val/accuracy"] == pytest.approx(float(logged["val_top1"]))
    assert stored.scalars["saliency/val/empty_rate"] == 0
    assert stored.scalars["recorder/val/verified"] == 1


@pytest.mark.parametrize("normalize", [False, True])
def test_lightlys_nearest_neighbours(normalize):
    module = KNNClassifier(network()[:-1], 3, 5, 0.1, 0, 1, topk=(1, 2), normalize=normalize)
    trainer = pl.Trainer(callbacks=xai.default_callbacks(), logger=False, **QUIET)
    logged = trainer.validate(module, [loader(seed=1), loader()], verbose=False)[1]
    (stored,) = xai.load_run(".").passes
    assert stored.scalars["recorder/val_1/accuracy"] == pytest.approx(logged["val_knn_top1/dataloader_idx_1"])
    assert "shortcuts" in stored.callbacks
    assert stored.scalars["recorder/val_1/verified"] == 1


@pytest.mark.parametrize(
    "kind", [models.CategoryEmbeddingModelConfig, models.FTTransformerConfig, models.GANDALFConfig]
)
def test_pytorch_tabular(kind):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"n{n}": random.normal(size=400) for n in range(5)})
    frame = frame.assign(**{f"c{n}": random.choice(list("abc"), 400) for n in range(6)})
    frame["y"] = np.where(frame["n0"] + (frame["c0"] == "a") > 0.3, "yes", "no")
    model = TabularModel(
        data_config=config.DataConfig(["y"], [f"n{n}" for n in range(5)], [f"c{n}" for n in range(6)]),
        model_config=kind(task="classification"),
        optimizer_config=config.OptimizerConfig(),
        trainer_config=config.TrainerConfig(
            max_epochs=2,
            accelerator="cpu",
            checkpoints=None,
            early_stopping=None,
            progress_bar="none",
            load_best=False,
        ),
        verbose=False,
    )
    model.fit(
        frame[:300], frame[300:], callbacks=[*xai.default_callbacks(probes=2), xai.LIME(num_samples=100)]
    )
    stored = xai.load_run(model.trainer.log_dir).last()
    assert stored.scalars["recorder/val/accuracy"] == pytest.approx(
        float(model.trainer.callback_metrics["valid_accuracy"])
    )
    assert "leaves out 'categorical'" in stored.findings["lime/val/other_inputs"]
    assert stored.scalars["recorder/val/verified"] == 1


class Graphs(L.LightningModule):
    """PyG ships networks and data modules. Its examples have a LightningModule like this."""

    def __init__(self, judged):
        super().__init__()
        self.gnn, self.judged, self.accuracy = (
            gnn.GIN(4, 16, 2, 3),
            judged,
            Accuracy("multiclass", num_classes=3),
        )

    def training_step(self, data):
        return F.cross_entropy(*self.judged(self.gnn(data.x, data.edge_index), data))

    def validation_step(self, data):
        scores, labels = self.judged(self.gnn(data.x, data.edge_index), data)
        self.accuracy(scores.softmax(-1), labels)
        self.log("val_acc", self.accuracy, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def graph(nodes, labels):
    return Data(torch.randn(nodes, 4), torch.randint(nodes, (2, 3 * nodes)), y=labels)


def test_pygs_graphs():
    graphs = [graph(5 + n % 7, torch.tensor([n % 3])) for n in range(50)]
    module = Graphs(lambda out, data: (gnn.global_add_pool(out, data.batch), data.y))
    logged, stored = fit(L, module, LightningDataset(graphs, graphs, batch_size=16))
    assert stored.scalars["recorder/val/accuracy"] == pytest.approx(float(logged["val_acc"]))
    assert stored.ledger()["id"].to_pylist() == list(range(50))
    assert stored.scalars["recorder/val/verified"] == 1


def test_pygs_nodes():
    data = graph(90, torch.arange(90) % 3)
    data.train_mask, data.val_mask = torch.arange(90) < 50, torch.arange(90) >= 50
    module = Graphs(lambda out, data: (out[data.val_mask], data.y[data.val_mask]))
    logged, stored = fit(L, module, LightningNodeData(data, loader="full"))
    assert stored.scalars["recorder/val/accuracy"] == pytest.approx(float(logged["val_acc"]))
    assert stored.ledger()["id"].to_pylist() == list(range(50, 90))
    assert stored.scalars["recorder/val/verified"] == 1
