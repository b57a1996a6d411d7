"""Interventions: the same samples before and after a change that should not matter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_xai.functional.explanation import Classes
from lightning_xai.functional.perturbation.perturbing import Condition, ConditionBatch, perturb, requests
from lightning_xai.maskers.regions import Region, region_mask
from lightning_xai.model.batching import choose_batch_size, chunks, logits_in_batches
from lightning_xai.model.classifier import Classifier, Model
from lightning_xai.model.outputs import (
    Outputs,
    check_classes,
    count_classes,
    per_sample_classes,
    predict,
    target_score,
)
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace, map_shape
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records.columns import as_column, check_length, to_numpy
from lightning_xai.records.pairing import PairedTable, paired_errors


@dataclass(frozen=True)
class Answers:
    """Each sample's prediction, and the probability that the model gave to its true class."""

    predictions: np.ndarray
    scores: np.ndarray

    @staticmethod
    def of(logits: Tensor, labels: Tensor) -> "Answers":
        """Read it from logits."""
        check_classes(labels, count_classes(logits), "labels")
        scores = target_score(logits, labels.to(logits.device), "probability")
        return Answers(to_numpy(predict(logits)), to_numpy(scores.float()))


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


def check_pixels(inputs: Tensor, space: PixelSpace) -> None:
    """Refuse images that are outside the bounds, which a condition would misread. Tables have no pixels."""
    if inputs.ndim >= 4:
        space.check(inputs, "Interventions")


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
    outputs: Outputs = "logits",
    seed: int = 0,
    batch_size: int | None = None,
) -> dict[str, Effect]:
    """Return the effect of each condition, by name. Costs a forward pass per condition, and one more.

    Args:
        model: Any callable from a batch of tensors to logits.
        inputs: A batch as the model reads it.
        labels: The true classes.
        conditions: Callables from a batch of pixels to the changed batch. One that has a parameter named
            `labels`, `attributes`, `regions`, `ids` or `bounds` is given these too.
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
        >>> model = lambda x: x.mean((1, 2, 3)) - 0.5
        >>> dark = {"dark": lambda pixels: pixels / 4}
        >>> interventions(model, torch.ones(2, 1, 4, 4), [1, 1], dark)["dark"].accuracy_drop
        1.0
    """
    check_conditions(conditions)
    classifier, space = Classifier.of(model, outputs), PixelSpace.of(normalize, bounds)
    with classifier.observed():
        batch = classifier.place(inputs)
        check_pixels(batch, space)
        truth = per_sample_classes(labels, len(batch), "labels")
        names = pa.array(np.arange(len(batch))) if ids is None else as_column(ids, "`ids`")
        columns = {
            name: as_column(values, f"Attribute {name!r}") for name, values in (attributes or {}).items()
        }
        for name, column in {"ids": names, **columns}.items():
            check_length(f"`{name}`", len(column), len(batch))
        masks = {
            name: region_mask(r, len(batch), map_shape(batch), name) for name, r in (regions or {}).items()
        }
        size = choose_batch_size(batch, batch_size)
        classifier = tuned(classifier, batch, len(batch) * (1 + len(conditions)))
        parts = [
            ConditionBatch(
                batch[rows],
                truth[rows],
                names[rows],
                {name: column[rows] for name, column in columns.items()},
                {name: mask[rows] for name, mask in masks.items()},
            )
            for rows in chunks(len(batch), size)
        ]
        before = Answers.of(logits_in_batches(classifier, batch, size), truth)
        effects = {}
        for name, condition in conditions.items():
            logits = torch.cat([classifier(perturb(name, condition, part, space, seed)) for part in parts])
            effects[name] = Effect.between(before, Answers.of(logits, truth), truth.numpy(), groups)
        return effects
