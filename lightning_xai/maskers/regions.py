"""Named regions of an image, as masks in which True is inside."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.records.columns import to_numpy
from lightning_xai.records.names import is_listed

Region = Tensor | np.ndarray | Sequence[int]


def region_mask(
    region: Any, count: int, shape: tuple[int, ...], name: str, device: torch.device | None = None
) -> Tensor:
    """Return a region as a boolean (count, *shape) tensor.

    Args:
        region: A box (top, left, height, width), one mask, or a mask per sample. Values above 0.5 are inside.
        count: The number of samples.
        shape: The shape of a sample's map.
        name: What to call the region in an error.
        device: Where it is wanted; by default where it is.
    """
    if is_listed(region) and len(region) == 2 * len(shape) and np.ndim(region[0]) == 0:
        return _box(region, shape, name, device).expand(count, *shape)
    mask = (region if isinstance(region, Tensor) else torch.tensor(to_numpy(region))).gt(0.5).to(device)
    if tuple(mask.shape) not in (shape, (1, *shape), (1, 1, *shape), (count, *shape), (count, 1, *shape)):
        raise ValueError(
            f"Region {name!r} must be a box (top, left, height, width), a mask of shape {shape} or "
            f"{count} such masks; got shape {tuple(mask.shape)}. Resize masks together with the images."
        )
    return mask.reshape(-1, *shape).expand(count, *shape)


def _box(box: Sequence[int], shape: tuple[int, ...], name: str, device: torch.device | None) -> Tensor:
    spans = list(zip(box[: len(shape)], box[len(shape) :], shape, strict=True))
    if not all(start % 1 == size % 1 == 0 <= start < start + size <= side for start, size, side in spans):
        raise ValueError(
            f"Region {name!r} must be a box (top, left, height, width) of whole pixels inside inputs of "
            f"size {shape}, got {tuple(box)}."
        )
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    mask[tuple(slice(int(start), int(start + size)) for start, size, _ in spans)] = True
    return mask
