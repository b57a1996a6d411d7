"""From one validation step to its samples, their predictions, and the function that gave them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import CrossEntropyLoss, NLLLoss

from lightning_xai.engine.compat import step_compiler
from lightning_xai.engine.picking import BatchCopy, Picked, class_labels, inputs_of, other_inputs, per_sample
from lightning_xai.engine.ranks import is_sharded
from lightning_xai.engine.reading import Reading
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.step import Step
from lightning_xai.model.devices import HostTransfer
from lightning_xai.model.inputs import Layout, as_tensor
from lightning_xai.model.structure import is_empty
from lightning_xai.records.ledger import CLASSIFICATION
from lightning_xai.step.capture.graph import Trace, Value, constant
from lightning_xai.step.capture.tracer import Tracer
from lightning_xai.step.finder import Finder
from lightning_xai.step.forward import find_with_forward
from lightning_xai.step.found import Found, Function
from lightning_xai.step.models import Recipe, StepModels, recipe_of, recipe_of_forward
from lightning_xai.step.traced import TracedStep
from lightning_xai.tasks.classification.scores import class_scores, find_scores
from lightning_xai.tasks.classification.task import Classification
from lightning_xai.tasks.targets import model_names


@dataclass(frozen=True)
class _Following:
    """What serves one loader in one pass."""

    loader: int
    tracer: Tracer
    models: StepModels
    memo: dict[str, bool] = field(default_factory=dict)


class StepReader:
    """Follows the steps of one call of the Trainer.

    Attributes:
        root: The user's module.
        transfer: Moves all that is needed of a batch to the host at once.
        unrelated: What the last step has logged or updated that is not about the recorded predictions.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.root = getattr(trainer.lightning_module, "evaluated_model", trainer.lightning_module)
        self._trainer, self._settings = trainer, settings
        self._known: dict[int, dict[Any, Any]] = defaultdict(dict)  # by loader
        self._following: _Following | None = None
        self._trace, self.transfer = Trace(), HostTransfer()
        self._before: BatchCopy | None = None
        self.unrelated: frozenset[Hashable] = frozenset()

    @property
    def tasks(self) -> set[str]:
        """The tasks that the steps have shown so far."""
        return {known["task"] for known in self._known.values() if "task" in known}

    def before(self, batch: Any, loader: int) -> None:
        """Copy the batch, and start to follow the step."""
        if self._following is None or loader != self._following.loader:
            root, is_step = self.root, self.root is self._trainer.lightning_module
            models = StepModels(root, self._trainer.precision_plugin.forward_context)
            self._following = _Following(
                loader, Tracer(root, is_step, step_compiler(root) if is_step else None), models
            )
        tracer = self._following.tracer
        columns = None if is_empty(batch) else self._settings.reader.columns(batch, self.transfer)
        self._trace = tracer.start(
            batch, self._known[loader].get("task", self._settings.task) != CLASSIFICATION
        )
        if columns is not None:
            # The selectors are followed too, which shows where the step computes the same.
            fields = self._fields(batch)
            with tracer.unseen():
                self._before = BatchCopy(batch, columns, *(Picked.of(own, self._trace) for own in fields))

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
        """Return the samples of a step that has returned `output`, with their predictions."""
        following, settings, before = self._following, self._settings, self._before
        assert following is not None
        fetched = before is None or before.batch is not batch  # by a step that takes the iterator
        trace = following.tracer.complete(output, batch if fetched else None)
        if before is None or fetched:
            fields = (Picked.of(own, trace) for own in self._fields(batch))
            before = BatchCopy(batch, settings.reader.columns(batch, self.transfer), *fields)
        step = self._traced(following, trace, before, output)
        if settings.forward is None:
            found = Finder(step).find()
        else:
            found = find_with_forward(
                step, settings.forward, self._inputs(before), following.models.base, following.memo
            )
        if found.doubt is not None and settings.prior is None:
            raise found.doubt
        self.unrelated = found.unrelated
        return self._recorded(following, step, before, found.adjusted(settings.prior, settings.unscale))

    def _inputs(self, before: BatchCopy) -> Any:
        given = before.inputs.content
        return self._settings.reader.field(before.batch, "inputs") if given is None else given

    def _traced(self, following: _Following, trace: Trace, before: BatchCopy, output: Any) -> TracedStep:
        settings, base = self._settings, following.models.base
        has_labels = not (
            self._trainer.predicting or getattr(self._trainer.lightning_module, "lacks_labels", False)
        )
        if not has_labels and settings.task not in (None, CLASSIFICATION):
            raise ValueError(f"Samples without labels are for classifiers, and this is {settings.task}.")

        def read_labels() -> Any:
            given = before.labels.content
            given = settings.reader.field(before.batch, "labels") if given is None else given
            is_names = (
                isinstance(given, list | tuple | np.ndarray) and len(given) and isinstance(given[0], str)
            )
            return settings.reader.classes(given) if is_names else given

        @contextmanager
        def rerun() -> Iterator[None]:
            with base.observed(), base.precision():
                yield

        size = _batch_size(trace, before)
        return TracedStep(
            trace,
            self.root,
            settings.step_options,
            size,
            before.inputs.value,
            before.labels.value if has_labels else None,
            read_labels if has_labels else None,
            _returned(trace, output, size),
            None if is_sharded(self._trainer) else rerun,
            self._known[following.loader],
        )

    def _recorded(self, following: _Following, step: TracedStep, before: BatchCopy, found: Found) -> Step:
        """Bring the predictions to the host, and join them with what the batch holds of each sample."""
        settings, task, results = self._settings, found.task, None
        self.transfer.wait_for(found.scores)
        if isinstance(task, Classification):
            scores, predicted, labels, labelled = self.transfer.fetch(
                found.scores, found.predicted, found.labels, found.labelled
            )
            outputs = task.logits(scores)
            if step.read_labels is None:
                labels = self._predictions_as_labels(found, outputs, predicted)
            else:
                labels = class_labels(found, labels, labelled, settings.reader)
        else:
            assert found.labels is not None
            scores, labels = found.scores, found.labels
            outputs = scores if found.are_logits else task.logits(scores)
            predicted = task.predict(outputs) if found.predicted is None else found.predicted
            if len(outputs):
                extra = {} if found.overlaps is None else {"overlaps": found.overlaps}
                results = task.columns(outputs, labels, predicted, self.transfer.fetch, **extra)
        recipe = self._recipe(step, before, found, scores)
        rows, size = (
            (np.arange(len(outputs)), len(outputs)) if found.rows is None else (found.rows, found.size)
        )
        inputs = None if found.rows is None else recipe.inputs
        samples = per_sample(inputs.as_subclass(Tensor) if isinstance(inputs, Tensor) else inputs, size)
        layout, is_whole = Layout.of(samples, self.root), np.array_equal(rows, np.arange(size))
        reading = Reading.of(
            layout.standard(samples), labels, before.columns.read(), None if is_whole else rows
        )
        return Step(
            reading,
            outputs,
            task,
            predicted,
            rows,
            size,
            found.is_compared,
            other_inputs(recipe.extras, found.label_fields, settings.reader),
            recipe.key,
            partial(
                following.models.model,
                recipe,
                found,
                reading.inputs,
                layout,
                slice(None) if is_whole else rows,
            ),
            results,
            has_labels=step.read_labels is not None,
        )

    def _recipe(self, step: TracedStep, before: BatchCopy, found: Found, scores: Tensor) -> Recipe:
        if (forward := self._settings.forward) is not None:
            return recipe_of_forward(forward, self._inputs(before), None if found.task.graded else scores)
        result = found.function.value if isinstance(found.function, Function) else None
        # A series is both the inputs and the labels.
        labels = found.label_fields if result and result.fields - found.label_fields else frozenset()
        inputs = inputs_of(
            result, before.inputs, self._settings.reader.inputs is not None, labels, found.size
        )
        return recipe_of(step, found, inputs.content, inputs.value, scores)

    def _predictions_as_labels(self, found: Found, logits: Tensor, predicted: Tensor | None) -> Tensor:
        """Return the predictions in the place of the labels that a batch lacks."""
        settings, task = self._settings, found.task
        assert isinstance(task, Classification)
        is_declared = settings.task or settings.outputs or settings.threshold or settings.reader.class_names
        is_shown = task.outputs == "probabilities" or found.shows_classes
        # `evaluate` takes models that return logits. A module that predicts must show that it classifies.
        is_promised = (
            not self._trainer.predicting
            or model_names(self.root)
            or any(map(_classifies, self.root.modules()))
        )
        if not (is_declared or is_shown or (is_promised and logits.shape[1] > 1)):
            raise ValueError(
                "Without labels, nothing says whether the step's numbers are logits or quantities. "
                "For logits, pass Recorder(task='classification')."
            )
        return (task.decide(logits) if predicted is None else predicted).clamp_min(0)


def _classifies(part: torch.nn.Module) -> bool:
    return isinstance(part, CrossEntropyLoss | NLLLoss) or type(part).__name__.startswith("Multiclass")


def _batch_size(trace: Trace, before: BatchCopy) -> int:
    """Return the length of the labels or else of the inputs, unless these are a tuple of several fields."""
    for picked in (before.labels, before.inputs):
        items = picked.content if isinstance(picked.content, list | tuple) else ()
        lengths = {len(item) for item in items if getattr(item, "ndim", 0)}
        has_fields = len(lengths) == 1 and len({item.ndim for item in items if hasattr(item, "ndim")}) > 1
        is_images = all(getattr(item, "ndim", 3) == 3 for item in items)
        if (
            picked.count
            and not has_fields
            and ((picked is before.labels and not lengths) or is_images)
            and all(item is not None for item in items)
        ):
            return picked.count
    sides = Counter(own.shape[0] for own in trace.fields if own.shape)
    return next(iter(sides.most_common(1)), (1,))[0] or 1


def _returned(trace: Trace, output: Any, size: int) -> Value | None:
    """Return what a step has returned under the name `logits`."""
    if not isinstance(output, Mapping) or (logits := output.get("logits")) is None:
        return None
    value = trace.find(logits if isinstance(logits, Tensor) else find_scores(logits, size))
    if value is not None and value.device is not None:
        value.kept = None if value.content is not None else value.alive()
        return value
    is_array = isinstance(logits, Tensor | np.ndarray)
    value = constant(as_tensor(logits) if is_array else class_scores(logits, size))
    value.returned = True  # the trace has not seen them, as where they come from NumPy
    return value
