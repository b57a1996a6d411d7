"""Projected gradient descent."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.attacks.audit import auditor
from lightning_xai.functional.attacks.base import Attack, AttackedBatch, Norm, check_epsilons
from lightning_xai.functional.explanation import Classes
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.records.names import check_choice, check_count
from lightning_xai.tasks.classification.task import classifier

_VALUES_AT_ONCE = 2**24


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
        batch_size: As in `saliency`.

    Example:
        >>> bright = torch.full((1, 1, 2, 2), 0.6)
        >>> pgd(lambda x: x.sum((1, 2, 3)) - 2, bright, [1], [0.15, 0.25], norm="l2").correct.tolist()
        [[True], [False]]
    """
    check_options(steps, step_size, norm, restarts)
    space = PixelSpace.of(normalize, bounds)
    budgets, wrapped = check_epsilons(epsilons, space, norm), classifier(model)
    with wrapped.observed():
        batch = AttackedBatch(wrapped, inputs, labels, budgets, space, norm, batch_size)
        like = batch.inputs[0]
        starts = (
            _starts(like.shape, like.dtype, like.device, norm, restarts, seed) if random_start else [0 * like]
        )
        worst, predicted, found = batch.inputs.clone(), batch.clean.clone(), {}

        def note(rows: Tensor, changed: Tensor, predictions: Tensor) -> Tensor:
            """Keep the inputs of the samples that stood until now, and return which still do."""
            stood = predicted[rows] == batch.labels[rows]
            worst[rows] = changed.where(stood.view(-1, *[1] * like.ndim), worst[rows])
            predicted[rows] = predictions.where(stood, predicted[rows])
            return stood & (predictions == batch.labels[rows])

        def standing() -> Sequence[Tensor]:
            rows = batch.everyone[predicted == batch.labels]
            return rows.split(max(_VALUES_AT_ONCE // like.numel(), 1)) if len(rows) else ()

        def judge(rows: Tensor, changed: Tensor) -> None:
            note(rows, changed, batch.ask(rows, changed.__getitem__)[0])

        for epsilon in sorted(set(budgets)):
            for rows in standing() if epsilon else ():
                judge(rows, batch.one_step(rows, epsilon))
            for rows, start in ((rows, start) for start in starts if epsilon for rows in standing()):
                changed = batch.move(rows, (epsilon * start).expand(len(rows), *start.shape), epsilon)
                for number in range(steps):
                    predictions, direction, _, _ = batch.ascent(rows, changed)
                    held = note(rows, changed, predictions)
                    if like.is_cpu or number % 2:  # on a device, dropping the broken ones costs a wait
                        if not len(kept := held.nonzero()[:, 0]):
                            break
                        rows, changed, direction = rows[kept], changed[kept], direction[kept]
                    step = direction.to(changed.dtype) * (step_size or 2.5 * epsilon / steps)
                    changed = batch.move(rows, batch.change(rows, changed) + step, epsilon)
                else:
                    judge(rows, changed)
            found[epsilon] = worst.clone(), predicted.clone()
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
