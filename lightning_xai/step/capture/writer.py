"""Adding calls to a trace, with the bookkeeping that views and changes in place need."""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.model.compat import place_in_memory, share_memory
from lightning_xai.model.structure import Template, is_data, named_data
from lightning_xai.step.capture.graph import MetricCall, Node, Trace, Value
from lightning_xai.step.capture.operations import CONVERSIONS, EXITS, PERMUTATIONS, READERS, SQUASHES

_PASSED_ON = CONVERSIONS | PERMUTATIONS | SQUASHES | {"getitem", "unbind", "masked_select", "exp", "log"}


def _harmless(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a fault of ours until the step is over, so that the user's code never sees it."""

    @wraps(method)
    def guarded(self: "TraceWriter", *args: Any) -> Any:
        try:
            return None if self.error else method(self, *args)
        except Exception as error:
            self.error = error
            return None

    return guarded


def after_writes(view: Tensor, *writes: Tensor) -> Tensor:
    """Stands for a tensor that shows the memory of an earlier one, perhaps changed since through others."""
    return view


class TraceWriter:
    """Writes the trace of one step.

    Args:
        keeps_maps: Whether to keep the tensors larger than a matrix that may be the predictions: those that
            the last module has returned, and those that a loss or a decision has read.

    Attributes:
        error: What went wrong in here, if anything.
    """

    def __init__(self, keeps_maps: bool = False) -> None:
        self._keeps_maps, self._returned = keeps_maps, list[Value]()
        self.trace = Trace()
        self._places: dict[Hashable, Value] = {}
        self.error: Exception | None = None

    def mark(self) -> tuple[int, int]:
        """Return how many nodes and calls of metrics there are so far."""
        return len(self.trace.nodes), len(self.trace.metrics)

    def add_fields(self, batch: Any) -> None:
        """Note the batch's fields, with a copy of each, since the step may change them."""
        for name, data in named_data(batch):
            first = self.trace.first[id(data)] if self.trace.find(data) else self._new(data)
            if not first.is_field:
                first.node, first.name, first.is_field, first.content = None, name, True, _copy(data)
                self.trace.fields.append(first)
            self.trace.named[name] = first

    def _new(self, data: Any) -> Value:
        if isinstance(data, Tensor):
            shape = (data.size(0),) if data.is_nested else tuple(data.shape)
            # `Module.to` may swap a weight's content, which it refuses while a weak reference is left.
            alive = (lambda: data) if isinstance(data, nn.Parameter) else weakref.ref(data)
            value = Value(shape, data.is_floating_point(), data.device, alive, len(self.trace.nodes))
            value.boolean = data.dtype == torch.bool
            if (place := place_in_memory(data)) is not None:
                self._places[place] = value
        else:
            shape, floating = np.shape(data), isinstance(data, np.ndarray) and data.dtype.kind == "f"
            value = Value(shape, floating, None, lambda: data, len(self.trace.nodes))
        if self.trace.find(data) is None:
            self.trace.first[id(data)] = value
        self.trace.current[id(data)] = value
        return value

    def _value(self, leaf: Any) -> Any:
        """Return the value that a leaf has now, or the leaf itself if it is a constant."""
        if not is_data(leaf):
            return leaf
        if (value := self.trace.find(leaf)) is None:
            if isinstance(leaf, list | tuple):
                return leaf
            # No mode sees `as_subclass`, by which MONAI and torchvision wrap and unwrap their tensors.
            if not isinstance(leaf, Tensor) or (value := self._places.get(place_in_memory(leaf))) is None:
                value = self._new(leaf)
                value.content = leaf
                return value
        elif value.seen == len(value.writes):
            return value
        operands = [value, *value.writes[value.seen :]]
        name = "" if operands[1:] else "as_subclass"
        template = Template.of(((None,) * len(operands), {}), [])
        assert template is not None
        return self._output(self._append(Node(name, after_writes, template, operands, 0)), leaf, value)

    def _append(self, node: Node) -> Node:
        node.order = len(self.trace.nodes)
        self.trace.nodes.append(node)
        return node

    def _output(self, node: Node, data: Any, base: Value | None, index: int = 0) -> Value:
        value = self._new(data)
        value.node, value.index = node, index
        if base is not None:
            value.writes, value.seen = base.writes, len(base.writes)
        if len(value.sides) <= 2:
            value.content = data.detach() if isinstance(data, Tensor) else _copy(data)
        node.outputs.append(value)
        return value

    @_harmless
    def before_write(self, tensor: Tensor, name: str) -> None:
        """Save the content of all values that share the memory of a tensor that a call is about to change."""
        if name in READERS:
            self._keep(self._value(tensor))
        writes = self._value(tensor).writes
        for value in (value for node in self.trace.nodes for value in node.outputs):
            if value.writes is writes and value.seen == len(writes):
                value.content, value.kept = (
                    one if one is None else _copy(one) for one in (value.content, value.kept)
                )

    def _keep(self, read: Value) -> None:
        for value in _with_its_sources(read) if self._keeps_maps and read.floating else ():
            if value in self._returned:
                self._returned.remove(value)
            elif value.content is value.kept is None and value.seen == len(value.writes):
                value.kept = value.alive()

    @_harmless
    def begin(self, name: str, call: Any, args: Any, kwargs: Any) -> Node:
        """Return the node of a call, with its operands as they are now."""
        leaves: list[Any] = []
        template = Template.of((tuple(args), kwargs), leaves) if not is_data(args) else None
        if template is None:  # arguments that are all texts are no list of texts
            template = Template.of(((None,) * len(args), kwargs), leaves)
            leaves = [*args, *leaves[len(args) :]]
        assert template is not None
        node = Node(name, call, template, list(map(self._value, leaves)), 0)
        kind = next((one.device.type for one in node.operands if one.device is not None), "cpu")
        if kind != "meta":
            node.autocast = kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return node

    @_harmless
    def end(self, node: Node, result: Any, changed: Tensor | None = None) -> None:
        """Add a node with its result. `changed` is the tensor that the call has changed in place."""
        if node.function in EXITS and node.operands:
            node.result = weakref.ref(result) if isinstance(result, np.ndarray) else result
            self._append(node)
            return
        for operand in node.operands[:2] if node.function in READERS and changed is None else ():
            self._keep(operand)
        operands = [(one, data) for one in node.operands if isinstance(data := one.alive(), Tensor)]
        for index, (name, data) in enumerate(named_data(changed if result is None else result)):
            same = next((one for one, tensor in operands if tensor is data), None)
            written = same is not None and (data is changed or (node.is_module and same.floating))
            if same is not None and not written:  # as by `.float()` on floats
                continue
            if not node.outputs:
                self._append(node)
            views = (
                one for one, tensor in operands if isinstance(data, Tensor) and share_memory(tensor, data)
            )
            value = self._output(node, data, same or next(views, None), index)
            value.name = name
            if written:
                value.writes.append(value)
                value.seen += 1
        if (
            node.is_module
            and self._keeps_maps
            and (large := [one for one in node.outputs if one.content is None])
        ):
            for value in self._returned:
                value.kept = None
            for value in large:
                value.kept = value.alive()
            self._returned = large

    @_harmless
    def add_metric(self, preds: Any, target: Any, settings: dict[str, Any], family: str, owner: int) -> None:
        """Note a call of torchmetrics."""
        details = settings, family, owner, len(self.trace.nodes)
        if isinstance(preds, Tensor) and isinstance(target, Tensor):
            predictions, labels = self._value(preds), self._value(target)
            self._keep(predictions)
            self._keep(labels)
            self.trace.metrics.append(MetricCall(predictions, labels, *details))
        elif "box_format" in settings:
            found, true = ({n: self._kept(data) for n, data in named_data(side)} for side in (preds, target))
            self.trace.box_metrics.append(MetricCall(found, true, *details))

    def _kept(self, data: Any) -> Any:
        if isinstance(value := self._value(data), Value) and not value.is_at_hand:
            value.kept = data
        return value

    @_harmless
    def add_logged(self, name: str, logged: Any) -> None:
        """Note a call of `self.log`."""
        self.trace.logged.append((name, self.trace.find(logged) or logged))


def _with_its_sources(value: Value) -> list[Value]:
    """Return a value, and those of which it is a rearrangement, a selection or a softmax."""
    chain = [value]
    while (node := chain[-1].node) is not None and node.operands and node.function in _PASSED_ON:
        chain.append(node.operands[0])
    return chain


def _copy(data: Any) -> Any:
    if isinstance(data, Tensor):
        return data.detach().clone()
    return data.copy() if isinstance(data, np.ndarray) else list(data)
