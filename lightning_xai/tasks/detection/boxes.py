"""Boxes as detectors and datasets have them, read into one padded tensor.

A row is (x1, y1, x2, y2, class, ...) in pixels of the input, and a class of -1 is padding. A detection goes
on with its score. A true object goes on with whether it is a crowd, and with its area.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_area, box_convert

from lightning_xai.model.inputs import as_tensor, widen
from lightning_xai.model.structure import named_data

CLASS, SCORE, CROWD, AREA = 4, 5, 5, 6
MOST_DETECTIONS = 1000
_BOXES, _CLASSES = ("boxes", "bbox_xyxy"), ("labels", "class_labels", "label")
_BEST_PAIRS = 100  # of a query and a class, that a detector with a sigmoid per class keeps


def padded(rows: Sequence[Tensor], width: int | None = None) -> Tensor:
    """Return the boxes of each sample as one tensor."""
    width = max(*map(len, rows), 1) if width is None else width
    return torch.stack([F.pad(own, (0, 0, 0, width - len(own)), value=-1.0) for own in rows])


def _per_sample(named: Mapping[str, Any], count: int) -> list[dict[str, Tensor]] | None:
    """Return each sample's fields, from a list of dicts, a dict of lists, or a dict of padded tensors."""
    groups: dict[tuple[str, ...], list[dict[str, Tensor]]] = {}
    for name, data in named.items():
        *path, before, last = ["", *name.split(".")]
        if (index := before if before.isdigit() and not last.isdigit() else last).isdigit() and int(
            index
        ) < count:
            own = groups.setdefault((*path, "list"), [{} for _ in range(count)])
            own[int(index)][last if index is before else before] = data
        if not last.isdigit() and len(getattr(data, "shape", ())) > 1 and len(data) == count:
            for own_row, row in zip(
                groups.setdefault((*path, before), [{} for _ in range(count)]), data, strict=True
            ):
                own_row[last] = row
    found = [
        rows
        for rows in groups.values()
        if all(
            any(key in row and (row[key].ndim == 2 or not len(row[key])) for key in _BOXES) for row in rows
        )
    ]
    return found[0] if len(found) == 1 else None


def _corners(row: Mapping[str, Any], form: str) -> Tensor:
    boxes = next(row[key] for key in _BOXES if key in row)
    # Torchvision's BoundingBoxes say it.
    form = getattr(getattr(boxes, "format", None), "value", form).lower()
    boxes = boxes if isinstance(boxes, Tensor) else as_tensor(boxes)
    return box_convert(widen(boxes.as_subclass(Tensor)).reshape(-1, 4), form, "xyxy")


def _column(row: Mapping[str, Any], keys: Sequence[str], default: Tensor) -> Tensor:
    values = next((row[key] for key in keys if key in row), None)
    return default if values is None else torch.as_tensor(values).reshape(-1).to(default)


def true_boxes(
    named: Mapping[str, Any], count: int, form: str = "xyxy", sizes: Tensor | None = None
) -> Tensor | None:
    """Return the objects among some named tensors, or None.

    DETR's, which have `class_labels`, are centres and sides as shares of `sizes`, which is (count, 4).
    """
    if (rows := _per_sample(named, count)) is None:
        return None
    objects = []
    for place, row in enumerate(rows):
        shares = "class_labels" in row
        if shares and sizes is None:
            raise ValueError(
                "Boxes with `class_labels` are shares of the image. Pass `boxes` in pixels, with `labels`."
            )
        boxes = _corners(row, "cxcywh" if shares else form).detach()
        boxes = boxes * sizes[place].to(boxes) if shares and sizes is not None else boxes
        area = box_area(boxes)
        given = _column(row, ["area"], area)
        further = [
            _column(row, _CLASSES, area * 0 + 1).where(
                boxes.any(1), -1
            ),  # one box of zeros marks an empty image
            _column(row, ["iscrowd"], area * 0),
            given.where(given > 0, area),
        ]
        objects.append(torch.column_stack([boxes, *further]))
    return padded(objects)


def listed_detections(named: Mapping[str, Any], count: int, form: str = "xyxy") -> Tensor | None:
    """Return the detections among some named tensors, the best of each sample first, or None."""
    if (rows := _per_sample(named, count)) is None or not all("scores" in row for row in rows):
        return None
    found = []
    for row in rows:
        boxes = _corners(row, form)
        scores = _column(row, ["scores"], boxes[:, 0])
        own = torch.column_stack([boxes, _column(row, _CLASSES, scores.detach() * 0 + 1), scores])
        found.append(own[scores.argsort(descending=True, stable=True)[:MOST_DETECTIONS]])
    return padded(found, MOST_DETECTIONS)


def image_sizes(inputs: Tensor, mask: Tensor | None) -> Tensor:
    """Return each image's (width, height, width, height), less the padding that a `pixel_mask` shows."""
    mask = torch.ones_like(inputs[:, 0]) if mask is None else mask
    return torch.stack([mask[:, 0].sum(1), mask[:, :, 0].sum(1)] * 2, 1).float()


def queried_detections(logits: Tensor, boxes: Tensor, sizes: Tensor, config: Any) -> Tensor:
    """Return the detections of DETR and its like. Only their `config` tells the two ways to decode apart."""
    classes, logits = getattr(config, "num_labels", None), widen(logits)
    corners = box_convert(widen(boxes), "cxcywh", "xyxy") * sizes[:, None]
    if classes == logits.shape[2] - 1:  # the last class is "no object"
        scores, labels = logits.softmax(2)[..., :-1].max(2)
        scores, queries = scores.sort(dim=1, descending=True, stable=True)
        labels = labels.gather(1, queries)
    elif classes == logits.shape[2]:
        scores, pairs = logits.sigmoid().flatten(1).topk(min(_BEST_PAIRS, logits[0].numel()))
        queries, labels = pairs // classes, pairs % classes
    else:
        raise ValueError(
            "Cannot tell how to read the detector's `logits`, since it has no `config.num_labels`. Pass a "
            "function that returns a dict of boxes, labels and scores per image (in a Trainer: "
            "Recorder(forward=...))."
        )
    found = torch.cat(
        [corners.take_along_dim(queries[..., None], 1), labels[..., None], scores[..., None]], 2
    )
    return padded(list(found[:, :MOST_DETECTIONS]), MOST_DETECTIONS)


def detections(output: Any, inputs: Any, config: Any = None, mask: Tensor | None = None) -> Tensor:
    """Return what a detector has returned for some inputs."""
    if isinstance(output, Tensor) and output.shape[1:] == (MOST_DETECTIONS, 6):
        return output
    named = dict(named_data(output))
    if "pred_boxes" in named and "logits" in named:
        return queried_detections(named["logits"], named["pred_boxes"], image_sizes(inputs, mask), config)
    if (found := listed_detections(named, len(inputs))) is None:
        raise ValueError(
            "For detection, the model must return a dict of `boxes` (corners in pixels), `labels` and "
            f"`scores` per image, or DETR's `logits` and `pred_boxes`; got {type(output).__name__}. Wrap it "
            "in a function that does (in a Trainer: Recorder(forward=...))."
        )
    return found
