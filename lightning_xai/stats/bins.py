"""Cutting numbers into bins (low, high] whose edges read well."""

from collections.abc import Sequence
from itertools import pairwise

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
    return all(
        np.count_nonzero((known <= a) != (known <= b)) <= len(known) / 100
        for a, b in zip(cuts, short, strict=True)
    )


def bin_names(edges: np.ndarray) -> list[str]:
    """Return a name such as `(18, 40]` for each bin."""
    texts = ["-inf", *map(edge_text, edges), "inf"]
    return [f"({low}, {high}]" for low, high in pairwise(texts)]


def edge_text(edge: np.floating) -> str:
    """Return the shortest text that reads back as exactly this edge."""
    return np.format_float_positional(edge, trim="-")
