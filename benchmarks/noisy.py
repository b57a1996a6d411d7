"""Data sets with planted wrong labels, and small networks for them."""

import re
import zlib
from dataclasses import dataclass
from functools import partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as nnf
from robust import garments, network
from sklearn.datasets import load_digits
from tables import census
from torch import nn

SIMILAR = {
    "garments": {0: 6, 6: 0, 2: 4, 4: 2, 7: 9, 9: 7, 5: 7},
    "digits": {1: 7, 7: 1, 3: 8, 8: 3, 4: 9, 9: 4},
}


@dataclass(frozen=True)
class Data:
    name: str
    inputs: torch.Tensor
    labels: torch.Tensor
    network: object
    epochs: int = 10


class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return nnf.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-3)


def _layers(width, classes):
    return nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, classes))


def _bag_of_words():
    bag = nn.EmbeddingBag(2**13, 16, padding_idx=0)
    nn.init.normal_(bag.weight, std=0.1)
    return nn.Sequential(bag, nn.Linear(16, 2))


def data_sets(folder, start=0):
    """Yield images, texts and two tables. `start` picks other images."""
    images, labels = (one[start : start + 12_000].cpu() for one in garments(True, list(range(10))))
    yield Data("garments", images, labels, partial(network, "CNN", 10))
    sides = [(folder / f"rt-polarity.{side}").read_text("latin-1").splitlines() for side in ("neg", "pos")]
    words = [
        torch.tensor([1 + zlib.crc32(word.encode()) % 8191 for word in re.findall(r"\w+", line)])
        for line in sides[0] + sides[1]
    ]
    tokens = nn.utils.rnn.pad_sequence(words, batch_first=True)
    yield Data("film reviews", tokens, torch.arange(len(words)) // len(sides[0]), _bag_of_words, 5)
    table = census(folder / "adult.data.gz")
    rows = torch.tensor(table.model[0].transform(table.background), dtype=torch.float32)
    rich = torch.tensor(table.model.predict(table.background))  # labels that the features decide, one in five
    kept = (rich == 0) | (torch.arange(len(rich)) % 4 == 0)
    yield Data("Adult", rows[kept], rich[kept], partial(_layers, rows.shape[1], 2))
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    yield Data("digits", pixels.float() / 16, digits, partial(_layers, 64, 10), 30)


def corrupted(data, share, similar, seed):
    """Return labels of which a share is wrong: any other class, or a similar one."""
    random, labels = np.random.default_rng(seed), data.labels.numpy().copy()
    classes, pairs = labels.max() + 1, SIMILAR[data.name] if similar else {}
    pool = np.flatnonzero(np.isin(labels, list(pairs))) if similar else np.arange(len(labels))
    rows = random.permutation(pool)[: round(share * len(pool))]
    labels[rows] = (
        [pairs[one] for one in labels[rows]]
        if similar
        else (labels[rows] + random.integers(1, classes, len(rows))) % classes
    )
    return torch.tensor(labels)
