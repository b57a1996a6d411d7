"""From one validation step to its samples, their predictions, and the function that gave them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.engine.compat import step_compiler
from lightning_xai.engine.models import Course, StepModels
from lightning_xai.engine.picking import BatchCopy, Picked, inputs_of, labels_of, per_sample, without_ignored
from lightning_xai.engine.predictions import PredictionFinder
from lightning_xai.engine.ranks import is_sharded
from lightning_xai.engine.reading import IGNORED_LABEL, Reading
from lightning_xai.engine.settings import Settings
from lightning_xai.model.capture.graph import Trace
from lightning_xai.model.capture.tracer import Tracer
from lightning_xai.model.devices import Courier
from lightning_xai.model.inputs import Layout
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.following import (
    ignored_index,
    judged_rows,
)
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.task import Classification


@dataclass(frozen=True)
class Step:
    """The samples that a step has judged.

    Attributes:
        reading: What the batch held of them.
        logits: What the model made of them, on the host.
        task: How these become predictions.
        predicted: The step's own predictions, where it made any.
        rows: Where the samples stand in the batch.
        size: How many rows that has.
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
class _Following:
    """What serves one loader in one pass."""

    loader: int
    tracer: Tracer
    finder: PredictionFinder
    models: StepModels


class StepReader:
    """Follows the steps of one call of the Trainer.

    Attributes:
        root: The user's module.
        courier: Moves all that is needed of a batch to the host at once.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.root = getattr(trainer.lightning_module, "evaluated_model", trainer.lightning_module)
        self._trainer, self._settings = trainer, settings
        self._outputs: dict[int, dict[str, Outputs]] = defaultdict(dict)  # by loader
        self._following: _Following | None = None
        self._trace, self.courier = Trace(), Courier()
        self._before: BatchCopy | None = None

    def _follow(self, loader: int) -> _Following:
        trainer, root, is_step = self._trainer, self.root, self.root is self._trainer.lightning_module
        models = StepModels(root, self._settings.forward, trainer.precision_plugin.forward_context)
        finder = PredictionFinder(
            self._settings, root, models.base, is_sharded(trainer), self._outputs[loader]
        )
        return _Following(
            loader, Tracer(root, is_step, step_compiler(root) if is_step else None), finder, models
        )

    def before(self, batch: Any, loader: int) -> None:
        """Copy the batch, and start to follow the step."""
        if self._following is None or loader != self._following.loader:
            self._following = self._follow(loader)
        tracer = self._following.tracer
        reader = self._settings.reader
        columns = None if batch is None else reader.columns(batch, self.courier)
        self._trace = tracer.start(batch)
        if columns is not None:
            # The selectors are followed too, which shows where the step computes the same.
            fields = [reader.usual_field(batch, name) for name in ("inputs", "labels")]
            with tracer.unseen():
                self._before = BatchCopy(batch, columns, *(Picked.of(one, self._trace) for one in fields))

    def stop(self) -> None:
        """Stop following. That is harmless where no step is being followed."""
        if self._following is not None:
            self._following.tracer.stop()

    def release(self) -> None:
        """Let go of the last step's tensors."""
        self._trace.release()
        self._before = None

    def end_pass(self) -> None:
        """Forget what was learned of the model, whose weights and layers may change."""
        self._following = None

    def after(self, batch: Any, output: Any) -> Step:
        """Return what the step has judged."""
        following = self._following
        assert following is not None
        settings, before = self._settings, self._before
        fetched = before is None or before.batch is not batch  # by a step that takes the iterator
        trace = following.tracer.complete(batch if fetched else None)
        if before is None or fetched:
            fields = (
                Picked.of(settings.reader.usual_field(batch, name), trace) for name in ("inputs", "labels")
            )
            before = BatchCopy(batch, settings.reader.columns(batch, self.courier), *fields)
        found = following.finder.find(trace, before, output)
        self.courier.wait_for(found.scores)
        scores, predicted, judged, given = self.courier.fetch(
            found.scores, found.classes, found.labels and found.labels.content, before.labels.content
        )
        head, count = found.head, len(scores)
        labels = labels_of(
            found.labels, judged, replace(before.labels, content=given), settings.reader, count, batch
        )
        ignored = ignored_index(head) if head and settings.ignore_index is None else settings.ignore_index
        classes = without_ignored(labels.classes, ignored, found.signed)
        inputs = inputs_of(
            head, before.inputs, settings.reader.inputs is not None, labels.fields, labels.size
        )
        placed = labels.rows is not None
        rows, size = (labels.rows, labels.size) if labels.rows is not None else (np.arange(count), count)
        samples = per_sample(inputs.content if placed else None, size)
        layout = Layout.of(samples, self.root)
        whole = count == size and np.array_equal(rows, np.arange(size))
        reading = Reading.of(
            layout.standard(samples), classes, before.columns.read(), None if whole else rows
        )
        course = Course.of(trace, head, inputs.value, labels.fields, labels.size) if head else None
        others = [value for value in course.extras if value not in labels.fields] if course else []
        step = Step(
            reading,
            found.task.logits(scores),
            found.task,
            predicted,
            rows,
            size,
            judged=head is None or bool(head.judgements or head.rivals),
            other_inputs=tuple(value.name for value in others if not self._is_column(value.name)),
            key=course.key if course else 0,
            model=partial(
                following.models.model,
                course,
                reading.inputs,
                layout,
                slice(None) if whole else rows,
                scores,
                found.task,
            ),
        )
        if head is None or (chosen := judged_rows(head)) is None:
            return step
        left_out = torch.ones(count, dtype=torch.bool).index_fill(0, chosen, False)
        classes = classes.masked_fill(left_out.view(-1, *[1] * (classes.ndim - 1)), IGNORED_LABEL)
        return replace(step, reading=replace(reading, labels=classes))

    def _is_column(self, name: str) -> bool:
        """Tell whether a field only names the samples, though a module that takes the whole batch gets it."""
        return name in (str(self._settings.reader.ids), str(self._settings.reader.groups))
