"""A step's call of its detector, and that call again for other images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Node, Value
from lightning_xai.step.capture.path import Path
from lightning_xai.step.traced import TracedStep
from lightning_xai.tasks.detection.boxes import SCORE, detections


@dataclass(frozen=True)
class DetectorCall:
    """The call that has given a step's detections, and the score below which the step has dropped them."""

    node: Node
    least_score: float


def arguments_of(node: Node, leaves: Sequence[Any]) -> dict[int | str, Any]:
    """Return a call's arguments by their position or name, with the given leaves."""
    args, kwargs = node.template.fill(iter(leaves))
    return dict(enumerate(args)) | dict(kwargs)


def values_in(argument: Any) -> list[Value]:
    """Return the values inside one argument."""
    leaves: list[Any] = []
    if isinstance(argument, Value):
        return [argument]
    if isinstance(argument, list | tuple | Mapping):
        for part in argument.values() if isinstance(argument, Mapping) else argument:
            leaves += values_in(part)
    return leaves


def images_and_mask(node: Node, size: int) -> tuple[int | str, int | str | None]:
    """Return which arguments of the call are the images, and their `pixel_mask`."""
    arguments = arguments_of(node, node.leaves)
    shapes = {key: own.shape for key, own in arguments.items() if isinstance(own, Value)}
    images = next(
        key for key, own in arguments.items() if any(len(value.shape) > 2 for value in values_in(own)[:1])
    )
    fitting = (
        key for key, shape in shapes.items() if images in shapes and shape == (size, *shapes[images][2:])
    )
    return images, next(fitting, None)


def config_of(module: nn.Module) -> Any:
    """Return the configuration of a Hugging Face detector, or None."""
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
        found = detections(output, images, config_of(module), None if self.mask is None else given[self.mask])
        return above(found, self.least_score)


def above(found: Tensor, least_score: float) -> Tensor:
    """Return detections in which those up to a score are padding."""
    return found.where(found[..., SCORE, None] > least_score, -1)


def route_of(
    node: Node, step: TracedStep, least_score: float
) -> tuple[DetectorRoute, list[Value], list[Value]]:
    """Return the route, the fields that hold the images, and the further fields that it reads."""
    arguments, (images, mask) = arguments_of(node, node.leaves), images_and_mask(node, step.size)
    first, listed = values_in(arguments[images])[0], not isinstance(arguments[images], Value)
    made = first.node
    while made is not None and made.function in ops.CONVERSIONS:
        made = made.operands[0].node
    if listed and made and made.function in ("unbind", "getitem") and len(made.operands[0].shape) == 4:
        first = made.operands[0]
    start = max(first.fields, key=lambda field: field.count)
    fields = [max(value.fields, key=lambda field: field.count) for value in values_in(arguments[images])]
    apart = listed and len(start.shape) == 3
    tensors = [value for value in arguments.values() if isinstance(value, Value)]
    extras = [
        field
        for field in step.trace.fields
        if field is not start and any(field in value.fields for value in tensors)
    ]
    paths = {
        key: Path(first if key == images else own, [start, *extras], step.root)
        if key == images or isinstance(own, Value)
        else None
        if values_in(own)
        else own
        for key, own in arguments.items()
    }
    return (
        DetectorRoute(node.name, paths, images, mask, listed, apart, least_score),
        fields if apart else [start],
        extras,
    )
