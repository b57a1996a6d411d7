"""Choosing a faster way to run a model, and checking it against the plain one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.model.classifier import Classifier
from lightning_xai.model.isolation import hooked
from lightning_xai.model.speedups.folding import Folding, Survey

LEAST_VALUES = 2**21  # input values to be pushed through the model, below which preparing does not pay


def same_logits(found: Tensor, expected: Tensor, rounding: float = 1e-4) -> bool:
    """Tell whether logits differ by no more than a share of the largest."""
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(
        found, expected.to(found), rtol=0, atol=rounding * scale, equal_nan=True
    )


def is_full_precision(model: Classifier) -> bool:
    """Tell whether the model computes in float32 or better, so that a fast path can be checked."""
    weight = model.weight
    with model.precision():
        halved = torch.is_autocast_enabled("cpu" if weight is None else weight.device.type)
    return not halved and (weight is None or weight.element_size() >= 4)


def tuned(model: Classifier, inputs: Any, passes: int, watched: Sequence[nn.Module] = ()) -> Classifier:
    """Return a model with the same results, faster where that pays. Call it inside `model.observed()`.

    Args:
        model: Any model.
        inputs: A batch like those that it will get.
        passes: About how many forward passes of one sample it will make.
        watched: Modules whose outputs will be read, and so must keep their values.
    """
    if not (model.tunable and isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.is_cpu):
        return model
    key = ("folding", *map(id, watched))
    if (known := model.memo.get(key)) is not None and not known.is_current():
        del model.memo[key]
    model.memo["values"] = model.memo.get("values", 0) + passes * inputs[0].numel()
    if key not in model.memo and model.memo["values"] >= LEAST_VALUES and is_full_precision(model):
        model.memo[key] = _fold(model.rows(slice(1)), inputs[:1], watched)
    return replace(model, faster=folding) if (folding := model.memo.get(key)) else model


def _fold(model: Classifier, sample: Tensor, watched: Sequence[nn.Module]) -> Folding | None:
    def read(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            output.detach()

    survey = Survey()
    with hooked(dict.fromkeys(watched, read)):
        expected = replace(model, faster=lambda: survey).scores(sample.clone())
    try:
        folding = survey.folding()
        return (
            folding
            if folding and same_logits(replace(model, faster=folding).scores(sample.clone()), expected)
            else None
        )
    except RuntimeError:  # the model depends on the order of its values in memory
        return None
