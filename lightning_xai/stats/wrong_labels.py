"""Which training labels are wrong, from each sample's mean margin over the epochs (Pleiss et al., 2020).

A wrong label is as likely on an easy sample as on a hard one, and the model's own errors are on the hard
ones. So the share of disagreement among the samples on which the model is surest says how many labels are
wrong, and that many are flagged. Sureness is ranked within each class, so that a rare or a hard class is
judged by itself.
"""

from dataclasses import dataclass

import numpy as np

from lightning_xai.stats.intervals import rate

_SURE, _PRIOR = 0.6, 10
_SUREST, _LEAST_FLOOR, _LEAST_CLASS_FLOOR = 0.25, 0.01, 0.03
_LEAST_SEEN, _LEAST_SEEN_BY_CLASS = 3, 5


@dataclass(frozen=True)
class WrongLabels:
    """The flagged rows, the most doubtful first, and whether they are more than the model's own errors."""

    rows: np.ndarray
    clear: bool


def _ranks(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each value's rank within its group as a share, from 0 for the highest."""
    order, sizes = np.lexsort((-values, groups)), np.bincount(groups)
    ranks = np.empty(len(values))
    ranks[order] = (np.arange(len(values)) - (sizes.cumsum() - sizes)[groups[order]] + 0.5) / sizes[
        groups[order]
    ]
    return ranks


def wrong_labels(
    labels: np.ndarray, rivals: np.ndarray, margins: np.ndarray, confidences: np.ndarray, seen: float
) -> WrongLabels:
    """Flag samples.

    Args:
        labels: The given classes.
        rivals: For each sample, the other class that the model has mostly preferred.
        margins: The mean of the label's logit less the highest other.
        confidences: The mean of the highest probability.
        seen: How often a typical sample has been seen.
    """
    disagrees = margins < 0
    leaders, rows = np.where(disagrees, rivals, labels), np.flatnonzero(disagrees)
    if not len(rows):
        return WrongLabels(rows, False)
    ranks = _ranks(confidences, leaders)
    sure = ranks[rows] < _SURE
    # Where most of a confusion is sure, its less sure samples are likely to be wrong labels too.
    pairs = np.unique(np.column_stack([labels, rivals])[rows], axis=0, return_inverse=True)[1].ravel()
    shares = (np.bincount(pairs, sure) + _PRIOR * sure.mean()) / (np.bincount(pairs) + _PRIOR)
    flagged = rows[np.argsort(margins[rows] * shares[pairs], kind="stable")[: round(sure.sum() / _SURE)]]
    clear = seen >= _LEAST_SEEN and _is_flat(
        disagrees, _ranks(confidences, 0 * labels), _LEAST_FLOOR, 0.35, 0.95
    )
    clear = clear or (seen >= _LEAST_SEEN and _is_mirrored(margins))
    for leader in np.unique(leaders[flagged]) if seen >= _LEAST_SEEN_BY_CLASS else ():
        own, level = leaders == leader, 1 - 0.05 / (labels.max() + 1)
        clear = clear or _is_flat(disagrees[own], ranks[own], _LEAST_CLASS_FLOOR, 0.6, level)
    return WrongLabels(flagged, bool(clear))


def _is_mirrored(margins: np.ndarray) -> bool:
    """Tell whether many margins lie as far below 0 as a usual one lies above it: too many for a tail."""
    errors = float(np.mean(margins < 0))
    if errors > 0.45:
        return False
    far = margins < -np.median(margins[margins >= 0])
    return bool(far.sum() >= max(5, 0.005 * len(margins)) and far.mean() / errors > errors + 0.02)


def _is_flat(disagrees: np.ndarray, ranks: np.ndarray, least: float, ratio: float, confidence: float) -> bool:
    """Tell whether the surest samples disagree often, and nearly as often as the next surest."""
    surest, following = disagrees[ranks < _SUREST], disagrees[(ranks >= _SUREST) & (ranks < _SURE)]
    if not len(surest) or not len(following):
        return False
    floor, low, _ = rate(surest, None, confidence)
    # A model that errs much has a flatter slope of its own.
    return bool(low > least and floor >= min(ratio + 2 * floor, 0.8) * following.mean())
