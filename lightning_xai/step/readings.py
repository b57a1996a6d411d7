"""What aligned scores and labels mean for each task: its rule, its thresholds and its ignored label."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.step import scores as checks
from lightning_xai.step.alignment import Aligned
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.choice import Group
from lightning_xai.step.comparisons import Comparison, Strength
from lightning_xai.step.found import Found, Function
from lightning_xai.step.provenance import Kind, Provenance
from lightning_xai.step.recognition import config_value
from lightning_xai.step.rules import Decided, decided
from lightning_xai.step.traced import FORWARD, REMEDY, TracedStep
from lightning_xai.tasks.base import Task
from lightning_xai.tasks.classification.rules import Rule, logit, plain_rule
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.task import Classification
from lightning_xai.tasks.regression.task import Regression
from lightning_xai.tasks.segmentation.task import Segmentation, whole_numbers

_DISPLACING = ("pad", "narrow", "flip", "roll", "rot90", "grid_sample")
_NO_FUNCTION = "the step changes or computes its predictions after it has picked their positions"


class SeveralThresholds(ValueError):
    """A step cuts the same scores in several places."""


def _composed(first: Callable[[Any], Tensor], second: Callable[[Tensor], Tensor], values: Any) -> Tensor:
    return second(first(values))


def _found(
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


def _selected(provenance: Provenance, scores: Value, rows: Tensor | None) -> dict[Value, Value]:
    """Return the fields of which the model was given exactly these rows, each with what the step took of it."""
    if (
        rows is None
        or torch.equal(rows, torch.arange(len(rows)))
        and all(f.shape[:1] == rows.shape for f in scores.fields)
    ):
        return {}
    found = {}
    for value in scores.ancestors():
        link = None if value.learned else provenance.link(value)
        if link and link.kind is Kind.SELECTION and link.sources[0].is_field:
            taken = provenance.rows(value)
            if taken is not None and torch.equal(taken[0], rows):
                found[link.sources[0]] = value
    return found


def _without_ones(values: Tensor, kept: int) -> Tensor:
    return values.reshape(*values.shape[:kept], *(side for side in values.shape[kept:] if side != 1))


def _as_outputs(values: Tensor) -> Tensor:
    values = _without_ones(values, 1)
    return values[:, None] if values.ndim == 1 else values


def regression(
    provenance: Provenance, group: Group, related: Group, rivals: Group, aligned: Aligned
) -> Found:
    """Return a regressor's predictions, with NaN for each label that the step leaves out."""
    step = provenance.step
    found = _found(
        provenance, group, aligned, Regression(displaced=_is_displaced(step, aligned)), _as_outputs
    )
    assert aligned.labels is not None
    labels = found.task.labels(aligned.labels, len(aligned.labels), "labels")
    if aligned.labelled is not None:
        labels = labels.masked_fill(~aligned.labelled.view(labels.shape), math.nan)
    if step.options.ignore_index is not None:
        labels = labels.masked_fill(labels == step.options.ignore_index, math.nan)
    return replace(found, labels=labels)


def _as_matrix(values: Tensor) -> Tensor:
    return values.flatten(1)


def classification(
    provenance: Provenance, group: Group, related: Group, rivals: Group, aligned: Aligned
) -> Found:
    """Return a classifier's predictions, by the rule with which the step has decided."""
    step, options, first = provenance.step, provenance.step.options, group[0]
    if len(aligned.scores.shape) > 2 and sum(side > 1 for side in aligned.scores.shape[1:]) > 1:
        raise ValueError(
            f"The step has scores of shape {tuple(aligned.scores.shape)}: a class for each pixel or token, and not "
            "for each sample. Pass Recorder(task='segmentation')."
        )
    found = _found(provenance, group, aligned, Classification(), _as_matrix)
    width, decisions = (
        found.scores.shape[1],
        [(own, decided(provenance, own)) for own in group if own.decides],
    )
    rules = [(own, how) for own, how in decisions if how is not None]
    if first.is_distance and width == 1 and not (rivals or step.returned or options.task):
        raise ValueError(
            "The step measures a distance to the labels and decides on no class, so it looks like "
            f"regression. Pass Recorder(task='regression'). If it is a classifier: {REMEDY}"
        )
    checks.check_label_leak(provenance, aligned)
    each = options.multilabel or any(how.rule.ordinal for _, how in rules)
    outputs = checks.outputs_of(step, [*group, *related], aligned, found.scores, each)
    is_raw = width == 1 and (not rules or options.threshold) and not rivals
    is_raw = bool(is_raw) and checks.is_a_raw_score(step, [*group, *related], aligned, outputs)
    rule, how = _rule(provenance, rules, related, aligned, outputs, is_raw)
    if how is None:
        _check_levels(provenance, first, options.multilabel)
        rule = plain_rule(width, options.multilabel, options.threshold, first.versus_rest, is_raw)
    if rule.classes_of is not None:
        rule = replace(rule, width=max(rule.width, options.class_count))
    task = Classification(outputs, rule, checked=True)
    own = how.classes if how and aligned.is_in_order and options.threshold is None else None
    if own is not None and len(own) == len(found.scores):
        found = replace(found, predicted=own.reshape(len(own), -1) if options.multilabel else own)
    doubt = _other_classes(step, task, found.scores, aligned, rivals) if rivals else None
    if not (rules or rivals or step.returned or options.threshold):
        value = aligned.source.value if aligned.source else first.predictions
        doubt = (
            checks.needs_threshold()
            if is_raw
            else checks.decides_outside_torch(provenance, value, len(found.scores), aligned.grid.fields)
        )
    return replace(
        found,
        task=task,
        labelled=aligned.labelled,
        ignored=_ignored(provenance, group, related, max(width, 2)),
        signed=how is not None and how.signed,
        doubt=None if options.threshold else doubt,
    )


def _cuts(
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


def _rule(
    provenance: Provenance,
    decisions: list[tuple[Comparison, Decided]],
    related: Group,
    aligned: Aligned,
    outputs: Outputs,
    is_raw: bool,
) -> tuple[Rule, Decided | None]:
    """Return the one rule by which a step has decided, if it has. The user's `threshold` comes first."""
    options, width = provenance.step.options, aligned.scores[:1].numel() or aligned.scores.shape[1]
    decisions = [(own, how) for own, how in decisions if how.rule.multilabel or not options.multilabel]
    if (
        outputs == "logits"
    ):  # torchmetrics misreads a batch of small logits, and gives way to one who does not
        decisions = [(own, how) for own, how in decisions if not how.in_range] or decisions
    rules: dict[Rule, tuple[Comparison, Decided]] = {}
    for own, how in decisions:
        rule = how.rule
        if (
            own.labels is None
            and rule.classes_of
            and any(other.strength is Strength.LOSS for other in related)
        ):
            rule, how = (
                Rule(sign=rule.sign, ordinal=rule.ordinal),
                replace(how, classes=None),
            )  # the labels count the columns
        if options.threshold is not None:
            rule = replace(
                rule, cuts=options.threshold if is_raw else plain_rule(1, True, options.threshold).cuts
            )
        elif how.thresholds is not None:
            rule = replace(rule, cuts=_cuts(own, how.thresholds, aligned, outputs, rule.sign, how.in_range))
        both_columns = width == 2 and (own.versus_rest, rule.sign) in ((1, 1), (0, -1))
        rules.setdefault(
            replace(rule, sign=1) if both_columns else replace(rule, versus_rest=own.versus_rest), (own, how)
        )
    if len(rules) > 1:  # as beside an accuracy of coarser classes
        rules = {
            rule: pair
            for rule, pair in rules.items()
            if not (pair[0].labels and provenance.changes(pair[0].labels))
        } or rules
    if len(rules) > 1:
        cuts = sorted({float(f"{cut:.4g}") for _, how in rules.values() for cut in how.thresholds or ()})
        raise (SeveralThresholds if cuts else ValueError)(
            f"The step decides in {len(rules)} ways on the same scores{f', with thresholds {cuts}' * bool(cuts)}. "
            + ("Pick one with Recorder(threshold=...)." if cuts else f"Pass {FORWARD}.")
        )
    if not rules:
        return Rule(), None
    ((rule, (_, how)),) = rules.items()
    if rule.multilabel and not options.multilabel:
        raise ValueError(
            f"The step decides on each of {width} outputs apart. "
            "For a multilabel model, pass Recorder(multilabel=True, class_names=...)."
        )
    if options.threshold is not None and how.thresholds is None:
        plain_rule(width, False, options.threshold)  # raises for more than two classes
    widths = [own.scores.shape[own.axis] for own in related if own.scores and own.axis is not None]
    return replace(rule, width=max([rule.width, width, *widths])) if rule.classes_of else rule, how


def _check_levels(provenance: Provenance, loss: Comparison, multilabel: bool) -> None:
    """Refuse a loss on several yes and no that come from one class, unless they are that class, one-hot."""
    if loss.function in ops.BINARY_LOSSES and loss.label_values and not multilabel:
        field = provenance.origin(loss.label_values)
        is_spread = loss.label_values.count > field.count or all(
            len(own.sides) <= 1 < len(loss.label_values.sides) for own in field.fields
        )
        if (
            is_spread
            and field.fields
            and not {own.function for own in loss.label_values.ancestors()}
            & {"eq", "setitem", "one_hot", "scatter"}
        ):
            raise ValueError(
                "The step's loss is on levels that it makes from each label, as for an ordinal head, and it "
                f"decides on no class. Compute an accuracy in the step, or pass {FORWARD}, one score per class."
            )


def _other_classes(
    step: TracedStep, task: Classification, scores: Tensor, aligned: Aligned, rivals: Group
) -> ValueError | None:
    """Return the refusal of a step that has predicted other classes than our rule does."""
    logits = task.logits(scores)
    ours, valid = task.decide(logits), ~logits.isnan().any(1)
    if aligned.labelled is not None and aligned.labelled.numel() == len(valid):
        valid &= aligned.labelled.flatten()

    def equal(theirs: Tensor) -> bool:
        fits = theirs.numel() == ours.numel()
        return fits and torch.equal(
            theirs.to(ours.device).reshape(ours.shape)[valid].float(), ours[valid].float()
        )

    compared = [] if aligned.classes is None else [aligned.classes]
    kept = [step.content(own.classes) for own in rivals if own.classes and (step.returned or not compared)]
    if (any if step.returned else all)(map(equal, compared + kept)) or not (compared or kept):
        return None
    if step.returned:
        return ValueError(
            "The step predicts other classes than the 'logits' that it returns do. Return those that it "
            f"decides on, or none, or pass {FORWARD}."
        )
    return ValueError(
        "The step predicts classes that no argmax or threshold of its scores gives, as after a vote, an "
        f"abstention, or a decision outside torch. Pass {FORWARD}, or for a binary model Recorder(threshold=...)."
    )


def _ignored(provenance: Provenance, group: Group, related: Group, classes: int) -> int | None:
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


def _as_masks(values: Tensor, axis: int | None, column: int | None) -> Tensor:
    """Return scores as (samples, classes, *positions). `axis` is that of the classes, if the labels have one."""
    values = Rule(column).logits(values) if column is not None else values
    return _without_ones(values if axis is None else values[:, 0].movedim(axis, 1), 2)


def segmentation(
    provenance: Provenance, group: Group, related: Group, rivals: Group, aligned: Aligned
) -> Found:
    """Return a segmenter's predictions, with `IGNORED_LABEL` at each position that the step leaves out."""
    step, first, everything = provenance.step, group[0], [*group, *related]
    assert aligned.labels is not None
    axis = _class_axis(step, aligned.grid.shape) if aligned.scores.shape[1] == 1 else None
    form = partial(_as_masks, axis=axis, column=first.versus_rest)
    found = _found(provenance, group, aligned, Segmentation(), form)
    scores, labels = found.scores, whole_numbers(aligned.labels)
    ignored = _ignored(provenance, group, related, max(scores.shape[1], 2))
    ignored = (
        config_value(step, "semantic_loss_ignore_index") if ignored is None and not first.labels else ignored
    )
    labels = labels if ignored is None else labels.masked_fill(labels == ignored, IGNORED_LABEL)
    labels = labels if aligned.labelled is None else labels.masked_fill(~aligned.labelled, IGNORED_LABEL)
    is_spread = labels.numel() == scores.numel() and scores.shape[1] > 1
    labels = form(labels[:, None]) if is_spread else labels.reshape(scores[:, 0].shape)
    task = Segmentation(each=is_spread and not _compete(provenance, everything, labels), arranged=True)
    outputs = checks.outputs_of(step, everything, aligned, scores, task.each)
    task = replace(task, outputs=outputs, ignored=ignored, displaced=_is_displaced(step, aligned))  # type: ignore[arg-type]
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
    cuts = {_cuts(own, values, aligned, outputs) for own, values in thresholds if values}
    if len(cuts) > 1:
        raise SeveralThresholds(
            "The step decides on its scores with several thresholds. Pass Recorder(threshold=...), as a probability."
        )
    if not (cuts or rivals) and aligned.source:
        count = aligned.scores[0].numel()
        if (
            doubt := checks.needs_threshold()
            if is_raw
            else checks.decides_outside_torch(provenance, aligned.source.value, count, aligned.grid.fields)
        ):
            raise doubt
    return next(iter(cuts), (0.0,))


def _is_displaced(step: TracedStep, aligned: Aligned) -> bool:
    """Tell whether labels per position cover only a part of the inputs, or lie otherwise than these do."""
    labels, inputs = aligned.grid.value, step.inputs.sides if step.inputs else ()
    if labels is None or aligned.source is None or len(labels.sides) < 2:
        return labels is None
    for value in (value for value in labels.ancestors() if value.fields and value.node):
        is_crop = (
            value.function == "getitem"
            and len(value.shape) > 2
            and value.sides[-2:] != value.node.operands[0].sides[-2:]
        )  # type: ignore[union-attr]
        if is_crop or value.function in _DISPLACING:
            return True
    is_resized = any(value.function == "interpolate" for value in aligned.source.value.ancestors())
    sides = zip(reversed(labels.sides[-2:]), reversed(inputs), strict=False)
    has_channels_last = bool(inputs) and inputs[-1] <= 4
    return not (is_resized or has_channels_last) and any(own < whole and whole % own for own, whole in sides)
