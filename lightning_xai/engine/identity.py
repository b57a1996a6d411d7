"""Which sample is which, where the user gives no ids; and which samples are a sampler's padding."""

import math
from collections import Counter
from collections.abc import Sized
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from lightning_xai.engine.collation import collation_of, rows_of
from lightning_xai.engine.compat import batch_sampler_of, sharded_sampler
from lightning_xai.model.fingerprints import sample_hashes
from lightning_xai.records.columns import scramble, to_numpy


class Order:
    """Follows one rank through one loader.

    Where the loader's order is fixed, a sample's id is its index in the dataset. Where it is not, the id is a
    fingerprint of the input and the label, which cannot pair two different samples.
    """

    def __init__(self, loader: Any, rank: int, ranks: int, has_ids: bool) -> None:
        self._loader, self._has_ids = loader, has_ids
        batches = batch_sampler_of(loader)
        sampler = getattr(batches, "sampler", getattr(loader, "sampler", None))
        self._seen, self._size = 0, math.inf
        self._batches = batches if type(batches) is BatchSampler else None
        self._items = 0  # of the dataset, so far
        self._apart: bool | None = None  # whether the samples are not the dataset's items, but, say, nodes
        self._was_short = False  # whether a batch has had fewer samples than items
        self._rank, self._ranks = rank, ranks
        self.sharded = isinstance(sampler, DistributedSampler)
        fixed = ranks == 1
        if isinstance(sampler, DistributedSampler):
            self._rank, self._ranks = sampler.rank, sampler.num_replicas
            self._size = len(sampler.dataset)  # type: ignore[arg-type]
            fixed = not sampler.shuffle and type(sampler).__name__.removeprefix("Unrepeated").startswith(
                "DistributedSampler"
            )
            # Lightning shards any other sampler by wrapping it.
            sampler = range(self._size) if (inner := sharded_sampler(sampler)) is None else inner
        indices = range(len(sampler)) if type(sampler) is SequentialSampler else sampler
        # A dataset of ready batches has no index per sample, so its samples are counted.
        self._counted = ranks == 1 and batches is None and type(sampler) is SequentialSampler
        fixed &= type(batches) is BatchSampler and getattr(loader, "in_order", True)
        self._indices = np.asarray(indices) if fixed and isinstance(indices, list | tuple | range) else None
        if self._indices is not None and np.unique(self._indices).size < len(self._indices):
            self._indices = np.arange(len(self._indices))

    @property
    def fixed(self) -> bool:
        """Whether ids are dataset indices."""
        return self._counted or self._indices is not None

    def originals(self, positions: np.ndarray) -> np.ndarray:
        """Return positions in the pass, with those of a sampler's padding replaced by what they repeat."""
        return positions if self._apart or math.isinf(self._size) else positions % int(self._size)

    def expected(self, batches: float, first: int) -> int:
        """Return how many samples all ranks will record in at most so many batches each, or 0 if unknown.

        `first` is how many the first batch had. Where some of it were dropped, nothing is known of the rest.
        """
        own = self._batches
        if own is None or not isinstance(own.sampler, Sized) or first < min(own.batch_size, len(own.sampler)):
            return 0
        return int(min(min(len(own), batches) * own.batch_size, len(own.sampler))) * (
            self._ranks if self.sharded else 1
        )

    def advance(self, rows: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions in the whole pass of some rows of the next batch, and which are no padding."""
        items = self._next_items(size)
        if items < size and np.array_equal(rows, np.arange(items)):  # the other rows are their neighbours
            size = items
        if size <= items and not self._apart and (kept := self._collated(items, size)) is not None:
            rows, size = kept[rows], items
        if self._apart is None:
            self._apart = size != items
        elif self._indices is not None and not self._has_ids and self._is_shifted(items, size):
            raise _unknown_rows("drops")
        self._was_short |= size < items
        positions = self._rank + self._ranks * (self._seen + rows)
        first = self._rank + self._ranks * self._items
        self._seen, self._items = self._seen + size, self._items + items
        return positions, np.full(len(rows), first < self._size) if self._apart else positions < self._size

    def skip(self, size: int) -> None:
        """Go past a batch of `size` samples that is not recorded, or of which the `collate_fn` left none."""
        items = self._next_items(size)
        self._seen, self._items = self._seen + (size if self._apart else items), self._items + items

    def _is_shifted(self, items: int, size: int) -> bool:
        """Tell whether some batches have a sample for each item of the dataset, and others have fewer."""
        assert self._batches is not None
        return self._was_short and size == items == self._batches.batch_size if self._apart else size < items

    def _collated(self, items: int, size: int) -> np.ndarray | None:
        """Return which of the next items each row of their batch is, or None if unknown or not needed."""
        positions = self._rank + self._ranks * (self._items + np.arange(items))
        # With the user's own ids, the places matter only to tell a sampler's padding from the real samples.
        if self._indices is None or (self._has_ids and not (positions >= self._size).any()):
            return None if self._apart is None else np.arange(size)
        collation = collation_of(self._loader, self._indices)
        if size == items and not (collation.sorts or collation.refills):
            return None
        indices = self._indices[positions % len(self._indices)].tolist()
        places = rows_of(self._loader, indices, size, collation.sorts)
        if places is None and collation.sorts and not self._has_ids:
            raise _unknown_rows("reorders")
        if places is not None and len(places) < size == items and not self._has_ids:
            raise ValueError(
                "The loader's `collate_fn` replaces the samples that it drops with others, which would then "
                "count twice and under wrong ids. Let it only drop them in validation."
            )
        if places is not None and len(places) == size:
            return places
        return np.arange(size) if self._has_ids and self._apart is not None else None

    def _next_items(self, size: int) -> int:
        if self._batches is None or not isinstance(self._batches.sampler, Sized):
            return size
        return min(self._batches.batch_size, len(self._batches.sampler) - self._items)

    def ids(self, positions: np.ndarray, inputs: Any, labels: np.ndarray) -> pa.Array:
        """Return the ids of samples that are not padding."""
        if self._counted or (self._apart and self._indices is not None):
            return pa.array(positions)
        if self._indices is None:
            keys = scramble(
                scramble(_hashes(inputs, positions))
                + (labels.view(np.uint64) if labels.dtype == float else labels.astype(np.uint64))
            )
            return pa.array([f"{key:016x}" for key in keys.tolist()])
        if positions.max() >= len(self._indices):
            raise ValueError("The batches hold more samples than the dataset has. Pass Recorder(ids=...).")
        return pa.array(self._indices[positions])


def _unknown_rows(verb: str) -> ValueError:
    return ValueError(
        f"The loader's `collate_fn` {verb} samples, and we cannot tell which, so a sample's place is not its "
        "index in the dataset. Put an id into each sample, and pass Recorder(ids=...)."
    )


def _hashes(inputs: Any, positions: np.ndarray) -> np.ndarray:
    """Return each sample's hash, or its position where it has no content to hash."""
    known = isinstance(inputs, Tensor) or inputs[0] is not None
    return (to_numpy(sample_hashes(inputs)) if known else positions).astype(np.uint64)


def number_twins(ids: pa.Array) -> pa.Array:
    """Make fingerprints unique: a second identical sample gets the suffix `-2`."""
    seen: Counter[str] = Counter()

    def numbered(name: str) -> str:
        seen[name] += 1
        return name if seen[name] == 1 else f"{name}-{seen[name]}"

    return pa.array(map(numbered, ids.to_pylist()), pa.string(), size=len(ids))
