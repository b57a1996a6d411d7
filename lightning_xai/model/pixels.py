"""Between the units that the model reads and the units of the pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_xai.model.devices import constant
from lightning_xai.records.columns import to_numpy

Channels = float | Sequence[float] | Tensor
Normalize = tuple[Channels, Channels]
Bounds = tuple[float, float]


@dataclass(frozen=True)
class PixelSpace:
    """Says that inputs = (pixels - mean) / std, and that pixels lie in [low, high]."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    low: float = 0.0
    high: float = 1.0

    @staticmethod
    def of(normalize: Normalize | None, bounds: Bounds | None) -> "PixelSpace":
        """Build it from the user's `normalize` and `bounds`."""
        try:
            mean, std = (_floats(part) for part in ((0, 1) if normalize is None else normalize))
        except (TypeError, ValueError) as error:
            raise ValueError(f"`normalize` must be (mean, std), got {normalize!r}.") from error
        if not all(0 < value < math.inf for value in std) or not all(map(math.isfinite, mean)):
            raise ValueError(f"`normalize` must have a finite mean and a positive std, got {normalize!r}.")
        limits = (-math.inf, math.inf) if bounds is None else _floats(bounds)
        if len(limits) != 2 or not limits[0] < limits[1]:
            raise ValueError(f"`bounds` must be (low, high) with low < high, or None; got {bounds!r}.")
        return PixelSpace(mean, std, limits[0], limits[1])

    def statistics(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the std, shaped to broadcast against `inputs`."""
        for part in (self.mean, self.std):
            if len(part) not in (1, inputs.shape[1]):
                raise ValueError(
                    f"`normalize` must have one value or one per channel, got {len(part)} for inputs of "
                    f"shape {tuple(inputs.shape)}."
                )
        dtype, shape = torch.promote_types(inputs.dtype, torch.float32), (1, -1, *[1] * (inputs.ndim - 2))
        mean, std = (constant(part, dtype, inputs.device).view(shape) for part in (self.mean, self.std))
        return mean, std

    def to_pixels(self, inputs: Tensor) -> Tensor:
        """Undo the normalisation, in at least float32."""
        mean, std = self.statistics(inputs)
        return inputs * std + mean

    def to_inputs(self, pixels: Tensor) -> Tensor:
        """Apply the normalisation."""
        mean, std = self.statistics(pixels)
        return (pixels - mean) / std

    def extremes(self, inputs: Tensor) -> Tensor:
        """Return the lowest and the highest pixel."""
        return torch.stack(torch.aminmax(self.to_pixels(inputs)))

    def excess(self, inputs: Tensor, extremes: Tensor | None = None) -> tuple[float, float] | None:
        """Return the range of the pixels if it passes the bounds by more than rounding, else None."""
        low, high = (self.extremes(inputs) if extremes is None else extremes).tolist()
        rounding = torch.finfo(inputs.dtype).eps if inputs.is_floating_point() else 0.0
        slack = max(rounding, 1e-5) * max(abs(low), abs(high), *map(abs, self.mean))
        return None if self.low - slack <= low and high <= self.high + slack else (low, high)

    def check(self, inputs: Tensor, method: str, extremes: Tensor | None = None) -> None:
        """Raise `ValueError` if the inputs are not pixels within the bounds."""
        if found := self.excess(inputs, extremes):
            if math.isnan(found[0]):
                raise ValueError(
                    f"{method} cannot change inputs that hold NaN. Fill those values in, or leave the "
                    "samples out."
                )
            raise ValueError(
                f"{method} works in pixel units, within bounds=({self.low:g}, {self.high:g}), but the pixels "
                f"span {found[0]:.4g} to {found[1]:.4g}. If the inputs are normalised, pass their "
                "normalize=(mean, std); otherwise pass their range as bounds=(low, high), or bounds=None. "
                "In a Trainer both belong to the Recorder."
            )


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(to_numpy(values).astype(float).reshape(-1).tolist())
