"""A feature of a table: a binned number or date, a category, or a group of one-hot columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.records.binning import column_edges
from lightning_xai.records.columns import (
    as_column,
    as_numbers,
    as_texts,
    encode,
    is_numeric,
    positions_in,
    value_text,
)
from lightning_xai.records.names import MISSING
from lightning_xai.stats.bins import Bins


def read_column(table: Any, index: int) -> pa.Array:
    """Return one column of an array or a DataFrame."""
    return as_column(getattr(table, "iloc", table)[:, index], f"Column {index}")


@dataclass(frozen=True)
class Feature:
    """Gives each row a code: its bin or its category. A missing value has the last code, and an unknown -1.

    Attributes:
        name: The user's name for it.
        columns: The columns that it is made of.
        units: The (mean, std) that take a value back to the user's units.
        edges: A number's inner bin edges, in the user's units.
        categories: Otherwise the values that the background has.
        labels: The user's names of categories, by the text of their value.
        kind: The type of a binned feature's values, which may be dates.
    """

    name: str
    columns: list[int]
    units: tuple[float, float] | None
    edges: np.ndarray | None = None
    categories: pa.Array | None = None
    labels: Mapping[str, str] | None = None
    kind: pa.DataType | None = None

    def read(self, table: Any) -> pa.Array:
        """Return each row's value in the user's units; for one-hot columns, which of them is on."""
        values = [read_column(table, index) for index in self.columns]
        if len(values) > 1:
            flags = np.column_stack([np.asarray(column, float) for column in values]) > 0.5
            return pa.array(flags.argmax(1), mask=~flags.any(1))
        if self.units is None or not is_numeric(values[0]):
            return values[0]
        mean, std = self.units
        # In float32, 37 years come back as 37.000002, which is in another bin.
        digits = 5 - math.ceil(math.log10(max(abs(mean), std)))
        return as_column((np.asarray(values[0], float) * std + mean).round(digits), self.name)

    def binned(self, background: Any, bins: Bins) -> "Feature":
        """Return it as a number with bins."""
        numbers = as_numbers(values := self.read(background))
        edges, known = column_edges(self.name, values, bins), numbers[np.isfinite(numbers)]
        if isinstance(bins, int) and len(known) and known.min() < known.max() <= edges[0]:
            edges = known[known < known.max()].max(keepdims=True)  # nearly all rows have the largest value
        return replace(self, edges=edges, kind=values.type)

    def categorical(self, background: Any, labels: Sequence[Any] | Mapping[Any, Any] | None) -> "Feature":
        """Return it as a category, with the names of its codes 0, 1, ... or of its values."""
        pairs = labels.items() if isinstance(labels, Mapping) else enumerate(() if labels is None else labels)
        names = {str(as_texts(as_column([value], self.name))[0]): str(name) for value, name in pairs}
        return replace(self, categories=encode(self.read(background))[1].drop_null(), labels=names)

    @property
    def missing(self) -> int:
        """The code of a missing value."""
        return len(self.edges) + 1 if self.edges is not None else len(self.categories or ())

    def codes(self, values: pa.Array) -> np.ndarray:
        """Return the code of each of the values that `read` gave."""
        if self.edges is None:
            codes = positions_in(values, self.categories)
        else:
            codes = np.searchsorted(self.edges, as_numbers(values).astype(self.edges.dtype))
        return np.where(np.asarray(values.is_null()), self.missing, codes)

    def value_text(self, value: str | None) -> str:
        """Return in words that it has this value."""
        return f"{self.name} = {MISSING if value is None else (self.labels or {}).get(value, value)}"

    def describe(self, low: int, high: int, value: str | None) -> str:
        """Return in words that the code lies in `low..high`, as that of `value` does."""
        if value is None or self.edges is None:
            return self.value_text(value)
        below = value_text(self.edges[low - 1], self.kind) if low > 0 else None
        above = value_text(self.edges[high], self.kind) if high < len(self.edges) else None
        if below and above:
            return f"{below} < {self.name} <= {above}"
        return (
            f"{self.name} > {below}"
            if below
            else f"{self.name} <= {above}"
            if above
            else f"{self.name} is known"
        )
