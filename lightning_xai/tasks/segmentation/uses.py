"""Where a step reads scores per position: a softmax, a loss, a decision or a metric, and the labels there."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from lightning_xai.model.capture.graph import Node, Value
from lightning_xai.model.capture.layouts import (
    ALL_SIGMOIDS,
    ALL_SOFTMAXES,
    BINARY_LOSSES,
    CLASS_LOSSES,
    COMPARISONS,
    arrangements,
)
from lightning_xai.tasks.following import TracedStep
from lightning_xai.tasks.maps import OUTPUT_NAMES
from lightning_xai.tasks.masking import selector


class Rank(IntEnum):
    """How sure a use makes us that it is of the step's predictions, from the least."""

    OUTPUT = 0
    SQUASH = 1
    LOSS = 2
    DECISION = 3
    METRIC = 4
    RETURNED = 5


@dataclass(frozen=True)
class Use:
    """One such place.

    Attributes:
        chain: The `arrangements` of what was read.
        competing: Whether it takes the classes to compete, if it shows that.
        labels: What it has met them with.
        threshold: Above which it says yes, on the scale of what it has read; one, or one per class. It is
            empty where that depends on the scores or the batch.
        of_probabilities: Whether what it has read are probabilities, if it shows that.
        result: Of a decision.
    """

    chain: list[Value]
    rank: Rank
    competing: bool | None = None
    labels: Value | None = None
    threshold: tuple[float, ...] | None = None
    of_probabilities: bool | None = None
    ignore_index: int | None = None
    result: Value | None = None


def _at(node: Node, traced: TracedStep) -> Use | None:
    name = node.function
    if not node.operands or not node.outputs or not traced.is_predicted(read := node.operands[0]):
        return None
    if name in (*ALL_SOFTMAXES, *ALL_SIGMOIDS):
        return Use(arrangements(read), Rank.SQUASH, name in ALL_SOFTMAXES, of_probabilities=False)
    if name in (*CLASS_LOSSES, *BINARY_LOSSES):
        labels, ignored = node.argument(1, "target"), node.argument(None, "ignore_index")
        squashed = name == "binary_cross_entropy"
        return Use(arrangements(read), Rank.LOSS, name in CLASS_LOSSES, labels, None, squashed, ignored)
    if (
        name in ("argmax", "max")
        and not node.outputs[-1].floating
        and node.argument(1, "dim", "axis") is not None
    ):
        return Use(arrangements(read), Rank.DECISION, True, result=node.outputs[-1])
    if name in COMPARISONS:
        cut = 0.5 if name == "round" else node.argument(1, "other")
        cuts: tuple[float, ...] = (cut,) if isinstance(cut, int | float) else ()
        if isinstance(cut, Value) and not cut.fields and cut.count in (1, *read.shape[1:2]):
            cuts = tuple(traced.content(cut).flatten().tolist())
        if cuts or (isinstance(cut, Value) and cut.count < read.count and not traced.is_label(cut)):
            return Use(arrangements(read), Rank.DECISION, False, threshold=cuts, result=node.outputs[0])
    return None


def uses(traced: TracedStep) -> Iterator[Use]:
    """Yield them all, also those that are not per position."""
    yield from filter(None, (_at(node, traced) for node in traced.trace.nodes))
    for call in traced.trace.metrics:
        if call.classifies and traced.is_predicted(call.preds) and not is_decided(call.preds):
            competing, cut = call.preds.count > call.target.count, call.settings.get("threshold")
            decides = not {"thresholds", "n_bins"} & set(call.settings)
            yield Use(
                arrangements(call.preds),
                Rank.METRIC if decides else Rank.LOSS,
                competing,
                call.target,
                None if competing or not decides or cut is None else (cut,),
                ignore_index=call.settings.get("ignore_index"),
            )
    if traced.returned is not None:
        yield Use(arrangements(traced.returned), Rank.RETURNED)
    modules = [
        node for node in traced.trace.nodes if node.is_module and any(one.learned for one in node.outputs)
    ]
    for value in modules[-1].outputs if modules else ():
        if value.floating and (
            value.name in OUTPUT_NAMES or sum(bool(one.shape) for one in modules[-1].outputs) == 1
        ):
            yield Use([value], Rank.OUTPUT)


def is_decided(value: Value) -> bool:
    """Tell whether a value holds classes, though perhaps as floats."""
    origin = arrangements(value)[-1]
    return not origin.floating or (origin.node is not None and origin.node.function == "round")


def labels_met(own: list[Use], traced: TracedStep) -> Iterator[Value]:
    """Yield what may be the labels of some scores, the likeliest first, in any arrangement."""
    origin = own[0].chain[-1]
    after = set(traced.descendants(origin))
    metrics = [call.target for call in traced.trace.metrics if call.preds in after]
    yield from (one for one in (*metrics, *(use.labels for use in own)) if one and traced.is_label(one))
    mixed = {
        one
        for value in after
        for node in traced.trace.users.get(value, ())
        for one in node.sources
        if traced.is_label(one) and traced.inputs not in one.fields and one not in after
        if one is not selector(node)
    }
    if traced.labels is not None:
        mixed = {one for one in mixed if traced.labels.fields & one.fields} or mixed
    if mixed:  # a loss of the user's own making has its labels in several forms, which have one origin
        shared = set.intersection(*({one for one in value.ancestors() if one.fields} for value in mixed))
        likely = (one for one in shared if not (_is_one_hot(one) or _is_aside(one, mixed)))
        yield from sorted(likely, key=lambda one: -one.born)
    if traced.labels is not None:
        yield traced.labels
    unread = [
        one
        for one in traced.trace.fields
        if one is not traced.inputs and len(one.shape) > 1 and traced.is_label(one)
    ]
    unread = [one for one in unread if one not in origin.fields] or unread  # a model may take its labels too
    yield from unread if len(unread) == 1 else ()


def _is_aside(value: Value, mixed: set[Value]) -> bool:
    """Tell a mask such as `labels != 255`, or the `3 * labels` of a confusion matrix, from the labels."""
    if (node := value.node) and node.function in ("mul", "rmul") and type(node.leaves[-1]) is int:
        return True
    flags = arrangements(value)[-1]
    behind = (one for form in mixed for one in form.ancestors(lambda one: one is flags))
    return flags.boolean and not flags.is_field and any(one in flags.fields for one in behind)


def _is_one_hot(value: Value) -> bool:
    """Tell whether a step has spread labels over more values than the batch has."""
    return all(value.count > field.count for field in value.fields)


def class_axis(scores: tuple[int, ...], labels: tuple[int, ...], traced: TracedStep) -> int | None:
    """Return the axis of scores that has the classes, if they fit labels per position.

    0 is a binary model's none.
    """
    if not (len(scores) > 1 and scores[0] == traced.size and labels[:1] == (traced.size,)):
        return None
    inputs, places = traced.inputs.shape if traced.inputs else (), [side for side in labels[1:] if side > 1]
    axes = [len(scores) - 1, 1] if len(inputs) == 2 else [1, len(scores) - 1]

    def besides(axis: int) -> list[int]:
        return [side for place, side in enumerate(scores) if place not in (0, axis) and side > 1]

    if places and len(scores) > 2 and (fitting := [axis for axis in axes if besides(axis) == places]):
        return fitting[0]
    if not places or besides(0) != places:
        return None
    return axes[0] if len(scores) > 2 and len(scores) >= len(inputs) and (inputs or len(scores) > 3) else 0
