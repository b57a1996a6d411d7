"""The `by=` argument: which slices to cut a ledger into."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.engine.passes import Pass
from lightning_xai.functional.slices.metrics import DEFAULT_MIN_COUNT
from lightning_xai.functional.slices.partitions import Partition, by_label, by_value, cross
from lightning_xai.records import ledger
from lightning_xai.records.columns import check_length
from lightning_xai.records.names import check_count, escape, is_listed, suggest
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.stats.bins import bin_edges

SliceBy = str | Mapping[str, Any] | Sequence[Any]
_OF_LABELS = list(dict.fromkeys(["label", *(kind.label_slices for kind in RESULTS.values())]))


class Rows(Mapping[str, np.ndarray]):
    """What a predicate is given: each column of the ledger as a NumPy array, by name."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __getitem__(self, name: str) -> np.ndarray:
        return ledger.values(self._table, _known(name, self._table)).copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.column_names)

    def __len__(self) -> int:
        return int(self._table.num_columns)


def _known(name: str, table: pa.Table) -> str:
    if name not in table.column_names:
        raise ValueError(
            f"The ledger has no column {name!r} to slice by. {suggest(name, table.column_names)} "
            "List attributes in Recorder(attributes=...)."
        )
    return name


@dataclass(frozen=True)
class _Cut:
    """One attribute, as it is or binned, or one predicate."""

    name: str
    how: Callable[[Rows], Any] | int | Sequence[float] | None = None

    def __post_init__(self) -> None:
        dates = isinstance(self.how, Sequence) and any(isinstance(edge, str | date) for edge in self.how)
        if self.how is not None and not callable(self.how) and not dates:
            bin_edges(self.name, np.zeros(1), self.how)

    def apply(self, current: Pass) -> Partition:
        table = current.ledger
        if callable(self.how):
            partition = by_value(self.name, self.how(Rows(table)))
            check_length(f"Predicate {self.name!r}", len(partition.codes), len(table))
            return partition
        if self.name == "label" and self.how is None:
            return by_label(ledger.values(table, "label"), current.task, current.class_names)
        return by_value(self.name, ledger.column(table, _known(self.name, table)), self.how)


def _cuts(entry: Any) -> list[_Cut]:
    if isinstance(entry, str):
        return [_Cut(entry)]
    if isinstance(entry, Mapping) and entry:
        return [_Cut(str(name), how) for name, how in entry.items()]
    raise TypeError(
        "`by` takes attribute names, {name: bin edges}, {name: predicate}, and tuples of these to cross; "
        f"got {entry!r}."
    )


class Slicer:
    """A checked `by=`, and the size below which a slice is small."""

    def __init__(self, by: SliceBy | None = None, min_count: int = DEFAULT_MIN_COUNT) -> None:
        check_count("min_count", min_count, 0)
        self.min_count = min_count
        self._crossings: list[list[_Cut]] = []
        listed: Any = by if is_listed(by) and by else [by or "label"]
        for entry in listed:
            if is_listed(entry) and entry:
                self._crossings.append([cut for part in entry for cut in _cuts(part)])
            else:
                self._crossings.extend([cut] for cut in _cuts(entry))
        patterns = self.key_patterns()
        for pattern in (pattern for pattern in patterns if patterns.count(pattern) > 1):
            raise ValueError(
                f"`by` has {pattern.replace('={}', '')!r} twice, and their slices would share names."
            )

    def attributes(self) -> list[str]:
        """Return the ledger columns that it reads by name."""
        return [cut.name for crossing in self._crossings for cut in crossing if not callable(cut.how)]

    def key_patterns(self) -> list[str]:
        """Return the form of its slices' keys, with `{}` for each value."""
        return [
            "&".join(f"{escape(name)}={{}}" for name in names)
            for crossing in self._crossings
            for names in product(*(_OF_LABELS if cut == _Cut("label") else [cut.name] for cut in crossing))
        ]

    def partitions(self, current: Pass) -> list[Partition]:
        """Cut a finished pass."""
        return [cross([cut.apply(current) for cut in crossing]) for crossing in self._crossings]
