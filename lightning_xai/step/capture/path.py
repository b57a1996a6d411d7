"""The part of a trace that leads to one value, as a program that runs on other inputs and other weights."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.model.structure import Template, named_data
from lightning_xai.step.capture.graph import Node, Value
from lightning_xai.step.capture.operations import BRANCHES, EXITS

# A step reads sizes off its batch, as in `x.view(len(x), -1)`, and these calls get them as plain numbers.
_RESHAPES = ("view", "reshape", "unflatten", "split", "narrow", "getitem")
_MAKERS = [
    "expand",
    "repeat",
    "arange",
    "zeros",
    "ones",
    "empty",
    "full",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
]
_INDEXERS = [
    "gather",
    "index_select",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "take_along_dim",
]


class LeftThePath(ValueError):
    """On these inputs, the step's own Python would not have done what was recorded."""


@dataclass(frozen=True)
class _Slot:
    """Stands for a value among a call's leaves."""

    number: int


@dataclass(frozen=True)
class _Call:
    """A node, without its tensors.

    Attributes:
        outputs: The slot of each output, by its place in the result.
        last_uses: The slots that no later call reads.
        sizes: The places among `leaves` of numbers that may count the batch's samples.
        expected: Where a value leaves torch: what Python got.
    """

    name: str
    function: Callable[..., Any] | None  # None for a module
    template: Template
    leaves: list[Any]
    outputs: dict[int, int]
    last_uses: list[int]
    sizes: list[int]
    autocast: tuple[str, torch.dtype | None]
    expected: Any


class Path:
    """Repeats calls of a step, in their order. Modules and their tensors are found by name in any root.

    Attributes:
        picks_rows: Whether it indexes the first axis with a tensor, which may not fit another batch size.
        counts_up: Whether it calls `arange`.
        half_precision: Whether any of it ran under autocast.
    """

    def __init__(
        self, result: Value, arguments: Sequence[Value], root: nn.Module | None, exits: Sequence[Node] = ()
    ) -> None:
        """Cut it out of a trace.

        Args:
            result: What it computes.
            arguments: The values that it is given. All else that it reads is computed or held constant.
            root: The module whose weights it reads.
            exits: The calls at which Python has read a value. Each must give the same again.
        """
        given = set(arguments)
        ends = [result, *(operand for node in exits for operand in node.operands)]
        values = dict.fromkeys(one for end in ends for one in end.ancestors(given.__contains__))
        slots = {value: number for number, value in enumerate(dict.fromkeys([*arguments, *values]))}
        made = {value.node: None for value in values if value.node is not None and value not in given}
        nodes = sorted([*made, *exits], key=attrgetter("order"))
        last = {operand: node for node in nodes for operand in node.operands if operand is not result}
        self._calls = [
            _call(node, slots, [v for v in node.operands if last.get(v) is node]) for node in nodes
        ]
        self._result, self._count = slots[result], len(arguments)
        constants = [value for value in values if value.node is None and value not in given]
        names = _tensor_names(root) if constants and root is not None else {}
        self._constants = [(slots[v], names.get(id(v.content)), v.content, bool(v.writes)) for v in constants]
        self.picks_rows = any(map(_picks_rows, nodes))
        self.counts_up = any(node.function == "arange" for node in nodes)
        self.half_precision = any(node.autocast[1] is not None for node in nodes)

    def has_sizes(self, rows: int) -> bool:
        """Tell whether any of its numbers may be the size of a batch that had `rows`."""
        return any(call.leaves[place] % rows == 0 for call in self._calls for place in call.sizes)

    def run(self, root: Any, arguments: Sequence[Any], resize: tuple[int, int] | None = None) -> Any:
        """Return the result. `resize` is the recorded batch's size and this one's, to adapt sizes to."""
        held = dict(enumerate(arguments[: self._count]))
        for slot, name, content, changed in self._constants:
            tensor = content if name is None else _named(root, name)
            held[slot] = tensor.clone() if changed else tensor
        for call in self._calls:
            leaves = [held[leaf.number] if isinstance(leaf, _Slot) else leaf for leaf in call.leaves]
            if resize is not None:
                _resize(leaves, call, *resize)
            args, kwargs = call.template.fill(iter(leaves))
            function = call.function or (root.get_submodule(call.name) if call.name else root.forward)
            with _autocast(*call.autocast):
                result = function(*args, **kwargs)
            if call.function and call.name in EXITS:
                _check_exit(call, result)
            else:
                outputs = [one for _, one in named_data(args[0] if result is None else result)]
                held |= {slot: outputs[index] for index, slot in call.outputs.items()}
            for slot in call.last_uses:
                held.pop(slot, None)
        return held[self._result]


def _call(node: Node, slots: dict[Value, int], last_uses: list[Value]) -> _Call:
    numbers = [place for place, leaf in enumerate(node.leaves) if type(leaf) is int]
    if node.function == "getitem":  # the ends of a slice of the first axis
        numbers = [place for place in numbers if place <= 2]
    reshapes = node.function in _RESHAPES and bool(node.operands[0].fields)
    sized = (reshapes or node.function in _MAKERS) and numbers and node.leaves[numbers[0]] >= 0
    return _Call(
        node.name,
        None if node.is_module else node.call,
        node.template,
        [_Slot(slots[leaf]) if isinstance(leaf, Value) else leaf for leaf in node.leaves],
        {output.index: slots[output] for output in node.outputs if output in slots},
        [slots[value] for value in last_uses],
        [place for place in numbers[:2] if sized and node.leaves[place] > 0],
        node.autocast,
        node.result,
    )


def _resize(leaves: list[Any], call: _Call, recorded: int, rows: int) -> None:
    places = [place for place in call.sizes if leaves[place] % recorded == 0]
    for place in places if call.name == "getitem" else places[:1]:
        leaves[place] = leaves[place] // recorded * rows


def _autocast(device: str, dtype: torch.dtype | None) -> Any:
    now = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return nullcontext() if now == dtype else torch.autocast(device, dtype, dtype is not None)


def _check_exit(call: _Call, result: Any) -> None:
    if call.name in BRANCHES and result != call.expected:
        raise LeftThePath("the step branches on the values of its inputs, and these take another branch")
    if call.name in ("numpy", "array", "dlpack") or result != call.expected:
        raise LeftThePath("the step reads values of its inputs into Python, which we cannot follow")


def _picks_rows(node: Node) -> bool:
    if node.function in ("getitem", "setitem") and len(node.leaves) > 1:
        index = node.leaves[1]
        is_mask = isinstance(index, Value) and getattr(index.content, "dtype", None) == torch.bool
        return isinstance(index, Value) and not is_mask and bool(node.operands[0].fields)
    return node.function in _INDEXERS and node.argument(2 if "along" in node.name else 1, "dim") == 0


def _tensor_names(root: nn.Module) -> dict[int, tuple[str, str]]:
    """Return the module and the attribute of each of a model's tensors, by its `id`."""
    return {
        id(tensor): (path, name)
        for path, module in root.named_modules()
        for name, tensor in (
            *vars(module).items(),
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        )
        if isinstance(tensor, Tensor)
    }


def _named(root: nn.Module, name: tuple[str, str]) -> Any:
    return getattr(root.get_submodule(name[0]), name[1])
