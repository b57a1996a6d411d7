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
from lightning_xai.callbacks.galleries import identity_lines, prediction_thumbnail
from lightning_xai.callbacks.references import Reference, ReferenceSource
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.perturbation.interventions import (
    Answers,
    Effect,
    check_conditions,
    under_conditions,
)
from lightning_xai.functional.perturbation.perturbing import Condition, ConditionBatch
from lightning_xai.model.batching import chunks
from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes
from lightning_xai.records.names import escape
from lightning_xai.records.report import ALARM, Matrix, Report, Sheet, Table, Thumbnail
from lightning_xai.records.run import evenly_spaced
from lightning_xai.render.pictures import picture
from lightning_xai.stats.intervals import rate
from lightning_xai.stats.paired import difference

_FIGURES = ("accuracy", "accuracy_drop", "flip_rate", "score_change")
_PAIRED = ("both_right", "only_before", "only_after", "both_wrong", "p_value")
_UNCHANGED, _THIS_MODEL = "unchanged", "this model"
_EXAMPLES, _CONDITIONS_PER_SHEET, _MOST_EPOCHS = 4, 4, 8
_ALARMING_DROP = 0.05


class Interventions(Observer):
    """Asks the model about every sample again, after changes that leave the label as it is.

    Costs a forward pass per sample, condition and model.

    Args:
        conditions: Callables by name, as in `functional.interventions`: torchvision transforms, your own
            functions, or the built-in ones such as `Blur` and `Cover`. They work in pixel units.
        references: Further columns of the condition matrix, by name: models, checkpoints, or stored runs that
            had conditions of the same names.
        batch_size: Samples per call of the model; by default chosen for the device.
        every_n_epochs: As for every callback.
        name: As for every callback.
    """

    kind, default_name = "Interventions", "interventions"
    calls_model = changes_inputs = True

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
        check_conditions(conditions)
        if not isinstance(references, Mapping | None):
            raise TypeError(
                f"`references` must map names to models, as in {{'old': model}}; got {references!r}."
            )
        self.conditions, self.batch_size = dict(conditions), batch_size
        self._references = {
            str(key): Reference(value, "references") for key, value in (references or {}).items()
        }

    def check(self, trainer: Trainer) -> None:
        for reference in self._references.values():
            reference.open(trainer)

    def scalar_names(self, trainer: Trainer) -> list[str]:
        each = [f"{escape(name)}/{figure}" for name in self.conditions for figure in (*_FIGURES, *_PAIRED)]
        return ["worst_accuracy", "worst_drop", *each]

    def prepare(self, current: Pass) -> None:
        for reference in self._references.values():
            reference.prepare(current)

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        if not isinstance(batch.inputs, Tensor):
            raise TypeError("Interventions needs the inputs as a tensor. Point Recorder(inputs=...) at one.")
        samples = ConditionBatch(batch.inputs, batch.labels, batch.ids, batch.attributes, batch.regions)
        columns: dict[str, Any] = {"score": Answers.of(batch.model.task, batch.logits, batch.labels).scores}

        def ask_references(inputs: Tensor, prefix: str) -> None:
            for key, reference in self._references.items():
                if reference.run is None:
                    columns[f"{prefix}prediction@{escape(key)}"] = reference.predictions(
                        inputs, batch, current
                    )

        reservoir = current.reservoir(f"{self.name}/examples", _EXAMPLES, stratified=True)
        pictures: dict[int, dict[str, Any]] = {}
        # Which rows may be shown is settled first, so that only those outlive their condition's turn.
        reservoir.offer(batch, notes=lambda row: pictures.setdefault(row, {}))
        ask_references(batch.inputs, "")
        with batch.model.observed():
            before, seed = batch.results.prediction, current.settings.seed
            for name, changed, after in under_conditions(
                batch.model, samples, before, self.conditions, current.space, seed, self.batch_size
            ):
                prefix = f"{escape(name)}/"
                columns |= {f"{prefix}prediction": after.predictions, f"{prefix}score": after.scores}
                ask_references(changed, prefix)
                for row, notes in pictures.items():
                    notes[name] = (batch.courier.later(changed[row]), int(after.predictions[row]))
        return columns

    def _column(self, rows: pa.Table, condition: str | None, figure: str) -> np.ndarray:
        if condition is None and figure == "prediction":
            return ledger.values(rows, figure)
        middle = "" if condition is None else f"{escape(condition)}/"
        return ledger.values(rows, f"{self.name}/{middle}{figure}")

    def report(self, current: Pass) -> Report:
        rows, report, lines = current.ledger, Report(), []
        labels, groups = ledger.values(rows, "label"), group_codes(ledger.groups(rows), len(rows))
        outcomes = {
            name: Answers(self._column(rows, name, "prediction"), self._column(rows, name, "score"))
            for name in (None, *self.conditions)
        }
        for name in self.conditions:
            effect = Effect.between(outcomes[None], outcomes[name], labels, groups)
            figures = {figure: getattr(effect, figure) for figure in _FIGURES}
            figures |= dict(zip(_PAIRED, (*effect.paired.counts, effect.paired.p_value), strict=True))
            report.scalars |= {f"{escape(name)}/{figure}": float(value) for figure, value in figures.items()}
            _, low, high = rate(effect.after.predictions == labels, groups)
            lines.append({"condition": name, **figures, "accuracy_low": low, "accuracy_high": high})
            drop, least, most = difference(ledger.correct(rows), effect.after.predictions == labels, groups)
            if least > _ALARMING_DROP:
                report.findings[f"{ALARM}{escape(name)}"] = (
                    f"The condition {name} costs {100 * drop:.0f} points of accuracy ({100 * least:.0f} to "
                    f"{100 * most:.0f}): {effect.accuracy:.1%} stay right."
                )
        lines.sort(key=lambda line: line["accuracy"])
        report.scalars |= {"worst_accuracy": lines[0]["accuracy"], "worst_drop": lines[0]["accuracy_drop"]}
        caption = (
            f"Accuracy is {ledger.correct(rows).mean():.3f} on the {len(rows)} unchanged samples. The most "
            "damaging condition comes first. Score change is that of the true class's probability."
        )
        report.findings["worst"] = (
            f"The most damaging condition is {lines[0]['condition']}: accuracy {lines[0]['accuracy']:.1%}, "
            f"and {lines[0]['flip_rate']:.0%} of the predictions flip."
        )
        report.tables["table"] = Table(caption, pa.Table.from_pylist(lines))
        self._add_matrices(report, current, labels)
        if current.has_pictures:
            self._add_examples(report, current)
        return report

    def _accuracies(self, current: Pass, labels: np.ndarray, key: str | None) -> list[float]:
        """Return a model's accuracy unchanged and under each condition; NaN where a stored run lacks one."""
        rows, figure = current.ledger, "prediction" if key is None else f"prediction@{escape(key)}"
        if key is not None and (reference := self._references[key]).run is not None:
            rows, figure = reference.stored_ledger(current), "prediction"
            if current.rehearsal:
                return [math.nan] * (len(self.conditions) + 1)
            rows = ledger.align(current.ledger, rows, reference.title)
        return [
            float(np.mean(self._column(rows, name, figure) == labels))
            if name is None or f"{self.name}/{escape(name)}/{figure}" in rows.column_names
            else math.nan
            for name in (None, *self.conditions)
        ]

    def _add_matrices(self, report: Report, current: Pass, labels: np.ndarray) -> None:
        names, now = [_UNCHANGED, *self.conditions], self._accuracies(current, labels, None)
        models = [
            (_THIS_MODEL, now),
            *((key, self._accuracies(current, labels, key)) for key in self._references),
        ]
        epochs = []
        for entry in evenly_spaced([*self.history(current), None], _MOST_EPOCHS)[:-1]:
            tag = f"{self.name}/{current.stage}/condition_matrix_table"
            if (earlier := self.recall(entry, methodcaller("table", tag), needed=False)) is not None:
                known = dict(zip(earlier.column(0).to_pylist(), earlier.column(1).to_pylist(), strict=True))
                epochs.append((str(entry["epoch"]), [known.get(name, math.nan) for name in names]))
        title = f"Accuracy under each condition, epoch {current.epoch}"
        report.figures["condition_matrix"] = _matrix(title, "", names, models)
        report.figures["condition_matrix_by_epoch"] = _matrix(
            "Accuracy under each condition, by epoch", "epoch", names, [*epochs, (str(current.epoch), now)]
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
                views = [(sample.inputs, sample.prediction), *(sample.notes[name] for name in names[part])]
                thumbnails = [
                    prediction_thumbnail(current, picture(x, current.space, sample.inputs), sample.label, p)
                    for x, p in views
                ]
                rows.append([Thumbnail(None, identity_lines(current, sample)), *thumbnails])
            name = f"examples_{number + 1}" if number else "examples"
            report.figures[name] = report.evidence[name] = Sheet(
                f"Before and after, epoch {current.epoch}",
                "Random samples. Check that each label still holds.",
                rows,
                ["", _UNCHANGED, *names[part]],
            )


def _matrix(title: str, label: str, rows: list[str], columns: list[tuple[str, list[float]]]) -> Matrix:
    shades = np.array([values for _, values in columns]).T
    digits = 3 if len(columns) <= 4 else 2
    texts = [["not run" if math.isnan(value) else f"{value:.{digits}f}" for value in row] for row in shades]
    return Matrix(title, "condition", label, rows, [name for name, _ in columns], shades, texts)
