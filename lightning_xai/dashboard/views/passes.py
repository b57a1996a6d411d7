"""Views of one pass: its findings, sheets and tables."""

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_xai.dashboard.views.source import Source, explains
from lightning_xai.records import ledger
from lightning_xai.records.columns import as_texts
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import StoredPass

TABLE_PAGE, _MOST_CLASSES = 50, 24
_IDS = ("id", "twin_id", "neighbour_id")
_ENDS = {"wrong already": 0.0, "not found": math.inf}


class PassViews(Source):
    """Many callbacks run only now and then, so `summary` says in which pass each has its evidence."""

    def summary(self, run: str, number: int) -> dict[str, Any]:
        """Return each callback's nearest pass, with its findings and the captions of its tables."""
        stored = self._library.stored(run, number)
        kind, nearest = RESULTS[stored.task], self._nearest(run, stored)
        metric = kind.metrics[0]
        faults = {
            name: why
            for one in self._stage(run, stored)
            for name, why in one.faults.items()
            if name not in nearest or nearest[name].number <= one.number <= number or one is stored
        }
        return {
            "task": stored.task,
            "headline": {"name": metric.name, "title": metric.heading, "share": metric.scale == "share"},
            "test": kind.test,
            "callbacks": [_about(name, one) for name, one in nearest.items()],
            "findings": self._findings(run, stored),
            "faults": faults,
        }

    def sheets(self, run: str, number: int, callback: str) -> dict[str, Any]:
        """Return a callback's sheets and curves. Each tile says which sample it shows."""
        stored = self._library.stored(run, number)
        stages = {one.stage for one in self._library.run(run).passes}
        found = self._evidence(stored).items()
        own = [
            one | {"name": name.rpartition("/")[2]}
            for name, one in found
            if name.startswith(f"{callback}/") and "words" not in one
        ]
        return {"sheets": [_with_samples(one, stored.stage, stages) if "rows" in one else one for one in own]}

    def slices(self, run: str, number: int, callback: str) -> dict[str, Any]:
        """Return a SliceMetrics' table."""
        stored = self._library.stored(run, number)
        name = f"{callback}/{stored.stage}/table"
        return {"rows": stored.table(name).to_pylist(), "caption": stored.tables[name]}

    def table(
        self, run: str, number: int, name: str, page: int, by: int | None = None, descending: bool = False
    ) -> dict[str, Any]:
        """Return a page of any table, perhaps in the order of one column. `amounts` are texts as numbers."""
        table = self._library.stored(run, number).table(name)
        if by is not None:
            values = _amounts(table.column(by)) or table.column(by)
            table = table.take(pc.array_sort_indices(values, "descending" if descending else "ascending"))
        rows = table.slice(page * TABLE_PAGE, TABLE_PAGE)
        columns = [
            as_texts(one.combine_chunks()) if title in _IDS else one.to_pylist()
            for title, one in zip(rows.column_names, rows.columns, strict=True)
        ]
        return {
            "columns": rows.column_names,
            "figures": [pa.types.is_floating(kind) for kind in rows.schema.types],
            "amounts": [(own := _amounts(one)) and np.nan_to_num(own).tolist() for one in rows.columns],
            "cells": list(zip(*columns, strict=True)),
            "count": len(table),
            "size": TABLE_PAGE,
        }

    def confusions(self, run: str, number: int) -> dict[str, Any]:
        """Return a classifier's confusion matrix: of many classes, those in the most frequent confusions."""
        rows = self._ledger(stored := self._library.stored(run, number))
        if stored.task != ledger.CLASSIFICATION or not ledger.has_labels(rows):
            return {}
        wrong = ~ledger.correct(rows)
        both = np.stack([ledger.values(rows, name) for name in ("label", "prediction")]).astype(np.int64)
        known, codes = np.unique(both, return_inverse=True)
        true, predicted = codes.reshape(both.shape)
        pairs, counts = np.unique(true[wrong] * len(known) + predicted[wrong], return_counts=True)
        ranked = np.column_stack(np.divmod(pairs[np.argsort(-counts, kind="stable")], len(known))).ravel()
        chosen = np.sort(
            list(dict.fromkeys([*ranked[: 100 * _MOST_CLASSES], *range(len(known))]))[:_MOST_CLASSES]
        )
        places, matrix = np.full(len(known), -1), np.zeros((len(chosen) + 1,) * 2, int)
        places[chosen] = range(len(chosen))  # all others fall into the last row and column
        np.add.at(matrix, (places[true], places[predicted]), 1)
        return {
            "classes": known[chosen].tolist(),
            "names": [RESULTS[stored.task].label_name(one, stored.class_names) for one in known[chosen]],
            "counts": matrix[:-1, :-1].tolist(),
            "sizes": matrix[:-1].sum(1).tolist(),
            "all": len(known),
        }


def _about(name: str, stored: StoredPass) -> dict[str, Any]:
    return {
        "name": name,
        "kind": stored.callbacks[name],
        "number": stored.number,
        "epoch": stored.epoch,
        "explains": explains(stored, name),
        **{
            part: {key: text for key, text in texts.items() if key.startswith(f"{name}/")}
            for part, texts in (("findings", stored.findings), ("tables", stored.tables))
        },
    }


def _amounts(column: pa.ChunkedArray) -> pa.Array | None:
    """Return a column of texts such as `8/255` or `1e-05` as numbers, and None for any other."""
    if not pa.types.is_string(column.type) or not len(column):
        return None
    try:
        pieces = (str(text).partition("/") for text in column.to_pylist())
        return pa.array(
            [_ENDS[top] if top in _ENDS else float(top) / float(bottom or 1) for top, _, bottom in pieces]
        )
    except (ValueError, ZeroDivisionError):
        return None


def _with_samples(sheet: dict[str, Any], stage: str, stages: Collection[str]) -> dict[str, Any]:
    """A tile's first line names its sample. A picture without one is of the sample beside or above it."""
    rows: list[list[dict[str, Any]]] = []
    for row in sheet["rows"]:
        rows.append([])
        for place, tile in enumerate(row):
            named = re.fullmatch(r"(\S+) (.+)", next(iter(tile["lines"]), ""), re.S)
            if named and named[1] in ("id", *stages):
                sample = {"stage": stage if named[1] == "id" else named[1], "id": named[2], "own": True}
            elif rows[-1] and (rows[-1][0]["sample"] or {}).get("own"):
                sample = {**rows[-1][0]["sample"], "own": False}
            elif (
                len(rows) == 2 and not sheet["headings"] and place < len(rows[0]) and rows[0][place]["sample"]
            ):
                sample = {**rows[0][place]["sample"], "own": False}
            else:
                sample = None
            rows[-1].append(tile | {"sample": sample})
    return sheet | {"rows": rows}
