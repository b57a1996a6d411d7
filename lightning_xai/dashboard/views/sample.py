"""The view of all that a run knows about one sample."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_xai.dashboard.views.maps import MapViews
from lightning_xai.dashboard.views.source import explains, label_of, outcome, shown
from lightning_xai.records import ledger
from lightning_xai.records.columns import as_texts, positions_in
from lightning_xai.records.measures import ATTACKS
from lightning_xai.records.run import TRAINING, StoredPass, evenly_spaced

_MOST_EPOCHS, _LEAST_EPOCHS, _MOST_ROWS, _MOST_MAPS, _MOST_TWINS = 40, 6, 6_000_000, 8, 10


class SampleView(MapViews):
    """One sample, from each pass that has it."""

    def sample(self, run: str, number: int, key: str) -> dict[str, Any]:
        """Return a sample's input and figures, its predictions and maps over time, and its fate."""
        rows = self._ledger(stored := self._library.stored(run, number))
        if not len(own := _row(rows, key)):
            raise ValueError(f"This pass has no sample with the id {key!r}.")
        line, passes, nearest = own.to_pylist()[0], self._stage(run, stored), self._nearest(run, stored)
        most = int(np.clip(_MOST_ROWS // len(rows), _LEAST_EPOCHS, _MOST_EPOCHS))
        history = [
            {"number": one.number, "epoch": one.epoch, "loss": found["loss"], **outcome(one, found)}
            for one in _around(passes, stored, most)
            if (found := self._same(one, own))
        ]
        changing = {
            name: one for name, one in nearest.items() if one.callbacks[name] in ("Interventions", *ATTACKS)
        }
        preview = self._previews_of(stored, [key])[0]
        return {
            **shown(preview),
            "varies": preview.get("varies"),
            "label": label_of(stored, line),
            **outcome(stored, line),
            **_figures(own, nearest.keys() - changing.keys()),
            "history": history,
            "methods": list(self._methods(passes, nearest, own, key)),
            "fate": [fate for name, one in changing.items() for fate in self._fate(name, one, own)],
            "relatives": list(self._relatives(run, stored, nearest, key)),
        }

    def _same(self, stored: StoredPass, own: pa.Table) -> dict[str, Any] | None:
        """Return a sample's row in another pass, unless its id there is of another sample."""
        other = _row(self._ledger(stored), str(own["id"][0].as_py()))
        same = (
            len(other) and other["label"].equals(own["label"]) and not len(ledger.unproven_rows(own, other))
        )
        return other.to_pylist()[0] if same else None

    def _methods(
        self, passes: list[StoredPass], nearest: dict[str, StoredPass], own: pa.Table, key: str
    ) -> Iterator[dict[str, Any]]:
        for name in (name for name, one in nearest.items() if explains(one, name)):
            ran = _around([one for one in passes if name in one.callbacks], nearest[name], _MOST_MAPS)
            for of_errors in (False, True):
                frames = [
                    found[key] | {"epoch": one.epoch, "number": one.number}
                    for one in ran
                    if (found := self._explained(one, name, [key], of_errors)) and self._same(one, own)
                ]
                if frames:
                    yield {
                        "name": name + " of the error" * of_errors,
                        "frames": frames,
                        "number": nearest[name].number,
                    }

    def _fate(self, callback: str, stored: StoredPass, own: pa.Table) -> Iterator[dict[str, Any]]:
        """Yield the outcome under each condition or budget."""
        line, groups = self._same(stored, own) or {}, dict[str, dict[str, Any]]()
        for name, value in line.items():
            if len(pieces := name.split("/")) == 3 and pieces[0] == callback:
                groups.setdefault(pieces[1], {})[pieces[2]] = value
        for change, figures in groups.items():
            about = {"callback": callback, "change": unquote(change), "epoch": stored.epoch}
            if figures.get("prediction") is not None:
                graded = stored.task != ledger.CLASSIFICATION
                right = graded and figures["loss"] <= ledger.tolerance(self._ledger(stored))
                yield about | outcome(stored, {"label": line["label"], **figures, "correct": right})
            elif (held := figures.get("correct")) is not None:
                yield about | {"prediction": "stays right" if held else "wrong", "right": held}

    def _relatives(
        self, run: str, stored: StoredPass, nearest: dict[str, StoredPass], key: str
    ) -> Iterator[dict[str, Any]]:
        """Yield its twins and its neighbours in the training set."""
        training = [one for one in self._library.run(run).passes if one.stage == TRAINING][-1:]
        for one in dict.fromkeys([*nearest.values(), *training]):
            for name in (
                f"{audit}/{one.stage}/{table}"
                for audit in one.named("TrainingAudit")
                for table in ("leaks", "duplicates", "neighbours")
            ):
                if name not in one.tables or not (one in training or nearest[name.split("/")[0]] is one):
                    continue
                table, word = self._table(one, name), "neighbour" if name.endswith("neighbours") else "twin"
                own = pc.and_(
                    pc.equal(table["stage"], stored.stage), pc.equal(table["id"].cast(pa.string()), key)
                )
                for line in table.filter(own)[:_MOST_TWINS].to_pylist():
                    other = str(line[f"{word}_id"])
                    about = {name: line.get(name) for name in ("similarity", "suspect", "exact")}
                    preview = self._previews_of(training[0], [other])[0] if training else {}
                    yield {
                        "id": other,
                        "kind": word,
                        "label": line[f"{word}_label"],
                        **about,
                        **shown(preview),
                    }


def _row(rows: pa.Table, key: str) -> pa.Table:
    ids, wanted = ledger.column(rows, "id"), pa.array([key])
    if pa.types.is_integer(ids.type):  # a million numbers are slow to turn into texts
        wanted = pa.array([int(key)] if key.lstrip("-").isdecimal() else [None], ids.type)
    place = positions_in(ids, wanted) == 0
    return rows.slice(int(place.argmax()), int(place.any()))


def _around(passes: list[StoredPass], chosen: StoredPass, most: int) -> list[StoredPass]:
    return sorted({chosen, *evenly_spaced(passes, most)}, key=lambda one: one.number)


def _figures(own: pa.Table, callbacks: set[str]) -> dict[str, list[tuple[str, Any]]]:
    """Return the attributes as texts, and the scores of the ledger and of these callbacks."""
    core, attributes, scores = ledger.own_columns(own), [], []
    for name, column in zip(own.column_names, own.columns, strict=True):
        if (
            pa.types.is_nested(column.type)
            or (value := column[0].as_py()) is None
            or value != value
            or "/by/" in name
            or name.endswith("/reference")
        ):
            continue
        if name in ("confidence", "loss", "residual") or ("/" in name and name.split("/")[0] in callbacks):
            scores.append((unquote(name), value))
        elif name == "group" or ("/" not in name and name not in core):
            attributes.append((name, as_texts(column.combine_chunks())[0]))
    return {"attributes": attributes, "scores": scores}
