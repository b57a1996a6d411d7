"""The calls by which a step turns scores into classes: an argmax, a sort, a threshold or a rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Node, Value, derived
from lightning_xai.step.traced import TracedStep

# For each: 1 if the largest score comes first, and the place of `dim` among the arguments.
_RANKINGS = {"argmax": (1, 1), "max": (1, 1), "topk": (1, 2), "argmin": (-1, 1), "min": (-1, 1)}
SORTS = ("sort", "argsort")


@dataclass(frozen=True, eq=False)
class Decision:
    """One such call.

    Attributes:
        source: The scores that it read.
        result: The classes, or the flags, that it gave.
        axis: The axis of `source` that has the classes, or None if each score is decided on alone.
        sign: 1 if the largest score wins or a score above the threshold means yes, and -1 for the opposite.
        thresholds: One for all columns, or one for each. It is None for a ranking.
        implied: Whether we have computed `source` ourselves, as the difference in `a > b`.
    """

    node: Node
    source: Value
    result: Value
    axis: int | None = None
    sign: int = 1
    thresholds: tuple[float, ...] | None = None
    implied: bool = False


def decision_at(node: Node, step: TracedStep) -> Decision | None:
    """Return the decision that a node is, if it is one."""
    name, scores = (
        node.function,
        [operand for operand in node.operands if operand.learned and operand.floating],
    )
    if not scores or not node.outputs:
        return None
    result = node.outputs[-1]
    if name in _RANKINGS or name in SORTS:
        return _ranking(node) if not result.floating and scores[0].shape else None
    if name in ops.ABOVE | ops.BELOW:
        return _threshold(node, step, scores)
    if name == "bucketize":
        return _levels(node, step, scores[0], node.argument(1, "boundaries"))
    if name == "round" and len(result.sides) <= 1 and (top := _clamped_at(result, step)) > 1:
        return _levels(node, step, scores[0], torch.arange(top, device=result.device) + 0.5)
    if name in ("round", "sign"):
        return Decision(node, scores[0], result, thresholds=(0.5 if name == "round" else 0.0,))
    return None


def _ranking(node: Node) -> Decision | None:
    source, (sign, place) = node.operands[0], _RANKINGS.get(node.function, (-1, 1))
    if node.function in SORTS and node.argument(2, "descending"):
        sign = 1
    if node.function == "topk" and not node.argument(3, "largest", default=True):
        sign = -1
    axis = node.argument(place, "dim", "axis")
    if axis is None and node.function.startswith("argm"):  # over all numbers, as for a batch of one
        if len(source.sides) != 1:
            return None
        axis = source.shape.index(source.count)
    return Decision(node, source, node.outputs[-1], (-1 if axis is None else axis) % len(source.shape), sign)


def _threshold(node: Node, step: TracedStep, scores: list[Value]) -> Decision | None:
    left, right = node.argument(0, "input"), node.argument(1, "other")
    sign, result = 1 if node.function in ops.ABOVE else -1, node.outputs[0]
    if left not in scores or (right in scores and right.count > left.count):
        left, right, sign = right, left, -sign
    if not isinstance(right, Value):
        return Decision(node, left, result, None, sign, (float(right),))
    if (
        not right.fields
        and left.count == result.count
        and right.count in (1, *result.shape[1:2], *left.sides[-1:])
    ):
        return Decision(node, left, result, None, sign, tuple(step.content(right).flatten().tolist()))
    if len(result.sides) > 2:  # the difference of two maps would cost too much for a rare case
        return Decision(node, left, result, None, sign, ())
    step.content(left), step.content(right)
    return Decision(node, derived(step.trace, torch.sub, node, left, right), result, None, sign, (0.0,), True)


def _above(scores: Tensor, cuts: Tensor) -> Tensor:
    return scores.reshape(-1, 1) - cuts


def _levels(node: Node, step: TracedStep, source: Value, cuts: Value | Tensor) -> Decision | None:
    """Return the rounding of one number to a class as a comparison with each cut between two classes."""
    if len(source.sides) > 1:
        return None
    return Decision(
        node, derived(step.trace, _above, node, source, cuts), node.outputs[0], 1, 1, (0.0,), True
    )


def _clamped_at(value: Value, step: TracedStep) -> int:
    """Return the upper end of a clamp just before or after a rounding, or 0."""
    assert value.node is not None
    before = value.node.operands[0]
    while before.node is not None and before.function in (*ops.CONVERSIONS, "getitem"):
        before = before.node.operands[0]
    converted = (user.outputs[0] for user in step.trace.users.get(value, ()) if user.outputs)
    later = (user for own in (value, *converted) for user in step.trace.users.get(own, ()))
    for node in (before.node, *later):
        if node is not None and node.function in ("clamp", "clip"):
            top = node.argument(2, "max")
            return int(top) if isinstance(top, int | float) else 0
    return 0
