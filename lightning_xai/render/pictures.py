"""Samples as pictures."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from scipy.ndimage import binary_erosion
from torch import Tensor

from lightning_xai.model.inputs import widen
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.columns import to_numpy
from lightning_xai.render.heat import plane, stretch_labels

SIDE = 104
_OUTLINE = (0, 255, 255)
_MOST_TRACES = 16


def _size(height: int, width: int, side: int) -> tuple[int, int]:
    scale = side / max(height, width)
    return max(round(width * scale), side // 4), max(round(height * scale), side // 4)


def _is_signal(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or (len(shape) == 2 and shape[0] <= _MOST_TRACES and shape[1] >= 4 * shape[0])


def _traces(channels: np.ndarray, side: int) -> np.ndarray:
    """Draw each channel of a signal, from 0 to 1, in a band of its own."""
    image = Image.new("RGB", (2 * side, 2 * side))
    band, times = 2 * side / len(channels), np.linspace(0, 2 * side - 1, channels.shape[1])
    for index, values in enumerate(channels):
        heights = band * (index + 0.95 - 0.9 * values)
        ImageDraw.Draw(image).line(np.column_stack([times, heights]).ravel().tolist(), "white", 3)
    return np.asarray(image.reduce(2))


def reduced(sample: Any) -> Any:
    """Return a large image or volume with no more values than its `picture` needs, and all else as it is."""
    if not isinstance(sample, Tensor) or sample.ndim < 3 or sample[0].numel() <= (3 * SIDE) ** 2:
        return sample
    if sample.ndim == 4:  # of eight slices, `plane` picks those that it would of all
        sample = torch.stack([sample[:, index * sample.shape[1] // 8] for index in range(8)], 1)
    step = min(max(max(sample.shape[-2:]) // (2 * SIDE), 1), *sample.shape[-2:])
    return F.avg_pool2d(widen(sample), step)


def picture(sample: Tensor, space: PixelSpace, like: Tensor | None = None, side: int = SIDE) -> np.ndarray:
    """Return one sample as a uint8 RGB picture whose longer edge is `side`.

    Pixels outside the bounds, as normalised inputs without `normalize` are, are stretched to fit. A changed
    sample takes its scale from the original, `like`, so that the change stays visible.
    """
    basis = (sample if like is None else like)[None].nan_to_num()
    low, high = space.low, space.high
    if space.excess(basis) or not np.isfinite(high - low):
        low, high = (float(value) for value in torch.aminmax(space.to_pixels(basis)))
    pixels = (to_numpy(space.to_pixels(sample[None])[0]) - low) / ((high - low) or 1)
    if _is_signal(pixels.shape):
        return _traces(np.nan_to_num(plane(pixels)).clip(0, 1), side)
    bands = [pixels] if pixels.ndim < 3 else pixels[:3] if len(pixels) >= 3 else [pixels.mean(0)]
    planes = np.stack([plane(band) for band in bands], -1)
    levels = np.broadcast_to(np.nan_to_num(planes).clip(0, 1) * 255, (*planes.shape[:2], 3))
    enlarging = max(planes.shape[:2]) < side
    resample = Image.Resampling.NEAREST if enlarging else Image.Resampling.BILINEAR
    image = Image.fromarray(levels.round().astype(np.uint8))
    return np.asarray(image.resize(_size(image.height, image.width, side), resample))


def outlined(base: np.ndarray, masks: Iterable[Tensor | np.ndarray]) -> np.ndarray:
    """Return a picture with the edge of each mask drawn in cyan."""
    result = base.copy()
    for mask in masks:
        inside = stretch_labels(to_numpy(mask), base) > 0
        result[inside & ~binary_erosion(inside)] = _OUTLINE
    return result
