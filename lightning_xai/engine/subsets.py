"""A callback that measures only some samples: those of the lowest draws, whatever the order and the ranks."""

import math

import numpy as np
import pyarrow as pa


class Subset:
    """Chooses from each batch the samples that may turn out to be among the first `size` of the pass.

    Args:
        size: How many are wanted.
        expected: How many samples the pass has, or 0 if that is unknown. Knowing it spares most of the work
            on those that are overtaken later.
    """

    def __init__(self, size: int, expected: int) -> None:
        self._size, self._lowest = size, np.zeros(0, np.uint64)
        self._share = (size + 4 * math.sqrt(size) + 8) / max(expected, 1)

    def choose(self, draws: np.ndarray) -> np.ndarray:
        """Return the rows to measure."""
        self._lowest = np.sort(np.concatenate([self._lowest, draws]))[: self._size]
        return np.flatnonzero((draws <= self._lowest[-1]) & (draws / 2.0**64 < self._share))


def spread(values: pa.Array | pa.Table, rows: np.ndarray, count: int) -> pa.Array | pa.Table:
    """Return the values of some rows among `count`, with nulls for the others."""
    places = np.full(count, -1)
    places[rows] = np.arange(len(rows))
    return values.take(pa.array(places, mask=places < 0))
