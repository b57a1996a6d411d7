"""Attributes from a table (a DataFrame, a CSV or a Parquet file), joined to the samples by id."""

import copy
import os
from collections.abc import Iterable
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_xai.records.columns import as_column, as_ids, as_texts, id_keys, repeated
from lightning_xai.records.ledger import CORE_COLUMNS
from lightning_xai.records.names import suggest
from lightning_xai.records.spreadsheets import read_csv


class Metadata:
    """A row of attributes per id.

    Args:
        source: A pandas or Arrow table, a dict of columns, or the path of a CSV or Parquet file.
        key: The column that holds the ids.
    """

    def __init__(self, source: Any, key: str) -> None:
        columns = _spelled(_read(source, key), [key])
        if key not in columns:
            raise ValueError(
                f"`metadata` has no column {key!r} with the samples' ids. {suggest(key, columns)} "
                "Name it with `metadata_id`."
            )
        self._ids = as_ids(columns.pop(key), "`metadata_id`")
        if self._ids.null_count:
            raise ValueError(f"`metadata` has a row whose {key!r} is empty. Give it its id, or remove it.")
        self._columns = {name: values for name, values in columns.items() if name not in CORE_COLUMNS[:-1]}
        self._indexes: dict[bool, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def names(self) -> list[str]:
        """The attributes. A column named like one of the ledger's own, such as `label`, is left out."""
        return list(self._columns)

    def spelled(self, names: Iterable[Any]) -> "Metadata":
        """Return it with the columns that differ from these names only in letter case renamed to them."""
        other = copy.copy(self)
        other._columns = _spelled(self._columns, names)
        return other

    def lookup(self, ids: pa.Array) -> dict[str, pa.Array]:
        """Return each attribute of the samples, all of which must be listed."""
        keys, rows = self._index(pa.types.is_integer(ids.type))
        wanted = id_keys(ids)
        places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        if len(lacking := ids.filter(keys[places] != wanted)):
            raise ValueError(
                f"`metadata` has no row for the sample {lacking[0].as_py()!r}; its ids look like "
                f"{self._ids[0].as_py()!r}. List every sample under the id that Recorder(ids=...) gives. "
                "A spreadsheet drops leading zeros unless the column is formatted as text."
            )
        return {name: values.take(rows[places]) for name, values in self._columns.items()}

    def _index(self, by_number: bool) -> tuple[np.ndarray, np.ndarray]:
        if by_number not in self._indexes:
            try:
                ids = self._ids.cast(pa.int64()) if by_number else pa.array(as_texts(self._ids))
            except pa.ArrowException as error:
                raise ValueError(
                    f"The samples' ids are whole numbers, but those of `metadata` are not ({error}). "
                    "Point Recorder(ids=...) at the field of the batch that it lists."
                ) from error
            if twice := repeated(ids):
                raise ValueError(f"`metadata` must have one row per id, but has {twice[0]!r} more than once.")
            rows = np.argsort(keys := id_keys(ids))
            self._indexes[by_number] = keys[rows], rows
        return self._indexes[by_number]


def _spelled(columns: dict[str, pa.Array], names: Iterable[Any]) -> dict[str, pa.Array]:
    wanted = {name.casefold(): name for name in names if isinstance(name, str) and name not in columns}
    folded = [name.casefold() for name in columns]
    return {
        wanted.get(fold, name) if folded.count(fold) == 1 else name: values
        for fold, (name, values) in zip(folded, columns.items(), strict=True)
    }


def _read(source: Any, key: str) -> dict[str, pa.Array]:
    if isinstance(source, str | os.PathLike):
        with fsspec.open(os.fspath(source), compression="infer") as file:
            source = (
                pq.ParquetFile(file).read(use_threads=False)
                if os.fspath(source).endswith(".parquet")
                else read_csv(file.read(), key)
            )
    if key in getattr(getattr(source, "index", None), "names", ()) and key not in source:
        source = source.reset_index()
    names = source.column_names if isinstance(source, pa.Table) else list(source)
    columns = {str(name): as_column(source[name], f"Column {name!r} of `metadata`") for name in names}
    if not columns or not len(next(iter(columns.values()))):
        raise ValueError("`metadata` has no rows.")
    return columns
