"""From logits per pixel, voxel or token to ledger columns, and the numbers to explain and to attack."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.model.devices import constant, fetch
from lightning_xai.model.inputs import as_tensor, kind_of
from lightning_xai.model.predictor import Predictor
from lightning_xai.records.ledger import IGNORED_LABEL, NO_PREDICTION
from lightning_xai.records.names import check_choice
from lightning_xai.records.results.segmentation import COUNTS
from lightning_xai.tasks.base import Fetch, Predictions, Score, Task
from lightning_xai.tasks.classification.rules import prior_offsets, with_offsets
from lightning_xai.tasks.classification.scores import Outputs, ScoreWatch, logits_from_probabilities
from lightning_xai.tasks.classification.task import Classification
from lightning_xai.tasks.maps import drawn, main_output, moved_map, thinned
from lightning_xai.tasks.segmentation.counts import confusions, count_pixels, main_class, own_error, places

_INSPECTED = 2**16  # positions of a sample at which borders, objects and confusions are looked for
_WEIGHED = 2**18  # and logits from which its confidence is taken


def whole_numbers(labels: Tensor) -> Tensor:
    """Return a mask as integers. Values between 0 and 1, as resizing leaves them, go to the nearer one."""
    labels = labels.as_subclass(Tensor)
    if labels.is_floating_point():
        labels = labels.nan_to_num(IGNORED_LABEL).round()
    return labels.to(torch.int32)


@dataclass(frozen=True)
class Segmentation(Task):
    """Outputs are (N, K, *positions) logits, and labels (N, *positions) classes, negative where ignored.

    K = 1 is a binary model. A target is a map like the labels: the class to explain, and -1 outside its
    region.

    Attributes:
        outputs: What the model's scores are. If that is None, its first call shows it.
        cuts: The logit above which a binary output says yes: one for all classes, or one for each.
        each: Whether each class is a yes or no of its own, and labels are (N, K, *positions).
        arranged: Whether the model is known to return its classes on axis 1.
        ignored: The label that was left out. Where that is a class, it is left out of the means too.
        offsets: What a prior adds to each logit.
    """

    name = "segmentation"
    outputs: Outputs | None = None
    cuts: tuple[float, ...] = (0.0,)
    each: bool = False
    arranged: bool = False
    ignored: int | None = None
    displaced: bool = False
    offsets: tuple[float, ...] = ()

    def read(self, model: Predictor, inputs: Any) -> Tensor:
        outputs = self.outputs or model.memo.get("outputs")
        with ScoreWatch() if outputs is None else nullcontext() as watch:
            scores = self.arrange(main_output(model.output(inputs), self.name), inputs)
        if watch is not None:
            rows = scores.detach().movedim(1, -1).reshape(-1, scores.shape[1])
            outputs = model.memo["outputs"] = watch.outputs(rows, self.each, in_torch=True)
        return self.logits(scores, outputs)

    def arrange(self, scores: Tensor, inputs: Any) -> Tensor:
        """Return a model's scores with their classes on axis 1. For tokens, models have them last."""
        if self.arranged:
            return scores
        kind = kind_of(inputs)
        if scores.ndim < 3 and kind != "integers":
            raise ValueError(
                "For segmentation, the model must return (N, classes, *positions), got "
                f"{tuple(scores.shape)}."
            )
        if kind == "images" or scores.ndim == 2:
            return (
                scores[:, None] if scores.ndim < getattr(inputs, "ndim", 0) + (scores.ndim == 2) else scores
            )
        return scores.movedim(-1, 1) if kind != "signals" or scores.shape[-1] != inputs.shape[-1] else scores

    def logits(self, scores: Tensor, outputs: Outputs | None = None) -> Tensor:
        """Return the logits of arranged scores."""
        is_squashed = (outputs or self.outputs) == "probabilities"
        return self.with_offsets(logits_from_probabilities(scores, self.each) if is_squashed else scores)

    def with_prior(self, prior: tuple[float, ...], width: int) -> "Segmentation":
        return replace(self, offsets=prior_offsets(prior, width, not self.each))

    def with_offsets(self, logits: Tensor) -> Tensor:
        return with_offsets(logits, self.offsets)

    def labels(self, values: Any, count: int, name: str) -> Tensor:
        labels = whole_numbers(as_tensor(values, name))
        if labels.ndim < 2 or len(labels) != count:
            raise ValueError(
                f"`{name}` must be a mask for each of the {count} samples, got shape {tuple(labels.shape)}."
            )
        return labels

    def fitted(self, labels: Tensor, outputs: Tensor) -> Tensor:
        """Drop an axis of one channel, and read one-hot labels."""
        if self.each or labels.ndim != outputs.ndim:
            return labels
        if labels.shape[1] == 1:
            return labels[:, 0]
        return (
            labels.argmax(1)
            .where(labels.sum(1) == 1, torch.where(labels.sum(1) > 1, 2**30, IGNORED_LABEL))
            .int()
        )

    def _classes(self, outputs: Tensor) -> int:
        return outputs.shape[1] if self.each else max(outputs.shape[1], 2)

    def check_labels(self, labels: Tensor, outputs: Tensor, name: str = "labels") -> None:
        if labels.shape[1:] != outputs.shape[2 - self.each :]:
            raise ValueError(
                f"`{name}` have shape {tuple(labels.shape[1:])} per sample, and the logits "
                f"{tuple(outputs.shape[1:])}. Pass a function that returns logits of the labels' size (in a "
                "Trainer: Recorder(forward=...))."
            )
        if labels.is_cpu:
            self._check_range(int(labels.max()), self._classes(outputs), name)

    def _check_range(self, highest: int, classes: int, name: str) -> None:
        if highest == 2**30:
            raise ValueError(f"`{name}` give a position several classes, but the model's classes compete.")
        if highest >= (top := 2 if self.each else classes):
            raise ValueError(
                f"`{name}` must lie in 0..{top - 1}, got {highest}. If that marks positions to leave out, "
                f"pass Recorder(ignore_index={highest}), or for a function set them to {IGNORED_LABEL}."
            )

    def _margins(self, outputs: Tensor) -> Tensor:
        """Return by how much each yes or no lies above its cut."""
        return outputs - constant(self.cuts, outputs.dtype, outputs.device).view(
            -1, *[1] * (outputs.ndim - 2)
        )

    def predict(self, outputs: Tensor) -> Tensor:
        """Return the predicted classes. A position with NaN gets `NO_PREDICTION`, which is never right."""
        outputs = outputs.detach()
        if self.each or outputs.shape[1] == 1:
            predicted = (self._margins(outputs) > 0).int().masked_fill(outputs.isnan(), NO_PREDICTION)
            return predicted if self.each else predicted[:, 0]
        best, predicted = outputs.max(1)
        return predicted.int().masked_fill(best.isnan(), NO_PREDICTION)

    def columns(
        self, outputs: Tensor, labels: Tensor, predicted: Tensor | None = None, move: Fetch = fetch
    ) -> Predictions:
        self.check_labels(labels, outputs)
        predicted = self.predict(outputs) if predicted is None else predicted
        labels, axes, classes = labels.to(outputs.device), outputs.ndim - 2, self._classes(outputs)
        few = [
            thinned(one, axes, max(_WEIGHED // classes, 1024))
            for one in (outputs.detach(), predicted, labels)
        ]
        sure = few[0].abs().sigmoid() if self.each or outputs.shape[1] == 1 else few[0].softmax(1).amax(1)
        wrong = ((few[1] != few[2]) & (few[2] >= 0)).flatten(1)
        confidence = (sure.flatten(1) * wrong).sum(1) / wrong.sum(1).clamp_min(1)
        maps = [thinned(one, axes, _INSPECTED).short() for one in (predicted, labels)] if axes else []
        found, (sureness, *small) = self._counted(predicted, labels, classes, move, confidence, *maps)
        if axes and not self.each:
            found.further.update(
                confusions(small[0], small[1], classes, labels[0].numel() / small[1][0].size)
            )
        if axes > 1:
            found.further.update(places(small[0], small[1], self.each))
        return replace(found, confidence=sureness)

    def _counted(
        self, predicted: Tensor, labels: Tensor, classes: int, move: Fetch, *others: Tensor
    ) -> tuple[Predictions, list[np.ndarray]]:
        counts = count_pixels(predicted, labels, classes, self.each)
        if not self.each and self.ignored in range(classes):  # never labelled, so it has no score of its own
            counts[:, 1, self.ignored] = 0
        right, known = counts[:, 0].sum(1), counts[:, 2].sum(1)
        if self.each:
            right, known = (
                one.flatten(1).sum(1) for one in ((predicted == labels) & (labels >= 0), labels >= 0)
            )
        guess = main_class(counts[:, 1], self.each).where(predicted.flatten(1).amin(1) >= 0, NO_PREDICTION)
        parts = counts, known, right, main_class(counts[:, 2], self.each), guess, labels.max(), *others
        tallies, size, hits, label, prediction, highest, *rest = (one.numpy() for one in move(*parts))
        self._check_range(int(highest), classes, "labels")
        kind = np.uint8 if labels.ndim == 2 and self.each else np.int32
        further = {f"pixels/{name}": tallies[:, place].astype(kind) for place, name in enumerate(COUNTS)}
        further |= {"pixels/right": hits, "pixels/count": size}
        loss = own_error(tallies, size / (classes if self.each else 1))
        return Predictions(label, prediction, loss * np.nan, loss, further, size == 0), rest

    def judge(self, predicted: Tensor, labels: Tensor, classes: int) -> dict[str, Any]:
        return self._counted(predicted, labels.to(predicted.device), classes, fetch)[0].columns()

    def count_classes(self, outputs: Tensor) -> int:
        return self._classes(outputs)

    def targets(self, values: Any, count: int) -> Tensor:
        target = whole_numbers(as_tensor(values, "target"))
        if target.ndim and len(target) != count:
            raise ValueError(
                f"`target` must be a class, or a class or a map for each of the {count} samples."
            )
        return target if target.ndim else target.repeat(count)

    def fixed_target(self, labels: Tensor, index: int | None) -> Tensor:
        """Return the labelled region of a class: by default of the largest one beside the background."""
        return self._region(labels, None if index is None else labels.new_full((len(labels),), index))

    def _region(self, maps: Tensor, classes: Tensor | None) -> Tensor:
        """Return the target map of a class in labels or predictions.

        Where they lack it, it is all of them.
        """
        if classes is None:
            width = maps.shape[1] if self.each else max(int(maps.max()), 1) + 1
            classes = main_class(count_pixels(maps, maps, width, self.each)[:, 2], self.each).clamp_min(0)
        wanted = classes.to(maps).view(-1, *[1] * (maps.ndim - 1 - self.each))
        inside = (
            maps[torch.arange(len(maps), device=maps.device), classes.long()] > 0
            if self.each
            else maps == wanted
        )
        absent = ~inside.reshape(len(maps), -1).any(1).view_as(wanted)
        return torch.where(inside | absent, wanted, -1)

    def target(self, given: Tensor | None, outputs: Tensor) -> Tensor:
        """Return a target map. A class without one is explained where it is predicted."""
        if given is not None and given.is_cpu and int(given.max()) >= self._classes(outputs):
            raise ValueError(
                f"`target` must be one of the {self._classes(outputs)} classes, got {int(given.max())}."
            )
        if given is None or given.ndim == 1:
            return self._region(self.predict(outputs), given if given is None else given.to(outputs.device))
        if given.shape[1:] != outputs.shape[2:]:
            raise ValueError(
                f"A map as `target` must have the logits' size {tuple(outputs.shape[2:])}, got "
                f"{tuple(given.shape[1:])}."
            )
        return given.to(outputs.device)

    def score(self, outputs: Tensor, target: Tensor, score: Score = "logit") -> Tensor:
        """Return the sum of the class's logits over its region, or the mean of its probability there."""
        check_choice("score", score, ("logit", "probability"))
        index, inside = target.clamp_min(0).long()[:, None], (target >= 0).reshape(len(target), -1)
        binary = outputs.shape[1] == 1 and not self.each
        values = outputs * (2 * index - 1) if binary else outputs.gather(1, index)
        if score == "probability":
            values = values.sigmoid() if binary or self.each else (values - outputs.logsumexp(1, True)).exp()
        total = values.flatten(1).where(inside, 0).sum(1)
        return total if score == "logit" else total / inside.sum(1).clamp_min(1)

    def attack_loss(self, outputs: Tensor, labels: Tensor, clean: Tensor | None = None) -> Tensor:
        """Return the mean logistic loss of the margins. A position's rises only while it is still right."""
        true = labels.clamp_min(0).long()
        if self.each or outputs.shape[1] == 1:
            margins = self._margins(outputs).view_as(true) * (1 - 2 * true)
        else:
            others = outputs.scatter(1, true[:, None], -math.inf).amax(1)
            margins = others - outputs.gather(1, true[:, None])[:, 0]
        # A logarithm keeps the direction, and a model that is sure of all from having no gradient.
        losses = F.softplus(margins.clamp(-60, 0)).where(labels >= 0, 0)
        return losses.flatten(1).mean(1).clamp_min(1e-37).log()

    def error(self, predicted: Tensor, labels: Tensor) -> Tensor:
        known = (labels >= 0).flatten(1)
        return ((predicted != labels).flatten(1) & known).sum(1) / known.sum(1).clamp_min(1)

    def has_places(self, labels: Tensor) -> bool:
        return labels.ndim > 1 + self.each

    def moved(self, labels: Tensor, sources: Tensor, size: tuple[int, ...]) -> Tensor:
        return moved_map(labels, sources, size, IGNORED_LABEL)

    def annotation(self, values: Tensor, size: tuple[int, ...]) -> Tensor | None:
        """Return a map of classes.

        With `each`, 0 is none of them, and the last that applies counts from 1.
        """
        if not self.has_places(values[None]):
            return None
        if self.each:
            numbers = torch.arange(1, len(values) + 1, device=values.device).view(
                -1, *[1] * (values.ndim - 1)
            )
            values = (values * numbers).amax(0)
        return drawn(values).short()


@dataclass(frozen=True)
class ManyLabels(Segmentation):
    """A multilabel classifier, read as a segmentation of one position: all its labels share one ledger."""

    name = "multilabel"
    classifier: Classification = field(default_factory=Classification)

    def read(self, model: Predictor, inputs: Any) -> Tensor:
        return self.classifier.read(model, inputs)
