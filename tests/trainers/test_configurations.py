"""Callbacks that come from files give the results of those written in Python."""

from pathlib import Path

import pytest
import torch
from hydra.utils import instantiate
from kit import dict_loader, evaluate, figures, fit, network, passes
from omegaconf import OmegaConf
from torch import nn

import lightning_xai as xai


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
