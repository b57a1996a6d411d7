"""What every task offers to the methods, and a model read through its task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from lightning_xai.model.predictor import Predictor

Score = Literal["logit", "probability"]


class Task(ABC):
    """Reads a model's outputs and a batch's labels. Its methods take and return a row per sample."""

    @abstractmethod
    def read(self, model: Predictor, inputs: Any) -> Tensor:
        """Call the model, and return its outputs in the form that the other methods take."""

    @abstractmethod
    def labels(self, values: Any, count: int, name: str) -> Tensor:
        """Return the user's argument `name` as labels of `count` samples."""

    @abstractmethod
    def check_labels(self, labels: Tensor, outputs: Tensor, name: str = "labels") -> None:
        """Raise `ValueError` unless the model could predict these labels."""

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Return the predictions. Two are the same prediction if they are equal."""

    @abstractmethod
    def columns(self, outputs: Tensor, labels: Tensor, predicted: Tensor | None = None) -> Any:
        """Return the ledger's columns, for the step's own predictions where these are given."""

    @abstractmethod
    def target(self, given: Tensor | None, outputs: Tensor) -> Tensor:
        """Return what to explain: what the user has asked for, or else the prediction."""

    @abstractmethod
    def score(self, outputs: Tensor, target: Tensor, score: Score = "logit") -> Tensor:
        """Return the differentiable number that an explainer explains."""

    @abstractmethod
    def attack_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the differentiable number that an attack raises."""


@dataclass(frozen=True)
class TaskModel(Predictor):
    """A predictor whose calls return outputs as its task reads them: for a classifier, (N, K) logits."""

    task: Task = field(kw_only=True)

    def __call__(self, inputs: Any) -> Tensor:
        outputs = self.task.read(self, inputs)  # a function may have moved the inputs to its device
        return outputs.to(inputs.device) if self.weight is None and isinstance(inputs, Tensor) else outputs

    def predictions(self, inputs: Any) -> Tensor:
        """Return the predictions for a batch."""
        return self.task.predict(self(inputs))
