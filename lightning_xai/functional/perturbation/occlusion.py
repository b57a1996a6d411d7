"""Occlusion: how far a class score drops when part of the input is hidden."""

import itertools
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.explanation import Explanation, PartsExplanation, Target
from lightning_xai.functional.map_measures import cosine
from lightning_xai.functional.perturbation.masking import masked
from lightning_xai.functional.perturbation.window_scores import Replacer
from lightning_xai.functional.perturbation.windows import Size, Windows
from lightning_xai.maskers.base import Masker
from lightning_xai.maskers.fills import Fill, describe, fill_for
from lightning_xai.maskers.regions import Region, region_mask
from lightning_xai.model.batching import choose_batch_size, logits_in_batches
from lightning_xai.model.inputs import kind_of, map_shape
from lightning_xai.model.predictor import Model
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.tasks.base import Score, TaskModel, TaskName
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.targets import with_target
from lightning_xai.tasks.wrapping import task_model


@dataclass(frozen=True)
class OcclusionExplanation(Explanation):
    """Signed maps: positive where hiding lowers the score. `values` is the mean over the settings.

    Attributes:
        settings: The maps of each pair of window and baseline, by a name such as `8x8, baseline blur`.
        agreement: The cosine between the maps of any two settings, (N, settings, settings).
        regions: The score drop, (N,), with some regions hidden, by their names: each region alone, each
            pair, and all together. It is the mean over the baselines.
    """

    settings: dict[str, Tensor]
    agreement: Tensor
    regions: dict[tuple[str, ...], Tensor]
    signed = True


def occlusion(
    model: Model,
    inputs: Any,
    target: Target | None = None,
    *,
    window: Size | list[Size] | None = None,
    stride: Size | list[Size] | None = None,
    baseline: Fill | list[Fill] = 0.0,
    score: Score = "logit",
    regions: Mapping[str, Region] | None = None,
    masker: Masker | None = None,
    outputs: Outputs | None = None,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> Any:
    """Return each pixel's mean score drop over the windows that cover it (Zeiler and Fergus, 2014).

    Costs a forward pass per sample, window and baseline: 49 per image with the defaults. On a convolutional
    network, only the patch that a window changes is computed again, as far as that is faster.

    Args:
        model: Any callable from a batch to logits or probabilities.
        inputs: A batch as the model reads it, (N, C, H, W) for images.
        target: The class to explain, for all samples or for each; by default the predicted one. Or a class's
            name, a `Versus`, or a function from the model's outputs to a score per sample.
        window: A side, or a tuple (height, width); a list gives several. By default a quarter of each side.
        stride: The step between windows, as a side or a tuple: one for all windows, or a list with one each.
            By default half the window.
        baseline: What fills a window, in the units of `inputs`: a number, a tuple with a value per channel,
            `"mean"`, `"blur"` or an image. A list gives several.
        score: `"logit"` or `"probability"`.
        regions: Boxes (top, left, height, width) or masks by name, to hide alone and together.
        masker: Hide one of its parts at a time, and no windows. Texts and DataFrames always go this way. A
            feature of a row takes the values of 128 background rows, and the drop is their mean.
        outputs: Whether `model` returns `"logits"` or `"probabilities"`. By default this is found out, except
            for a single column from outside torch.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.

    Returns:
        An `OcclusionExplanation`, or with a masker a `PartsExplanation` with the drop of each part.

    Examples:
        >>> ramp = torch.arange(1.0, 7.0).view(1, 1, 1, 6)
        >>> occlusion(lambda x: x.sum((1, 2, 3)), ramp, window=(1, 3), stride=2).values.tolist()
        [[[6.0, 6.0, 9.0, 12.0, 11.5, 11.0]]]
    """
    if masker is not None or hasattr(inputs, "iloc") or kind_of(inputs) == "texts":
        if window is not None or stride is not None or regions or describe(baseline) != "0":
            raise ValueError(
                "With a masker, its parts and its fill take the place of windows, regions and `baseline`."
            )
        return _by_part(model, inputs, masker, target, score, task, outputs, batch_size)
    wrapped, target = with_target(task_model(model, task, outputs), target)
    with wrapped.observed():
        wrapped, batch = wrapped.accept(inputs, keep_arrays=True)
        layouts = _layouts(batch, window, stride)
        fills = [(describe(one), fill_for(batch, one, "baseline")) for one in _listed("baseline", baseline)]
        masks = {
            name: region_mask(region, len(batch), map_shape(batch), name).to(batch.device)
            for name, region in (regions or {}).items()
        }
        wrapped = tuned(wrapped, batch, len(batch) * len(fills) * sum(map(len, layouts)))
        logits = logits_in_batches(wrapped, batch, choose_batch_size(batch, batch_size)).to(batch.device)
        given = None if target is None else wrapped.task.targets(target, len(batch))
        classes = wrapped.task.target(given, logits)
        before = wrapped.task.score(logits, classes, score)

        def drop(sample: Tensor, after: Tensor) -> Tensor:
            return before[sample] - wrapped.task.score(after, classes[sample], score)

        replacer = Replacer(wrapped, batch, drop, batch_size)
        settings: dict[str, Tensor] = {}
        for windows, (fill_name, fill) in itertools.product(layouts, fills):
            name = f"{'x'.join(map(str, windows.size))}, baseline {fill_name}"
            name += f" ({len(settings) + 1})" if name in settings else ""
            settings[name] = windows.spread(replacer.windows(fill, windows))
        by_region = {}
        for names in region_combinations(list(masks)):
            kept = _own_mask(~torch.stack([masks[name] for name in names]).any(0))
            by_region[names] = torch.cat([replacer.masks(fill, 1, kept) for _, fill in fills], 1).mean(1)
        maps = torch.stack(list(settings.values()), 1)
        agreement = cosine(maps.flatten(2)[:, :, None], maps.flatten(2)[:, None])
        return OcclusionExplanation(
            maps.mean(1), classes, logits, settings, agreement, by_region, inputs=batch
        )


def _by_part(
    model: Model,
    inputs: Any,
    masker: Masker | None,
    target: Target | None,
    score: Score,
    task: TaskName,
    outputs: Outputs | None,
    batch_size: int | None,
) -> PartsExplanation:
    with masked(model, inputs, masker, target, task, outputs, batch_size) as batch:
        before, drops = batch.model.task.score(batch.logits, batch.target, score).tolist(), []
        for row, parts, own in batch:

            def ask(model: TaskModel, inputs: Any, wanted: Tensor = batch.target[row]) -> Tensor:
                return model.task.score(model(inputs), wanted.expand(len(inputs), *wanted.shape), score)

            hidden = parts.occlusions(np.random.default_rng(0))
            after = (
                parts.score(own, hidden, ask, batch_size).reshape(len(parts), -1) if len(parts) else hidden
            )
            drops.append((before[row] - after.astype(float)).mean(1))
        weights = batch.stack(drops)
        return PartsExplanation(
            batch.maps(weights), batch.target, batch.logits, weights, batch.parts, None, batch.model.task
        )


def _own_mask(masks: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda sample, index: masks[sample]


def _listed(argument: str, value: Any) -> list[Any]:
    if isinstance(value, MutableSequence) and not value:
        raise ValueError(f"`{argument}` must not be an empty list.")
    return list(value) if isinstance(value, MutableSequence) else [value]


def _layouts(inputs: Tensor, window: Any, stride: Any) -> list[Windows]:
    windows = _listed("window", window)
    strides = stride if isinstance(stride, MutableSequence) else [stride] * len(windows)
    if len(strides) != len(windows):
        raise ValueError(
            f"A list for `stride` must have an entry per window ({len(windows)}), got {stride!r}. "
            "For (rows, columns), pass a tuple."
        )
    return [Windows.over(inputs, *pair) for pair in zip(windows, strides, strict=True)]


def region_combinations(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each region alone, each pair, and all together."""
    sizes = sorted({1, 2, len(names)} - {0})
    return [combination for size in sizes for combination in itertools.combinations(names, size)]
