"""Views of chosen samples, a page at a time."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_xai.dashboard.views.maps import MapViews
from lightning_xai.dashboard.views.source import explains, label_of, outcome, shown
from lightning_xai.records import ledger
from lightning_xai.records.columns import positions_in
from lightning_xai.records.comparing import Comparison, slice_columns
from lightning_xai.records.pairing import CELLS
from lightning_xai.records.results.tasks import results_of
from lightning_xai.records.run import StoredPass

PAGE = 24


class GalleryViews(MapViews):
    """The errors of a slice, and the cells of a confusion matrix or of two passes."""

    def errors(self, run: str, number: int, callback: str, key: str | None, page: int) -> dict[str, Any]:
        """Return the errors in a slice, or in the whole pass. Without labels, return all samples."""
        rows = self._ledger(stored := self._library.stored(run, number))
        if not ledger.has_labels(rows):
            return self._page([stored], [rows], np.ones(len(rows), bool), page) | {"unlabelled": True}
        chosen = None if key is None else results_of(rows).wrong_about(key, stored.class_names)
        if chosen is None:
            inside = (
                np.asarray(c.indices) == c.dictionary.index(key).as_py()
                for c in slice_columns(rows, callback)
            )
            chosen = ~ledger.correct(rows) & (key is None or np.any(list(inside), axis=0))
        return self._page([stored], [rows], chosen, page)

    def confused(self, run: str, number: int, label: int, prediction: int, page: int) -> dict[str, Any]:
        """Return the samples in one cell of the confusion matrix."""
        rows = self._ledger(stored := self._library.stored(run, number))
        chosen = (ledger.values(rows, "label") == label) & (ledger.values(rows, "prediction") == prediction)
        return self._page([stored], [rows], chosen, page)

    def _both(self, run: str, number: int, other_run: str, other_number: int) -> Comparison:
        return self._comparison(
            self._library.stored(run, number), self._library.stored(other_run, other_number)
        )

    def paired(self, run: str, number: int, other_run: str, other_number: int) -> dict[str, Any]:
        """Return the four cells of two passes, overall and per slice."""
        both = self._both(run, number, other_run, other_number)
        return {
            "cells": dict(zip(CELLS, both.overall.table.counts, strict=True)),
            "slices": both.by_slice(),
            "conditions": both.conditions(),
        }

    def cell(
        self, run: str, number: int, other_run: str, other_number: int, cell: str, page: int
    ) -> dict[str, Any]:
        """Return the samples in one of the four cells."""
        both = self._both(run, number, other_run, other_number)
        return self._page(
            [both.a, both.b], [both.rows, both.others], both.overall.table.cells == CELLS.index(cell), page
        )

    def _page(
        self, passes: list[StoredPass], ledgers: list[pa.Table], chosen: np.ndarray, page: int
    ) -> dict[str, Any]:
        """Return some of the chosen samples: those with a preview first, and then by confidence or error."""
        rows, first = np.flatnonzero(chosen), passes[0]
        ids = ledger.column(ledgers[0], "id").take(rows).cast(pa.string())
        bare = np.all([positions_in(ids, ledger.column(self._previews(one), "id")) < 0 for one in passes], 0)
        severity = ledger.column(ledgers[0], "confidence" if first.task == ledger.CLASSIFICATION else "loss")
        keys = pa.table({"bare": bare, "severity": severity.take(rows), "row": rows})
        order = [("bare", "ascending"), ("severity", "descending"), ("row", "ascending")]
        places = (
            pc.select_k_unstable(keys, (page + 1) * PAGE, order)[page * PAGE :].to_pylist()
            if len(rows)
            else []
        )
        names = [ids[place].as_py() for place in places]
        previews, samples = [self._previews_of(one, names) for one in passes], []
        maps = self._error_maps(first, names) if len(passes) == 1 else {}
        for place, name, *own in zip(places, names, *previews, strict=True):
            lines = [table.slice(rows[place], 1).to_pylist()[0] for table in ledgers]
            samples.append(
                {
                    "id": name,
                    "label": label_of(first, lines[0]),
                    "predictions": list(map(outcome, passes, lines)),
                }
                | shown(own[0] or own[-1] | {"marked": None})
                | {"borrowed": bool(not own[0] and own[-1]), "explanation": maps.get(name)}
            )
        return {"samples": samples, "count": len(rows), "size": PAGE}

    def _error_maps(self, stored: StoredPass, keys: list[str]) -> dict[str, dict[str, Any]]:
        """Return those of the first explainer that has any."""
        names = (name for name in stored.callbacks if explains(stored, name))
        return next(filter(None, (self._explained(stored, name, keys, True) for name in names)), {})
