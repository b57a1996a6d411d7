"""Whether two sets of fingerprints are of the same samples, though perhaps changed."""

import numpy as np
from scipy.special import stdtr

_CLOSE, _LEAST_CORRELATION, _CHANCE = 0.02, 0.5, 1e-3


def unproven(first: np.ndarray, second: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the rows that nothing shows to be of one sample.

    Rows are the same if their fingerprints are equal but for rounding. The others are taken together. Random
    flips, crops and noise, or another size or normalisation, leave a sample's fingerprint correlated with
    what it was. Other samples of the same labels are not.

    Args:
        first: (samples, numbers). NaN says that a sample has no fingerprint, and it is then not doubted.
        second: Likewise.
        labels: Those of both.
    """
    known = np.isfinite(first).all(1) & np.isfinite(second).all(1)
    spread = _within_classes(first[known], labels[known]).std(0) if known.any() else 0
    slack = _CLOSE * spread + 1e-5 * np.abs(first)
    rows = np.flatnonzero(known & (np.abs(first - second) > slack).any(1))
    freedom = len(rows) - len(np.unique(labels[rows])) - 1
    if freedom < 1:
        return rows
    a, b = (_within_classes(_ranks(side[rows]), labels[rows]) for side in (first, second))
    correlation = float(np.max((a * b).sum(0) / np.maximum(np.sqrt((a**2).sum(0) * (b**2).sum(0)), 1e-12)))
    chance = first.shape[1] * stdtr(freedom, -correlation * np.sqrt(freedom / max(1 - correlation**2, 1e-12)))
    return rows[:0] if correlation >= _LEAST_CORRELATION and chance < _CHANCE else rows


def _within_classes(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    codes = np.unique(labels, return_inverse=True)[1]
    means = np.column_stack([np.bincount(codes, column) for column in values.T]) / np.bincount(codes)[:, None]
    return np.asarray(values - means[codes])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each column's ranks, which equal values share."""
    return np.column_stack([np.searchsorted(np.sort(column), column) for column in values.T])
