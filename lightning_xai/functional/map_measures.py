"""How maps change from one pass to another, and where their mass lies."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.maskers.regions import Region, region_mask
from lightning_xai.model.devices import widest_float
from lightning_xai.records.cells import html_table, in_notebook
from lightning_xai.records.columns import to_numpy

_LARGE = 2**19


@dataclass(frozen=True)
class Drift:
    """Four measures per pair of maps, each (N,), and NaN where either map is empty.

    Attributes:
        distance: 1 - cosine: 0 for the same pattern at any scale, 1 for disjoint ones.
        rank_correlation: Spearman's correlation.
        top_k_overlap: The share of the highest positions that both maps have among their highest.
        centre_shift: How far the centre of mass moved, as a share of the diagonal.
    """

    distance: Tensor
    rank_correlation: Tensor
    top_k_overlap: Tensor
    centre_shift: Tensor

    def _repr_html_(self) -> str:
        columns = {"sample": range(len(self.distance))} | {
            name: own.tolist() for name, own in vars(self).items()
        }
        return in_notebook(
            html_table(pa.table(columns), "A distance of 0 is the same pattern, and 1 a disjoint one.")
        )


def _as_maps(values: Tensor | np.ndarray) -> Tensor:
    maps = values.detach() if isinstance(values, Tensor) else torch.tensor(to_numpy(values))
    large = maps.dtype == torch.float32 and _LARGE <= math.prod(maps.shape[1:]) < 2**23  # ranks stay exact
    return maps if large else maps.to(widest_float(maps.device))


def _ranks(flat: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each value's rank less their mean, and the share that it has among the `k` highest.

    Ties share.
    """
    # NumPy sorts several times as fast as torch does on a CPU.
    order = torch.from_numpy(flat.numpy().argsort(1)) if flat.is_cpu else flat.argsort(1)
    starts, count = F.pad(flat.gather(1, order).diff() != 0, (1, 0), value=True), flat.shape[1]
    runs = starts.cumsum(1).sub_(1)
    sizes = torch.zeros_like(flat).scatter_add_(1, runs, flat.new_ones(()).expand_as(flat))
    runs = torch.empty_like(runs).scatter_(1, order, runs)
    del order  # a volume's maps are large
    ends = sizes.cumsum(1)
    shares = (ends - (count - k)).div_(sizes).clamp_(0, 1).gather(1, runs)
    return ends.sub_(sizes.add_(count).div_(2)).gather(1, runs), shares


def is_empty(maps: Tensor | np.ndarray) -> Tensor:
    """Tell which of a batch of maps are all zero or not finite."""
    flat = torch.as_tensor(maps).flatten(1)
    return ~flat.any(1) | ~flat.isfinite().all(1)


def cosine(a: Tensor, b: Tensor) -> Tensor:
    """Return the cosine along the last axis; NaN where either side is all zero."""
    a, b = (side / side.abs().amax(-1, keepdim=True) for side in (a, b))
    return ((a * b).sum(-1) / (a.square_().sum(-1) * b.square_().sum(-1)).sqrt()).clamp(-1, 1)


def drift(before: Tensor | np.ndarray, after: Tensor | np.ndarray, *, top: float = 0.1) -> Drift:
    """Compare two batches of maps of the same samples.

    Args:
        before: Maps, (N, ...).
        after: Maps of the same shape.
        top: The share of positions that count as the highest. Ties at the cut count in equal parts.

    Examples:
        >>> drift(torch.tensor([[[1.0, 0.0]]]), torch.tensor([[[0.0, 5.0]]])).distance.tolist()
        [1.0]
    """
    maps = (first := _as_maps(before)), _as_maps(after).to(first)
    if maps[0].shape != maps[1].shape:
        raise ValueError(f"Maps must have one shape, got {tuple(maps[0].shape)} and {tuple(maps[1].shape)}.")
    if not 0 < top <= 1:
        raise ValueError(f"`top` must be a share in (0, 1], got {top!r}.")
    a, b = (values.flatten(1) for values in maps)
    k = math.ceil(round(top * a.shape[1], 9))
    ranks, highest = zip(_ranks(a, k), _ranks(b, k), strict=True)
    measures = (
        1 - cosine(a, b),
        cosine(*ranks),
        torch.minimum(*highest).sum(1, dtype=a.dtype) / k,
        (centre_of_mass(maps[0]) - centre_of_mass(maps[1])).norm(dim=1) / math.hypot(*maps[0].shape[1:]),
    )
    empty = is_empty(a) | is_empty(b)
    return Drift(*torch.stack(measures).masked_fill(empty, math.nan).cpu().double())


def centre_of_mass(maps: Tensor) -> Tensor:
    """Return the (N, axes) centre of each map's absolute values, in positions."""
    mass = maps.abs()
    centres = []
    for axis in range(1, maps.ndim):
        along = mass.movedim(axis, 1).reshape(len(maps), maps.shape[axis], -1).sum(2)
        centres.append(
            along @ torch.arange(along.shape[1], dtype=along.dtype, device=along.device) / along.sum(1)
        )
    return torch.stack(centres, 1)


def region_share(maps: Tensor | np.ndarray, region: Region, size: tuple[int, ...] | None = None) -> Tensor:
    """Return the share of each map's absolute values inside a region; NaN for an empty map.

    Args:
        maps: Maps, (N, h, w).
        region: A box (top, left, height, width), a mask, or a mask per sample.
        size: The size of the inputs, which the region refers to. By default that of the mask, or for a
            box that of the maps. A cell of a coarser map counts by the part of it that is inside.
    """
    mass = _as_maps(torch.as_tensor(to_numpy(maps))).abs()
    grid = tuple(mass.shape[1:])
    size = size or (tuple(region.shape[-len(grid) :]) if isinstance(region, Tensor | np.ndarray) else grid)
    inside = region_mask(region, len(mass), size, "region").cpu().double()
    for side, cells in zip(size, grid, strict=True):
        inside = inside.movedim(1, -1)
        inside = inside if side == cells else inside @ _overlap(side, cells)
    return ((mass * inside).flatten(1).sum(1) / mass.flatten(1).sum(1)).masked_fill(is_empty(mass), math.nan)


def _overlap(pixels: int, cells: int) -> Tensor:
    """Return the (pixels, cells) share of each cell that each pixel makes up."""
    edges = torch.arange(pixels + 1, dtype=torch.float64)[:, None] * cells / pixels - torch.arange(cells)
    return F.hardtanh(edges, 0, 1).diff(dim=0)
