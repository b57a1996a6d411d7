"""Intervals and paired tests for any metric, from its values with one fold of the samples left out at a time.

A fold is a sample or a group, or some of these where there are many. It is never a pixel or a box. Every
function takes those values along the first axis, followed by the value of all samples.
"""

from typing import Literal

import numpy as np
from scipy.special import stdtr, stdtrit

from lightning_xai.stats.intervals import Estimate, wilson

# A share lies in [0, 1], an error is at least 0, and a fit is at most 1.
Scale = Literal["share", "error", "fit", "signed"]
_RANGES = {"share": (0, 1), "error": (0, np.inf), "fit": (-np.inf, 1), "signed": (-np.inf, np.inf)}


def folds_of(keys: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """Return each sample's fold and their number. Samples with equal keys, which look random, share one."""
    distinct, units = np.unique(keys, return_inverse=True)
    return units % most, min(len(distinct), most)


def standard_error(values: np.ndarray) -> np.ndarray:
    """Return it; NaN where there is one fold, or where the metric needs one of them to be defined."""
    folds = len(values) - 1
    return np.asarray(values[:-1].std(0) * np.sqrt(folds - 1 or np.nan))


def interval(
    values: np.ndarray, scale: Scale, confidence: float = 0.95, units: np.ndarray | None = None
) -> Estimate:
    """Return the metric with an interval: Wilson's for a share, and one on a log scale for an error.

    `units` counts the folds that have a part in it, where that is not all of them, as for a rare class.
    """
    value, error = values[-1], standard_error(values)
    folds = np.maximum(len(values) - 1 if units is None else units, 1)
    quantile = stdtrit(np.maximum(folds - 1, 1), (1 + confidence) / 2)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if scale == "share":
            inside = (value > 0) & (value < 1)
            pull = quantile**2 * np.where(inside, error**2 / (value * (1 - value)), 1 / folds)
            low, high = wilson(value, pull)
        elif scale == "signed":
            low, high = value - quantile * error, value + quantile * error
        else:
            size = value if scale == "error" else 1 - value
            factor = np.exp(quantile * np.where(size > 0, error / size, 0))
            low, high = (
                (size / factor, size * factor) if scale == "error" else (1 - size * factor, 1 - size / factor)
            )
    least, most = _RANGES[scale]
    low, high = np.where(np.isnan(error), least, low), np.where(np.isnan(error), most, high)
    return Estimate(value, np.minimum(low, value), np.maximum(high, value))


def paired_test(a: np.ndarray, b: np.ndarray) -> float:
    """Return the two-sided p-value for two models' metrics on the same folds.

    For means it is the t-test's.
    """
    gaps, folds = a - b, len(a) - 1
    if np.isnan(error := float(standard_error(gaps))) or not gaps.any():
        return np.nan if np.isnan(gaps[-1]) else 1.0
    return float(2 * stdtr(folds - 1, -abs(gaps[-1]) / error)) if error else 0.5 ** (folds - 1)


def pseudo_values(values: np.ndarray) -> np.ndarray:
    """Return a number per fold, such that their mean is the metric and their spread gives its error."""
    return np.asarray(values[-1] + (len(values) - 2) * (values[:-1].mean() - values[:-1]))
