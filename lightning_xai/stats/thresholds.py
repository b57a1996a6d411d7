"""Precision and recall of a binary decision at every threshold."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sweep:
    """From the highest threshold to the lowest. A sample is called positive if its score reaches it.

    Attributes:
        thresholds: The distinct scores.
        hits: How many positives are called so.
        called: How many samples are.
        positives: How many there are. One whose score is NaN is never found.
    """

    thresholds: np.ndarray
    hits: np.ndarray
    called: np.ndarray
    positives: int

    @staticmethod
    def of(scores: np.ndarray, positive: np.ndarray) -> "Sweep":
        """Sort the samples once."""
        order = np.argsort(-scores)[: np.count_nonzero(~np.isnan(scores))]
        ends = np.flatnonzero(np.append(scores[order][1:] != scores[order][:-1], True)[: len(order)])
        return Sweep(scores[order][ends], positive[order].cumsum()[ends], ends + 1, int(positive.sum()))

    @property
    def precisions(self) -> np.ndarray:
        """At each threshold."""
        return np.asarray(self.hits / self.called)

    @property
    def recalls(self) -> np.ndarray:
        """At each threshold; NaN without positives."""
        return np.asarray(self.hits / (self.positives or math.nan))

    @property
    def average_precision(self) -> float:
        """The mean precision at the positives, as scikit-learn's."""
        return float(np.diff(self.hits, prepend=0) @ self.precisions / (self.positives or math.nan))

    def at(self, threshold: float) -> tuple[float, float]:
        """Return the precision and the recall at any threshold."""
        place = int(np.searchsorted(-self.thresholds, -threshold, "right"))
        hits, called = (int(self.hits[place - 1]), int(self.called[place - 1])) if place else (0, 0)
        return hits / (called or math.nan), hits / (self.positives or math.nan)

    def threshold_for(self, precision: float) -> float:
        """Return the threshold of the highest recall at that precision or more. Infinity calls nothing."""
        reached = self.hits * (self.hits >= precision * self.called - 1e-9)
        return float(self.thresholds[reached.argmax()]) if reached.any() else math.inf

    def best_precisions(self, recalls: np.ndarray) -> np.ndarray:
        """Return the highest precision with at least each of these recalls: the curve."""
        best = np.append(np.maximum.accumulate(self.precisions[::-1])[::-1], 0)
        return best[np.searchsorted(self.recalls, recalls)] if self.positives else recalls * math.nan
