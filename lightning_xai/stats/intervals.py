"""Ratios per slice, with confidence intervals that respect groups.

A unit is what was drawn independently: a group's samples in a slice, or else one sample. The interval is
Wilson's. With groups it uses the sample size that the delete-one-group jackknife implies, and Student's t.

Near 0 or 1, a few groups often lack the rare one that fails throughout, and then seem more alike than they
are. So their variance is drawn towards the largest there can be, as if up to `_DOUBT` more groups had it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

_DOUBT, _ENOUGH_GROUPS = 2.2, 25


@dataclass(frozen=True)
class Estimate:
    """Values and the ends of their intervals; all NaN where a value is undefined."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __getitem__(self, index: object) -> "Estimate":
        return Estimate(self.value[index], self.low[index], self.high[index])  # type: ignore[call-overload]

    def columns(self, name: str) -> dict[str, np.ndarray]:
        """Return the three table columns."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def distinct(keys: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct keys (all below `span`), and each key's index among them."""
    if span > 4 * len(keys) + 2**16:
        return np.unique(keys, return_inverse=True)
    present = np.zeros(span, dtype=bool)
    present[keys] = True
    return np.flatnonzero(present), (np.cumsum(present) - 1)[keys]


def wilson(share: np.ndarray, pull: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of Wilson's interval. `pull` is the squared quantile over the sample size."""
    centre = (share + pull / 2) / (1 + pull)
    radius = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return centre - radius, centre + radius


def check_confidence(confidence: float) -> None:
    """Raise `ValueError` unless `confidence` is a probability."""
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must lie between 0 and 1, such as 0.95; got {confidence!r}.")


@dataclass(frozen=True)
class Units:
    """The independent units of a partition. Samples without groups that look alike share one entry.

    Attributes:
        slice: Each entry's slice.
        copies: How many units each entry stands for.
        slices: The number of slices.
        grouped: Whether units are groups.
        confidence: The level of the intervals.
    """

    slice: np.ndarray
    copies: np.ndarray
    slices: int
    grouped: bool
    confidence: float

    def per_slice(self, values: np.ndarray | float = 1.0) -> np.ndarray:
        """Sum a value per unit over each slice."""
        return np.bincount(self.slice, self.copies * values, self.slices)

    def estimate(
        self, value: np.ndarray, total: np.ndarray, squares: np.ndarray | None, units: np.ndarray
    ) -> Estimate:
        """Put an interval around ratios.

        Args:
            value: The ratios.
            total: Their denominators, the largest sample size to credit them with.
            squares: Sums of the squared changes on deleting each unit; None for plain proportions.
            units: How many units each ratio rests on.
        """
        tail = (1 + self.confidence) / 2
        with np.errstate(divide="ignore", invalid="ignore"):
            size = total
            if squares is not None:
                implied = value * (1 - value) / (np.maximum(squares, 0) * (units - 1) / units)
                if self.grouped:
                    doubt = _DOUBT * np.abs(2 * value - 1) * np.maximum(1 - units / _ENOUGH_GROUPS, 0)
                    implied = np.minimum(
                        implied, (units - 1 + doubt) / ((units - 1) / implied + doubt / units)
                    )
                size = np.minimum(np.where((value > 0) & (value < 1), implied, units), total)
            quantile = stdtrit(np.maximum(units - 1, 1), tail) if self.grouped else ndtri(tail)
            low, high = wilson(value, quantile**2 / size)
        alone = (units <= 1) & (self.grouped or squares is not None) & ~np.isnan(value)
        low, high = np.where(alone, 0, low), np.where(alone, 1, high)
        return Estimate(value, np.clip(low, 0, value), np.clip(high, value, 1))

    def ratios(
        self, unit: np.ndarray, cell: np.ndarray, cells: int, top: np.ndarray, bottom: np.ndarray
    ) -> tuple[Estimate, np.ndarray]:
        """Estimate sum(top) / sum(bottom) in each cell, from entries that are unique by unit and cell.

        Returns:
            The estimates, and for each entry how its cell's ratio changes when its unit is deleted.
        """
        copies = self.copies[unit]
        total = np.bincount(cell, copies * bottom, cells)
        with np.errstate(divide="ignore", invalid="ignore"):
            value = np.bincount(cell, copies * top, cells) / total
            rest = total[cell] - bottom
            change = np.where(rest > 0, (value[cell] * bottom - top) / rest, 0)
        plain = not self.grouped and bool((bottom % 1 == 0).all())
        squares = None if plain else np.bincount(cell, copies * change**2, cells)
        return self.estimate(value, total, squares, np.bincount(cell, copies * (bottom > 0), cells)), change


def find_units(
    codes: np.ndarray, slices: int, kinds: np.ndarray, groups: np.ndarray | None, confidence: float
) -> tuple[Units, np.ndarray, np.ndarray, np.ndarray]:
    """Count samples by unit and by kind (a non-negative integer, such as right or wrong).

    Returns:
        The units; and for each pair of unit and kind that occurs, the unit, the kind and its count per copy.
    """
    check_confidence(confidence)
    span = int(kinds.max()) + 1
    if groups is None:
        keys, index = distinct(codes * span + kinds, slices * span)
        units = Units(keys // span, np.bincount(index).astype(float), slices, False, confidence)
        return units, np.arange(len(keys)), keys % span, np.ones(len(keys))
    width = int(groups.max()) + 1
    owners, unit = distinct(codes * width + groups, slices * width)
    keys, index = distinct(unit * span + kinds, len(owners) * span)
    units = Units(owners // width, np.ones(len(owners)), slices, True, confidence)
    return units, keys // span, keys % span, np.bincount(index).astype(float)


def rates(
    hits: np.ndarray, codes: np.ndarray, slices: int, groups: np.ndarray | None, confidence: float = 0.95
) -> Estimate:
    """Estimate the share of True in `hits` within each slice."""
    units, unit, kind, count = find_units(codes, slices, hits.astype(np.int64), groups, confidence)
    top, bottom = np.bincount(unit, count * kind), np.bincount(unit, count)
    return units.ratios(np.arange(len(bottom)), units.slice, slices, top, bottom)[0]


def rate(hits: np.ndarray, groups: np.ndarray | None, confidence: float = 0.95) -> tuple[float, float, float]:
    """Return the share of True in `hits` and the ends of its interval."""
    if groups is None:  # two counts say it all, and take no memory per sample
        counts = np.array([len(hits) - np.count_nonzero(hits), np.count_nonzero(hits)], float)
        units = Units(np.zeros(2, int), counts, 1, False, confidence)
        overall = units.ratios(np.arange(2), units.slice, 1, np.arange(2.0), np.ones(2))[0]
    else:
        overall = rates(hits, np.zeros(len(hits), dtype=np.int64), 1, groups, confidence)
    return float(overall.value[0]), float(overall.low[0]), float(overall.high[0])
