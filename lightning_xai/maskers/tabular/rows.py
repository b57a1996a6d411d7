"""The neighbours of a table's row. A neighbour says, for each feature, from which row to take its value."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.maskers.base import Masks, Parts
from lightning_xai.maskers.tabular.background import Background
from lightning_xai.maskers.tabular.ranges import Ranges
from lightning_xai.records.names import distinct_names

_OCCLUSION_ROWS = 128
_LEAST_KEPT = 0.01


class Stack:
    """The background with the explained rows under it, in the kind of container that the model expects."""

    def __init__(self, background: Background, table: Any, like: Any) -> None:
        self._background, self._owners, self._like = background, background.owners, like
        self._table = table
        self._drawn: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}
        if hasattr(like, "iloc"):
            import pandas as pd

            self._frame = pd.concat([pd.DataFrame(background.table, columns=table.columns), table])
            self._frame = self._frame.astype(table.select_dtypes("category").dtypes.to_dict())
        else:
            values = np.concatenate([np.asarray(background.table), table])
            self._values = values.astype(table.dtype) if table.dtype.kind == "f" else values

    @cached_property
    def levels(self) -> np.ndarray:
        """The `Parts.levels` of each explained row."""
        return self._background.levels(self._table)

    @cached_property
    def _comparable(self) -> np.ndarray:
        if hasattr(self._like, "iloc"):
            return np.column_stack([column.factorize()[0] for _, column in self._frame.items()])
        return self._values

    def differing(self, own: int) -> np.ndarray:
        """Return (background rows, features): where their values are not those of an explained row."""
        order = np.argsort(self._owners, kind="stable")
        columns = (self._comparable[: len(self._background)] != self._comparable[own])[:, order]
        return np.asarray(
            np.logical_or.reduceat(columns, np.unique(self._owners[order], return_index=True)[1], 1)
        )

    def donors(self, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return neighbours that take each feature from a random row, and their codes, for all rows alike."""
        if (count, seed) not in self._drawn:
            codes = self._background.codes
            rows = np.random.default_rng(seed).integers(len(codes), size=(count, codes.shape[1]))
            self._drawn = {(count, seed): (rows, np.take_along_axis(codes, rows, 0))}
        return self._drawn[count, seed]

    def build(self, neighbours: np.ndarray) -> Any:
        """Return the rows that neighbours stand for."""
        if hasattr(self._like, "iloc"):
            columns = zip(self._frame.items(), self._owners, strict=True)
            taken = {name: column.array.take(neighbours[:, owner]) for (name, column), owner in columns}
            return type(self._like)({name: taken[name] for name in self._like.columns})
        width = len(self._owners)
        rows = self._values.take(neighbours[:, self._owners] * width + np.arange(width))
        return torch.from_numpy(rows).to(self._like) if isinstance(self._like, Tensor) else rows


class RowParts(Parts):
    """The features of one row. A kept one stays in the row's bin or category, and a hidden one leaves it."""

    random = shared = True
    batch_size, num_samples, budget = 8192, 5000, 100_000

    def __init__(
        self, background: Background, stack: Stack, index: int, codes: np.ndarray, texts: Sequence[str | None]
    ) -> None:
        self.background, self.codes, self.texts = background, codes, texts
        self.own, self._stack, self._seed = len(background) + index, stack, 0
        self.fills, self.fills_per_mask = len(background), min(len(background), _OCCLUSION_ROWS)
        own = list(zip(background.features, codes.tolist(), texts, strict=True))
        self.names = [feature.describe(code, code, text) for feature, code, text in own]
        self._start, stop = np.array([background.span(i, c, c) for i, c in enumerate(codes.tolist())]).T
        self._alike = stop - self._start

    @property
    def features(self) -> list[str]:
        return distinct_names([feature.name for feature in self.background.features])

    @property
    def levels(self) -> np.ndarray:
        return self._stack.levels[self.own - len(self.background)]  # type: ignore[no-any-return]

    def build(self, neighbours: np.ndarray) -> Any:
        return self._stack.build(neighbours)

    def in_words(self, neighbour: np.ndarray) -> str:
        """Return a batch of one neighbour as people read it."""
        return self.background.in_words(self.build(neighbour))

    def masks(self, count: int, width: float | None, generator: np.random.Generator) -> Masks:
        """Keep each feature as often as the background is in its bin, and at least now and then."""
        self._seed = int(generator.integers(2**31))
        masks = self._stack.donors(count, self._seed)[1] == self.codes
        for feature in np.flatnonzero((lacking := _LEAST_KEPT - self._alike / len(self.background)) > 0):
            masks[:, feature] |= generator.random(count) < lacking[feature]
        return Masks(masks, self.closeness(masks, width))

    def closeness(self, masks: np.ndarray, width: float | None) -> np.ndarray:
        """Return a Gaussian of the Euclidean distance between masks."""
        hidden = len(self) - np.einsum("ij->i", masks.view(np.uint8), dtype=np.int32)
        return np.asarray(np.exp(-0.5 * hidden / (width or 0.75 * np.sqrt(len(self))) ** 2))

    def draw(self, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return the shared neighbours, with a value like the row's own wherever a mask asks for that too."""
        rows, codes = self._stack.donors(len(masks), self._seed)
        sample, feature = np.divmod(np.flatnonzero(masks != (codes == self.codes)), len(self))
        alike, rows = self._alike[feature], rows.copy()
        places = self._start[feature] + (generator.random(len(feature)) * alike).astype(int)
        rows[sample, feature] = np.where(alike > 0, self.background.at(feature, places), self.own)
        return rows

    def filled(self, masks: np.ndarray, fills: np.ndarray) -> np.ndarray:
        return np.where(masks, np.int32(self.own), fills.astype(np.int32)[:, None])

    def changes(self) -> np.ndarray:
        return self._stack.differing(self.own)

    def occlusions(self, generator: np.random.Generator) -> np.ndarray:
        """Return the row itself, with one feature at a time taken from background rows."""
        donors = np.arange(min(len(self.background), _OCCLUSION_ROWS))
        hidden = np.eye(len(self), dtype=bool)[:, None]
        return np.where(hidden, donors[:, None], self.own).reshape(-1, len(self))

    def rules(self) -> Ranges:
        return Ranges(self.background, self.codes, self.texts)

    def pool(self, values: np.ndarray) -> np.ndarray:
        return np.array([values[feature.columns].max() for feature in self.background.features])
