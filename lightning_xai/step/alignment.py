"""The third stage of the finder: giving each compared element its own sample and position.

The labels decide the grid, which has a row per sample. Each label is written into it as it was compared, and
positions that the step has left out stay unlabelled. The predictions are then traced back to the earliest
value that lines up with this grid, because that is the function to explain. If there is none, they are
written into the grid as they were compared.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_xai.model.inputs import widen
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.comparisons import Comparison, Strength
from lightning_xai.step.grids import Grid, grids, unplaced_grid
from lightning_xai.step.provenance import Kind, Provenance
from lightning_xai.step.sources import Arrangement, Source, sources
from lightning_xai.step.traced import FORWARD


class Misaligned(ValueError):
    """The predictions of a step cannot be paired with its labels, one for each."""


@dataclass(frozen=True)
class Aligned:
    """Predictions and labels on one grid.

    Attributes:
        scores: (samples, classes, *positions), where classes is 1 for scores that were compared one by one.
        labels: In the grid's shape, or None for samples without labels.
        labelled: Which positions the step has compared, or None for all.
        classes: The step's own classes in the grid's shape, where they were asked for.
        source: How to compute the scores again, or None if they were recorded element by element.
        is_in_order: Whether the step has compared all elements in the grid's order.
    """

    grid: Grid
    scores: Tensor
    labels: Tensor | None
    labelled: Tensor | None = None
    classes: Tensor | None = None
    source: Source | None = None
    is_in_order: bool = False


@dataclass(frozen=True)
class _Elements:
    """Each compared element's position among the predictions and in the grid, and whether it counts."""

    positions: Tensor
    cells: Tensor
    counts: Tensor


def align(
    provenance: Provenance, group: Sequence[Comparison], of_classes: bool, with_classes: bool = False
) -> Aligned:
    """Return the operands of comparisons that are all about the same predictions and the same labels."""
    forms = [own.label_values for own in group if own.label_values]
    if of_classes and len({provenance.changes(form) for form in forms}) > 1:  # as `y == 0`, `y == 1`, `1 - y`
        plain = next(iter(provenance.common(forms)), None)
        group = [replace(own, label_values=plain or own.label_values) for own in group]
    group = _distinct(provenance, group)
    forms = [own.label_values for own in group if own.label_values]
    candidates = grids(provenance, forms, of_classes)
    found = _along_a_source(provenance, group, candidates, of_classes, with_classes)
    found = found or _element_by_element(provenance, group, candidates, with_classes)
    if found is None and (grid := unplaced_grid(provenance, forms)):
        found = _along_a_source(provenance, group, [grid], of_classes, with_classes)
    if found is None and not candidates:
        raise Misaligned(
            "Cannot tell which sample each of the step's labels belongs to. Pass Recorder(labels=...), a "
            f"field or a function of the batch with a row per sample, and {FORWARD}."
        )
    if found is None:
        raise Misaligned(
            "The step compares several predictions with each label, as for quantiles or for several heads, "
            f"and computes no metric on one of them. Pass {FORWARD}: one prediction for each label."
        )
    return found


def _along_a_source(
    provenance: Provenance,
    group: Sequence[Comparison],
    candidates: Sequence[Grid],
    of_classes: bool,
    with_classes: bool,
) -> Aligned | None:
    """Return the operands on the first grid with which an earlier value of the predictions lines up."""
    for grid in candidates:
        for source in sources(provenance, group, grid.shape, of_classes):
            if all(_is_in_order(provenance, own, source, grid) for own in group):
                return _in_order(provenance, group, grid, source, with_classes)
            known, cells = {source.value.key: source.positions()}, grid.seeds()
            try:
                found = [_elements(provenance, own, known, cells) for own in group]
            except LookupError:  # the source has only one part of what the step has joined
                continue
            if all(torch.equal(own.positions, own.cells) for own in found):
                aligned = Aligned(grid, source.scores(provenance.step), None, source=source)
                return _with_labels(provenance, group, found, aligned, with_classes)
    return None


def fit(provenance: Provenance, group: Sequence[Comparison], labelled: Aligned, of_classes: bool) -> Aligned:
    """Return predictions that the step has not compared itself, beside labels that are known otherwise."""
    unpaired = [own.without_labels() for own in group]
    for source in sources(provenance, unpaired, labelled.grid.shape, of_classes):
        is_whole = len(group) == 1 and provenance.keeps_order(group[0].predictions, source.value)
        scores = source.scores(provenance.step)
        return replace(labelled, scores=scores, source=source, classes=None, is_in_order=is_whole)
    shape = (group[0].scores or group[0].predictions).shape
    raise Misaligned(
        f"The step's predictions have shape {shape}, which does not fit labels of shape "
        f"{labelled.grid.shape}. Pass {FORWARD}, and if need be `labels=`."
    )


def _distinct(provenance: Provenance, group: Sequence[Comparison]) -> list[Comparison]:
    """Drop the comparisons that repeat another, as those of a collection of metrics or of each class do."""

    def key(own: Comparison) -> Any:
        steps = [
            value for side in (own.predictions, own.labels) if side for value in provenance.between(side)
        ]
        removals = {
            value.key for value in steps if provenance.kind(value) in (Kind.SELECTION, Kind.NARROWING)
        }
        masks = {link.mask[0].key for value in steps if (link := provenance.link(value)) and link.mask}
        later = provenance.removals(own.result) if own.result else frozenset()
        sides = (own.classes or own.predictions, own.label_values)
        return *(side and side.key for side in sides), frozenset(removals | masks), later

    return list(group) if len(group) == 1 else list({key(own): own for own in group[::-1]}.values())[::-1]


def _is_in_order(provenance: Provenance, own: Comparison, source: Source, grid: Grid) -> bool:
    if grid.value is None or own.labels is None or own.scores is None or source.layout.swapped:
        return False
    if not (
        provenance.keeps_order(own.predictions, source.value)
        and provenance.keeps_order(own.labels, grid.value)
    ):
        return False
    if own.axis is None or (axis := source.layout.axis) is None:
        return source.layout.axis is None
    return math.prod(own.scores.shape[own.axis + 1 :]) == math.prod(source.value.shape[axis + 1 :])


def _in_order(
    provenance: Provenance, group: Sequence[Comparison], grid: Grid, source: Source, with_classes: bool
) -> Aligned:
    """Return operands that need no index, as those of most steps."""
    step, first = provenance.step, group[0]
    assert first.label_values is not None
    counted = [provenance.counted(own.result) if own.result else None for own in group]
    flags = [own.reshape(grid.shape) for own in counted if own is not None and own.numel() == grid.count]
    return Aligned(
        grid,
        source.scores(step),
        step.content(first.label_values).reshape(grid.shape),
        torch.stack(flags).any(0) if len(flags) == len(group) else None,
        step.content(first.classes).reshape(grid.shape) if with_classes and first.classes else None,
        source,
        is_in_order=True,
    )


def _elements(
    provenance: Provenance, own: Comparison, known: dict[int, Tensor], cells: dict[int, Tensor]
) -> _Elements:
    assert own.labels is not None
    positions, found = provenance.indices(own.predictions, known), provenance.indices(own.labels, cells)
    if own.axis is not None and own.predictions is own.scores:
        positions = positions.select(own.axis, 0)
    positions, found = _paired(positions, found.to(positions.device))
    # A mask on one side alone changes its values. Beside flags or one-hot labels, it leaves the element out.
    is_product = own.strength is Strength.MEETING or own.is_encoded or own.function in ops.PRODUCTS
    counts = ((positions >= 0) & (found >= 0)) if is_product else ((positions >= 0) | (found >= 0))
    later = provenance.counted(own.result) if own.result else None
    if later is not None and later.numel() == counts.numel():
        counts &= later.view(counts.shape)
    return _Elements(positions.maximum(~positions), found.maximum(~found), counts)


def _paired(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return two operands in one shape. A column beside a vector is paired, and not broadcast."""
    if first.numel() == second.numel():
        return first, second.reshape(first.shape)
    try:
        return torch.broadcast_tensors(first, second)  # type: ignore[no-any-return]
    except RuntimeError:
        raise Misaligned(
            f"The step compares predictions of shape {tuple(first.shape)} with labels of shape "
            f"{tuple(second.shape)}, and we cannot tell how they pair up. Pass {FORWARD}."
        ) from None


def _values(provenance: Provenance, operand: Value, form: Value, like: Tensor) -> Tensor:
    """Return, for each element of an operand, the number that it had in an earlier form."""
    values = provenance.step.content(form).to(like.device)
    if form is not operand:
        seed = torch.arange(form.count, device=like.device).view(form.shape)
        index = provenance.indices(operand, {form.key: seed})
        values = values.flatten()[index.maximum(~index)]
    return _paired(like, values)[1]


def _scattered(count: int, found: Sequence[_Elements], values: Sequence[Tensor]) -> Tensor:
    """Return (count, ...) with each element's value in its cell. The first comparison comes first."""
    trailing = values[0].shape[found[0].cells.ndim :]
    grid = values[0].new_zeros(count + 1, *trailing)  # the last row takes the elements that do not count
    for elements, own in zip(found[::-1], values[::-1], strict=True):
        grid[elements.cells.where(elements.counts, count).flatten()] = own.reshape(-1, *trailing).to(
            grid.dtype
        )
    return grid[:-1]


def _with_labels(
    provenance: Provenance,
    group: Sequence[Comparison],
    found: Sequence[_Elements],
    aligned: Aligned,
    with_classes: bool,
) -> Aligned:
    grid = aligned.grid

    def scattered(values: Iterator[Tensor]) -> Tensor:
        return _scattered(grid.count, found, list(values)).view(grid.shape)

    pairs = list(zip(group, found, strict=True))
    labels = scattered(_values(provenance, c.labels, c.label_values, e.cells) for c, e in pairs)  # type: ignore[arg-type]
    aligned = replace(aligned, labels=labels, labelled=scattered(elements.counts for elements in found))
    if not with_classes:
        return aligned
    classes = (_values(provenance, c.predictions, c.classes or c.predictions, e.cells) for c, e in pairs)
    return replace(aligned, classes=scattered(classes))


def _element_by_element(
    provenance: Provenance, group: Sequence[Comparison], candidates: Sequence[Grid], with_classes: bool
) -> Aligned | None:
    """Record the predictions as they were compared, where no earlier value lines up with the labels."""
    step = provenance.step
    for grid in candidates if not any(own.is_encoded and not own.decides for own in group) else ():
        cells, found, rows = grid.seeds(), list[_Elements](), list[Tensor]()
        for own in group:
            known, table = dict[int, Tensor](), list[Tensor]()
            for value in _parts(provenance, own):
                start = sum(map(len, table))
                known[value.key] = start + Source(value, Arrangement(own.axis, ())).positions()
                content = widen(step.content(value))
                content = content[..., None] if own.axis is None else content.movedim(own.axis, -1)
                table.append(content.reshape(-1, content.shape[-1]))
            found.append(elements := _elements(provenance, own, known, cells))
            rows.append(torch.cat(table)[elements.positions])
        scores = _scattered(grid.count, found, rows)
        if all(_agree(scores[e.cells], own, e.counts) for e, own in zip(found, rows, strict=True)):
            arranged = scores.view(*grid.shape, -1).movedim(-1, 1)
            return _with_labels(provenance, group, found, Aligned(grid, arranged, None), with_classes)
    return None


def _parts(provenance: Provenance, own: Comparison) -> list[Value]:
    """Return a comparison's scores: one value, or one for each decision whose classes the step has joined."""
    if own.decision is None or own.scores is None or own.scores in provenance.chain(own.predictions):
        return [own.scores or own.predictions]
    links = (provenance.link(value) for value in provenance.between(own.predictions))
    return [link.sources[0] for link in links if link and link.kind is Kind.DECISION]


def _agree(recorded: Tensor, compared: Tensor, counts: Tensor) -> bool:
    return bool((torch.isclose(recorded, compared, equal_nan=True).all(-1) | ~counts).all())
