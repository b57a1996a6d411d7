"""The SliceMetrics callback."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lightning.pytorch import Trainer

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.performance.slicer import SliceBy, Slicer
from lightning_xai.callbacks.recorder import headlines, possible_tasks
from lightning_xai.engine.observer import observers_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.slices.custom_metrics import Metrics, name_metrics
from lightning_xai.functional.slices.metrics import (
    DEFAULT_MIN_COUNT,
    FIGURES,
    confusion_matrix,
    results_table,
    slice_metrics,
    worst_slice,
)
from lightning_xai.functional.slices.partitions import Partition
from lightning_xai.records import ledger
from lightning_xai.records.names import escape
from lightning_xai.records.report import Matrix, Report, Table
from lightning_xai.records.results.base import Results
from lightning_xai.records.results.classification import ClassificationResults
from lightning_xai.stats.intervals import check_confidence
from lightning_xai.tasks.classification.task import log_probabilities

_MOST_DRAWN_CLASSES = 20


class SliceMetrics(Observer):
    """The task's metrics on each slice of the data, with counts and intervals.

    Args:
        by: A list of: an attribute's name; `{name: edges}` or `{name: count}` to bin a number;
            `{name: predicate}`, a function of the ledger's columns; a tuple of these to cross them.
            By default `"label"`, the true class. `"brightness"`, `"contrast"`, `"sharpness"`, `"warmth"`,
            `"greenness"` and a text's `"length"` are computed, as in `SliceFinder`.
        metrics: For classification: torchmetrics objects, as a list or by name.
        min_count: A slice with fewer samples is marked, and counts with the upper end of its interval.
        confidence: The level of the intervals.
        resamples: Bootstrap draws for the intervals of `metrics`; 0 leaves these out.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "SliceMetrics", "slices"

    def __init__(
        self,
        by: SliceBy | None = None,
        *,
        metrics: Metrics | None = None,
        min_count: int = DEFAULT_MIN_COUNT,
        confidence: float = 0.95,
        resamples: int = 200,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_epochs, name)
        check_confidence(confidence)
        self.slicer, self.metrics = Slicer(by, min_count), name_metrics(metrics)
        self.confidence, self.resamples = confidence, resamples
        self.tasks = ("classification",) if self.metrics else None

    def wanted_attributes(self) -> Iterable[str]:
        return self.slicer.attributes()

    def scalar_names(self, trainer: Trainer) -> list[str]:
        kinds = possible_tasks(trainer)
        figures = [
            *(FIGURES if ClassificationResults in kinds else ()),
            *(one.name for kind in kinds for one in kind.metrics),
        ]
        figures += [*(escape(name) + suffix for name in self.metrics for suffix in ("", "_{}"))]
        per_slice = [f"{key}/{figure}" for key in self.slicer.key_patterns() for figure in figures]
        return [*(f"worst_{name}" for name in headlines(trainer)), "worst_gap", *per_slice]

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        return {"probabilities": log_probabilities(batch.logits).exp().float()} if self.metrics else {}

    def report(self, current: Pass) -> Report:
        results, partitions = current.results(), self.slicer.partitions(current)
        if current.classifies:
            table = self._of_classes(current, partitions)
        else:
            table = results_table(
                results, partitions, self.slicer.min_count, self.confidence, current.class_names
            )
        figures = [name for name in table.column_names if f"{name}_low" in table.column_names]
        report = slice_report(table.drop_columns(["classes"] * current.classifies), figures, results)
        report.columns |= slice_keys(partitions)
        level = f"In brackets: {self.confidence:.0%} intervals{', by group' * (results.groups is not None)}."
        report.remark(level)
        if worst := worst_slice(table):
            value = results.headline.text(worst[results.headline.name])
            value += " of" if current.classifies else f" {results.headline.title} on"
            report.findings["worst"] = f"The worst slice is {worst['slice']}: {value} {worst['count']:,}."
        if current.classifies:
            report.tables["classes"] = Table(f"Each class within each slice. {level}", _by_class(table))
            report.figures["confusion"] = _confusion(
                results.values("prediction"), results.values("label"), current
            )
        return report

    def _of_classes(self, current: Pass, partitions: list[Partition]) -> pa.Table:
        rows = current.ledger
        return slice_metrics(
            ledger.values(rows, "prediction"),
            ledger.values(rows, "label"),
            partitions,
            groups=ledger.groups(rows),
            metrics=self.metrics,
            probabilities=ledger.values(rows, f"{self.name}/probabilities") if self.metrics else None,
            class_names=current.class_names,
            min_count=self.slicer.min_count,
            confidence=self.confidence,
            resamples=0 if current.rehearsal else self.resamples,
            seed=current.settings.seed,
        )


def slice_keys(partitions: Iterable[Partition]) -> dict[str, pa.Array]:
    """Return the ledger's columns that say in which slice each sample is."""
    return {
        f"by/{'&'.join(map(escape, one.attributes))}": pa.DictionaryArray.from_arrays(
            one.codes.astype(np.int32), one.keys
        )
        for one in partitions
    }


def slice_report(table: pa.Table, figures: Iterable[str], results: Results) -> Report:
    """Return a per-slice table, worst first, with its figures, its worst headline and that one's gap."""
    metric, overall = results.headline, results.overall()[0]
    worst, better = worst_slice(table, metric.name), "high" if metric.sign > 0 else "low"
    judged = math.nan if worst is None or math.isnan(overall) else worst["judged"]
    scalars = {f"worst_{metric.name}": judged, "worst_gap": metric.sign * (overall - judged)}
    for figure in figures:
        for key, value in zip(table["key"].to_pylist(), np.asarray(table[figure]).tolist(), strict=True):
            scalars[f"{key}/{escape(figure)}"] = value
    caption = "Every slice is small, so none is the worst."
    if worst is not None:
        form = ".3f" if metric.sign > 0 else ".4g"
        (bound, end) = ("at most ", "upper") if metric.sign > 0 else ("at least ", "lower")
        caption = (
            f"Worst slice: {worst['slice']}, with {metric.title} {bound * worst['small']}{judged:{form}} on "
            f"{worst['count']} samples, against {overall:{form}} overall. A small slice counts with the "
            f"{end} end of its interval."
        )
    merits = pc.multiply(
        pc.if_else(table["small"], table[f"{metric.name}_{better}"], table[metric.name]), metric.sign
    )
    return Report(scalars, tables={"table": Table(caption, table.take(pc.sort_indices(merits)))})


def shared_slicer(trainer: Trainer, own: Slicer | None) -> Slicer:
    """Return a callback's own slices, or else those of the Trainer's SliceMetrics, or else the classes."""
    others = [observer.slicer for observer in observers_of(trainer) if isinstance(observer, SliceMetrics)]
    return own or (others[0] if others else Slicer())


def _by_class(table: pa.Table) -> pa.Table:
    """Return a row per slice and class. A slice that is one class has its figures in the main table."""
    classes = table["classes"].combine_chunks()
    rows = pa.Table.from_struct_array(classes.flatten())
    return rows.add_column(0, "slice", table["slice"].take(pc.list_parent_indices(classes)))


def _confusion(predictions: np.ndarray, labels: np.ndarray, current: Pass) -> Matrix:
    """Return the confusion matrix; with many classes, that of the most confused ones."""
    classes, title = len(current.class_names), f"Confusion matrix, epoch {current.epoch}"
    shown, wrong = np.arange(classes), (predictions != labels) & (predictions >= 0)
    if classes > _MOST_DRAWN_CLASSES:
        involved = np.bincount(np.concatenate([labels[wrong], predictions[wrong]]), minlength=classes)
        weight = involved + np.isin(shown, labels) / 2
        shown = np.sort(np.argsort(-weight, kind="stable")[:_MOST_DRAWN_CLASSES])
        title += f": the {len(shown)} most confused of {classes}"
    place = np.full(classes + 1, -1)
    place[shown] = np.arange(len(shown))
    inside = place[labels] >= 0
    counts = confusion_matrix(place[predictions[inside]], place[labels[inside]], len(shown))
    shades = counts / np.maximum(np.bincount(labels, minlength=classes)[shown, None], 1)
    names = [current.class_names[index] for index in shown]
    texts = [[str(count) if count else "" for count in row] for row in counts.tolist()]
    return Matrix(title, "true class", "predicted class", names, names, shades, texts)
