"""A network predicts how far diabetes has progressed after a year, and the callbacks show where it errs.

The 442 patients are those of Efron, Hastie, Johnstone and Tibshirani (2004), which scikit-learn ships.

    python examples/regression.py [--log-dir runs/regression]
"""

import argparse
import logging
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, StackDataset, random_split

import lightning_xai as xai


class Progression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, rows):
        return 150 + 80 * self.net(rows)[:, 0]

    def training_step(self, batch):
        return F.mse_loss(self(batch["features"]), batch["target"])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=len(batch["target"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log-dir", default="runs/regression")
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    L.seed_everything(0, verbose=False)
    patients = load_diabetes(scaled=False)
    rows, progression = torch.tensor(patients.data).float(), torch.tensor(patients.target).float()
    mean, std = rows.mean(0), rows.std(0)
    data = StackDataset(features=(rows - mean) / std, target=progression, age=rows[:, 0], bmi=rows[:, 2])
    training, validation = random_split(data, [262, 180])
    masker = xai.TabularMasker(feature_names=patients.feature_names, categorical=["sex"])
    callbacks = [
        *xai.default_callbacks(attributes=["age", "bmi"], masker=masker, normalize=(mean, std), probes=8),
        xai.SliceMetrics([{"age": [40, 60]}, "bmi"], name="patients", every_n_epochs=5),
        xai.LIME(every_n_epochs=5),
        xai.Anchors(tolerance=50, every_n_epochs=15),
    ]
    logger = TensorBoardLogger(parser.parse_args().log_dir, "", default_hp_metric=False)
    trainer = L.Trainer(
        max_epochs=15,
        devices=1,
        callbacks=callbacks,
        logger=logger,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Progression(), DataLoader(training, 16, shuffle=True), DataLoader(validation, 64))
