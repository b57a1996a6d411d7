"""The callbacks that look for a problem unaided."""

import numpy as np
import pytest
import torch
from kit import (
    Module,
    evaluate,
    figures,
    fit,
    images,
    loader,
    passes,
    sentiment,
    stroke_model,
    strokes,
    trainer,
)
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import lightning_xai as xai
from lightning_xai import functional as F


@pytest.mark.parametrize(("kind", "alarm"), [("A", True), ("B", False)])
def test_the_scan_raises_an_alarm_for_the_corner(kind, alarm):
    report = evaluate(stroke_model(kind), [strokes()], xai.ShortcutScan(2, 2))
    assert report.scalars["shortcuts/val/follow_rate"] == alarm
    assert ("the 2x2 window at 0, 0" in report.findings.get("shortcuts/val/alarm/shortcut", "")) == alarm


class Blind(nn.Module):
    """Reads the label from the first pixel's place, unless a second linear feature is set."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 1)
        self.head.weight.data, self.head.bias.data = torch.tensor([[1.0, -4.0]]), torch.zeros(1)

    def forward(self, pixels):
        return self.head(
            torch.stack([pixels[:, 0, 0, 0] - pixels[:, 0, 0, 1], (pixels.mean((1, 2, 3)) < 0.25).float()], 1)
        )


def test_a_dark_camera_is_found_by_brightness_and_by_cluster():
    pixels, labels, dark = (
        0.4 + 0.2 * torch.rand(600, 3, 8, 8),
        torch.arange(600) % 2,
        torch.arange(600) % 5 == 0,
    )
    pixels[:, 0, 0, 0], pixels[:, 0, 0, 1] = labels, 1 - labels
    pixels[dark] *= 0.3
    report = evaluate(
        Blind(), DataLoader(TensorDataset(pixels, labels), 64), xai.SliceFinder(max_conditions=1)
    )
    (found,) = report.tables["slice_finder/val/slices"].rows.to_pylist()
    assert found["slice"].startswith(("brightness <=", "contrast <=")) and abs(found["count"] - 120) <= 6
    assert report.scalars["slice_finder/val/worst_gap"] == pytest.approx(0.5, abs=0.15)
    assert report.tables["slice_finder/val/clusters"].rows.to_pylist()[0]["error_rate"] > 0.45
    assert len(report.figures["slice_finder/val/slices_1"].rows) == 2


class Scripted(Module):
    """Gives the logits that the batch holds for the pass."""

    def __init__(self):
        super().__init__(nn.Identity())
        self.turn = 0

    def forward(self, rows):
        return rows[:, self.turn]


def test_each_of_very_many_classes_is_a_slice():
    labels = torch.arange(10_001)
    table = F.slice_metrics(labels, labels)
    assert len(table) == 10_001 and set(table["accuracy"].to_pylist()) == {1}


def test_suspects_are_the_stubborn_and_the_forgotten():
    logits = torch.tensor([[5.0] * 8, [-5] * 8, [1, -1] * 4, [-1] * 8, [-5] * 4 + [5] * 4, [-3] * 8])
    module, run = Scripted(), trainer(xai.SuspectLabels())
    for module.turn in range(8):
        (scalars,) = run.validate(module, DataLoader(TensorDataset(logits, torch.ones(6)), 4), verbose=False)
    table = passes(run)[-1].table("suspects/val/table")
    assert table.select(["id", "reason", "times_forgotten"]).to_pydict() == {
        "id": [1, 5, 2],
        "reason": ["confidently wrong"] * 2 + ["learned and forgotten"],
        "times_forgotten": [0, 0, 4],
    }
    assert np.asarray(table["label_score"]) == pytest.approx(
        logits[[1, 5, 2]].sigmoid().mean(1).numpy(), abs=1e-6
    )
    assert (
        F.suspect_labels(run.log_dir).equals(table)
        and scalars["suspects/val/confidently_wrong_rate"] == 2 / 6
    )


def test_the_defaults_print_their_findings_once(capsys):
    pixels, labels = strokes()
    module = Module(stroke_model("A"))
    trainer(*xai.default_callbacks(), max_epochs=6).fit(
        module, DataLoader(TensorDataset(pixels, labels), 40), DataLoader(TensorDataset(pixels, labels), 40)
    )
    accuracy, *alarms, where = capsys.readouterr().out.splitlines()
    (alarm,) = [one for one in alarms if "window" in one]
    assert any("40 of 40 samples (100.0%) have leaked" in one for one in alarms)
    assert "100.0% on 40 samples (91.2% to 100.0%)" in accuracy and "tensorboard --logdir" in where
    assert (
        "2x2 window at 0, 0" in alarm and "100% of 40" in alarm and alarm.endswith("shortcuts/val, epoch 5.")
    )


def test_a_default_that_cannot_work_is_left_out():
    class Rule(nn.Module):
        def forward(self, texts):
            return torch.tensor(sentiment(texts))

    data = StackDataset(text=["a good book", "a bad book"] * 8, label=torch.tensor([2, 0] * 8))
    scalars = evaluate(Rule(), DataLoader(data, 8), *xai.default_callbacks()).scalars
    assert scalars["shortcuts/val/follow_rate"] > 0 and not any(
        name.startswith("saliency") for name in scalars
    )

    class Mixing(Module):
        def validation_step(self, batch, batch_idx):
            return {"logits": self(batch[0] - batch[0].mean(0))}

    found = figures(passes(fit(*xai.default_callbacks(), module=Mixing(), validation=loader()))[-1].scalars)
    assert "slices/val/worst_accuracy" in found and "shortcuts/val/follow_rate" not in found


def test_map_quality_equals_the_function():
    pixels, labels = images(6)
    module, recorder = Module(), xai.Recorder(regions={"top": (0, 0, 4, 8)})
    scalars = evaluate(module, [(pixels, labels)], recorder, xai.MapQuality(region="top")).scalars
    for method, expected in F.map_quality(module, pixels, labels, mask=(0, 0, 4, 8)).items():
        for check in ("deletion_gain", "randomised", "agreement", "pointing"):
            assert scalars[f"map_quality/val/{method}/{check}"] == pytest.approx(
                getattr(expected, check).nanmean().item(), abs=1e-3
            )
