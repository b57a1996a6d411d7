"""The sliding windows of occlusion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_xai.model.inputs import map_shape

Size = int | Sequence[int]
MOST_WINDOWS = 100_000


@dataclass(frozen=True)
class Windows:
    """Windows that start at multiples of the stride and cover every position. The last ones are cropped.

    Attributes:
        size: A window's extent along each axis.
        covers: For each axis, which positions each window covers: a boolean (windows, side) matrix.
    """

    size: tuple[int, ...]
    covers: tuple[Tensor, ...]

    @staticmethod
    def over(inputs: Tensor, window: Size | None, stride: Size | None) -> "Windows":
        """Lay windows over a batch: by default a quarter of each side, moved by half a window."""
        shape = map_shape(inputs)
        size = _per_axis("window", window, inputs) or tuple(max(round(side / 4), 1) for side in shape)
        steps = _per_axis("stride", stride, inputs) or tuple(max(extent // 2, 1) for extent in size)
        covers = []
        for side, extent, step in zip(shape, size, steps, strict=True):
            if extent > side:
                raise ValueError(f"`window` must fit inputs of size {shape}, got {size}.")
            if step > extent and extent < side:
                raise ValueError(f"`stride` {steps} would skip pixels; it must not exceed the window {size}.")
            starts = torch.arange(math.ceil((side - extent) / step) + 1, device=inputs.device)[:, None] * step
            positions = torch.arange(side, device=inputs.device)
            covers.append((positions >= starts) & (positions < starts + extent))
        windows = Windows(size, tuple(covers))
        if len(windows) > MOST_WINDOWS:
            raise ValueError(
                f"That makes {len(windows):,} windows per sample, and the limit is {MOST_WINDOWS:,}. "
                "Raise `stride`."
            )
        return windows

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of windows along each axis."""
        return tuple(len(cover) for cover in self.covers)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return where each window starts and stops, both (windows, axes)."""
        covers = [cover.cpu().numpy() for cover in self.covers]
        ends = [cover.argmax(1) for cover in covers], [cover.argmax(1) + cover.sum(1) for cover in covers]
        low, high = (np.stack(np.meshgrid(*end, indexing="ij"), -1).reshape(len(self), -1) for end in ends)
        return low, high

    def kept(self, indices: Tensor) -> Tensor:
        """Return a mask per index that is False inside that window."""
        hidden = torch.ones_like(indices, dtype=torch.bool)
        for axis, cover in enumerate(self.covers):
            along = indices // math.prod(self.counts[axis + 1 :]) % len(cover)
            hidden = hidden[..., None] & cover[along].view(len(indices), *[1] * axis, -1)
        return ~hidden

    def spread(self, values: Tensor) -> Tensor:
        """From (N, windows) values to the mean, at each position, over the windows that cover it."""
        values = values.unflatten(1, self.counts)
        for cover in self.covers:
            weights = cover.to(values.dtype)
            values = values.movedim(1, -1) @ (weights / weights.sum(0))
        return values


def _per_axis(argument: str, value: Size | None, inputs: Tensor) -> tuple[int, ...] | None:
    if value is None:
        return None
    axes = len(map_shape(inputs))
    sizes = tuple(value) if isinstance(value, Sequence) else (value,) * axes
    if len(sizes) == axes + 1 and sizes[0] == inputs.shape[1]:  # with the channels first, as in Captum
        sizes = sizes[1:]
    if len(sizes) != axes or not all(hasattr(size, "__index__") and size >= 1 for size in sizes):
        raise ValueError(f"`{argument}` must be a positive whole number or {axes} of them, got {value!r}.")
    return tuple(map(int, sizes))
