"""Whether a method's maps say anything about this model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.functional.explanation import Classes, Explanation
from lightning_xai.functional.gradients.averaged import integrated_gradients, smooth_grad
from lightning_xai.functional.gradients.grad_cam import grad_cam
from lightning_xai.functional.gradients.saliency import saliency
from lightning_xai.functional.map_measures import drift, is_empty
from lightning_xai.functional.perturbation.occlusion import occlusion
from lightning_xai.functional.perturbation.window_scores import Replacer
from lightning_xai.maskers.fills import Fill, fill_for
from lightning_xai.maskers.regions import Region, region_mask
from lightning_xai.model.predictor import Model
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.model.swapping import with_shuffled_weights
from lightning_xai.records.names import check_choice
from lightning_xai.render.notebook import Named, figures_table
from lightning_xai.tasks.base import TaskName
from lightning_xai.tasks.wrapping import task_model

Method = Callable[..., Explanation]
Methods = Sequence[str] | Mapping[str, Method]
METHODS: dict[str, Method] = {
    "saliency": saliency,
    "grad_cam": grad_cam,
    "occlusion": occlusion,
    "integrated_gradients": integrated_gradients,
    "smooth_grad": smooth_grad,
}
DEFAULT_METHODS = ("saliency", "grad_cam", "occlusion")
_GRID, STEPS, _RANDOM_ORDERS = 8, 9, 3
_CAPTION = "Means over the samples. Higher gains are better, and `randomised` should be near 0."


@dataclass(frozen=True)
class Quality:
    """The checks of one method, per sample. Each is NaN where a map is empty.

    Attributes:
        deletion: (N, 9): the target's probability as the cells of an 8x8 grid go, the highest first.
        insertion: (N, 9): the same as they come back into the baseline.
        deletion_gain: (N,): how much lower the mean of `deletion` is than in a random order.
        insertion_gain: (N,): how much higher that of `insertion` is.
        randomised: (N,): the rank correlation with the map of a model whose weights are shuffled. Near 1, the
            map shows the image and not the model.
        agreement: (N,): the mean rank correlation with the other methods, over the cells.
        pointing: (N,): whether the map's peak lies in the mask; NaN without one.
    """

    deletion: Tensor
    insertion: Tensor
    deletion_gain: Tensor
    insertion_gain: Tensor
    randomised: Tensor
    agreement: Tensor
    pointing: Tensor

    def figures(self) -> dict[str, float]:
        """Return the mean of each check."""
        return {name: float(own.float().nanmean()) for name, own in vars(self).items() if own.ndim == 1}

    def _repr_html_(self) -> str:
        return figures_table([self], _CAPTION)


def name_methods(methods: Methods) -> dict[str, Method]:
    """Return functions by name."""
    if isinstance(methods, Mapping):
        return dict(methods)
    for name in methods:
        check_choice("methods", name, METHODS)
    return {name: METHODS[name] for name in methods}


def map_quality(
    model: Model,
    inputs: Tensor | np.ndarray,
    target: Classes | None = None,
    *,
    methods: Methods = DEFAULT_METHODS,
    mask: Region | None = None,
    baseline: Fill = "mean",
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> dict[str, Quality]:
    """Check the maps of several methods. The best by the sum of its mean gains comes first.

    The checks are deletion and insertion (Petsiuk et al., 2018), parameter randomisation (Adebayo et al.,
    2018), agreement, and the pointing game. Each method costs two maps and 18 forward passes per image.

    Args:
        model: A module that returns logits.
        inputs: Images, (N, C, H, W).
        target: The class to explain, for all samples or for each; by default the predicted one. Or a class's
            name, a `Versus`, or a function from the model's outputs to a score per sample.
        methods: Some of `"saliency"`, `"grad_cam"`, `"occlusion"`, `"integrated_gradients"` and
            `"smooth_grad"`, or names mapped to functions that are called like these.
        mask: Where the object is: a box, a mask, or a mask per image.
        baseline: What a deleted cell becomes: a number, a value per channel, `"mean"`, `"blur"` or an image.
        seed: Draws the random orders and shuffles the weights.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.
    """
    named, wrapped = name_methods(methods), task_model(model, task)
    with wrapped.observed():
        wrapped, batch = wrapped.accept(inputs)
        if batch.ndim != 4 or wrapped.module is None or not named:
            raise ValueError("Checking maps needs an nn.Module, a batch of (N, C, H, W) images and a method.")
        shape = (batch.shape[2], batch.shape[3])
        first = {name: method(wrapped, batch, target=target) for name, method in named.items()}
        classes, shuffled = next(iter(first.values())).target, with_shuffled_weights(wrapped, seed)
        cells = {name: _cells(one.values, shape) for name, one in first.items()}
        faster = tuned(wrapped, batch, len(batch) * 2 * STEPS * len(named))
        replacer = Replacer(
            faster,
            batch,
            lambda sample, logits: wrapped.task.score(logits, classes[sample], "probability"),
            batch_size,
        )
        curves = partial(_curves, replacer, fill_for(batch, baseline, "baseline"))
        generator, like = torch.Generator().manual_seed(seed), next(iter(cells.values()))
        orders = [
            torch.rand(like.shape[1:], generator=generator).to(like).expand_as(like)
            for _ in range(_RANDOM_ORDERS)
        ]
        by_chance = torch.stack([curves(order) for order in orders]).mean((0, 3))
        results = {}
        for name, method in named.items():
            maps = first[name].values
            (deletion, insertion) = curves(
                cells[name] + 1e-6 * cells[name].abs().amax((1, 2), keepdim=True) * orders[0]
            )
            others = [drift(cells[name], cells[other]).rank_correlation for other in named if other != name]
            checks = (
                deletion,
                insertion,
                by_chance[0] - deletion.mean(1),
                insertion.mean(1) - by_chance[1],
                drift(maps.abs(), method(shuffled, batch, target=classes).values.abs()).rank_correlation,
                torch.stack(others).nanmean(0) if others else torch.full((len(batch),), torch.nan),
                _pointing(maps, mask, shape),
            )
            empty = is_empty(maps).cpu()
            results[name] = Quality(
                *(one.cpu().float().index_put((empty,), torch.tensor(torch.nan)) for one in checks)
            )
    return Named(
        dict(
            sorted(
                results.items(), key=lambda item: -overall_gain(item[1].deletion_gain, item[1].insertion_gain)
            )
        ),
        "method",
        _CAPTION,
    )


def overall_gain(deletion_gain: Any, insertion_gain: Any) -> float:
    """Return the mean of both gains together, to which an empty map adds nothing."""
    return float(np.nan_to_num(np.asarray(deletion_gain) + np.asarray(insertion_gain)).mean())


def _enlarged(maps: Tensor, shape: tuple[int, int]) -> Tensor:
    return F.interpolate(maps[:, None].float().nan_to_num(), shape, mode="bilinear")


def _cells(maps: Tensor, shape: tuple[int, int]) -> Tensor:
    grid = min(_GRID, shape[0]), min(_GRID, shape[1])  # Apple's devices pool only sizes that divide
    return F.adaptive_avg_pool2d(_enlarged(maps, shape).cpu(), grid)[:, 0].to(maps.device)


def _curves(replacer: Replacer, fill: Tensor, cells: Tensor) -> Tensor:
    """Return (2, N, steps): the deletion and the insertion curve, with the highest cells first."""
    places = cells.flatten(1).argsort(1, descending=True).argsort(1).view_as(cells) / cells[0].numel()
    places = F.interpolate(places[:, None], replacer.batch.shape[2:], mode="nearest-exact")[:, 0]

    def kept(sample: Tensor, index: Tensor) -> Tensor:
        reached = places[sample] < (index % STEPS / (STEPS - 1))[:, None, None]
        return reached == (index >= STEPS)[:, None, None]

    return replacer.masks(fill, 2 * STEPS, kept).unflatten(1, (2, STEPS)).transpose(0, 1)


def _pointing(maps: Tensor, mask: Region | None, shape: tuple[int, int]) -> Tensor:
    if mask is None:
        return torch.full((len(maps),), torch.nan)
    inside, large = region_mask(mask, len(maps), shape, "mask").to(maps.device), _enlarged(maps, shape)[:, 0]
    peak = large == large.amax((1, 2), keepdim=True)  # of a flat peak, the share that is inside
    return (peak & inside).sum((1, 2)) / peak.sum((1, 2))
