"""Matching one image's detections to its objects as COCO does, and naming each error as TIDE does."""

from dataclasses import dataclass

import numpy as np

from lightning_xai.records.results.detection import MATCHES, OVERLAPS
from lightning_xai.tasks.detection.boxes import CLASS, CROWD, SCORE

MOST_PER_CLASS = 100  # COCO's limit
_BACKGROUND = 0.1  # TIDE's overlap below which a box is on the background


@dataclass(frozen=True)
class Matches:
    """One image's boxes without their padding.

    Attributes:
        boxes: The detections that count, the best first.
        objects: The true objects.
        hits: Per detection, a bit for each of COCO's overlaps at which it has found an object.
        ignored: Likewise, at which a crowd has taken it in.
        match: What it is at an overlap of 0.5, as an index of `MATCHES`.
        partner: The object that it has found or was meant for, or -1.
        scores: Per object, the score of the detection that has found it, or NaN.
    """

    boxes: np.ndarray
    objects: np.ndarray
    hits: np.ndarray
    ignored: np.ndarray
    match: np.ndarray
    partner: np.ndarray
    scores: np.ndarray


def areas(boxes: np.ndarray) -> np.ndarray:
    """Return the area of each box."""
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def _overlaps(boxes: np.ndarray, objects: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Return the IoU of each pair, and for a crowd the share of the detection that lies in it."""
    sides = np.minimum(boxes[:, None, 2:4], objects[:, 2:4]) - np.maximum(boxes[:, None, :2], objects[:, :2])
    shared, own = sides.clip(0).prod(2), areas(boxes)[:, None]
    return np.asarray(shared / np.maximum(np.where(crowd, own, own + areas(objects) - shared), 1e-12))


def match(
    boxes: np.ndarray, objects: np.ndarray, most: int = MOST_PER_CLASS, given: np.ndarray | None = None
) -> Matches:
    """Let each detection in turn take the free object of its class that it overlaps most.

    Only the `most` best detections of each class count. `given` overlaps, as of masks, replace the boxes'.
    """
    real, rows = np.flatnonzero(objects[:, CLASS] >= 0), (boxes[:, CLASS] >= 0) & np.isfinite(boxes).all(1)
    objects, boxes = objects[real].astype(float), boxes[rows].astype(float)
    if (objects[:, 2:4] < objects[:, :2]).any():
        raise ValueError(
            "A true box ends before it starts. Boxes must be corners: (left, top, right, bottom)."
        )
    order = np.argsort(boxes[:, CLASS], kind="stable")
    rank = np.arange(len(order)) - np.searchsorted(boxes[order, CLASS], boxes[order, CLASS])
    boxes, crowd = boxes[counted := np.sort(order[rank < most])], objects[:, CROWD] > 0
    overlaps = (
        _overlaps(boxes, objects, crowd) if given is None else given[np.flatnonzero(rows)[counted]][:, real]
    )
    same = boxes[:, None, CLASS] == objects[:, CLASS]
    own, other = (np.pad(overlaps * (flags & ~crowd), ((0, 0), (0, 1))) for flags in (same, ~same))
    taken, found = np.zeros((len(OVERLAPS), len(objects) + 1), bool), np.full((len(boxes), len(OVERLAPS)), -1)
    for index in np.flatnonzero(own.max(1) >= OVERLAPS[0]):
        free = np.where(taken, 0, own[index])
        best = len(objects) - free[:, ::-1].argmax(1)  # on a tie, the later one
        reached = np.flatnonzero(free.max(1) >= OVERLAPS)
        found[index, reached], taken[reached, best[reached]] = best[reached], True
    in_crowd = (found < 0) & ((overlaps * (same & crowd)).max(1, initial=0)[:, None] >= OVERLAPS)
    nearest, rival = own.max(1), other.max(1)
    kinds = {
        "found": (found[:, 0] >= 0, found[:, 0]),
        "ignored": (in_crowd[:, 0], -1),
        "localisation": ((nearest >= _BACKGROUND) & (nearest <= OVERLAPS[0]), own.argmax(1)),
        "class": (rival >= OVERLAPS[0], other.argmax(1)),
        "duplicate": (nearest >= OVERLAPS[0], own.argmax(1)),
        "background": (np.maximum(nearest, rival) <= _BACKGROUND, -1),
    }
    conditions, partners = zip(*kinds.values(), strict=True)
    scores, bits = np.full(len(objects), np.nan), 1 << np.arange(len(OVERLAPS))
    scores[found[conditions[0], 0]] = boxes[conditions[0], SCORE]
    return Matches(
        boxes,
        objects,
        ((found >= 0) @ bits).astype(np.int16),
        (in_crowd @ bits).astype(np.int16),
        np.select(conditions, list(map(MATCHES.index, kinds)), MATCHES.index("both")).astype(np.int8),
        np.select(conditions, partners, -1).astype(np.int32),
        scores,
    )
