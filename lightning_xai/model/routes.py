"""Rebuilding, from the calls of one step, the function from a batch's inputs to its logits."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from lightning_xai.model.tap import REPLAYED_ROWS, Call

Route = Callable[..., Any]  # (module, inputs, *extras) -> the model's output
Forward = str | Callable[..., Any]


def direct(module: nn.Module, inputs: Any, *extras: Any) -> Any:
    """The route that calls the module on the inputs alone."""
    return module(inputs)


def user_route(forward: Forward) -> Route:
    """Return the route for `Recorder(forward=...)`: a name, `f(inputs)` or `f(module, inputs)`."""
    if isinstance(forward, str):
        return lambda module, inputs: attrgetter(forward)(module)(inputs)
    if takes_module(forward):
        return forward
    return lambda module, inputs: forward(inputs)


def takes_module(forward: Forward) -> bool:
    """Tell whether the user's `forward` works on whichever module it is given."""
    if isinstance(forward, str | nn.Module):
        return isinstance(forward, str)
    parameters = inspect.signature(forward).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def _flatten(tree: Any) -> tuple[list[Any], TreeSpec]:
    def texts(node: Any) -> bool:
        return isinstance(node, list | tuple) and bool(node) and all(isinstance(item, str) for item in node)

    return tree_flatten(tree, is_leaf=texts)


def _unchanged(value: Any) -> Any:
    return value


def _reshape_and_scale(shape: Any, dtype: torch.dtype, scale: Any, shift: Any, value: Tensor) -> Tensor:
    if scale is not None:
        value = value * scale.to(value.device) + shift.to(value.device)
    return (value if shape is None else value.reshape(len(value), *shape)).to(dtype)


def _adapter(source: Any, arrived: Any) -> Callable[[Any], Any]:
    """Guess what the step did between two calls: a reshape, a cast, a scale and shift per channel."""
    if not isinstance(source, Tensor) or not isinstance(arrived, Tensor):
        return _unchanged
    source = source[:REPLAYED_ROWS]
    if source.numel() != arrived.numel():
        return _unchanged
    shape = None if source.shape == arrived.shape else tuple(arrived.shape[1:])
    before, after = source.cpu().double(), arrived.cpu().double().reshape(source.shape)
    if torch.equal(before, after):
        return partial(_reshape_and_scale, shape, arrived.dtype, None, None)
    axes = [0, *range(2, source.ndim)]
    spread = before - before.mean(axes, keepdim=True)
    scale = (spread * after).sum(axes, keepdim=True) / spread.square().sum(axes, keepdim=True)
    shift = (after - scale * before).mean(axes, keepdim=True)
    with torch.inference_mode(False):
        return partial(_reshape_and_scale, shape, arrived.dtype, scale.float().clone(), shift.float().clone())


@dataclass(frozen=True)
class _Link:
    """One call, with slots for what flows through and for the arguments that have a row per sample."""

    path: str
    adapt: Callable[[Any], Any]
    structure: TreeSpec
    constants: list[Any]
    main: int
    per_sample: list[int]

    @staticmethod
    def of(call: Call, source: Any, original: Any, rows: int) -> "_Link | None":
        leaves, structure = _flatten(call.arguments)
        batched = [i for i, leaf in enumerate(leaves) if _rows(leaf) == rows]
        if not batched:
            return None
        alike = [i for i in batched if _size(leaves[i]) == _size(source)]
        main = next((i for i in batched if leaves[i] is original), (alike or batched)[0])
        adapt = _adapter(source, _flatten(call.arrived)[0][main])
        constants = [None if i in batched else leaf for i, leaf in enumerate(leaves)]
        return _Link(call.path, adapt, structure, constants, main, [i for i in batched if i != main])

    def __call__(self, root: nn.Module, value: Any, extras: Sequence[Any]) -> Any:
        filled = {self.main: self.adapt(value), **dict(zip(self.per_sample, extras, strict=True))}
        leaves = [filled.get(index, constant) for index, constant in enumerate(self.constants)]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return root.get_submodule(self.path)(*args, **kwargs)


def _rows(leaf: Any) -> int | None:
    return len(leaf) if isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0 else None


def _size(leaf: Any) -> int | None:
    return leaf.numel() if isinstance(leaf, Tensor) else None


@dataclass(frozen=True)
class Chain:
    """The route that repeats a step's calls in turn, each on the output of the one before."""

    links: Sequence[_Link]

    @staticmethod
    def of(calls: Sequence[Call], inputs: Any, original: Any) -> "Chain | None":
        """Build it from calls, the batch's inputs as they were, and the object that held them."""
        sources = [(inputs, original), *((call.output, call.output) for call in calls[:-1])]
        links = [_Link.of(call, *source, len(inputs)) for call, source in zip(calls, sources, strict=True)]
        return Chain([link for link in links if link]) if all(links) else None

    def extras(self, calls: Sequence[Call]) -> tuple[Any, ...]:
        """Return the further per-sample arguments of another batch's calls, such as its attention mask."""
        by_path = {call.path: call for call in calls}
        return tuple(
            _flatten(by_path[link.path].arguments)[0][index]
            for link in self.links
            for index in link.per_sample
        )

    def __call__(self, root: nn.Module, value: Any, *extras: Any) -> Any:
        for link in self.links:
            value, extras = link(root, value, extras[: len(link.per_sample)]), extras[len(link.per_sample) :]
        return value
