"""What the finder returns: a step's predictions and labels, with a row per sample."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from lightning_xai.step.capture.graph import Value
from lightning_xai.tasks.base import Task
from lightning_xai.tasks.regression.task import Regression
from lightning_xai.tasks.regression.unscaling import Unscale, unscaled


@dataclass(frozen=True)
class Function:
    """The part of a trace that gives the scores.

    Attributes:
        value: Its result.
        arrange: Gives that result the form of `Found.scores`.
        key: Equal for steps that compute the same function.
        decided_at: The place in the trace at which the step has decided on the scores.
        selected: For a step that sorts or filters its batch first: the rows that it has taken of each field.
    """

    value: Value
    arrange: Callable[[Any], Tensor]
    key: int
    decided_at: float = -1
    selected: Mapping[Value, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    """The predictions of one step.

    Attributes:
        task: What the scores and the labels mean.
        scores: The model's outputs as the task takes them, but for `Task.logits`.
        labels: As the step has compared them, or None for samples without labels.
        labelled: For a classifier, which labels the step has used, or None for all.
        rows: The batch's row behind each row, or None if that is unknown.
        size: How many rows the batch has.
        label_fields: The fields of the batch that the labels come from.
        predicted: The step's own predictions, where they may differ from those of the task's rule.
        function: How to compute the scores again: a `Function`, a `DetectorCall`, or None if we cannot.
        obstacle: Why the model cannot be asked about other inputs, if it cannot.
        are_logits: Whether `Task.logits` has been applied to the scores already.
        shows_classes: Whether the step has taken a softmax or a sigmoid of them, or has decided on them.
        is_compared: Whether the step has done anything with the scores that shows them to be predictions.
        ignored: For a classifier, the label to leave out.
        signed: Whether a binary classifier's labels are -1 and 1.
        doubt: The refusal to raise, unless the user says how the step decides.
        overlaps: For instance masks, the IoU of each image's detections with its objects.
        unrelated: The logged names, and the `id` of the metrics, that are about other labels or no decision.
    """

    task: Task
    scores: Tensor
    labels: Tensor | None
    rows: np.ndarray | None
    size: int
    label_fields: frozenset[Value] = frozenset()
    labelled: Tensor | None = None
    predicted: Tensor | None = None
    function: Any = None
    obstacle: str = ""
    are_logits: bool = False
    shows_classes: bool = False
    is_compared: bool = True
    ignored: int | None = None
    signed: bool = False
    doubt: ValueError | None = None
    overlaps: Sequence[Tensor] | None = None
    unrelated: frozenset[Hashable] = frozenset()

    def adjusted(self, prior: tuple[float, ...] | None, unscale: Unscale | None) -> "Found":
        """Return it with what the module does out of our sight, as `Recorder(prior=, unscale=)` say."""
        if prior is not None:
            task = self.task.with_prior(prior, self.scores.shape[1])
            scores = task.with_offsets(self.scores) if self.are_logits else self.scores
            return replace(self, task=task, scores=scores, predicted=None).adjusted(None, unscale)
        if unscale is None:
            return self
        if not isinstance(self.task, Regression) or self.labels is None:
            raise ValueError(f"`unscale` is for regression, and this is {self.task.name}. Leave it out.")
        task, labels = replace(self.task, unscale=unscale), unscaled(self.labels, unscale)
        return replace(self, task=task, labels=labels, are_logits=False)
