"""Samples and maps as pictures. Rescaling happens here, and nowhere else."""

from collections.abc import Iterable

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw
from scipy.ndimage import binary_erosion
from torch import Tensor

from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.columns import to_numpy

SIDE = 104
FOR, AGAINST, NEUTRAL = (255, 30, 20), (40, 120, 255), (130, 130, 130)
_OUTLINE = (0, 255, 255)
_MOST_TRACES = 16


def _size(height: int, width: int, side: int) -> tuple[int, int]:
    scale = side / max(height, width)
    return max(round(width * scale), side // 4), max(round(height * scale), side // 4)


def _plane(values: np.ndarray) -> np.ndarray:
    """Return a volume as four evenly spaced slices, two by two, and a vector as one row."""
    if values.ndim < 3:
        return np.atleast_2d(values)
    first, second, third, fourth = values[np.arange(1, 8, 2) * len(values) // 8]
    return np.block([[first, second], [third, fourth]])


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
        return _traces(np.nan_to_num(_plane(pixels)).clip(0, 1), side)
    bands = [pixels] if pixels.ndim < 3 else pixels[:3] if len(pixels) >= 3 else [pixels.mean(0)]
    planes = np.stack([_plane(band) for band in bands], -1)
    levels = np.broadcast_to(np.nan_to_num(planes).clip(0, 1) * 255, (*planes.shape[:2], 3))
    enlarging = max(planes.shape[:2]) < side
    resample = Image.Resampling.NEAREST if enlarging else Image.Resampling.BILINEAR
    image = Image.fromarray(levels.round().astype(np.uint8))
    return np.asarray(image.resize(_size(image.height, image.width, side), resample))


def _stretch(values: np.ndarray, base: np.ndarray, resample: Image.Resampling) -> np.ndarray:
    image = Image.fromarray(np.ascontiguousarray(_plane(values), dtype=np.float32))
    return np.asarray(image.resize(base.shape[1::-1], resample))


def stretch_labels(labels: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return a map of whole numbers at the size of a picture."""
    return _stretch(labels, base, Image.Resampling.NEAREST).astype(int)


def overlay(base: np.ndarray, values: np.ndarray, signed: bool) -> np.ndarray:
    """Lay a map over a picture in grey: dark to yellow, or blue (against) to red (for) when signed."""
    heat = _stretch(np.nan_to_num(values / (np.abs(values).max() or 1)), base, Image.Resampling.BILINEAR)
    heat = (heat / (np.quantile(np.abs(heat), 0.995) or np.abs(heat).max() or 1)).clip(-1, 1)
    grey = base.mean(2, keepdims=True)
    if signed:
        colours, opacity = (
            np.where(heat[..., None] > 0, FOR, AGAINST),
            np.abs(heat)[..., None],
        )
        blend = 0.6 * grey * (1 - opacity) + colours * opacity
    else:
        blend = 0.3 * grey + 0.7 * colormaps["inferno"](heat.clip(0, 1), bytes=True)[..., :3]
    return blend.round().astype(np.uint8)


def outlined(base: np.ndarray, masks: Iterable[Tensor | np.ndarray]) -> np.ndarray:
    """Return a picture with the edge of each mask drawn in cyan."""
    result = base.copy()
    for mask in masks:
        inside = stretch_labels(to_numpy(mask), base) > 0
        result[inside & ~binary_erosion(inside)] = _OUTLINE
    return result
