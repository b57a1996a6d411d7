"""Views of what the explainers have stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.dashboard.views.source import Source, label_of, outcome
from lightning_xai.records import ledger
from lightning_xai.records.columns import positions_in
from lightning_xai.records.evidence import decode_picture
from lightning_xai.records.report import Bar, Card
from lightning_xai.records.run import StoredPass
from lightning_xai.render.heat import overlay

_MOST_BARS = 10


class MapViews(Source):
    """The maps, bars and rules of probes and of errors."""

    def probes(self, run: str, number: int, callback: str, base: int | None = None) -> dict[str, Any]:
        """Return each probe's explanation and drift: from the previous pass, or from the pass `base`."""
        stored = self._library.stored(run, number)
        rows, probes = self._ledger(stored), self._explained(stored, callback)
        places = positions_in(pa.array(list(probes)), ledger.column(rows, "id"))
        for probe, row in zip(probes.values(), rows.take(places).to_pylist(), strict=True):
            probe |= {"label": label_of(stored, row), **outcome(stored, row)}
        if base is not None:
            self.same_samples(run, number, run, base)
            now, before = (self._maps(one, callback) for one in (stored, self._library.stored(run, base)))
            for key, probe in probes.items():
                probe["drift"] = _drift(before.get(key), now.get(key))
        title, _, rest = stored.tables.get(f"{callback}/{stored.stage}/probes", "").partition(
            " of the probes"
        )
        return {
            "probes": list(probes.values()),
            "title": title or callback,
            "about": rest.partition(". ")[2],
            "epoch": stored.epoch,
        }

    def same_samples(self, run: str, number: int, other_run: str, other_number: int) -> dict[str, Any]:
        """Return nothing, or an error unless the ids that two passes share are of the same samples."""
        rows, others = (
            self._ledger(self._library.stored(*one)) for one in ((run, number), (other_run, other_number))
        )
        rows, others = ledger.in_common(rows, others)
        if not len(rows) or len(ledger.unproven_rows(rows, others)):
            raise ValueError(
                f"{other_run} has other samples in that pass, so its maps cannot stand beside these."
            )
        if ledger.has_labels(rows) and ledger.has_labels(others):
            ledger.align(rows, others, other_run)
        return {}

    def _maps(self, stored: StoredPass, callback: str, part: str = "") -> dict[str, np.ndarray]:
        arrays = self._arrays(stored, f"{callback}/{stored.stage}/{part}")
        if "shapes" not in arrays:
            return {}
        own = zip(arrays["ids"].tolist(), arrays["maps"], arrays["shapes"], strict=True)
        return {str(key): padded[tuple(map(slice, shape))] for key, padded, shape in own}

    def _explained(
        self, stored: StoredPass, callback: str, only: list[str] | None = None, of_errors: bool = False
    ) -> dict[str, dict[str, Any]]:
        """Return what is shown of a callback's probes, or of its errors, by id."""
        prefix, part = f"{callback}/{stored.stage}/", "errors/" * of_errors
        names = ["errors"] if of_errors else ["probes", "rules"]
        if (name := next((prefix + one for one in names if prefix + one in stored.tables), None)) is None:
            return {}
        lines = {str(line["id"]): line for line in self._table(stored, name).to_pylist()}
        if not (keys := [key for key in (lines if only is None else only) if key in lines]):
            return {}
        if only is None:  # in their own order, and not by drift
            keys = list(map(str, self._arrays(stored, prefix)["ids"].tolist()))
        maps, evidence = self._maps(stored, callback, part), self._evidence(stored)
        return {
            key: {
                "id": key,
                **{column: lines[key].get(column) for column in ("drift", "explains", "fit", "rule")},
            }
            | _drawn(
                maps.get(key), preview, evidence.get(f"{prefix}{part}cards/{key}"), callback in stored.signed
            )
            for key, preview in zip(keys, self._previews_of(stored, keys), strict=True)
        }


def _drawn(values: np.ndarray | None, preview: Mapping[str, Any], card: Any, signed: bool) -> dict[str, Any]:
    """Return a map on the picture that was explained, or its card, or else a bar per feature."""
    found = {
        "signed": signed,
        "empty": values is not None and not (values.any() and np.isfinite(values).all()),
    }
    if values is not None and (picture := preview.get("picture")):
        if preview["varies"]:
            return found
        return found | {"picture": picture, "map": overlay(decode_picture(picture), values, signed)}
    if card is None and values is not None and values.ndim == 1:
        strongest = np.argsort(-np.abs(values), kind="stable")[:_MOST_BARS]
        card = Card("", bars=[Bar(f"x{index}", float(values[index])) for index in strongest])
    return found | {"card": card}


def _drift(before: np.ndarray | None, after: np.ndarray | None) -> float | None:
    """Return 1 - cosine, as the explainers log it."""
    if before is None or after is None or before.shape != after.shape or not (before.any() and after.any()):
        return None
    first, second = (one.ravel().astype(float) for one in (before, after))
    return max(0.0, float(1 - first @ second / np.linalg.norm(first) / np.linalg.norm(second)))
