"""The typical rows of a table, coded by bin or category."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_xai.maskers.tabular.features import Feature
from lightning_xai.model.inputs import take
from lightning_xai.records.columns import to_numpy


def as_bits(flags: np.ndarray) -> int:
    """Return flags as the bits of an integer, whose `&` and `bit_count` are fast."""
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class Background:
    """The rows from which neighbours take their values.

    Attributes:
        table: An array or a DataFrame, shuffled.
        features: Its features.
        codes: (rows, features): each row's bin or category.
        owners: The feature of each column.
    """

    def __init__(self, table: Any, features: Sequence[Feature]) -> None:
        table = take(
            table, np.random.default_rng(0).permutation(len(table))
        )  # so that any part is a fair sample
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
        self._members: dict[tuple[int, int, int], int] = {}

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

    def span(self, feature: int, low: int, high: int) -> tuple[int, int]:
        """Return where the rows with a code in `low..high` stand, when sorted by that feature's code."""
        return (0, 0) if low < 0 else (int(self._starts[feature][low]), int(self._starts[feature][high + 1]))

    def at(self, features: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the rows that stand at these places, when sorted by these features."""
        return self._sorted.take(features * len(self) + places, mode="clip")

    def members(self, feature: int, low: int, high: int) -> int:
        """Return the rows with a code in `low..high`, as the bits of an integer."""
        if (key := (feature, low, high)) not in self._members:
            inside = (self.codes[:, feature] >= low) & (self.codes[:, feature] <= high)
            self._members[key] = as_bits(inside)
        return self._members[key]
