"""Listening to the calls that a validation step makes, so that its logits need no second forward."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torchmetrics import Metric, MetricCollection

from lightning_xai.tasks.classification.scores import class_scores, find_scores

REPLAYED_ROWS = 4


@dataclass(frozen=True)
class Call:
    """One call that the step itself made.

    Attributes:
        path: The module's name; "" is the root.
        arguments: Its `(args, kwargs)`.
        arrived: Those with each tensor cut to its first rows, as they were before the module ran.
        output: What it returned, before the step could change it in place.
    """

    path: str
    arguments: Any
    arrived: Any
    output: Any


def _outermost(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, Metric | MetricCollection | nn.modules.loss._Loss):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _outermost(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _first_rows(tensor: Tensor) -> Tensor:
    return tensor[:REPLAYED_ROWS].clone() if tensor.ndim else tensor


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.ndim <= 2 else tensor


class Tap:
    """Wraps `forward` of a module and of its children while a step runs.

    A hook would miss `self.forward(x)`, and under DDP would also fire for the step itself. The wrappers do
    only what `torch.compile` can trace, and stay the same objects, so that it need not compile again.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = {"": root, **dict(_outermost(root))}
        self._wrappers = {path: self._wrap(path, module.forward) for path, module in self._modules.items()}
        self._displaced: dict[str, Any] = {}
        self._calls: list[tuple[str, Any, Any, Any]] = []
        self._inside = False

    def _wrap(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def listen(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return forward(*args, **kwargs)
            arrived = tree_map_only(Tensor, _first_rows, (args, kwargs))
            self._inside = True
            try:
                output = forward(*args, **kwargs)
            finally:
                self._inside = False
            self._calls.append((path, (args, kwargs), arrived, tree_map_only(Tensor, _own_copy, output)))
            return output

        return listen

    def open(self) -> None:
        """Start listening."""
        for path, module in self._modules.items():
            self._displaced.setdefault(path, vars(module).get("forward"))
            vars(module)["forward"] = self._wrappers[path]

    def close(self) -> list[Call]:
        """Stop listening, and return the calls in order. Closing twice is harmless."""
        while self._displaced:
            path, forward = self._displaced.popitem()
            del vars(self._modules[path])["forward"]
            if forward is not None:
                vars(self._modules[path])["forward"] = forward
        calls = [Call(*call) for call in self._calls]
        self._calls.clear()
        return calls

    def final(self, calls: list[Call], rows: int) -> Call | None:
        """Return the call that gave the logits, unless there is none or any doubt."""
        scored = [
            (call, class_scores(call.output, rows))
            for call in calls
            if find_scores(call.output, rows) is not None
        ]
        learned = [pair for pair in scored if any(True for _ in self._modules[pair[0].path].parameters())]
        scored = learned or scored
        if not scored:
            return None
        last = scored[-1][0]
        # Earlier scores are features, not rival logits, if a later call took something of their shape.
        for index, (_, scores) in enumerate(scored[:-1]):
            later = tree_leaves([call.arguments for call, _ in scored[index + 1 :]])
            if not any(isinstance(leaf, Tensor) and leaf.shape == scores.shape for leaf in later):
                return None
        return last if sum(call.path == last.path for call in calls) == 1 else None
