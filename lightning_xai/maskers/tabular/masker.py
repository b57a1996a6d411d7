"""Tables, whose parts are features."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.maskers.base import Masker, Parts
from lightning_xai.maskers.tabular.background import Background
from lightning_xai.maskers.tabular.features import Feature, read_column
from lightning_xai.maskers.tabular.rows import RowParts, Stack
from lightning_xai.model.pixels import Normalize, PixelSpace
from lightning_xai.records.columns import as_texts, is_ordered, to_numpy
from lightning_xai.records.names import check_choice, suggest

Column = int | str
_BINS = {"quartile": 4, "decile": 10}
_ROWS_FROM_THE_DATA = 4000


class TabularMasker(Masker):
    """Varies the features of rows, given as a tensor, an array or a DataFrame.

    Args:
        background: Typical rows, as the model reads them. Bins and neighbours come from them. A callback
            takes 4,000 seeded rows from the data if there are none.
        feature_names: A name per column. By default a DataFrame's own.
        categorical: The columns that hold categories, by name or index; or these mapped to the names of their
            codes, as a list or a dict. Columns of text or flags are categories anyway.
        one_hot: Groups of 0/1 columns that are one feature each, as `{name: columns}`.
        bins: `"quartile"`, `"decile"`, a count, or `{column: one of these, or inner edges}`.
        normalize: The (mean, std) with which the user's units became the inputs, one value or one per column.
            Edges and rules are in the user's units.
    """

    def __init__(
        self,
        background: Any = None,
        feature_names: Sequence[str] | None = None,
        categorical: Sequence[Column] | Mapping[Column, Any] = (),
        *,
        one_hot: Mapping[str, Sequence[Column]] | None = None,
        bins: str | int | Mapping[Column, Any] = "quartile",
        normalize: Normalize | None = None,
    ) -> None:
        self.background, self.feature_names, self.bins = background, feature_names, bins
        listed = [categorical] if isinstance(categorical, str) else () if categorical is None else categorical
        self.categorical = dict(listed) if isinstance(listed, Mapping) else dict.fromkeys(listed)
        self.one_hot, self.normalize = dict(one_hot or {}), normalize
        if background is not None:
            _ = self._fitted  # so that a mistake shows at once

    @property
    def lacks_background(self) -> int:
        return _ROWS_FROM_THE_DATA if self.background is None else 0

    def with_background(self, background: Any) -> "TabularMasker":
        return self._with(background=background)

    def in_units(self, normalize: Normalize) -> "TabularMasker":
        """Return it with another `normalize`."""
        return (
            self
            if PixelSpace.of(normalize, None) == PixelSpace.of(self.normalize, None)
            else self._with(normalize=normalize)
        )

    def _with(self, **changes: Any) -> "TabularMasker":
        masker = copy.copy(self)
        vars(masker).pop("_fitted", None)
        vars(masker).update(changes)
        return masker

    def in_words(self, row: Any) -> str:
        """Return a batch of one row as people read it."""
        return self._fitted.in_words(row)

    def split(self, inputs: Any) -> list[Parts]:
        if self.background is None:
            raise ValueError("Rows need others to be compared with. Pass masker=TabularMasker(background).")
        background = self._fitted
        table = background.align(inputs)
        values = [feature.read(table) for feature in background.features]
        codes = np.column_stack([f.codes(v) for f, v in zip(background.features, values, strict=True)])
        stack = Stack(background, table, inputs)
        texts = zip(*map(as_texts, values), strict=True)
        return [
            RowParts(background, stack, index, *own)
            for index, own in enumerate(zip(codes, texts, strict=True))
        ]

    @cached_property
    def _fitted(self) -> Background:
        table = self.background if hasattr(self.background, "iloc") else to_numpy(self.background)
        if table.ndim != 2 or not len(table):
            raise ValueError(f"`background` must be rows by columns, got shape {table.shape}.")
        own = getattr(table, "columns", [f"x{index}" for index in range(table.shape[1])])
        names = [str(name) for name in (own if self.feature_names is None else self.feature_names)]
        if len(names) != table.shape[1]:
            raise ValueError(
                f"`feature_names` must name the {table.shape[1]} columns, got {len(names)} names."
            )
        return Background(table, self._features(table, names))

    def _features(self, table: Any, names: list[str]) -> list[Feature]:
        def find(column: Column, argument: str) -> int:
            if column in names:
                return names.index(str(column))
            if isinstance(column, str) or not 0 <= column < len(names):
                raise ValueError(f"`{argument}` must name columns, got {column!r}. {suggest(column, names)}")
            return int(column)

        labels = {find(column, "categorical"): value for column, value in self.categorical.items()}
        bins = (
            {find(c, "bins"): how for c, how in self.bins.items()} if isinstance(self.bins, Mapping) else {}
        )
        groups = {name: [find(c, "one_hot") for c in columns] for name, columns in self.one_hot.items()}
        features = []
        for name, columns in groups.items():
            if len(columns) < 2 or not all(
                set(read_column(table, c).unique().to_pylist()) <= {0, 1} for c in columns
            ):
                raise ValueError(f"`one_hot` group {name!r} must be at least two columns of only 0 and 1.")
            short = [names[c].removeprefix(f"{name}_").removeprefix(f"{name}=") for c in columns]
            features.append(Feature(name, columns, None).categorical(table, short))
        units = self._units(len(names))
        for index in set(range(len(names))).difference(*groups.values()):
            feature, values = Feature(names[index], [index], units[index]), read_column(table, index)
            declared = getattr(getattr(table, "iloc", table)[:0, index].dtype, "name", "") == "category"
            if index in labels or declared or not (is_ordered(values) or pa.types.is_null(values.type)):
                features.append(feature.categorical(table, labels.get(index)))
                continue
            how: Any = bins.get(index, "quartile" if isinstance(self.bins, Mapping) else self.bins)
            if isinstance(how, str):
                check_choice("bins", how, _BINS)
            features.append(feature.binned(table, _BINS[how] if isinstance(how, str) else how))
        return sorted(features, key=lambda feature: min(feature.columns))

    def _units(self, count: int) -> list[tuple[float, float] | None]:
        space = PixelSpace.of(self.normalize, None)
        if {len(space.mean), len(space.std)} - {1, count}:
            raise ValueError(f"`normalize` must have one value or one per column ({count}).")
        pairs = zip(*(np.broadcast_to(part, count).tolist() for part in (space.mean, space.std)), strict=True)
        return [None if pair == (0, 1) else pair for pair in pairs]
