"""Watching a step as it runs, without changing what it computes.

Torch functions are seen through a `TorchFunctionMode`. A module is one node, and runs with the mode off and
at full speed, compiled if it is. Only the root, and modules such as losses, are looked into.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from lightning_xai.model import compat
from lightning_xai.model.isolation import Overrides
from lightning_xai.model.structure import named_data
from lightning_xai.step.capture.graph import Node, Trace
from lightning_xai.step.capture.metrics import metric_frame, read_frame
from lightning_xai.step.capture.operations import EXITS
from lightning_xai.step.capture.writer import TraceWriter

_SEEN_THROUGH = (nn.Softmax, nn.LogSoftmax, nn.Sigmoid, nn.Identity)
_RENAMED = {"__float__": "float_", "__int__": "int_", "bool": "bool_"}
_IN_PLACE = {
    f"__i{name}__"
    for name in ["add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor"]
}


@cache
def _describe(name: str) -> tuple[str, bool]:
    """Return a function's name without underscores, and whether it changes its first argument."""
    writes = name in (*_IN_PLACE, "__setitem__", "__set__") or (name[-1:] == "_" and name[-2:] != "__")
    return _RENAMED.get(name, name.strip("_")), writes


class Tracer(TorchFunctionMode):
    """Follows the steps of one pass.

    Args:
        root: The user's module.
        look_inside: Whether to look into the root's own `forward`.
        compiler: What has compiled the step as a whole. Its own lines then run eagerly, to be seen, and the
            modules that it calls are compiled by this.
    """

    def __init__(self, root: nn.Module, look_inside: bool, compiler: Callable[[Any], Any] | None) -> None:
        super().__init__()
        self._root, self._compiler = root, compiler
        self._look_inside = look_inside and not compat.is_compiled_function(root.forward)
        metrics = {
            part for m in root.modules() if isinstance(m, Metric | MetricCollection) for part in m.modules()
        }
        self._box_metrics: list[Any] = [part for part in metrics if hasattr(part, "box_format")]
        self._names = {module: name for name, module in root.named_modules() if module not in metrics}
        self._overrides = Overrides({module: self._stand_ins(module) for module in self._names})
        self._facts: dict[nn.Module, tuple[bool, list[nn.Module]]] = {}
        self._following = ExitStack()
        self._writer = TraceWriter()
        self._hidden, self._thread = True, 0
        self._metric: FrameType | None = None
        self._updates: list[int] = []
        self._lengths: list[tuple[list[Any], int]] = []
        self._stance: Callable[[], Any] = nullcontext

    def start(self, batch: Any, keeps_maps: bool = False) -> Trace:
        """Copy the batch's fields, and follow all that this thread computes until `stop`."""
        self._writer = TraceWriter(keeps_maps)
        self._writer.add_fields(batch)
        self._updates = [metric.update_count for metric in self._box_metrics]
        self._lengths = [(held, len(held)) for held in _lists_of(self._root)]
        self._stance, self._thread = compat.compiler_stance(), threading.get_ident()
        for context in (compat.eager(), self._overrides, self):
            self._following.enter_context(context)
        self._hidden = False
        return self._writer.trace

    def stop(self) -> None:
        """Take every stand-in off the model. That is harmless where no step is being followed."""
        self._hidden, self._metric = True, None
        self._following.close()

    def complete(self, output: Any, fetched: Any = None) -> Trace:
        """Return the record of a step that has returned `output`.

        `fetched` is the batch of a step that has taken it from the iterator.
        """
        if self._writer.error is not None:
            raise self._writer.error
        if fetched is not None:
            self._writer.add_fields(fetched)
        trace, before = self._writer.trace, {id(held): length for held, length in self._lengths}
        appended = [held[before.get(id(held), 0) :] for held in _lists_of(self._root)]
        trace.stored.update(filter(None, (trace.find(data) for _, data in named_data([output, appended]))))
        for metric, count in zip(self._box_metrics, self._updates, strict=True):
            if metric.update_count > count and not trace.box_metrics:  # with empty lists, which need no torch
                self._writer.add_metric([], [], vars(metric), type(metric).__module__, id(metric))
        trace.complete(lambda module: self._about(module)[0])
        self._lengths = []
        return trace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._hidden:
            return func(*args, **kwargs)
        if (frame := metric_frame(sys._getframe(1))) is not None:
            if frame is not self._metric:
                self._metric = frame
                self._writer.add_metric(*read_frame(frame))
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        name, writes = _describe(func.__self__.__name__ if name == "__get__" else name)  # type: ignore[attr-defined]
        changed = kwargs.get("out", args[0] if args and (writes or kwargs.get("inplace")) else None)
        if isinstance(changed, Tensor):
            self._writer.before_write(changed, name)
        self._hidden = True
        try:
            result = func(*args, **kwargs)
        finally:
            self._hidden = False
        if isinstance(changed, Tensor) or name in EXITS or _may_hold_tensors(result):
            node = self._writer.begin(name, func, args, kwargs)
            self._writer.end(node, result, changed if isinstance(changed, Tensor) else None)
        return result

    def _about(self, module: nn.Module) -> tuple[bool, list[nn.Module]]:
        """Return whether a module has weights, and it with those inside it."""
        if module not in self._facts:
            inside = [part for part in module.modules() if part in self._names]
            self._facts[module] = any(True for _ in module.parameters()), inside
        return self._facts[module]

    def _stand_ins(self, module: nn.Module) -> dict[str, Callable[..., Any]]:
        # DDP calls the step itself through the root, so of the root's calls only `forward` is a model's.
        names = ("forward",) if module is self._root else compat.call_methods(module)
        logs = {"log": self._log_stand_in()} if module is self._root and hasattr(module, "log_dict") else {}
        return {name: self._stand_in(module, name) for name in names} | logs

    def _log_stand_in(self) -> Callable[..., Any]:
        log: Any = self._root.log

        def noting_log(*args: Any, **kwargs: Any) -> Any:
            if self._hidden or threading.get_ident() != self._thread:
                return log(*args, **kwargs)
            given = dict(zip(("name", "value"), args, strict=False)) | kwargs
            with self.unseen():
                self._writer.add_logged(str(given.get("name")), given.get("value"))
                return log(*args, **kwargs)

        return noting_log

    def _stand_in(self, module: nn.Module, name: str) -> Callable[..., Any]:
        method = getattr(module, name)
        compiled: list[Callable[..., Any]] = []

        def follow(*args: Any, **kwargs: Any) -> Any:
            if self._hidden or threading.get_ident() != self._thread:
                return method(*args, **kwargs)
            with self.unseen():
                node = self._writer.begin(self._names[module], module, args, kwargs)
                if node is None or not self._is_open(module, node):
                    if (
                        self._compiler
                        and not compiled
                        and module is not self._root
                        and self._about(module)[0]
                    ):
                        compiled.append(self._compiler(method if name == "forward" else module))
                    result = self._run_whole(module, compiled[0] if compiled else method, args, kwargs)
                    self._writer.end(node, result)
                    return result
            mark = self._writer.mark()
            result = method(*args, **kwargs)
            with self.unseen():
                if not isinstance(module, _SEEN_THROUGH) and self._only_computed(mark, result):
                    del self._writer.trace.nodes[mark[0] :]
                    self._writer.end(node, result)
            return result

        follow.__wrapped__ = method  # type: ignore[attr-defined]
        return follow

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Leave the block out of the trace."""
        self._hidden = True
        try:
            with compat.without_mode(self):
                yield
        finally:
            self._hidden = False

    def _run_whole(self, module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inside = self._about(module)[1]
        self._overrides.remove(inside)  # or `torch.compile` would see them, and compile again
        try:
            with self._stance():
                return method(*args, **kwargs)
        finally:
            self._overrides.install(inside)

    def _is_open(self, module: nn.Module, node: Node) -> bool:
        """Tell whether to look into a call: a loss or a decision may be in there, and not a whole network."""
        if isinstance(module, torch.jit.ScriptModule) or module is self._root:
            return (
                module is self._root and self._look_inside and not isinstance(module, torch.jit.ScriptModule)
            )
        return not self._about(module)[0] and (len(node.operands) > 1 or isinstance(module, _SEEN_THROUGH))

    def _only_computed(self, mark: tuple[int, int], result: Any) -> bool:
        """Tell whether a call gave scores or features, and no loss, metric or decision.

        It is one node then.
        """
        trace = self._writer.trace
        inner = trace.nodes[mark[0] :]
        if len(trace.metrics) > mark[1] or any(_is_loss(node.function) for node in inner):
            return False
        outputs = [one for _, one in named_data(result) if getattr(one, "ndim", 0)]
        made = [value for one in outputs if (value := trace.find(one)) and value.node in inner]
        return bool(outputs) and all(value.floating for value in made)


def _lists_of(root: nn.Module) -> list[list[Any]]:
    """Return the lists in which a module may collect results: its attributes, and those in its dicts."""
    attributes = list(vars(root).values())
    nested = (held for own in attributes if isinstance(own, dict) and len(own) < 100 for held in own.values())
    return [held for held in (*attributes, *nested) if type(held) is list]


def _is_loss(function: str) -> bool:
    return function.endswith("_loss") or "cross_entropy" in function


def _may_hold_tensors(result: Any) -> bool:
    return isinstance(result, Tensor | list | tuple) and not isinstance(result, torch.Size)
