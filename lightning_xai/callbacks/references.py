"""Another model to compare with: a module, a checkpoint, or a stored run."""

import copy
import os
from dataclasses import replace
from typing import Any

import pyarrow as pa
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.perturbation.interventions import answers
from lightning_xai.model.batching import logits_in_batches
from lightning_xai.model.checkpoints import fitted_weights, read_weights
from lightning_xai.model.forward import takes_module
from lightning_xai.model.swapping import with_module, with_weights
from lightning_xai.records.run import Run, load_run
from lightning_xai.tasks.base import Task, TaskModel
from lightning_xai.tasks.classification.rules import Rule
from lightning_xai.tasks.classification.task import Classification
from lightning_xai.tasks.segmentation.task import ManyLabels, Segmentation
from lightning_xai.tasks.wrapping import task_model

ReferenceSource = str | os.PathLike[str] | nn.Module | Run


class Reference:
    """A reference, opened anew for each call of the Trainer. The user's object is never changed."""

    def __init__(self, source: ReferenceSource, argument: str) -> None:
        if not isinstance(source, str | os.PathLike | Run) and not callable(source):
            raise TypeError(
                f"`{argument}` must be a model, a checkpoint's path or a stored run, got {source!r}."
            )
        self.source, self._argument = source, argument
        self.run: Run | None = None
        self._weights: dict[str, Tensor] | None = None
        self._placed: Any = None
        self._memo: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_weights": None, "_placed": None}

    @property
    def title(self) -> str:
        """What to call it in captions and errors."""
        if self.run is not None:
            return f"the run in {self.run.folder.removesuffix('/xai')}"
        return "the reference model" if callable(self.source) else f"the checkpoint {self.source}"

    def open(self, trainer: Trainer) -> None:
        """Read the run or the checkpoint, so that a wrong path fails at once. All ranks must call it."""
        self.run, self._weights = on_first_rank(trainer, self._read)
        self._placed, self._memo = None, {}

    def _read(self) -> tuple[Run | None, dict[str, Tensor] | None]:
        if not isinstance(self.source, str | os.PathLike):
            return (self.source if isinstance(self.source, Run) else None), None
        system, path = url_to_fs(os.fspath(self.source))
        if not system.exists(path):
            raise FileNotFoundError(
                f"`{self._argument}` is {os.fspath(self.source)!r}, but there is no such checkpoint or run."
            )
        if system.isdir(path):
            return load_run(self.source), None
        return None, read_weights(self.source)

    def stored_ledger(self, current: Pass) -> pa.Table:
        """Return the run's last ledger of this stage, or its last one if it has no such stage."""
        assert self.run is not None
        stages = {stored.stage for stored in self.run.passes}
        return self.run.ledger(current.stage if current.stage in stages else None)

    def prepare(self, current: Pass) -> None:
        """Drop the copy of a model, whose weights may have changed since the last pass."""
        if self._weights is None:
            self._placed = None

    def answers(self, inputs: Any, labels: Tensor, batch: Batch, current: Pass) -> dict[str, Any]:
        """Return the ledger's columns of the reference, for a batch's inputs or for changed ones."""
        model = (
            self._from_checkpoint(batch.model) if self._weights else self._from_model(batch.model, current)
        )
        with model.observed():
            logits = logits_in_batches(replace(model, memo=self._memo), inputs, len(inputs))
        if (classes := model.task.count_classes(logits)) and classes != len(current.class_names):
            raise ValueError(
                f"`{self._argument}` must choose from the same {len(current.class_names)} classes, "
                f"but gives {logits.shape[1]} scores."
            )
        return {
            name: values for name, values in answers(model.task, logits, labels).items() if name != "score"
        }

    def _from_model(self, own: TaskModel, current: Pass) -> TaskModel:
        if self._placed is None:
            self._placed, mine, theirs = self.source, own.weight, task_model(self.source).weight  # type: ignore[arg-type]
            moved = (
                mine is not None
                and theirs is not None
                and (mine.device, mine.dtype) != (theirs.device, theirs.dtype)
            )
            if moved and isinstance(self.source, nn.Module):
                self._placed = copy.deepcopy(self.source).to(mine)
        forward = current.settings.forward
        if type(self._placed) is type(own.module) and (forward is None or takes_module(forward)):
            return with_module(own, self._placed)
        return replace(
            task_model(self._placed), precision=own.precision, layout=own.layout, task=_alike(own.task)
        )

    def _from_checkpoint(self, own: TaskModel) -> TaskModel:
        assert own.module is not None and self._weights is not None
        if self._placed is None:
            self._placed = fitted_weights(self._weights, own.module, self.title, f"as `{self._argument}`")
        return with_weights(own, self._placed)


def _alike(task: Task) -> Task:
    """Return how to read a model of another class: at the same threshold, but by its own kind of scores."""
    if isinstance(task, ManyLabels):
        return replace(task, classifier=_alike(task.classifier))  # type: ignore[arg-type]
    if not isinstance(task, Classification):
        return replace(task, outputs=None, arranged=False) if isinstance(task, Segmentation) else task
    rule = task.rule
    cuts = (0.0,) if rule.ordinal else rule.cuts
    rule = Rule(cuts=cuts, multilabel=rule.multilabel, column=rule.column)
    return Classification(rule=rule, offsets=task.offsets)
