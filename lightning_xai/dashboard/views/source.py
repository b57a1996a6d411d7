"""What all views share: reading passes once, and saying in words what a ledger's row holds."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import pyarrow as pa

from lightning_xai.dashboard.library import Library
from lightning_xai.records import ledger
from lightning_xai.records.columns import positions_in
from lightning_xai.records.comparing import Comparison
from lightning_xai.records.names import distinct_names
from lightning_xai.records.report import ALARM
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import StoredPass


class Source:
    """The runs, and the files that have been read last.

    Args:
        library: The runs.
        remembered: Of how many passes to keep each kind of file in memory.
    """

    def __init__(self, library: Library, remembered: int = 2) -> None:
        self._library = library
        self._comparison = lru_cache(2)(Comparison.of)
        self._ledger = lru_cache(remembered)(StoredPass.ledger)
        self._previews = lru_cache(remembered)(StoredPass.previews)
        self._evidence = lru_cache(remembered)(StoredPass.evidence)
        self._arrays = lru_cache(4 * remembered)(StoredPass.arrays)
        self._table = lru_cache(4 * remembered)(StoredPass.table)

    def _stage(self, run: str, stored: StoredPass) -> list[StoredPass]:
        return [one for one in self._library.run(run).passes if one.stage == stored.stage]

    def _nearest(self, run: str, stored: StoredPass) -> dict[str, StoredPass]:
        """Return for each callback its latest pass up to this one, or else its first."""
        found: dict[str, StoredPass] = {}
        for one in self._stage(run, stored):
            found |= {name: one for name in one.callbacks if one.number <= stored.number or name not in found}
        return found

    def _findings(self, run: str, stored: StoredPass) -> list[dict[str, Any]]:
        """Return the findings of each callback's nearest pass, with the place of their evidence."""
        return [
            {
                "sentence": sentence,
                "alarm": f"/{ALARM}" in name,
                "callback": callback,
                "kind": one.callbacks[callback],
            }
            | {
                "stage": one.stage,
                "number": one.number,
                "epoch": one.epoch,
                "explains": explains(one, callback),
            }
            | self._detail(one, callback, name.rpartition("/")[2], sentence)
            for callback, one in self._nearest(run, stored).items()
            for name, sentence in one.findings.items()
            if name.startswith(f"{callback}/")
        ]

    def _detail(self, stored: StoredPass, callback: str, name: str, sentence: str) -> dict[str, str]:
        """Return the cell, the sheet or the slice that a finding is about."""
        word, _, place = name.partition("_")
        if word == "confusion" and place.isdecimal():
            names = distinct_names(stored.class_names)
            for line in self._table(stored, f"{callback}/{stored.stage}/confusions").to_pylist():
                if sentence.removeprefix("Class " * line["true"].isdecimal()).startswith(
                    f"{line['true']} is taken for {line['predicted']} in "
                ):
                    return {"confusion": f"{names.index(line['true'])},{names.index(line['predicted'])}"}
        if word == "slice" and place.isdecimal():
            return {"sheet": f"slices_{int(place) + 1}"}
        return {"slice": "worst"} if stored.callbacks[callback] == "SliceMetrics" else {"sheet": name}

    def _previews_of(self, stored: StoredPass, keys: list[str]) -> list[dict[str, Any]]:
        """Return each sample's preview, which is empty if it has none."""
        known = self._previews(stored)
        places = positions_in(pa.array(keys, pa.string()), ledger.column(known, "id"))
        return [known.slice(place, 1).to_pylist()[0] if place >= 0 else {} for place in places]


def explains(stored: StoredPass, callback: str) -> bool:
    """Tell whether a callback has explained the probes of a pass."""
    return any(f"{callback}/{stored.stage}/{table}" in stored.tables for table in ("probes", "rules"))


def shown(preview: Mapping[str, Any]) -> dict[str, Any]:
    """Return a preview's text, or its picture with its pass's marks."""
    return {"picture": preview.get("marked") or preview.get("picture"), "text": preview.get("text")}


def label_of(stored: StoredPass, row: Mapping[str, Any]) -> str:
    """Return a ledger's label as a caption, which is empty where there is none."""
    kind = RESULTS[stored.task]
    if row["label"] is None:
        return ""
    return f"{'has' if kind.own_score else 'is'} {kind.label_name(row['label'], stored.class_names)}"


def outcome(stored: StoredPass, row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a ledger's prediction in words, and whether it is right."""
    classifies = stored.task == ledger.CLASSIFICATION
    right = row["prediction"] == row["label"] if classifies else row.get("correct")
    return {
        "prediction": RESULTS[stored.task].caption(
            row["prediction"], row.get("loss") or 0, stored.class_names
        ),
        "confidence": row.get("confidence") if classifies else None,
        "right": None if row["label"] is None else bool(right),
    }
