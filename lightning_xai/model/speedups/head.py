"""Running only a model's head, on the activation that validation has already computed."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_xai.model.isolation import Overrides, hooked
from lightning_xai.model.predictor import Model, P, Predictor


def _hand_on(first: Any = None, *args: Any, **kwargs: Any) -> Any:
    return first


def modules_before(model: Predictor, layer: nn.Module, sample: Tensor) -> list[nn.Module]:
    """Return the modules that have done all their work by the time that `layer` has."""
    assert model.module is not None
    finished: list[nn.Module] = []
    with hooked(dict.fromkeys(model.module.modules(), lambda module, args, output: finished.append(module))):
        model.rows(slice(1))(sample.clone())
    cut = finished.index(layer)
    return list(set(finished[:cut]) - set(finished[cut:]))


@dataclass(frozen=True)
class HeadOnly:
    """A model's `call`, in which `layer` gives its second argument, and the modules before it do nothing."""

    call: Model
    layer: nn.Module
    before: list[nn.Module]

    def __call__(self, inputs: Tensor, activation: Tensor, *extras: Any) -> Any:
        skipped = {module: {"forward": _hand_on} for module in self.before}
        with Overrides(skipped | {self.layer: {"forward": partial(_hand_on, activation)}}):
            return self.call(inputs, *extras)


def head_of(model: P, layer: nn.Module, before: list[nn.Module], activation: Tensor) -> P:
    """Return the model from an activation on.

    That is the same function only if nothing bypasses the layer, so check its logits.
    """
    return replace(
        model, call=HeadOnly(model.call, layer, before), extras=(activation, *model.extras), tunable=False
    )
