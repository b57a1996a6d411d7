"""Which rows of the batch some labels are about, where the step has filtered, split or reordered them."""

import torch
from torch import Tensor

from lightning_xai.model.capture.graph import CONVERSIONS, Value
from lightning_xai.model.capture.structure import named_data

_SELECTIONS = [
    "getitem",
    "index_select",
    "masked_select",
    "chunk",
    "split",
    "tensor_split",
    "narrow",
    "flip",
    "roll",
]
_MIXTURES = ("unique", "sort", "topk", "cat", "concat", "stack", "t", "T", "transpose")


def selects_nothing(value: Value) -> bool:
    """Tell whether a value is its node's first operand again, but for its type or axes of length 1."""
    node = value.node
    if node is None or not node.operands or node.operands[0].sides != value.sides:
        return False
    if node.function != "getitem":
        return node.function in CONVERSIONS
    index = node.argument(1)
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is Ellipsis or isinstance(part, int | slice) for part in parts)


def unconverted(value: Value) -> Value:
    """Return the earliest value that has the same numbers."""
    while value.node is not None and selects_nothing(value):
        value = value.node.operands[0]
    return value


def batch_rows(value: Value) -> tuple[Tensor, int] | None:
    """Return the batch's row behind each row of a value, and how many rows the batch has. None is unknown."""
    node, count = value.node, value.shape[0] if value.shape else 1
    if node is None:
        return (torch.arange(count), count) if value.is_field else None
    if node.function in _MIXTURES or not value.fields:
        return None
    if selects_nothing(value):
        return batch_rows(node.operands[0])
    if node.function in _SELECTIONS and (before := batch_rows(source := node.operands[0])) is not None:
        if source.shape[:1] != before[0].shape or any(one.content is None for one in node.operands[1:]):
            return None
        rows = before[0].view(-1, *[1] * (len(source.shape) - 1)).expand(source.shape)
        leaves = [
            rows if place == 0 else torch.as_tensor(leaf.content).cpu() if isinstance(leaf, Value) else leaf
            for place, leaf in enumerate(node.leaves)
        ]
        args, kwargs = node.template.fill(iter(leaves))
        chosen = list(named_data(node.call(*args, **kwargs)))[value.index][1]
        return (chosen.reshape(count, -1)[:, 0] if chosen.numel() else chosen.flatten()), before[1]
    known = (batch_rows(source) for source in node.sources)
    return next((one for one in known if one is not None and len(one[0]) == count), None)
