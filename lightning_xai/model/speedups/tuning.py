"""Choosing a faster way to run a model, and checking it against the plain one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_xai.model.isolation import hooked
from lightning_xai.model.predictor import P, Predictor, same_outputs
from lightning_xai.model.speedups.folding import ConvolutionSurvey, Folding

LEAST_VALUES = 2**21  # input values to be pushed through the model, below which preparing does not pay


def tuned(model: P, inputs: Any, passes: int, watched: Sequence[nn.Module] = ()) -> P:
    """Return a model with the same results, faster where that is worth preparing.

    Call it inside `model.observed()`.

    Args:
        model: Any model.
        inputs: A batch like those that it will get.
        passes: About how many forward passes of one sample it will make.
        watched: Modules whose outputs will be read, and so must keep their values.
    """
    if (model.layout and model.layout.as_array) or not (
        model.tunable and isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.is_cpu
    ):
        return model
    key = ("folding", *map(id, watched))
    if (known := model.memo.get(key)) is not None and not known.is_current():
        del model.memo[key]
    model.memo["values"] = model.memo.get("values", 0) + passes * inputs[0].numel()
    if key not in model.memo and model.memo["values"] >= LEAST_VALUES and not model.is_half_precision:
        model.memo[key] = _fold(model.rows(slice(1)), inputs[:1], watched)
    return replace(model, faster=folding) if (folding := model.memo.get(key)) else model


def _fold(model: Predictor, sample: Tensor, watched: Sequence[nn.Module]) -> Folding | None:
    def read(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            output.detach()

    survey = ConvolutionSurvey()
    with hooked(dict.fromkeys(watched, read)):
        expected = replace(model, faster=lambda: survey)(sample.clone())
    try:
        folding = survey.folding()
        return (
            folding
            if folding and same_outputs(replace(model, faster=folding)(sample.clone()), expected)
            else None
        )
    except RuntimeError:  # the model depends on the order of its values in memory
        return None
