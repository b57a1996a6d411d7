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
from lightning_xai.callbacks.recorder import headlines
from lightning_xai.callbacks.references import Reference, ReferenceSource
from lightning_xai.engine.observer import entry_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.engine.samples import Batch
from lightning_xai.records import ledger
from lightning_xai.records.columns import id_keys
from lightning_xai.records.ledger import PAIRING_COLUMNS
from lightning_xai.records.pairing import PairedTable
from lightning_xai.records.report import Report, Table
from lightning_xai.records.results.base import Pairing, Results
from lightning_xai.records.results.tasks import results_of
from lightning_xai.records.run import StoredPass

CELLS = ("both_right", "only_current", "only_reference", "both_wrong")
_GALLERIES = {  # named so that TensorBoard, which sorts by name, shows the both-wrong gallery first
    "both_wrong": ("Both wrong", "Check these labels. "),
    "only_current": ("Only this model is right", ""),
    "only_reference": ("Only the reference is right", ""),
}
_LISTED_IDS = 30


@dataclass(frozen=True)
class _Earlier:
    """A stored ledger to compare with, the sorted keys of its flawed samples, and the error of each."""

    title: str
    rows: pa.Table
    keys: np.ndarray
    errors: np.ndarray

    @staticmethod
    def of(title: str, rows: pa.Table) -> "_Earlier":
        classifies = ledger.task(rows) == ledger.CLASSIFICATION
        rows = rows.select(
            [name for name in ledger.own_columns(rows) if name in PAIRING_COLUMNS or not classifies]
        )
        errors = ~ledger.correct(rows) if classifies else ledger.values(rows, "loss")
        keys, errors = id_keys(ledger.column(rows, "id"))[errors != 0], errors[errors != 0]
        return _Earlier(title, rows, np.sort(keys), np.append(errors[np.argsort(keys)], 0))

    def errors_of(self, ids: pa.Array) -> np.ndarray:
        places = np.searchsorted(self.keys, keys := id_keys(ids))
        return np.where(np.searchsorted(self.keys, keys, "right") > places, self.errors[places], 0)


@dataclass
class _Pairing:
    earlier: _Earlier | None = None
    other: Results | None = None  # the reference's predictions, in the order of the ledger


class PairedErrors(Observer):
    """Which samples this model and a reference get right, by id, with a paired test of the task's headline.

    Args:
        reference: `"previous"` (the last pass), `"best"` (the earlier pass with the best headline), a model,
            the path of a checkpoint of this model, or a stored run or its log directory.
        by: Slices, as in `SliceMetrics`. By default that callback's, or else the classes.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.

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
        return [*CELLS, "p_value", *(f"{name}_change" for name in headlines(trainer))]

    def remember(self, stored: StoredPass) -> None:
        if self._own_pass is None:
            return
        merit = 0.0
        if self._own_pass == "best":
            results = results_of(stored.ledger())
            merit = float(np.nan_to_num(results.headline.sign * results.overall()[0], nan=-np.inf))
        kept = self.state.get("passes", {})
        if (
            self._own_pass == "previous"
            or stored.stage not in kept
            or merit > kept[stored.stage][0]["accuracy"]
        ):
            entry = entry_of(stored) | {"accuracy": merit}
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
        columns, graded = {}, batch.task.graded
        if self._reference is not None and self.calls_model:
            own = self._reference.answers(batch.inputs, batch.labels, batch, current)
            columns = {f"other/{name}": values for name, values in own.items()}
            before = own["loss"] if graded else own["prediction"] != batch.results.label
        elif earlier := current.state(self.name, _Pairing).earlier:
            before = earlier.errors_of(batch.ids)
        else:
            return {}
        now, sure = batch.results.loss if graded else batch.wrong, -batch.results.confidence
        # Where errors have degrees, the tolerance is known only at the end, so the clearest cases are kept.
        cases = (np.minimum(now, before) > 0, -np.minimum(now, before) if graded else sure)
        gains = (
            (now < before, now - before if graded else sure),
            (now > before, before - now if graded else sure),
        )
        for name, (where, priority) in zip(_GALLERIES, (cases, *gains), strict=True):
            current.reservoir(f"{self.name}/{name}", GALLERY_SIZE, use="show").offer(batch, where, priority)
        return columns

    def derive(self, current: Pass) -> Mapping[str, Any]:
        rows, state = current.ledger, current.state(self.name, _Pairing)
        if state.earlier is not None:
            aligned = ledger.align(rows, state.earlier.rows, state.earlier.title)
            state.other = results_of(aligned.replace_schema_metadata(rows.schema.metadata))
        elif self.calls_model:
            state.other = current.results(f"{self.name}/other/")
        else:
            return {}
        cells = 2 * ~ledger.correct(rows) + ~state.other.correct
        dropped = {
            name.partition("/")[2]: None
            for name in rows.column_names
            if name.startswith(f"{self.name}/other/")
        }
        return dropped | {"reference": state.other.values("prediction"), "cell": pa.array(CELLS).take(cells)}

    def report(self, current: Pass) -> Report:
        slices = shared_slicer(current.trainer, self._slicer).partitions(current)
        state = current.state(self.name, _Pairing)
        if (source := state.earlier or self._reference) is None or state.other is None:
            return Report()
        results, title = current.results(), source.title
        overall = results.pair(state.other, np.arange(len(results)))
        change = f"{results.headline.name}_change"
        per_slice = [
            {"slice": name, **_figures(results.pair(state.other, rows), change)}
            for partition in slices
            for name, rows in zip(partition.titles, partition.members(), strict=True)
        ]
        per_slice.sort(key=lambda row: np.nan_to_num(results.headline.sign * row[change]))
        test = (
            results.test
            if results.groups is None
            else f"{'an exact' if current.classifies else 'a paired'} test by group"
        )
        caption = f"Against {title}. P-values are from {test}, not corrected for the number of slices."
        report = Report({name: float(value) for name, value in _figures(overall, change).items()})
        report.tables["table"] = Table(
            caption, pa.Table.from_pylist([{"slice": "all", **_figures(overall, change)}, *per_slice])
        )
        report.tables["ids"] = self._ids(overall.table, current.ledger)
        for name, (heading, advice) in _GALLERIES.items():
            kept = current.kept(f"{self.name}/{name}")
            if not current.classifies:
                cells = overall.table.cells[current.places(kept)]
                kept = [sample for sample, cell in zip(kept, cells, strict=True) if CELLS[cell] == name]
            order = "The most confident first." if current.classifies else "The clearest first."
            rule = f"{report.scalars[name]:.0f} samples, against {title}. {advice}{order}"
            report.include(gallery(current, kept, f"gallery_{name}", heading, rule))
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


def _figures(paired: Pairing, change: str) -> dict[str, Any]:
    return {
        **dict(zip(CELLS, paired.table.counts, strict=True)),
        change: paired.a - paired.b,
        "p_value": paired.p_value,
    }
