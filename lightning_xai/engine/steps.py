"""From one validation step to its samples, their predictions, and the function that gave them."""

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.engine.compat import step_compiler
from lightning_xai.engine.models import Course, StepModels
from lightning_xai.engine.picking import Picked, inputs_of, labels_of, per_sample, without_ignored
from lightning_xai.engine.ranks import is_sharded
from lightning_xai.engine.reading import IGNORED_LABEL, Columns, Reading
from lightning_xai.engine.settings import Settings
from lightning_xai.model.capture.graph import Trace, Value
from lightning_xai.model.capture.path import Path
from lightning_xai.model.capture.tracer import Tracer
from lightning_xai.model.forward import call_forward
from lightning_xai.model.inputs import Layout
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.following import (
    SeveralThresholds,
    differs_from_rivals,
    disagreement,
    ignored_index,
    judged_rows,
    plain_rule,
    returned_scores,
    rule_of,
    shown_outputs,
)
from lightning_xai.tasks.classification.heads import Head, Wishes, find_head
from lightning_xai.tasks.classification.scores import Outputs, ScoreWatch, class_scores, find_scores
from lightning_xai.tasks.classification.task import Classification, log_probabilities
from lightning_xai.tasks.classification.tracks import as_matrix


@dataclass(frozen=True)
class Step:
    """The samples that a step has judged.

    Attributes:
        reading: What the batch held of them.
        logits: What the model made of them.
        task: How these become predictions.
        predicted: The step's own predictions, where it made any.
        rows: Where the samples stand in the batch.
        size: How many rows that has.
        placed: Whether `rows` are known. If not, they just count the samples.
        judged: Whether the step has done anything with the scores that shows them to be predictions.
        other_inputs: The names of the fields that the model reads beside the inputs.
        key: Equal for steps that compute the same function.
        model: Returns that function, checked against `logits`, or raises to say why there is none.
    """

    reading: Reading
    logits: Tensor
    task: Classification
    predicted: Tensor | None
    rows: np.ndarray
    size: int
    placed: bool
    judged: bool
    other_inputs: tuple[str, ...]
    key: int
    model: Callable[[], TaskModel]

    def select(self, rows: np.ndarray) -> "Step":
        """Return some of the samples."""
        predicted = None if self.predicted is None else self.predicted[rows]
        return replace(
            self,
            reading=self.reading.select(rows),
            logits=self.logits[rows],
            predicted=predicted,
            rows=self.rows[rows],
        )

    def for_label(self, column: int) -> "Step":
        """Return one label of a multilabel model, as a binary task."""
        return replace(
            self,
            reading=replace(self.reading, labels=self.reading.labels[:, column]),
            logits=self.logits[:, column, None],
            task=replace(self.task, rule=self.task.rule.for_label(column)),
            predicted=None if self.predicted is None else self.predicted[:, column],
        )


@dataclass(frozen=True)
class _Before:
    """What was taken from a batch before the step."""

    batch: Any
    columns: Columns
    inputs: Picked
    labels: Picked


@dataclass(frozen=True)
class _Predictions:
    """A row per prediction. `labels` are the step's, and `head` is None where `forward=` replaces it."""

    scores: Tensor
    task: Classification
    classes: Tensor | None
    labels: Value | None
    head: Head | None
    signed: bool = False


class StepReader:
    """Follows the steps of one call of the Trainer.

    Attributes:
        root: The user's module.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.root = getattr(trainer.lightning_module, "evaluated_model", trainer.lightning_module)
        self._trainer, self._settings = trainer, settings
        self._outputs: dict[
            tuple[int | None, bool], Outputs
        ] = {}  # by loader, and whether they are `forward`'s
        self._tracer: Tracer | None = None
        self._trace = Trace()
        self._before: _Before | None = None
        self._loader: int | None = None
        self._forward_is_the_step = False
        self._models = self._new_models()

    def _new_models(self) -> StepModels:
        return StepModels(self.root, self._settings.forward, self._trainer.precision_plugin.forward_context)

    def before(self, batch: Any, loader: int) -> None:
        """Copy the batch, and start to follow the step."""
        if self._tracer is None or loader != self._loader:
            is_step = self.root is self._trainer.lightning_module
            self._tracer = Tracer(self.root, is_step, step_compiler(self.root) if is_step else None)
            self._loader, self._forward_is_the_step, self._models = loader, False, self._new_models()
        reader = self._settings.reader
        columns = None if batch is None else reader.columns(batch)
        self._trace = self._tracer.start(batch)
        if columns is not None:
            # The selectors are followed too, which shows where the step computes the same.
            fields = [reader.usual_field(batch, name) for name in ("inputs", "labels")]
            with self._tracer.unseen():
                self._before = _Before(batch, columns, *(Picked.of(one, self._trace) for one in fields))

    def stop(self) -> None:
        """Stop following. That is harmless where no step is being followed."""
        if self._tracer is not None:
            self._tracer.stop()

    def release(self) -> None:
        """Let go of the last step's tensors."""
        self._trace.release()
        self._before = None

    def end_pass(self) -> None:
        """Forget what was learned of the model, whose weights and layers may change."""
        self._tracer, self._models = None, self._new_models()

    def after(self, batch: Any, output: Any) -> Step:
        """Return what the step has judged."""
        assert self._tracer is not None
        settings, before = self._settings, self._before
        fetched = before is None or before.batch is not batch  # by a step that takes the iterator
        trace = self._tracer.complete(batch if fetched else None)
        if before is None or fetched:
            fields = (
                Picked.of(settings.reader.usual_field(batch, name), trace) for name in ("inputs", "labels")
            )
            before = _Before(batch, settings.reader.columns(batch), *fields)
        found = self._predictions(trace, before, output)
        head, count = found.head, len(found.scores)
        labels = labels_of(found.labels, before.labels, settings.reader, count, batch)
        ignored = settings.ignore_index if settings.ignore_index is not None else head and ignored_index(head)
        classes = without_ignored(labels.classes, ignored, found.signed)
        inputs = inputs_of(
            head, before.inputs, settings.reader.inputs is not None, labels.fields, labels.size
        )
        placed = labels.rows is not None
        rows, size = (labels.rows, labels.size) if labels.rows is not None else (np.arange(count), count)
        samples = per_sample(inputs.content if placed else None, size)
        layout = Layout.of(samples, self.root)
        whole = count == size and np.array_equal(rows, np.arange(size))
        reading = Reading.of(layout.standard(samples), classes, before.columns, None if whole else rows)
        course = head and Course.of(trace, head, inputs.value, labels.fields, labels.size)
        others = [value for value in course.extras if value not in labels.fields] if course else []
        step = Step(
            reading,
            found.task.logits(found.scores),
            found.task,
            found.classes,
            rows,
            size,
            placed,
            judged=head is None or bool(head.judgements or head.rivals),
            other_inputs=tuple(value.name for value in others if not self._is_column(value.name)),
            key=course.key if course else 0,
            model=partial(self._models.model, course, reading.inputs, layout, rows, found.scores, found.task),
        )
        if head is None or (chosen := judged_rows(head)) is None:
            return step
        left_out = torch.ones(count, dtype=torch.bool).index_fill(0, chosen, False)
        classes = classes.masked_fill(left_out.view(-1, *[1] * (classes.ndim - 1)), IGNORED_LABEL)
        return replace(step, reading=replace(reading, labels=classes))

    def _is_column(self, name: str) -> bool:
        """Tell whether a field only names the samples, though a module that takes the whole batch gets it."""
        return name in (str(self._settings.reader.ids), str(self._settings.reader.groups))

    def _predictions(self, trace: Trace, before: _Before, output: Any) -> _Predictions:
        settings, reader = self._settings, self._settings.reader
        count = before.labels.count or before.inputs.count
        returned = output["logits"] if isinstance(output, Mapping) and "logits" in output else None
        wishes = Wishes(
            before.inputs.value,
            before.labels.value,
            None if reader.labels is None else before.labels.content,
            count,
            None if returned is None else returned_scores(returned, trace, count),
            bool(reader.multilabel),
            settings.threshold is not None,
        )
        if settings.forward is None or returned is not None:
            found = self._of_head(head := find_head(trace, wishes), trace)
            if (
                settings.threshold is None
                and settings.forward is None
                and self._disagrees(head, found, returned is not None)
            ):
                raise disagreement(returned is not None)
            return found
        try:
            own = self._of_head(find_head(trace, replace(wishes, has_threshold=True)), trace)
        except SeveralThresholds:
            raise
        except ValueError:  # `forward` is the remedy for it
            own = None
        return own if own and self._forward_is_the_step else self._of_forward(before, own)

    def _of_head(self, head: Head, trace: Trace) -> _Predictions:
        settings, multilabel = self._settings, bool(self._settings.reader.multilabel)
        if (
            outputs := "logits"
            if head.scores.squash
            else settings.outputs or self._outputs.get((self._loader, False))
        ) is None:
            outputs = shown_outputs(head, multilabel) or self._watched(head, trace)
            if not head.scores.matrix.isnan().all():
                self._outputs[self._loader, False] = outputs
        rule, decision = rule_of(head, outputs, multilabel, settings.threshold)
        if rule.classes_of is not None:
            rule = replace(rule, width=max(rule.width, len(settings.reader.class_names or ())))
        classes = None if decision is None or settings.threshold is not None else decision.classes
        if classes is not None and len(classes) != head.scores.count:  # it has decided on some rows only
            classes = None
        elif classes is not None and multilabel:
            classes = classes.reshape(len(classes), -1)
        labels = head.labels and ((decision and decision.labels) or head.labels)
        signed = decision is not None and decision.signed
        return _Predictions(head.scores.matrix, Classification(outputs, rule), classes, labels, head, signed)

    def _watched(self, head: Head, trace: Trace) -> Outputs:
        """Learn whether scores in [0, 1] are probabilities, by watching the model compute them once more."""
        scores = head.scores
        each = bool(self._settings.reader.multilabel) or any(one.rule.ordinal for one in head.judgements)
        if scores.width > 1 and not each and not bool(((scores.matrix == 0) | (scores.matrix == 1)).all()):
            return "probabilities"
        if is_sharded(self._trainer):
            raise ValueError(
                "The model's scores all lie in [0, 1], and a sharded model cannot be asked again to learn "
                "what they are. Pass Recorder(outputs='logits') or outputs='probabilities'."
            )
        fields = [value for value in trace.fields if value in set(scores.value.ancestors())]
        path, copies = (
            Path(scores.value, fields, self.root),
            [copy.deepcopy(value.content) for value in fields],
        )
        with self._models.base.observed(), self._models.base.precision(), ScoreWatch() as watch:
            again = path.run(self.root, copies)
        in_torch = isinstance(again, Tensor) and not scores.value.returned
        return watch.outputs(as_matrix(again, scores.width, scores.transposed), each, in_torch)

    def _disagrees(self, head: Head, found: _Predictions, any_will_do: bool) -> bool:
        if not head.rivals:
            return False
        logits, rule = found.task.logits(found.scores), found.task.rule
        ours = (logits > logits.new_tensor(rule.cuts)).long() if rule.multilabel else rule.classes(logits)
        return differs_from_rivals(head, ours, ~logits.isnan().any(1), any_will_do)

    def _of_forward(self, before: _Before, own: _Predictions | None) -> _Predictions:
        """Return the predictions of the user's `forward`, by the step's rule if it has the same scores."""
        settings, multilabel = self._settings, bool(self._settings.reader.multilabel)
        assert settings.forward is not None
        inputs = before.inputs.content
        inputs = settings.reader.field(before.batch, "inputs") if inputs is None else inputs
        count = before.labels.count or len(inputs)
        known = settings.outputs or self._outputs.get((self._loader, True))
        with (
            self._models.base.observed(),
            self._models.base.precision(),
            nullcontext() if known else ScoreWatch() as watch,
        ):
            copied = (
                torch.tensor(inputs)
                if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf"
                else copy.deepcopy(inputs)
            )
            output = call_forward(settings.forward, self.root, copied)
        scores = class_scores(output, count).detach()
        if known is None:
            assert watch is not None
            known = watch.outputs(scores, multilabel, isinstance(find_scores(output, count), Tensor))
            self._outputs[self._loader, True] = known
        plain = Classification(known, plain_rule(scores.shape[1], multilabel, settings.threshold))
        if own is None or own.head is None or own.scores.shape != scores.shape:
            return _Predictions(scores, plain, None, None, None)
        task = Classification(known, own.task.rule)
        theirs, ours = own.task.logits(own.scores), task.logits(scores).to(own.scores.device)
        if self._models.base.agree(
            *(one if task.rule.each else log_probabilities(one) for one in (ours, theirs))
        ):
            self._forward_is_the_step = torch.equal(scores.to(own.scores), own.scores) and not own.head.rivals
            return replace(own, scores=scores, task=task)
        if not torch.equal(task.predict(ours), task.predict(theirs)):
            warnings.warn(
                "Recorder(forward=...) predicts other classes than the step did. Its logits are the ones "
                "recorded, so check that it does all that the step does.",
                stacklevel=1,
            )
        rule = (
            replace(plain.rule, cuts=own.task.rule.cuts)
            if own.task.rule.sign > 0 and not own.task.rule.ordinal and own.task.rule.versus_rest is None
            else plain.rule
        )
        return replace(own, scores=scores, task=replace(plain, rule=rule), classes=None)
