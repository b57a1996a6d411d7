"""From one validation step to its samples, their predictions, and the function that gave them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import CrossEntropyLoss, NLLLoss

from lightning_xai.engine.compat import step_compiler
from lightning_xai.engine.models import ScoresPath, StepModels
from lightning_xai.engine.other_tasks import OtherTasks, traced_step
from lightning_xai.engine.picking import (
    BatchCopy,
    Labels,
    Picked,
    inputs_of,
    labels_of,
    other_inputs,
    per_sample,
    without_ignored,
)
from lightning_xai.engine.predictions import PredictionFinder, StepPredictions
from lightning_xai.engine.ranks import is_sharded
from lightning_xai.engine.reading import Reading
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.step import Step
from lightning_xai.model.capture.graph import Trace
from lightning_xai.model.capture.tracer import Tracer
from lightning_xai.model.devices import HostTransfer
from lightning_xai.model.inputs import Layout
from lightning_xai.records.ledger import CLASSIFICATION, IGNORED_LABEL
from lightning_xai.tasks.classification.following import ignored_index, judged_rows
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.tracks import as_matrix
from lightning_xai.tasks.recognition import check_self_supervised, task_of
from lightning_xai.tasks.targets import model_names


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
        transfer: Moves all that is needed of a batch to the host at once.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.root = getattr(trainer.lightning_module, "evaluated_model", trainer.lightning_module)
        self._trainer, self._settings = trainer, settings
        self._outputs: dict[int, dict[str, Outputs]] = defaultdict(dict)  # by loader
        self.tasks: dict[int, str] = {}
        self._following: _Following | None = None
        self._trace, self.transfer = Trace(), HostTransfer()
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
        columns = None if batch is None else reader.columns(batch, self.transfer)
        self._trace = tracer.start(batch, self.tasks.get(loader, self._settings.task) != CLASSIFICATION)
        if columns is not None:
            # The selectors are followed too, which shows where the step computes the same.
            fields = self._fields(batch)
            with tracer.unseen():
                self._before = BatchCopy(batch, columns, *(Picked.of(one, self._trace) for one in fields))

    def _fields(self, batch: Any) -> list[Any]:
        reader = self._settings.reader
        return [
            reader.usual_field(batch, "inputs"),
            None if self._trainer.predicting else reader.usual_field(batch, "labels"),
        ]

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
            fields = (Picked.of(one, trace) for one in self._fields(batch))
            before = BatchCopy(batch, settings.reader.columns(batch, self.transfer), *fields)
        if self._trainer.predicting or getattr(self._trainer.lightning_module, "lacks_labels", False):
            return self._classified(following, trace, before, output, has_labels=False)
        if (task := self.tasks.get(following.loader, settings.task)) != CLASSIFICATION:
            traced = traced_step(trace, before, output, self.root, settings)
            if (task := self.tasks.setdefault(following.loader, task or task_of(traced))) != CLASSIFICATION:
                return OtherTasks(traced, before, settings, following.models, self.transfer).step(task)
            try:
                return self._classified(following, trace, before, output)
            except ValueError:
                check_self_supervised(traced)
                raise
        self.tasks[following.loader] = CLASSIFICATION
        return self._classified(following, trace, before, output)

    def _has_logits(self) -> bool:
        """`evaluate` takes models that return logits. A module that predicts must show that it classifies."""
        return (
            not self._trainer.predicting
            or bool(model_names(self.root))
            or any(
                isinstance(one, CrossEntropyLoss | NLLLoss) or type(one).__name__.startswith("Multiclass")
                for one in self.root.modules()
            )
        )

    def _classified(
        self, following: _Following, trace: Trace, before: BatchCopy, output: Any, has_labels: bool = True
    ) -> Step:
        settings, batch = self._settings, before.batch
        if not has_labels and settings.task not in (None, CLASSIFICATION):
            raise ValueError(f"Samples without labels are for classifiers, and this is {settings.task}.")
        found = following.finder.find(trace, before, output)
        self.transfer.wait_for(found.scores)
        scores, predicted, judged, given = self.transfer.fetch(
            found.scores, found.classes, found.labels and found.labels.content, before.labels.content
        )
        head, count = found.head, len(scores)
        labels = (
            labels_of(
                found.labels, judged, replace(before.labels, content=given), settings.reader, count, batch
            )
            if has_labels
            else _predictions_as_labels(
                found, scores, predicted, before.inputs.count, settings, self._has_logits()
            )
        )
        ignored = ignored_index(head) if head and settings.ignore_index is None else settings.ignore_index
        classes = without_ignored(labels.classes, ignored if has_labels else None, found.signed)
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
        scores_path = None
        if head is not None:
            arrange = partial(as_matrix, width=head.scores.width, transposed=head.scores.transposed)
            orders = [one.order for one in head.decisions]
            scores_path = ScoresPath.of(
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
            other_inputs=other_inputs(
                scores_path.extras if scores_path else (), labels.fields, settings.reader
            ),
            has_labels=has_labels,
            key=scores_path.key if scores_path else 0,
            model=partial(
                following.models.model,
                scores_path,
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


def _predictions_as_labels(
    found: StepPredictions,
    scores: Tensor,
    decided: Tensor | None,
    size: int | None,
    settings: Settings,
    promised: bool,
) -> Labels:
    """Return the predictions in the place of the labels that a batch lacks. Logits may be `promised`."""
    head, rule, logits = found.head, found.task.rule, found.task.logits(scores)
    declared = settings.task or settings.outputs or settings.threshold or settings.reader.class_names
    shown = found.task.outputs == "probabilities" or (head and (head.scores.squash or head.decisions))
    if not (declared or shown or (promised and scores.shape[1] > 1)):
        raise ValueError(
            "Without labels, nothing says whether the step's numbers are logits or quantities. For logits, "
            "pass Recorder(task='classification')."
        )
    if decided is None:
        decided = (
            (logits > logits.new_tensor(rule.cuts)).long() if rule.multilabel else found.task.predict(logits)
        )
    whole = size in (None, len(scores))
    return Labels(
        decided.clamp_min(0), frozenset(), np.arange(len(scores)) if whole else None, size or len(scores)
    )
