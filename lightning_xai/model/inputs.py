"""What a batch of inputs is: its kind, the order of its axes, and its type. `pixels.py` has its scale."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.records.columns import to_numpy

Kind = Literal["texts", "integers", "rows", "signals", "images", "other"]
_COLOUR_CHANNELS = (1, 3, 4)


def kind_of(inputs: Any) -> Kind:
    """Return what a batch holds.

    A matrix of `"integers"` may be token ids or a table, so no method takes it for either unless a masker
    says which. `"signals"` have no axis of channels to sum over, and `"images"`, which include volumes, have.
    """
    axes = getattr(inputs, "ndim", 1)
    if axes >= 3:
        return "images" if axes >= 4 else "signals"
    if axes == 2:
        return "integers" if isinstance(inputs, Tensor) and not inputs.is_floating_point() else "rows"
    return "texts" if all(isinstance(item, str) for item in inputs) else "other"


def map_shape(inputs: Tensor) -> tuple[int, ...]:
    """Return the shape of one sample's map: the sample's own, less the channels of an image or a volume."""
    return tuple(inputs.shape[2:] if kind_of(inputs) == "images" else inputs.shape[1:])


def with_channel_axis(maps: Tensor, inputs: Tensor) -> Tensor:
    """Return a batch of maps or masks shaped to broadcast against `inputs`."""
    return maps[:, None] if kind_of(inputs) == "images" else maps


def widen(values: Tensor) -> Tensor:
    """Return `values` in float32, or in float64 if they have it."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def as_tensor(inputs: Any, argument: str = "inputs") -> Tensor:
    """Return a tensor, an array or a DataFrame of numbers as a tensor."""
    if isinstance(inputs, Tensor):
        return inputs.detach()
    try:
        values = inputs.to_numpy(float, na_value=np.nan) if hasattr(inputs, "iloc") else to_numpy(inputs)
        return torch.tensor(values.copy())
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{argument}` must be a numeric tensor or array, got {type(inputs)}.") from error


def take(batch: Any, rows: Any) -> Any:
    """Return a copy of some rows (a slice or indices) of a tensor, an array, a DataFrame or a list."""
    if isinstance(rows, Tensor):
        rows = rows.to(batch.device) if isinstance(batch, Tensor) else rows.tolist()
    if isinstance(batch, Tensor):
        return batch[rows].clone()
    if hasattr(batch, "copy") and hasattr(batch, "shape"):
        return getattr(batch, "iloc", batch)[rows].copy()
    return list(batch[rows]) if isinstance(rows, slice) else [batch[row] for row in rows]


@dataclass(frozen=True)
class Layout:
    """How a model wants its inputs. Methods work on tensors with their channels first, whatever it is.

    Attributes:
        channels_last: Whether images are (N, height, width, channels).
        as_array: Whether it wants NumPy arrays.
        float_scale: For a model of integer images: the factor by which it wants them as floats.
    """

    channels_last: bool = False
    as_array: bool = False
    float_scale: float = 1.0

    @staticmethod
    def of(inputs: Any, module: nn.Module | None = None) -> "Layout":
        """Read it off a batch. The model's first convolution settles a shape that can be read both ways."""
        shape: tuple[int, ...] = getattr(inputs, "shape", ())
        last = len(shape) in (4, 5) and shape[-1] in _COLOUR_CHANNELS and shape[1] > max(_COLOUR_CHANNELS)
        if last and module is not None:
            first = next((one for one in module.modules() if isinstance(one, nn.Conv2d | nn.Conv3d)), None)
            last = first is None or first.in_channels != shape[1]
        return Layout(last)

    def standard(self, inputs: Any) -> Any:
        """Return the user's batch with its channels first."""
        return inputs.movedim(-1, 1) if self.channels_last else inputs

    def original(self, inputs: Any) -> Any:
        """Return a batch with its channels where the user has them."""
        return inputs.movedim(1, -1).contiguous() if self.channels_last else inputs

    def for_model(self, inputs: Any) -> Any:
        """Return a batch as the model wants it."""
        if self.float_scale != 1 and inputs.is_floating_point():
            inputs = inputs * self.float_scale
        return self.original(inputs).numpy() if self.as_array else self.original(inputs)
