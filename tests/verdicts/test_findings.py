"""Findings say what is so, and what was not looked at."""

import re

import numpy as np
import pytest
import torch
from kit import evaluate, images
from signs import Signs, data, rows
from torch import nn

import lightning_xai as xai
import lightning_xai.functional as XF


def findings(labels, predictions):
    logits = 6.0 * nn.functional.one_hot(predictions, int(labels.max()) + 1)
    report = evaluate(nn.Identity(), [(logits, labels)], xai.SuspectLabels(), logger=False)
    return {name.rpartition("/")[2]: text for name, text in report.findings.items() if "/alarm/" in name}


def test_collapse_chance_and_imbalance_are_not_blamed_on_the_labels():
    torch.manual_seed(0)
    labels, rare = torch.arange(1000) % 4, (torch.arange(1000) < 200).long()
    assert list(findings(labels, torch.zeros_like(labels))) == ["collapse"]
    assert list(findings(labels, torch.randint(4, (1000,)))) == ["chance"]
    found = findings(rare, rare * (torch.arange(1000) % 2))
    assert (
        list(found) == ["imbalance"]
        and "1 is 20.0% of the samples, and 50% of it is found" in found["imbalance"]
    )
    noisy = torch.where(torch.arange(1000) % 11 == 0, (labels + 1) % 4, labels)
    assert "Check the labels of 91 samples" in findings(noisy, labels)["labels"]


def test_a_small_slice_counts_with_the_upper_end_of_its_interval():
    def worst(wrong):
        labels = (torch.arange(209) < 9).long()
        logits = torch.eye(2)[labels * (torch.arange(209) >= wrong)] * 5
        return evaluate(nn.Identity(), [(logits, labels)], xai.SliceMetrics()).scalars[
            "slices/val/worst_accuracy"
        ]

    assert worst(9) == pytest.approx(1.96**2 / (9 + 1.96**2), abs=1e-4) and worst(1) > 0.97


def test_one_misleading_gradient_among_honest_ones_counts_as_broken():
    class PartlyMasked(nn.Module):
        def forward(self, x):
            score = 5 + torch.where(x[:, 1] > 0.8, x[:, 0] - x[:, 0].detach(), x[:, 0])
            return torch.stack([0 * score, score], 1)

    inputs = torch.full((20, 3), 0.5)
    inputs[0, 1] = 0.9
    attack = XF.fgsm(PartlyMasked(), inputs, torch.ones(20, dtype=torch.long), [0.01, 0.02], audit_queries=0)
    assert attack.audit.misleading.tolist() == [True] + [False] * 19 and attack.accuracy.tolist() == [
        0.95,
        0.95,
    ]


def test_a_costly_condition_is_an_alarm_and_a_harmless_one_is_not():
    inputs, labels = rows(200)
    conditions = {"turned": lambda x: torch.where(x[:, 1:2] > 0.85, -x, x), "same": lambda x: x}
    report = evaluate(Signs(), data(inputs, labels), xai.Recorder(bounds=None), xai.Interventions(conditions))
    (alarm,) = (text for name, text in report.findings.items() if "/alarm/" in name)
    assert f"turned costs {100 * (inputs[:, 1] > 0.85).float().mean():.0f} points" in alarm


def test_the_findings_name_what_did_not_run(capsys):
    inputs = torch.randint(9, (64, 5))
    evaluate(nn.EmbeddingBag(9, 2), [(inputs, inputs[:, 0] % 2)], *xai.default_callbacks())
    printed = capsys.readouterr().out
    assert "Did not run: shortcuts is left out" in printed and "Nothing stands out" not in printed


@pytest.mark.parametrize("seed", range(3))
def test_each_figure_of_a_found_slice_follows_from_the_ledger(seed):
    class Dim(nn.Module):
        def forward(self, x):
            light = x.mean((1, 2, 3))
            wrong = ((light > 0.25) & (x[:, 0, 0, 0] * 997 % 1 < 2 * light)) | (x[:, 0, 0, 1] * 997 % 1 < 0.1)
            return torch.stack([wrong, ~wrong], 1) * 3.0 - 1

    pixels = images(1500, seed=seed)[0] * torch.rand(1500, 1, 1, 1)
    report = evaluate(Dim(), [(pixels, torch.ones(1500, dtype=torch.long))], xai.SliceFinder(), logger=False)
    ledger, found = report.ledgers["val"], report.tables["slice_finder/val/slices"].rows.to_pylist()
    wrong = np.not_equal(ledger["label"], ledger["prediction"])
    assert found
    for row in found:
        conditions = [
            re.fullmatch(r"(\w+) (<=|>) (\S+)", part).groups() for part in row["slice"].split(" & ")
        ]
        assert len({one[:2] for one in conditions}) == len(conditions)
        inside = np.all(
            [
                (np.array(ledger[f"slice_finder/{name}"]) > float(edge)) == (sign == ">")
                for name, sign, edge in conditions
            ],
            0,
        )
        assert (row["count"], row["error_rate"], row["elsewhere"]) == pytest.approx(
            (inside.sum(), wrong[inside].mean(), wrong[~inside].mean())
        )
        assert row["error_rate"] > row["elsewhere"]
