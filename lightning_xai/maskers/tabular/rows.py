"""The neighbours of a table's row. A neighbour says, for each feature, from which row to take its value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.maskers.base import Masks, Parts
from lightning_xai.maskers.rules import Rules
from lightning_xai.maskers.tabular.background import Background
from lightning_xai.maskers.tabular.ranges import Ranges
from lightning_xai.records.columns import as_texts

_OCCLUSION_ROWS = 128


class Stack:
    """The background with the explained rows under it, in the kind of container that the model expects."""

    def __init__(self, background: Background, table: Any, like: Any) -> None:
        self._owners, self._like = background.owners, like
        if hasattr(like, "iloc"):
            import pandas as pd

            self._frame = pd.concat([pd.DataFrame(background.table, columns=table.columns), table])
            self._frame = self._frame.astype(table.select_dtypes("category").dtypes.to_dict())
        else:
            values = np.concatenate([np.asarray(background.table), table])
            self._values = values.astype(table.dtype) if table.dtype.kind == "f" else values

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

    random = True
    batch_size, num_samples, budget = 8192, 5000, 100_000

    def __init__(
        self, background: Background, stack: Stack, index: int, codes: np.ndarray, texts: Sequence[str | None]
    ) -> None:
        self.background, self.codes, self.texts = background, codes, texts
        self.own, self._stack = len(background) + index, stack
        own = list(zip(background.features, codes.tolist(), texts, strict=True))
        self.names = [feature.describe(code, code, text) for feature, code, text in own]
        self._start, stop = np.array([background.span(i, c, c) for i, c in enumerate(codes.tolist())]).T
        self._alike = stop - self._start

    def build(self, neighbours: np.ndarray) -> Any:
        return self._stack.build(neighbours)

    def in_words(self, neighbour: np.ndarray) -> str:
        """Return a batch of one neighbour as people read it."""
        table = self.background.align(self.build(neighbour))
        return ", ".join(f.value_text(as_texts(f.read(table))[0]) for f in self.background.features)

    def masks(self, count: int, width: float | None, generator: np.random.Generator) -> Masks:
        """Keep each feature as often as the background is in its bin, and at least now and then."""
        chance = np.maximum(self._alike / len(self.background), 0.01)
        masks = generator.random((count, len(self)), np.float32) < chance
        return Masks(masks, self.closeness(masks, width))

    def closeness(self, masks: np.ndarray, width: float | None) -> np.ndarray:
        """Return a Gaussian of the Euclidean distance between masks."""
        return np.asarray(np.exp(-0.5 * (~masks).sum(1) / (width or 0.75 * np.sqrt(len(self))) ** 2))

    def draw(self, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        choices = np.where(masks, self._alike, len(self.background) - self._alike)
        places = (generator.random(masks.shape) * choices).astype(int)
        places += np.where(masks, self._start, (places >= self._start) * self._alike)
        rows = self.background.at(np.arange(len(self)), places)
        return rows if choices.all() else np.where(choices > 0, rows, self.own)

    def occlusions(self, generator: np.random.Generator) -> np.ndarray:
        """Return the row itself, with one feature at a time taken from background rows."""
        donors = np.arange(min(len(self.background), _OCCLUSION_ROWS))
        hidden = np.eye(len(self), dtype=bool)[:, None]
        return np.where(hidden, donors[:, None], self.own).reshape(-1, len(self))

    def rules(self) -> Rules:
        return Ranges(self.background, self.codes, self.texts, self.own)

    def pool(self, values: np.ndarray) -> np.ndarray:
        return np.array([values[feature.columns].max() for feature in self.background.features])
