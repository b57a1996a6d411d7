"""The tensors inside any batch, argument or output: finding them, and putting others in their place."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

_DEEPEST, _LONGEST = 8, 4096
_PLAIN = (int, float, str, bool, type(None), Tensor, np.ndarray, nn.Module, type)


def is_data(value: Any) -> bool:
    """Tell whether something can hold a value per sample: a tensor, an array or a list of texts."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, str) for item in value)
    return isinstance(value, Tensor | np.ndarray)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, by index, key or attribute. Anything else gives None."""
    if isinstance(value, _PLAIN) or is_data(value):
        return None
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, slice):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, dict) or (isinstance(value, Mapping) and not hasattr(value, "__dict__")):
        return value
    own = getattr(value, "__dict__", None)
    if own is None and is_dataclass(value):
        own = {one.name: getattr(value, one.name) for one in fields(value)}
    return {name: part for name, part in (own or {}).items() if _may_hold_data(part)} or None


def _may_hold_data(part: Any) -> bool:
    small = isinstance(part, Mapping | list | tuple) and len(part) <= _LONGEST
    return small or isinstance(part, Tensor | np.ndarray) or is_dataclass(part)


def named_data(value: Any, name: tuple[str, ...] = (), depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, array and list of texts inside a value, under a name such as `meta.age`."""
    if is_data(value):
        yield ".".join(name), value
    elif depth < _DEEPEST and (parts := _parts(value)):
        wraps = isinstance(value, Mapping) and parts is not value  # the attribute is an inner dict's
        for key, part in parts.items():
            hidden = wraps or str(key).startswith("_")
            yield from named_data(part, name if hidden else (*name, str(key)), depth + 1)


def is_empty(batch: Any) -> bool:
    """Tell whether a batch has no samples: it is None, an empty container, or has only empty ones."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch.shape[:1] == (0,)
    if isinstance(batch, list | tuple | Mapping):
        return all(map(is_empty, batch.values() if isinstance(batch, Mapping) else batch))
    return batch is None


def _builder(container: Any, keys: Sequence[Any]) -> Callable[[list[Any]], Any]:
    """Return what makes a container like this one from new parts. It keeps none of the old ones alive."""
    kind = type(container)
    if kind is slice:
        return lambda parts: slice(*parts)
    if isinstance(container, list | tuple):
        return getattr(kind, "_make", kind)  # type: ignore[no-any-return]
    if kind is dict or (isinstance(container, Mapping) and not hasattr(container, "__dict__")):
        return lambda parts: dict(zip(keys, parts, strict=True))

    def filled(original: Any, parts: list[Any]) -> Any:
        new = copy.copy(original)
        for key, part in zip(keys, parts, strict=True):
            (kind.__setitem__ if issubclass(kind, dict) else object.__setattr__)(new, key, part)  # type: ignore[operator]
        return new

    empty = filled(container, [None] * len(keys))
    return lambda parts: filled(empty, parts)


@dataclass(frozen=True)
class Template:
    """The nesting of a value, without its leaves.

    Attributes:
        keys: Those of its parts.
        parts: The template of each part, or None for a leaf.
        make: Makes the container from its parts.
    """

    keys: tuple[Any, ...]
    parts: tuple["Template | None", ...]
    make: Callable[[list[Any]], Any]

    @staticmethod
    def of(value: Any, leaves: list[Any], depth: int = 0) -> "Template | None":
        """Take a value apart, and add its leaves to a list. A value that is a leaf itself has no template."""
        if depth >= _DEEPEST or (parts := _parts(value)) is None:
            leaves.append(value)
            return None
        inner = tuple(Template.of(part, leaves, depth + 1) for part in parts.values())
        return Template(keys := tuple(parts), inner, _builder(value, keys))

    def fill(self, leaves: Iterator[Any]) -> Any:
        """Return a value of this nesting with other leaves."""
        return self.make([next(leaves) if part is None else part.fill(leaves) for part in self.parts])

    def outline(self) -> tuple[Any, ...]:
        """Return something hashable that is equal for equal nestings."""
        return self.keys, *(part and part.outline() for part in self.parts)
