"""Confidence bounds on precisions, and KL-LUCB (Kaufmann and Kalyanakrishnan, 2013) to find the highest."""

from collections.abc import Iterator
from itertools import count

import numpy as np
from scipy.special import betaincinv

_NEWTON_STEPS = 4


def kl_upper(hits: np.ndarray, counts: np.ndarray, level: float | np.ndarray) -> np.ndarray:
    """Return the highest q for which count x KL(hits / count, q) is at most `level`."""
    known = np.maximum(counts, 1)
    p, room = (hits / known).clip(1e-12, 1 - 1e-12), level / known
    rest = 1 - p
    # The divergence is convex in q, so Newton's method closes in on the root from a start above it.
    q = np.minimum(p + np.sqrt(room / 2), 1 - rest * np.exp(np.maximum((p * np.log(p) - room) / rest, -8)))
    for _ in range(_NEWTON_STEPS):
        excess = p * np.log(p / q) + rest * np.log(rest / np.maximum(1 - q, 1e-16)) - room
        q = q - np.maximum(excess, 0) * q * (1 - q) / (q - p)
    return np.where(counts > 0, q, 1)


def kl_lower(hits: np.ndarray, counts: np.ndarray, level: float | np.ndarray) -> np.ndarray:
    """Return the lowest such q."""
    return 1 - kl_upper(counts - hits, counts, level)


def exact_lower_bound(hits: int, trials: int, risk: float) -> float:
    """Return Clopper and Pearson's bound, which exceeds the true precision with chance at most `risk`."""
    return float(betaincinv(hits, trials - hits + 1, risk)) if hits else 0.0


def ranked(hits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the arms by their means, the highest first. Of two with no misses, the better known leads."""
    return np.argsort(-(hits + 0.5) / (counts + 1), kind="stable")


def kl_lucb(
    hits: np.ndarray, counts: np.ndarray, width: int, delta: float, tolerance: float
) -> Iterator[np.ndarray]:
    """Yield the arms to sample next, until the first `width` of `ranked` are the best up to `tolerance`.

    They are the leading arms with the lowest lower bounds, and their rivals with the highest upper bounds.

    Args:
        hits: Successes per arm, to which the caller adds after each yield.
        counts: Trials per arm, likewise.
        width: How many arms to choose.
        delta: The chance of error that the bounds allow.
        tolerance: Means that are closer than this need not be told apart.
    """
    for turn in count(1) if len(hits) > width else ():
        order, level = ranked(hits, counts), np.log((np.log(turn) + 1) / delta)
        leaders, rivals = order[:width], order[width:]
        bounds = kl_upper(np.concatenate([(counts - hits)[leaders], hits[rivals]]), counts[order], level)
        low, high = 1 - bounds[:width], bounds[width:]
        if high.max() - low.min() <= tolerance:
            return
        strongest = np.argsort(-high)[:width]
        yield np.concatenate(
            [
                leaders[high.max() - low > tolerance],
                rivals[strongest[high[strongest] - low.min() > tolerance]],
            ]
        )
