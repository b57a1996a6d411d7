"""Cutting an image into superpixels."""

import math
from typing import Any

import numpy as np
from skimage.segmentation import quickshift, slic

from lightning_xai.records.columns import to_numpy

METHODS = ("slic", "quickshift", "grid")
_LARGEST_SIDE = 128  # SLIC finds the same borders on a larger image, only more slowly


def segment(image: np.ndarray, method: Any, count: int | None) -> np.ndarray:
    """Return each position's part, numbered from 0.

    Args:
        image: (*positions, channels), at any scale.
        method: One of `METHODS`, a label map, or a function from the image, scaled to [0, 1], to one.
        count: About how many parts to make. By default one per 48 pixels, but from 8 to 50.
    """
    shape = image.shape[:-1]
    if isinstance(method, str) or callable(method):
        image = np.nan_to_num(image, posinf=0, neginf=0)
        image = (image - image.min()) / (np.ptp(image) or 1)
        wanted = count or min(max(math.prod(shape) // 48, 8), 50)
        labels = method(image) if callable(method) else _by_name(image, method, wanted)
    else:
        labels = method
    labels = to_numpy(labels)
    if labels.shape != shape:
        raise ValueError(f"`segments` must be a label map of the image's size {shape}, got {labels.shape}.")
    return np.unique(labels, return_inverse=True)[1].reshape(shape)


def _by_name(image: np.ndarray, method: str, count: int) -> np.ndarray:
    shape, colour = image.shape[:-1], image.shape[-1] == 3
    if method == "grid":
        return _grid(shape, count)
    if method == "quickshift":
        kernel = min(max(math.sqrt(math.prod(shape) / count) / 8, 1), 4)
        ratio = 0.2 if colour else 20  # lightness runs to 100 in the Lab space that colours are taken to
        return np.asarray(quickshift(image, ratio, kernel, 50 * kernel, convert2lab=colour))
    step = max(min(shape) // (_LARGEST_SIDE - 16), 1)
    small = image[(slice(None, None, step),) * len(shape)]
    labels = slic(
        small, count, compactness=20 if colour else 0.5, sigma=1, convert2lab=colour, max_num_iter=5
    )
    if len(np.unique(labels)) < count / 3:  # in noise, SLIC's pieces merge into a few
        return _grid(shape, count)
    return np.asarray(labels[np.ix_(*(np.arange(side) // step for side in shape))])


def _grid(shape: tuple[int, ...], count: int) -> np.ndarray:
    cell = (math.prod(shape) / count) ** (1 / len(shape))
    cells = [min(max(round(side / cell), 1), side, count) for side in shape]
    along = [np.arange(side) * number // side for side, number in zip(shape, cells, strict=True)]
    return np.asarray(np.ravel_multi_index(np.ix_(*along), cells))
