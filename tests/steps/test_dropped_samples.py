"""A `collate_fn` that drops samples does not shift the ids of those that follow."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from kit import column
from styles import validate
from torch import nn
from torch.utils.data import DataLoader, default_collate

import lightning_xai as xai

GENERATOR = torch.Generator().manual_seed(3)
X, Y = 2 * torch.randn(27, 5, generator=GENERATOR), torch.randint(4, (27,), generator=GENERATOR)
# A batch has six samples.
DROPPED = {
    "in the first batch": {0, 4},
    "in a later batch": {14},
    "in the last batch": {25},
    "in every batch": {1, 6, 17, 20, 24},
    "all but one of a batch": {6, 7, 8, 10, 11},
    "the whole first batch": set(range(6)),
    "a whole later batch": {*range(12, 18), 21},
}


class Tolerant(L.LightningModule):
    """It skips a batch of which nothing is left."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(5, 4)

    def validation_step(self, batch):
        if batch:
            self.log("val_loss", F.cross_entropy(self.net(batch["x"]), batch["y"]))


def samples():
    return [{"x": X[index], "y": Y[index], "serial": 500 + index} for index in range(len(Y))]


def without_unreadable(items):
    readable = [item for item in items if item is not None]
    return default_collate(readable) if readable else None


def without_outliers(items):
    """Drop a sample that is far larger than its batch's median, which no sample is when it is alone."""
    limit = 50 * torch.stack([item["x"].norm() for item in items]).median()
    return default_collate([item for item in items if item["x"].norm() < limit])


def assert_rows(module, stored, kept, ids):
    ledger, logits = stored.ledger(), module.net(X[kept]).detach()
    assert ledger["id"].to_pylist() == ids
    assert ledger["label"].to_pylist() == Y[kept].tolist()
    assert column(ledger, "loss") == pytest.approx(
        F.cross_entropy(logits, Y[kept], reduction="none").numpy(), 1e-4
    )
    assert stored.scalars["recorder/val/count"] == len(kept)


@pytest.mark.parametrize("where", DROPPED)
def test_ids_stay_the_indices_in_the_dataset(where):
    data = [None if index in DROPPED[where] else item for index, item in enumerate(samples())]
    module, kept = Tolerant(), sorted(set(range(len(Y))) - DROPPED[where])
    stored = validate(module, DataLoader(data, 6, collate_fn=without_unreadable))[1]
    assert_rows(module, stored, kept, kept)


def test_ids_follow_a_sampler_that_lists_its_indices():
    data, order = (
        [None if index in (23, 9) else item for index, item in enumerate(samples())],
        range(25, 0, -2),
    )
    module, kept = Tolerant(), [index for index in order if index not in (23, 9)]
    stored = validate(module, DataLoader(data, 6, sampler=list(order), collate_fn=without_unreadable))[1]
    assert_rows(module, stored, kept, kept)


@pytest.mark.parametrize("outliers", [{2}, {13}, {1, 7, 13, 19, 25}])
def test_a_drop_that_depends_on_the_batch_is_found_from_the_rows(outliers):
    data, module = samples(), Tolerant()
    for index in outliers:
        data[index]["x"] = X[index] * 1e4
    kept = sorted(set(range(len(Y))) - outliers)
    assert_rows(module, validate(module, DataLoader(data, 6, collate_fn=without_outliers))[1], kept, kept)


@pytest.mark.parametrize("outlier", [2, 13, 25])
def test_such_a_drop_needs_ids_where_the_dataset_cannot_be_loaded_again(outlier):
    class ReadOnce(list):
        def __copy__(self):
            return ReadOnce()

    data, module = ReadOnce(samples()), Tolerant()
    data[outlier]["x"] = X[outlier] * 1e4
    loader = DataLoader(data, 6, collate_fn=without_outliers)
    with pytest.raises(ValueError, match=r"`collate_fn` drops samples.*cannot tell which.*Recorder\(ids="):
        validate(module, loader)
    kept = [index for index in range(len(Y)) if index != outlier]
    stored = validate(module, loader, xai.Recorder(ids="serial"))[1]
    assert_rows(module, stored, kept, [500 + index for index in kept])
