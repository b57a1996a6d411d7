"""The samples that one step has judged."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lightning_xai.engine.reading import Reading
from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.tasks.base import Predictions, Task, TaskModel
from lightning_xai.tasks.classification.task import Classification
from lightning_xai.tasks.segmentation.task import ManyLabels


@dataclass(frozen=True)
class Step:
    """The samples that a step has judged.

    Attributes:
        reading: What the batch held of them.
        logits: What the model made of them; a classifier's are on the host.
        task: How these become predictions.
        predicted: The step's own predictions, where it made any.
        rows: Where the samples stand in the batch.
        size: How many rows that has.
        judged: Whether the step has done anything with the scores that shows them to be predictions.
        other_inputs: The names of the fields that the model reads beside the inputs.
        key: Equal for steps that compute the same function.
        model: Returns that function, checked against `logits`, or raises to say why there is none.
        results: The ledger's columns, where they had to be made on the device.
        has_labels: If not, the predictions stand in for them.
    """

    reading: Reading
    logits: Tensor
    task: Task
    predicted: Tensor | None
    rows: np.ndarray
    size: int
    judged: bool
    other_inputs: tuple[str, ...]
    key: int
    model: Callable[[], TaskModel]
    results: Predictions | None = None
    has_labels: bool = True

    @property
    def labelled(self) -> np.ndarray:
        """Which samples have a label that counts."""
        if not len(self.rows):
            return np.zeros(0, bool)
        if self.results is None:
            return np.asarray(self.reading.labels.numpy() != IGNORED_LABEL)
        return np.ones(len(self.rows), bool) if self.results.unlabelled is None else ~self.results.unlabelled

    @property
    def label_ranks(self) -> np.ndarray | None:
        """How many classes score above each sample's label, for a classifier with more than two."""
        if self.task.graded or self.logits.shape[1] <= 2 or not self.has_labels:
            return None
        logits, labels = self.logits.numpy(), self.reading.labels.numpy().clip(0, self.logits.shape[1] - 1)
        return np.count_nonzero(logits > np.take_along_axis(logits, labels[:, None], 1), axis=1)

    @property
    def has_many_labels(self) -> bool:
        """Whether it is a multilabel classifier's."""
        return isinstance(self.task, Classification) and self.task.rule.multilabel

    def select(self, rows: np.ndarray) -> "Step":
        """Return some of the samples."""
        predicted = None if self.predicted is None else self.predicted[rows]
        return replace(
            self,
            reading=self.reading.select(rows),
            logits=self.logits[rows],
            predicted=predicted,
            rows=self.rows[rows],
            results=self.results and self.results.select(rows),
        )

    def for_label(self, column: int) -> "Step":
        """Return one label of a multilabel model, as a binary task."""
        if not isinstance(self.task, Classification):
            raise ValueError(
                f"`multilabel` is for classifiers. For {self.task.name}, leave it out: the step shows it."
            )
        return replace(
            self,
            reading=replace(self.reading, labels=self.reading.labels[:, column]),
            logits=self.logits[:, column, None],
            task=replace(self.task, rule=self.task.rule.for_label(column)),
            predicted=None if self.predicted is None else self.predicted[:, column],
        )

    def for_all_labels(self) -> "Step":
        """Return a multilabel model's labels together, or any other step as it is."""
        if not isinstance(self.task, Classification) or not self.has_many_labels:
            return self
        task = ManyLabels(cuts=self.task.rule.cuts, each=True, classifier=self.task)
        predicted = task.predict(self.logits)
        predicted = (
            predicted if self.predicted is None else self.predicted.int().where(predicted >= 0, predicted)
        )
        results = task.columns(self.logits, self.reading.labels, predicted)
        return replace(self, task=task, predicted=predicted, results=results)
