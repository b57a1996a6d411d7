"""The typical rows of a table, coded by bin or category."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from lightning_xai.maskers.tabular.features import Feature
from lightning_xai.model.inputs import take
from lightning_xai.records.columns import as_numbers, as_texts, to_numpy

_ENOUGH_ROWS, _MOST_VARIATIONS = 3000, 20
_MOVED = 0.55  # the part of a variation's spread that does not come from its own row


def as_bits(flags: np.ndarray) -> np.ndarray:
    """Return flags as the bits of 64-bit words, which are quick to combine and to count."""
    packed = np.zeros((*flags.shape[:-1], -(-flags.shape[-1] // 64) * 8), np.uint8)
    packed[..., : -(-flags.shape[-1] // 8)] = np.packbits(flags, -1, "little")
    return packed.view(np.uint64)


class Background:
    """The rows from which neighbours take their values.

    Attributes:
        table: An array or a DataFrame, shuffled.
        features: Its features.
        codes: (rows, features): each row's bin or category.
        owners: The feature of each column.
    """

    def __init__(self, table: Any, features: Sequence[Feature]) -> None:
        # So that any part is a fair sample.
        table = take(table, np.random.default_rng(0).permutation(len(table)))
        self.table, self.features = table, features
        self.codes = np.column_stack([feature.codes(feature.read(table)) for feature in features])
        self.owners = np.empty(table.shape[1], int)
        for index, feature in enumerate(features):
            self.owners[feature.columns] = index
        self._sorted = np.argsort(self.codes.T, kind="stable").ravel()
        self._starts = [
            np.cumsum([0, *np.bincount(c, minlength=f.missing + 1)])
            for c, f in zip(self.codes.T, features, strict=True)
        ]
        self._conditions: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.codes)

    def align(self, inputs: Any) -> Any:
        """Return rows as an array or a DataFrame with the background's columns."""
        if hasattr(inputs, "iloc") and hasattr(self.table, "iloc") and inputs.ndim == 2:
            for name in set(self.table.columns) ^ set(inputs.columns):
                raise ValueError(
                    f"`inputs` and `background` must have the same columns, but only one has {name!r}."
                )
            return inputs[self.table.columns]
        table = inputs if hasattr(inputs, "iloc") else to_numpy(inputs)
        if table.shape[1:] != self.table.shape[1:]:
            raise ValueError(
                f"`inputs` must be rows of {self.table.shape[1]} columns, as `background` is; got shape "
                f"{table.shape}. For one row, pass inputs[:1]."
            )
        return table

    def in_words(self, row: Any) -> str:
        """Return a batch of one row as people read it."""
        table = self.align(row)
        return ", ".join(one.value_text(as_texts(one.read(table))[0]) for one in self.features)

    def span(self, feature: int, low: int, high: int) -> tuple[int, int]:
        """Return where the rows with a code in `low..high` stand, when sorted by that feature's code."""
        return (0, 0) if low < 0 else (int(self._starts[feature][low]), int(self._starts[feature][high + 1]))

    def at(self, features: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the rows that stand at these places, when sorted by these features."""
        return self._sorted.take(features * len(self) + places, mode="clip")

    def _numbers(self, table: Any) -> list[np.ndarray]:
        """Return each feature's values, or for a category its codes."""
        read = ((feature, feature.read(table)) for feature in self.features)
        return [one.codes(values) if one.edges is None else as_numbers(values) for one, values in read]

    @cached_property
    def _ascending(self) -> list[np.ndarray]:
        return [np.sort(own[~np.isnan(own)]) for own in self._numbers(self.table)]

    def levels(self, table: Any) -> np.ndarray:
        """Return the share of the background below each value of some rows; NaN for a category or a gap."""
        levels = np.full((len(table), len(self.features)), np.nan)
        for index, (own, known) in enumerate(zip(self._numbers(table), self._ascending, strict=True)):
            if self.features[index].edges is not None:
                below = (known.searchsorted(own, "left") + known.searchsorted(own, "right")) / 2
                levels[:, index] = np.where(np.isnan(own), np.nan, below / max(len(known), 1))
        return levels

    @cached_property
    def counted(self) -> np.ndarray:
        """The neighbours that Anchors counts: the rows themselves, and variations if they are few.

        A variation moves a row's ranks by a share of the difference between two other rows. That keeps each
        feature's values and about their correlations, and fills the gaps between the rows.
        """
        real = np.broadcast_to(np.arange(len(self))[:, None], self.codes.shape)
        if len(self) >= _ENOUGH_ROWS:
            return real
        generator = np.random.default_rng(0)
        order = np.column_stack(
            [np.lexsort((generator.random(len(self)), own)) for own in self._numbers(self.table)]
        )
        scores = ndtri((order.argsort(0) + 0.5) / len(self)).astype(np.float32)
        own, first, second = scores[
            generator.integers(
                len(self), size=(3, min(_ENOUGH_ROWS - len(self), _MOST_VARIATIONS * len(self)))
            )
        ]
        moved = math.sqrt(1 - _MOVED**2) * own + _MOVED * (first - second) / math.sqrt(2)
        ranks = (ndtr(moved) * len(self)).astype(int).clip(max=len(self) - 1)
        return np.concatenate([real, np.take_along_axis(order, ranks, 0)])

    def conditions(self, feature: int, code: int) -> tuple[np.ndarray, np.ndarray]:
        """Return what a code meets, as (feature, lowest code, highest), and each one's `counted` as bits."""
        if (feature, code) not in self._conditions:
            last = self.features[feature].missing - 1
            spans = [(0, high) for high in range(code, last)] + [(low, last) for low in range(1, code + 1)]
            if self.features[feature].edges is None or code > last:
                spans = [(code, code)]
            found = np.array([(feature, *span) for span in spans], int).reshape(-1, 3)
            codes = self.codes[self.counted[:, feature], feature]
            inside = (codes >= found[:, 1:2]) & (codes <= found[:, 2:])
            telling = inside.any(1) & ~inside.all(1)
            self._conditions[feature, code] = found[telling], as_bits(inside[telling])
        return self._conditions[feature, code]
