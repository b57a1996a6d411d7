"""`lightning-xai export`."""

import codecs
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from lightning_xai.records import ledger
from lightning_xai.records.files import write_file
from lightning_xai.records.names import escape, file_name, say
from lightning_xai.records.results.detection import MATCHES
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import TRAINING, StoredPass, load_run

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


def _split(rows: pa.Table) -> dict[str, pa.Table]:
    """Return the ledger, and a table with a row per entry for each group of its lists, such as the boxes."""
    listed = [name for name in rows.column_names if pa.types.is_list(rows[name].type)]
    groups: dict[str, dict[str, Any]] = {}
    for name in listed:
        (group, _, own), (values, row) = name.rpartition("/"), ledger.entries(rows, name)
        groups.setdefault(group, {"id": rows["id"].take(row)})[own] = values
    if "boxes" in groups:
        groups["boxes"]["match"] = pa.array(MATCHES).take(groups["boxes"]["match"])
    return {"ledger": rows.drop_columns(listed)} | {
        file_name(f"ledger/{name}"): pa.table(own) for name, own in groups.items()
    }


def _tables(stored: StoredPass) -> dict[str, pa.Table]:
    rows, kind = stored.ledger(), RESULTS[stored.task]
    for column in ("label", "prediction") if pa.types.is_integer(rows["prediction"].type) else ():
        codes, index = np.unique(rows[column].fill_null(-1), return_inverse=True)
        names = [None if code < 0 else kind.label_name(code, stored.class_names) for code in codes]
        rows = rows.add_column(
            rows.column_names.index(column) + 1, f"{column}_name", pa.array(names, pa.string()).take(index)
        )
    scalars = pa.table({"name": list(stored.scalars), "value": list(stored.scalars.values())})
    return {**_split(rows), "scalars": scalars} | {
        file_name(name): stored.table(name) for name in stored.tables
    }


def main(run: str, output: Path, stage: str | None, epoch: int | None) -> None:
    """Write a file for the ledger, one for the scalars, and one per table.

    Unless a pass is named, the audit of the training comes with it: its tables, and its samples' pictures.
    """
    stored = (whole := load_run(run)).last(stage, epoch)
    tables, pictures = _tables(stored), []
    audits = [
        one
        for one in whole.of_run(stored.run).passes
        if one.stage == TRAINING and (stage, epoch) == (None, None)
    ]
    for audit in [stored] if stored.stage == TRAINING else audits[-1:]:
        tables |= {file_name(name): audit.table(name) for name in audit.tables}
        pictures = [one for one in audit.previews().to_pylist() if one["picture"]]
    output.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        _write(table, output / f"{name}.csv")
    for one in pictures:
        write_file(str(output / TRAINING / f"{file_name(escape(one['id']))}.jpg"), one["picture"])
    say(f"Wrote {len(tables) + len(pictures)} files of {stored.stage}, epoch {stored.epoch}, to {output}")
