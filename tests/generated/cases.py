"""What a generator draws from, and what it returns."""

import random
from dataclasses import dataclass

import lightning as L
import numpy as np
from torch.utils.data import DataLoader

HIDDEN_SHARE = 0.07


class Recipe(dict):
    """Draws the pieces of a step, and remembers them by name."""

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)

    def pick(self, name, options):
        """An option that is listed twice is twice as likely."""
        self[name] = self.random.choice(list(options))
        return self[name]

    def chance(self, name, probability):
        self[name] = self.random.random() < probability
        return self[name]


@dataclass
class Case:
    recipe: Recipe
    module: L.LightningModule
    loader: DataLoader
    logged_name: str
    logged_truth: float  # what the module should log, which need not be pooled
    scalar: str  # the Recorder's name for the metric
    truth: float
    column: str  # of the ledger
    sample_truths: dict  # by id, without the samples that the step leaves out


def averaged(pooling, batches, value):
    """Return what a module logs, given the ids in each batch and `value(ids)`."""
    ids = [index for batch in batches for index in batch]
    if pooling == "pooled":
        return float(value(ids))
    if pooling == "mean over samples":
        return float(np.mean([value([index]) for index in ids]))
    weights = [len(batch) for batch in batches] if pooling == "weighted mean over batches" else None
    return float(np.average([value(batch) for batch in batches], weights=weights))
