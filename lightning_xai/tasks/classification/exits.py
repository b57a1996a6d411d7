"""A step that decides outside torch, where we cannot see how."""

from lightning_xai.model.capture.graph import BRANCHES, EXITS, Node, Trace, Value
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.tasks.classification.hints import REMEDY
from lightning_xai.tasks.classification.tracks import Scores

_ELEMENTS = ("getitem", "unbind")


def check_exits(trace: Trace, scores: Scores, labels: Value | None) -> None:
    """Refuse a step that has not decided in torch, and does more with its scores outside than store them."""
    left, used = None, False
    for node in (node for node in trace.nodes if node.function in EXITS):
        value, is_kept = node.operands[0], callable(node.result) and node.result() is not None
        if node.function in BRANCHES:  # as in `1 if p > 0.2 else 0 for p in scores`
            compared = value.node.operands if value.node and not value.shape and scores.width <= 2 else []
            if any(_is_element(one) and _is_of(one, scores) for one in compared) and scores.count > 1:
                left, used = node, True
        elif (value.shape[:1] == (scores.count,) or _is_element(value)) and _is_of(value, scores):
            left, used = left or node, used or not is_kept
        elif labels is not None and value.fields == labels.fields and value.shape and scores.width <= 2:
            used |= not is_kept
    if left and (used or _computes_outside(trace, left)):
        raise ValueError(
            "The step takes its scores out of torch, where we cannot see how it decides. If it compares a "
            f"probability with a threshold, pass Recorder(threshold=...). Otherwise: {REMEDY}"
        )


def _is_element(value: Value) -> bool:
    return (node := unconverted(value).node) is not None and node.function in _ELEMENTS


def _is_of(value: Value, scores: Scores) -> bool:
    own = Scores(value, 1).module_outputs() & scores.module_outputs()
    return value.floating and bool(own) and value.fields <= scores.value.fields


def _computes_outside(trace: Trace, left: Node) -> bool:
    """Tell whether a fraction that torch has not computed comes into it, as by `self.log`, after an exit."""
    known = [node.result for node in trace.nodes if isinstance(node.result, float)]
    return any(
        isinstance(number := node.leaves[0], float) and number not in known
        for node in trace.nodes
        if node.function == "tensor" and node.order > left.order and len(node.leaves) and not node.operands
    )
