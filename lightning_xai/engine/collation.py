"""Which sample each row of a batch is, where a `collate_fn` drops samples or changes their order.

The samples are loaded again from a copy of the dataset, and collated once together and once each alone.
"""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_xai.engine.datasets import loading_copy, state_restored
from lightning_xai.model.compat import tree_map_only
from lightning_xai.model.structure import is_empty, named_data

# Most texts may be cut to the same length, so it takes many samples to see a sort. Large ones stop it early.
_TRIAL_SAMPLES, _TRIAL_BYTES = 64, 2**24


@dataclass(frozen=True)
class Collation:
    """Whether a `collate_fn` changes the order of samples, and whether it replaces those that it drops."""

    sorts: bool = False
    refills: bool = False


_TRIED: WeakKeyDictionary[Any, Collation] = WeakKeyDictionary()


def collation_of(loader: Any, indices: np.ndarray) -> Collation:
    """Return what a loader's `collate_fn` does to samples. Each loader's is tried once."""
    if not isinstance(loader, DataLoader) or loader.collate_fn is default_collate or loader.batch_size == 1:
        return Collation()
    if loader not in _TRIED:
        chosen = np.random.default_rng(0).permutation(indices)[:_TRIAL_SAMPLES].tolist()
        with state_restored(loader.collate_fn):
            samples, alone, _ = _kept(loader, chosen, _TRIAL_BYTES)
            both_ways = (_matches(loader, samples[::way], alone[::way], len(samples)) for way in (1, -1))
            sorts = any(_is_permuted(matches) for matches in both_ways)
            _TRIED[loader] = Collation(sorts, bool(samples) and _refills(loader, samples[0], alone[0]))
    return _TRIED[loader]


def _is_permuted(matches: np.ndarray) -> bool:
    """Tell whether each row matches a sample of its own, but not the one in its place."""
    return not matches.diagonal().all() and bool(matches[linear_sum_assignment(matches, maximize=True)].all())


def _refills(loader: Any, sample: Any, alone: list[Tensor]) -> bool:
    """Tell whether a sample that is None, or full of NaN, is replaced by a sound one."""
    spoiled = tree_map_only(Tensor, lambda own: own * math.nan if own.is_floating_point() else own, sample)
    for bad in (None, *[spoiled] * _has_nans(_tensors(spoiled))):
        with suppress(Exception):  # most functions do not expect such a sample
            together = _tensors(_collate(loader, [sample, bad]))
            is_longer = sum(own.numel() for own in together) > sum(own.numel() for own in alone)
            # A function that only replaces the NaN themselves is found out when a batch is loaded again.
            if is_longer and not _has_nans(together):
                return True
    return False


def _has_nans(tensors: list[Tensor]) -> bool:
    return any(bool(own.isnan().any()) for own in tensors)


def _collate(loader: Any, samples: list[Any]) -> Any:
    """Collate copies of some samples, since the function may pad them in place."""
    copies = tree_map_only(Tensor, Tensor.clone, samples)
    return loader.collate_fn(tree_map_only(object, copy.copy, copies))


def rows_of(loader: Any, indices: Sequence[int], size: int, is_reordered: bool) -> np.ndarray | None:
    """Return the place among some indices of each row of their batch, or None if that does not show.

    There are fewer places than rows if the function has refilled the batch.
    """
    with state_restored(loader.collate_fn):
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


def _kept(
    loader: Any, indices: Sequence[int], most_bytes: float = math.inf
) -> tuple[list[Any], list[list[Tensor]], np.ndarray]:
    """Return the samples that are not dropped, the tensors of each one's own batch, and their places."""
    dataset, samples, alone, places = loading_copy(loader.dataset), [], [], []
    for place, index in enumerate(indices):
        with suppress(Exception):  # a sample that is dropped gives nothing, or raises an error
            sample = dataset[index]
            if not is_empty(batch := _collate(loader, [sample])):
                alone.append(_tensors(batch))
                samples.append(sample)
                places.append(place)
                most_bytes -= sum(own.nbytes for own in alone[-1])
        if most_bytes < 0 and len(samples) > 1:
            break
    return samples, alone, np.array(places, int)


def _tensors(batch: Any) -> list[Tensor]:
    return [data for _, data in named_data(batch) if isinstance(data, Tensor)]


def _matches(loader: Any, samples: list[Any], alone: list[list[Tensor]], size: int) -> np.ndarray:
    """Return a matrix that says, for each row of the samples' batch, which samples it may be."""
    matches = np.ones((size, len(samples)), bool)
    with suppress(Exception):  # where the user's function fails on this batch, nothing is ruled out
        together = _tensors(_collate(loader, samples))
        if len(together) > len(alone[0]):  # each sample keeps its own tensors, as a detector's do
            firsts = together[:size], together[:: len(together) // size]
            forms = (
                np.array([[torch.equal(row, own[0]) for own in alone] for row in rows]) for rows in firsts
            )
            return next((own for own in forms if own.shape == matches.shape and own.any(1).all()), matches)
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
