"""Callbacks that come from files give the results of those written in Python."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from kit import dict_loader, evaluate, figures, fit, images, network, passes
from omegaconf import OmegaConf
from torch import nn

import lightning_xai as xai
from lightning_xai import functional as F


@pytest.mark.parametrize("way", ["first", "last", "variable"])
def test_defaults_are_the_default_callbacks(way, monkeypatch):
    def others():
        return xai.FGSM([0.01]), xai.Gate("slices/val/worst_accuracy", min=0)

    expected = figures(passes(fit(*xai.default_callbacks(), *others()))[-1].scalars)
    if way == "variable":
        monkeypatch.setenv("LIGHTNING_XAI_CONFIG", str(Path(__file__).parents[2] / "callbacks/defaults.yaml"))
    own = instantiate({"_target_": "lightning_xai.Defaults", "class_names": ["0", "1", "2"]})
    fitted = fit(*{"first": (own, *others()), "last": (*others(), own), "variable": others()}[way])
    assert figures(passes(fitted)[-1].scalars) == pytest.approx(expected, nan_ok=True)
    assert (
        fitted.validate(fitted.lightning_module, dict_loader(), verbose=False)[0]["slices/val/worst_accuracy"]
        >= 0
    )


def test_evaluate_takes_the_defaults():
    assert (
        "slices/val/label=b/accuracy"
        in evaluate(network(), dict_loader(), xai.Defaults(class_names=list("abc"))).scalars
    )


IMAGES = """
- _target_: lightning_xai.Recorder
  attributes: {cam: camera, age: age}
  ids: name
  class_names: [a, b, c]
  normalize: [[0, 0, 0], [1, 1, 1]]
  bounds: [0, 1]
  regions: {top: [0, 0, 4, 8]}
  probes: [000.png, 001.png]
- {_target_: lightning_xai.SliceMetrics, by: [label, [label, cam], {age: [10, 20]}]}
- {_target_: lightning_xai.FGSM, epsilons: [0.01, 0.02], by: [cam]}
- {_target_: lightning_xai.Occlusion, window: [2, 4], stride: [2, 4]}
- {_target_: lightning_xai.MapQuality, methods: [saliency]}
- _target_: lightning_xai.Interventions
  conditions:
    cover: {_target_: lightning_xai.Cover, region: [0, 0, 2, 2], fill: [0.1, 0.2, 0.3]}
    shift: {_target_: lightning_xai.Shift, down: 1, gap: wrap}
    flip: {_target_: torchvision.transforms.RandomHorizontalFlip, p: 1}
"""
ROWS = """
- {_target_: lightning_xai.Recorder, multilabel: [a], class_names: [a, b], threshold: [0.4, 0.6]}
- {_target_: lightning_xai.PrecisionRecall, by: [label]}
- _target_: lightning_xai.LIME
  masker:
    _target_: lightning_xai.TabularMasker
    feature_names: [p, q, r]
    categorical: {r: [low, high]}
    bins: {p: [0.5]}
"""


@pytest.mark.parametrize("text", [IMAGES, ROWS], ids=["images", "rows"])
def test_omegaconfs_lists_and_mappings_are_as_good_as_pythons(text):
    torch.manual_seed(0)
    rows = torch.cat([torch.rand(40, 2), torch.randint(2, (40, 1))], 1)
    model, data = (
        (network(), dict_loader()) if text is IMAGES else (nn.Linear(3, 2), [(rows, rows[:, :2].round())])
    )
    plain, wrapped = (
        figures(evaluate(model, data, *instantiate(OmegaConf.create(text), _convert_=convert)).scalars)
        for convert in ("all", "none")
    )
    assert len(plain) > 10 and wrapped == pytest.approx(plain, nan_ok=True, abs=1e-5)


CALLS = {
    "target": (lambda net, x, v: F.saliency(net, x, v).values, [0, 1, 2, 0]),
    "labels": (lambda net, x, v: F.fgsm(net, x, v, 0.01).correct, [0, 1, 2, 0]),
    "epsilons": (lambda net, x, v: F.pgd(net, x, [0, 1, 2, 0], v).correct, [0.01, 0.1]),
    "normalize": (lambda net, x, v: F.fgsm(net, x, [0] * 4, normalize=v).correct, [[0] * 3, [1] * 3]),
    "layers": (lambda net, x, v: F.grad_cam(net, x, layer=v).values, ["0"]),
    "also": (lambda net, x, v: F.grad_cam(net, x, also=v).also, [1, 2]),
    "windows": (lambda net, x, v: F.occlusion(net, x, window=v).values, [2, [4, 2]]),
    "baselines": (lambda net, x, v: F.occlusion(net, x, baseline=v).values, [0.0, "mean"]),
    "regions": (lambda net, x, v: F.occlusion(net, x, regions=v).regions["a",], {"a": [0, 0, 2, 2]}),
    "box": (lambda net, x, v: F.region_share(x[:, 0], v), [0, 0, 2, 2]),
    "class names": (lambda net, x, v: F.lime(net, x, None, "b", class_names=v).weights, ["a", "b", "c"]),
    "by": (lambda net, x, v: F.slice_metrics([0, 1], [0, 0], v)["accuracy"], {"site": ["a", "b"]}),
    "bins": (lambda net, x, v: F.calibration([1, 1], [1, 0], {"age": [1, 9]}, bins=v)["ece"], {"age": [5]}),
    "ids": (lambda net, x, v: F.paired_errors([1, 0], [1, 0], ids_a=v, ids_b=["b", "a"]).cells, ["a", "b"]),
    "texts": (
        lambda net, x, v: F.shap(lambda t: torch.tensor([1.0 * len(s) for s in t]), v).weights,
        ["a bc"],
    ),
}


@pytest.mark.parametrize("argument", CALLS)
def test_functions_take_them_too(argument):
    call, value = CALLS[argument]
    net, inputs = network(), images()[0][:4]
    np.testing.assert_allclose(
        call(net, inputs, OmegaConf.create(value)), call(net, inputs, value), atol=1e-5
    )


def test_the_variable_takes_hydras_form(monkeypatch):
    Path("xai.yaml").write_text(
        "callbacks:\n- {_target_: lightning_xai.Defaults, probes: 3}\n"
        "- {_target_: lightning_xai.Interventions, conditions: {same: {_target_: lightning_xai.Brightness, "
        "factor: 1.0}}}"
    )
    monkeypatch.setenv("LIGHTNING_XAI_CONFIG", "xai.yaml")
    last = [one for one in passes(fit()) if one.stage == "val"][-1]
    assert last.scalars["interventions/val/same/flip_rate"] == 0
    assert len(last.arrays()["saliency/val/ids"]) == 3


def test_a_clash_with_the_defaults_names_them():
    for own in (xai.SliceMetrics(), xai.Recorder()):
        with pytest.raises(ValueError, match=r"default.callbacks"):
            fit(xai.Defaults(), own)
