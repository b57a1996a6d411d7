"""Cutting numbers into bins (low, high] whose edges read well."""

from collections.abc import Sequence

import numpy as np

Bins = int | Sequence[float]


def bin_edges(name: str, numbers: np.ndarray, bins: Bins) -> np.ndarray:
    """Return increasing inner edges, in the dtype of `numbers` so that a value on an edge equals it."""
    if isinstance(bins, int) and bins >= 2:
        known = numbers[np.isfinite(numbers)]
        cuts = np.quantile(known, np.arange(1, bins) / bins) if len(known) else known
        digits = next((n for n in range(3, 17) if _rounds_safely(cuts, n, known)), 17)
        return np.unique(np.array([f"{cut:.{digits}g}" for cut in cuts], dtype=numbers.dtype))
    edges = np.asarray(bins)
    if edges.ndim != 1 or edges.dtype.kind not in "iuf" or not len(edges) or not (np.diff(edges) > 0).all():
        raise ValueError(f"Bins of {name!r} must be a count of at least 2 or increasing edges, got {bins!r}.")
    return edges.astype(numbers.dtype)


def _rounds_safely(cuts: np.ndarray, digits: int, known: np.ndarray) -> bool:
    """Tell whether short edges, which read well in a name, move at most 1% of the samples to another bin."""
    short = np.array([f"{cut:.{digits}g}" for cut in cuts], dtype=known.dtype)
    return _moves_few(cuts, short, known)


def _moves_few(cuts: np.ndarray, short: np.ndarray, known: np.ndarray) -> bool:
    return all(
        np.count_nonzero((known <= a) != (known <= b)) <= len(known) / 100
        for a, b in zip(cuts, short, strict=True)
    )


def time_edges(seconds: np.ndarray, count: int) -> np.ndarray:
    """Return the inner edges of quantile bins of times: whole days, hours or minutes where that will do."""
    known = seconds[np.isfinite(seconds)]
    cuts = np.quantile(known, np.arange(1, count) / count) if len(known) else known
    rounded = (np.floor(cuts / unit) * unit for unit in (86400, 3600, 60, 1, 1e-3))
    return np.unique(next((short for short in rounded if _moves_few(cuts, short, known)), cuts))
