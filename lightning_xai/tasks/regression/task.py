"""From a regressor's outputs to ledger columns, and the numbers to explain and to attack."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.model.devices import fetch
from lightning_xai.model.inputs import as_tensor, widen
from lightning_xai.model.predictor import Predictor
from lightning_xai.records.ledger import lists
from lightning_xai.tasks.base import Fetch, Predictions, Score, Task
from lightning_xai.tasks.classification.labels import per_sample_classes
from lightning_xai.tasks.maps import drawn, main_output, moved_map
from lightning_xai.tasks.regression.unscaling import Unscale, unscaled

_MOST_OUTPUTS, _LEAST_SIDE = 1024, 8


def by_sample(values: Tensor, count: int) -> Tensor:
    """Return values as (count, outputs) or (count, *positions), without further axes of length 1."""
    if values.shape[:1] != (count,) and count > 1:
        raise ValueError(
            f"A regressor's values must have a row per sample ({count}), got shape {tuple(values.shape)}."
        )
    return values.reshape(count, *([side for side in values.shape[count > 1 :] if side > 1] or [1]))


def is_map(values: Tensor) -> bool:
    """Tell a batch of maps, whose positions are pooled, from one of outputs that each have a meaning."""
    return values[0].numel() > _MOST_OUTPUTS or (values.ndim > 2 and min(values.shape[-2:]) >= _LEAST_SIDE)


@dataclass(frozen=True)
class Regression(Task):
    """Outputs and labels have one shape, and a label of NaN is missing.

    A target is the index of an output. `unscale` brings the model's outputs to the labels' units.
    """

    name, worst_error, ways = "regression", math.inf, (1, -1)
    displaced: bool = False
    unscale: Unscale | None = None

    def read(self, model: Predictor, inputs: Any) -> Tensor:
        return self.logits(by_sample(main_output(model.output(inputs), self.name), len(inputs)))

    def logits(self, scores: Tensor) -> Tensor:
        return unscaled(scores, self.unscale)

    def labels(self, values: Any, count: int, name: str) -> Tensor:
        return by_sample(widen(as_tensor(values, name).as_subclass(Tensor)), count)

    def check_labels(self, labels: Tensor, outputs: Tensor, name: str = "labels") -> None:
        if labels.shape[1:] != outputs.shape[1:]:
            raise ValueError(
                f"`{name}` must have a value for each output: a sample has outputs of shape "
                f"{tuple(outputs.shape[1:])}, and labels of shape {tuple(labels.shape[1:])}."
            )

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.detach()

    def columns(
        self, outputs: Tensor, labels: Tensor, predicted: Tensor | None = None, move: Fetch = fetch
    ) -> Predictions:
        self.check_labels(labels, outputs)
        true, guessed = labels.to(outputs.device).flatten(1), outputs.detach().flatten(1)
        if not (mapped := is_map(outputs)):
            true, guessed = (one.double() for one in move(true, guessed))
        known, errors = ~true.isnan(), guessed - true
        count = known.sum(1)

        def mean(values: Tensor) -> Tensor:
            return values.where(known, 0).sum(1) / count

        parts = [mean(true), mean(guessed), mean(errors.abs()), mean(errors.square())]
        parts += [mean((true - parts[0][:, None]).square()), count]
        label, prediction, loss, squares, variance, size = (
            one.double().numpy() for one in (move(*parts) if mapped else parts)
        )
        further = {"residual": prediction - label}
        if mapped:
            further |= {"map/count": size, "map/squared_error": squares, "map/label_variance": variance}
        elif (width := true.shape[1]) > 1:
            sides = {"label": true, "prediction": guessed}
            further |= {
                f"outputs/{name}": lists(own.numpy().ravel(), [width] * len(own))
                for name, own in sides.items()
            }
        return Predictions(
            label, prediction, np.full(len(label), np.nan, np.float32), loss, further, size == 0
        )

    def judge(self, predicted: Tensor, labels: Tensor, classes: int) -> dict[str, Any]:
        return self.columns(predicted, labels).columns()

    def count_classes(self, outputs: Tensor) -> int:
        return 1 if is_map(outputs) else outputs[0].numel()

    def targets(self, values: Any, count: int) -> Tensor:
        return per_sample_classes(values, count, "target")

    def fixed_target(self, labels: Tensor, index: int | None) -> Tensor:
        return torch.full((len(labels),), -is_map(labels) if index is None else index)

    def target(self, given: Tensor | None, outputs: Tensor) -> Tensor:
        """Return the index of an output: by default the first, and for a map -1, which is the mean."""
        given = self.fixed_target(outputs, None) if given is None else given
        if given.is_cpu and not -1 <= int(given.min()) <= int(given.max()) < outputs[0].numel():
            raise ValueError(
                f"`target` must be one of the {outputs[0].numel()} outputs, from 0, or -1 for their mean."
            )
        return given.to(outputs.device, copy=True)

    def score(self, outputs: Tensor, target: Tensor, score: Score = "logit") -> Tensor:
        """Return the output itself, whatever its sign."""
        flat = outputs.flatten(1)
        return flat.gather(1, target.clamp_min(0)[:, None])[:, 0].where(target >= 0, flat.mean(1))

    def attack_loss(self, outputs: Tensor, labels: Tensor, clean: Tensor | None = None) -> Tensor:
        """Return the mean change of the outputs in the direction in which each errs already."""
        away = torch.where((outputs.detach() if clean is None else clean) < labels, -1, 1) * ~labels.isnan()
        return ((outputs - labels.nan_to_num()) * away).flatten(1).mean(1)

    def error(self, predicted: Tensor, labels: Tensor) -> Tensor:
        errors = (predicted - labels).abs().where(~labels.isnan(), 0).flatten(1)
        return (errors.sum(1) / (~labels.isnan()).flatten(1).sum(1).clamp_min(1)).nan_to_num(math.inf)

    def has_places(self, labels: Tensor) -> bool:
        return labels.ndim > 2 and is_map(labels)

    def moved(self, labels: Tensor, sources: Tensor, size: tuple[int, ...]) -> Tensor:
        return moved_map(labels, sources, size, math.nan)

    def annotation(self, values: Tensor, size: tuple[int, ...]) -> Tensor | None:
        if not self.has_places(values[None]) or not 1 < len(size) <= values.ndim:
            return None
        return drawn(values[(0,) * (values.ndim - len(size))])  # of several channels, the first
