"""What the readings of all tasks share: the result's form, thresholds and the ignored label."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.step.alignment import Aligned
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.choice import Group
from lightning_xai.step.comparisons import Comparison, Strength
from lightning_xai.step.found import Found, Function
from lightning_xai.step.provenance import Kind, Provenance
from lightning_xai.step.traced import TracedStep
from lightning_xai.tasks.base import Task
from lightning_xai.tasks.classification.rules import logit
from lightning_xai.tasks.classification.scores import Outputs

_DISPLACING = ("pad", "narrow", "flip", "roll", "rot90", "grid_sample")
_NO_FUNCTION = "the step changes or computes its predictions after it has picked their positions"


class SeveralThresholds(ValueError):
    """A step cuts the same scores in several places."""


def found_of(
    provenance: Provenance, group: Group, aligned: Aligned, task: Task, form: Callable[[Tensor], Tensor]
) -> Found:
    """Return what all tasks have in common. `form` gives aligned scores the task's own form."""
    grid, source, function = aligned.grid, aligned.source, None
    if source is not None:
        orders = [own.decision.node.order for own in group if own.decision]
        selected = _selected(provenance, source.value, grid.rows)
        function = Function(
            source.value,
            partial(_composed, source.layout, form),
            source.key,
            min(orders, default=-1),
            selected,
        )
    return Found(
        task,
        form(aligned.scores),
        aligned.labels,
        None if grid.rows is None else grid.rows.numpy(),
        grid.size,
        function=function,
        obstacle="" if function else _NO_FUNCTION,
        shows_classes=bool(source and source.squash) or group[0].decides,
        is_compared=group[0].strength > Strength.STORED,
    )


def _composed(first: Callable[[Any], Tensor], second: Callable[[Tensor], Tensor], values: Any) -> Tensor:
    return second(first(values))


def _selected(provenance: Provenance, scores: Value, rows: Tensor | None) -> dict[Value, Value]:
    """Return the fields of which the model was given exactly these rows, each with the part it was given."""
    if rows is None:
        return {}
    is_unsorted = torch.equal(rows, torch.arange(len(rows)))
    if is_unsorted and all(field.shape[:1] == rows.shape for field in scores.fields):
        return {}
    found = {}
    for value in scores.ancestors():
        link = None if value.learned else provenance.link(value)
        if link and link.kind is Kind.SELECTION and link.sources[0].is_field:
            taken = provenance.rows(value)
            if taken is not None and torch.equal(taken[0], rows):
                found[link.sources[0]] = value
    return found


def without_ones(values: Tensor, kept: int) -> Tensor:
    """Drop the axes of length 1 that come after the first `kept` axes."""
    return values.reshape(*values.shape[:kept], *(side for side in values.shape[kept:] if side != 1))


def cuts_of(
    own: Comparison,
    thresholds: tuple[float, ...],
    aligned: Aligned,
    outputs: Outputs,
    sign: int = 1,
    in_range: bool = False,
) -> tuple[float, ...]:
    """Return a comparison's thresholds as logits."""
    is_squashed = outputs == "probabilities" or (
        own.metric is not None and own.decision is None and not in_range
    )
    is_squashed |= bool(aligned.source and aligned.source.squash) and _reads_probabilities(own, aligned)
    # In float32, the threshold 0.2 is 0.200000003.
    cuts = tuple(round(sign * (logit(cut) if is_squashed else cut), 6) + 0.0 for cut in thresholds)
    return cuts[:1] if len(set(cuts)) == 1 else cuts


def _reads_probabilities(own: Comparison, aligned: Aligned) -> bool:
    assert own.scores is not None and aligned.source is not None
    key = aligned.source.value.key
    return any(
        value.function in ops.SQUASHES
        for value in own.scores.ancestors(lambda v: v.key == key)
        if value.key != key and value.learned
    )


def ignored_label(provenance: Provenance, group: Group, related: Group, classes: int) -> int | None:
    """Return the label that the step leaves out by an `ignore_index`, if it is not the usual one."""
    if provenance.step.options.ignore_index is not None:
        return provenance.step.options.ignore_index
    # One metric may leave out a class that another counts, as an F1 does the background.
    counts_all = any(
        own.strength is Strength.METRIC
        and own.ignore_index is None
        and not (own.result and provenance.removals(own.result))
        and not any(
            provenance.kind(value) in (Kind.SELECTION, Kind.MASK)
            and value.node
            and len(value.node.operands) > 1
            for value in provenance.between(own.labels or own.predictions)
        )
        for own in group
    )
    given = (own.ignore_index for own in (*group, *related))
    return next(
        (i for i in given if i not in (None, IGNORED_LABEL) and not (counts_all and i in range(classes))),
        None,
    )


def is_displaced(step: TracedStep, aligned: Aligned) -> bool:
    """Tell whether labels per position cover only a part of the inputs, or lie otherwise than these do."""
    labels, inputs = aligned.grid.value, step.inputs.sides if step.inputs else ()
    if labels is None or aligned.source is None or len(labels.sides) < 2:
        return labels is None
    for value in labels.ancestors():
        if value.node is None or not value.fields:
            continue
        is_sliced = value.function == "getitem" and len(value.shape) > 2
        is_crop = is_sliced and value.sides[-2:] != value.node.operands[0].sides[-2:]
        if is_crop or value.function in _DISPLACING:
            return True
    is_resized = any(value.function == "interpolate" for value in aligned.source.value.ancestors())
    sides = zip(reversed(labels.sides[-2:]), reversed(inputs), strict=False)
    has_channels_last = bool(inputs) and inputs[-1] <= 4
    return not (is_resized or has_channels_last) and any(own < whole and whole % own for own, whole in sides)
