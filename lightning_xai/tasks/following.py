"""What following a step gives for the tasks other than classification, and what they share on the way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_xai.model.capture.graph import Node, Trace, Value
from lightning_xai.model.capture.path import Path
from lightning_xai.model.inputs import as_tensor
from lightning_xai.tasks.base import Task

FORWARD = "Recorder(forward=lambda module, inputs: ...) with all that the step does to get its predictions"
_DISPLACING = ("pad", "narrow", "flip", "roll", "rot90", "grid_sample")


class UnsupportedTask(ValueError):
    """A step is not about predictions of the batch's labels, as that of a generative model is not."""


@dataclass(frozen=True)
class TracedStep:
    """A step's trace, and what the batch and the user say of it.

    Attributes:
        size: The batch's number of samples.
        inputs: Its usual inputs, if it is clear which they are.
        labels: Likewise its labels.
        picked: Whether the user has pointed to these.
        returned: The value that the step has returned as `logits`.
        root: The user's module.
        ignore_index: The user's.
        threshold: The user's.
    """

    trace: Trace
    size: int
    inputs: Value | None
    labels: Value | None
    picked: bool
    returned: Value | None
    root: nn.Module
    ignore_index: int | None
    threshold: tuple[float, ...] | None

    def content(self, value: Value) -> Tensor:
        """Return a value's tensor. One that was too large to keep is computed again from those that were."""
        known = [one for one in value.ancestors(_is_at_hand) if _is_at_hand(one)]
        contents = [one.content if one.kept is None else one.kept for one in known]
        if not _is_at_hand(value):
            copies = [one.clone() if isinstance(one, Tensor) else one for one in contents]
            contents = [Path(value, known, self.root).run(self.root, copies)]
        return as_tensor(contents[0]).as_subclass(Tensor)

    def is_predicted(self, value: Any) -> bool:
        """Tell whether a value holds floats that the model has had a part in."""
        if not isinstance(value, Value) or not value.floating or not value.fields or value.is_field:
            return False
        return value.learned or (
            self.inputs in value.fields and not any(True for _ in self.root.parameters())
        )

    def is_label(self, value: Any) -> bool:
        """Tell whether a value may be the labels, or made of them."""
        if not isinstance(value, Value) or value.learned or not value.fields or self.is_predicted(value):
            return False
        return not (self.picked and self.labels) or bool(self.labels and self.labels.fields <= value.fields)

    def descendants(self, value: Value) -> Iterator[Value]:
        """Yield a value and all that is computed from it outside modules."""
        seen, waiting = {value}, [value]
        while waiting:
            yield (one := waiting.pop())
            made = {
                out for node in self.trace.users.get(one, ()) if not node.is_module for out in node.outputs
            }
            waiting += made - seen
            seen |= made


def _is_at_hand(value: Value) -> bool:
    return value.content is not None or value.kept is not None


def is_raw(value: Value, labels: Value) -> bool:
    """Tell whether the labels have had no part in a value since a module returned it."""
    behind = value.ancestors(lambda one: one.node is not None and one.node.is_module)
    return not any(
        one.is_field and one in labels.fields and not (one.fields & _read(value)) for one in behind
    )


def is_displaced(scores: Value, labels: Value, traced: TracedStep) -> bool:
    """Tell whether labels per position cover only a part of the inputs, or lie otherwise than these do."""
    if any(
        node.function in _DISPLACING or (node.function == "getitem" and _crops(node))
        for one in labels.ancestors()
        if (node := one.node) and one.fields
    ):
        return True
    sides = zip(
        reversed(labels.sides[-2:]), reversed(traced.inputs.sides if traced.inputs else ()), strict=False
    )
    resized = any(one.node and one.node.function == "interpolate" for one in scores.ancestors())
    flat = traced.inputs is not None and traced.inputs.sides[-1:] <= (4,)  # channels last
    return not (resized or flat) and any(own < whole and whole % own for own, whole in sides)


def _crops(node: Node) -> bool:
    return len(node.outputs[0].shape) > 2 and node.outputs[0].sides[-2:] != node.operands[0].sides[-2:]


def _read(value: Value) -> frozenset[Value]:
    """Return the fields that are both sliced for a model's inputs and for its labels, as in forecasting."""
    outputs = (one for one in value.ancestors() if one.node is not None and one.node.is_module)
    return frozenset().union(*(one.fields for one in outputs if len(one.fields) == 1))


@dataclass(frozen=True)
class Followed:
    """The predictions of a step.

    Attributes:
        task: How to read them.
        scores: What the step has judged, with a row per sample.
        labels: What it has judged that against, as the task takes labels.
        label_fields: The fields of the batch that these come from.
        value: The scores in the trace, where they can be computed again from there.
        arrange: Gives that value's tensor the form of `scores`.
        predicted: The step's own predictions, where it has made others than the task's rule does.
        obstacle: Why the model cannot be asked about other inputs, if it cannot.
    """

    task: Task
    scores: Tensor
    labels: Tensor
    label_fields: frozenset[Value]
    value: Value | None = None
    arrange: Callable[[Any], Tensor] = as_tensor
    predicted: Tensor | None = None
    obstacle: str = ""
