"""Finding a detector's boxes, and pairing each image's with its true objects as the step's metric does."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import masks_to_boxes

from lightning_xai.model.structure import named_data
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import MetricCall, Node, Value
from lightning_xai.step.detector_calls import (
    DetectorCall,
    above,
    arguments_of,
    config_of,
    images_and_mask,
    values_in,
)
from lightning_xai.step.found import Found
from lightning_xai.step.traced import FORWARD, TracedStep
from lightning_xai.tasks.detection.boxes import (
    CLASS,
    MOST_DETECTIONS,
    image_sizes,
    listed_detections,
    queried_detections,
    true_boxes,
)
from lightning_xai.tasks.detection.task import Detection

Image = dict[str, Value]  # the tensors of one image's detections, or of its objects
_LOSSES = {"loss_box_reg", "bbox_regression"}  # what torchvision's detectors return in train mode


def has_detector(step: TracedStep) -> bool:
    """Tell whether a step is a detector's."""
    names = {value.name for node in step.trace.nodes if node.is_module for value in node.outputs}
    return bool(step.trace.box_metrics or _detector_call(step) or names & _LOSSES)


def _detector_call(step: TracedStep) -> Node | None:
    """Return the last call of a module that has returned boxes."""
    for node in reversed(step.trace.nodes):
        names = {value.name.rpartition(".")[2] for value in node.outputs} if node.is_module else set()
        if {"boxes", "scores"} <= names or {"pred_boxes", "logits"} <= names:
            return node
    return None


def _has_queries(node: Node | None) -> bool:
    return node is not None and any(value.name == "pred_boxes" for value in node.outputs)


def find_detections(step: TracedStep) -> Found:
    """Return the predictions of a detector's step, or raise `ValueError` with a remedy."""
    node, calls = _detector_call(step), _metric_calls(step)
    found, objects = (None, None) if node is None else _of_the_detector(node, step)
    rows, overlaps, task = list(range(step.size)), None, _task(step, calls)
    cut: float | None = -1.0
    if calls:
        step.known["box metric"] = True
        rows, pairs = _images_of(calls, step)
    elif objects is not None and _skips_its_metric(step, node, objects):
        rows = []
    if not rows:
        return Found(
            task, torch.zeros(0, MOST_DETECTIONS, 6), torch.zeros(0, 1, 7), np.zeros(0, int), step.size
        )
    if calls:
        compared, given, overlaps = _read(pairs, calls[0].settings, step)
        cut = None if node is None or found is None else _least_score(found[rows], compared, node, step)
        if _has_queries(node) and cut is not None and found is not None and objects is not None:
            found, objects = found[rows], objects[rows]  # DETR's boxes in the step are on a scale of its own
        else:
            found, objects = compared, given
    elif node is not None:
        cut = _stored_cut(node, step)
    if step.options.picks_labels and step.read_labels is not None:
        objects, overlaps = task.labels(step.read_labels(), step.size, "labels")[rows], None
    elif node is not None and not calls and _renumbers(step, node):
        raise ValueError(
            "The step renumbers classes, and evaluates its boxes later. Pass Recorder(labels=...), as a "
            "function of the batch that gives the true boxes with the detector's own numbers."
        )
    if found is None or objects is None:
        raise ValueError(
            f"Cannot find the step's {'detections' if found is None else 'true boxes'}. They must be a dict "
            "of `boxes` (corners in pixels) and `labels` per image, and for detections `scores`. Pass "
            + (
                f"{FORWARD}, in eval mode. In train mode a detector gives only losses."
                if found is None
                else "Recorder(labels=...), as a function of the batch that gives them."
            )
        )
    task = replace(task, displaced=_is_rescaled(node, objects, rows, step))
    found = found if cut is None else above(found, cut)
    result = Found(
        task, task.merged(found), task.merged(objects), np.array(rows), step.size, overlaps=overlaps
    )
    if overlaps is not None:
        return replace(
            result, obstacle="the step's metric compares masks, and other inputs are scored by boxes"
        )
    if node is None:
        return replace(result, obstacle="no module of the step returns the boxes that it evaluates")
    if cut is None:
        return replace(result, obstacle="the step changes the detector's boxes before it evaluates them")
    return replace(result, function=DetectorCall(node, cut))


def _metric_calls(step: TracedStep) -> list[MetricCall]:
    """Return the calls of one of the step's metrics: its mean average precision, if it has one."""
    calls = sorted(step.trace.box_metrics, key=lambda call: "iou_type" not in call.settings)
    return [call for call in calls if call.owner == calls[0].owner]


def _task(step: TracedStep, calls: Sequence[MetricCall]) -> Detection:
    """Return the task with the settings of the step's metric, or of the one that the module updates later."""
    owned = [vars(part) for part in step.root.modules() if hasattr(part, "max_detection_thresholds")]
    settings = calls[0].settings if calls else owned[0] if owned else {}
    most = settings.get("max_detection_thresholds") or [Detection.most_per_class]
    task = Detection.of(step.options.threshold)
    return replace(task, most_per_class=max(most), class_agnostic=settings.get("average") == "micro")


def _of_the_detector(node: Node, step: TracedStep) -> tuple[Tensor | None, Tensor | None]:
    """Return the detector's detections, and the true objects that it was given or else the batch has."""
    outputs, sizes = {value.name: value for value in node.outputs}, None
    if _has_queries(node):
        arguments, (images, mask) = arguments_of(node, node.leaves), images_and_mask(node, step.size)
        sizes = image_sizes(
            step.content(arguments[images]), None if mask is None else step.content(arguments[mask])
        )
        logits, boxes = (step.content(outputs[name]) for name in ("logits", "pred_boxes"))
        found: Tensor | None = queried_detections(logits, boxes, sizes, config_of(node.call))
    else:
        found = listed_detections({name: value.content for name, value in outputs.items()}, step.size)
    for call in (own for own in step.trace.nodes if own.is_module and own.call is node.call):
        given = arguments_of(
            call, [leaf.content if isinstance(leaf, Value) else leaf for leaf in call.leaves]
        )
        if (objects := true_boxes(dict(named_data(given)), step.size, sizes=sizes)) is not None:
            return found, objects
    return found, _of_the_batch(step, sizes)


def _of_the_batch(step: TracedStep, sizes: Tensor | None = None) -> Tensor | None:
    return true_boxes(
        {name: value.content for name, value in step.trace.named.items()}, step.size, sizes=sizes
    )


def _images_of(calls: Sequence[MetricCall], step: TracedStep) -> tuple[list[int], list[tuple[Image, Image]]]:
    """Return the rows of the images that a metric was given, and each one's detections and objects."""
    pairs: list[tuple[Image, Image]] = []
    # A metric's `forward` can update it twice with the same images.
    for call in {tuple(map(id, call.preds.values())): call for call in calls}.values():
        own: dict[str, tuple[Image, Image]] = {}
        for side, named in enumerate((call.preds, call.target)):
            for name, value in named.items():
                image, _, key = name.partition(".")
                own.setdefault(image, ({}, {}))[side][key] = value
        pairs += own.values()
    guesses = [[_row_of(true.get("boxes", true.get("masks"))) for _, true in pairs]]
    guesses += [[_row_of(found.get("scores")) for found, _ in pairs]]
    guesses += [list(range(step.size))] * (len(pairs) == step.size)
    for rows in guesses:
        if len(set(rows)) == len(rows) and set(rows) <= set(range(step.size)):
            return sorted(rows), [pairs[rows.index(row)] for row in sorted(rows)]
    raise ValueError(
        f"The step gives its metric {len(pairs)} of the batch's {step.size} images, and we cannot tell "
        f"which. Give it all of them, or pass `labels=` and {FORWARD}."
    )


def _row_of(value: Value | None) -> int:
    """Return the place in a list, of the batch or of the detector's outputs, that a tensor comes from."""
    values = value.ancestors(lambda own: own.is_module_output) if isinstance(value, Value) else ()
    names = [
        f"0.{own.name}" if own.is_module_output else own.name
        for own in values
        if own.is_module_output or own.is_field
    ]
    places = {found[-1] for name in names if (found := re.findall(r"(?<=\.)\d+(?=\.|$)", name))}
    return int(places.pop()) if len(places) == 1 else -1


def _read(
    pairs: Sequence[tuple[Image, Image]], settings: Mapping[str, Any], step: TracedStep
) -> tuple[Tensor, Tensor, list[Tensor] | None]:
    """Return the detections and objects that a metric was given and, if it compares masks, their overlaps."""
    images = [
        [{key: value.tensor for key, value in side.items() if isinstance(value, Value)} for side in pair]
        for pair in pairs
    ]
    form, overlaps = settings["box_format"], None
    if "bbox" not in settings.get("iou_type", ["bbox"]):
        form, overlaps = "xyxy", [_mask_overlaps(*pair) for pair in images]
        for side in (side for pair in images for side in pair):
            side["boxes"] = _boxes_around(side["masks"])
    found, true = (
        {f"{n}.{key}": data for n, pair in enumerate(images) for key, data in pair[side].items()}
        for side in (0, 1)
    )
    compared, given = listed_detections(found, len(pairs), form), true_boxes(true, len(pairs), form)
    if compared is None or given is None:
        raise ValueError(
            f"Cannot read the boxes that the step gives to its metric. Pass `labels=` and {FORWARD}."
        )
    return compared, given, overlaps


def _boxes_around(masks: Tensor) -> Tensor:
    boxes, filled = torch.ones(len(masks), 4, device=masks.device), masks.flatten(1).any(1)
    boxes[filled] = masks_to_boxes(masks[filled]) + boxes.new_tensor([0, 0, 1, 1])
    return boxes


def _mask_overlaps(found: Mapping[str, Tensor], true: Mapping[str, Tensor]) -> Tensor:
    """Return the IoU of each detection (best first) with each object; for a crowd, the share inside it."""
    order = found["scores"].argsort(descending=True, stable=True)[:MOST_DETECTIONS]
    ours, theirs = found["masks"][order].flatten(1).float(), true["masks"].flatten(1).float()
    if not (len(ours) and len(theirs)):
        return ours.new_zeros(len(ours), len(theirs))
    shared, areas = ours @ theirs.T, ours.sum(1, keepdim=True)
    crowd = true.get("iscrowd", theirs.new_zeros(len(theirs))) > 0
    return shared / torch.where(crowd, areas, areas + theirs.sum(1) - shared).clamp_min(1)


def _skips_its_metric(step: TracedStep, node: Node | None, objects: Tensor) -> bool:
    """Tell whether a step has left out a batch of empty images, by not calling its metric at all."""
    if node is None or bool((objects[..., CLASS] >= 0).any()):
        return False
    has_metric = any(hasattr(part, "max_detection_thresholds") for part in step.root.modules())
    values = (value for output in node.outputs for value in step.descendants(output))
    return "box metric" in step.known or (has_metric and not any(map(step.outlives, values)))


def _cuts(node: Node, step: TracedStep) -> list[Node]:
    """Return the calls that compare something computed from the detector's outputs with a number."""
    later = (own for own in step.trace.nodes if own.function in ops.ABOVE and own.order > node.order)
    return [own for own in later if isinstance(own.leaves[-1], int | float) and own.operands[0].learned]


def _least_score(own: Tensor, compared: Tensor, node: Node, step: TracedStep) -> float | None:
    """Return the cut that makes the compared detections of the detector's, or None if none does."""
    # DETR's boxes are shares of the image, and no scale that a step gives them changes an overlap.
    first = CLASS if _has_queries(node) else 0
    for cut in dict.fromkeys((-1.0, *(call.leaves[-1] for call in _cuts(node, step)))):
        if torch.allclose(
            above(own, cut)[..., first:], compared[..., first:].to(own), atol=1e-4, equal_nan=True
        ):
            return float(cut)
    return None


def _stored_cut(node: Node, step: TracedStep) -> float:
    """Return the score above which a step has kept each image's detections for later, or -1 for all."""
    scores = [value for value in node.outputs if value.name.endswith("scores")]
    calls = [call for call in _cuts(node, step) if call.operands[0] in scores]
    kept = [
        call
        for call in calls
        if any(v.floating and step.outlives(v) for v in step.descendants(call.outputs[0]))
    ]
    cuts = {call.leaves[-1] for call in kept}
    is_cut = len(kept) >= len(scores) and len(cuts) == 1 and not any(map(step.outlives, scores))
    return float(cuts.pop()) if is_cut else -1.0


def _renumbers(step: TracedStep, node: Node) -> bool:
    """Tell whether the step shifts classes, as by `labels + 1`, other than to give them to the detector."""
    calls = (own for own in step.trace.nodes if own.call is node.call)
    given = {value.node for call in calls for operand in call.operands for value in operand.ancestors()}
    return any(
        own.function in ("add", "sub", "iadd", "isub")
        and [operand.name.endswith("labels") for operand in own.operands] == [True]
        and own not in given
        for own in step.trace.nodes
    )


def _is_rescaled(node: Node | None, objects: Tensor, rows: list[int], step: TracedStep) -> bool:
    """Tell whether the step has changed the size of its images, and their boxes too."""
    if node is None or _has_queries(node):
        return False
    images = values_in(arguments_of(node, node.leaves)[images_and_mask(node, step.size)[0]])
    if all(any(image.shape[-2:] == field.shape[-2:] for field in image.fields) for image in images):
        return False
    given = _of_the_batch(step)
    return given is None or not torch.equal(
        given[rows, : objects.shape[1], :CLASS].to(objects), objects[..., :CLASS]
    )
