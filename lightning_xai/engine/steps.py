"""From one validation step to its samples, their predictions, and the function that gave them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.engine.listener import Listener
from lightning_xai.engine.reading import Reading
from lightning_xai.engine.settings import Settings
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.task import Classification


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
        key: Equal for steps that compute the same function.
        model: Returns that function, checked against `logits`, or raises to say why there is none.
    """

    reading: Reading
    logits: Tensor
    task: Classification
    predicted: Tensor | None
    rows: np.ndarray
    size: int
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


class StepReader:
    """Reads the steps of one call of the Trainer."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.root = getattr(trainer.lightning_module, "evaluated_model", trainer.lightning_module)
        self._trainer, self._settings = trainer, settings
        self._listener: Any = None
        self._held: Any = None
        self._loader: int | None = None

    def before(self, batch: Any, loader: int) -> None:
        """Copy the batch, and start to follow the step."""
        settings = self._settings
        if loader != self._loader:
            precision, multilabel = (
                self._trainer.precision_plugin.forward_context,
                bool(settings.reader.multilabel),
            )
            self._listener = Listener(
                self.root, settings.forward, settings.outputs, precision, multilabel, False
            )
        self._held, self._loader = None if batch is None else (batch, settings.reader.read(batch)), loader
        self._listener.tap.open()

    def stop(self) -> None:
        """Stop following. That is harmless where no step is being followed."""
        self._calls = self._listener.tap.close() if self._listener else []

    def after(self, batch: Any, output: Any) -> Step:
        """Return what the step has judged."""
        held, listener, calls = self._held, self._listener, self._calls
        reading = held[1] if held and held[0] is batch else self._settings.reader.read(batch)
        logits = listener.hear(calls, output, reading.inputs, reading.original)
        model = partial(listener.classifier, calls, reading.inputs, reading.original)
        return Step(reading, logits, listener.task, None, np.arange(len(logits)), len(logits), 0, model)

    def end_pass(self) -> None:
        """Forget what was learned of the model, whose weights and layers may change."""
        self._listener = self._loader = self._held = None
