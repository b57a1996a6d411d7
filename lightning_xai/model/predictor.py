"""The one way in which every method calls a user's model. What the outputs mean is a task's business."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.model.devices import moved
from lightning_xai.model.inputs import Layout, as_tensor, kind_of, take, widen
from lightning_xai.model.isolation import untouched

Model = Callable[..., Any]
HALF_ROUNDING = 0.1  # of the largest output, by which two kernels in 16 bits may differ
DETERMINISTIC = "deterministic"  # in `memo`, once the model has given the same outputs twice
P = TypeVar("P", bound="Predictor")


@dataclass(frozen=True)
class Predictor:
    """A function from a batch of inputs to the model's output.

    Attributes:
        call: The user's model or function.
        module: The module that holds its layers and state, where that is known.
        precision: Makes the context to call it in, such as autocast.
        extras: Further arguments of `call` with a row per sample, such as an attention mask. One row serves
            any batch; several rows serve a batch of that many.
        layout: How it wants its inputs, once that is settled.
        faster: Makes a context in which it gives the same results in less time.
        memo: What has been learned about it. It lives for one call of a function, or for one pass.
        tunable: Whether to look for a faster way at all.
        is_rough: Whether `faster` computes in half precision, and so gives only about the same.
    """

    call: Model
    module: nn.Module | None = None
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    extras: tuple[Any, ...] = ()
    layout: Layout | None = None
    faster: Callable[[], AbstractContextManager[Any]] = nullcontext
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    tunable: bool = True
    is_rough: bool = False
    _observing: list[bool] = field(default_factory=list, repr=False)

    @property
    def weight(self) -> Tensor | None:
        """A float parameter that shows the model's device and dtype."""
        parameters = () if self.module is None else self.module.parameters()
        return next((parameter for parameter in parameters if parameter.is_floating_point()), None)

    @property
    def is_half_precision(self) -> bool:
        """Whether it computes in 16 bits, by its weights or by autocast."""
        weight = self.weight
        with self.precision():
            autocast = torch.is_autocast_enabled("cpu" if weight is None else weight.device.type)
        weights = () if self.module is None else self.module.parameters()
        return autocast or any(one.is_floating_point() and one.element_size() < 4 for one in weights)

    @contextmanager
    def observed(self) -> Iterator[None]:
        """The context for all calls: see `untouched`. Entering it again costs nothing."""
        with nullcontext() if self._observing else untouched(self.module):
            self._observing.append(True)
            try:
                yield
            finally:
                self._observing.pop()

    def place(self, inputs: Any) -> Tensor:
        """Return a tensor, an array or a DataFrame as a tensor on the model's device."""
        tensor = as_tensor(inputs)
        if tensor.ndim < 2 or len(tensor) == 0:
            raise ValueError(
                f"`inputs` must be a batch of at least one sample, got shape {tuple(tensor.shape)}. "
                "For one sample, pass inputs[None]."
            )
        return tensor if (weight := self.weight) is None else moved(tensor, weight.device)

    def accept(self: P, inputs: Any, keep_arrays: bool = False) -> tuple[P, Tensor]:
        """Return the batch as methods work on it, placed and with its channels first, and the model for that.

        Args:
            inputs: The user's batch.
            keep_arrays: Whether a function that was given an array gets arrays. Gradients need tensors.
        """
        batch = self.place(inputs)
        if self.layout is not None:
            return self, batch
        arrays = keep_arrays and isinstance(inputs, np.ndarray) and self.module is None
        layout = replace(Layout.of(batch, self.module), as_array=arrays)
        return replace(self, layout=layout), layout.standard(batch)

    def reads_tokens(self, batch: Tensor) -> bool:
        """Tell whether a batch is a matrix of integers, or has several sequences of token ids per sample."""
        if (
            kind_of(batch) != "signals"
            or batch.dtype not in (torch.int32, torch.int64)
            or self.module is None
        ):
            return kind_of(batch) == "integers"
        return any(isinstance(part, nn.Embedding) for part in self.module.modules())

    def for_floats(self: P, batch: Tensor) -> P:
        """Return the model as a function of an accepted batch in floats, as gradients and small steps need.

        A model of integer images may divide by 255 whatever it is given, or only if it is given integers.
        """
        if batch.is_floating_point():
            return self
        if self.reads_tokens(batch):
            raise TypeError(
                "This method moves the inputs by small amounts, so they must be floats, not token ids."
            )
        if (key := ("float scale", batch.dtype)) not in self.memo:
            self.memo[key] = self.rows(slice(2))._float_scale(batch[:2])
        return self._scaled(self.memo[key])

    def _scaled(self: P, scale: float) -> P:
        return replace(self, layout=replace(self.layout or Layout(), float_scale=scale))

    def _float_scale(self, batch: Tensor) -> float:
        expected = self(batch.clone())
        for scale in (1.0, 1 / (1 if batch.dtype == torch.bool else torch.iinfo(batch.dtype).max)):
            if self.agree(self._scaled(scale)(widen(batch)), expected):
                return scale
        raise ValueError(
            f"The model gives other outputs for floats than for the same {batch.dtype} inputs, so it has no "
            "gradient by them. Pass the part of it that takes floats (in a Trainer: Recorder(forward=...)), "
            "or use occlusion."
        )

    def output(self, inputs: Any) -> Any:
        """Return what the model returns for `inputs`, which it may overwrite."""
        if hasattr(inputs, "iloc") and self.call is self.module and self.weight is not None:
            inputs = as_tensor(inputs)
        if self.layout is not None:
            inputs = self.layout.for_model(inputs)
        if isinstance(inputs, Tensor) and (weight := self.weight) is not None:
            inputs = inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else inputs.dtype)
        count = len(inputs)
        extras = [take(extra, [0] * count if len(extra) == 1 else slice(None)) for extra in self.extras]
        with self.precision(), self.faster():
            return self.call(inputs, *extras)

    def __call__(self, inputs: Any) -> Tensor:
        """Return the output as one tensor with a row per sample."""
        return torch.as_tensor(self.output(inputs))

    def rows(self: P, rows: Any) -> P:
        """Return the model for some rows of the batch that `extras` belong to."""
        if not self.extras or len(self.extras[0]) == 1:
            return self
        return replace(self, extras=tuple(take(extra, rows) for extra in self.extras))

    def agree(self, found: Tensor, expected: Tensor) -> bool:
        """Compare two of its outputs, up to the rounding that another batch size or kernel brings."""
        return same_outputs(
            found, expected, HALF_ROUNDING if self.is_half_precision else 1e-3 if found.is_cpu else 1e-2
        )


def same_outputs(found: Tensor, expected: Tensor, rounding: float = 1e-4) -> bool:
    """Tell whether outputs differ by no more than a share of the largest."""
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(
        found, expected.to(found), rtol=0, atol=rounding * scale, equal_nan=True
    )
