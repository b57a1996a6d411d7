"""Means that leave out what is undefined."""

from collections.abc import Sequence

import numpy as np


def mean_where_defined(values: np.ndarray) -> np.ndarray:
    """Return the mean over the last axis of what is not NaN, or NaN where there is no such value."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, -1) / (~np.isnan(values)).sum(-1))


def mean_of_defined(values: Sequence[float] | np.ndarray) -> float:
    """Return the same of one list of numbers."""
    return float(mean_where_defined(np.asarray(values, dtype=float)))
