"""From a step's head to its rule, its predictions, its labels, and the rows that it has judged."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_xai.model.capture.graph import Trace, Value
from lightning_xai.model.capture.layouts import SIGMOIDS, SOFTMAXES
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.tasks.classification.heads import Head
from lightning_xai.tasks.classification.hints import FORWARD
from lightning_xai.tasks.classification.judgements import Evidence, Judgement
from lightning_xai.tasks.classification.rules import Rule, logit
from lightning_xai.tasks.classification.scores import Outputs, class_scores, find_scores, may_be_probabilities
from lightning_xai.tasks.classification.tracks import Scores, is_network_output, track


class SeveralThresholds(ValueError):
    """A step cuts the same scores in several places."""


def returned_scores(returned: Any, trace: Trace, count: int | None) -> Scores:
    """Return the scores that a step has returned under the name `logits`."""
    count = (
        len(returned)
        if find_scores(returned, count or 0) is None and getattr(returned, "ndim", 0) == 2
        else count or len(returned)
    )
    matrix, value = class_scores(returned, count), trace.find(find_scores(returned, count))
    if value is None or value.content is None:  # the trace has not seen them, as where they come from NumPy
        value = Value(
            tuple(matrix.shape), True, matrix.device, lambda: None, 0, matrix.detach(), returned=True
        )
    return track(value, matrix.shape[1])


def shown_outputs(head: Head, multilabel: bool) -> Outputs | None:
    """Return what a head's scores are, or None if only a look inside the model can tell."""
    scores = head.scores
    if scores.squash:
        return "logits"
    if any(one.outputs and one.scores and one.scores.value is scores.value for one in head.judgements):
        return "probabilities"
    each = multilabel or any(one.rule.ordinal for one in head.judgements)
    made = {value.node.function for value in scores.value.ancestors(is_network_output) if value.node}
    if made & {*SOFTMAXES, *SIGMOIDS, "exp"} and not each and scores.width > 1:  # votes need not sum to 1
        return "probabilities" if bool((scores.matrix.nan_to_num() >= 0).all()) else "logits"
    if not may_be_probabilities(scores.matrix, each):
        return "logits"
    return "probabilities" if made & {*SOFTMAXES, *SIGMOIDS, "exp"} else None


def rule_of(
    head: Head, outputs: Outputs, multilabel: bool, threshold: tuple[float, ...] | None
) -> tuple[Rule, Judgement | None]:
    """Return the rule by which a step has decided, and its decision. The user's `threshold` comes first."""
    decisions = [one for one in head.decisions if one.rule.multilabel or not multilabel]
    if (
        outputs == "logits"
    ):  # torchmetrics misreads a batch of small logits, and gives way to one who does not
        decisions = [one for one in decisions if not one.in_range] or decisions
    rules = {_rule(one, outputs, threshold): one for one in reversed(decisions)}
    if len(rules) > 1:  # as beside an accuracy of coarser classes
        plain = {rule: one for rule, one in rules.items() if one.labels and unconverted(one.labels).is_field}
        rules = plain or rules
    if len(rules) > 1:
        cuts = sorted({float(f"{value:.4g}") for one in rules.values() for value in one.thresholds or ()})
        raise (SeveralThresholds if cuts else ValueError)(
            f"The step decides in {len(rules)} ways on the same "
            f"scores{f', with thresholds {cuts}' * bool(cuts)}. "
            + ("Pick one with Recorder(threshold=...)." if cuts else f"Pass {FORWARD}.")
        )
    if not rules:
        _check_levels(head, multilabel)
        return plain_rule(head.scores.width, multilabel, threshold, head.scores.versus_rest), None
    ((rule, decision),) = rules.items()
    if rule.multilabel and not multilabel:
        raise ValueError(
            f"The step decides on each of {head.scores.width} outputs apart. "
            "For a multilabel model, pass Recorder(multilabel=True, class_names=...)."
        )
    if threshold is not None and decision.thresholds is None and head.scores.width > 2:
        raise _no_threshold(head.scores.width)
    widths = [one.scores.width for one in head.judgements if one.scores] if rule.classes_of else []
    return replace(rule, width=max([rule.width, *widths])), decision


def plain_rule(
    width: int, multilabel: bool, threshold: tuple[float, ...] | None, versus_rest: int | None = None
) -> Rule:
    """Return the rule for scores on which the step has not decided."""
    versus_rest = None if (width, versus_rest) == (2, 1) else versus_rest
    if threshold is not None and width > 2 and not multilabel and versus_rest is None:
        raise _no_threshold(width)
    return Rule(versus_rest, cuts=tuple(map(logit, threshold or (0.5,))), multilabel=multilabel)


def _no_threshold(width: int) -> ValueError:
    return ValueError(
        f"`threshold` is for binary, ordinal and multilabel models, but this one has {width} classes."
    )


def _rule(decision: Judgement, outputs: Outputs, threshold: tuple[float, ...] | None) -> Rule:
    scores, rule = decision.scores, decision.rule
    assert scores is not None
    cuts = tuple(map(logit, threshold or (0.5,)))
    if threshold is None and decision.thresholds is not None:
        told = decision.of_probabilities and not decision.in_range
        squashed = told or bool(scores.squash) or outputs == "probabilities"
        # In float32, the threshold 0.2 is 0.200000003.
        cuts = tuple(
            round(rule.sign * (logit(one) if squashed else one), 6) + 0.0 for one in decision.thresholds
        )
    cuts = cuts[:1] if len(set(cuts)) == 1 else cuts
    if scores.width == 2 and (scores.versus_rest, rule.sign) in ((1, 1), (0, -1)):  # the same as both columns
        return replace(rule, sign=1, cuts=cuts)
    return replace(rule, cuts=cuts, versus_rest=scores.versus_rest)


def _check_levels(head: Head, multilabel: bool) -> None:
    """Refuse a loss on several yes and no that come from one class, unless they are that class, one-hot."""
    for loss in head.judgements[:1]:
        labels = loss.labels
        if loss.evidence is Evidence.LOSS and loss.rule.multilabel and not multilabel and labels:
            made = {value.node.function for value in labels.ancestors() if value.node}
            if (
                labels.fields
                and all(len(one.sides) <= 1 for one in labels.fields)
                and len(labels.sides) > 1
                and not made & {"one_hot", "scatter", "eq", "eye", "setitem"}
            ):
                raise ValueError(
                    "The step's loss is on levels that it makes from each label, as for an ordinal head, "
                    f"and it decides on no class. Compute an accuracy in the step, or pass {FORWARD}, one "
                    "per class."
                )


def differs_from_rivals(head: Head, ours: Tensor, valid: Tensor, any_will_do: bool) -> bool:
    """Tell whether the step has predicted other classes than `ours`, on the `valid` rows."""

    def equal(theirs: Tensor | None) -> bool:
        if theirs is None or theirs.numel() != ours.numel():
            return False
        return torch.equal(theirs.to(ours.device).reshape(ours.shape)[valid].float(), ours[valid].float())

    return bool(head.rivals) and not (any if any_will_do else all)(equal(one.classes) for one in head.rivals)


def disagreement(returned: bool) -> ValueError:
    """Return the refusal of a step that has decided otherwise than we would."""
    if returned:
        return ValueError(
            "The step predicts other classes than the 'logits' that it returns do. Return those that it "
            f"decides on, or none, or pass {FORWARD}."
        )
    return ValueError(
        "The step predicts classes that no argmax or threshold of its scores gives, as after "
        f"a vote, an abstention, or a decision outside torch. Pass {FORWARD}, or for a binary model "
        "Recorder(threshold=...)."
    )


def judged_rows(head: Head) -> Tensor | None:
    """Return the rows of a head's scores that the step has judged, or None if it has judged all."""
    chosen = [one.selection for one in (*head.judgements, *head.rivals)]
    if not chosen or None in chosen:
        return None
    selections: dict[int, Value] = {one.key: one for one in chosen if one is not None}
    own = head.labels.fields if head.labels else frozenset()
    if len({one.fields - own for one in selections.values()} - {frozenset()}) > 1:  # one field gives groups
        names = sorted({field.name for one in selections.values() for field in one.fields - own})
        raise ValueError(
            f"The step judges {len(selections)} sets of rows, chosen by {' and '.join(map(repr, names))}. "
            "Pick one with Recorder(labels=...), as a function of the batch that gives its labels."
        )
    everyone = torch.arange(head.scores.count)
    return torch.cat([everyone[torch.as_tensor(one.content).cpu()] for one in selections.values()]).unique()


def ignored_index(head: Head) -> int | None:
    """Return the label that the step leaves out, if it is not the usual one."""
    judgements = [*head.judgements, *head.rivals]
    # One metric may leave out a class that the others count, as an F1 does the background.
    counted = any(
        one.evidence is Evidence.COMPARISON and one.ignore_index is None and not one.selection
        for one in judgements
    )
    classes = range(max(head.scores.width, 2))
    found = (
        one.ignore_index
        for one in judgements
        if not (counted and one.evidence is Evidence.COMPARISON and one.ignore_index in classes)
    )
    return next((index for index in found if index not in (None, IGNORED_LABEL)), None)
