"""Methods that sample may ask in bfloat16. Their results stay, and their final tests do not use it."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as NN
from kit import Spy, evaluate, images, network
from torch import nn

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.model.speedups import half_precision

GRID = xai.ImageMasker("grid", 0, count=16)


@pytest.fixture(autouse=True)
def any_model_on_any_processor(monkeypatch):
    monkeypatch.setattr(half_precision, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(half_precision, "is_faster_in_bfloat16", lambda device: device.type == "cpu")


class Watched(nn.Module):
    """Notes the type in which it computes, and in bfloat16 adds `error` of its inputs to the logits."""

    def __init__(self, error=lambda pixels: 0):
        super().__init__()
        self.net, self.error, self.rows = network().eval(), error, {torch.float32: 0, torch.bfloat16: 0}

    def forward(self, pixels):
        features = self.net[:5](pixels)
        self.rows[features.dtype] += len(pixels)
        return 0.2 + self.net[5:](features) + (self.error(pixels) if features.dtype == torch.bfloat16 else 0)


def exactly(method, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(half_precision, "LEAST_WEIGHTS", np.inf)
        return method(*arguments, **options)


def test_lime_moves_by_less_than_its_sampling_error():
    net, pixels = Watched(), images(2)[0]
    found, expected = F.lime(net, pixels, GRID), exactly(F.lime, Watched(), pixels, GRID)
    assert net.rows[torch.bfloat16] > 10 * net.rows[torch.float32]
    assert (found.weights - expected.weights).norm() < 0.5 * expected.errors.norm()
    assert all(weight.dtype == torch.float32 for weight in net.parameters())


@pytest.mark.parametrize(
    "error",
    [lambda x: torch.tensor([9.0, 0, 0]), lambda x: (x[:, :, 0, 0] == 0) * torch.tensor([-9.0, 0, 9])],
    ids=["on the sample", "on its neighbours"],
)
def test_lime_does_without_it_where_it_rounds_too_much(error):
    pixels = images(1)[0]
    assert torch.equal(
        F.lime(Watched(error), pixels, GRID).weights, exactly(F.lime, Watched(), pixels, GRID).weights
    )


def test_every_sample_is_tried_first():
    pixels, labels = images(12)
    net = Watched(lambda x: 9 * (x == pixels[-1]).flatten(1).all(1)[:, None] * torch.eye(3)[0])
    found, expected = (
        F.shortcut_scan(net, pixels, labels, 2, 1),
        exactly(F.shortcut_scan, Watched(), pixels, labels, 2, 1),
    )
    assert net.rows[torch.bfloat16] <= 12 and found == expected


def test_a_layer_that_refuses_it():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv1d(1, 4, 1), nn.GRU(16, 2, batch_first=True)

        def forward(self, signals):
            return self.second(self.first(signals))[0][:, -1]

    net, signals = Recurrent(), torch.rand(1, 1, 16)
    assert torch.equal(F.lime(net, signals, GRID).weights, exactly(F.lime, net, signals, GRID).weights)


def test_an_anchor_is_tested_in_the_models_own_precision():
    pixels = images(1)[0]
    own = int(Watched()(pixels).argmax())
    net = Watched(lambda x: 99 * (x == 0).any(1).flatten(1).any(1)[:, None] * torch.eye(3)[own])
    (found,), (expected,) = F.anchors(net, pixels, GRID), exactly(F.anchors, Watched(), pixels, GRID)
    assert net.rows[torch.bfloat16] > 1 and expected.conditions
    assert found.outcome != "no condition needed"


def test_the_leading_cues_are_measured_in_the_models_own_precision():
    pixels, labels = images(12)
    net = Watched(lambda x: (x[:, None] != pixels).flatten(2).any(2).all(1, True) * 9 * torch.eye(3)[0])
    scanned, plain = (
        call(model, [(pixels, labels)], xai.ShortcutScan(2, 1)).scalars["shortcuts/val/follow_rate"]
        for call, model in ((evaluate, net), (partial(exactly, evaluate), Watched()))
    )
    assert net.rows[torch.bfloat16] > 12 * 48 and scanned <= plain
    expected = {
        cue.name: cue.follow_rate for cue in exactly(F.shortcut_scan, Watched(), pixels, labels, 2, 1)
    }
    top = F.shortcut_scan(net, pixels, labels, 2, 1)[0]
    assert top.follow_rate == expected[top.name]


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 1), (2, 2, 0), (3, 1, 1), (5, 3, 2)])
def test_pooling_by_axes(kernel, stride, padding):
    maps = torch.randn(2, 3, 11, 14)
    assert torch.equal(
        half_precision._max_pooled(maps, kernel, stride, padding),
        NN.max_pool2d(maps, kernel, stride, padding),
    )


def test_rows_share_their_neighbours_and_get_the_weights_that_they_would_alone():
    rows = np.random.default_rng(0).normal(size=(400, 4))
    rows[:, 3] = np.arange(400) == 1  # so rare that this row needs neighbours of its own
    model, masker = Spy(lambda x: x[:, 0] * x[:, 1] + 3 * x[:, 3]), xai.TabularMasker(rows, categorical=[3])
    together = F.lime(model, rows[:20], masker, 1, outputs="logits").weights
    assert model.queries < 5200
    assert torch.equal(together[1:2], F.lime(model, rows[1:2], masker, 1, outputs="logits").weights)
    assert together[1].argmax() == 3
