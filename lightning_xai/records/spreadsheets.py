"""A CSV file as spreadsheets save it: where its table starts, and which of its columns are numbers."""

import io
import re
from collections.abc import Iterable
from typing import Any
from unicodedata import normalize

import pyarrow as pa
import pyarrow.compute as pc
from charset_normalizer import from_bytes
from pyarrow import csv

_NUMBER = re.compile(r"-?((0|[1-9][0-9]*)([.,][0-9]+)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_NO_NUMBER = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "-")
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)
_LARGEST_MINOR_VERSION = 49  # few programs get further, while half of all measurements' decimals do
_MOST_COLUMNS = 2**14  # as in Excel


def read_csv(content: bytes, key: str) -> dict[str, pa.Array]:
    """Return the columns of a table whose header is the first line that has `key` as a field, in any case."""
    text = str(from_bytes(content, threshold=100, cp_isolation=["utf_8", "utf_16", "cp1252"]).best() or "")
    field = rf"""[ \ufeff]*"? ?{re.escape(key)} ?"? *"""
    header = re.search(
        rf"(?i)(?<![^\r\n])(?:{field}([,;\t|])|[^\r\n]*([,;\t|]){field}(?:\2|(?![^\r\n])))", text
    )
    if header is None:
        raise ValueError(
            f"`metadata` must be Parquet or CSV with a header that has {key!r} for the ids, beside other "
            f"columns. It begins with {text[:60]!r}. Name the column with `metadata_id`."
        )
    parsing = csv.ParseOptions(
        delimiter=header[1] or header[2],
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(",;\t| ") else "skip",
    )
    texts = csv.ConvertOptions(column_types={f"f{index}": pa.string() for index in range(_MOST_COLUMNS)})
    try:
        table = csv.read_csv(
            io.BytesIO(text[header.start() :].encode() + b"\n"),
            csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
            parsing,
            texts,
        )
    except pa.ArrowInvalid as error:
        raise ValueError(f"Each row of `metadata` must have as many fields as its header. {error}") from error
    stripped = (pc.utf8_trim_whitespace(column).to_pylist() for column in table.columns)
    names, *rows = (row for row in zip(*stripped, strict=True) if any(row))
    for name in {name for name in names if name and names.count(name) > 1}:
        raise ValueError(f"`metadata` has two columns named {name!r}. Rename one.")
    place = next((index for index, name in enumerate(names) if name.casefold() == key.casefold()), 0)
    # A row of totals under the table has a word such as "Total" as its id, or no id and that word elsewhere.
    while rows and any(map(_SUMMARY.fullmatch, [rows[-1][place]] if rows[-1][place] else rows[-1])):
        rows.pop()
    columns = {name: [row[index] or None for row in rows] for index, name in enumerate(names) if name}
    return {
        name: pa.array(cells, pa.string()) if name.casefold() == key.casefold() else _typed(name, cells)
        for name, cells in columns.items()
    }


def _typed(name: str, cells: list[Any]) -> pa.Array:
    """Return a column as flags or numbers if all of it reads so, and no two texts would become one value."""
    plain = {cell: normalize("NFKC", cell).lower() for cell in set(cells) - {None, *_NO_NUMBER}}
    for error in sorted(cell for cell in plain if re.fullmatch(r"#[A-Z/0]+[!?]", cell)):
        raise ValueError(
            f"Column {name!r} of `metadata` has the spreadsheet's error {error!r}. Mend it, or leave it "
            "empty."
        )
    values = pa.array(map(plain.get, cells), pa.string())
    if plain and set(plain.values()) <= {"true", "false"}:
        return values.cast(pa.bool_())
    if plain and all(map(_NUMBER.fullmatch, plain.values())) and not _are_versions(plain.values()):
        numbers = _numbers(name, values, list(plain.values()))
        if pc.count_distinct(numbers).as_py() == len(plain):
            return numbers
    return pa.array(cells, pa.string())


def _are_versions(texts: Iterable[str]) -> bool:
    """Tell versions, such as 1.9 beside 1.10, from measurements, such as 71.5 beside 65.50."""
    decimals = {text.partition(".")[2] for text in texts if "e" not in text} - {""}
    if any(int(part) > _LARGEST_MINOR_VERSION or str(int(part)) != part for part in decimals):
        return False
    return len(set(map(len, decimals))) > 1 and any(int(part) and part.endswith("0") for part in decimals)


def _numbers(name: str, values: pa.Array, texts: list[str]) -> pa.Array:
    commas = sorted(text for text in texts if "," in text)
    grouped = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) for text in commas)
    if commas and (grouped or any("." in text for text in texts)):
        raise ValueError(
            f"Column {name!r} of `metadata` has {commas[0]!r}, which can be read in two ways. "
            "Write numbers without thousands separators, and with a decimal point."
        )
    numbers = pc.replace_substring(values, ",", ".")
    if any(not text.lstrip("-").isdecimal() for text in texts):
        return pc.add(numbers.cast(pa.float64()), 0.0)  # which makes -0.0 and 0.0 one value
    return numbers.cast(pa.int64()) if max(map(len, texts)) <= 18 else numbers
