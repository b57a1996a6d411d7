"""From one validation step to its samples, their predictions, and the function that gave them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_xai.engine.compat import step_compiler
from lightning_xai.engine.models import Course, StepModels
from lightning_xai.engine.other_tasks import OtherTasks, clues_of
from lightning_xai.engine.picking import (
    BatchCopy,
    Picked,
    inputs_of,
    labels_of,
    other_inputs,
    per_sample,
    without_ignored,
)
from lightning_xai.engine.predictions import PredictionFinder
from lightning_xai.engine.ranks import is_sharded
from lightning_xai.engine.reading import Reading
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.step import Step
from lightning_xai.model.capture.graph import Trace
from lightning_xai.model.capture.tracer import Tracer
from lightning_xai.model.devices import Courier
from lightning_xai.model.inputs import Layout
from lightning_xai.records.ledger import CLASSIFICATION
from lightning_xai.tasks.base import IGNORED_LABEL
from lightning_xai.tasks.classification.following import (
    ignored_index,
    judged_rows,
)
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.tracks import as_matrix
from lightning_xai.tasks.recognition import check_self_supervised, task_of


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
        tasks: The task of each loader, once one of its steps has shown it.
        courier: Moves all that is needed of a batch to the host at once.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.root = getattr(trainer.lightning_module, "evaluated_model", trainer.lightning_module)
        self._trainer, self._settings = trainer, settings
        self._outputs: dict[int, dict[str, Outputs]] = defaultdict(dict)  # by loader
        self.tasks: dict[int, str] = {}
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
        self._trace = tracer.start(batch, self.tasks.get(loader, self._settings.task) != CLASSIFICATION)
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
        if (task := self.tasks.get(following.loader, settings.task)) != CLASSIFICATION:
            clues = clues_of(trace, before, output, self.root, settings)
            if (task := self.tasks.setdefault(following.loader, task or task_of(clues))) != CLASSIFICATION:
                return OtherTasks(clues, before, settings, following.models, self.courier).step(task)
            try:
                return self._classified(following, trace, before, output)
            except ValueError:
                check_self_supervised(clues)
                raise
        self.tasks[following.loader] = CLASSIFICATION
        return self._classified(following, trace, before, output)

    def _classified(self, following: _Following, trace: Trace, before: BatchCopy, output: Any) -> Step:
        settings, batch = self._settings, before.batch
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
            head.scores.value if head else None,
            before.inputs,
            settings.reader.inputs is not None,
            labels.fields,
            labels.size,
        )
        placed = labels.rows is not None
        rows, size = (labels.rows, labels.size) if labels.rows is not None else (np.arange(count), count)
        samples = per_sample(inputs.content if placed else None, size)
        layout = Layout.of(samples, self.root)
        whole = count == size and np.array_equal(rows, np.arange(size))
        reading = Reading.of(
            layout.standard(samples), classes, before.columns.read(), None if whole else rows
        )
        course = None
        if head is not None:
            arrange = partial(as_matrix, width=head.scores.width, transposed=head.scores.transposed)
            orders = [one.order for one in head.decisions]
            course = Course.of(
                trace,
                head.scores.value,
                arrange,
                head.scores.count,
                orders,
                inputs.value,
                labels.fields,
                labels.size,
            )
        step = Step(
            reading,
            found.task.logits(scores),
            found.task,
            predicted,
            rows,
            size,
            judged=head is None or bool(head.judgements or head.rivals),
            other_inputs=other_inputs(course.extras if course else (), labels.fields, settings.reader),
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
