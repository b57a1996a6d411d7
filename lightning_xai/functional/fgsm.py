"""The fast gradient sign method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.explanation import Classes, explain_in_batches
from lightning_xai.model.classifier import Classifier, Model
from lightning_xai.model.gradients import input_gradient
from lightning_xai.model.outputs import (
    check_classes,
    count_classes,
    margin_loss,
    per_sample_classes,
    predict,
    widen,
)
from lightning_xai.model.pixels import Bounds, Normalize, PixelSpace
from lightning_xai.records.columns import to_numpy

DEFAULT_EPSILONS = (1 / 255, 2 / 255, 4 / 255, 8 / 255)


@dataclass(frozen=True)
class Attack:
    """What an attack did to each sample.

    Attributes:
        epsilons: The budgets, in the order given.
        correct: (epsilons, N): right before the attack and after it. A sample without a gradient was not
            attacked, so it is not shown to be robust and is False at every epsilon above 0.
        predictions: (epsilons, N): the predictions on the adversarial inputs.
        clean_correct: (N,): right before the attack.
        no_gradient: (N,): the gradient was all zero or not finite.
    """

    epsilons: tuple[float, ...]
    correct: Tensor
    predictions: Tensor
    clean_correct: Tensor
    no_gradient: Tensor
    _inputs: Tensor = field(repr=False)
    _signs: Tensor = field(repr=False)
    _space: PixelSpace = field(repr=False)

    @property
    def accuracy(self) -> Tensor:
        """The robust accuracy at each epsilon."""
        return self.correct.cpu().double().mean(1)

    def adversarial(self, rows: slice | Sequence[int] = slice(None)) -> Tensor:
        """Return the inputs that the model was asked about, (epsilons, rows, ...), in at least float32."""
        inputs, signs = self._inputs[rows], self._signs[rows]
        return torch.stack([_step(inputs, signs, epsilon, self._space) for epsilon in self.epsilons])


def check_epsilons(epsilons: float | Sequence[float], space: PixelSpace) -> tuple[float, ...]:
    """Return the budgets as floats, having checked that they are in pixel units."""
    array = to_numpy(epsilons).reshape(-1)
    if array.dtype.kind not in "iuf" or not len(array) or not all(0 <= e < math.inf for e in array):
        raise ValueError(f"`epsilons` must be numbers of at least 0, such as [0.01, 0.03]; got {epsilons!r}.")
    if array.max() > space.high - space.low:
        raise ValueError(
            f"`epsilons` are in pixel units, and {array.max():g} exceeds the whole range of "
            f"bounds=({space.low:g}, {space.high:g}). Did you mean {array.max():g} / 255?"
        )
    return tuple(map(float, array))


def fgsm(
    model: Model,
    inputs: Tensor | np.ndarray,
    labels: Classes,
    epsilons: float | Sequence[float] = DEFAULT_EPSILONS,
    *,
    bounds: Bounds | None = (0.0, 1.0),
    normalize: Normalize | None = None,
    batch_size: int | None = None,
) -> Attack:
    """Move each pixel by epsilon up the loss gradient (Goodfellow, Shlens and Szegedy, 2015), and ask again.

    The loss is logsumexp(other logits) - (true logit). Its gradient has the sign of the cross-entropy's, but
    does not vanish for a confident model. Costs one forward and backward pass, and a forward per epsilon.

    Args:
        model: A module or differentiable function that returns logits or probabilities.
        inputs: A batch as the model reads it.
        labels: The true classes.
        epsilons: L-infinity budgets, in pixel units.
        bounds: The valid range of a pixel, or None.
        normalize: The (mean, std) with which pixels became `inputs`.
        batch_size: As in `saliency`.

    Raises:
        ValueError: If the pixels lie outside `bounds`.

    Example:
        >>> bright = torch.full((1, 1, 2, 2), 0.6)
        >>> fgsm(lambda x: x.sum((1, 2, 3)) - 2, bright, [1], [0.05, 0.2]).correct.tolist()
        [[True], [False]]
    """
    space = PixelSpace.of(normalize, bounds)
    budgets = check_epsilons(epsilons, space)

    def attack(model: Classifier, batch: Tensor, classes: Tensor | None) -> list[Tensor]:
        assert classes is not None

        def loss(logits: Tensor) -> Tensor:
            check_classes(classes, count_classes(logits), "labels")
            return margin_loss(logits, classes.to(logits.device, copy=True))

        logits, gradient = input_gradient(model, batch, loss)
        signs = gradient.nan_to_num().sign().to(torch.int8)
        clean = predict(logits)
        after = [predict(model(_step(batch, signs, e, space))) if e else clean for e in budgets]
        lost = ~signs.flatten(1).any(1) | gradient.isnan().flatten(1).any(1)
        return [signs, clean, torch.stack(after, 1), lost]

    classifier = Classifier.of(model)
    with classifier.observed():
        batch = classifier.place(inputs)
        space.check(batch, "FGSM")
        _check_resolution(classifier, batch, budgets, space)
        batch = widen(batch)
        if classifier is not model:
            classifier = classifier.detect_outputs(batch)
        truth = per_sample_classes(labels, len(batch), "labels")
        signs, clean, after, lost = explain_in_batches(classifier, batch, truth, batch_size, attack)
        truth = truth.to(clean.device)
        unproven = torch.tensor(budgets, device=clean.device).gt(0)[:, None] & lost
        correct = (truth == after.T) & (clean == truth) & ~unproven
        return Attack(budgets, correct, after.T, clean == truth, lost, batch, signs, space)


def _step(inputs: Tensor, signs: Tensor, epsilon: float, space: PixelSpace) -> Tensor:
    mean, std = space.statistics(inputs)
    # An input that rounding left just outside the bounds stays where it is.
    low, high = inputs.clamp(max=(space.low - mean) / std), inputs.clamp(min=(space.high - mean) / std)
    return (inputs + signs * (epsilon / std)).clamp_(low, high)


def _check_resolution(model: Classifier, inputs: Tensor, budgets: Sequence[float], space: PixelSpace) -> None:
    weight = model.weight
    if weight is None or weight.element_size() > 2 or not any(budgets):
        return
    spacing = torch.finfo(weight.dtype).eps * 2.0 ** float(inputs.abs().max().float().log2().ceil() - 1)
    smallest = min(filter(None, budgets))
    if smallest / max(space.std) <= spacing / 2:
        raise ValueError(
            f"A step of epsilon={smallest:g} would round to nothing in the model's {weight.dtype} inputs. "
            "Use a larger epsilon, or mixed or full precision."
        )
