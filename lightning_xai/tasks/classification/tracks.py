"""Going back from a tensor that a step has judged to the logits behind it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.model.capture.graph import Node, Value
from lightning_xai.model.capture.layouts import ALL_SOFTMAXES, SIGMOIDS, SOFTMAXES
from lightning_xai.model.capture.rows import selects_nothing, unconverted
from lightning_xai.model.inputs import widen


@dataclass(frozen=True)
class Scores:
    """A value that holds a row of scores per sample.

    Attributes:
        width: How many scores a sample has.
        transposed: Whether the samples are its columns.
        squash: The softmax or sigmoid that lay between it and the judged tensor. It holds logits then.
        versus_rest: The one column of that softmax that was judged.
        selection: The mask or the indices by which only some of its rows were judged.
    """

    value: Value
    width: int
    transposed: bool = False
    squash: str = ""
    versus_rest: int | None = None
    selection: Value | None = None

    @property
    def count(self) -> int:
        """How many samples it is about."""
        return self.value.count // max(self.width, 1)

    @property
    def matrix(self) -> Tensor:
        """Its content, (samples, width)."""
        return as_matrix(self.value.content, self.width, self.transposed)

    def order_key(self) -> int:
        """Return a key that is equal for scores of which the same class is the largest."""
        value = self.value
        while (node := value.node) is not None and self.width > 1 and _keeps_order(node):
            value = track(node.operands[0], self.width).value
        return value.key

    def module_outputs(self) -> set[int]:
        """Return the keys of the last outputs of networks that it is computed from."""
        return {value.key for value in self.value.ancestors(is_network_output) if is_network_output(value)}


def as_matrix(scores: Any, width: int, transposed: bool) -> Tensor:
    """Return scores as (samples, width), in at least float32."""
    scores = widen(torch.tensor(scores) if isinstance(scores, np.ndarray) else scores)
    return (scores.T if transposed else scores).reshape(-1, width)


def is_network_output(value: Value) -> bool:
    """Tell whether a module has given a value."""
    return value.node is not None and value.node.is_module


def _keeps_order(node: Node) -> bool:
    if node.function in ("div", "truediv", "mul", "rmul") and len(node.leaves) == 2:
        factor = node.leaves[1]
        if isinstance(factor, Value):
            return factor.count == 1 and not factor.fields and bool(factor.content > 0)
        return isinstance(factor, int | float) and factor > 0
    return node.function == "exp"


def _along_classes(node: Node, width: int) -> bool:
    shape, axis = node.operands[0].shape, node.argument(1, "dim")
    axis = len(shape) - 1 if axis is None else axis % max(len(shape), 1)
    return shape[axis:][:1] == (width,) and all(side == 1 for side in shape[axis + 1 :])


def row_selection(value: Value) -> Value | None:
    """Return the index if a value is `source[index]`, for rows that the model has not chosen."""
    if value.node is None or value.node.function != "getitem":
        return None
    index = value.node.argument(1)
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    whole = all(part is Ellipsis or part == slice(None) for part in rest)
    chosen = isinstance(first, Value) and len(first.shape) == 1 and first.fields and not first.learned
    return first if whole and chosen else None


def _column(value: Value) -> int | None:
    """Return `k` if a value is `source[:, k]` of a matrix."""
    node = value.node
    if node is None or node.function != "getitem" or len(node.operands[0].shape) != 2:
        return None
    index = node.argument(1)
    if not isinstance(index, tuple) or len(index) != 2 or index[0] not in (slice(None), Ellipsis):
        return None
    columns = range(node.operands[0].shape[1])
    chosen = (
        [columns[index[1]]]
        if isinstance(index[1], int)
        else columns[index[1]]
        if isinstance(index[1], slice)
        else []
    )
    return chosen[0] if len(chosen) == 1 else None


def track(value: Value, width: int, transposed: bool = False, unselect: bool = False) -> Scores:
    """Go back through conversions, one softmax or sigmoid, and with `unselect` a choice of rows."""
    scores = Scores(value, width, transposed)
    while not transposed and (node := scores.value.node) is not None and node.operands:
        source, squashes = node.operands[0], not scores.squash
        if not source.floating or source.content is None:
            break
        if selects_nothing(scores.value):
            scores = replace(scores, value=source)
        elif unselect and scores.selection is None and (index := row_selection(scores.value)) is not None:
            scores = replace(scores, value=source, selection=index)
        elif (squashes and node.function in SIGMOIDS) or (
            squashes and node.function in ALL_SOFTMAXES and _along_classes(node, scores.width)
        ):
            scores = replace(scores, value=source, squash=node.function)
        elif squashes and scores.width == 1 and (column := _column(scores.value)) is not None:
            softmax = unconverted(source).node
            if (
                softmax is None
                or softmax.function not in SOFTMAXES
                or not _along_classes(softmax, source.shape[1])
            ):
                break
            scores = replace(scores, value=source, width=source.shape[1], versus_rest=column)
        else:
            break
    return scores
