"""Running only a model's head, on the activation that validation has already computed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_xai.model.classifier import Classifier
from lightning_xai.model.isolation import hooked


def is_compiled(root: nn.Module | None) -> bool:
    """Tell whether any of a model is compiled, in which case a hook would be missed or cost a recompile."""
    marks = ("_orig_mod", "_compiler_ctx", "_compiled_call_impl")
    modules = () if root is None else root.modules()
    return any(getattr(module, mark, None) is not None for module in modules for mark in marks)


@contextmanager
def _stand_ins(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    displaced = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in displaced.items():
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own


def _hand_on(first: Any = None, *args: Any, **kwargs: Any) -> Any:
    return first


def modules_before(model: Classifier, layer: nn.Module, sample: Tensor) -> list[nn.Module]:
    """Return the modules that have done all their work by the time that `layer` has."""
    assert model.module is not None
    finished: list[nn.Module] = []
    with hooked(dict.fromkeys(model.module.modules(), lambda module, args, output: finished.append(module))):
        model.rows(slice(1))(sample.clone())
    cut = finished.index(layer)
    return list(set(finished[:cut]) - set(finished[cut:]))


def head_of(model: Classifier, layer: nn.Module, before: list[nn.Module], activation: Tensor) -> Classifier:
    """Return the model with `layer` giving `activation`, and the modules before it doing nothing.

    That is the same function only if nothing bypasses the layer, so check its logits.
    """

    def call(inputs: Tensor, own: Tensor, *extras: Any) -> Any:
        with _stand_ins({**dict.fromkeys(before, _hand_on), layer: partial(_hand_on, own)}):
            return model.call(inputs, *extras)

    return replace(model, call=call, extras=(activation, *model.extras), tunable=False)
