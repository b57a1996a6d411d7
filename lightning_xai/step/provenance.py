"""Where each element of a value in a trace comes from.

A step sorts, masks, crops, packs and loops over its tensors. To learn which sample and position an element
belongs to, we repeat those same calls on a tensor of indices. A negative index, `~index`, marks an element
that a mask has hidden.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from lightning_xai.model.structure import named_data
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Node, Value
from lightning_xai.step.traced import TracedStep


class Kind(Enum):
    """What a call does to the elements of its source."""

    LAYOUT = auto()  # gives all of them, in another shape, type or order of the axes
    SELECTION = auto()  # takes some rows, or the elements that the batch points to
    NARROWING = auto()  # takes a fixed part of each row
    MASK = auto()  # replaces those that the batch marks
    ENCODING = auto()  # spreads a class index over the classes, as one-hot
    CHANGE = auto()  # computes a new number from each
    DECISION = auto()  # turns scores into classes


MOVES = (Kind.LAYOUT, Kind.SELECTION, Kind.NARROWING)


@dataclass(frozen=True)
class Link:
    """How a value follows from its sources.

    Attributes:
        sources: The values that its elements come from. Only a concatenation has several.
        mask: The flags of a `MASK`, and whether it keeps the elements where they are set.
        axis: The axis of classes that a `DECISION` removes.
    """

    kind: Kind
    sources: Sequence[Value]
    mask: tuple[Value, bool] | None = None
    axis: int | None = None


class Provenance:
    """Answers that question for the values of one step."""

    def __init__(self, step: TracedStep) -> None:
        self.step = step
        self._links: dict[Value, Link | None] = {}
        self._chains: dict[Value, list[Value]] = {}

    def link(self, value: Value) -> Link | None:
        """Return a value's link, or None if its elements cannot be traced further back."""
        if value not in self._links:
            node = value.node
            self._links[value] = (
                self._link_at(node, value) if node and node.sources and node.function else None
            )
        return self._links[value]

    def kind(self, value: Value) -> Kind | None:
        """Return the kind of a value's link."""
        return link.kind if (link := self.link(value)) else None

    def bridge(self, classes: Value, scores: Value, axis: int | None) -> None:
        """Note that each element of `classes` was decided from the scores at the same position."""
        self._links[classes] = Link(Kind.DECISION, [scores], axis=axis)
        self._chains.clear()

    def chain(self, value: Value) -> list[Value]:
        """Return a value, and then each earlier one that all of its elements have passed through."""
        if value not in self._chains:
            chain = [value]
            while (link := self.link(chain[-1])) and len(link.sources) == 1:
                chain.append(link.sources[0])
            self._chains[value] = chain + (self.common(link.sources) if link else [])
        return self._chains[value]

    def origin(self, value: Value) -> Value:
        """Return the earliest value that the elements come from. In a concatenation, take the first part."""
        while link := self.link(value):
            value = link.sources[0]
        return value

    def common(self, values: Iterable[Value]) -> list[Value]:
        """Return what the chains of several values have in common, the latest first."""
        first, *others = map(self.chain, values)
        shared = [{value.key for value in chain} for chain in others]
        return [value for value in first if all(value.key in keys for keys in shared)]

    def between(self, value: Value, source: Value | None = None) -> list[Value]:
        """Return the linked values on every way from a value back to `source`, or else as far as links go."""
        found, waiting = dict[Value, None](), [value]
        while waiting:
            current = waiting.pop()
            if current not in found and (source is None or current.key != source.key) and self.link(current):
                found[current] = None
                waiting += self._links[current].sources  # type: ignore[union-attr]
        return list(found)

    def only_moves(self, value: Value, source: Value) -> bool:
        """Tell whether a value, or the first part of a concatenation, holds only elements of a source."""
        while value is not source and (link := self.link(value)) and link.kind in MOVES:
            value = link.sources[0]
        return value is source

    def keeps_order(self, value: Value, source: Value) -> bool:
        """Tell whether a value has all positions of its source, in the same order."""
        for current in self.between(value, source):
            link, name = self._links[current], current.node.function if current.node else ""
            assert link is not None
            before = link.sources[0]
            count = before.count // (1 if link.axis is None else max(before.shape[link.axis], 1))
            if link.kind in (Kind.SELECTION, Kind.MASK) or current.count != count:
                return False
            if name in ops.PERMUTATIONS and len(before.sides) > 1:
                return False
        return True

    def indices(self, value: Value, known: dict[int, Tensor]) -> Tensor:
        """Return each element's index, given those of earlier values by their key. `known` is added to."""
        if value.key not in known:
            if (link := self.link(value)) is None:
                raise LookupError("Some of its elements come from elsewhere.")
            sources = {source: self.indices(source, known) for source in link.sources}
            known[value.key] = self._follow(value, link, sources)
        return known[value.key]

    def changes(self, value: Value) -> frozenset[Any]:
        """Return a key that is equal for parts of one tensor whose numbers were changed in the same way."""
        changed = (own.node for own in self.between(value) if self.kind(own) is Kind.CHANGE)
        return frozenset(
            (node.function, *(None if isinstance(leaf, Value) else repr(leaf) for leaf in node.leaves))
            for node in changed
            if node
        )

    def _uses(self, result: Value) -> tuple[dict[Value, Link], list[Value]]:
        """Return what follows from a result element by element, and the values at which that ends.

        Both are empty unless something removes elements on the way to every end.
        """
        links: dict[Value, Link] = {}
        reached, ends = {result: False}, []  # and whether anything on the way can remove elements
        for value in sorted(self.step.descendants(result), key=lambda own: own.born):
            if value is not result and (link := self._onward(value, reached)):
                removes = link.kind in (Kind.SELECTION, Kind.NARROWING, Kind.MASK)
                links[value], reached[value] = link, removes or all(map(reached.get, link.sources))
        for value in reached:
            users = [user for user in self.step.trace.users.get(value, ()) if value in user.sources]
            if not users or any(not user.outputs or user.outputs[0] not in links for user in users):
                ends.append(value)
        return (links, ends) if result.shape and all(map(reached.get, ends)) else ({}, [])

    def removals(self, result: Value) -> frozenset[int]:
        """Return something that is equal for results from which the step removes the same elements."""
        links = self._uses(result)[0].items()
        return frozenset(
            link.mask[0].key if link.mask else value.key
            for value, link in links
            if link.kind not in (Kind.CHANGE, Kind.LAYOUT)
        )

    def counted(self, result: Value) -> Tensor | None:
        """Return which elements of a comparison's result count in the end, or None if all do.

        An element does not count if a mask or a selection removes it from every later use.
        """
        links, ends = self._uses(result)
        if not ends:
            return None
        known = {result: torch.arange(result.count, device=result.device).view(result.shape)}
        for value, link in links.items():
            known[value] = self._follow(value, link, {source: known[source] for source in link.sources})
        used = torch.cat([known[end].flatten() for end in ends])
        flags = used.new_zeros(result.count + 1, dtype=torch.bool).index_fill_(
            0, used.where(used >= 0, result.count), True
        )
        return flags[:-1].view(result.shape)

    def weights_in(self, value: Value, result: Value) -> Value | None:
        """Return the factor from the batch, other than the labels, by which a value weighs a result."""
        if value.node is None or result.node is None or value.function not in ops.PRODUCTS:
            return None
        labels = {field for own in result.node.sources if not own.learned for field in own.fields}
        factors = (own for own in value.node.sources if not own.learned and own.shape and own.fields)
        return next((own for own in factors if own.fields.isdisjoint(labels)), None)

    def _onward(self, value: Value, reached: dict[Value, bool]) -> Link | None:
        """Return the link of a value to those of its operands that stem from a comparison's result."""
        assert value.node is not None
        sources = [source for source in value.node.sources if source in reached]
        link = self.link(value)
        if len(sources) == 1 and (weights := self.weights_in(value, next(iter(reached)))):
            return Link(Kind.MASK, sources, (weights, True))  # an error with a weight of 0 does not count
        if link and link.kind is not Kind.DECISION and link.sources and set(link.sources) <= set(sources):
            return link
        if link and sources and value.node.function in ops.JOINS:
            return None
        is_selector = value.node.function in ops.REPLACEMENTS and not any(own.floating for own in sources)
        is_pointwise = value.node.function in ops.POINTWISE and not is_selector
        return Link(Kind.CHANGE, sources) if sources and is_pointwise else None

    def _follow(self, value: Value, link: Link, sources: dict[Value, Tensor]) -> Tensor:
        node, index = value.node, next(iter(sources.values()))
        assert node is not None
        if link.axis is not None:
            index = index.narrow(link.axis, 0, 1)
        if link.kind in MOVES and node.function not in ops.CONVERSIONS:
            return self._repeat(node, value, sources)
        if link.kind is Kind.ENCODING and node.function != "scatter":
            index = index.reshape(*index.shape, *[1] * (len(value.shape) - index.ndim))
        for other in list(sources.values())[1:]:  # an element is hidden only if it is in all of them
            index = index.maximum(other)
        index = index.reshape(value.shape) if index.numel() == value.count else index.expand(value.shape)
        if link.mask is None:
            return index
        flags = self.step.content(link.mask[0]).to(index.device)
        if node.function == "setitem":
            flags = flags.view(*flags.shape, *[1] * (index.ndim - flags.ndim))
        return index.where((flags != 0) == link.mask[1], index.minimum(~index))

    def _repeat(self, node: Node, value: Value, sources: dict[Value, Tensor]) -> Tensor:
        """Make a call that only moves elements again, on indices."""
        if node.function in ("expand_as", "expand", "broadcast_to"):
            return next(iter(sources.values())).expand(value.shape)
        if node.function == "sort":
            axis = node.argument(1, "dim", default=-1)
            return next(iter(sources.values())).gather(axis, self.step.content(node.outputs[1]))
        leaves = list(node.leaves)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Value)]
        for place in places:
            is_source = place == places[0] or node.function in ops.JOINS
            leaves[place] = sources[leaves[place]] if is_source else self.step.content(leaves[place])
        args, kwargs = node.template.fill(iter(leaves))
        result = node.call(*args, **kwargs)
        return result if isinstance(result, Tensor) else list(named_data(result))[value.index][1]

    def _link_at(self, node: Node, value: Value) -> Link | None:
        name, (first, *others) = node.function, node.sources
        if name in ops.CONVERSIONS or name in ops.PERMUTATIONS:
            return Link(Kind.LAYOUT, [first]) if first.count == value.count else None
        if name in ops.JOINS:
            return Link(Kind.SELECTION, node.sources) if all(own.fields for own in node.sources) else None
        if name == "sort":
            return Link(Kind.SELECTION, [first]) if not value.learned and value.index == 0 else None
        if name == "one_hot" or (name == "scatter" and len(others) == 1 and not first.fields):
            return Link(Kind.ENCODING, node.sources[-1:]) if node.sources[-1].fields else None
        if name == "getitem" and len(others) == 1 and not first.fields and not others[0].boolean:
            is_table = node.argument(1) is others[0]  # as in `names[classes]`
            return Link(Kind.CHANGE if len(first.shape) == 1 else Kind.ENCODING, others) if is_table else None
        if name in ops.SLICINGS:
            kind = _slicing_kind(node, value)
            return kind and Link(kind, [first])
        return self._pointwise_link(node, value) if name in ops.POINTWISE else None

    def _pointwise_link(self, node: Node, value: Value) -> Link | None:
        flags = None
        if node.function in ops.REPLACEMENTS:
            flags = next((own for own in node.operands[node.function != "where" :] if own.boolean), None)
            if flags is None or (node.function == "setitem" and node.argument(1) is not flags):
                return None
        operands = list(dict.fromkeys(own for own in node.sources if own is not flags))
        operands = [own for own in operands if own.fields] or [own for own in operands if own.learned]
        if not operands or sum(own.learned and own.count == value.count for own in operands) > 1:
            return None
        labels = self.step.labels
        source = max(operands, key=lambda v: (v.learned, v.count, labels in v.fields, not self.is_flags(v)))
        if node.function in ("setitem", "masked_fill") and source is not node.operands[0]:
            return None
        keeps = True
        if flags is not None:
            data = [leaf for leaf in node.leaves if leaf is not flags]
            keeps = node.function == "where" and data[0] is source
        elif node.function in ops.PRODUCTS:
            flags = next((own for own in operands if own is not source and self.is_mask(own)), None)
        if flags is None or flags.learned or not flags.fields:
            return Link(Kind.CHANGE, [source])
        return Link(Kind.MASK, [source], (flags, keeps))

    def is_flags(self, value: Value) -> bool:
        """Tell whether a value holds booleans, though perhaps as numbers."""
        while not value.boolean and value.node and value.node.function in ops.CONVERSIONS | ops.SLICINGS:
            value = value.node.operands[0]
        return value.boolean

    def is_mask(self, value: Value) -> bool:
        """Tell whether a factor only keeps or removes elements."""
        if value.learned or self.is_flags(value):
            return not value.learned
        content = self.step.content(value)
        # Flags may be divided by their mean, so that a mean over all elements is one over those that count.
        is_scaled = any(own.boolean and own.count == value.count for own in value.ancestors())
        return bool(((content == 0) | (content == (content.max() if is_scaled and value.count else 1))).all())

    def rows(self, value: Value) -> tuple[Tensor, int] | None:
        """Return the batch's row behind each row of a value, and how many the batch has; None if unknown."""
        node, count = value.node, value.shape[0] if value.shape else 1
        if node is None:
            return (torch.arange(count), count) if value.is_field else None
        link = self.link(value)
        if link and link.kind is Kind.SELECTION:
            source = link.sources[0]
            before = self.rows(source) if len(link.sources) == 1 and takes_rows(node) else None
            if before is None or source.shape[1:] != value.shape[1:] or len(source.shape) != len(value.shape):
                return None
            rows = before[0].to(source.device).view(-1, *[1] * (len(source.shape) - 1)).expand(source.shape)
            taken = self._repeat(node, value, {source: rows})
            return taken[..., None].flatten(1)[:, :1].flatten().cpu(), before[1]
        if node.function in ("unique", "sort", "topk", "t", "T", "flip", "roll") and _axis_of(node) == 0:
            return None
        known = (self.rows(source) for source in (link.sources if link else node.sources) if source.fields)
        return next((own for own in known if own is not None and len(own[0]) == count), None)


def _axis_of(node: Node) -> Any:
    """Return the axis along which a call works: 0 by default, and the smallest of several."""
    place = 2 if node.function in ("chunk", "split", "tensor_split", "roll", "topk", "take_along_dim") else 1
    axis, rank = node.argument(place, "dim", "dims", default=0), max(len(node.operands[0].shape), 1)
    return min(own % rank for own in (axis if isinstance(axis, tuple | list) else [axis or 0]) or [0])


def takes_rows(node: Node) -> bool:
    """Tell whether a selection takes whole rows, and leaves the other axes as they are."""
    if node.function != "getitem":
        by_axis = ("index_select", "select", "narrow", "chunk", "split", "tensor_split", "unbind", "sort")
        return node.function in by_axis and _axis_of(node) == 0
    index = node.argument(1)
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    is_whole = all(part is Ellipsis or part is None or part == slice(None) for part in rest)
    return is_whole and first is not Ellipsis and len(getattr(first, "shape", ())) <= 1


def _slicing_kind(node: Node, value: Value) -> Kind | None:
    source, *indices = node.sources
    if any(index.learned for index in indices):
        return None
    if any(index.fields for index in indices):
        return Kind.SELECTION
    index = node.argument(1) if node.function == "getitem" else ()
    is_listed = bool(indices) or any(
        isinstance(own, list) for own in (index if type(index) is tuple else [index])
    )
    if source.count == value.count and not is_listed:
        return Kind.LAYOUT
    if takes_rows(node) or node.function.startswith(("expand", "repeat", "broadcast")):
        return Kind.SELECTION
    return None if is_listed else Kind.NARROWING  # a list can put the classes in another order
