"""Grad-CAM and its variants: a layer's activations, weighted by their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.functional.explanation import Classes, Explanation, Target, explain_in_batches
from lightning_xai.model.layers import Layer, find_sites, read_sites
from lightning_xai.model.predictor import Model
from lightning_xai.model.sites import Site
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records.names import check_choice
from lightning_xai.tasks.base import TaskModel, TaskName
from lightning_xai.tasks.targets import with_target
from lightning_xai.tasks.wrapping import task_model

Variant = Literal["grad_cam", "hires_cam", "grad_cam++"]
VARIANT_NAMES = {"grad_cam": "Grad-CAM", "hires_cam": "HiResCAM", "grad_cam++": "Grad-CAM++"}
_LOCAL_TASKS, _FINER = ("segmentation", "detection"), 4


@dataclass(frozen=True)
class CamExplanation(Explanation):
    """Maps at the layer's resolution; with several layers, their mean at the finest one.

    Attributes:
        layers: The map of each layer by name, at its own resolution.
        also: The maps of the further targets, (N, targets, height, width).
    """

    layers: dict[str, Tensor]
    also: Tensor


def _plus_plus(activation: Tensor, gradient: Tensor) -> Tensor:
    positive = gradient.relu()
    divisor = 2 + activation.sum(-1, keepdim=True) * positive
    return torch.where(divisor != 0, positive / divisor, 0).sum(-1, keepdim=True)


# From an activation and its gradient, both ending in (channels, positions), to the weights of the activation.
_WEIGHTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "grad_cam": lambda activation, gradient: gradient.mean(-1, keepdim=True),
    "hires_cam": lambda activation, gradient: gradient,
    "grad_cam++": _plus_plus,
}


def grad_cam(
    model: Model,
    inputs: Tensor | np.ndarray,
    target: Target | None = None,
    *,
    layer: Layer | Sequence[Layer] | None = None,
    variant: Variant | None = None,
    also: Sequence[Classes] = (),
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> CamExplanation:
    """Return ReLU(sum over channels of weight x activation) for the target's logit.

    The weight is the channel's mean gradient in Grad-CAM (Selvaraju et al., 2017), the gradient at each
    position in HiResCAM (Draelos and Carin, 2020), and a sum of positive gradients in Grad-CAM++
    (Chattopadhay et al., 2018). Costs one forward pass, and a backward pass as far as the layer.

    Args:
        model: A module that returns logits or probabilities.
        inputs: A batch as the model reads it, (N, C, H, W) for images.
        target: The class to explain, for all samples or for each; by default the predicted one. Or a class's
            name, a `Versus`, or a function from the model's outputs to a score per sample.
        layer: A submodule, its name or the end of its name, or a list of these. By default the last
            feature map on which the output depends, and for masks and boxes the end of the encoder.
        variant: `"grad_cam"`, `"hires_cam"` or `"grad_cam++"`. By default Grad-CAM, and for segmentation and
            detection HiResCAM, which keeps track of where the region or the object is.
        also: Further targets, such as the other classes or objects. Each costs only a backward pass.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.

    Examples:
        >>> from torchvision.models import resnet18
        >>> list(grad_cam(resnet18(), torch.rand(2, 3, 64, 64)).layers)
        ['layer4']
    """
    wrapped, target = with_target(task_model(model, task), target)
    variant = variant or ("hires_cam" if wrapped.task.name in _LOCAL_TASKS else "grad_cam")
    check_choice("variant", variant, _WEIGHTS)

    def explain(model: TaskModel, batch: Tensor, classes: Tensor | None, *others: Tensor) -> list[Tensor]:
        logits, pairs = _read(model, batch, sites, [classes, *others])
        maps = [(_WEIGHTS[variant](a, g) * a).sum(-2).relu().movedim(0, 1) for a, g in pairs]
        grids = [values.unflatten(2, site.grid) for values, site in zip(maps, sites, strict=True)]
        return [model.task.target(classes, logits), logits, *grids]

    with wrapped.observed():
        wrapped, inputs = wrapped.accept(inputs)
        sites = find_sites(wrapped, inputs, layer)
        faster = tuned(wrapped, inputs, len(inputs), [site.module for site in sites])
        classes, logits, *maps = explain_in_batches(faster, inputs, target, batch_size, explain, also)
        layers = {site.name: values[:, 0] for site, values in zip(sites, maps, strict=True)}
        values = _combine([_without_padding(own, site) for own, site in zip(maps, sites, strict=True)])
        return CamExplanation(values[:, 0], classes, logits, layers, values[:, 1:], inputs=inputs)


def faithful_variant(model: Model, inputs: Tensor | np.ndarray) -> Variant | None:
    """Return the variant that suits the model's head, or None while its gradients are all zero.

    Behind global pooling a channel's gradient has one sign, and Grad-CAM's mean keeps it. Behind a flatten
    the signs differ by position and cancel in the mean, so HiResCAM is returned. On a transformer's tokens
    HiResCAM follows the few that attention reads, which are often background, so they get Grad-CAM.
    """
    if (wrapped := task_model(model)).task.name in _LOCAL_TASKS:
        return "hires_cam"
    with wrapped.observed():
        wrapped, inputs = wrapped.accept(inputs[:4])
        sites = find_sites(wrapped, inputs, None)
        ((_, gradient),) = _read(wrapped.rows(slice(4)), inputs, sites, [None])[1]
    total = float(gradient.abs().sum())
    if not total > 0:
        return None
    keeps_sign = float(gradient.sum(-1).abs().sum()) > 0.9 * total
    return "grad_cam" if keeps_sign or sites[0].layout == "tokens" else "hires_cam"


def _read(
    model: TaskModel, batch: Tensor, sites: Sequence[Site], targets: Sequence[Tensor | None]
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Return the logits, and per site the activation and the (targets, N, channels, positions) gradient."""

    def scores(logits: Tensor) -> Tensor:
        each = [model.task.score(logits, model.task.target(own, logits)) for own in targets]
        return each[0] if len(each) == 1 else torch.stack(each, 1)

    logits, read = read_sites(model, batch, sites, scores)
    pairs = []
    for site, (activation, gradient) in zip(sites, read, strict=True):
        if gradient is None:
            raise ValueError(
                f"The model's output does not depend on layer {site.name!r}. "
                "Name a layer on the way to the logits, or leave `layer` out."
            )
        pairs.append((activation.flatten(2), gradient.flatten(2).unflatten(0, (len(targets), -1))))
    return logits, pairs


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def _without_padding(maps: Tensor, site: Site) -> Tensor:
    if not site.extent:
        return maps
    size = [_FINER * side for side in site.grid]
    kept = (slice(round(share * side)) for share, side in zip(site.extent, size, strict=True))
    return _resized(maps, size)[(slice(None), slice(None), *kept)]


def _combine(maps: Sequence[Tensor]) -> Tensor:
    finest = max(maps, key=Tensor.numel).shape[2:]
    return maps[0] if len(maps) == 1 else torch.stack([_resized(values, finest) for values in maps]).mean(0)
