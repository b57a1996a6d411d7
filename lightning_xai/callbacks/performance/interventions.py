"""The Interventions callback."""

import math
from collections.abc import Mapping
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.galleries import View, identity_lines, unchanged
from lightning_xai.callbacks.recorder import headlines
from lightning_xai.callbacks.references import Reference, ReferenceSource
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.perturbation.interventions import (
    Effect,
    answers,
    check_conditions,
    under_conditions,
)
from lightning_xai.functional.perturbation.perturbing import Condition, ConditionBatch
from lightning_xai.model.batching import chunks
from lightning_xai.records import ledger
from lightning_xai.records.names import escape
from lightning_xai.records.report import ALARM, Matrix, Report, Sheet, Table, Thumbnail
from lightning_xai.records.results.base import Metric, Results
from lightning_xai.records.results.tasks import results_of

_OF_CLASSES = ("flip_rate", "score_change")
_PAIRED = ("both_right", "only_before", "only_after", "both_wrong", "p_value")
_UNCHANGED, _THIS_MODEL = "unchanged", "this model"
_EXAMPLES, _CONDITIONS_PER_SHEET, _MOST_EPOCHS = 4, 4, 8
_ALARMING_DROP, _ALARMING_RISE = 0.05, 0.5  # of a share, and of an error beside what it was


class Interventions(Observer):
    """Asks the model about every sample again, after changes that leave the label as it is.

    Masks and boxes go where a condition moves their pixels. Costs a forward pass per sample, condition and
    model.

    Args:
        conditions: Callables by name, as in `functional.interventions`: torchvision transforms, your own
            functions, or the built-in ones such as `Blur` and `Cover`. They work in pixel units.
        references: Further columns of the condition matrix, by name: models, checkpoints, or stored runs that
            had conditions of the same names.
        batch_size: Samples per call of the model; by default chosen for the device.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "Interventions", "interventions"
    calls_model = changes_inputs = True
    needs_labels = False

    def __init__(
        self,
        conditions: Mapping[str, Condition],
        *,
        references: Mapping[str, ReferenceSource] | None = None,
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_epochs, name)
        self.conditions, self.batch_size = check_conditions(conditions), batch_size
        if not isinstance(references, Mapping | None):
            raise TypeError(
                f"`references` must map names to models, as in {{'old': model}}; got {references!r}."
            )
        self._references = {
            str(key): Reference(value, "references") for key, value in (references or {}).items()
        }

    def check(self, trainer: Trainer) -> None:
        for reference in self._references.values():
            reference.open(trainer)

    def scalar_names(self, trainer: Trainer) -> list[str]:
        metrics = headlines(trainer)
        figures = [
            *metrics,
            *(f"{name}_drop" for name in metrics),
            *_OF_CLASSES * ("accuracy" in metrics),
            *_PAIRED,
        ]
        each = [f"{escape(name)}/{figure}" for name in self.conditions for figure in figures]
        return [*(f"worst_{name}" for name in metrics), "worst_drop", "worst_flip_rate", *each]

    def prepare(self, current: Pass) -> None:
        for reference in self._references.values():
            reference.prepare(current)

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        if not isinstance(batch.inputs, Tensor):
            raise TypeError("Interventions needs the inputs as a tensor. Point Recorder(inputs=...) at one.")
        samples = ConditionBatch(batch.inputs, batch.labels, batch.ids, batch.attributes, batch.regions)
        columns = (
            {} if batch.task.graded else {"score": answers(batch.task, batch.logits, batch.labels)["score"]}
        )

        def ask_references(inputs: Tensor, labels: Tensor, condition: str | None) -> None:
            for key, reference in self._references.items():
                for name, values in (
                    reference.answers(inputs, labels, batch, current) if reference.run is None else {}
                ).items():
                    columns[_prefix(condition, key) + name] = values

        reservoir = current.reservoir(f"{self.name}/examples", _EXAMPLES, stratified=True)
        views: dict[int, dict[str, View]] = {}
        # Which rows may be shown is settled first, so that only those outlive their condition's turn.
        reservoir.offer(batch, notes=lambda row: views.setdefault(row, {}))
        ask_references(batch.inputs, batch.labels, None)
        with batch.model.observed():
            before, seed = batch.results.prediction, current.settings.seed
            for one in under_conditions(
                batch.model, samples, before, self.conditions, current.space, seed, self.batch_size
            ):
                columns |= {_prefix(one.name) + name: values for name, values in one.columns.items()}
                ask_references(one.inputs, one.labels, one.name)
                predicted = batch.task.predict(one.outputs) if views else one.outputs
                for row, notes in views.items():
                    notes[one.name] = View.of(batch, row, one.inputs[row], one.labels, predicted, one.columns)
        return columns

    def _results(self, rows: pa.Table, condition: str | None, reference: str | None = None) -> Results:
        own = condition is None and reference is None
        return results_of(rows, "" if own else f"{self.name}/{_prefix(condition, reference)}")

    def report(self, current: Pass) -> Report:
        if not current.labelled:
            return self._flips(current)
        before, report, lines = current.results(), Report(), list[dict[str, Any]]()
        metric, clean = before.headline, before.overall()[0]
        name = metric.name
        for condition in self.conditions:
            after = self._results(current.ledger, condition)
            effect = Effect.between(before, after, f"{self.name}/score")
            figures = {name: effect.value, f"{name}_drop": effect.drop}
            figures |= {figure: getattr(effect, figure) for figure in _OF_CLASSES if current.classifies}
            figures |= dict(zip(_PAIRED, (*effect.paired.counts, effect.p_value), strict=True))
            report.scalars |= {
                f"{escape(condition)}/{figure}": float(value) for figure, value in figures.items()
            }
            _, low, high = after.overall()
            lines.append({"condition": condition, **figures, f"{name}_low": low, f"{name}_high": high})
            drop, least, most = before.lead(after) if metric.sign > 0 else after.lead(before)
            if least > (_ALARMING_DROP if metric.sign > 0 else _ALARMING_RISE * clean):
                cost = f"{100 * drop:.0f} points of {metric.title} ({100 * least:.0f} to {100 * most:.0f})"
                cost = (
                    cost if metric.sign > 0 else f"{drop:.3g} in {metric.title} ({least:.3g} to {most:.3g})"
                )
                left = (
                    f"{metric.text(effect.value)} stay right"
                    if current.classifies
                    else f"it is {metric.text(effect.value)} then"
                )
                report.findings[f"{ALARM}{escape(condition)}"] = (
                    f"The condition {condition} costs {cost}: {left}."
                )
        lines.sort(key=lambda line: np.nan_to_num(metric.sign * line[name], nan=-np.inf))
        worst = lines[0]
        report.scalars |= {f"worst_{name}": worst[name], "worst_drop": worst[f"{name}_drop"]}
        caption = (
            f"{metric.heading} is {clean:.4g} on the {len(before)} unchanged samples. The most damaging "
            "condition comes first."
        )
        flips = f", and {worst['flip_rate']:.0%} of the predictions flip" if current.classifies else ""
        report.findings["worst"] = (
            f"The most damaging condition is {worst['condition']}: {metric.title} "
            f"{metric.text(worst[name])}{flips}."
        )
        caption += " Score change is that of the true class's probability." * current.classifies
        report.tables["table"] = Table(caption, pa.Table.from_pylist(lines))
        self._add_matrices(report, current, metric)
        if current.has_pictures:
            self._add_examples(report, current)
        return report

    def _flips(self, current: Pass) -> Report:
        """Without labels, the predictions before the change stand in for them, so an error is a flip."""
        if not current.classifies:
            raise ValueError(
                "Without labels, Interventions needs a stage per label: Recorder(multilabel=[...])."
            )
        report, lines = Report(), list[dict[str, Any]]()
        for condition in self.conditions:
            kept, low, high = self._results(current.ledger, condition).overall()
            lines.append(
                {
                    "condition": condition,
                    "flip_rate": 1 - kept,
                    "flip_rate_low": 1 - high,
                    "flip_rate_high": 1 - low,
                }
            )
            report.scalars[f"{escape(condition)}/flip_rate"] = 1 - kept
        lines.sort(key=lambda line: -line["flip_rate"])
        report.scalars["worst_flip_rate"] = worst = lines[0]["flip_rate"]
        report.findings["worst"] = f"Under {lines[0]['condition']}, {worst:.0%} of the predictions flip."
        report.tables["table"] = Table(
            "The share of predictions that each condition changes.", pa.Table.from_pylist(lines)
        )
        if current.has_pictures:
            self._add_examples(report, current)
        return report

    def _headlines(self, current: Pass, key: str | None) -> list[float]:
        """Return a model's headline unchanged and under each condition; NaN where a stored run lacks one."""
        rows = current.ledger
        if key is not None and (reference := self._references[key]).run is not None:
            rows, key = reference.stored_ledger(current), None
            if current.rehearsal:
                return [math.nan] * (len(self.conditions) + 1)
            rows = ledger.align(current.ledger, rows, reference.title)
        each = (self._results(rows, condition, key) for condition in (None, *self.conditions))
        return [one.overall()[0] if one.has("prediction") else math.nan for one in each]

    def _add_matrices(self, report: Report, current: Pass, metric: Metric) -> None:
        names, now = [_UNCHANGED, *self.conditions], self._headlines(current, None)
        models = [(_THIS_MODEL, now), *((key, self._headlines(current, key)) for key in self._references)]
        epochs = []
        for entry in self.spaced_history(current, _MOST_EPOCHS):
            tag = f"{self.name}/{current.stage}/condition_matrix_table"
            if (earlier := self.recall(entry, methodcaller("table", tag), needed=False)) is not None:
                known = dict(zip(earlier.column(0).to_pylist(), earlier.column(1).to_pylist(), strict=True))
                epochs.append((str(entry["epoch"]), [known.get(name, math.nan) for name in names]))
        title = f"{metric.heading} under each condition, epoch {current.epoch}"
        report.figures["condition_matrix"] = _matrix(title, "", metric, names, models)
        report.figures["condition_matrix_by_epoch"] = _matrix(
            f"{metric.heading} under each condition, by epoch",
            "epoch",
            metric,
            names,
            [*epochs, (str(current.epoch), now)],
        )
        table = pa.table(
            [names, *(values for _, values in models)], ["condition", *(key for key, _ in models)]
        )
        report.tables["condition_matrix_table"] = Table(f"{title}.", table)

    def _add_examples(self, report: Report, current: Pass) -> None:
        names = list(self.conditions)
        for number, part in enumerate(chunks(len(names), _CONDITIONS_PER_SHEET)):
            rows = []
            for sample in current.kept(f"{self.name}/examples"):
                views = [unchanged(sample), *(sample.notes[name] for name in names[part])]
                thumbnails = [view.thumbnail(current, sample) for view in views]
                rows.append([Thumbnail(None, identity_lines(current, sample)), *thumbnails])
            name = f"examples_{number + 1}" if number else "examples"
            report.figures[name] = report.evidence[name] = Sheet(
                f"Before and after, epoch {current.epoch}",
                "Random samples. Check that each label still holds.",
                rows,
                ["", _UNCHANGED, *names[part]],
            )


def _prefix(condition: str | None, reference: str | None = None) -> str:
    """Return how the names of the columns of one model's predictions under one condition begin."""
    own = f"{escape(condition)}/"
    return own if reference is None else f"reference/{escape(reference)}/{own}"


def _matrix(
    title: str, label: str, metric: Metric, rows: list[str], columns: list[tuple[str, list[float]]]
) -> Matrix:
    shades = np.array([values for _, values in columns]).T
    form = f".{3 if len(columns) <= 4 else 2}f" if metric.sign > 0 else ".3g"
    texts = [["not run" if math.isnan(value) else f"{value:{form}}" for value in row] for row in shades]
    shades = shades if metric.sign > 0 else shades / (np.nanmax(shades, initial=0) or 1)
    return Matrix(title, "condition", label, rows, [name for name, _ in columns], shades, texts)
