"""What aligned scores and labels mean for a classifier: its rule and its ignored label."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_xai.step import scores as checks
from lightning_xai.step.alignment import Aligned
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.choice import Group
from lightning_xai.step.comparisons import Comparison, Strength
from lightning_xai.step.found import Found
from lightning_xai.step.provenance import Provenance
from lightning_xai.step.readings.shared import SeveralThresholds, cuts_of, found_of, ignored_label
from lightning_xai.step.rules import Decided, decided
from lightning_xai.step.traced import FORWARD, REMEDY, TracedStep
from lightning_xai.tasks.classification.rules import Rule, plain_rule
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.task import Classification


def classification(
    provenance: Provenance, group: Group, related: Group, rivals: Group, aligned: Aligned
) -> Found:
    """Return a classifier's predictions, by the rule with which the step has decided."""
    step, options, first = provenance.step, provenance.step.options, group[0]
    if len(aligned.scores.shape) > 2 and sum(side > 1 for side in aligned.scores.shape[1:]) > 1:
        raise ValueError(
            f"The step has scores of shape {tuple(aligned.scores.shape)}: a class for each pixel or token, "
            "and not for each sample. Pass Recorder(task='segmentation')."
        )
    found = found_of(provenance, group, aligned, Classification(), _as_matrix)
    width = found.scores.shape[1]
    decisions = [(own, decided(provenance, own)) for own in group if own.decides]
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
        ignored=ignored_label(provenance, group, related, max(width, 2)),
        signed=how is not None and how.signed,
        doubt=None if options.threshold else doubt,
    )


def _as_matrix(values: Tensor) -> Tensor:
    return values.flatten(1)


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
    if outputs == "logits":
        # torchmetrics takes a batch of small logits for probabilities, so any other decision comes first.
        decisions = [(own, how) for own, how in decisions if not how.in_range] or decisions
    has_a_loss = any(other.strength is Strength.LOSS for other in related)
    rules: dict[Rule, tuple[Comparison, Decided]] = {}
    for own, how in decisions:
        rule = how.rule
        if own.labels is None and rule.classes_of and has_a_loss:  # whose labels are the columns' numbers
            rule, how = Rule(sign=rule.sign, ordinal=rule.ordinal), replace(how, classes=None)
        if options.threshold is not None:
            rule = replace(
                rule, cuts=options.threshold if is_raw else plain_rule(1, True, options.threshold).cuts
            )
        elif how.thresholds is not None:
            rule = replace(rule, cuts=cuts_of(own, how.thresholds, aligned, outputs, rule.sign, how.in_range))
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
        reason = f"The step decides in {len(rules)} ways on the same scores"
        if cuts:
            raise SeveralThresholds(
                f"{reason}, with thresholds {cuts}. Pick one with Recorder(threshold=...)."
            )
        raise ValueError(f"{reason}. Pass {FORWARD}.")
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
                f"logs no accuracy. Compute an accuracy in the step, or pass {FORWARD}, "
                "one score per class."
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
        f"abstention, or a decision outside torch. Pass {FORWARD}, or for a binary model "
        "Recorder(threshold=...). If it rounds a regressor's output, pass Recorder(task='regression')."
    )
