"""Tests of two models on the same samples."""

import math

import numpy as np
from scipy.special import bdtr, ndtr, stdtr, stdtrit

_UTMOST_SEED = 5


def sign_flip_test(leads: np.ndarray) -> float:
    """Return how likely a total this far from 0 is, if each unit's lead could have gone either way."""
    sizes, counts = np.unique(np.abs(leads[leads != 0]), return_counts=True)
    smaller = int(min(leads[leads > 0].sum(), -leads[leads < 0].sum()))
    if len(sizes) <= 1:
        return min(2 * float(bdtr(smaller // sizes[0], counts[0], 0.5)), 1.0) if len(sizes) else 1.0
    from scipy.signal import convolve  # slow to import, and only groups need them
    from scipy.stats import binom

    chances = np.ones(1)  # of each total that one side may collect, up to the one observed
    for size, count in zip(sizes, counts, strict=True):
        step = np.zeros(size * count + 1)
        step[::size] = binom.pmf(np.arange(count + 1), count, 0.5)
        chances = convolve(chances, step[: smaller + 1])[: smaller + 1]
    return float(np.clip(2 * chances.sum(), 0, 1))


def mean_and_error(changes: np.ndarray, groups: np.ndarray | None) -> tuple[float, float, int]:
    """Return a mean, its standard error by the delete-one-group jackknife, and the degrees of freedom."""
    codes = np.arange(len(changes)) if groups is None else np.unique(groups, return_inverse=True)[1]
    sums, sizes, mean = np.bincount(codes, changes), np.bincount(codes), float(changes.mean())
    if len(sizes) < 2:
        return mean, math.inf, 1
    without = (sums.sum() - sums) / (sizes.sum() - sizes)
    return mean, math.sqrt(np.square(without - mean).sum() * (1 - 1 / len(sizes))), len(sizes) - 1


def difference(a: np.ndarray, b: np.ndarray, groups: np.ndarray | None) -> tuple[float, float, float]:
    """Return how much more often `a` is right than `b` on the same samples, with a 95% interval.

    It allows for one more disagreement each way (Bonett and Price, 2012), so it never has width 0.
    """
    mean, error, freedom = mean_and_error(a.astype(float) - b, groups)
    radius = float(stdtrit(freedom, 0.975)) * math.sqrt(error**2 + 2 / (len(a) + 2) ** 2)
    return mean, max(mean - radius, -1.0), min(mean + radius, 1.0)


def drop_test(before: np.ndarray, after: np.ndarray, margin: float, groups: np.ndarray | None) -> float:
    """Return the one-sided p-value for the hypothesis that the mean has dropped by at most `margin`.

    For right and wrong it is the larger of two: that of the exact test of any drop, and that of Tango's
    score test (1998) of the margin, or with groups of a t-test. For other values it is a t-test's.
    """
    drops = before.astype(float) - after
    mean, error, freedom = mean_and_error(drops, groups)
    if not mean > margin:
        return 1.0
    by_t = float(stdtr(freedom, (margin - mean) / error)) if error else 0.5 ** (freedom + 1)
    if not np.isin(drops, (-1, 0, 1)).all() or margin < 0:
        return by_t
    exact = sign_flip_test((drops if groups is None else np.bincount(groups, drops)).astype(np.int64)) / 2
    if margin == 0 or groups is not None:
        return exact if margin == 0 else max(exact, by_t)
    count, lost, won = len(drops), int((drops > 0).sum()), int((drops < 0).sum())
    linear = (2 * count - lost + won) * margin - lost - won
    gains = (math.sqrt(linear**2 + 8 * count * won * margin * (1 - margin)) - linear) / (4 * count)
    score = (lost - won - count * margin) / math.sqrt(count * (2 * gains + margin * (1 - margin)))
    return max(exact, float(ndtr(-score)))


def spread_test(baselines: list[np.ndarray], means: np.ndarray, margin: float) -> np.ndarray:
    """Return each slice's p-value for the hypothesis that a new run is one more seed, less at most `margin`.

    A few seeds say little of one slice's spread. So it is pooled over the slices, in units of the spread
    that flips of single samples explain, and is never taken to be below the slice's own. Two seeds would
    excuse any drop, so it is also taken to be at most twice what is seen, or `_UTMOST_SEED` such units.

    Args:
        baselines: For each slice, the (runs, samples) values of two or more baselines.
        means: The new run's mean in each slice.
        margin: The drop that is allowed.
    """
    runs, slices = len(baselines[0]), len(baselines)
    scores = np.array([one.mean(1) for one in baselines])
    flips = np.array([(one.var(0, ddof=1).sum() + 0.5 / runs) / one.shape[1] ** 2 for one in baselines])
    sizes = np.array([one.shape[1] for one in baselines])
    # Seeds that happen to agree in a slice prove little.
    usual = float(flips @ sizes**2) / sizes.sum() / sizes
    units = (scores - scores.mean(1, keepdims=True)) / np.sqrt(usual)[:, None]
    shared = float(np.square(units.mean(0)).sum()) / (runs - 1)  # what a seed does to all slices at once
    own = float(np.square(units - units.mean(0)).sum()) / (runs - 1) / slices
    noise = shared**2 + own**2 / max(slices - 1, 1)
    freedom = (runs - 1) * ((shared + own) ** 2 / noise if noise else slices)  # Satterthwaite's
    variance = np.max([usual * max(shared + own, 1), flips, scores.var(1, ddof=1)], 0) * (1 + 1 / runs)
    utmost = np.maximum(_UTMOST_SEED**2 * np.maximum(usual, flips) * (1 + 1 / runs), 4 * variance)
    excess = margin - scores.mean(1) + means
    return np.asarray(np.minimum(stdtr(freedom, excess / np.sqrt(variance)), ndtr(excess / np.sqrt(utmost))))
