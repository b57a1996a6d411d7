"""Gates that tell a regression from luck, and intervals on few groups."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
import torch
from kit import evaluate
from signs import ACCURACY, check, failure, make
from torch import nn

import lightning_xai as xai
from lightning_xai.records.significance import significant_changes
from lightning_xai.stats.intervals import rate

EACH = "slices/val/label=*/accuracy"
PASSING = "gates: [{metric: recorder/val/count, min: 1}]\n"
LABELS = np.arange(3000) // 300


def flipped(right, random, fall=0.0):
    """Flip 3% of the samples each way, and let class 0 fall."""
    chance = np.where(right, 0.03 / 0.85 + fall / 0.85 * (LABELS == 0), 0.03 / 0.15)
    return right ^ (random.random(len(right)) < chance)


class Pass:
    """As much of a stored pass as the test reads."""

    callbacks = {"slices": "SliceMetrics", "recorder": "Recorder"}  # noqa: RUF012
    location = ""

    def __init__(self, right, groups=None):
        keys = pa.DictionaryArray.from_arrays(LABELS.astype(np.int32), [f"label={n}" for n in range(10)])
        columns = {
            "id": np.arange(3000),
            "label": LABELS,
            "prediction": np.where(right, LABELS, 10),
            "loss": 1.0 - right,
        }
        self.rows = pa.table(
            columns | {"slices/by/label": keys} | ({} if groups is None else {"group": groups})
        )
        self.scalars = {EACH.replace("*", str(n)): right[n == LABELS].mean() for n in range(10)}
        self.scalars[ACCURACY] = right.mean()

    def ledger(self):
        return self.rows


def fails(new, *baselines):
    sides = [dict.fromkeys(one.scalars.keys() - {ACCURACY}, one) for one in (new, *baselines)]
    return min(significant_changes(sides[0], sides[1:], 0.0, drop=True).values()) <= 0.05


@pytest.mark.parametrize(("fall", "least", "most"), [(0.0, 0, 0.05), (0.08, 0.75, 1)])
def test_false_alarms_and_power(fall, least, most):
    random, outcomes = np.random.default_rng(0), []
    for _ in range(300):
        right = random.random(3000) < 0.85
        outcomes.append(fails(Pass(flipped(right, random, fall)), Pass(right)))
    assert least <= np.mean(outcomes) <= most


def test_groups_that_flip_together_are_no_more_evidence():
    random, groups, outcomes = np.random.default_rng(0), np.arange(3000) // 20, []
    for _ in range(100):
        before, after = ((random.random(150) < 0.85)[groups] for _ in range(2))
        outcomes.append([fails(Pass(after, own), Pass(before, own)) for own in (groups, None)])
    assert np.mean(outcomes, 0)[0] <= 0.05 < 0.5 < np.mean(outcomes, 0)[1]


def test_the_spread_between_seeds_counts():
    random, outcomes = np.random.default_rng(0), []
    for _ in range(200):
        ease = random.random(3000)
        new, *seeds = (Pass(ease < 0.85 + random.normal(0, 0.04, 10)[LABELS]) for _ in range(3))
        outcomes.append([fails(new, *seeds), fails(new, seeds[0])])
    assert np.mean(outcomes, 0)[0] <= 0.05 < 0.5 < np.mean(outcomes, 0)[1]


def test_two_seeds_do_not_excuse_any_drop():
    ease = np.random.default_rng(0).random(3000)
    sides = [{ACCURACY: Pass(ease < accuracy)} for accuracy in (0.87, 0.983, 0.963)]
    assert significant_changes(sides[0], sides[1:], 0.01, drop=True)[ACCURACY] < 0.05


class Table(nn.Module):
    def __init__(self, right):
        super().__init__()
        self.register_buffer("answers", torch.tensor(np.where(right, LABELS, (LABELS + 1) % 10)))

    def forward(self, numbers):
        return nn.functional.one_hot(self.answers[numbers], 10) * 5.0


def judged(right, folder, *gates):
    batches = [(torch.arange(3000), torch.tensor(LABELS))]
    return evaluate(Table(right), batches, xai.SliceMetrics(), *gates, logger=False, default_root_dir=folder)


def test_the_gate_and_check_name_the_slice_that_fell_and_not_the_one_that_slipped():
    before = np.arange(3000) % 300 < 255
    after = before.copy()
    after[:30], after[300:320], after[555:569] = False, False, True  # class 1 loses 20 and gains 14
    judged(before, "baseline")
    with pytest.raises(xai.GateFailed, match="label=1"):
        judged(after, "run", xai.Gate(EACH, baseline="baseline", max_drop=0.01))
    with pytest.raises(xai.GateFailed, match=r"label=0/accuracy is 0\.75.*p = ") as failed:
        judged(after, "run", xai.Gate(EACH, baseline="baseline", max_drop=0.01, alpha=0.05))
    assert "label=1" not in str(failed.value)
    flags = "--max-drop", f"{EACH}=0.01", "--baseline", "baseline", "--alpha", 0.05
    assert check(*flags, "--junit", "gates.xml") == 1
    assert ElementTree.parse("gates.xml").find(".//failure").get("message") == failed.value.verdicts[0].reason
    after[:30] = True
    judged(after, "run", xai.Gate(EACH, baseline=["baseline"], max_drop=0.01, alpha=0.05))
    assert check(*flags) == 0


def test_a_star_that_fits_nothing_fails():
    assert "nothing has logged it" in failure(make(xai.Recorder(), xai.Gate("auc_*", min=0), max_epochs=1))


@pytest.mark.parametrize(
    "text",
    [
        "gates: [{metric: recorder/val/count, min: 1, max: }]",
        PASSING + "callbacks: [{class_path: ours.Limit, init_args: {metric: val_loss, max: 0}}]",
        PASSING + "later: {_target_: lightning_xai.Gate, metric: val_loss, max: 0}",
    ],
)
def test_check_drops_no_gate_of_its_file(text):
    failure(make(xai.Recorder()))
    Path("gates.yaml").write_text(text)
    assert check("--config", "gates.yaml") != 0


@pytest.mark.parametrize(
    ("groups", "correlation", "accuracy"), [(8, 0.6, 0.85), (10, 0.3, 0.85), (10, 0.6, 0.9), (30, 0.1, 0.8)]
)
def test_intervals_cover_with_few_groups(groups, correlation, accuracy):
    random, codes, weight = np.random.default_rng(0), np.arange(groups * 30) // 30, 1 / correlation - 1
    covered = []
    for chances in random.beta(accuracy * weight, (1 - accuracy) * weight, (1000, groups)):
        _, low, high = rate(random.random(len(codes)) < chances[codes], codes)
        covered.append(low <= accuracy <= high)
    assert 0.93 <= np.mean(covered) <= 0.99


def test_a_gate_on_both_a_drop_and_a_rise_tests_each_at_half_of_alpha():
    before = np.arange(3000) % 300 < 255
    after = before & (np.arange(3000) >= 5)  # five samples that all turn wrong have a chance of 1 in 32
    judged(before, "baseline")
    limits = {"baseline": "baseline", "max_drop": 0, "alpha": 0.05}
    with pytest.raises(xai.GateFailed, match=r"p = 0\.031"):
        judged(after, "run", xai.Gate(ACCURACY, **limits))
    judged(after, "run", gate := xai.Gate(ACCURACY, max_rise=0, **limits))
    assert gate.verdict.passed
