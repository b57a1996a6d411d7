"""Finding the points that are copies of another: far nearer to it than to any of their other neighbours."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

_AXES, _FITTED_ROWS = 24, 4000
_NEIGHBOURS, _SLACK = 12, 3.0
_NEAR, _CHANCE = 0.6, 2e-3
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Twins:
    """Pairs of a point that was asked about and a known one.

    Attributes:
        rows: The first of each pair.
        twins: The second.
        closeness: Their distance, as a share of that to the first's usual neighbours.
    """

    rows: np.ndarray
    twins: np.ndarray
    closeness: np.ndarray


class TwinSearch:
    """A k-d tree over the main axes of distinct points proposes neighbours, and all axes then decide.

    The tree may return neighbours that are a few times too far, which makes it quick and still finds a copy.
    """

    def __init__(self, points: np.ndarray) -> None:
        some = points[:: len(points) // _FITTED_ROWS + 1].astype(float)
        self._points, some = points, some - some.mean(0)
        self._axes = np.linalg.eigh(some.T @ some)[1][:, -_AXES:].astype(np.float32)
        self._tree = KDTree(self._short(points), 32, balanced_tree=False, compact_nodes=False)
        # In few dimensions, points lie close together by chance, as often as a power of their closeness.
        nearest = self._closeness(points[:: len(points) // 2000 + 1], True)[1][:, :1]
        low, middle = np.quantile(nearest, [0.25, 0.6]) if nearest.size else (0, 1)
        power = np.log(_CHANCE / 0.25) / np.log(0.25 / 0.6)
        self._near = min(_NEAR, low * (low / middle) ** power) if middle else 0.0

    def _short(self, points: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [points[at : at + 2**16].astype(np.float32) @ self._axes for at in range(0, len(points), 2**16)]
        )

    def _closeness(self, points: np.ndarray, own: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's neighbours, the nearest first, and their distances over that of a usual one."""
        count = min(_NEIGHBOURS + own, len(self._points))
        found = self._tree.query(self._short(points), list(range(1, count + 1)), eps=_SLACK, workers=-1)[1]
        distances = np.empty(found.shape, np.float32)
        for at in range(0, len(points), _ROWS_AT_ONCE):
            rows = slice(at, at + _ROWS_AT_ONCE)
            apart = self._points[found[rows]].astype(np.float32, copy=False) - points[rows, None]
            distances[rows] = np.sqrt(np.einsum("ijk,ijk->ij", apart, apart))
        order = distances.argsort(1, kind="stable")[:, own:]
        distances = np.take_along_axis(distances, order, 1)
        usual = distances[:, order.shape[1] // 2 :][:, :1]
        return np.take_along_axis(found, order, 1), (distances + 1e-12) / (usual + 1e-12)

    def twins(self, points: np.ndarray | None = None) -> Twins:
        """Return the near copies of other points, or those among its own, each pair once."""
        found, closeness = self._closeness(self._points if points is None else points, points is None)
        rows, places = np.nonzero(closeness < self._near)
        twins, closeness = found[rows, places], closeness[rows, places]
        if points is None:
            rows, twins = np.maximum(rows, twins), np.minimum(rows, twins)
            first = np.unique(rows * len(self._points) + twins, return_index=True)[1]
            first = first[rows[first] != twins[first]]
            rows, twins, closeness = rows[first], twins[first], closeness[first]
        return Twins(rows, twins, closeness)
