"""Exact and near copies within the training set, and of it elsewhere."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_xai.records.sightings import SampleSignatures
from lightning_xai.stats.twins import Twins, TwinSearch

_COUNTED_ROWS, _BY_CHANCE = 20_000, 9.0


@dataclass(frozen=True)
class Pairs:
    """Samples, each with its nearest twin in the training set.

    Attributes:
        rows: The samples.
        twins: Their twins.
        exact: Whether the two inputs are equal.
        common: Whether a row's values are all so frequent that it may have a twin by chance.
    """

    rows: np.ndarray
    twins: np.ndarray
    exact: np.ndarray
    common: np.ndarray


class Duplicates:
    """The training set, ready to be searched. Equal inputs are one point of the search.

    Args:
        copies: Its signatures and hashes.
        of_rows: Whether the signatures are a table's columns, each in its own unit.
    """

    def __init__(self, copies: SampleSignatures, of_rows: bool) -> None:
        self.copies, self._of_rows = copies, of_rows
        self._hashes, self._firsts, self._kinds = np.unique(
            copies.hashes, return_index=True, return_inverse=True
        )
        self._some = copies.signatures[:: len(copies.hashes) // _COUNTED_ROWS + 1].astype(float)
        spread = self._some.std(0)
        self._mean, self._scale = self._some.mean(0), np.where(spread > 0, spread, 1)

    def _points(self, signatures: np.ndarray) -> np.ndarray:
        return ((signatures - self._mean) / self._scale).astype(np.float32) if self._of_rows else signatures

    @cached_property
    def _search(self) -> TwinSearch:
        return TwinSearch(self._points(self.copies.signatures[self._firsts]))

    def _pairs(self, signatures: np.ndarray, exact: Twins, near: Twins) -> Pairs:
        rows, twins, closeness = (
            np.concatenate(both) for both in zip(vars(exact).values(), vars(near).values(), strict=True)
        )
        order = np.argsort(closeness, kind="stable")
        order = order[np.unique(rows[order], return_index=True)[1]]
        return Pairs(rows[order], twins[order], closeness[order] < 0, self._common(signatures[rows[order]]))

    def _common(self, rows: np.ndarray) -> np.ndarray:
        if not self._of_rows:
            return np.zeros(len(rows), bool)
        surprise = np.zeros(len(rows))
        for known, own in zip(np.sort(self._some, 0).T, rows.T, strict=True):
            counts = known.searchsorted(own, "right") - known.searchsorted(own, "left")
            surprise += np.where(counts > 3, np.log(len(known) / np.maximum(counts, 1)), np.inf)
        return np.asarray(surprise < np.log(len(self._kinds)) + _BY_CHANCE)

    @cached_property
    def within(self) -> Pairs:
        """Each training sample that is a copy of an earlier one."""
        later = np.flatnonzero(self._firsts[self._kinds] != np.arange(len(self._kinds)))
        near = self._search.twins()
        ends = np.sort([self._firsts[near.rows], self._firsts[near.twins]], 0)
        exact = Twins(later, self._firsts[self._kinds[later]], np.full(len(later), -1.0))
        return self._pairs(self.copies.signatures, exact, Twins(ends[1], ends[0], near.closeness))

    def of(self, signatures: np.ndarray, hashes: np.ndarray) -> Pairs:
        """Return those of some other samples that have a twin in the training set."""
        places = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        equal = np.flatnonzero(self._hashes[places] == hashes)
        near = self._search.twins(self._points(signatures))
        exact = Twins(equal, self._firsts[places[equal]], np.full(len(equal), -1.0))
        return self._pairs(signatures, exact, Twins(near.rows, self._firsts[near.twins], near.closeness))
