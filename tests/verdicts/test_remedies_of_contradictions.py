"""What a module does out of our sight contradicts our figures, until the Recorder is told about it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import column, trainer
from sklearn.preprocessing import MinMaxScaler, PowerTransformer, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy

import lightning_xai as xai

RANDOM = np.random.default_rng(12)
SPECIES = RANDOM.integers(4, size=150)
SCORES = (RANDOM.normal(size=(150, 4)) + 1.3 * np.eye(4)[SPECIES]).astype("f4")
WEIGHTS = np.array([0.1, 0.15, 0.7, 0.05])
FAULTY = RANDOM.integers(2, size=150)
SCORE = (RANDOM.normal(size=(150, 1)) + 1.6 * FAULTY[:, None] - 0.8).astype("f4")
PRICES = RANDOM.lognormal([5, 2], [0.4, 0.3], size=(150, 2))
NOISE = RANDOM.normal(0, [0.1, 0.2], size=(150, 2))
PLACES = ["in the step", "at the end of the epoch"]


class Reporting(L.LightningModule):
    """It returns its inputs, and logs `metric(outputs, labels)`, which it computes in NumPy, as `name`."""

    def __init__(self, loss, name, metric, place=PLACES[1]):
        super().__init__()
        self.shift, self.seen = nn.Parameter(torch.zeros(())), []
        self.loss, self.name, self.metric, self.place = loss, name, metric, place

    def forward(self, inputs):
        return inputs + self.shift

    def report(self, outputs, labels):
        self.log(self.name, float(self.metric(outputs.cpu().numpy(), labels.cpu().numpy())))

    def validation_step(self, batch):
        outputs = self(batch[0])
        self.log("val_loss", self.loss(outputs, batch[1]))
        if self.place == PLACES[0]:
            self.report(outputs, batch[1])
        else:
            self.seen.append((outputs, batch[1]))

    def on_validation_epoch_end(self):
        if self.seen:
            self.report(*map(torch.cat, zip(*self.seen, strict=True)))
        self.seen = []


def validated(module, outputs, labels, devices=1, **options):
    data = DataLoader(TensorDataset(torch.as_tensor(outputs), torch.as_tensor(labels)), 40)
    validating = trainer(xai.Recorder(**options), logger=False, devices=devices)
    validating.validate(module, data, verbose=False)
    return {name: float(value) for name, value in validating.callback_metrics.items()}


def assert_remedied(module, data, figure, expected, **remedy):
    """Check the contradiction and the remedy that it names, and return the ledger with that remedy."""
    before = validated(module, *data)
    assert before["recorder/val/verified"] == 0
    assert before[f"recorder/val/{figure}"] != pytest.approx(expected, rel=0.02)
    gate = xai.Gate(f"recorder/val/{figure}", min=0)
    with pytest.raises(xai.GateFailed):
        trainer(gate, logger=False).validate(
            module, DataLoader(TensorDataset(*map(torch.as_tensor, data)), 40), verbose=False
        )
    assert module.name in gate.verdict.reason and f"Recorder({next(iter(remedy))}=" in gate.verdict.reason
    after = validated(module, *data, **remedy)
    assert after["recorder/val/verified"] == 1
    assert [after[module.name], after[f"recorder/val/{figure}"]] == pytest.approx([expected] * 2, rel=1e-4)
    return xai.load_run(".").last().ledger()


def with_prior(scores):
    return (np.exp(scores) * WEIGHTS).argmax(1)


def binary_loss(outputs, labels):
    return F.binary_cross_entropy_with_logits(outputs.squeeze(1), labels.float())


def above(cut):
    return lambda scores: 1 / (1 + np.exp(-scores[:, 0])) > cut


def accuracy_of(decide):
    return lambda scores, labels: np.mean(decide(scores) == labels)


DECISIONS = {
    "a prior": (F.cross_entropy, (SCORES, SPECIES), with_prior, {"prior": WEIGHTS}),
    "a prior that does not sum to 1": (
        F.cross_entropy,
        (SCORES, SPECIES),
        with_prior,
        {"prior": [2, 3, 14, 1]},
    ),
    "a threshold": (binary_loss, (SCORE, FAULTY), above(0.85), {"threshold": 0.85}),
    "a prior on one logit": (binary_loss, (SCORE, FAULTY), above(0.85), {"prior": [0.85, 0.15]}),
    "a threshold on two logits": (
        F.cross_entropy,
        (np.hstack([-SCORE, SCORE]) / 2, FAULTY),
        lambda scores: above(0.85)(np.diff(scores)),
        {"threshold": 0.85},
    ),
}


@pytest.mark.parametrize(
    ("name", "place"),
    [*((name, PLACES[1]) for name in DECISIONS), ("a prior", PLACES[0]), ("a threshold", PLACES[0])],
)
def test_a_decision_out_of_sight_is_contradicted_until_it_is_declared(name, place):
    loss, data, decide, remedy = DECISIONS[name]
    module = Reporting(loss, "val_accuracy", accuracy_of(decide), place)
    ledger = assert_remedied(module, data, "accuracy", accuracy_of(decide)(*data), **remedy)
    assert ledger["prediction"].to_pylist() == decide(data[0]).tolist()


def by_scaler(kind):
    scaler = kind().fit(PRICES)
    return scaler.transform(PRICES), scaler.inverse_transform, scaler


def by_pair(mean, std):
    return (PRICES - mean) / std, lambda values: values * std + mean, (mean, std)


# Each gives the scaled labels, the module's way back, and what the Recorder is told.
SCALINGS = {
    "one pair": lambda: by_pair(80, 45.0),
    "a pair for each output": lambda: by_pair(PRICES.mean(0), PRICES.std(0)),
    "a standard scaler": lambda: by_scaler(StandardScaler),
    "a min-max scaler": lambda: by_scaler(MinMaxScaler),
    "a power transform": lambda: by_scaler(PowerTransformer),
    "a function": lambda: (np.log1p(PRICES), np.expm1, torch.expm1),
}


@pytest.mark.parametrize(
    ("name", "place"),
    [*((name, PLACES[1]) for name in SCALINGS), ("a standard scaler", PLACES[0]), ("a function", PLACES[0])],
)
def test_an_unscaling_out_of_sight_is_contradicted_until_it_is_declared(name, place):
    scaled, restore, unscale = SCALINGS[name]()
    module = Reporting(
        F.mse_loss, "val_mae", lambda own, true: abs(restore(own) - restore(true)).mean(), place
    )
    errors = abs(restore(scaled + NOISE) - PRICES)
    data = (scaled + NOISE).astype("f4"), scaled.astype("f4")
    ledger = assert_remedied(module, data, "mae", errors.mean(), unscale=unscale)
    assert column(ledger, "outputs/label") == pytest.approx(PRICES, rel=1e-4)
    assert column(ledger, "loss") == pytest.approx(errors.mean(1), abs=1e-3)


TASKS = {
    "classes": (F.cross_entropy, SCORES, SPECIES),
    "binary": (binary_loss, SCORE, FAULTY),
    "values": (F.mse_loss, NOISE.astype("f4"), PRICES.astype("f4")),
}


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("classes", {"prior": [1, 0, 1, 1]}, "`prior` must be a positive weight for each class"),
        ("classes", {"prior": [1, np.nan, 1, 1]}, "`prior` must be a positive weight for each class"),
        ("classes", {"prior": "balanced"}, "`prior` must be a positive weight for each class"),
        ("classes", {"prior": [1, 2, 3]}, "`prior` needs a weight for each of the 4 classes, got 3"),
        ("classes", {"threshold": 0.3}, "`threshold` is for binary.* has 4 classes"),
        ("classes", {"unscale": (0, 2)}, "`unscale` is for regression, and this is classification"),
        ("binary", {"threshold": 85}, "`threshold` must be a probability between 0 and 1.* got 85"),
        ("binary", {"threshold": [0.2, 0.4]}, "`threshold` must be one number"),
        ("binary", {"threshold": np.nan}, "`threshold` must be one number"),
        (
            "values",
            {"prior": [1, 2]},
            "`prior` is for classification and segmentation, and this is regression",
        ),
        ("values", {"unscale": 45.0}, r"`unscale` must be a \(mean, std\) pair.* got 45"),
        ("values", {"unscale": (5, 0)}, "a finite std other than 0"),
        ("values", {"unscale": (np.nan, 1)}, "a finite mean"),
        ("values", {"unscale": (1, 2, 3)}, r"`unscale` must be a \(mean, std\) pair"),
        ("values", {"unscale": ([1, 2, 3], [1, 2, 3])}, "one for each of the 2 outputs; got 3 and 3"),
        ("values", {"unscale": lambda values: values.sum(1)}, "`unscale` must keep the shape"),
        ("values", {"unscale": StandardScaler()}, "not fitted"),
    ],
)
def test_a_bad_value_is_refused_with_what_is_expected(task, options, message):
    loss, *data = TASKS[task]
    with pytest.raises((TypeError, ValueError), match=message):
        validated(Reporting(loss, "unrelated", lambda *_: 0), *data, **options)


class WithMetricObject(Reporting):
    def __init__(self):
        super().__init__(binary_loss, "val_accuracy", BinaryAccuracy())

    def validation_step(self, batch):
        self.metric.update(self(batch[0])[:, 0].sigmoid(), batch[1])
        self.log(self.name, self.metric)


def run_on_two_ranks():
    """Validate each module, and write what this rank has got."""

    def by_hand(cut, place):
        return Reporting(binary_loss, "val_accuracy", accuracy_of(above(cut)), place)

    runs = {
        "by hand": (by_hand(0.5, PLACES[0]), {}),
        "object": (WithMetricObject(), {}),
        "late threshold": (by_hand(0.85, PLACES[1]), {}),
        "declared": (by_hand(0.85, PLACES[1]), {"threshold": 0.85}),
    }
    found = {name: validated(module, SCORE, FAULTY, 2, **options) for name, (module, options) in runs.items()}
    Path(f"rank_{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads can abort an interpreter that shuts down under them


@pytest.mark.slow
@pytest.mark.xdist_group("distributed")
def test_both_ranks_reach_the_same_outcome():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with Path("job.log").open("w") as log:  # Lightning starts the second rank, and picks a free local port
        job = subprocess.Popen(
            [sys.executable, __file__], env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        assert job.wait(180) == 0, Path("job.log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    usual, late = (above(cut)(SCORE) == FAULTY for cut in (0.5, 0.85))
    assert abs(usual[::2].mean() - usual.mean()) > 0.005  # a rank's share is not the whole
    for rank in (0, 1):
        found = json.loads(Path(f"rank_{rank}.json").read_text())
        expected = {
            "by hand": [1, usual.mean(), usual[rank::2].mean()],
            "object": [1, usual.mean(), usual.mean()],
            "late threshold": [0, usual.mean(), late[rank::2].mean()],
            "declared": [1, late.mean(), late[rank::2].mean()],
        }
        for name, values in expected.items():
            keys = "recorder/val/verified", "recorder/val/accuracy", "val_accuracy"
            assert [found[name][key] for key in keys] == pytest.approx(values), (rank, name)


if __name__ == "__main__":
    run_on_two_ranks()
