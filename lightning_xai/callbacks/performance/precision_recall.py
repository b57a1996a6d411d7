"""The PrecisionRecall callback."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Trainer
from scipy.special import expit, logit

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.performance.slice_metrics import shared_slicer
from lightning_xai.callbacks.performance.slicer import SliceBy, Slicer
from lightning_xai.engine.observer import OtherTask
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.slices.precision_recall import ALL, Sweeps, check_precision, summary, sweeps
from lightning_xai.records import ledger
from lightning_xai.records.names import distinct_names, escape
from lightning_xai.records.report import Curves, Report, Table
from lightning_xai.stats.means import mean_of_defined
from lightning_xai.stats.thresholds import Sweep

_FIGURES = ("recall_at_precision", "average_precision", "threshold")
_THRESHOLDS, _RECALLS, _MOST_LINES = np.arange(1, 20) / 20, np.linspace(0.02, 1, 50), 5


class PrecisionRecall(Observer):
    """The precision-recall curve of a binary or a multilabel model, and its recall at a precision, per slice.

    Args:
        precision: The least that is of use. `recall_at_precision` is the highest recall with it.
        by: Slices, as in `SliceMetrics`. By default that callback's, but for the classes. Where many labels
            share a stage, they are the slices.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "PrecisionRecall", "precision_recall"
    tasks = ("classification", "multilabel")

    def __init__(
        self,
        precision: float = 0.9,
        *,
        by: SliceBy | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_epochs, name)
        check_precision(precision)
        self.precision, self._slicer = precision, None if by is None else Slicer(by)

    def wanted_attributes(self) -> Iterable[str]:
        return self._slicer.attributes() if self._slicer else ()

    def scalar_names(self, trainer: Trainer) -> list[str]:
        keys = ["label={}", *shared_slicer(trainer, self._slicer).key_patterns()]
        each = [f"{key}/{name}" for key in keys for name in (*_FIGURES, "shared_precision", "shared_recall")]
        return [*_FIGURES, "worst_recall_at_precision", *each]

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        logits = batch.logits.float()  # not probabilities, which tie at 1 for a confident model
        if not current.classifies:
            return {"logit": logits.masked_fill(batch.labels.to(logits.device) < 0, math.nan)}  # if ignored
        if logits.shape[1] > 2:
            raise OtherTask(
                f"PrecisionRecall is for binary and multilabel models, and this has {logits.shape[1]} "
                "classes."
            )
        return {"logit": logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]}

    def _sweeps(self, current: Pass, slicer: Slicer) -> Sweeps:
        logits = ledger.values(current.ledger, f"{self.name}/logit").astype(float)
        if current.classifies:
            cuts = [one for one in slicer.partitions(current) if "label" not in one.attributes]
            return sweeps(logits, ledger.values(current.ledger, "label") == 1, cuts)
        true = ledger.values(current.ledger, "pixels/true")
        return {
            (f"label={name}", f"label={escape(name)}"): Sweep.of(logits[:, index], true[:, index] > 0)
            for index, name in enumerate(distinct_names(current.class_names))
        }

    def report(self, current: Pass) -> Report:
        slicer = shared_slicer(current.trainer, self._slicer)
        found = self._sweeps(current, slicer)
        rows = summary(found, self.precision, slicer.min_count).to_pylist()
        rows = [
            row | {"threshold": float(expit(row["threshold"])) if row["threshold"] < math.inf else math.nan}
            for row in rows
        ]
        rows.sort(
            key=lambda row: (row["key"] != "", row["small"], np.nan_to_num(row["recall_at_precision"], nan=2))
        )
        report = Report()
        for row in rows:
            figures = {name: value for name, value in row.items() if isinstance(value, float)}
            own = {f"{row['key']}/{name}": value for name, value in figures.items()}
            report.scalars |= own if row["key"] else {name: figures[name] for name in _FIGURES}
        if ALL not in found:  # the mean over the labels that occur
            report.scalars |= {name: mean_of_defined([row[name] for row in rows]) for name in _FIGURES[:2]}
        judged = [row["recall_at_precision"] for row in rows if not row["small"]]
        report.scalars["worst_recall_at_precision"] = min(judged, default=math.nan)
        at = f"a precision of {self.precision:g}"
        recall = current.kind.metrics[0].text(report.scalars["recall_at_precision"])
        report.findings["recall"] = f"At {at}, the recall is {recall}."
        report.tables["table"] = Table(
            f"The highest recall at {at}, each at its own threshold. Shared figures are at that of all "
            "samples.",
            pa.Table.from_pylist(rows),
        )
        lines = [
            {"slice": title, "threshold": threshold}
            | dict(zip(("precision", "recall"), sweep.at(logit(threshold)), strict=True))
            for (title, _), sweep in found.items()
            for threshold in _THRESHOLDS
        ]
        report.tables["sweep"] = Table("Precision and recall at each threshold.", pa.Table.from_pylist(lines))
        curves = {
            row["slice"]: found[row["slice"], row["key"]].best_precisions(_RECALLS).tolist()
            for row in rows[:_MOST_LINES]
        }
        title = f"Precision and recall, with the weakest slices, epoch {current.epoch}"
        report.figures["curve"] = report.evidence["curve"] = Curves(
            title, "recall", "precision", _RECALLS.tolist(), curves
        )
        return report
