"""Which sample each row of a batch is, where a `collate_fn` drops samples or changes their order.

The samples are loaded again from a copy of the dataset, and collated once together and once each alone.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_xai.engine.datasets import loading_copy
from lightning_xai.model.structure import is_empty, named_data

_TRIAL_SAMPLES = 6
_REORDERS: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def reorders(loader: Any, indices: np.ndarray) -> bool:
    """Tell whether a loader's `collate_fn` can move samples: it sorts them, or refills after a drop."""
    if not isinstance(loader, DataLoader) or loader.collate_fn is default_collate or loader.batch_size == 1:
        return False
    if loader not in _REORDERS:
        places = np.unique(np.linspace(0, len(indices) - 1, _TRIAL_SAMPLES).astype(int))
        samples, alone, _ = _kept(loader, indices[places].tolist())
        both_ways = (_matches(loader, samples[::way], alone[::way], len(samples)) for way in (1, -1))
        sorts = not all(matches.diagonal().all() for matches in both_ways)
        _REORDERS[loader] = sorts or (bool(samples) and _refills(loader, samples[0], alone[0]))
    return _REORDERS[loader]


def _refills(loader: Any, sample: Any, alone: list[Tensor]) -> bool:
    with suppress(Exception):  # most functions do not expect a sample to be None
        together = _tensors(copy.copy(loader.collate_fn)([copy.copy(sample), None]))
        return any(whole.numel() > part.numel() for whole, part in zip(together, alone, strict=True))
    return False


def rows_of(loader: Any, indices: Sequence[int], size: int, is_reordered: bool) -> np.ndarray | None:
    """Return the place among some indices of each row of their batch, or None if that does not show.

    There are fewer places than rows if the function has refilled the batch.
    """
    samples, alone, places = _kept(loader, indices)
    if len(places) < size or (len(places) == size and not is_reordered):
        return places
    matches = _matches(loader, samples, alone, size)
    rows, order = linear_sum_assignment(matches, maximize=True)
    could_swap = np.ones_like(matches)  # a sample that has no row could take any row that it matches
    could_swap[:, order] = matches[:, order].T
    is_clear = all(
        _are_equal(alone[order[row]], alone[other]) for row, other in np.argwhere(matches & could_swap)
    )
    return places[order] if is_clear and matches[rows, order].all() else None


def _kept(loader: Any, indices: Sequence[int]) -> tuple[list[Any], list[list[Tensor]], np.ndarray]:
    """Return the samples that are not dropped, the tensors of each one's own batch, and their places."""
    samples, alone, places = [], [], []
    if not hasattr(loader.dataset, "__del__"):  # the end of a copy would close the original's files
        dataset, collate = loading_copy(loader.dataset), copy.copy(loader.collate_fn)
        for place, index in enumerate(indices):
            with suppress(Exception):  # a sample that is dropped gives nothing, or raises an error
                sample = dataset[index]
                if not is_empty(batch := collate([copy.copy(sample)])):
                    alone.append(_tensors(batch))
                    samples.append(sample)
                    places.append(place)
    return samples, alone, np.array(places, int)


def _tensors(batch: Any) -> list[Tensor]:
    return [data for _, data in named_data(batch) if isinstance(data, Tensor)]


def _matches(loader: Any, samples: list[Any], alone: list[list[Tensor]], size: int) -> np.ndarray:
    """Return a matrix that says, for each row of the samples' batch, which samples it may be."""
    matches = np.ones((size, len(samples)), bool)
    with suppress(Exception):  # where the user's function fails on this batch, nothing is ruled out
        together = _tensors(copy.copy(loader.collate_fn)([copy.copy(sample) for sample in samples]))
        for whole, *parts in list(zip(together, *alone, strict=True)):
            forms = (_holds(whole, parts, size, axis, end) for axis in (0, 1) for end in (False, True))
            # A tensor that the function computes from the whole batch, or at random, has no such form.
            matches &= next((own for own in forms if own.any(0).sum() >= size and own.any(1).all()), matches)
    return matches


def _holds(whole: Tensor, parts: list[Tensor], size: int, axis: int, at_end: bool) -> np.ndarray:
    """Return which rows of a padded tensor, along an axis, begin or end with each part."""
    found = np.zeros((size, len(parts)), bool)
    for column, part in enumerate(parts if whole.shape[axis:][:1] == (size,) else ()):
        if part.ndim == whole.ndim and part.shape[axis] == 1:
            rows, part = whole.movedim(axis, 0), part.movedim(axis, 0)
            crop = (slice(-side, None) if at_end else slice(side) for side in part.shape[1:])
            if (rows := rows[(slice(None), *crop)]).shape[1:] == part.shape[1:]:
                found[:, column] = (rows == part)[..., None].flatten(1).all(1).cpu().numpy()
    return found


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
