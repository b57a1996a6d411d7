"""Paired errors: which samples two models get right, and whether the difference is chance."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.records.cells import html_table, in_notebook
from lightning_xai.records.columns import as_column, check_length, group_codes
from lightning_xai.records.ledger import match_ids
from lightning_xai.records.names import check_choice
from lightning_xai.stats.paired import sign_flip_test

CELLS = ("both_right", "only_a", "only_b", "both_wrong")


@dataclass(frozen=True)
class PairedTable:
    """How many samples both models get right, only one does, or neither does.

    Attributes:
        p_value: Two-sided and exact, for the hypothesis that neither model is better.
        cells: Each sample's cell, as an index into (both_right, only_a, only_b, both_wrong).
    """

    both_right: int
    only_a: int
    only_b: int
    both_wrong: int
    p_value: float
    cells: np.ndarray = field(repr=False)
    _ids: pa.Array | None = field(repr=False)

    @property
    def counts(self) -> tuple[int, int, int, int]:
        """The four cells."""
        return self.both_right, self.only_a, self.only_b, self.both_wrong

    def _repr_html_(self) -> str:
        row = dict(zip(CELLS, self.counts, strict=True)) | {"p_value": self.p_value}
        return in_notebook(
            html_table([row], "Who is right on how many samples, and the test that neither is better.")
        )

    def ids(self, cell: str) -> list[Any]:
        """Return the ids behind a cell, or the row numbers where no ids were given."""
        check_choice("cell", cell, CELLS)
        rows = np.flatnonzero(self.cells == CELLS.index(cell))
        return list(rows.tolist() if self._ids is None else self._ids.take(rows).to_pylist())


def paired_errors(
    correct_a: Any, correct_b: Any, *, ids_a: Any = None, ids_b: Any = None, groups: Any = None
) -> PairedTable:
    """Return the four-cell table of two models on the same samples, with McNemar's exact test.

    With groups, the test swaps the two models within whole groups, and is exact over all such swaps. Where
    every group is one sample, that is McNemar's test.

    Args:
        correct_a: Whether the first model is right on each sample.
        correct_b: Whether the second is.
        ids_a: The ids of the first model's samples.
        ids_b: Those of the second's, in any order. Without them the rows are taken to be in the same order.
        groups: Each sample's group, in the order of `correct_a`.

    Raises:
        SampleMismatch: If the two sets of ids differ.

    Examples:
        >>> table = paired_errors([True] * 6, [False] * 5 + [True])
        >>> table.only_a, round(table.p_value, 4)
        (5, 0.0625)
    """
    a, b = as_flags(correct_a, "correct_a"), as_flags(correct_b, "correct_b")
    ids = None if ids_a is None else as_column(ids_a, "`ids_a`")
    if ids is not None:
        check_length("`ids_a`", len(ids), len(a))
    if ids_b is not None:
        if ids is None:
            raise ValueError("`ids_b` needs `ids_a` to be matched with.")
        check_length("`ids_b`", len(ids_b), len(b))
        b = b[match_ids(ids, as_column(ids_b, "`ids_b`"), "`correct_b`")]
    check_length("`correct_b`", len(b), len(a))
    cells = 2 * (~a).astype(np.int8) + ~b
    both_right, only_a, only_b, both_wrong = np.bincount(cells, minlength=4).tolist()
    leads = a.astype(np.int64) - b
    if (codes := group_codes(groups, len(a))) is not None:
        leads = np.bincount(codes, leads).astype(np.int64)
    return PairedTable(both_right, only_a, only_b, both_wrong, sign_flip_test(leads), cells, ids)


def as_flags(values: Any, name: str) -> np.ndarray:
    """Return whether each sample is right, from booleans, or zeros and ones, in any container."""
    flags = np.asarray(as_column(values, f"`{name}`"))
    if flags.dtype != bool and not np.isin(flags, (0, 1)).all():
        raise ValueError(f"`{name}` must be True or False for each sample. Pass `predictions == labels`.")
    return flags.astype(bool)
