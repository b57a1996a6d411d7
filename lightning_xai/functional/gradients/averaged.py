"""Gradients averaged over many inputs near a sample: Integrated Gradients and SmoothGrad."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.explanation import Explanation, Target
from lightning_xai.maskers.fills import Fill, fill_for
from lightning_xai.model.batching import choose_batch_size, in_batches, logits_in_batches
from lightning_xai.model.gradients import input_gradient
from lightning_xai.model.inputs import kind_of, widen
from lightning_xai.model.isolation import reseed
from lightning_xai.model.predictor import Model
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records.names import check_count
from lightning_xai.tasks.base import TaskModel, TaskName
from lightning_xai.tasks.targets import with_target
from lightning_xai.tasks.wrapping import task_model


@dataclass(frozen=True)
class IntegratedExplanation(Explanation):
    """Signed maps, summed over the channels.

    Attributes:
        difference: (N,): the target's logit for the input, less that for the baseline.
        completeness_error: (N,): the sum of the map, less `difference`. It shrinks with more steps.
    """

    difference: Tensor
    completeness_error: Tensor
    signed = True


class _Averager:
    """Sums, for each sample, something of the gradients at several inputs of its own."""

    def __init__(
        self,
        model: TaskModel,
        inputs: Tensor | np.ndarray,
        target: Target | None,
        count: int,
        batch_size: int | None,
    ) -> None:
        model, batch = model.accept(inputs)
        model = model.for_floats(batch)
        self.inputs, self._count, self._size = widen(batch), count, choose_batch_size(batch, batch_size)
        self._model = tuned(model, self.inputs, 2 * count * len(batch))
        self.logits = self.ask(self.inputs)
        self.target = model.task.target(
            None if target is None else model.task.targets(target, len(batch)), self.logits
        )

    def ask(self, inputs: Tensor) -> Tensor:
        return logits_in_batches(self._model, inputs, self._size)

    def total(
        self, point: Callable[[Tensor, Tensor], Tensor], term: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return the sum over i of `term(i, gradient at point(sample, i))`."""
        total = torch.zeros_like(self.inputs)

        def work(rows: slice) -> None:
            flat = torch.arange(rows.start, rows.stop, device=total.device)
            sample, index = flat // self._count, flat % self._count
            _, gradient = input_gradient(
                self._model.rows(sample),
                point(sample, index),
                lambda logits: self._model.task.score(logits, self.target[sample]),
            )
            total.index_add_(0, sample, term(index, gradient).contiguous())

        in_batches(work, len(total) * self._count, self._size)
        return total


def integrated_gradients(
    model: Model,
    inputs: Tensor | np.ndarray,
    target: Target | None = None,
    *,
    baseline: Fill = 0.0,
    steps: int = 50,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> IntegratedExplanation:
    """Return (input - baseline) x the mean gradient on the line between them (Sundararajan et al., 2017).

    Costs `steps` forward and backward passes per sample, at the points of Gauss-Legendre quadrature.

    Args:
        model: A module or differentiable function that returns logits or probabilities.
        inputs: A batch as the model reads it, (N, C, H, W) for images.
        target: The class to explain, for all samples or for each; by default the predicted one. Or a class's
            name, a `Versus`, or a function from the model's outputs to a score per sample.
        baseline: Where the line starts, in the units of `inputs`: a number, a tuple with a value per channel,
            `"mean"`, `"blur"` or an image.
        steps: How many gradients to take.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.

    Examples:
        >>> product = lambda x: x[:, 0] * x[:, 1]
        >>> integrated_gradients(product, torch.tensor([[2.0, 3.0]])).values.round().tolist()
        [[3.0, 3.0]]
    """
    check_count("steps", steps)
    wrapped, target = with_target(task_model(model, task), target)
    with wrapped.observed():
        averager = _Averager(wrapped, inputs, target, steps, batch_size)
        end, start = averager.inputs, fill_for(averager.inputs, baseline, "baseline")
        nodes, weights = (
            end.new_tensor(part).view(-1, *[1] * (end.ndim - 1))
            for part in np.polynomial.legendre.leggauss(steps)
        )
        values = (end - start) * averager.total(
            lambda sample, index: torch.lerp(start[sample], end[sample], (1 + nodes[index]) / 2),
            lambda index, gradient: gradient * weights[index] / 2,
        )
        scores = [
            wrapped.task.score(logits, averager.target) for logits in (averager.logits, averager.ask(start))
        ]
        difference, maps = scores[0] - scores[1], values.sum(1) if kind_of(end) == "images" else values
        return IntegratedExplanation(
            maps,
            averager.target,
            averager.logits,
            difference,
            maps.flatten(1).sum(1) - difference,
            inputs=end,
        )


def smooth_grad(
    model: Model,
    inputs: Tensor | np.ndarray,
    target: Target | None = None,
    *,
    num_samples: int = 25,
    std: float | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> Explanation:
    """Return the mean absolute gradient under Gaussian noise, at its largest channel (Smilkov et al., 2017).

    Costs `num_samples` forward and backward passes per sample.

    Args:
        model: A module or differentiable function that returns logits or probabilities.
        inputs: A batch as the model reads it, (N, C, H, W) for images.
        target: The class to explain, for all samples or for each; by default the predicted one. Or a class's
            name, a `Versus`, or a function from the model's outputs to a score per sample.
        num_samples: How many noisy copies to make.
        std: The noise's, in the units of `inputs`. By default 0.15 of each sample's range.
        seed: Draws the noise. All samples share it, so neither batch size nor order matters.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.
    """
    check_count("num_samples", num_samples)
    wrapped, target = with_target(task_model(model, task), target)
    with wrapped.observed():
        averager = _Averager(wrapped, inputs, target, num_samples, batch_size)
        reseed(seed)
        noise = torch.randn(num_samples, *(clean := averager.inputs).shape[1:], device=clean.device).to(clean)
        span = (clean.flatten(1).amax(1) - clean.flatten(1).amin(1)).view(-1, *[1] * (clean.ndim - 1))
        scale = 0.15 * span if std is None else torch.full_like(span, std)
        values = averager.total(
            lambda sample, index: clean[sample] + scale[sample] * noise[index],
            lambda index, gradient: gradient.abs() / num_samples,
        )
        return Explanation(
            values.amax(1) if kind_of(clean) == "images" else values,
            averager.target,
            averager.logits,
            inputs=clean,
        )
