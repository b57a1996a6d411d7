"""The last stage of the finder: walking back from compared predictions to the function to explain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_xai.model.inputs import as_tensor, widen
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.comparisons import Comparison, Strength
from lightning_xai.step.provenance import Kind, Provenance
from lightning_xai.step.traced import TracedStep


@dataclass(frozen=True)
class _Change:
    """A call such as a clamp that the step has made after a mask, and that we make on all elements."""

    function: Any
    template: Any
    leaves: tuple[Any, ...]  # with `...` in the place of the tensor

    def __call__(self, values: Tensor) -> Tensor:
        args, kwargs = self.template.fill(values.clone() if leaf is ... else leaf for leaf in self.leaves)
        return self.function(*args, **kwargs)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Arrangement:
    """How to bring a tensor into the form (samples, classes, *positions). It holds no part of the trace.

    Attributes:
        axis: The tensor's axis of classes, or None if it has one number for each position.
        positions: The shape of one row of the grid.
        swapped: Whether the samples are on its second axis, as in a sequence with time first.
        changes: What to do to its elements first.
    """

    axis: int | None
    positions: tuple[int, ...]
    swapped: bool = False
    changes: tuple[_Change, ...] = ()

    def __call__(self, values: Any) -> Tensor:
        values = values.as_subclass(Tensor) if isinstance(values, Tensor) else as_tensor(values)
        for change in self.changes:
            values = change(values)
        values = widen(values)[..., None] if self.axis is None else widen(values).movedim(self.axis, -1)
        values = values.transpose(0, 1) if self.swapped else values
        return values.reshape(-1, *self.positions, values.shape[-1]).movedim(-1, 1)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Source:
    """A value of the trace that has the scores of a whole grid.

    Attributes:
        squash: The softmax or sigmoid between it and the comparison. It holds logits then.
        key: Equal for sources that are the same function of the batch.
    """

    value: Value
    layout: Arrangement
    squash: str = ""
    key: int = 0

    def scores(self, step: TracedStep) -> Tensor:
        """Return its content as (samples, classes, *positions)."""
        return self.layout(step.content(self.value))

    def positions(self) -> Tensor:
        """Return each element's position in the grid, in the value's own shape."""
        shape, axis = list(self.value.shape), self.layout.axis
        sides = shape if axis is None else shape[:axis] + shape[axis + 1 :]
        index = torch.arange(math.prod(sides), device=self.value.device)
        index = (
            index.view(sides[1], sides[0], *sides[2:]).transpose(0, 1)
            if self.layout.swapped
            else index.view(sides)
        )
        return index if axis is None else index.unsqueeze(axis).expand(shape)


def sources(
    provenance: Provenance, group: Sequence[Comparison], shape: tuple[int, ...], of_classes: bool
) -> Iterator[Source]:
    """Yield the values behind all of a group's scores that have a grid's size, the most natural first."""
    first, count = group[0], math.prod(shape)
    scores = [own.scores for own in group if own.scores]
    if first.scores is None or not count:
        return
    shared = {value.key for value in provenance.common(scores)}
    steps = [own for own in walk_back(provenance, first, of_classes) if own.value.key in shared]
    may_have_classes = of_classes and (first.is_encoded or first.labels is None or len(group) > 1)

    def rank(own: Ancestor) -> tuple[Any, ...]:
        chain = provenance.chain(own.value)
        kinds = (provenance.kind(value) for value in chain if value.function not in ops.JOINS)
        selections = sum(kind in (Kind.SELECTION, Kind.MASK) for kind in kinds)
        size = -own.value.count if first.is_encoded else own.narrowings
        in_order = provenance.keeps_order(scores[0], own.value)
        return selections, not own.squash, len(own.changes), size, not in_order, len(chain)

    for own in sorted(steps, key=rank):
        value, changes = own.value, [_change(provenance, changed, own.value) for changed in own.changes]
        width = value.count // count
        if value.count % count or not value.floating or None in changes:
            continue
        if first.axis is not None and width != first.scores.shape[first.axis]:
            continue
        if first.axis is None and width != 1 and not may_have_classes:
            continue
        calls = (changed.node for changed in own.changes if changed.node)
        key = hash((value.key, *((call.function, *map(repr, call.leaves[1:])) for call in calls)))
        for axis, swapped in _axes(value.shape, shape, width, first):
            yield Source(value, Arrangement(axis, shape[1:], swapped, tuple(changes)), own.squash, key)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Ancestor:
    """A value on the way back, and what lies between it and the comparison."""

    value: Value
    squash: str = ""
    changes: tuple[Value, ...] = ()
    narrowings: int = 0


def walk_back(provenance: Provenance, comparison: Comparison, of_classes: bool) -> Iterator[Ancestor]:
    """Yield the scores of a comparison, and then each earlier value that has all of their classes."""
    assert comparison.scores is not None
    current = Ancestor(comparison.scores)
    width = None if comparison.axis is None else comparison.scores.shape[comparison.axis]
    label_steps = provenance.between(comparison.labels) if comparison.labels else []
    masks = {link.mask[0].key for own in label_steps if (link := provenance.link(own)) and link.mask}
    while True:
        yield current
        value, link = current.value, provenance.link(current.value)
        if link is None or link.kind in (Kind.ENCODING, Kind.DECISION):
            return
        if len({provenance.changes(source) for source in link.sources}) > 1:
            return
        current = replace(current, value=link.sources[0])
        if link.kind is Kind.NARROWING:
            if width is not None and width not in current.value.shape[1:]:
                return
            current = replace(current, narrowings=current.narrowings + 1)
        elif of_classes and not current.changes and _is_squash(value, current.squash, comparison, width):
            current = replace(current, squash=current.squash or value.function)
        elif link.kind is Kind.CHANGE or (
            link.mask and link.mask[0].key not in masks and comparison.strength is not Strength.MEETING
        ):
            current = replace(current, changes=(value, *current.changes))


def _is_squash(value: Value, later: str, comparison: Comparison, width: int | None) -> bool:
    """Tell whether a call turns logits into probabilities, or their logarithms, of the compared classes."""
    node = value.node
    assert node is not None
    if node.function == "exp":
        return not later and node.operands[0].function in (*ops.LOG_SOFTMAXES, "log_sigmoid")
    if later not in ("", "exp") or node.function not in ops.ALL_SOFTMAXES:
        return later in ("", "exp") and node.function in ops.ALL_SIGMOIDS
    axis = node.argument(1, "dim")
    axis = min(1, len(value.shape) - 1) if axis is None else axis % len(value.shape)
    if width is None:  # a threshold on each probability of a softmax is no threshold on its logits
        return not comparison.decides and (axis > 0 or len(value.shape) == 1)
    return value.shape[axis] == width and (value.shape != comparison.scores.shape or axis == comparison.axis)  # type: ignore[union-attr]


def _change(provenance: Provenance, changed: Value, whole: Value) -> _Change | None:
    """Return a call in a form that applies to an earlier, whole value, if it reads only constants."""
    node, link = changed.node, provenance.link(changed)
    assert node is not None and link is not None
    (source,), leaves = link.sources, []
    for leaf in node.leaves:
        if isinstance(leaf, Value) and leaf is not source:
            fits = leaf.count == 1 or whole.shape[-len(leaf.shape) :] == source.shape[-len(leaf.shape) :]
            if leaf.fields or leaf.learned or not fits:
                return None
        leaves.append(
            ... if leaf is source else provenance.step.content(leaf) if isinstance(leaf, Value) else leaf
        )
    is_pointwise = changed.count == source.count and node.function in ops.POINTWISE - ops.ALL_SOFTMAXES
    return _Change(node.call, node.template, tuple(leaves)) if is_pointwise else None


def _axes(
    shape: tuple[int, ...], grid: tuple[int, ...], width: int, first: Comparison
) -> Iterator[tuple[int | None, bool]]:
    """Yield the axes of a shape that may have the classes, and whether the samples then come second."""
    axes: list[int | None] = [None]
    if width > 1:
        axes = [axis for axis in (1, len(shape) - 1, *range(len(shape))) if shape[axis:][:1] == (width,)]
        axes = [first.axis] * (first.axis in axes and first.scores.shape == shape) + axes  # type: ignore[union-attr]
    wanted = [side for side in grid if side != 1]
    for axis in dict.fromkeys(axes):
        sides = [side for place, side in enumerate(shape) if place != axis]
        rest = [side for side in sides if side != 1]
        if first.labels is not None or rest == wanted or len(rest) < len(wanted):
            yield axis, False
        if len(sides) > 1 and sides[1] == grid[0] > 1 and (first.labels is not None or rest != wanted):
            yield axis, True
