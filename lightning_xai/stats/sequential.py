"""A bound on a rate that holds however long one goes on sampling, and whenever one stops.

It bets against each rate q with a mixture of likelihood ratios. Were the true rate at most q, the stake would
ever reach 1 / risk with a chance of at most `risk` (Ville's inequality).
"""

import numpy as np
from scipy.optimize import brentq

_MISSES = np.array([0.0, 0.25, 0.5, 0.75])  # the alternatives' rates of misses, as shares of 1 - q
_WEIGHTS = np.array([0.4, 0.3, 0.2, 0.1])


def log_stake(hits: float, misses: float, rate: float) -> float:
    """Return the log of the evidence that the true rate of hits is above `rate`."""
    with np.errstate(divide="ignore"):
        each = hits * np.log((1 - _MISSES * (1 - rate)) / rate) + (misses and misses * np.log(_MISSES))
    return float(np.logaddexp.reduce(each + np.log(_WEIGHTS)))


def anytime_lower_bound(hits: int, misses: int, risk: float) -> float:
    """Return the highest rate that the samples so far refute."""

    def excess(rate: float) -> float:
        return log_stake(hits, misses, rate) + float(np.log(risk))

    return float(brentq(excess, 1e-9, 1)) if excess(1e-9) > 0 else 0.0
