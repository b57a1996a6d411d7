"""The record of one step: each call that it made, and each tensor that went from one call to another."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.model.structure import Template
from lightning_xai.step.capture.operations import BRANCHES, EXITS

_FIRST_COUNTS = ("to", "type_as", "view_as", "reshape_as", "expand_as")


@dataclass(eq=False)
class Value:
    """A tensor as it was at one moment. Changing it in place makes a new value.

    Attributes:
        shape: The tensor's.
        floating: Whether it holds floats.
        boolean: Whether it holds flags.
        device: The tensor's.
        alive: Returns the tensor, as long as anyone else holds it.
        born: How many nodes came before it.
        content: The tensor itself, if it is a field, comes from outside the step, or is at most a matrix.
        kept: The tensor, if it is larger than a matrix and may be the step's predictions.
        node: The call that gave it. It is None for a field and for a tensor from outside the step.
        index: Which of that call's outputs it is.
        name: That of a field of the batch, or of one of a module's outputs.
        is_field: Whether the batch held it.
        writes: The values that changes in place have made of its memory, shared with its views.
        seen: How many of these it reflects.
        fields: The fields that it is computed from.
        learned: Whether it is computed from weights.
        returned: Whether it may have come back from outside torch, after something learned has left.
        key: Equal for values that are computed in the same way, also in another step.
    """

    shape: tuple[int, ...]
    floating: bool
    device: torch.device | None
    alive: Callable[[], Any]
    born: int
    content: Any = None
    node: "Node | None" = None
    index: int = 0
    name: str = ""
    is_field: bool = False
    writes: list["Value"] = field(default_factory=list)
    seen: int = 0
    fields: frozenset["Value"] = frozenset()
    learned: bool = False
    returned: bool = False
    key: int = 0
    kept: Any = None
    boolean: bool = False

    @property
    def count(self) -> int:
        """How many numbers it holds."""
        return torch.Size(self.shape).numel()

    @property
    def is_at_hand(self) -> bool:
        """Whether the trace holds its tensor."""
        return self.content is not None or self.kept is not None

    @property
    def tensor(self) -> Any:
        """Its tensor, where the trace holds it."""
        return self.content if self.kept is None else self.kept

    @property
    def is_module_output(self) -> bool:
        """Whether a module has returned it."""
        return self.node is not None and self.node.is_module

    @property
    def function(self) -> str:
        """The name of the torch function that gave it, if one did."""
        return "" if self.node is None else self.node.function

    @property
    def sides(self) -> tuple[int, ...]:
        """Its shape without the axes of length 1."""
        return tuple(side for side in self.shape if side != 1)

    def ancestors(self, stop: Callable[["Value"], bool] = lambda value: False) -> Iterator["Value"]:
        """Yield it and what it is computed from, once each, and do not look behind a value that stops."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (value := waiting.pop())
            if value.node is not None and not stop(value):
                waiting += (new := [one for one in dict.fromkeys(value.node.operands) if one not in seen])
                seen.update(new)


@dataclass(eq=False)
class Node:
    """One call of a torch function or of a module.

    Attributes:
        name: The function's, without underscores; or the module's within the root.
        call: The function, or the module.
        template: The nesting of `(args, kwargs)`.
        leaves: Their leaves, with a `Value` for each tensor.
        order: Its place in the step.
        autocast: The device type, and the type that autocast gave or None.
        result: Of a call by which a value leaves torch: the result, or for an array a weak reference.
    """

    name: str
    call: Any
    template: Template
    leaves: list[Any]
    order: float
    autocast: tuple[str, torch.dtype | None] = ("cpu", None)
    outputs: list[Value] = field(default_factory=list)
    result: Any = None

    def __post_init__(self) -> None:
        self.operands = [leaf for leaf in self.leaves if isinstance(leaf, Value)]
        self.is_module = isinstance(self.call, nn.Module)
        self.function = "" if self.is_module else self.name

    @property
    def sources(self) -> list[Value]:
        """The operands whose content matters, and not just their shape or type."""
        if self.function.endswith("_like") or self.function.startswith("new_"):
            return []
        return self.operands[:1] if self.function in _FIRST_COUNTS else self.operands

    def argument(self, position: int | None, *names: str, default: Any = None) -> Any:
        """Return an argument, however it was passed."""
        args, kwargs = self.template.fill(iter(self.leaves))
        if position is not None and position < len(args):
            return args[position]
        return next((kwargs[name] for name in names if name in kwargs), default)


@dataclass(frozen=True)
class MetricCall:
    """An update of a torchmetrics object, or a call of one of its functions.

    Attributes:
        settings: Its further arguments, or the object's attributes.
        family: The module of torchmetrics that defines it.
        owner: The `id` of the object, or 0 for a function.
    """

    preds: Any  # a `Value`, or for a detector's metric the values of its dicts by name
    target: Any
    settings: dict[str, Any]
    family: str
    owner: int
    order: float


@dataclass
class Trace:
    """All that one step did.

    Attributes:
        added: The nodes that `derived` has made.
        box_metrics: The calls of metrics for detection, which `metrics` does not list.
        logged: What was given to `self.log`, by name: a `Value`, a number or a metric object.
        stored: The fields that the step has returned, or has appended to a list of the module.
        fields: The batch's tensors, arrays and lists of texts.
        named: These by name. One tensor can have several, as the empty target of images without objects.
        current: The latest value of each tensor, by its `id`.
        first: The earliest.
        users: The nodes that read each value, once the trace is complete.
    """

    nodes: list[Node] = field(default_factory=list)
    added: list[Node] = field(default_factory=list)
    metrics: list[MetricCall] = field(default_factory=list)
    box_metrics: list[MetricCall] = field(default_factory=list)
    logged: list[tuple[str, Any]] = field(default_factory=list)
    stored: set[Value] = field(default_factory=set)
    fields: list[Value] = field(default_factory=list)
    named: dict[str, Value] = field(default_factory=dict)
    current: dict[int, Value] = field(default_factory=dict)
    first: dict[int, Value] = field(default_factory=dict)
    users: dict[Value, list[Node]] = field(default_factory=dict)

    def find(self, tensor: Any) -> Value | None:
        """Return the latest value of a tensor that the step has seen."""
        value = self.current.get(id(tensor))
        return value if value is not None and value.alive() is tensor else None

    def complete(self, learns: Callable[[nn.Module], bool]) -> None:
        """Work out what each value is computed from."""
        for value in self.fields:
            value.fields, value.key = frozenset([value]), hash(("field", value.name))
        left = float("inf")  # when something learned first left torch
        for node in self.nodes:
            self._outside(node.operands, left)
            self.connect(node, node.is_module and learns(node.call), not node.operands and node.order > left)
            if node.function in EXITS - BRANCHES and node.operands[0].learned:
                left = min(left, node.order)
        self._outside((value for call in self.metrics for value in (call.preds, call.target)), left)

    def _outside(self, values: Iterable[Value], left: float) -> None:
        for value in values:
            if value.node is None and not value.is_field:
                value.key, value.learned = id(value.content), isinstance(value.content, nn.Parameter)
                value.returned = value.born > left and not value.learned

    def connect(self, node: Node, learns: bool = False, returns: bool = False) -> None:
        """Pass on what is known of a node's operands to its outputs."""
        for operand in node.operands:
            self.users.setdefault(operand, []).append(node)
        sources = node.sources
        key = hash((node.name, node.is_module, node.template.outline(), *map(leaf_key, node.leaves)))
        fields = frozenset().union(*(one.fields for one in sources))
        learned = learns or any(one.learned for one in sources)
        returned = returns or any(one.returned for one in sources)
        for output in node.outputs:
            if not output.is_field:
                output.fields, output.learned, output.returned = fields, learned, returned
                output.key = hash((key, output.index))

    def release(self) -> None:
        """Break the cycles between nodes and values, so that their tensors are freed at once."""
        for node in (*self.nodes, *self.added):
            for value in (*node.outputs, *node.operands):
                value.writes.clear()
            node.outputs = []
        for part in vars(self).values():
            part.clear()


def leaf_key(leaf: Any) -> Any:
    """Return something hashable that is equal for equal arguments of a call."""
    if isinstance(leaf, Value):
        return leaf.key
    plain = isinstance(leaf, int | float | str | torch.dtype | torch.device | None) or hasattr(leaf, "dtype")
    return repr(leaf) if plain or isinstance(leaf, list | tuple) else id(leaf)


def derived(trace: Trace, function: Callable[..., Tensor], before: Node, *operands: Any) -> Value:
    """Return a value that the step did not compute, but could have just before one of its nodes."""
    leaves: list[Any] = []
    template = Template.of(((None,) * len(operands), {}), leaves)
    assert template is not None
    node = Node(function.__name__, function, template, list(operands), before.order - 0.5, before.autocast)
    result = function(*(own.tensor if isinstance(own, Value) else own for own in operands))
    node.outputs = [Value(tuple(result.shape), True, result.device, lambda: None, 0, result, node)]
    trace.connect(node)
    trace.added.append(node)
    return node.outputs[0]


def constant(tensor: Any) -> Value:
    """Return a value for a tensor that the trace has not seen, such as one that came from NumPy."""
    value = Value(tuple(tensor.shape), tensor.is_floating_point(), tensor.device, lambda: None, 0, tensor)
    value.key = id(tensor)
    return value
