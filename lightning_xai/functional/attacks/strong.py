"""An attack with nothing to tune, which spends its steps on the samples that are about to break."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.attacks.ascent import Worst, random_starts, worst_at_each
from lightning_xai.functional.attacks.audit import auditor
from lightning_xai.functional.attacks.base import Attack, AttackedBatch, Norm, check_epsilons
from lightning_xai.functional.explanation import Classes
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.records.names import check_choice
from lightning_xai.tasks.base import TaskName
from lightning_xai.tasks.wrapping import task_model

_RIVALS, _MOMENTUM = 9, 0.5
_PLAIN_STEPS, _GRADED_STEPS = 10, 50
# The steps of a first trial of each rival. Then each round's steps, and the share of the way to a rival that
# an earlier one must have gone. In L2 a short trial says less.
_SCHEDULES = {"inf": (3, ((15, 0.65), (60, 0.93))), "l2": (5, ((15, 0.5), (60, 0.85)))}


def strong_attack(
    model: Model,
    inputs: Tensor | np.ndarray,
    labels: Classes,
    epsilons: float | Sequence[float] | None = None,
    *,
    norm: Norm = "inf",
    bounds: Bounds | None = (0.0, 1.0),
    normalize: Normalize | None = None,
    subset: int | None = None,
    audit_queries: int | None = 100,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> Attack:
    """Find about the robust accuracy that AutoAttack does (Croce and Hein, 2020), in far fewer steps.

    After FGSM's step and a short ascent of its loss, each sample that holds is pushed towards each of its
    nine nearest wrong classes in turn. Where that comes close, it is tried again for longer, from random
    starts. Each ascent has momentum, and steps that fall from 2 x epsilon by a cosine. Other tasks have no
    such classes, and get a longer ascent of their loss.

    Args:
        model: A module or differentiable function that returns logits or probabilities.
        inputs: A batch as the model reads it.
        labels: The true classes.
        epsilons: Budgets, in pixel units. By default those of `fgsm`.
        norm: `"inf"` bounds each pixel's change, and `"l2"` the Euclidean length of the whole change.
        bounds: The valid range of a pixel, or None.
        normalize: The (mean, std) with which pixels became `inputs`.
        subset: Attack only so many of the samples, drawn by `seed`. The result is about its `rows`.
        audit_queries: How many forward passes to search without gradients, for a sample that holds and whose
            gradient misleads. None switches this audit off.
        seed: Draws the starts. All samples share them, so neither batch size nor order matters.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.

    Examples:
        >>> bright = torch.full((1, 1, 2, 2), 0.6)
        >>> strong_attack(lambda x: x.sum((1, 2, 3)) - 2, bright, [1], [0.05, 0.2]).accuracy.tolist()
        [1.0, 0.0]
    """
    check_choice("norm", norm, ("inf", "l2"))
    space = PixelSpace.of(normalize, bounds)
    budgets, wrapped = check_epsilons(epsilons, space, norm), task_model(model, task)
    with wrapped.observed():
        batch = AttackedBatch(wrapped, inputs, labels, budgets, space, norm, batch_size, subset, seed)
        return worst_at_each(batch, _Search(batch, norm, seed), auditor(audit_queries, seed))


class _Search:
    """The attack at one budget. Each sample's course depends on that sample alone."""

    def __init__(self, batch: AttackedBatch, norm: Norm, seed: int) -> None:
        self._batch, like = batch, batch.inputs[0]
        self._trial, self._rounds = _SCHEDULES[norm]
        self._starts = random_starts(like.shape, like.dtype, like.device, norm, len(self._rounds) + 1, seed)

    def __call__(self, worst: Worst, epsilon: float) -> None:
        batch = self._batch
        for way in batch.task.ways:
            self._ascend(worst, epsilon, _PLAIN_STEPS, self._starts[0], way=way)
            if batch.task.graded:
                self._ascend(worst, epsilon, _GRADED_STEPS, self._starts[1], way=way)
        if batch.task.graded:
            return
        rivals, leads = batch.rivals(_RIVALS)
        reached = torch.stack(
            [self._ascend(worst, epsilon, self._trial, 0 * self._starts[0], one) for one in rivals.T], 1
        )
        for (steps, least), start in zip(self._rounds, self._starts[1:], strict=True):
            # A sample's closest rival is always worth the first round, in case the trial was stuck.
            progress, order = (
                (1 - reached / leads).nan_to_num(0, 0, 0).sort(dim=1, descending=True, stable=True)
            )
            hopeful = progress >= least
            hopeful[:, 0] |= steps == self._rounds[0][0]
            for places, among in zip(order.T, hopeful.T, strict=True):
                found = self._ascend(worst, epsilon, steps, start, rivals[batch.everyone, places], among)
                reached[batch.everyone, places] = reached[batch.everyone, places].maximum(found)

    def _ascend(
        self,
        worst: Worst,
        epsilon: float,
        steps: int,
        start: Tensor,
        rivals: Tensor | None = None,
        among: Tensor | bool = True,
        way: int = 1,
    ) -> Tensor:
        """Ascend from a start within a budget of 1. Return the highest loss of each sample of the batch."""
        batch, highest = self._batch, torch.full_like(self._batch.loss, -torch.inf)
        sizes = [way * epsilon * (1 + math.cos(math.pi * step / steps)) for step in range(steps)]
        for rows in worst.standing(among):
            changed = batch.move(rows, (epsilon * start).expand(len(rows), *start.shape), epsilon)
            highest = highest.maximum(worst.ascend(rows, changed, epsilon, sizes, _MOMENTUM, rivals))
        return highest
