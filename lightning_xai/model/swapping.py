"""Calling a model with other weights, while its own stay as they are."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lightning_xai.model.predictor import P, Predictor


class _Caller(nn.Module):
    """Lets `functional_call` put other weights under any function of a module."""

    def __init__(self, model: Predictor) -> None:
        super().__init__()
        self.module, self._call = model.module, model.call

    def forward(self, *args: Any) -> Any:
        return self._call(*args)


def with_weights(model: P, weights: Mapping[str, Tensor]) -> P:
    """Return the same function with other weights, named as in the module's `state_dict`."""
    caller, named = _Caller(model), {f"module.{name}": value for name, value in weights.items()}
    return replace(
        model,
        call=lambda *args: functional_call(caller, named, args, tie_weights=False),
        memo={},
        tunable=False,
    )


def with_module(model: P, module: Any) -> P:
    """Return the function of a followed step for another module of the same class."""
    assert isinstance(model.call, partial)
    return replace(model, call=partial(model.call.func, module), module=module, _observing=[])


def with_shuffled_weights(model: P, seed: int) -> P:
    """Return it with the entries of each weight matrix in a random order, which keeps their scale."""
    assert model.module is not None
    if (key := ("shuffled", seed)) not in model.memo:
        generator = torch.Generator().manual_seed(seed)
        model.memo[key] = {
            name: weight.detach()
            .flatten()[torch.randperm(weight.numel(), generator=generator)]
            .view(weight.shape)
            for name, weight in model.module.named_parameters()
            if weight.ndim > 1
        }
    return with_weights(model, model.memo[key])
