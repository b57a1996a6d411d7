"""From a detector's boxes to ledger columns, and the numbers to explain and to attack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.model.devices import constant, fetch
from lightning_xai.model.inputs import as_tensor
from lightning_xai.model.predictor import Predictor
from lightning_xai.model.structure import named_data
from lightning_xai.records.ledger import NOTHING, lists
from lightning_xai.records.results.detection import MATCHES, OVERLAPS
from lightning_xai.tasks.base import Fetch, Predictions, Score, Task
from lightning_xai.tasks.detection.boxes import AREA, CLASS, CROWD, SCORE, detections, true_boxes
from lightning_xai.tasks.detection.matching import MOST_PER_CLASS, Matches, areas, match
from lightning_xai.tasks.detection.moving import moved_box

_CORNERS, _DRAWN = ("x1", "y1", "x2", "y2"), 100


def _finds(boxes: Tensor, objects: Tensor) -> Tensor:
    """Return (N, detections, objects): whether the one has the other's class, and overlaps it enough."""
    a, b = boxes.detach()[:, :, None], objects[:, None]
    shared = (a[..., 2:4].minimum(b[..., 2:4]) - a[..., :2].maximum(b[..., :2])).clamp_min(0).prod(3)
    union = (a[..., 2:4] - a[..., :2]).prod(3) + (b[..., 2:4] - b[..., :2]).prod(3) - shared
    return (shared >= OVERLAPS[0] * union) & (a[..., CLASS] == b[..., CLASS]) & (b[..., CLASS] >= 0)


def _scores_of(boxes: Tensor, objects: Tensor) -> Tensor:
    """Return (N, objects): the best score among the detections that find each, or else 0."""
    return boxes[:, :, SCORE, None].where(_finds(boxes, objects), 0).amax(1)


def _largest(boxes: np.ndarray) -> int:
    return int(boxes[areas(boxes).argmax(), CLASS]) if len(boxes) else NOTHING


@dataclass(frozen=True)
class Detection(Task):
    """Outputs and labels are padded boxes. A target is one object: its box and its class.

    Attributes:
        threshold: The score from which a detection counts in F1, in a sample's own score, and in pictures.
        most_per_class: How many of an image's detections count for each class, the best first.
        class_agnostic: Whether all classes count as one, as in a micro average.
    """

    name, smooth = "detection", False
    threshold: float = 0.5
    displaced: bool = False
    most_per_class: int = MOST_PER_CLASS
    class_agnostic: bool = False

    @staticmethod
    def of(threshold: tuple[float, ...] | None) -> "Detection":
        """Return the task with the user's `threshold`."""
        if threshold and len(threshold) > 1:
            raise ValueError("A detector has one `threshold` for all classes.")
        if threshold and not 0 < threshold[0] < 1:
            raise ValueError(f"A detector's `threshold` must be a score between 0 and 1, got {threshold[0]}.")
        return Detection(threshold[0]) if threshold else Detection()

    def merged(self, boxes: Tensor) -> Tensor:
        """Return detections or objects with all classes as class 0, if the task is class-agnostic."""
        if not self.class_agnostic:
            return boxes
        return torch.cat(
            [boxes[..., :CLASS], boxes[..., CLASS, None].clamp(max=0), boxes[..., CLASS + 1 :]], -1
        )

    def read(self, model: Predictor, inputs: Any) -> Tensor:
        found = self.merged(detections(model.output(inputs), inputs, getattr(model.module, "config", None)))
        if (
            getattr(inputs, "requires_grad", False)
            and not found.requires_grad
            and (found[..., CLASS] < 0).all()
        ):
            return found + inputs.flatten()[:0].sum()  # no box has a gradient of zero, and not a missing one
        return found

    def labels(self, values: Any, count: int, name: str) -> Tensor:
        if isinstance(values, Tensor) and values.ndim == 3 and values.shape[::2] == (count, AREA + 1):
            return values
        if (found := true_boxes(dict(named_data(values)), count)) is None:
            raise ValueError(
                f"`{name}` must be a dict of `boxes` (corners in pixels) and `labels` for each of the "
                f"{count} images."
            )
        return found

    def check_labels(self, labels: Tensor, outputs: Tensor, name: str = "labels") -> None:
        """Any class can be missed."""

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.detach()

    def columns(
        self,
        outputs: Tensor,
        labels: Tensor,
        predicted: Tensor | None = None,
        move: Fetch = fetch,
        overlaps: Sequence[Tensor] = (),
    ) -> Predictions:
        """Return the ledger's columns. Each image's `overlaps` of masks replace those of its boxes."""
        boxes, objects, *given = (own.numpy() for own in move(outputs.detach(), labels, *overlaps))
        images = zip(boxes, objects, given or [None] * len(boxes), strict=True)
        matches = [match(own, true, self.most_per_class, ious) for own, true, ious in images]
        label, prediction, found, false, missed = np.array([self._tally(one) for one in matches]).T
        sure = [
            one.boxes[~np.isin(one.match, (0, MATCHES.index("ignored"))), SCORE].max(initial=0)
            for one in matches
        ]
        further = {"counts/found": found, "counts/false": false, "counts/missed": missed} | _listed(matches)
        loss = (false + missed) / np.maximum(2 * found + false + missed, 1)
        return Predictions(label, prediction, np.array(sure, np.float32), loss, further)

    def _tally(self, own: Matches) -> tuple[int, ...]:
        counted = (own.boxes[:, SCORE] >= self.threshold) & (own.match != MATCHES.index("ignored"))
        true, found = own.objects[own.objects[:, CROWD] == 0], int((counted & (own.match == 0)).sum())
        classes = _largest(true), _largest(own.boxes[counted])
        return *classes, found, int(counted.sum()) - found, len(true) - found

    def judge(self, predicted: Tensor, labels: Tensor, classes: int) -> dict[str, Any]:
        return {
            name: own
            for name, own in self.columns(predicted, labels).columns().items()
            if not name.endswith(_CORNERS)
        }

    def count_classes(self, outputs: Tensor) -> int:
        return 0

    def targets(self, values: Any, count: int) -> Tensor:
        target = as_tensor(values, "target")
        if not target.ndim or (target.shape == (5,) and (count != 5 or target.is_floating_point())):
            target = target.expand(count, *target.shape)
        if target.shape not in ((count,), (count, 5)):
            raise ValueError(
                f"`target` must be a class or (x1, y1, x2, y2, class), for all {count} images or for each."
            )
        return target.float()

    def fixed_target(self, labels: Tensor, index: int | None) -> Tensor:
        """Return the largest true object, of any class or of one."""
        fits = (labels[..., CROWD] == 0) & (
            labels[..., CLASS] >= 0 if index is None else labels[..., CLASS] == index
        )
        return _first(labels, fits * (1 + labels[..., AREA]))

    def target(self, given: Tensor | None, outputs: Tensor) -> Tensor:
        """Return an object: the given one, or else the best detection, of any class or of the given one."""
        if given is not None and given.ndim == 2:
            return given.to(outputs.device)
        classes = outputs.detach()[..., CLASS]
        fits = classes >= 0 if given is None else classes == given.to(classes)[:, None]
        return _first(outputs.detach(), fits * (1 + outputs.detach()[..., SCORE]))

    def target_class(self, target: Tensor) -> int:
        return int(target[CLASS])

    def score(self, outputs: Tensor, target: Tensor, score: Score = "logit") -> Tensor:
        """Return the score with which the object is found, at an IoU of at least 0.5, or else 0."""
        return _scores_of(outputs, target[:, None])[:, 0]

    def attack_loss(self, outputs: Tensor, labels: Tensor, clean: Tensor | None = None) -> Tensor:
        """Return minus the log-odds of the objects that are still found, or else the best box's own."""
        scores = _scores_of(outputs, labels).where(labels[..., CROWD] == 0, 0)
        best = outputs[:, 0, SCORE].clamp_min(0)
        odds = [(one + 1e-6).log() - (1 + 1e-6 - one.clamp(max=1)).log() for one in (scores, best)]
        return torch.where((scores > 0).any(1), -odds[0].where(scores > 0, 0).sum(1), odds[1])

    def error(self, predicted: Tensor, labels: Tensor) -> Tensor:
        """Return one less an F1 in which each object counts by its score, and each false box by its own."""
        real = (labels[..., CLASS] >= 0) & (labels[..., CROWD] == 0)
        found = (_scores_of(predicted, labels) * real).sum(1)
        false = predicted[..., SCORE].clamp_min(0) * ~_finds(predicted, labels).any(2)
        missed = real.sum(1) - found
        return (
            (missed + false.sum(1)) / (2 * found + missed + false.sum(1) + (real.sum(1) == 0))
        ).nan_to_num(1)

    def open_to_attack(self, predicted: Tensor, labels: Tensor) -> Tensor:
        return predicted[:, 0, SCORE] > 0

    def has_places(self, labels: Tensor) -> bool:
        return True

    def moved(self, labels: Tensor, sources: Tensor, size: tuple[int, ...]) -> Tensor:
        """Return each box around the pixels that come from it. One that has left the picture is padding."""
        found = labels.cpu().clone()
        origins = (sources.cpu().flip(0) * torch.tensor(size[::-1])[:, None, None]).numpy()
        for row in found:
            if row[CLASS] < 0 or (box := moved_box(row[:4].numpy().astype(float), origins)) is None:
                row[:] = -1
            else:
                row[AREA] *= float(areas(box[None])[0] / max(areas(row[None].numpy())[0], 1e-12))
                row[:4] = torch.from_numpy(box)
        return found.to(labels.device)

    def annotation(self, values: Tensor, size: tuple[int, ...]) -> Tensor | None:
        """Return the true objects, or the detections that count, in shares of the input's sides."""
        if values.shape[1] == SCORE + 1:
            values = values[:_DRAWN].where(values[:_DRAWN, SCORE, None] >= self.threshold, -1)
        sides = (*size[::-1] * 2, *[1] * (values.shape[1] - 4))
        return values / constant(sides, values.dtype, values.device)


def _first(boxes: Tensor, merits: Tensor) -> Tensor:
    """Return the box and class with the highest merit above 0 in each sample, or else padding."""
    best, place = merits.max(1)
    return boxes.take_along_dim(place[:, None, None], 1)[:, 0, : CLASS + 1].where(best[:, None] > 0, -1)


def _listed(matches: list[Matches]) -> dict[str, Any]:
    """Return the columns with an entry per detection, and those with one per object."""
    whole = Matches(*map(np.concatenate, zip(*(vars(one).values() for one in matches), strict=True)))
    boxes, objects = whole.boxes.astype(np.float32), whole.objects.astype(np.float32)
    own = {
        "boxes": {
            "score": boxes[:, SCORE],
            "area": areas(boxes),
            "match": whole.match,
            "object": whole.partner,
        }
        | {"hits": whole.hits, "ignored": whole.ignored},
        "objects": {
            "score": whole.scores.astype(np.float32),
            "area": objects[:, AREA],
            "crowd": objects[:, CROWD] > 0,
        },
    }
    columns: dict[str, Any] = {}
    for (group, further), rows in zip(own.items(), (boxes, objects), strict=True):
        named = {
            "class": rows[:, CLASS].astype(np.int32),
            **dict(zip(_CORNERS, rows.T, strict=False)),
            **further,
        }
        sizes = [len(getattr(one, group)) for one in matches]
        columns |= {f"{group}/{name}": lists(values, sizes) for name, values in named.items()}
    return columns
