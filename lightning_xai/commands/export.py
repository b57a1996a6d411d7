"""`lightning-xai export`."""

import codecs
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from lightning_xai.records import ledger
from lightning_xai.records.names import file_name, say
from lightning_xai.records.run import load_run

_FORMULA = r"^(\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]|[\t\r\n'])"


def _inert(texts: pa.Array) -> pa.Array:
    """Put an apostrophe before what a spreadsheet would run as a formula, and before an apostrophe."""
    return pc.if_else(
        pc.match_substring_regex(texts, _FORMULA), pc.utf8_replace_slice(texts, 0, 0, "'"), texts
    )


def _write(table: pa.Table, path: Path) -> None:
    names, columns = [], []
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.combine_chunks()
        if pa.types.is_fixed_size_list(column.type):
            names += [f"{name}/{index}" for index in range(column.type.list_size)]
            columns += [pc.list_element(column, index) for index in range(column.type.list_size)]
            continue
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        names.append(name)
        columns.append(_inert(column) if pa.types.is_string(column.type) else column)
    with path.open("wb") as file:
        file.write(codecs.BOM_UTF8)  # without it, Excel reads UTF-8 as a local code page
        csv.write_csv(pa.table(columns, _inert(pa.array(names, pa.string())).to_pylist()), file)


def main(run: str, output: Path, stage: str | None, epoch: int | None) -> None:
    """Write a file for the ledger, one for the scalars, and one per table."""
    stored = load_run(run).last(stage, epoch)
    rows, names = stored.ledger(), pa.array([*stored.class_names, None], pa.string())
    for place, column in ((2, "label"), (4, "prediction")):
        rows = rows.add_column(place, f"{column}_name", names.take(ledger.values(rows, column) % len(names)))
    tables = {
        "ledger": rows,
        "scalars": pa.table({"name": list(stored.scalars), "value": list(stored.scalars.values())}),
    }
    tables |= {file_name(name): stored.table(name) for name in stored.tables}
    output.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        _write(table, output / f"{name}.csv")
    say(f"Wrote {len(tables)} files of {stored.stage}, epoch {stored.epoch}, to {output}")
