"""Whether a gradient attack can be believed (Athalye, Carlini and Wagner, 2018)."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.attacks.base import AttackedBatch, Audit, Auditor, Norm
from lightning_xai.functional.explanation import Classes
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.records.names import check_count
from lightning_xai.tasks.wrapping import task_model

_SCALES = (1 / 8, 1, 1 / 64, 1 / 1024)  # of epsilon; half precision needs 1, and a curved model the last
_MEASURABLE = (1e-3, 2e-2)  # of the pixels' range, for an epsilon whose effect is lost in rounding
_TOLERANCE, _BISECTIONS = 10, 8


def check_gradients(batch: AttackedBatch, held: Tensor, epsilon: float, queries: int, seed: int) -> Audit:
    """Audit the samples of a batch that have `held`. An honest gradient costs one forward pass."""
    longer = [share * batch.span for share in _MEASURABLE if share * batch.span > epsilon]
    misleading = held.clone()
    rows = batch.everyone[held] if held.is_cpu else batch.everyone  # on a device, picking them costs a wait
    for step in (*(scale * epsilon for scale in _SCALES), *longer):
        if len(rows):
            misleading[rows] &= ~_holds(batch, rows, step)
            rows = batch.everyone[misleading] if batch.read(misleading.any()) else rows[:0]
    broken = (
        _search(batch, rows, epsilon, queries, seed)
        if len(rows) and queries and not batch.task.graded
        else rows[:0]
    )
    return Audit(misleading, torch.zeros_like(held).index_fill(0, broken, True))


def _holds(batch: AttackedBatch, rows: Tensor, step: float) -> Tensor:
    found = batch.ask(rows, lambda part: batch.one_step(rows[part], step))[1] - batch.loss[rows]
    promised = step * batch.slope[rows]
    blocked = (promised == 0) & (found.abs() < 1e-4)  # the bounds leave it nowhere to go
    return blocked | ((found > promised / _TOLERANCE) & (found < promised * _TOLERANCE))


def _search(batch: AttackedBatch, rows: Tensor, epsilon: float, queries: int, seed: int) -> Tensor:
    """From random signs, keep each flip of a block of them that raises the loss. Return who broke."""
    generator, size = np.random.default_rng(seed), batch.inputs[0].numel()
    signs = batch.inputs.new_tensor(generator.choice([-1, 1], size)).repeat(len(rows), 1)
    best, broken = torch.full_like(batch.loss[rows], -torch.inf), []
    for query in range(queries):
        length = max(size >> (1 + 6 * query // queries), 1)
        start, trial = int(generator.integers(size - length + 1)), signs.clone()
        trial[:, start : start + length] *= -1
        changed = batch.move(rows, epsilon * trial.view(-1, *batch.inputs.shape[1:]), epsilon)
        predicted, loss = batch.ask(rows, changed.__getitem__)
        signs, best = torch.where((loss > best)[:, None], trial, signs), torch.maximum(loss, best)
        held = predicted == batch.labels[rows]
        broken.append(rows[~held])
        rows, signs, best = rows[held], signs[held], best[held]
        if not len(rows):
            break
    return torch.cat(broken)


def auditor(queries: int | None, seed: int) -> Auditor | None:
    """Return the audit that `audit_queries` asks for."""
    if queries is None:
        return None
    check_count("audit_queries", queries, 0)
    return partial(check_gradients, queries=queries, seed=seed)


def smallest_epsilon(
    model: Model,
    inputs: Tensor | np.ndarray,
    labels: Classes,
    *,
    norm: Norm = "inf",
    bounds: Bounds | None = (0.0, 1.0),
    normalize: Normalize | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Return the shortest step along the gradient that was found to make each prediction wrong, within 4%.

    It is 0 for a sample that is wrong already, and infinite where even a step across the whole range of the
    pixels is not enough. Costs a gradient and nine forward passes per sample.

    Args:
        model: A module or differentiable function that returns logits or probabilities.
        inputs: A batch as the model reads it.
        labels: The true classes.
        norm: `"inf"` measures a step by its largest change of a pixel, and `"l2"` by its Euclidean length.
        bounds: The valid range of a pixel, or None.
        normalize: The (mean, std) with which pixels became `inputs`.
        batch_size: Samples per call of the model; by default chosen for the device.
    """
    space, wrapped = PixelSpace.of(normalize, bounds), task_model(model)
    with wrapped.observed():
        batch = AttackedBatch(wrapped, inputs, labels, (0.0,), space, norm, batch_size)
        pixels = space.to_pixels(batch.inputs).flatten(1)
        span = (
            pixels.amax(1) - pixels.amin(1)
            if bounds is None or np.isinf(bounds).any()
            else pixels.new_tensor(bounds[1] - bounds[0])
        )
        high = (span * (pixels.shape[1] ** 0.5 if norm == "l2" else 1)).expand(len(pixels))
        low, found = high * 1e-4, torch.full_like(high, torch.inf)
        for turn in range(_BISECTIONS + 1):
            step = (low * high).sqrt() if turn < _BISECTIONS else high
            changed = batch.one_step(batch.everyone, step.view(-1, *[1] * (batch.inputs.ndim - 1)))
            wrong = batch.ask(batch.everyone, changed.__getitem__)[0] != batch.labels
            low, high, found = low.where(wrong, step), step.where(wrong, high), step.where(wrong, found)
        return found.masked_fill(batch.clean != batch.labels, 0)
