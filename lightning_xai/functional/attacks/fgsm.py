"""The fast gradient sign method."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.attacks.audit import auditor
from lightning_xai.functional.attacks.base import Attack, AttackedBatch, broadcastable, check_epsilons
from lightning_xai.functional.explanation import Classes
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.tasks.base import TaskName
from lightning_xai.tasks.wrapping import task_model


def fgsm(
    model: Model,
    inputs: Tensor | np.ndarray,
    labels: Classes,
    epsilons: float | Sequence[float] | None = None,
    *,
    bounds: Bounds | None = (0.0, 1.0),
    normalize: Normalize | None = None,
    subset: int | None = None,
    audit_queries: int | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> Attack:
    """Move each pixel by epsilon up the loss gradient (Goodfellow, Shlens and Szegedy, 2015), and ask again.

    The loss is logsumexp(other logits) - (true logit). Its gradient has the sign of the cross-entropy's, but
    does not vanish for a confident model. Costs one forward and backward pass, and a forward per epsilon.

    Args:
        model: A module or differentiable function that returns logits or probabilities.
        inputs: A batch as the model reads it.
        labels: The true classes.
        epsilons: L-infinity budgets, in pixel units. By default 1, 2, 4 and 8 of 255 parts of `bounds`.
        bounds: The valid range of a pixel, or None.
        normalize: The (mean, std) with which pixels became `inputs`.
        subset: Attack only so many of the samples, drawn by `seed`. The result is about its `rows`.
        audit_queries: Also check the gradient of each sample that holds, at one more forward pass. Where it
            misleads, search without it, for so many passes.
        seed: Seeds the subset and that search.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.

    Raises:
        ValueError: If the pixels lie outside `bounds`.

    Examples:
        >>> bright = torch.full((1, 1, 2, 2), 0.6)
        >>> fgsm(lambda x: x.sum((1, 2, 3)) - 2, bright, [1], [0.05, 0.2]).correct.tolist()
        [[True], [False]]
    """
    space = PixelSpace.of(normalize, bounds)
    budgets, wrapped = check_epsilons(epsilons, space), task_model(model, task)
    with wrapped.observed():
        batch = AttackedBatch(wrapped, inputs, labels, budgets, space, "inf", batch_size, subset, seed)
        after, steps = zip(*(_best_step(batch, epsilon) for epsilon in budgets), strict=True)
        return batch.verdict(
            torch.stack(after),
            lambda rows: torch.stack([batch.one_step(rows, step[rows]) for step in steps]),
            auditor(audit_queries, seed),
        )


def _best_step(batch: AttackedBatch, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the worst predictions, and each sample's step: either way, or none if both are of help."""
    predicted, steps = batch.clean, broadcastable(batch.inputs.new_zeros(len(batch.inputs)), batch.inputs)
    for step in (way * epsilon for way in batch.task.ways if epsilon):
        found = batch.ask(batch.everyone, partial(batch.one_step, epsilon=step))[0]
        worse = batch.task.error(found, batch.labels) >= batch.task.error(predicted, batch.labels)
        worse |= not batch.task.graded
        predicted = found.where(broadcastable(worse, found), predicted)
        steps = steps.masked_fill(broadcastable(worse, steps), step)
    return predicted, steps
