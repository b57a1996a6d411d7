"""Bins of a user's column of numbers or dates, with edges that read well."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_xai.records.columns import as_column, as_numbers, value_text
from lightning_xai.stats.bins import bin_edges, time_edges


def column_edges(name: str, column: pa.Array, bins: Any) -> np.ndarray:
    """Return the inner edges of bins of an ordered column, as `as_numbers` counts.

    Those of dates are dates.
    """
    if not pa.types.is_temporal(column.type):
        return bin_edges(name, as_numbers(column), bins)
    if not isinstance(bins, int):
        try:
            given = as_column(bins, f"Bins of {name!r}")
            if pa.types.is_string(given.type) and getattr(column.type, "tz", None):
                given = pc.assume_timezone(given.cast(pa.timestamp("us")), column.type.tz)
            return bin_edges(name, np.zeros(1), as_numbers(given.cast(column.type)).tolist())
        except pa.ArrowException as error:
            raise ValueError(
                f"Bins of {name!r} must be a count, or edges of the type {column.type}."
            ) from error
    return time_edges(as_numbers(column), bins)


def bin_names(edges: np.ndarray, kind: pa.DataType) -> list[str]:
    """Return a name such as `(18, 40]` for each bin of a column of a type."""
    texts = ["-inf", *(value_text(edge, kind) for edge in edges), "inf"]
    return [f"({low}, {high}]" for low, high in pairwise(texts)]
