"""Cutting samples into slices: by value, by bin, and by crossing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.records.binning import bin_names, column_edges
from lightning_xai.records.columns import (
    as_column,
    as_numbers,
    as_texts,
    check_length,
    encode,
    is_ordered,
    members,
)
from lightning_xai.records.ledger import CLASSIFICATION
from lightning_xai.records.names import MISSING, distinct_names, escape, suggest
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.stats.bins import Bins

MOST_SLICES = 10_000
_MOST_FRACTIONS = 20  # a column with more distinct fractions than this is a measurement, not a category


@dataclass(frozen=True)
class Partition:
    """Puts each sample into exactly one slice.

    Attributes:
        attributes: The attribute that decides, or several for a crossing.
        values: For each slice, its value of each attribute; None is missing.
        codes: Each sample's index into `values`.
        of_classes: Whether the slices are the true classes.
    """

    attributes: tuple[str, ...]
    values: list[tuple[str | None, ...]]
    codes: np.ndarray
    of_classes: bool = False

    def __post_init__(self) -> None:
        if len(self.values) > MOST_SLICES and not self.of_classes:
            raise ValueError(
                f"Slicing by {' and '.join(map(repr, self.attributes))} gives {len(self.values):,} slices, "
                f"and the limit is {MOST_SLICES:,}. Bin the numbers, or slice by something coarser."
            )

    @property
    def keys(self) -> list[str]:
        """Each slice's piece of a scalar name, such as `camera=left&label=3`."""
        return [
            "&".join(
                f"{escape(name)}={escape(value)}" for name, value in zip(self.attributes, row, strict=True)
            )
            for row in self.values
        ]

    @property
    def titles(self) -> list[str]:
        """Each slice's name for people, with the users' text as it is."""
        return [
            " & ".join(
                f"{name}={MISSING if value is None else value}"
                for name, value in zip(self.attributes, row, strict=True)
            )
            for row in self.values
        ]

    def among(self, rows: np.ndarray) -> "Partition":
        """Return it for some of the samples."""
        present, codes = np.unique(self.codes[rows], return_inverse=True)
        return replace(self, values=[self.values[index] for index in present], codes=codes)

    def members(self) -> list[np.ndarray]:
        """Return the rows of each slice."""
        return members(self.codes)


def everything(count: int) -> Partition:
    """Return the one slice that holds all samples."""
    return Partition((), [()], np.zeros(count, dtype=np.int64))


def by_class(labels: np.ndarray, class_names: Sequence[str] | None = None) -> Partition:
    """Return a slice per true class that occurs."""
    codes, classes = encode(pa.array(labels))
    names = [str(label if class_names is None else class_names[label]) for label in classes.to_pylist()]
    # ImageNet has two cranes: equal names must not become one slice.
    twice = {name for name, count in zip(*np.unique(names, return_counts=True), strict=True) if count > 1}
    unique = [f"{n} ({c})" if n in twice else n for n, c in zip(names, classes.to_pylist(), strict=True)]
    return Partition(("label",), [(name,) for name in unique], codes, of_classes=True)


def by_label(labels: np.ndarray, task: str, class_names: Sequence[str] | None) -> Partition:
    """Return slices by the ledger's `label`: a slice per class, or for a quantity per quartile."""
    if task == CLASSIFICATION:
        return by_class(labels, class_names)
    if labels.dtype.kind == "f":
        return by_value(
            "label", labels.astype(np.float32), None if len(np.unique(labels)) <= _MOST_FRACTIONS else 4
        )
    (classes, codes), names = np.unique(labels, return_inverse=True), distinct_names(class_names or ())
    kind = RESULTS[task]
    return Partition((kind.label_slices,), [(kind.label_name(one, names),) for one in classes], codes)


def by_value(name: str, values: Any, bins: Bins | None = None) -> Partition:
    """Return a slice per value, or per bin (low, high] of a number.

    Args:
        name: The attribute's name.
        values: A value per sample.
        bins: Inner edges, or a number of quantile bins. Measurements get quartiles by default.
    """
    column = as_column(values, f"Attribute {name!r}")
    if bins is None:
        codes, distinct = encode(column)
        fractions = pa.types.is_floating(column.type) and (np.asarray(distinct.drop_null()) % 1 != 0).any()
        measured = fractions or pa.types.is_temporal(column.type)
        if not (measured and len(distinct) > _MOST_FRACTIONS):
            return Partition((name,), [(text,) for text in as_texts(distinct)], codes)
    return _by_bin(name, column, 4 if bins is None else bins)


def _by_bin(name: str, column: pa.Array, bins: Bins) -> Partition:
    try:
        column = column if is_ordered(column) else column.cast(pa.float64())
    except pa.ArrowException as error:
        raise ValueError(f"Attribute {name!r} must hold numbers to be binned. {error}") from error
    numbers, edges = as_numbers(column), column_edges(name, column, bins)
    names: list[str | None] = [*bin_names(edges, column.type), None]
    codes = np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers))
    codes, present = encode(pa.array(codes))
    return Partition((name,), [(names[index],) for index in present.to_pylist()], codes)


def cross(partitions: Sequence[Partition]) -> Partition:
    """Return a slice per combination that occurs."""

    def pair(a: Partition, b: Partition) -> Partition:
        codes, present = encode(pa.array(a.codes * len(b.values) + b.codes))
        pairs = (divmod(code, len(b.values)) for code in present.to_pylist())
        return Partition(a.attributes + b.attributes, [a.values[i] + b.values[j] for i, j in pairs], codes)

    return reduce(pair, partitions)


By = Mapping[Any, Any] | Sequence[Partition]


def by_name(by: Any) -> By | None:
    """Return `by` as a mapping, also where it is a table or a pandas Series. An empty one gives None."""
    if isinstance(by, pa.Table):
        by = dict(zip(by.column_names, by.columns, strict=True))
    elif hasattr(by, "iloc"):
        by = dict(by.items()) if by.ndim == 2 else {by.name or "slice": by}
    return by or None


def partitions(by: By, count: int, bins: Mapping[str, Bins] | None = None) -> list[Partition]:
    """Read `by={name: values}`, in which a tuple of names with a tuple of values is a crossing."""
    if not isinstance(by, Mapping):
        if not all(isinstance(partition, Partition) for partition in by):
            raise TypeError(f"`by` must map names to values, as in {{'camera': cameras}}; got {type(by)}.")
        return list(by)
    crossings = [
        dict(zip(name, values, strict=True)) if isinstance(name, tuple) else {name: values}
        for name, values in by.items()
    ]
    known = {name for crossing in crossings for name in crossing}
    for name in set(bins or ()) - known:
        raise ValueError(f"`bins` must name an attribute of `by`, got {name!r}. {suggest(name, known)}")
    result = []
    for crossing in crossings:
        parts = [by_value(str(name), values, (bins or {}).get(name)) for name, values in crossing.items()]
        for part in parts:
            check_length(f"Attribute {part.attributes[0]!r}", len(part.codes), count)
        result.append(cross(parts))
    return result
