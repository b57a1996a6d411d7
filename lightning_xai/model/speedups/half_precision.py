"""Asking a large model in bfloat16, for methods whose own sampling error is far above the rounding.

The model itself is not touched. While it runs, its convolutions and linear layers are handed copies.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.model.batching import logits_in_batches
from lightning_xai.model.compat import cpu_has_bfloat16
from lightning_xai.model.inputs import kind_of, widen
from lightning_xai.model.predictor import P, Predictor

LEAST_WEIGHTS = 2_000_000
_WEIGHTED = (F.conv1d, F.conv2d, F.conv3d, F.linear)
_COMPARED = 4  # samples at a time
_ROUNDING = 0.05  # of a sample's largest output, or of a typical sample's if that is more


class _InBfloat16(TorchFunctionMode):
    """Enters autocast call by call, since a followed step restores the autocast that it was recorded with."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and args[0].ndim <= 2:  # a head costs little, and logits need their digits
            return func(widen(args[0]), *args[1:], **(kwargs or {}))
        if func is F.max_pool2d and (pooled := _max_pooled(*args, **(kwargs or {}))) is not None:
            return pooled
        if func in _WEIGHTED and len(args) > 1 and type(weight := args[1]) is nn.Parameter:
            if id(weight) not in self._copies:
                self._copies[id(weight)] = weight, weight.detach().bfloat16()
            args = (args[0], self._copies[id(weight)][1], *args[2:])
        with torch.autocast(self._device, torch.bfloat16, cache_enabled=False):
            return func(*args, **(kwargs or {}))


def _max_pooled(
    maps: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **flags: bool
) -> Tensor | None:
    """Pool one axis after the other. On a CPU, torch's own kernel spends most of its time on the indices."""
    plain = all(isinstance(one, int) for one in (kernel_size, stride, padding)) and dilation == 1
    if not (plain and maps.is_cpu and maps.is_floating_point()) or any(flags.values()):
        return None
    maps = F.pad(maps, (padding,) * 4, value=-torch.inf)
    for axis in (-2, -1):
        maps = reduce(torch.maximum, maps.unfold(axis, kernel_size, stride).unbind(-1))
    return maps


def is_faster_in_bfloat16(device: torch.device) -> bool:
    """Tell whether the hardware has instructions for it."""
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def in_bfloat16(model: P, inputs: Any) -> P:
    """Return a rough and fast version of a model, or else the model. Call it inside `model.observed()`.

    Args:
        model: Any model, with the extras of `inputs`.
        inputs: The samples that will be changed. The two are compared on each.
    """
    if not model.tunable or kind_of(inputs) == "rows":
        return model
    weight, module = model.weight, model.module
    if module is None or weight is None or weight.dtype != torch.float32 or model.is_half_precision:
        return model
    if sum(one.numel() for one in module.parameters()) < LEAST_WEIGHTS or not is_faster_in_bfloat16(
        weight.device
    ):
        return model
    mode = model.memo.setdefault("bfloat16", _InBfloat16(weight.device.type))
    rough = replace(model, faster=partial(_both, mode, model.faster), is_rough=True)
    return rough if _agrees(model, rough, inputs) else model


@contextmanager
def _both(mode: _InBfloat16, other: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    with mode, other():
        yield


def _agrees(model: Predictor, rough: Predictor, inputs: Any) -> bool:
    expected = logits_in_batches(model, inputs, _COMPARED).flatten(1).nan_to_num(0, 0, 0)
    try:
        found = logits_in_batches(rough, inputs, _COMPARED).flatten(1).nan_to_num(0, 0, 0)
    except (RuntimeError, TypeError, ValueError):  # some operation lacks this type
        return False
    sizes = expected.abs().amax(1)
    return bool(((found - expected).abs().amax(1) <= _ROUNDING * sizes.maximum(sizes.median())).all())
