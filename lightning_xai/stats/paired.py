"""Tests of two models on the same samples."""

import numpy as np
from scipy.special import bdtr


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
