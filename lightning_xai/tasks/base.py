"""What every task offers to the methods, and a model read through its task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_xai.model.devices import fetch
from lightning_xai.model.predictor import Predictor
from lightning_xai.records.cells import html_table, in_notebook

Score = Literal["logit", "probability"]
TaskName = Literal["classification", "regression", "segmentation", "detection"]
Fetch = Callable[..., list[Any]]  # brings tensors to the host in one move


@dataclass(frozen=True)
class Predictions:
    """One entry per sample. The manual's page on tasks says what they are beyond classification.

    Attributes:
        label: The true class.
        prediction: The predicted class, or -1 where the logits are NaN.
        confidence: The probability of the predicted class.
        loss: The cross-entropy, in nats.
        further: The task's own columns.
        unlabelled: Which samples have no label at all, where the task can tell.
    """

    label: np.ndarray
    prediction: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray
    further: dict[str, Any] = field(default_factory=dict, repr=False)
    unlabelled: np.ndarray | None = field(default=None, repr=False)

    def columns(self) -> dict[str, Any]:
        """Return the ledger's columns."""
        return {
            name: getattr(self, name) for name in ("label", "prediction", "confidence", "loss")
        } | self.further

    def _repr_html_(self) -> str:
        columns = {name: own for name, own in self.columns().items() if name not in self.further}
        return in_notebook(html_table(pa.table(columns), "A row per sample."))

    def select(self, rows: np.ndarray) -> "Predictions":
        """Return some of the samples."""
        own = [one[rows] for one in (self.label, self.prediction, self.confidence, self.loss)]
        further = {
            name: one[rows] if isinstance(one, np.ndarray) else one.take(rows)
            for name, one in self.further.items()
        }
        return Predictions(own[0], own[1], own[2], own[3], further)


class Task(ABC):
    """Reads a model's outputs and a batch's labels. Its methods take and return a row per sample.

    Attributes:
        name: Also names its `Results`.
        graded: Whether a sample's `error` has degrees. A class is only right or wrong.
        worst_error: The `error` of a sample on which an attack can do no more.
        ways: The signs of `attack_loss` that an attack raises in turn.
        smooth: Whether that loss has no jumps, so that its gradient can be checked.
        displaced: Whether the step has cropped or moved the labels, so that they do not lie over the inputs.
    """

    name: ClassVar[str]
    graded: ClassVar[bool] = True
    worst_error: ClassVar[float] = 1.0
    ways: ClassVar[tuple[int, ...]] = (1,)
    smooth: ClassVar[bool] = True
    displaced: bool = False

    @abstractmethod
    def read(self, model: Predictor, inputs: Any) -> Tensor:
        """Call the model, and return its outputs in the form that the other methods take."""

    def logits(self, scores: Tensor) -> Tensor:
        """Return outputs in that form, from a step's scores, which have a row per sample."""
        return scores

    def with_prior(self, prior: tuple[float, ...], width: int) -> "Task":
        """Return the task for a module that multiplies each class's probability by a weight, then decides."""
        raise ValueError(
            f"`prior` is for classification and segmentation, and this is {self.name}. Leave it out."
        )

    def with_offsets(self, logits: Tensor) -> Tensor:
        """Return logits with the logarithms of those weights added."""
        return logits

    @abstractmethod
    def labels(self, values: Any, count: int, name: str) -> Tensor:
        """Return the user's argument `name` as labels of `count` samples."""

    def fitted(self, labels: Tensor, outputs: Tensor) -> Tensor:
        """Return labels in the form that goes with such outputs, where people have them in several."""
        return labels

    @abstractmethod
    def check_labels(self, labels: Tensor, outputs: Tensor, name: str = "labels") -> None:
        """Raise `ValueError` unless the model could predict these labels."""

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Return the predictions."""

    @abstractmethod
    def columns(
        self, outputs: Tensor, labels: Tensor, predicted: Tensor | None = None, move: Fetch = fetch
    ) -> Predictions:
        """Return the ledger's columns, for the step's own predictions where these are given."""

    @abstractmethod
    def judge(self, predicted: Tensor, labels: Tensor, classes: int) -> dict[str, Any]:
        """Return the columns that its metrics need of predictions on changed inputs."""

    @abstractmethod
    def count_classes(self, outputs: Tensor) -> int:
        """Return how many classes or outputs need a name; 0 if only the labels can tell."""

    @abstractmethod
    def targets(self, values: Any, count: int) -> Tensor:
        """Return the user's `target` for `count` samples."""

    @abstractmethod
    def fixed_target(self, labels: Tensor, index: int | None) -> Tensor:
        """Return the targets that stay the same in every epoch: of the labels, or of one class or output."""

    @abstractmethod
    def target(self, given: Tensor | None, outputs: Tensor) -> Tensor:
        """Return what to explain: what the user has asked for, or else the prediction."""

    def target_class(self, target: Tensor) -> int:
        """Return the class or the output that one sample's target is about."""
        return int(target.max())

    def target_name(self, target: Tensor, class_names: Sequence[str] | None) -> str:
        """Return one sample's target in words."""
        index = self.target_class(target)
        return class_names[index] if class_names and 0 <= index < len(class_names) else f"class {index}"

    @abstractmethod
    def score(self, outputs: Tensor, target: Tensor, score: Score = "logit") -> Tensor:
        """Return the differentiable number that an explainer explains."""

    @abstractmethod
    def attack_loss(self, outputs: Tensor, labels: Tensor, clean: Tensor | None = None) -> Tensor:
        """Return the differentiable number that an attack raises. `clean` are the predictions before it."""

    def rivals(self, outputs: Tensor, labels: Tensor, most: int) -> Tensor:
        """Return a classifier's (N, up to `most`) wrong classes to aim an attack at, the nearest first."""
        raise NotImplementedError

    def rival_lead(self, outputs: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
        """Return how far each sample's rival leads its label. Above 0, the prediction is wrong."""
        raise NotImplementedError

    @abstractmethod
    def error(self, predicted: Tensor, labels: Tensor) -> Tensor:
        """Return how bad predictions are, from 0. An attack keeps the worst that it finds."""

    def open_to_attack(self, predicted: Tensor, labels: Tensor) -> Tensor:
        """Tell which samples an attack could make worse, and so must have a gradient."""
        return (
            self.error(predicted, labels) < self.worst_error
            if self.graded
            else torch.ones_like(labels).bool()
        )

    def moved(self, labels: Tensor, sources: Tensor, size: tuple[int, ...]) -> Tensor:
        """Return one sample's labels after a change of the geometry of an input of that size.

        `sources` is (axes, *positions): where each changed position comes from, in shares of the sides, or
        NaN.
        """
        return labels

    def has_places(self, labels: Tensor) -> bool:
        """Tell whether a batch's labels are tied to places in the inputs."""
        return False

    def annotation(self, values: Tensor, size: tuple[int, ...]) -> Tensor | None:
        """Return one sample's labels or predictions, small and ready to be drawn on an input of that size."""
        return None


@dataclass(frozen=True)
class TaskModel(Predictor):
    """A predictor whose calls return outputs as its task reads them: for a classifier, (N, K) logits."""

    task: Task = field(kw_only=True)

    def __call__(self, inputs: Any) -> Tensor:
        outputs = self.task.read(self, inputs)  # a function may have moved the inputs to its device
        return outputs.to(inputs.device) if self.weight is None and isinstance(inputs, Tensor) else outputs

    @property
    def returns_probabilities(self) -> bool:
        """Whether the user's model does, once it has been called. Its calls here give logits all the same."""
        return (getattr(self.task, "outputs", None) or self.memo.get("outputs")) == "probabilities"

    def predictions(self, inputs: Any) -> Tensor:
        """Return the predictions for a batch."""
        return self.task.predict(self(inputs))
