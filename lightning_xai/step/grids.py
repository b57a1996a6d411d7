"""The grid of a step's labels: a row per sample, and in each row the positions that can have a label."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.step.capture.graph import Value
from lightning_xai.step.provenance import Kind, Provenance


@dataclass(frozen=True)
class Grid:
    """One such grid.

    Attributes:
        rows: The batch's row behind each of its rows, or None if that is unknown.
        size: How many rows the batch has.
        value: The labels in this shape, or None if each sample has a tensor of its own.
        parts: Those tensors, which may differ in size.
    """

    shape: tuple[int, ...]
    rows: Tensor | None
    size: int
    value: Value | None = None
    parts: Sequence[Value] = ()

    @property
    def count(self) -> int:
        """How many cells it has."""
        return math.prod(self.shape)

    @property
    def fields(self) -> frozenset[Value]:
        """The fields of the batch that the labels come from."""
        return self.value.fields if self.value else frozenset(self.parts)

    def seeds(self) -> dict[int, Tensor]:
        """Return the cell of each label, by the key of its tensor."""
        values = [self.value] if self.value else self.parts
        cells = torch.arange(self.count, device=values[0].device).view(self.shape)
        if self.value:
            return {self.value.key: cells.view(self.value.shape)}
        return {part.key: row[tuple(map(slice, part.shape))] for part, row in zip(values, cells, strict=True)}


def grids(provenance: Provenance, labels: Sequence[Value], of_classes: bool) -> list[Grid]:
    """Return the grids that all of some labels were taken from, the most natural first.

    That is the one before any mask or order of the batch, but after a fixed slice such as `series[:, 8:]`.
    """
    chain, ranked = provenance.common(labels), []
    kinds = [provenance.kind(value) for value in chain]
    for place, value in enumerate(chain):
        if value.shape and (rows := _rows(provenance, value)) is not None:
            narrowings = kinds[:place].count(Kind.NARROWING)
            if of_classes and len(value.sides) > 2 and len(value.sides) == len(chain[0].sides):
                narrowings = 0  # a crop of a mask leaves its border unlabelled
            rank = kinds[place:].count(Kind.SELECTION), narrowings, -place
            ranked.append((rank, Grid(value.shape, *rows, value)))
    found = [grid for _, grid in sorted(ranked, key=lambda pair: pair[0])]
    if parts := _listed(provenance, labels):
        shape = len(parts), *map(max, zip(*(part.shape for part in parts), strict=True))
        found.append(Grid(shape, torch.arange(len(parts)), len(parts), parts=parts))
    return found


def unplaced_grid(provenance: Provenance, labels: Sequence[Value]) -> Grid | None:
    """Return the labels as they are, if the batch has one per sample but their samples cannot be traced.

    So it is where a step repeats them for two views, or draws the queries of an episode.
    """
    first = labels[0]
    if len({value.key for value in labels}) > 1 or any(
        len(field.sides) > 1 for field in provenance.chain(first)[-1].fields
    ):
        return None
    return Grid(first.shape or (1,), None, provenance.step.size, first)


def _rows(provenance: Provenance, value: Value) -> tuple[Tensor, int] | None:
    size = provenance.step.size
    if not value.fields:  # the step has made a tensor of a list
        return (torch.arange(size), size) if value.shape[0] == size and not provenance.link(value) else None
    found = provenance.rows(value)
    return found if found is None or value.is_field or len(found[0].unique()) == len(found[0]) else None


def list_name(field: Value) -> str:
    """Return a field's name with a star for its place in a list: `1.*.mask` for `1.3.mask`."""
    return re.sub(r"(?<=\.)\d+(?=$|\.\D*$)", "*", field.name)


def _listed(provenance: Provenance, labels: Sequence[Value]) -> list[Value]:
    """Return the list of the batch, with a tensor per sample, that all the labels come from."""
    links = (provenance.link(own) for value in labels for own in provenance.between(value))
    reached = [*labels, *(source for link in links if link for source in link.sources)]
    ends = {value for value in reached if not provenance.link(value)}
    if len(names := {list_name(end) for end in ends}) != 1 or not all(end.is_field for end in ends):
        return []
    parts = [field for field in provenance.step.trace.fields if list_name(field) in names]
    return (
        parts
        if len(parts) == provenance.step.size
        and len({len(p.shape) for p in parts}) == 1
        and "*" in min(names)
        else []
    )
