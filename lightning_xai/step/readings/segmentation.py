"""What aligned scores and labels mean for a segmenter: its thresholds and its ignored label."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.step import scores as checks
from lightning_xai.step.alignment import Aligned
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.choice import Group
from lightning_xai.step.found import Found
from lightning_xai.step.provenance import Provenance
from lightning_xai.step.readings.shared import (
    SeveralThresholds,
    cuts_of,
    found_of,
    ignored_label,
    is_displaced,
    without_ones,
)
from lightning_xai.step.recognition import config_value
from lightning_xai.step.traced import TracedStep
from lightning_xai.tasks.classification.rules import Rule, plain_rule
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.segmentation.task import Segmentation, whole_numbers


def segmentation(
    provenance: Provenance, group: Group, related: Group, rivals: Group, aligned: Aligned
) -> Found:
    """Return a segmenter's predictions, with `IGNORED_LABEL` at each position that the step leaves out."""
    step, first, everything = provenance.step, group[0], [*group, *related]
    assert aligned.labels is not None
    axis = _class_axis(step, aligned.grid.shape) if aligned.scores.shape[1] == 1 else None
    form = partial(_as_masks, axis=axis, column=first.versus_rest)
    found = found_of(provenance, group, aligned, Segmentation(), form)
    scores, labels = found.scores, whole_numbers(aligned.labels)
    ignored = ignored_label(provenance, group, related, max(scores.shape[1], 2))
    if ignored is None and not first.labels:
        ignored = config_value(step, "semantic_loss_ignore_index")
    labels = labels if ignored is None else labels.masked_fill(labels == ignored, IGNORED_LABEL)
    labels = labels if aligned.labelled is None else labels.masked_fill(~aligned.labelled, IGNORED_LABEL)
    is_spread = labels.numel() == scores.numel() and scores.shape[1] > 1
    labels = form(labels[:, None]) if is_spread else labels.reshape(scores[:, 0].shape)
    task = Segmentation(each=is_spread and not _compete(provenance, everything, labels), arranged=True)
    outputs = checks.outputs_of(step, everything, aligned, scores, task.each)
    task = replace(task, outputs=outputs, ignored=ignored, displaced=is_displaced(step, aligned))
    if task.each or scores.shape[1] == 1:
        task = replace(task, cuts=_dense_cuts(provenance, group, related, rivals, aligned, outputs))
    found = replace(found, task=task, labels=task.fitted(labels, scores) if is_spread else labels)
    if aligned.classes is None:
        return found
    assert found.labels is not None
    predicted = whole_numbers(aligned.classes)
    predicted = (
        task.fitted(form(predicted[:, None]), scores) if is_spread else predicted.reshape(labels.shape)
    )
    if bool(((predicted == task.predict(task.logits(scores))) | (found.labels < 0)).all()):
        return found
    return replace(
        found, predicted=predicted, obstacle="the step changes the classes after it has decided on them"
    )


def _as_masks(values: Tensor, axis: int | None, column: int | None) -> Tensor:
    """Return scores as (samples, classes, *positions). `axis` is the labels' axis of classes, if any."""
    values = Rule(column).logits(values) if column is not None else values
    return without_ones(values if axis is None else values[:, 0].movedim(axis, 1), 2)


def _class_axis(step: TracedStep, shape: tuple[int, ...]) -> int | None:
    """Return the axis of labels that has a flag for each class, if they have one."""
    inputs = step.inputs.shape if step.inputs else ()
    if len(shape) < 3 or len(shape) < (len(inputs) or 4):
        return None
    is_last = len(inputs) == 2 or (shape[1:-1] == inputs[1:-1] and shape[2:] != inputs[2:])
    return -1 if is_last else 1


def _compete(provenance: Provenance, comparisons: Group, labels: Tensor) -> bool:
    """Tell whether labels with a flag for each class are one-hot, or each class is a yes or no of its own."""
    for own in comparisons:
        calls = {own.function, *(value.function for value in provenance.chain(own.predictions))}
        if calls & (ops.CLASS_LOSSES | ops.ALL_SOFTMAXES) or own.axis is not None:
            return True
        if calls & (ops.BINARY_LOSSES | ops.ALL_SIGMOIDS) or own.decides:
            return False
    return bool((labels.sum(1) == 1).all())


def _dense_cuts(
    provenance: Provenance, group: Group, related: Group, rivals: Group, aligned: Aligned, outputs: Outputs
) -> tuple[float, ...]:
    step = provenance.step
    deciding = [own for own in group if own.decides and own not in rivals]
    is_raw = (
        (not deciding or step.options.threshold)
        and not rivals
        and checks.is_a_raw_score(step, [*group, *related], aligned, outputs)
    )
    if step.options.threshold is not None:
        return plain_rule(1, True, step.options.threshold, None, bool(is_raw)).cuts
    deciding = [own for own in deciding if own.is_reported] or deciding
    thresholds = [
        (own, own.decision.thresholds if own.decision else own.metric and (own.metric.settings["threshold"],))
        for own in deciding
    ]
    cuts = {cuts_of(own, values, aligned, outputs) for own, values in thresholds if values}
    if len(cuts) > 1:
        raise SeveralThresholds(
            "The step decides on its scores with several thresholds. Pass Recorder(threshold=...), as a "
            "probability."
        )
    if not (cuts or rivals) and aligned.source:
        if is_raw:
            raise checks.needs_threshold()
        count = aligned.scores[0].numel()
        if doubt := checks.decides_outside_torch(
            provenance, aligned.source.value, count, aligned.grid.fields
        ):
            raise doubt
    return next(iter(cuts), (0.0,))
