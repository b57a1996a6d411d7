"""Projected gradient descent."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.attacks.ascent import Worst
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
    audit_queries: int | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> Attack:
    """Climb FGSM's loss in small steps, each projected to the budget (Madry et al., 2018).

    A sample is broken by the first input that the model gets wrong, and gets no more steps. FGSM's one step
    is tried first, and what breaks a sample at one epsilon breaks it at the larger ones. So accuracy is never
    above FGSM's and never rises with epsilon. A sample that holds costs `steps` gradients.

    Args:
        model: As in `fgsm`.
        inputs: As in `fgsm`.
        labels: As in `fgsm`.
        epsilons: Budgets, in pixel units. By default those of `fgsm`.
        steps: Steps per start.
        step_size: In pixel units. By default 2.5 x epsilon / steps.
        norm: `"inf"` bounds each pixel's change, and `"l2"` the Euclidean length of the whole change.
        random_start: Start at a random point within the budget, and not at the input.
        restarts: How many random starts to try.
        bounds: As in `fgsm`.
        normalize: As in `fgsm`.
        audit_queries: As in `fgsm`.
        seed: Draws the starts. All samples share them, so neither batch size nor order matters.
        task: As in `saliency`.
        batch_size: As in `saliency`.

    Example:
        >>> bright = torch.full((1, 1, 2, 2), 0.6)
        >>> pgd(lambda x: x.sum((1, 2, 3)) - 2, bright, [1], [0.15, 0.25], norm="l2").correct.tolist()
        [[True], [False]]
    """
    check_options(steps, step_size, norm, restarts)
    space = PixelSpace.of(normalize, bounds)
    budgets, wrapped = check_epsilons(epsilons, space, norm), task_model(model, task)
    with wrapped.observed():
        batch = AttackedBatch(wrapped, inputs, labels, budgets, space, norm, batch_size)
        like = batch.inputs[0]
        starts = (
            _starts(like.shape, like.dtype, like.device, norm, restarts, seed) if random_start else [0 * like]
        )
        worst, found = Worst(batch), {}
        for epsilon in sorted(set(budgets)):
            for way in batch.task.ways if epsilon else ():
                for rows in worst.standing():
                    worst.judge(rows, batch.one_step(rows, way * epsilon))
                for rows, start in ((rows, start) for start in starts for rows in worst.standing()):
                    changed = batch.move(rows, (epsilon * start).expand(len(rows), *start.shape), epsilon)
                    worst.ascend(rows, changed, epsilon, [way * (step_size or 2.5 * epsilon / steps)] * steps)
            found[epsilon] = worst.inputs.clone(), worst.predicted.clone()
        return batch.verdict(
            torch.stack([found[epsilon][1] for epsilon in budgets]),
            lambda rows: torch.stack([found[epsilon][0][rows] for epsilon in budgets]),
            auditor(audit_queries, seed),
        )


@lru_cache(maxsize=1)
def _starts(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, norm: Norm, count: int, seed: int
) -> list[Tensor]:
    """Return changes within a budget of 1, drawn on the CPU to be alike on any device."""
    generator = torch.Generator().manual_seed(seed)

    def draw() -> Tensor:
        if norm == "inf":
            return 2 * torch.rand(shape, generator=generator) - 1
        noise = torch.randn(shape, generator=generator)
        return noise / noise.norm() * torch.rand((), generator=generator)

    return [draw().to(device, dtype) for _ in range(count)]
