"""Multilabel models, signals, volumes, other bands, and sizes that vary."""

import numpy as np
import pytest
import torch
from kit import Module, column, evaluate, every_observer, figures, images, network, trainer
from torch import nn

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.render.pictures import picture

NAMES = ["cat", "dog", "bird"]


class OneOutput(nn.Module):
    def __init__(self, net, index):
        super().__init__()
        self.net, self.index = net, index

    def forward(self, inputs):
        return self.net(inputs)[:, self.index]


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
def test_each_label_of_a_multilabel_model_is_a_binary_task(ending):
    pixels, labels = images()[0], (torch.rand(40, 3) < 0.5).float()
    recorder, gate = (
        xai.Recorder(multilabel=["dog", "bird"], class_names=NAMES),
        xai.Gate("recorder/val_dog/count", 40),
    )
    others = [one for one in every_observer() if not isinstance(one, xai.Recorder | xai.SliceMetrics)]
    found = evaluate(nn.Sequential(network(), ending), [(pixels, labels)], recorder, gate, *others)
    assert list(found.ledgers) == ["val_dog", "val_bird"]
    assert (
        column(found.ledgers["val_bird"], "prediction").tolist()
        == (network().eval()(pixels)[:, 2] > 0).tolist()
    )
    binary = xai.Recorder(class_names=["not dog", "dog"])
    expected = evaluate(OneOutput(network(), 1), [(pixels, labels[:, 1])], binary, *others).scalars
    ours = {
        name.replace("val_dog", "val"): value for name, value in found.scalars.items() if "val_dog" in name
    }
    assert figures(ours) == pytest.approx(figures(expected), abs=1e-4, nan_ok=True)


def test_several_labels_without_the_setting_are_refused():
    with pytest.raises(ValueError, match=r"Recorder\(multilabel=True"):
        evaluate(network(), [(images(2)[0], torch.tensor([[1, 1, 0], [0, 0, 0]]))])


@pytest.mark.parametrize("shape", [(1, 9, 14), (7, 12, 8), (2, 50), (1, 6, 8, 10)])
def test_any_bands_and_axes(shape):
    axes = len(shape) - 1
    convolution, pool = getattr(nn, f"Conv{axes}d"), getattr(nn, f"AdaptiveAvgPool{axes}d")
    net = nn.Sequential(convolution(shape[0], 4, 3), nn.ReLU(), pool(1), nn.Flatten(), nn.Linear(4, 3))
    callbacks = [one for one in every_observer() if axes == 2 or not isinstance(one, xai.MapQuality)]
    inputs, labels = torch.rand(6, *shape), torch.arange(6) % 3
    report = evaluate(net, torch.utils.data.DataLoader(list(zip(inputs, labels, strict=True)), 4), *callbacks)
    for name in ("saliency", "grad_cam", "occlusion"):
        rows = report.arrays[f"{name}/val/ids"].astype(int)
        expected = getattr(F, name)(net, inputs, labels).values[rows]
        assert report.arrays[f"{name}/val/maps"] == pytest.approx(expected.numpy(), abs=1e-5)
        assert f"{name}/val/filmstrip" in report.figures


def test_a_signal_is_drawn_as_a_trace_and_a_volume_as_slices():
    ramp = picture(torch.linspace(0, 1, 50)[None], PixelSpace())[..., 0]
    assert (np.diff(ramp.argmax(0)[::10]) < 0).all() and (ramp > 0).mean() < 0.1
    depths = picture(torch.arange(8.0).view(1, 8, 1, 1).expand(1, 8, 4, 4) / 7, PixelSpace())[..., 0]
    assert depths[::103, ::103].ravel() / 255 * 7 == pytest.approx([1, 3, 5, 7], abs=0.1)


def test_sizes_that_vary_by_batch():
    batches = [images(3, seed=seed, size=size) for seed, size in enumerate([(8, 8), (12, 9)])]
    module, run = Module(), trainer(*every_observer())
    for _ in range(2):
        (scalars,) = run.validate(module, torch.utils.data.DataLoader(batches, None), verbose=False)
    assert scalars["saliency/val/drift"] == scalars["occlusion/val/drift"] == pytest.approx(0)
    arrays = xai.load_run(run.log_dir).last().arrays("saliency/val/")
    expected = sum(F.saliency(module, *batch).values.sum() for batch in batches)
    assert sorted(arrays["shapes"].tolist()) == [[8, 8]] * 3 + [[12, 9]] * 3
    assert arrays["maps"].sum() == pytest.approx(float(expected), rel=1e-4)
