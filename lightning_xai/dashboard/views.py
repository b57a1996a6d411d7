"""The answers to the page's questions. A question is a JSON list: the name of a view, and its arguments."""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_xai.dashboard.library import Library
from lightning_xai.records import ledger
from lightning_xai.records.columns import as_texts, positions_in
from lightning_xai.records.comparing import Comparison, slice_columns
from lightning_xai.records.evidence import as_json, decode_picture
from lightning_xai.records.names import distinct_names, escape
from lightning_xai.records.pairing import CELLS
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import StoredPass
from lightning_xai.records.verdicts import load_verdict
from lightning_xai.render.heat import overlay

PAGE, TABLE_PAGE = 24, 50
_VIEWS = ("runs", "summary", "history", "verdict", "slices", "errors", "paired", "cell", "probes", "table")


class Views:
    """Each public method but `answer` is a view. `run` and `number` name a pass."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._comparison = lru_cache(2)(Comparison.of)
        self._error_maps = lru_cache(2)(_error_maps)
        self._ledger = lru_cache(2)(StoredPass.ledger)

    def answer(self, question: str) -> dict[str, Any]:
        """Return a view as plain data, or `{"error": why}`."""
        try:
            view, *arguments = json.loads(question)
            if view not in _VIEWS:
                raise ValueError(f"There is no view {view!r}.")
            return dict(as_json(getattr(self, view)(*arguments)))
        except (ValueError, TypeError, LookupError, OSError) as error:
            return {"error": str(error)}

    def runs(self) -> dict[str, Any]:
        """Return every run's passes."""
        return {
            "runs": [
                {
                    "name": name,
                    "passes": [{"number": p.number, "stage": p.stage, "epoch": p.epoch} for p in run.passes],
                }
                for name, run in self._library.runs().items()
            ],
            "problems": self._library.problems(),
        }

    def summary(self, run: str, number: int) -> dict[str, Any]:
        """Return a pass's callbacks, findings, sheets, curves and the captions of its tables."""
        stored = self._library.stored(run, number)
        metric = RESULTS[stored.task].metrics[0]
        sheets = {name: one for name, one in stored.evidence().items() if "words" not in one}
        return {
            "task": stored.task,
            "headline": {"name": metric.name, "title": metric.heading, "share": metric.scale == "share"},
            "test": RESULTS[stored.task].test,
            "callbacks": stored.callbacks,
            "findings": stored.findings,
            "faults": stored.faults,
            "tables": stored.tables,
            "sheets": sheets,
        }

    def history(self, run: str, stage: str) -> dict[str, Any]:
        """Return the scalars of a stage over its passes, but for those of single slices."""
        passes = [stored for stored in self._library.run(run).passes if stored.stage == stage]
        names = dict.fromkeys(name for stored in passes for name in stored.scalars if "=" not in name)
        scalars = {name: [stored.scalars.get(name) for stored in passes] for name in names}
        return {
            "numbers": [p.number for p in passes],
            "epochs": [p.epoch for p in passes],
            "scalars": scalars,
        }

    def verdict(self, run: str) -> dict[str, Any]:
        """Return the gates' verdicts."""
        return load_verdict(self._library.run(run))

    def slices(self, run: str, number: int, callback: str) -> dict[str, Any]:
        """Return a SliceMetrics' table."""
        stored = self._library.stored(run, number)
        name = f"{callback}/{stored.stage}/table"
        return {"rows": stored.table(name).to_pylist(), "caption": stored.tables[name]}

    def table(self, run: str, number: int, name: str, page: int) -> dict[str, Any]:
        """Return a page of any table."""
        table = self._library.stored(run, number).table(name)
        rows = table.slice(page * TABLE_PAGE, TABLE_PAGE)
        if "id" in rows.column_names:
            rows = rows.set_column(rows.column_names.index("id"), "id", [as_texts(ledger.column(rows, "id"))])
        figures = [pa.types.is_floating(kind) for kind in rows.schema.types]
        cells = list(zip(*(column.to_pylist() for column in rows.columns), strict=True))
        return {
            "columns": rows.column_names,
            "figures": figures,
            "cells": cells,
            "count": len(table),
            "size": TABLE_PAGE,
        }

    def errors(self, run: str, number: int, callback: str, key: str | None, page: int) -> dict[str, Any]:
        """Return a page of the errors in a slice, or in the whole pass."""
        stored = self._library.stored(run, number)
        rows = self._ledger(stored)
        chosen = ~ledger.correct(rows)
        labels = [f"label={escape(name)}" for name in distinct_names(stored.class_names)]
        if stored.task == "multilabel" and key in labels:
            true, said = (
                ledger.values(rows, f"pixels/{name}")[:, labels.index(key)] for name in ("true", "predicted")
            )
            chosen = true != said
        elif key is not None:
            inside = (
                np.asarray(c.indices) == c.dictionary.index(key).as_py()
                for c in slice_columns(rows, callback)
            )
            chosen &= np.any(list(inside), axis=0)
        found, maps = _page([stored], [rows], chosen, page), self._error_maps(stored)
        for sample in found["samples"]:
            if sample.get("picture") and (own := maps.get(sample["id"])):
                sample["map"] = overlay(decode_picture(sample["picture"]), *own)
        return found

    def paired(self, run: str, number: int, other_run: str, other_number: int) -> dict[str, Any]:
        """Return the four cells of two passes, overall and per slice."""
        both = self._comparison(
            self._library.stored(run, number), self._library.stored(other_run, other_number)
        )
        return {
            "cells": dict(zip(CELLS, both.overall.table.counts, strict=True)),
            "slices": both.by_slice(),
            "conditions": both.conditions(),
        }

    def cell(
        self, run: str, number: int, other_run: str, other_number: int, cell: str, page: int
    ) -> dict[str, Any]:
        """Return a page of the samples in one of the four cells."""
        both = self._comparison(
            self._library.stored(run, number), self._library.stored(other_run, other_number)
        )
        return _page(
            [both.a, both.b], [both.rows, both.others], both.overall.table.cells == CELLS.index(cell), page
        )

    def probes(self, run: str, number: int, callback: str) -> dict[str, Any]:
        """Return each probe's picture and map, or its card, with its drift."""
        stored = self._library.stored(run, number)
        prefix = f"{callback}/{stored.stage}/"
        arrays, evidence, previews = stored.arrays(prefix), stored.evidence(), stored.previews()
        arrays["ids"] = arrays["ids"].astype(str)
        table = stored.table(prefix + ("rules" if "conditions" in arrays else "probes")).to_pylist()
        drifts, probes = {str(row["id"]): row.get("drift") for row in table}, []
        losses, tolerance, labelled = dict[str, float](), None, ledger.has_labels(self._ledger(stored))
        if stored.task != ledger.CLASSIFICATION and labelled:
            rows = self._ledger(stored)
            places = positions_in(pa.array(arrays["ids"]), ledger.column(rows, "id"))
            losses, tolerance = (
                dict(zip(arrays["ids"].tolist(), ledger.values(rows, "loss")[places], strict=True)),
                ledger.tolerance(rows),
            )
        pictures = dict(zip(*previews.select(["id", "picture"]).to_pydict().values(), strict=True))
        for row, key in enumerate(arrays["ids"].tolist()):
            probe = {"id": key, "drift": drifts[key], "card": evidence.get(f"{prefix}cards/{key}")}
            own = {name: arrays[f"{name}s"][row] for name in ("label", "prediction")}
            loss = losses.get(key, 0.0)
            right = own["label"] == own["prediction"] if tolerance is None else loss <= tolerance
            own |= {"loss": loss, "correct": right} | ({} if labelled else {"label": None})
            probe |= {"label": _label(stored, own), **_answer(stored, own)}
            if "maps" in arrays and (picture := pictures.get(key)):
                values = arrays["maps"][row][tuple(map(slice, arrays["shapes"][row]))]
                probe["empty"] = not (values.any() and np.isfinite(values).all())
                probe |= {
                    "picture": picture,
                    "map": overlay(decode_picture(picture), values, callback in stored.signed),
                }
            probes.append(probe)
        return {
            "probes": probes,
            "caption": stored.tables.get(f"{prefix}probes", "").partition(" of the probes")[0],
        }


def _error_maps(stored: StoredPass) -> dict[str, tuple[np.ndarray, bool]]:
    """Return each error's map from the first explainer that has any, and whether it is signed."""
    for name in (name for name in stored.callbacks if f"{name}/{stored.stage}/errors" in stored.tables):
        if "shapes" in (arrays := stored.arrays(f"{name}/{stored.stage}/errors/")):
            own = zip(arrays["ids"].tolist(), arrays["maps"], arrays["shapes"], strict=True)
            return {
                str(key): (one[tuple(map(slice, shape))], name in stored.signed) for key, one, shape in own
            }
    return {}


def _label(stored: StoredPass, row: dict[str, Any]) -> str:
    kind = RESULTS[stored.task]
    if row["label"] is None:
        return ""
    return f"{'has' if kind.own_score else 'is'} {kind.label_name(row['label'], stored.class_names)}"


def _answer(stored: StoredPass, row: dict[str, Any]) -> dict[str, Any]:
    classifies = stored.task == ledger.CLASSIFICATION
    return {
        "prediction": RESULTS[stored.task].caption(row["prediction"], row["loss"], stored.class_names),
        "confidence": row.get("confidence") if classifies else None,
        "right": None
        if row["label"] is None
        else bool(row["prediction"] == row["label"] if classifies else row["correct"]),
    }


def _page(passes: list[StoredPass], ledgers: list[pa.Table], chosen: np.ndarray, page: int) -> dict[str, Any]:
    """Return some of the chosen samples: those with a preview first, and then by confidence or error."""
    rows, own_previews = np.flatnonzero(chosen), passes[0].previews()
    previews = pa.concat_tables([own_previews, *(stored.previews() for stored in passes[1:])])
    ids = ledger.column(ledgers[0], "id").take(rows).cast(pa.string())
    places = positions_in(ids, ledger.column(previews, "id"))
    severity = ledger.column(ledgers[0], "confidence" if passes[0].task == ledger.CLASSIFICATION else "loss")
    keys = pa.table({"bare": places < 0, "severity": severity.take(rows), "row": rows})
    order = [("bare", "ascending"), ("severity", "descending"), ("row", "ascending")]
    samples = []
    for index in (
        pc.select_k_unstable(keys, (page + 1) * PAGE, order)[page * PAGE :].to_pylist() if len(rows) else ()
    ):
        own = [table.slice(rows[index], 1).to_pylist()[0] for table in ledgers]
        predicted = list(map(_answer, passes, own))
        preview = previews.slice(places[index], 1).to_pylist()[0] if places[index] >= 0 else {}
        if (marked := preview.pop("marked", None)) and places[index] < len(own_previews):
            preview["picture"] = marked
        samples.append(
            {
                **preview,
                "id": ids[index].as_py(),
                "label": _label(passes[0], own[0]),
                "predictions": predicted,
            }
        )
    return {"samples": samples, "count": len(rows), "size": PAGE}
