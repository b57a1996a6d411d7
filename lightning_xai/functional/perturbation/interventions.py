"""Interventions: the same samples before and after a change that should not matter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from lightning_xai.functional.explanation import Classes
from lightning_xai.functional.perturbation.perturbing import Condition, ConditionBatch, perturb, requests
from lightning_xai.maskers.regions import Region, region_mask
from lightning_xai.model.batching import choose_batch_size, chunks, logits_in_batches
from lightning_xai.model.inputs import kind_of, map_shape
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records.columns import as_column, check_length, to_numpy
from lightning_xai.records.pairing import PairedTable, paired_errors
from lightning_xai.tasks.base import Task, TaskModel
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.task import classifier


@dataclass(frozen=True)
class Answers:
    """Each sample's prediction, and the probability that the model gave to its true class."""

    predictions: np.ndarray
    scores: np.ndarray

    @staticmethod
    def of(task: Task, logits: Tensor, labels: Tensor) -> "Answers":
        """Read it from logits."""
        task.check_labels(labels, logits)
        scores = task.score(logits, labels.to(logits.device), "probability")
        return Answers(to_numpy(task.predict(logits)), to_numpy(scores.float()))

    @staticmethod
    def joined(parts: Sequence["Answers"]) -> "Answers":
        """Return those of several batches in one."""
        return Answers(*(np.concatenate([getattr(one, name) for one in parts]) for name in vars(parts[0])))


@dataclass(frozen=True)
class Effect:
    """What one condition did.

    Attributes:
        accuracy: After the change.
        accuracy_drop: Accuracy before, less accuracy after.
        flip_rate: The share of predictions that changed.
        score_change: The mean probability of the true class after, less that before.
        paired: The four-cell table, in which `a` is before and `b` is after.
        after: The per-sample results after the change.
    """

    accuracy: float
    accuracy_drop: float
    flip_rate: float
    score_change: float
    paired: PairedTable
    after: Answers = field(repr=False)

    @staticmethod
    def between(before: Answers, after: Answers, labels: np.ndarray, groups: Any = None) -> "Effect":
        """Compare the outcomes on the same samples."""
        paired = paired_errors(before.predictions == labels, after.predictions == labels, groups=groups)
        return Effect(
            accuracy=(paired.both_right + paired.only_b) / len(labels),
            accuracy_drop=(paired.only_a - paired.only_b) / len(labels),
            flip_rate=float(np.mean(before.predictions != after.predictions)),
            score_change=float(np.mean(after.scores.astype(float) - before.scores)),
            paired=paired,
            after=after,
        )


def check_conditions(conditions: Mapping[str, Condition]) -> None:
    """Raise unless `conditions` maps names to callables that can be served."""
    if not isinstance(conditions, Mapping) or not conditions:
        raise TypeError(
            f"`conditions` must map names to callables, as in {{'blur': Blur()}}; got {conditions!r}."
        )
    for name, condition in conditions.items():
        if not isinstance(name, str):
            raise TypeError(f"The names of `conditions` must be text, got {name!r}.")
        requests(name, condition)


def under_conditions(
    model: TaskModel,
    batch: ConditionBatch,
    before: np.ndarray,
    conditions: Mapping[str, Condition],
    space: PixelSpace,
    seed: int,
    batch_size: int | None,
) -> Iterator[tuple[str, Tensor, Answers]]:
    """Yield each condition's name, the changed inputs, and the model's answers. Use it in `observed()`.

    A sample that a condition leaves as it was keeps its prediction from `before`. At a tie, rounding alone
    could flip it.
    """
    if kind_of(batch.inputs) == "images":  # a condition would misread those outside the bounds
        space.check(batch.inputs, "Interventions")
    size = choose_batch_size(batch.inputs, batch_size)
    for name, condition in conditions.items():
        changed = perturb(name, condition, batch, space, seed)
        logits = logits_in_batches(tuned(model, changed, len(changed)), changed, size)
        after = Answers.of(model.task, logits, batch.labels)
        if changed.shape == batch.inputs.shape:
            same = to_numpy((changed == batch.inputs).flatten(1).all(1))
            after = replace(after, predictions=np.where(same, before, after.predictions))
        yield name, changed, after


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
    batch_size: int | None = None,
) -> dict[str, Effect]:
    """Return the effect of each condition, by name. Costs a forward pass per condition, and one more.

    Args:
        model: Any callable from a batch of tensors to logits.
        inputs: A batch as the model reads it.
        labels: The true classes.
        conditions: Callables from a batch of pixels, channels first, to the changed batch. One that has a
            parameter named `labels`, `attributes`, `regions`, `ids` or `bounds` is given these too.
        bounds: As in `fgsm`.
        normalize: As in `fgsm`.
        attributes: A value per sample, by name.
        regions: Boxes or masks, by name.
        ids: The samples' ids, which seed random conditions. By default the row numbers.
        groups: As in `paired_errors`.
        outputs: As in `occlusion`.
        seed: Seeds random conditions.
        batch_size: As in `saliency`.

    Example:
        >>> import torch
        >>> model = lambda x: x.mean((1, 2, 3)) - 0.5
        >>> dark = {"dark": lambda pixels: pixels / 4}
        >>> interventions(model, torch.ones(2, 1, 4, 4), [1, 1], dark)["dark"].accuracy_drop
        1.0
    """
    check_conditions(conditions)
    wrapped, space = classifier(model, outputs), PixelSpace.of(normalize, bounds)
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
        before = Answers.of(wrapped.task, logits_in_batches(wrapped, batch, size), truth)
        answers: dict[str, list[Answers]] = {name: [] for name in conditions}
        for rows in chunks(len(batch), size):
            part = ConditionBatch(
                batch[rows],
                truth[rows],
                names[rows],
                {name: column[rows] for name, column in columns.items()},
                {name: mask[rows] for name, mask in masks.items()},
            )
            asked = under_conditions(wrapped, part, before.predictions[rows], conditions, space, seed, size)
            for name, _, after in asked:
                answers[name].append(after)
    return {
        name: Effect.between(before, Answers.joined(parts), truth.numpy(), groups)
        for name, parts in answers.items()
    }
