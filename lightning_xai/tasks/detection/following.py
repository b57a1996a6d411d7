"""Finding a step's call of its detector, and making that call again for other images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.model.capture.graph import Node, Value
from lightning_xai.model.capture.path import Path
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.model.capture.structure import named_data
from lightning_xai.tasks.detection.boxes import (
    CLASS,
    SCORE,
    detections,
    image_sizes,
    listed_detections,
    queried_detections,
    true_boxes,
)
from lightning_xai.tasks.detection.task import Detection
from lightning_xai.tasks.following import FORWARD, Followed, TracedStep

_REWORKED = "the step changes the detector's boxes before it judges them"


def detector_call(traced: TracedStep) -> Node | None:
    """Return the last call of a module that has returned boxes."""
    for node in reversed(traced.trace.nodes):
        names = {value.name.rpartition(".")[2] for value in node.outputs} if node.is_module else set()
        if {"boxes", "scores"} <= names or {"pred_boxes", "logits"} <= names:
            return node
    return None


def _has_queries(node: Node | None) -> bool:
    return node is not None and any(one.name == "pred_boxes" for one in node.outputs)


def _arguments(node: Node, leaves: Sequence[Any]) -> dict[int | str, Any]:
    args, kwargs = node.template.fill(iter(leaves))
    return dict(enumerate(args)) | dict(kwargs)


def _values_in(argument: Any) -> list[Value]:
    leaves: list[Any] = []
    if isinstance(argument, Value):
        return [argument]
    if isinstance(argument, list | tuple | Mapping):
        for part in argument.values() if isinstance(argument, Mapping) else argument:
            leaves += _values_in(part)
    return leaves


def _images_and_mask(node: Node, size: int) -> tuple[int | str, int | str | None]:
    """Return which arguments of the call are the images, and their `pixel_mask`."""
    arguments = _arguments(node, node.leaves)
    shapes = {key: own.shape for key, own in arguments.items() if isinstance(own, Value)}
    images = next(
        key for key, own in arguments.items() if any(len(one.shape) > 2 for one in _values_in(own)[:1])
    )
    fitting = (
        key for key, shape in shapes.items() if images in shapes and shape == (size, *shapes[images][2:])
    )
    return images, next(fitting, None)


def _config(module: nn.Module) -> Any:
    return next(
        (part.config for part in module.modules() if hasattr(getattr(part, "config", 0), "num_labels")), None
    )


@dataclass(frozen=True)
class DetectorRoute:
    """The detector's call as a function of the images, without the true boxes that it may have been given.

    Attributes:
        name: The detector's, within the root.
        arguments: A path from the inputs and the extras for each tensor, and anything else as it was.
        images: Which of these are the images.
        mask: Which is their `pixel_mask`.
        listed: Whether it takes a list of images.
        apart: Whether the batch had one too, so that the path is that of a single image.
        least_score: Below which the step has dropped detections.
    """

    name: str
    arguments: Mapping[int | str, Any]
    images: int | str
    mask: int | str | None
    listed: bool
    apart: bool
    least_score: float = -1.0

    def __call__(self, root: nn.Module, inputs: Any, *extras: Any) -> Tensor:
        given = dict(self.arguments)
        for key, path in self.arguments.items():
            if self.apart and key == self.images:
                given[key] = [path.run(root, [image.clone()]) for image in inputs]
            elif isinstance(path, Path):
                given[key] = path.run(root, [inputs, *extras])
        images, module = given[self.images], root.get_submodule(self.name)
        given[self.images] = list(images) if self.listed else images
        args = [value for key, value in given.items() if isinstance(key, int)]
        output = (module if self.name else root.forward)(
            *args, **{k: v for k, v in given.items() if isinstance(k, str)}
        )
        found = detections(output, images, _config(module), None if self.mask is None else given[self.mask])
        return _above(found, self.least_score)


def _above(found: Tensor, least_score: float) -> Tensor:
    return found.where(found[..., SCORE, None] > least_score, -1)


def route_of(
    node: Node, traced: TracedStep, least_score: float
) -> tuple[DetectorRoute, list[Value], list[Value]]:
    """Return the route, the fields that hold the images, and the further fields that it reads."""
    arguments, (images, mask) = _arguments(node, node.leaves), _images_and_mask(node, traced.size)
    first, listed = _values_in(arguments[images])[0], not isinstance(arguments[images], Value)
    if (
        listed
        and (made := unconverted(first).node) is not None
        and made.function in ("unbind", "getitem")
        and len(made.operands[0].shape) == 4
    ):
        first = made.operands[0]
    start = max(first.fields, key=lambda one: one.count)
    fields = [max(one.fields, key=lambda field: field.count) for one in _values_in(arguments[images])]
    apart = listed and len(start.shape) == 3
    tensors = [one for one in arguments.values() if isinstance(one, Value)]
    extras = [
        one
        for one in traced.trace.fields
        if one is not start and any(one in value.fields for value in tensors)
    ]
    paths = {
        key: Path(first if key == images else own, [start, *extras], traced.root)
        if key == images or isinstance(own, Value)
        else None
        if _values_in(own)
        else own
        for key, own in arguments.items()
    }
    return (
        DetectorRoute(node.name, paths, images, mask, listed, apart, least_score),
        fields if apart else [start],
        extras,
    )


def _own(node: Node, traced: TracedStep) -> tuple[Tensor | None, Tensor | None]:
    """Return the detector's detections, and the true objects that it was given or else the batch has."""
    outputs, sizes = {one.name: one for one in node.outputs}, None
    if _has_queries(node):
        arguments, (images, mask) = _arguments(node, node.leaves), _images_and_mask(node, traced.size)
        sizes = image_sizes(
            traced.content(arguments[images]), None if mask is None else traced.content(arguments[mask])
        )
        logits, boxes = (traced.content(outputs[name]) for name in ("logits", "pred_boxes"))
        found: Tensor | None = queried_detections(logits, boxes, sizes, _config(node.call))
    else:
        found = listed_detections({name: one.content for name, one in outputs.items()}, traced.size)
    for call in (one for one in traced.trace.nodes if one.is_module and one.call is node.call):
        given = _arguments(call, [one.content if isinstance(one, Value) else one for one in call.leaves])
        if (objects := true_boxes(dict(named_data(given)), traced.size, sizes=sizes)) is not None:
            return found, objects
    return found, true_boxes(
        {name: one.content for name, one in traced.trace.named.items()}, traced.size, sizes=sizes
    )


def _least_score(own: Tensor, judged: Tensor, node: Node, traced: TracedStep) -> float | None:
    """Return the cut that makes the judged detections of the detector's, or None if none does."""
    cuts = [
        one.leaves[-1]
        for one in traced.trace.nodes
        if one.function in ("gt", "ge") and one.order > node.order
    ]
    # DETR's boxes are shares of the image, and no scale that a step gives them changes an overlap.
    first = CLASS if _has_queries(node) else 0
    for cut in (-1.0, *(one for one in cuts if isinstance(one, int | float))):
        if torch.allclose(
            _above(own, cut)[..., first:], judged[..., first:].to(own), atol=1e-4, equal_nan=True
        ):
            return float(cut)
    return None


def _whole_batches(traced: TracedStep) -> list[tuple[dict[str, Any], dict[str, Any], str]]:
    """Return the calls of the step's metrics, as one if it gives them an image at a time."""
    calls = traced.trace.box_metrics
    if not calls or len(calls) % traced.size or not all(name.startswith("0.") for name in calls[0][0]):
        return calls
    found, true = dict[str, Any](), dict[str, Any]()
    for number, call in enumerate(calls[:: len(calls) // traced.size]):
        for whole, own in zip((found, true), call[:2], strict=True):
            whole |= {f"{number}{name[1:]}": data for name, data in own.items()}
    return [(found, true, calls[0][2])]


def _renumbers(traced: TracedStep, node: Node) -> bool:
    """Tell whether the step shifts classes, as by `labels + 1`, other than to give them to the detector."""
    calls = (one for one in traced.trace.nodes if one.call is node.call)
    given = {one.node for call in calls for operand in call.operands for one in operand.ancestors()}
    return any(
        one.function in ("add", "sub", "iadd", "isub")
        and [own.name.endswith("labels") for own in one.operands] == [True]
        and one not in given
        for one in traced.trace.nodes
    )


def _is_rescaled(node: Node | None, objects: Tensor, traced: TracedStep) -> bool:
    """Tell whether the step has changed the size of its images, and their boxes too."""
    if node is None or _has_queries(node):
        return False
    images = _values_in(_arguments(node, node.leaves)[_images_and_mask(node, traced.size)[0]])
    if all(any(one.shape[-2:] == field.shape[-2:] for field in one.fields) for one in images):
        return False
    given = true_boxes({name: one.content for name, one in traced.trace.named.items()}, traced.size)
    return given is None or not torch.equal(given[..., :CLASS].to(objects), objects[..., :CLASS])


def follow(traced: TracedStep, given_objects: Any) -> tuple[Followed, Node | None, float]:
    """Return the predictions of a detector's step, its call, and the score below which it drops boxes."""
    task, node = Detection.of(traced.threshold), detector_call(traced)
    found, objects = (None, None) if node is None else _own(node, traced)
    cut: float | None = -1.0
    for named, true, form in _whole_batches(traced)[:1]:
        judged, given = listed_detections(named, traced.size, form), true_boxes(true, traced.size, form)
        if judged is None or given is None:
            raise ValueError(
                "The step's metric gets another number of images than the batch has. Give it all of them."
            )
        cut = None if node is None or found is None else _least_score(found, judged, node, traced)
        if not _has_queries(node):
            found, objects = judged, given
        elif cut is None or objects is None:  # they are on the step's own scale then
            found, objects, cut = judged, given, None
    if given_objects is not None:
        objects = task.labels(given_objects, traced.size, "labels")
    elif node is not None and not traced.trace.box_metrics and _renumbers(traced, node):
        raise ValueError(
            "The step renumbers classes, and judges its boxes later. Pass Recorder(labels=...), as a "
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
    task = replace(task, displaced=_is_rescaled(node, objects, traced))
    followed = Followed(task, found if cut is None else _above(found, cut), objects, frozenset())
    return (replace(followed, obstacle=_REWORKED), node, -1.0) if cut is None else (followed, node, cut)
