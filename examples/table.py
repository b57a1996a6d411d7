"""Train a network on a table, and follow its LIME weights, SHAP values and anchors, in the table's own units.

python examples/table.py                     # scikit-learn's breast cancer data
python examples/table.py --adult adult.data  # UCI Adult (Becker and Kohavi, CC BY 4.0)
"""

import argparse

import lightning as L
import pandas as pd
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai

ADULT = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country income"
)


def read(adult):
    """Return the features, and each row's class by name."""
    if adult is None:
        data = load_breast_cancer(as_frame=True)
        return data.data.filter(like="worst"), pd.Series(data.target_names[data.target])
    frame = pd.read_csv(adult, names=ADULT.split(), skipinitialspace=True)
    return frame.drop(columns=["fnlwgt", "education-num", "income"]), frame["income"]


class TableClassifier(L.LightningModule):
    def __init__(self, columns):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(columns, 50), nn.ReLU(), nn.Linear(50, 50), nn.ReLU(), nn.Linear(50, 2)
        )

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--adult")
    parser.add_argument("--log-dir", default="runs/table")
    arguments = parser.parse_args()

    L.seed_everything(0)
    features, classes = read(arguments.adult)
    labels, class_names = pd.factorize(classes, sort=True)
    encoded = pd.get_dummies(features).astype(float)
    numeric = encoded.columns.isin(features.columns)
    mean, std = encoded.mean().where(numeric, 0), encoded.std().where(numeric, 1)
    rows = torch.tensor(((encoded - mean) / std).to_numpy(), dtype=torch.float32)
    data, order = TensorDataset(rows, torch.tensor(labels)), torch.randperm(len(rows))
    training, validation = (TensorDataset(*data[part]) for part in order.split(len(rows) * 4 // 5))

    masker = xai.TabularMasker(
        training.tensors[0],
        feature_names=list(encoded),
        one_hot={name: list(pd.get_dummies(features[[name]])) for name in features if name not in encoded},
        normalize=(mean, std),
    )
    trainer = L.Trainer(
        max_epochs=4,
        devices=1,
        logger=TensorBoardLogger(arguments.log_dir, "", default_hp_metric=False),
        callbacks=[
            xai.Recorder(class_names=class_names, masker=masker, probes=16),
            xai.LIME(),
            xai.SHAP(target=1),
            xai.Anchors(),
        ],
    )
    trainer.fit(
        TableClassifier(rows.shape[1]), DataLoader(training, 64, shuffle=True), DataLoader(validation, 512)
    )

    last = xai.load_run(trainer.log_dir).last()
    weights = {row["id"]: row["strongest"] for row in last.table("lime/val/probes").to_pylist()}
    for row in last.table("anchors/val/rules").to_pylist():
        print(f"\nRow {row['id']} is {row['label']}\n  LIME: {weights[row['id']]}\n  {row['rule']}")
        print(f"  precision {row['precision']:.1%} on {row['samples']} rows, coverage {row['coverage']:.1%}")
    print(f"\nTo see more:  tensorboard --logdir {arguments.log_dir}")
