"""Projected gradient descent."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from torch import Tensor

from lightning_xai.functional.attacks.ascent import Worst, random_starts, worst_at_each
from lightning_xai.functional.attacks.audit import auditor
from lightning_xai.functional.attacks.base import Attack, AttackedBatch, Norm, check_epsilons
from lightning_xai.functional.explanation import Classes
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.records.names import check_choice, check_count
from lightning_xai.tasks.base import TaskName
from lightning_xai.tasks.wrapping import task_model


def check_options(steps: int, step_size: float | None, norm: Norm, restarts: int) -> None:
    """Raise `ValueError` for an option that `pgd` cannot work with."""
    check_count("steps", steps)
    check_count("restarts", restarts)
    check_choice("norm", norm, ("inf", "l2"))
    if step_size is not None and not step_size > 0:
        raise ValueError(f"`step_size` must be positive, in pixel units; got {step_size!r}.")


def pgd(
    model: Model,
    inputs: Tensor | np.ndarray,
    labels: Classes,
    epsilons: float | Sequence[float] | None = None,
    *,
    steps: int = 10,
    step_size: float | None = None,
    norm: Norm = "inf",
    random_start: bool = True,
    restarts: int = 1,
    bounds: Bounds | None = (0.0, 1.0),
    normalize: Normalize | None = None,
    subset: int | None = None,
    audit_queries: int | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> Attack:
    """Go up FGSM's loss in small steps, each projected to the budget (Madry et al., 2018).

    A sample is broken by the first input that the model gets wrong, and gets no more steps. FGSM's one step
    is tried first, and what breaks a sample at one epsilon breaks it at the larger ones. So accuracy is never
    above FGSM's and never rises with epsilon. A sample that holds costs `steps` gradients.

    Args:
        model: A module or differentiable function that returns logits or probabilities.
        inputs: A batch as the model reads it.
        labels: The true classes.
        epsilons: Budgets, in pixel units. By default those of `fgsm`.
        steps: Steps per start.
        step_size: In pixel units. By default 2.5 x epsilon / steps.
        norm: `"inf"` bounds each pixel's change, and `"l2"` the Euclidean length of the whole change.
        random_start: Start at a random point within the budget, and not at the input.
        restarts: How many random starts to try.
        bounds: The valid range of a pixel, or None.
        normalize: The (mean, std) with which pixels became `inputs`.
        subset: Attack only so many of the samples, drawn by `seed`. The result is about its `rows`.
        audit_queries: Also check the gradient of each sample that holds, at one more forward pass. Where it
            misleads, search without it, for so many passes.
        seed: Draws the starts. All samples share them, so neither batch size nor order matters.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.

    Examples:
        >>> import torch
        >>> bright = torch.full((1, 1, 2, 2), 0.6)
        >>> pgd(lambda x: x.sum((1, 2, 3)) - 2, bright, [1], [0.15, 0.25], norm="l2").correct.tolist()
        [[True], [False]]
    """
    check_options(steps, step_size, norm, restarts)
    space = PixelSpace.of(normalize, bounds)
    budgets, wrapped = check_epsilons(epsilons, space, norm), task_model(model, task)
    with wrapped.observed():
        batch = AttackedBatch(wrapped, inputs, labels, budgets, space, norm, batch_size, subset, seed)
        like = batch.inputs[0]
        starts = (
            random_starts(like.shape, like.dtype, like.device, norm, restarts, seed)
            if random_start
            else [0 * like]
        )

        def search(worst: Worst, epsilon: float) -> None:
            for way, start in product(batch.task.ways, starts):
                for rows in worst.standing():
                    changed = batch.move(rows, (epsilon * start).expand(len(rows), *start.shape), epsilon)
                    worst.ascend(rows, changed, epsilon, [way * (step_size or 2.5 * epsilon / steps)] * steps)

        return worst_at_each(batch, search, auditor(audit_queries, seed))
