"""LIME's linear model: choosing parts, and fitting their weights. All of it works on one Gram matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_xai.maskers.base import Masks


@dataclass(frozen=True)
class Fit:
    """A weight and its standard error per part, the intercept, and the weighted R2."""

    weights: np.ndarray
    errors: np.ndarray
    intercept: float
    r2: float


def _ridge(gram: np.ndarray, moment: np.ndarray, penalty: float) -> np.ndarray:
    return np.linalg.solve(gram + (penalty + 1e-12 * np.trace(gram) + 1e-300) * np.eye(len(gram)), moment)


def _highest_weights(gram: np.ndarray, moment: np.ndarray, count: int) -> list[int]:
    return list(np.argsort(-np.abs(_ridge(gram, moment, 0.01)), kind="stable")[:count])


def _forward(gram: np.ndarray, moment: np.ndarray, count: int) -> list[int]:
    """Add, one at a time, the part that raises R2 most."""
    chosen: list[int] = []
    floor = 1e-9 * gram.diagonal()
    while len(chosen) < count and (free := gram.diagonal() > floor).any():
        best = int(np.argmax(np.where(free, moment**2 / np.where(free, gram.diagonal(), 1), -1)))
        along = gram[best] / gram[best, best]
        gram, moment = gram - np.outer(along, gram[best]), moment - along * moment[best]
        chosen.append(best)
    return chosen


def _lasso(gram: np.ndarray, moment: np.ndarray, count: int) -> list[int]:
    """Follow the lasso's path (Efron et al., 2004) until one more part would enter than is wanted."""
    weights, active = np.zeros(len(gram)), [int(np.argmax(np.abs(moment)))]
    for _ in range(8 * len(gram)):
        pull = moment - gram @ weights
        level, direction = np.abs(pull[active]).max(), np.zeros(len(gram))
        direction[active] = _ridge(gram[np.ix_(active, active)], np.sign(pull[active]), 0)
        turn = gram @ direction
        with np.errstate(divide="ignore", invalid="ignore"):
            steps = np.array([(level - pull) / (1 - turn), (level + pull) / (1 + turn)])
            steps[:, active] = -weights[active] / direction[active]  # an active part leaves at zero
        steps = np.where(steps > 1e-10 * level, steps, np.inf).min(0)
        part = int(steps.argmin())
        if steps[part] >= level * (1 - 1e-9) or (part not in active and len(active) == count):
            break
        weights += steps[part] * direction
        active = [one for one in active if one != part] if part in active else [*active, part]
    return active


SELECTIONS: dict[str, Callable[[np.ndarray, np.ndarray, int], list[int]]] = {
    "auto": lambda gram, moment, count: (_forward if count <= 6 else _highest_weights)(gram, moment, count),
    "forward": _forward,
    "highest_weights": _highest_weights,
    "lasso": _lasso,
}


class Surrogate:
    """The weighted least-squares problem of one sample, for any number of classes.

    Args:
        masks: The neighbours' masks and weights.
        exact: Whether the masks are all that there are, so that nothing is left to chance or to penalise.
    """

    def __init__(self, masks: Masks, exact: bool) -> None:
        self._closeness, self._paired, self._exact = masks.weights, masks.paired, exact
        kept = np.ascontiguousarray(masks.kept.T)
        self._count, self._varying = len(kept), np.flatnonzero(kept.any(1) & ~kept.all(1))
        self._design = kept[self._varying].astype(float)
        self._mean = self._design @ masks.weights / masks.weights.sum()
        self._design -= self._mean[:, None]
        self._weighted = self._design * masks.weights
        self._gram = self._weighted @ self._design.T

    def fit(self, scores: np.ndarray, num_features: int | None, selection: str) -> Fit:
        """Fit the scores of one class, by ridge regression with a penalty of 1 unless the fit is exact."""
        weights, errors, closeness = np.zeros(self._count), np.zeros(self._count), self._closeness
        if not np.isfinite(scores).all():
            return Fit(weights + np.nan, errors + np.nan, np.nan, np.nan)
        if np.ptp(scores) == 0:
            return Fit(weights, errors, float(scores[0]), np.nan)
        level = closeness @ scores / closeness.sum()
        moment, chosen = self._weighted @ (scores - level), np.arange(len(self._varying))
        if num_features is not None and num_features < len(chosen):
            chosen = np.sort(SELECTIONS[selection](self._gram, moment, num_features))
        inverse = _ridge(self._gram[np.ix_(chosen, chosen)], np.eye(len(chosen)), 0 if self._exact else 1)
        slopes = inverse @ moment[chosen]
        residuals = scores - level - slopes @ self._design[chosen]
        weights[self._varying[chosen]] = slopes
        if not self._exact:  # the sandwich estimate, as the residuals' spread differs from mask to mask
            pulls = self._weighted[chosen] * residuals
            if self._paired:
                pulls = np.add.reduceat(pulls, np.arange(0, len(scores), 2), 1)
            inflation = pulls.shape[1] / max(pulls.shape[1] - len(chosen) - 1, 1)
            errors[self._varying[chosen]] = np.sqrt(
                inflation * np.abs((inverse @ (pulls @ pulls.T) * inverse).sum(1))
            )
        r2 = 1 - closeness @ residuals**2 / (closeness @ (scores - level) ** 2)
        return Fit(weights, errors, float(level - self._mean[chosen] @ slopes), float(r2))
