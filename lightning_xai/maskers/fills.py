"""What takes the place of a hidden part of an image."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from torch import Tensor

from lightning_xai.model.inputs import kind_of, map_shape, widen
from lightning_xai.records.columns import to_numpy

Fill = float | str | tuple[float, ...] | Tensor | np.ndarray
_LONGEST_MATRIX = 1024


def fill_for(inputs: Tensor, fill: Fill | Sequence[float], argument: str) -> Tensor:
    """Return a replacement for every value of `inputs`.

    Args:
        inputs: A batch.
        fill: A number; a value per channel; `"mean"`, each sample's own mean colour; `"blur"`, each sample
            under a Gaussian blur whose sigma is an eighth of its side; one image; or an image per sample.
        argument: The name under which the user passed `fill`.
    """
    shape, values = map_shape(inputs), widen(inputs)
    axes = tuple(range(inputs.ndim - len(shape), inputs.ndim))
    if isinstance(fill, str):
        if fill == "mean":
            return values.mean(axes, keepdim=True).expand_as(inputs)
        if fill == "blur" and max(shape) > _LONGEST_MATRIX:  # such as a sound
            return torch.from_numpy(
                gaussian_filter(to_numpy(values), [side / 8 for side in shape], axes=axes)
            ).to(values)
        if fill == "blur":
            for axis in axes:
                values = (values.movedim(axis, -1) @ _blur(values.shape[axis]).to(values)).movedim(-1, axis)
            return values
        raise ValueError(f"`{argument}` must be a number, 'mean', 'blur' or an image, got {fill!r}.")
    given = torch.tensor(to_numpy(fill)).to(values)
    if given.ndim == 1 and kind_of(inputs) == "images":
        given = given.view(-1, *[1] * len(shape))
    try:
        return given.expand_as(inputs)
    except RuntimeError as error:
        raise ValueError(
            f"`{argument}` must fit inputs of shape {tuple(inputs.shape)}: a value per channel, one image or "
            f"an image per sample. Got shape {to_numpy(fill).shape}."
        ) from error


@lru_cache(maxsize=4)
def _blur(side: int) -> Tensor:
    """Return the matrix that blurs along an axis."""
    with torch.inference_mode(False):
        return torch.from_numpy(gaussian_filter1d(np.eye(side, dtype=np.float32), side / 8))


def describe(fill: Any) -> str:
    """Return a short name for a fill."""
    if isinstance(fill, str):
        return fill
    values = to_numpy(fill)
    return "image" if values.ndim > 1 else ", ".join(f"{value:g}" for value in values.reshape(-1))
