"""Many samples' Shapley values, feature by feature."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_xai.records.report import Swarm

_MOST_FEATURES, _MOST_POINTS, _COLUMNS = 12, 300, 60


@dataclass(frozen=True)
class FeatureValues:
    """By feature: (2, samples that have it), their Shapley values and how high the feature is in each."""

    by_name: dict[str, np.ndarray]
    samples: int

    @staticmethod
    def of(samples: Iterable[tuple[Sequence[str], np.ndarray, np.ndarray]]) -> "FeatureValues":
        """Gather the features, the values and the levels of each sample."""
        found, samples = defaultdict(list), list(samples)
        for name, *point in (one for sample in samples for one in zip(*sample, strict=False)):
            found[name].append(point)
        return FeatureValues({name: np.array(points).T for name, points in found.items()}, len(samples))

    def importance(self) -> dict[str, float]:
        """Return each feature's mean absolute value, the largest first. A sample without it counts as 0."""
        means = {name: float(np.abs(own[0]).sum() / self.samples) for name, own in self.by_name.items()}
        return dict(sorted(means.items(), key=lambda item: -np.nan_to_num(item[1])))

    def swarm(self, title: str) -> Swarm:
        """Return the plot of the most important."""
        names = list(self.importance())[:_MOST_FEATURES]
        rows = [own[:, np.isfinite(own[0])] for own in map(self.by_name.__getitem__, names)]
        rows = [own[:, :: -(-own.shape[1] // _MOST_POINTS) or 1] for own in rows]
        step = 2 * max((np.abs(own[0]).max(initial=0) for own in rows), default=0) / _COLUMNS or 1
        points = [np.stack([values, _offsets(values // step), levels], 1).tolist() for values, levels in rows]
        return Swarm(title, names, points)


def _offsets(columns: np.ndarray) -> np.ndarray:
    """Pile the points of each column up on both sides of the line."""
    order, places = np.argsort(columns, kind="stable"), np.empty(len(columns))
    places[order] = np.arange(len(columns)) - np.searchsorted(columns[order], columns[order])
    return np.asarray(np.ceil(places / 2) * (-1) ** places / max(places.max(initial=0) / 2 + 1, 4))
