"""Interventions: the same samples before and after a change that should not matter."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from lightning_xai.functional.explanation import Classes
from lightning_xai.functional.perturbation.perturbing import (
    Condition,
    ConditionBatch,
    moved_labels,
    perturb,
    requests,
)
from lightning_xai.maskers.regions import Region, region_mask
from lightning_xai.model.batching import choose_batch_size, chunks, logits_in_batches
from lightning_xai.model.inputs import kind_of, map_shape
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records import ledger
from lightning_xai.records.columns import as_column, check_length, to_numpy
from lightning_xai.records.ledger import with_groups
from lightning_xai.records.names import escape
from lightning_xai.records.pairing import PairedTable
from lightning_xai.records.results.base import Results
from lightning_xai.records.results.tasks import ledger_from, results_of
from lightning_xai.render.notebook import Named, figures_table
from lightning_xai.tasks.base import Task, TaskModel, TaskName
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.wrapping import task_model

_CAPTION = (
    "After the change, and how much worse that is. The flip rate is the share of predictions that changed."
)


@dataclass(frozen=True)
class Answers:
    """Each sample's prediction, and the probability of its true class; for the other tasks, its error."""

    predictions: np.ndarray
    scores: np.ndarray


def answers(task: Task, outputs: Tensor, labels: Tensor) -> dict[str, Any]:
    """Return the ledger's columns for the outputs on changed inputs."""
    task.check_labels(labels, outputs)
    columns = task.judge(task.predict(outputs), labels, task.count_classes(outputs))
    if not task.graded:
        columns["score"] = task.score(outputs, labels.to(outputs.device), "probability").float()
    return {name: to_numpy(own) if isinstance(own, Tensor) else own for name, own in columns.items()}


@dataclass(frozen=True)
class Effect:
    """What one condition did. For the other tasks, a sample is right if it is within the tolerance.

    Attributes:
        accuracy: After the change.
        accuracy_drop: Accuracy before, less accuracy after.
        flip_rate: The share of a classifier's predictions that changed.
        score_change: The mean of the answers' scores after, less that before.
        paired: The four-cell table, in which `a` is before and `b` is after.
        metric: The name of the task's headline.
        value: That metric after the change.
        drop: How much worse it is than before.
        p_value: For the hypothesis that it has not changed.
        after: The per-sample results after the change.
    """

    accuracy: float
    accuracy_drop: float
    flip_rate: float
    score_change: float
    paired: PairedTable
    metric: str
    value: float
    drop: float
    p_value: float
    after: Answers = field(repr=False)

    def figures(self) -> dict[str, float]:
        """Return its main figures by name."""
        return {self.metric: self.value} | {
            name: getattr(self, name) for name in ("drop", "flip_rate", "p_value")
        }

    def _repr_html_(self) -> str:
        return figures_table([self], _CAPTION)

    @staticmethod
    def between(before: Results, after: Results, scores: str) -> "Effect":
        """Compare two sets of predictions in one ledger.

        `scores` names a classifier's column of the first.
        """
        both, count, classifies = before.pair(after, np.arange(len(before))), len(before), after.has("score")
        old = ledger.values(before.rows, scores if classifies else "loss")
        new = Answers(after.values("prediction"), after.values("score" if classifies else "loss"))
        drop = (both.table.only_a - both.table.only_b) / count
        return Effect(
            accuracy=(both.table.both_right + both.table.only_b) / count,
            accuracy_drop=drop,
            flip_rate=float(np.mean(before.values("prediction") != new.predictions))
            if classifies
            else np.nan,
            score_change=float(np.mean(new.scores.astype(float) - old)),
            paired=both.table,
            metric=before.headline.name,
            value=both.b,
            drop=drop if classifies else before.headline.sign * (both.a - both.b),
            p_value=both.p_value,
            after=new,
        )


@dataclass(frozen=True)
class Changed:
    """A batch under one condition: its inputs and labels, the model's outputs, and the columns of these."""

    name: str
    inputs: Tensor
    labels: Tensor
    outputs: Tensor
    columns: dict[str, Any]


def check_conditions(conditions: Mapping[str, Condition]) -> dict[str, Condition]:
    """Return `conditions`, which must map names to callables that can be served."""
    if (library := sys.modules.get("omegaconf")) and isinstance(conditions, library.DictConfig):
        conditions = library.OmegaConf.to_object(conditions)  # it has taken the dataclasses apart
    if not isinstance(conditions, Mapping) or not conditions:
        raise TypeError(
            f"`conditions` must map names to callables, as in {{'blur': Blur()}}; got {conditions!r}."
        )
    for name, condition in conditions.items():
        if not isinstance(name, str):
            raise TypeError(f"The names of `conditions` must be text, got {name!r}.")
        requests(name, condition)
    return dict(conditions)


def under_conditions(
    model: TaskModel,
    batch: ConditionBatch,
    before: np.ndarray,
    conditions: Mapping[str, Condition],
    space: PixelSpace,
    seed: int,
    batch_size: int | None,
) -> Iterator[Changed]:
    """Yield the batch under each condition. Use it in `observed()`.

    A sample that a condition leaves as it was keeps its prediction from `before`. At a tie, rounding alone
    could flip it.
    """
    if kind_of(batch.inputs) == "images":  # a condition would misread those outside the bounds
        space.check(batch.inputs, "Interventions")
    size = choose_batch_size(batch.inputs, batch_size)
    for name, condition in conditions.items():
        changed = perturb(name, condition, batch, space, seed)
        logits = logits_in_batches(tuned(model, changed, len(changed)), changed, size)
        labels = moved_labels(name, condition, batch, space, seed, model.task)
        columns = answers(model.task, logits, labels)
        if changed.shape == batch.inputs.shape and not model.task.graded:
            same = to_numpy((changed == batch.inputs).flatten(1).all(1))
            columns["prediction"] = np.where(same, before, columns["prediction"])
        yield Changed(name, changed, labels, logits, columns)


def interventions(
    model: Model,
    inputs: Tensor | np.ndarray,
    labels: Classes,
    conditions: Mapping[str, Condition],
    *,
    bounds: Bounds | None = (0.0, 1.0),
    normalize: Normalize | None = None,
    attributes: Mapping[str, Any] | None = None,
    regions: Mapping[str, Region] | None = None,
    ids: Any = None,
    groups: Any = None,
    outputs: Outputs | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> dict[str, Effect]:
    """Return the effect of each condition, by name. Costs a forward pass per condition, and one more.

    Args:
        model: Any callable from a batch of tensors to logits.
        inputs: A batch as the model reads it.
        labels: The true classes.
        conditions: Callables from a batch of pixels, channels first, to the changed batch. One that has a
            parameter named `labels`, `attributes`, `regions`, `ids` or `bounds` is given these too.
        bounds: The valid range of a pixel, or None.
        normalize: The (mean, std) with which pixels became `inputs`.
        attributes: A value per sample, by name.
        regions: Boxes or masks, by name.
        ids: The samples' ids, which seed random conditions. By default the row numbers.
        groups: A value per sample; samples with the same one are not independent.
        outputs: Whether `model` returns `"logits"` or `"probabilities"`. By default this is found out, except
            for a single column from outside torch.
        seed: Seeds random conditions.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.

    Examples:
        >>> import torch
        >>> model = lambda x: x.mean((1, 2, 3)) - 0.5
        >>> dark = {"dark": lambda pixels: pixels / 4}
        >>> interventions(model, torch.ones(2, 1, 4, 4), [1, 1], dark)["dark"].accuracy_drop
        1.0
    """
    conditions = check_conditions(conditions)
    wrapped, space = task_model(model, task, outputs), PixelSpace.of(normalize, bounds)
    with wrapped.observed():
        wrapped, batch = wrapped.accept(inputs)
        truth = wrapped.task.labels(labels, len(batch), "labels")
        names = pa.array(np.arange(len(batch))) if ids is None else as_column(ids, "`ids`")
        columns = {
            name: as_column(values, f"Attribute {name!r}")
            for name, values in ({} if attributes is None else attributes).items()
        }
        for name, column in {"ids": names, **columns}.items():
            check_length(f"`{name}`", len(column), len(batch))
        masks = {
            name: region_mask(r, len(batch), map_shape(batch), name) for name, r in (regions or {}).items()
        }
        size = choose_batch_size(batch, batch_size)
        wrapped = tuned(wrapped, batch, len(batch) * (1 + len(conditions)))
        parts, batches = [], list[dict[str, Any]]()
        for rows in chunks(len(batch), size):
            logits = logits_in_batches(wrapped.rows(rows), batch[rows], size)
            own = wrapped.task.fitted(truth[rows], logits)
            sliced = ({name: values[rows] for name, values in named.items()} for named in (columns, masks))
            parts.append((wrapped.rows(rows), ConditionBatch(batch[rows], own, names[rows], *sliced)))
            batches.append({"label": own} | answers(wrapped.task, logits, own))
        for part, found in zip(parts, batches, strict=True):
            for changed in under_conditions(*part, found["prediction"], conditions, space, seed, size):
                found |= {f"after/{escape(changed.name)}/{name}": v for name, v in changed.columns.items()}
    table = with_groups(ledger_from(wrapped.task.name, *batches), groups)
    effects = {
        name: Effect.between(results_of(table), results_of(table, f"after/{escape(name)}/"), "score")
        for name in conditions
    }
    return Named(effects, "condition", _CAPTION)
