"""The PairedErrors callback."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Trainer

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.galleries import GALLERY_SIZE, gallery
from lightning_xai.callbacks.performance.slice_metrics import shared_slicer
from lightning_xai.callbacks.performance.slicer import SliceBy, Slicer
from lightning_xai.callbacks.references import Reference, ReferenceSource
from lightning_xai.engine.observer import entry_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.engine.samples import Batch
from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes, id_keys, to_numpy
from lightning_xai.records.ledger import PAIRING_COLUMNS
from lightning_xai.records.pairing import PairedTable, paired_by_slice, paired_errors
from lightning_xai.records.report import Report, Table
from lightning_xai.records.run import StoredPass

CELLS = ("both_right", "only_current", "only_reference", "both_wrong")
_GALLERIES = {  # named so that TensorBoard, which sorts by name, shows the both-wrong gallery first
    "both_wrong": ("Both wrong", "Check these labels. The most confident first."),
    "only_current": ("Only this model is right", "The most confident first."),
    "only_reference": ("Only the reference is right", "The most confident first."),
}
_LISTED_IDS = 30


@dataclass(frozen=True)
class _Earlier:
    """A stored ledger to compare with, and the sorted keys of its errors."""

    title: str
    rows: pa.Table
    errors: np.ndarray

    @staticmethod
    def of(title: str, rows: pa.Table) -> "_Earlier":
        rows = rows.select([name for name in PAIRING_COLUMNS if name in rows.column_names])
        return _Earlier(title, rows, np.sort(id_keys(ledger.column(rows, "id"))[~ledger.correct(rows)]))

    def was_wrong(self, ids: pa.Array) -> np.ndarray:
        keys = id_keys(ids)
        return np.searchsorted(self.errors, keys, "right") > np.searchsorted(self.errors, keys)


@dataclass
class _Pairing:
    earlier: _Earlier | None = None


class PairedErrors(Observer):
    """Which samples this model and a reference get right, by id, with an exact McNemar test.

    Args:
        reference: `"previous"` (the last pass), `"best"` (the most accurate earlier pass), a model, the path
            of a checkpoint of this model, or a stored run or its log directory.
        by: Slices, as in `SliceMetrics`. By default that callback's, or else the classes.
        every_n_epochs: As for every callback.
        name: As for every callback.

    Raises:
        SampleMismatch: If the reference is about other samples.
    """

    kind, default_name = "PairedErrors", "paired"

    def __init__(
        self,
        reference: ReferenceSource = "previous",
        *,
        by: SliceBy | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_epochs, name)
        self._own_pass = (
            reference if isinstance(reference, str) and reference in ("previous", "best") else None
        )
        self._reference = None if self._own_pass else Reference(reference, "reference")
        self._slicer = None if by is None else Slicer(by)

    def check(self, trainer: Trainer) -> None:
        if self._reference is not None:
            self._reference.open(trainer)
            self.calls_model = self._reference.run is None

    def wanted_attributes(self) -> Iterable[str]:
        return self._slicer.attributes() if self._slicer else ()

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return [*CELLS, "p_value", "accuracy_change"]

    def remember(self, stored: StoredPass) -> None:
        if self._own_pass is None:
            return
        accuracy = float(ledger.correct(stored.ledger()).mean()) if self._own_pass == "best" else 0.0
        kept = self.state.get("passes", {})
        if (
            self._own_pass == "previous"
            or stored.stage not in kept
            or accuracy > kept[stored.stage][0]["accuracy"]
        ):
            entry = entry_of(stored) | {"accuracy": accuracy}
            self.state["passes"] = kept | {stored.stage: [entry]}

    def prepare(self, current: Pass) -> None:
        if self._reference is not None and self.calls_model:
            self._reference.prepare(current)
        elif not current.rehearsal:
            current.state(self.name, _Pairing).earlier = on_first_rank(
                current.trainer, lambda: self._earlier(current)
            )

    def _earlier(self, current: Pass) -> _Earlier | None:
        if self._reference is not None:
            return _Earlier.of(self._reference.title, self._reference.stored_ledger(current))
        for entry in self.history(current):
            if (rows := self.recall(entry, StoredPass.ledger)) is not None:
                return _Earlier.of(f"the {self._own_pass} pass (epoch {entry['epoch']})", rows)
            self.state["passes"] = {k: v for k, v in self.state["passes"].items() if k != current.stage}
        return None

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        columns = {}
        if self._reference is not None and self.calls_model:
            columns["reference"] = to_numpy(self._reference.predictions(batch.inputs, batch, current))
            was_wrong = columns["reference"] != batch.results.label
        elif earlier := current.state(self.name, _Pairing).earlier:
            was_wrong = earlier.was_wrong(batch.ids)
        else:
            return {}
        cells = 2 * batch.wrong + was_wrong
        for name in _GALLERIES:
            reservoir = current.reservoir(f"{self.name}/{name}", GALLERY_SIZE, use="show")
            reservoir.offer(batch, cells == CELLS.index(name), -batch.results.confidence)
        return columns

    def derive(self, current: Pass) -> Mapping[str, Any]:
        rows = current.ledger
        if earlier := current.state(self.name, _Pairing).earlier:
            reference = ledger.values(ledger.align(rows, earlier.rows, earlier.title), "prediction")
        elif self.calls_model:
            reference = ledger.values(rows, f"{self.name}/reference")
        else:
            return {}
        cells = 2 * ~ledger.correct(rows) + (reference != ledger.values(rows, "label"))
        return {"reference": reference, "cell": pa.array(CELLS).take(cells)}

    def report(self, current: Pass) -> Report:
        slices = shared_slicer(current.trainer, self._slicer).partitions(current)
        if (other := current.state(self.name, _Pairing).earlier or self._reference) is None or (
            f"{self.name}/cell" not in current.ledger.column_names
        ):
            return Report()
        rows, title = current.ledger, other.title
        now = ledger.correct(rows)
        then = ledger.values(rows, f"{self.name}/reference") == ledger.values(rows, "label")
        groups = group_codes(ledger.groups(rows), len(rows))
        overall = paired_errors(now, then, groups=groups)
        per_slice = [
            {"slice": name, **_figures(table)}
            for partition in slices
            for name, table in zip(
                partition.titles, paired_by_slice(now, then, partition.codes, groups), strict=True
            )
        ]
        per_slice.sort(key=lambda row: row["accuracy_change"])
        test = "McNemar's exact test" if groups is None else "an exact test by group"
        caption = f"Against {title}. P-values are from {test}, not corrected for the number of slices."
        report = Report({name: float(value) for name, value in _figures(overall).items()})
        report.tables["table"] = Table(
            caption, pa.Table.from_pylist([{"slice": "all", **_figures(overall)}, *per_slice])
        )
        report.tables["ids"] = self._ids(overall, rows)
        for name, (heading, rule) in _GALLERIES.items():
            rule = f"{report.scalars[name]:.0f} samples, against {title}. {rule}"
            report.include(
                gallery(current, current.kept(f"{self.name}/{name}"), f"gallery_{name}", heading, rule)
            )
        return report

    def _ids(self, overall: PairedTable, rows: pa.Table) -> Table:
        listed = [
            {
                "cell": name.replace("_", " "),
                "count": overall.counts[index],
                "ids": ", ".join(
                    map(str, rows["id"].filter(overall.cells == index)[:_LISTED_IDS].to_pylist())
                ),
            }
            for index, name in reversed(list(enumerate(CELLS)))
        ]
        caption = f"The first {_LISTED_IDS} ids of each cell. The ledger's column {self.name}/cell has all."
        return Table(caption, pa.Table.from_pylist(listed))


def _figures(table: PairedTable) -> dict[str, Any]:
    change = (table.only_a - table.only_b) / sum(table.counts)
    return {
        **dict(zip(CELLS, table.counts, strict=True)),
        "accuracy_change": change,
        "p_value": table.p_value,
    }
