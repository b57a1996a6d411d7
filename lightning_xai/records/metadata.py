"""Attributes from a table (a DataFrame, a CSV or a Parquet file), joined to the samples by id."""

import csv
import io
import os
import re
from typing import Any
from unicodedata import normalize

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_xai.records.columns import as_column, as_ids, as_texts, id_keys, repeated
from lightning_xai.records.ledger import CORE_COLUMNS
from lightning_xai.records.names import suggest

_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"-?((0|[1-9][0-9]*)([.,][0-9]+)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_NO_NUMBER = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "-")


class Metadata:
    """A row of attributes per id.

    Args:
        source: A pandas or Arrow table, a dict of columns, or the path of a CSV or Parquet file.
        key: The column that holds the ids.
    """

    def __init__(self, source: Any, key: str) -> None:
        columns = _read(source, key)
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


def _read(source: Any, key: str) -> dict[str, pa.Array]:
    if isinstance(source, str | os.PathLike):
        with fsspec.open(os.fspath(source), compression="infer") as file:
            source = (
                pq.read_table(file) if os.fspath(source).endswith(".parquet") else _read_csv(file.read(), key)
            )
    if key in getattr(getattr(source, "index", None), "names", ()) and key not in source:
        source = source.reset_index()
    names = source.column_names if isinstance(source, pa.Table) else list(source)
    columns = {str(name): as_column(source[name], f"Column {name!r} of `metadata`") for name in names}
    if not columns or not len(next(iter(columns.values()))):
        raise ValueError("`metadata` has no rows.")
    return columns


def _read_csv(content: bytes, key: str) -> dict[str, pa.Array]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            "`metadata` must be a Parquet file or UTF-8 text. Save it as 'CSV UTF-8'."
        ) from error

    def rows(separator: str) -> Any:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        return ((reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row]))

    separator = max(_SEPARATORS, key=lambda one: len(next(rows(one), (0, ()))[1]))
    (_, header), *body = list(rows(separator)) or [(0, [])]
    if key not in header:
        raise ValueError(
            f"The first line of `metadata` must name its columns, with {key!r} for the ids; it has {header}. "
            "Remove any lines above the header, or name the column with `metadata_id`."
        )
    for line, cells in body:
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            raise ValueError(
                f"Line {line} of `metadata` has {len(cells)} fields, and its header {len(header)}."
            )
    for name in {name for name in header if name and header.count(name) > 1}:
        raise ValueError(f"`metadata` has two columns named {name!r}. Rename one.")
    columns = {name: [cells[i] or None for _, cells in body] for i, name in enumerate(header) if name}
    return {
        name: pa.array(cells, pa.string()) if name == key else _typed(name, cells)
        for name, cells in columns.items()
    }


def _typed(name: str, cells: list[Any]) -> pa.Array:
    """Return a column as flags or numbers if all of it reads so. Codes such as 007 stay text."""
    plain = {cell: normalize("NFKC", cell).lower() for cell in set(cells) - {None, *_NO_NUMBER}}
    if plain and set(plain.values()) <= {"true", "false"}:
        return pa.array(map(plain.get, cells), pa.string()).cast(pa.bool_())
    odd = sorted(cell for cell, text in plain.items() if not _NUMBER.fullmatch(text))
    if odd and sum(bool(re.fullmatch(r"-?\d+[.,]\d+", text)) for text in plain.values()) > len(plain) / 2:
        raise ValueError(
            f"Column {name!r} of `metadata` holds measurements, but also {odd[0]!r}. Write plain numbers, "
            "without units or thousands separators, and leave missing ones empty."
        )
    if odd or not plain:
        return pa.array(cells, pa.string())
    commas = sorted(text for text in plain.values() if "," in text)
    grouped = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) for text in commas)
    if commas and (grouped or any("." in text for text in plain.values())):
        raise ValueError(
            f"Column {name!r} of `metadata` has {commas[0]!r}, which can be read in two ways. "
            "Write numbers without thousands separators, and with a decimal point."
        )
    numbers = pc.replace_substring(pa.array(map(plain.get, cells), pa.string()), ",", ".")
    if any(not text.lstrip("-").isdecimal() for text in plain.values()):
        return numbers.cast(pa.float64())
    return numbers.cast(pa.int64()) if max(map(len, plain.values())) <= 18 else numbers
