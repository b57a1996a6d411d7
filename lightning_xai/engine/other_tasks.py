"""From a step of regression, segmentation or detection to its samples, and the function that gave them."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_xai.engine.models import ScoresPath, StepModels
from lightning_xai.engine.picking import BatchCopy, inputs_of, other_inputs, per_sample
from lightning_xai.engine.reading import Reading
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.step import Step
from lightning_xai.model.capture.graph import Trace
from lightning_xai.model.capture.replay import Route
from lightning_xai.model.devices import HostTransfer
from lightning_xai.model.forward import call_forward
from lightning_xai.model.inputs import Layout, take
from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.tasks.base import Task, TaskModel
from lightning_xai.tasks.classification.rules import logit
from lightning_xai.tasks.detection import following as detection
from lightning_xai.tasks.detection.boxes import SCORE
from lightning_xai.tasks.detection.task import Detection
from lightning_xai.tasks.following import Followed, TracedStep
from lightning_xai.tasks.regression import following as regression
from lightning_xai.tasks.segmentation import following as segmentation
from lightning_xai.tasks.segmentation.task import Segmentation
from lightning_xai.tasks.wrapping import task_named

_COMPARED_BOXES = 3


def traced_step(
    trace: Trace, before: BatchCopy, output: Any, root: nn.Module, settings: Settings
) -> TracedStep:
    """Return what is known of a step."""
    inputs, sides = before.inputs, Counter(one.shape[0] for one in trace.fields if one.shape)
    listed = isinstance(inputs.content, list) and all(getattr(one, "ndim", 3) == 3 for one in inputs.content)
    size = inputs.count if inputs.value or listed else next(iter(sides.most_common(1)), (None,))[0]
    returned = trace.find(output["logits"]) if isinstance(output, Mapping) and "logits" in output else None
    picked = settings.reader.labels is not None
    return TracedStep(
        trace,
        size or 1,
        inputs.value,
        before.labels.value,
        picked,
        returned,
        root,
        settings.ignore_index,
        settings.threshold,
    )


def _refuse(why: str) -> Route:
    raise ValueError(why)


@dataclass(frozen=True)
class OtherTasks:
    """Reads one step."""

    traced: TracedStep
    before: BatchCopy
    settings: Settings
    models: StepModels
    transfer: HostTransfer

    def step(self, name: str) -> Step:
        """Return what it has judged."""
        if self.settings.forward is not None:
            return self._of_forward(name)
        if name == "detection":
            return self._of_detector()
        found, traced = self._follow(name), self.traced
        assert found.value is not None
        given = self.settings.reader.inputs is not None
        # A series is both.
        others = found.label_fields if found.value.fields - found.label_fields else frozenset()
        inputs = inputs_of(found.value, self.before.inputs, given, others, traced.size)
        scores_path = ScoresPath.of(
            traced.trace,
            found.value,
            found.arrange,
            traced.size,
            (),
            inputs.value,
            found.label_fields,
            traced.size,
        )
        outputs = found.task.logits(found.scores) if isinstance(found.task, Segmentation) else found.scores

        def model(samples: Any, layout: Layout) -> TaskModel:
            if found.obstacle or scores_path.start is None:
                why = found.obstacle or "the step's way from the inputs to the predictions leaves torch"
                return self.models.checked(0, partial(_refuse, why), self.models.base, found.task)
            return self.models.model(scores_path, samples, layout, slice(None), found.scores, found.task)

        step = self._step(found, outputs, inputs.content, scores_path.key, model)
        return replace(
            step, other_inputs=other_inputs(scores_path.extras, found.label_fields, self.settings.reader)
        )

    def _follow(self, name: str) -> Followed:
        if name == "detection":
            return detection.follow(self.traced, self.before.labels.content if self.traced.picked else None)[
                0
            ]
        found = (
            regression.follow(self.traced)
            if name == "regression"
            else segmentation.follow(self.traced, self.settings.outputs)
        )
        if self.traced.picked and not (
            self.traced.labels and self.traced.labels.is_field
        ):  # the user makes others
            return replace(found, labels=self._given_labels(found.task, found.scores))
        return found

    def _given_labels(self, task: Task, outputs: Tensor) -> Tensor:
        before, ignored = self.before, self.settings.ignore_index
        given = (
            self.settings.reader.field(before.batch, "labels")
            if before.labels.content is None
            else before.labels.content
        )
        labels = task.labels(given, self.traced.size, "labels")
        if ignored is not None and task.name != "detection":
            labels = labels.masked_fill(
                labels == ignored, np.nan if labels.is_floating_point() else IGNORED_LABEL
            )
        return task.fitted(labels, outputs)

    def _step(
        self,
        found: Followed,
        outputs: Tensor,
        inputs: Any,
        key: int,
        model: Callable[[Any, Layout], TaskModel],
    ) -> Step:
        size, task = self.traced.size, found.task
        self.transfer.wait_for(outputs)
        predicted = task.predict(outputs) if found.predicted is None else found.predicted
        results = task.columns(outputs, found.labels, predicted, self.transfer.fetch)
        samples = per_sample(inputs.as_subclass(Tensor) if isinstance(inputs, Tensor) else inputs, size)
        layout = Layout.of(samples, self.traced.root)
        reading = Reading.of(layout.standard(samples), found.labels, self.before.columns.read(), None)
        return Step(
            reading,
            outputs,
            task,
            predicted,
            np.arange(size),
            size,
            True,
            (),
            key,
            partial(model, reading.inputs, layout),
            results,
        )

    def _of_detector(self) -> Step:
        traced, models = self.traced, self.models
        found, call, least_score = detection.follow(
            traced, self.before.labels.content if traced.picked else None
        )
        if call is None or found.obstacle:
            why = found.obstacle or "no module of the step returns the boxes that it judges"
            return self._step(
                found,
                found.scores,
                self.before.inputs.content,
                0,
                lambda *_: models.checked(0, partial(_refuse, why), models.base, found.task),
            )
        route, images, extras = detection.route_of(call, traced, least_score)
        inputs = [one.content for one in images] if route.apart else images[0].content
        key = hash((call.name, least_score))

        def model(samples: Any, layout: Layout) -> TaskModel:
            base = replace(
                models.base, extras=tuple(take(one.content, slice(None)) for one in extras), layout=layout
            )

            def faithful() -> Route:
                with base.observed():
                    again = replace(base, call=partial(route, traced.root))(take(samples, slice(None)))
                best = (one[:, :_COMPARED_BOXES, SCORE].clamp_min(0) for one in (again, found.scores))
                return route if base.agree(*best) else _refuse("calling the detector again gives other boxes")

            return models.checked(key, faithful, base, found.task)

        return self._step(found, found.scores, inputs, key, model)

    def _of_forward(self, name: str) -> Step:
        """Return the predictions of the user's `forward`, with the step's labels and rule if it has any."""
        settings, before, found = self.settings, self.before, None
        assert settings.forward is not None
        with suppress(ValueError):  # `forward` is the remedy for it
            found = self._follow(name)
        task = found.task if found else task_named(name)
        if isinstance(task, Segmentation):
            cuts = task.cuts if settings.threshold is None else tuple(map(logit, settings.threshold))
            task = replace(task, outputs=settings.outputs, cuts=cuts, arranged=False)
        elif name == "detection":
            task = Detection.of(settings.threshold)
        inputs = (
            settings.reader.field(before.batch, "inputs")
            if before.inputs.content is None
            else before.inputs.content
        )
        route = partial(call_forward, settings.forward)

        def model(samples: Any, layout: Layout) -> TaskModel:
            return self.models.checked(0, lambda: route, replace(self.models.base, layout=layout), task)

        with (own := model(None, Layout())).observed():
            outputs = own(copy.deepcopy(inputs))
        labels = found.labels if found else self._given_labels(task, outputs)
        return self._step(Followed(task, outputs, labels, frozenset()), outputs, inputs, 0, model)
