"""The predictions of a step that does not compare them with labels, but keeps or merely computes them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.comparisons import Comparison, Comparisons, Strength
from lightning_xai.step.provenance import Kind, Provenance
from lightning_xai.tasks.classification.scores import find_scores
from lightning_xai.tasks.maps import OUTPUT_NAMES


def stored(listing: Comparisons) -> Iterator[Comparison]:
    """Yield the predictions that outlive the step, each with the labels that were stored in the same way."""
    step, provenance = listing.step, listing.provenance
    values = [*step.trace.fields, *(value for node in step.trace.nodes for value in node.outputs)]
    kept = [value for value in values if value.shape and value not in listing.errors and step.outlives(value)]
    labels: dict[Any, list[Value]] = {}
    for value in kept:
        if listing.is_label(value) and value.fields and step.inputs not in value.fields:
            labels.setdefault(_selections(provenance, value), []).append(value)
    for value in (value for value in kept if value.learned and value.fields):
        partners = [own for own in labels.get(_selections(provenance, value), ()) if own.count]
        partners = [own for own in partners if step.labels in own.fields] or partners
        partners = [own for own in partners if value.count % own.count == 0]
        partner = partners[-1] if len({own.fields for own in partners}) == 1 else None
        decisions = listing.behind.get(value, frozenset()) - listing.superseded
        if decisions and (not value.floating or not step.content(value).frac().any()):
            paired = partner if partner and partner.count == value.count else None
            yield listing.make(Strength.DECISION, None, value, paired, decided=True)
        elif partner and value.floating and not decisions:
            axes = [axis for axis, side in enumerate(value.shape) if side * partner.count == value.count]
            fitting = [axis for axis in axes if _without(value.shape, axis) == partner.sides] or axes
            if value.count == partner.count or fitting:
                yield listing.make(
                    Strength.STORED,
                    None,
                    value,
                    partner,
                    None if value.count == partner.count else fitting[-1],
                )


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(side for place, side in enumerate(shape) if place != axis and side != 1)


def _selections(provenance: Provenance, value: Value) -> frozenset[Any]:
    """Return something that is equal for predictions and labels of which the step has taken the same part."""
    return frozenset(
        (own.index, *(leaf.key if isinstance(leaf, Value) else repr(leaf) for leaf in own.node.leaves[1:2]))
        for own in provenance.between(value)
        if own.node and provenance.kind(own) is Kind.SELECTION and own.function not in ops.JOINS
    )


def outputs(listing: Comparisons) -> Iterator[Comparison]:
    """Yield what the last networks have returned, and what the step has given to a softmax or a sigmoid."""
    step, provenance = listing.step, listing.provenance
    networks = [
        node for node in step.trace.nodes if node.is_module and any(own.learned for own in node.outputs)
    ]
    read = {
        value
        for node in networks
        for operand in node.operands
        for value in operand.ancestors(lambda own: own.is_module_output)
    }
    last = [node for node in networks if read.isdisjoint(node.outputs)]
    finals = {value for node in last for value in node.outputs}
    for node in step.trace.nodes:
        is_squash = node.function in ops.SQUASHES and node.outputs and node.outputs[0] not in listing.errors
        if is_squash and not finals.isdisjoint(node.operands[0].ancestors(lambda own: own.is_module_output)):
            yield replace(listing.make(Strength.SQUASH, None, node.outputs[0], None), function=node.function)
    for node in last:
        floats = {value.name: value for value in node.outputs if value.floating and value.shape}
        named = [value for name, value in floats.items() if name in OUTPUT_NAMES]
        scores = find_scores({name: value.content for name, value in floats.items()}, step.size)
        first = [value for value in floats.values() if scores is not None and value.content is scores]
        chosen = named[:1] or first or (list(floats.values()) if len(floats) == 1 else [])
        for value in chosen or [own for own in node.outputs if own.floating and step.size == 1][:1]:
            if not _is_reworked(value, provenance):
                yield listing.make(Strength.OUTPUT, None, value, None)


def _is_reworked(output: Value, provenance: Provenance) -> bool:
    """Tell whether a step has made other scores of an output, and has kept them or has met other fields."""
    step = provenance.step
    for value in step.descendants(output):
        if value is output or not value.floating or value.sides != output.sides:
            continue
        between = provenance.between(value, output)
        is_plain = output in provenance.chain(value) and all(
            provenance.kind(own) is not Kind.CHANGE or own.function in (*ops.SQUASHES, "exp")
            for own in between
        )
        if not is_plain and value.fields <= output.fields and step.outlives(value):
            return True
        if not is_plain and any(own.fields - output.fields for own in step.descendants(value)):
            return True
    return False
