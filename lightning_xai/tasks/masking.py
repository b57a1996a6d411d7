"""Which labelled positions a step leaves out, as by `(losses * valid).sum()` or `right[tokens != 0]`.

A position is left out if every way from the scores to a judgement of the labels passes a mask that hides it.
So the labels in a Dice loss, which are multiplied in like a mask, hide nothing.
"""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lightning_xai.model.capture.graph import Node, Value
from lightning_xai.model.capture.layouts import BINARY_LOSSES, DISTANCES, arrangements, mask_of
from lightning_xai.tasks.following import TracedStep

_PRODUCTS = ("mul", "rmul", "imul", "multiply", "and", "rand", "iand", "logical_and", "bitwise_and")
_Mask = tuple[Value, bool]  # and whether it keeps the positions where it is not 0


@dataclass(frozen=True)
class _Way:
    """What has happened to the scores on all ways to a value.

    Attributes:
        masks: Those that they have passed.
        touched: Whether the labels have had any part.
        met: Whether that was as labels, and not as a mask.
    """

    masks: frozenset[_Mask] = frozenset()
    touched: bool = False
    met: bool = False

    def meeting(self, labels: Value) -> "_Way":
        """Go on past the labels.

        A mask on the scores alone has changed the predictions, and hides nothing.
        """
        both = {one.key for one in labels.ancestors()}
        return _Way(frozenset(one for one in self.masks if self.met or one[0].key in both), True, True)


def selector(node: Node) -> Value | None:
    """Return the flags by which a call picks or replaces values."""
    if node.function == "where" and len(node.leaves) == 3:  # as a method, it has them second
        return next((one for one in node.operands[:2] if one.boolean), None)
    if node.function in ("masked_fill", "setitem") and len(node.operands) > 1 and node.operands[1].boolean:
        return node.operands[1]
    return mask_of(node)


def _mask_at(node: Node, ways: dict[Value, _Way]) -> _Mask | None:
    if node.function in _PRODUCTS:
        mask = next((one for one in node.operands if one not in ways), None)
    elif node.function in (*BINARY_LOSSES, *DISTANCES):
        mask = node.argument(2 if node.function.startswith("binary") else None, "weight")
    else:
        mask = selector(node)
    if not isinstance(mask, Value) or mask.learned or not mask.fields:
        return None
    if node.function != "where":
        return mask, node.function not in ("masked_fill", "setitem")
    taken = [isinstance(one, Value) and one in ways for one in node.leaves if one is not mask]
    return None if all(taken) else (mask, taken[0])


def _past(node: Node, ways: dict[Value, _Way], labels: Value) -> _Way:
    before, mask = [ways[one] for one in node.sources if one in ways], _mask_at(node, ways)
    theirs = [one for one in node.sources if one not in ways and one.fields & labels.fields]
    way = _Way(
        frozenset.intersection(*(one.masks for one in before)),
        bool(theirs) or any(one.touched for one in before),
        any(one.met for one in before),
    )
    for one in theirs:
        way = way.meeting(one) if one.shape and not (mask and one is mask[0]) else way
    return _Way(way.masks | {mask}, way.touched, way.met) if mask else way


def _kept(mask: _Mask, shape: torch.Size, traced: TracedStep) -> Tensor | None:
    """Return the flags of a mask for labels of a shape, or None if it is not one of their positions."""
    value, own = mask[0], mask[0].shape
    if value.count == shape.numel():
        own = shape
    elif shape[: len(own)] == own:
        own = (*own, *[1] * (len(shape) - len(own)))
    elif len(own) != len(shape) or any(a not in (1, b) for a, b in zip(own, shape, strict=True)):
        return None
    return (traced.content(value).reshape(own) != 0) == mask[1]


def without_unpicked(labels: Tensor, fill: float, judged: Value, traced: TracedStep) -> Tensor:
    """Return labels with `fill` wherever the step has not picked them, as by `judged = labels[valid]`."""
    masks = (mask_of(one.node) for one in arrangements(judged)[:-1] if one.node)
    for mask in (mask for mask in masks if mask is not None and not mask.learned):
        kept = traced.content(mask).to(labels.device) != 0
        if not kept.numel() or labels.numel() % kept.numel():
            raise ValueError(
                "The step picks some of its labels in a way that we cannot follow. Pass "
                "Recorder(ignore_index=...)."
            )
        labels = torch.where(kept.reshape(-1, 1), labels.reshape(kept.numel(), -1), fill).view(labels.shape)
    return labels


def without_masked(labels: Tensor, fill: float, scores: Value, source: Value, traced: TracedStep) -> Tensor:
    """Return labels with `fill` wherever the step leaves them out.

    Args:
        labels: As the task takes them.
        fill: Marks a label as missing.
        scores: The earliest form of the predictions.
        source: The labels in the trace.
        traced: Those of the step.
    """
    ways, read = {scores: _Way()}, set[Value]()
    for node in traced.trace.nodes:
        if node.outputs and any(one in ways for one in node.sources):
            ways |= dict.fromkeys(node.outputs, _past(node, ways, source))
            read.update(node.sources)
    ends = [ways[call.preds].meeting(call.target) for call in traced.trace.metrics if call.preds in ways]
    ends = ends or [way for value, way in ways.items() if way.touched and value not in read]
    if not (any(way.met for way in ends) and all(way.masks for way in ends)):
        return labels
    hidden = torch.ones_like(labels, dtype=torch.bool)
    for masks in {way.masks for way in ends}:
        flags = [
            one.to(labels.device) for mask in masks if (one := _kept(mask, labels.shape, traced)) is not None
        ]
        hidden &= ~reduce(torch.logical_and, flags, hidden.new_ones(()))
    return labels.masked_fill(hidden, fill)
