"""Choosing, among all that a step has judged, the one set of predictions to record."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_xai.model.capture.graph import BRANCHES, EXITS, Trace, Value
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.records.columns import to_numpy
from lightning_xai.tasks.classification.judgements import Evidence, Judgement, Judgements
from lightning_xai.tasks.classification.rules import Rule
from lightning_xai.tasks.classification.scores import SIGMOIDS, SOFTMAXES, find_scores
from lightning_xai.tasks.classification.tracks import (
    LOG_SQUASHES,
    Scores,
    is_network_output,
    row_selection,
    track,
)

FORWARD = "Recorder(forward=lambda module, inputs: ...) with all that the step does to get its logits"
REMEDY = f"Return the logits from the step as {{'logits': logits}}, or pass {FORWARD}."


class NothingJudged(ValueError):
    """A step shows no predictions, as one that only collects features."""


@dataclass(frozen=True)
class Wishes:
    """What the user and the batch say of the predictions to look for.

    Attributes:
        inputs: The batch's inputs, if it is clear which they are.
        labels: Likewise its labels.
        given_labels: These as the user's `labels=` has picked them, or None if there is no such argument.
        count: The batch's number of samples, or None.
        returned: The logits that the step has returned.
        multilabel: Whether the model is a multilabel one.
        has_threshold: Whether the user has given the threshold.
    """

    inputs: Value | None
    labels: Value | None
    given_labels: Any
    count: int | None
    returned: Scores | None
    multilabel: bool
    has_threshold: bool


@dataclass(frozen=True)
class Head:
    """The predictions to record.

    Attributes:
        scores: What they are made from.
        judgements: Those of these scores, the surest first. There are none if the step only calls the model.
        labels: What the step has judged them against, unless the user's labels come first.
        rivals: Predictions of the step that we cannot trace to these scores, and that ours must equal.
    """

    scores: Scores
    judgements: Sequence[Judgement]
    labels: Value | None
    rivals: Sequence[Judgement]

    @property
    def decisions(self) -> list[Judgement]:
        """The judgements that decide on a class."""
        return [one for one in self.judgements if one.evidence >= Evidence.DECISION]


def find_head(trace: Trace, wishes: Wishes) -> Head:
    """Return the predictions of a step, or raise `ValueError` with a remedy."""
    finder = Judgements(trace, wishes.inputs, wishes.count == 1)
    found, picked = _with_the_users_labels(_plausible(finder.all(), wishes), wishes)
    unexplained = [one for one in found if one.scores is None]
    heads = _heads([one for one in found if one.scores is not None])
    if (returned := wishes.returned) is not None:
        own = [head for head in heads if _scores(head[0]).order_key() == returned.order_key()]
        if not own:
            # A loss on the same scores still has the labels and the ignored index.
            same = [one for one in found if one.scores and one.scores.value.key == returned.value.key]
            rivals = [one for one in found if one.evidence >= Evidence.DECISION]
            return Head(returned, same, _labels(same or found[:1] * (len(heads) == 1), picked), rivals)
        heads, unexplained = own, []
    if len(heads) > 1:
        named = [head for head in heads if _scores(head[0]).value.name == "logits"]
        if (
            len(named) != 1
            or len({_label_key(head[0]) for head in heads}) > 1
            or any(head[0].evidence > Evidence.LOSS for head in heads)
        ):
            raise _several(heads)
        heads = named
    if (
        heads
        and heads[0][0].evidence is Evidence.DISTANCE
        and _scores(heads[0][0]).width == 1
        and not unexplained
        and not returned
    ):
        raise ValueError(
            "The step measures a distance to the labels and decides on no class, so it looks like regression, "
            f"which is not supported. If it is a classifier: {REMEDY}"
        )
    judgements = heads[0] if heads else []
    scores = _scores(judgements[0]) if judgements else _only_output(trace, finder.predicted, wishes)
    head = Head(scores, judgements, _labels([*judgements, *unexplained], picked), unexplained)
    if scores.value.content is None:
        raise ValueError(
            f"The step judges scores of shape {scores.value.shape}: a class for each pixel or token, and not "
            "for each sample. Segmentation and tagging are not supported."
        )
    if wishes.given_labels is not None and judgements and not picked and _unjudged_outputs(trace, scores):
        raise ValueError(f"The step judges none of the model's outputs against these `labels`. {REMEDY}")
    if not (head.decisions or unexplained or returned or wishes.has_threshold):
        _check_exits(trace, head, wishes)
    return head


def _scores(judgement: Judgement) -> Scores:
    assert judgement.scores is not None
    return judgement.scores


def _plausible(found: list[Judgement], wishes: Wishes) -> list[Judgement]:
    """Drop what is no judgement of the batch's classes, such as a reconstruction loss."""

    def prefer(
        wanted: Callable[[Judgement], Any], among: Callable[[Judgement], Any] = lambda one: True
    ) -> None:
        if any(wanted(one) for one in found if among(one)):
            found[:] = [one for one in found if wanted(one) or not among(one)]

    found = [
        one
        for one in found
        if not (one.evidence is Evidence.DISTANCE and one.labels and wishes.inputs in one.labels.fields)
        and not (one.evidence is Evidence.DECISION and wishes.count not in (None, _scores(one).count))
    ]
    prefer(lambda one: one.evidence > Evidence.DISTANCE)
    prefer(lambda one: one.labels and one.labels.fields, lambda one: one.labels)
    prefer(
        lambda one: one.rule.multilabel == wishes.multilabel, lambda one: one.evidence >= Evidence.DECISION
    )
    prefer(lambda one: one.thresholds is None, lambda one: one.evidence is Evidence.DECISION)
    losses = [one for one in found if one.evidence is Evidence.LOSS]
    kept = [
        _beside_a_loss(one, losses) if one.evidence is Evidence.DECISION and losses else one for one in found
    ]
    return [one for one in kept if one is not None]


def _beside_a_loss(decision: Judgement, losses: list[Judgement]) -> Judgement | None:
    """Give a decision that meets no labels those of the loss on the same output; without one, drop it."""
    scores = _scores(decision)
    same = [one for one in losses if _scores(one).value.key == scores.value.key]
    related = same or [one for one in losses if _scores(one).module_outputs() & scores.module_outputs()]
    if not related:
        return None
    loss = related[0]
    if decision.thresholds is not None and _scores(loss).width > 2 and not loss.rule.multilabel:
        return None  # such as whether the model is confident
    if same and decision.rule.classes_of is not None:  # the labels count the columns
        decision = replace(
            decision, rule=Rule(sign=decision.rule.sign, ordinal=decision.rule.ordinal), classes=None
        )
    return replace(decision, labels=loss.labels, selection=loss.selection)


def _with_the_users_labels(found: list[Judgement], wishes: Wishes) -> tuple[list[Judgement], bool]:
    """Return the judgements that `labels=` picks, and whether the step's labels are the user's."""
    given, value = wishes.given_labels, wishes.labels
    if given is None:
        return found, True
    numbers = to_numpy(given).squeeze()
    if value is not None and (index := row_selection(unconverted(value))) is not None:
        own = [one for one in found if one.selection and one.selection.key == index.key]
        if own:
            return own, True
    tests: list[Callable[[Value], Any]] = [
        lambda labels: value and unconverted(labels).key == unconverted(value).key,
        lambda labels: value and value.is_field and value in labels.fields,
        lambda labels: (
            labels.content is not None
            and (own := to_numpy(labels.content).squeeze()).shape == numbers.shape
            and (own == numbers).all()
        ),
    ]
    for test in tests:
        if picked := [one for one in found if one.labels is not None and test(one.labels)]:
            keys = {_label_key(one) for one in picked}
            alike = [one for one in found if one.labels is None or _label_key(one) in keys]
            return (alike if value and value.is_field else picked), True
    return found, False


def _label_key(judgement: Judgement) -> frozenset[Value]:
    return judgement.labels.fields if judgement.labels else frozenset()


def _heads(found: list[Judgement]) -> list[list[Judgement]]:
    """Group judgements by their scores. A loss gives way to a decision on the same labels or the same scores."""
    decisions = [one for one in found if one.evidence >= Evidence.DECISION]
    heads: dict[Any, list[Judgement]] = {}
    for one in sorted(found, key=lambda one: -one.evidence):
        key = _scores(one).order_key() if len(found) > 1 else 0
        same_scores = [head for (own, _), head in heads.items() if own == key]
        if one.evidence < Evidence.DECISION and (
            same_scores and same_scores[0][0].evidence >= Evidence.DECISION
        ):
            same_scores[0].append(one)
        elif one.evidence >= Evidence.DECISION or not any(
            _label_key(one) & _label_key(d) or not d.labels for d in decisions
        ):
            heads.setdefault((key, _label_key(one)), []).append(one)
        else:  # its ignored index still counts
            next(
                head for head in heads.values() if _label_key(one) & _label_key(head[0]) or not head[0].labels
            ).append(replace(one, scores=None))
    return list(heads.values())


def _labels(judgements: Iterable[Judgement], picked: bool) -> Value | None:
    return next((one.labels for one in judgements if one.labels is not None), None) if picked else None


def _several(heads: list[list[Judgement]]) -> ValueError:
    lines = []
    for first, *_ in heads:
        scores, names = _scores(first), sorted(one.name for one in _label_key(first))
        outputs = [one for one in scores.value.ancestors(is_network_output) if is_network_output(one)]
        modules = sorted(
            {
                f"self.{one.node.name}".rstrip(".") + f"[{one.name}]" * bool(one.name)
                for one in outputs
                if one.node
            }
        )
        against = f" against the batch's {' and '.join(map(repr, names))}" if names else ""
        lines.append(f"{scores.width} scores from {' and '.join(modules) or 'the step'}{against}")
    same = len({_label_key(head[0]) for head in heads}) == 1
    remedy = "Pick one with Recorder(labels=...): an index, a key or a function of the batch."
    return ValueError(
        f"The step judges {len(heads)} heads: {'; '.join(lines)}. "
        + (f"If their labels differ: {remedy} Otherwise: {REMEDY}" if same else remedy)
    )


def _outputs(trace: Trace, predicted: set[Value]) -> list[Value]:
    """Return what the step's modules have returned as scores, unless a later network has read it."""
    networks = [
        node for node in trace.nodes if node.is_module and any(one in predicted for one in node.outputs)
    ]
    read = {
        one for node in networks for operand in node.operands for one in operand.ancestors(is_network_output)
    }
    return [value for node in networks if not read & set(node.outputs) for value in node.outputs]


def _unjudged_outputs(trace: Trace, scores: Scores) -> bool:
    return any(
        value.floating
        and value.learned
        and value not in trace.users
        and value.shape[:1] == (scores.count,)
        and value is not scores.value
        for node in trace.nodes
        if node.is_module
        for value in node.outputs
        if value.content is not None
    )


def _only_output(trace: Trace, predicted: set[Value], wishes: Wishes) -> Scores:
    """Return the scores of a step that has no loss or decision that we know: all must point to one tensor."""
    outputs = _outputs(trace, predicted)
    calls = list(dict.fromkeys(value.node for value in outputs if value.node))
    count = wishes.count or next((value.shape[0] for value in outputs if value.shape), 1)

    def scores_of(value: Value) -> Scores:
        return track(value, value.count // count)

    def is_last(value: Value) -> bool:
        per_sample = (
            value.floating and value.content is not None and find_scores(value.content, count) is not None
        )
        return (
            per_sample and value in predicted and bool(set(value.ancestors(is_network_output)) & set(outputs))
        )

    squashes = [node for node in trace.nodes if node.function in (*SOFTMAXES, *SIGMOIDS, *LOG_SQUASHES)]
    squashed = [
        one for node in squashes if node.function not in LOG_SQUASHES[2:] and is_last(one := node.operands[0])
    ]
    found = {scores.value.key: scores for scores in map(scores_of, squashed)}
    if not found and len(calls) == 1:
        named = {value.name: value for value in outputs}
        content = find_scores({name: value.content for name, value in named.items()}, count)
        own = next((value for value in outputs if content is not None and value.content is content), None)
        if own is not None and not _is_reworked(own, trace, wishes.labels):
            found = {own.key: scores_of(own)}
    if len(found) != 1:
        seen = ", ".join(f"self.{node.name}".rstrip(".") for node in calls) or "no module"
        raise NothingJudged(
            f"Cannot tell which tensor holds the batch's predictions: the step called {seen}, and has no loss, "
            f"metric, argmax or threshold that settles it. {REMEDY}"
        )
    return next(iter(found.values()))


def _is_reworked(output: Value, trace: Trace, labels: Value | None) -> bool:
    """Tell whether a step has made other scores of an output, to keep them or to hold them against the labels."""
    reworked: dict[Value, bool] = {output: False}  # and whether another tensor has had a part in it
    for node in trace.nodes:
        if not (own := [one for one in node.sources if one in reworked]):
            continue
        mixed = any(reworked[one] for one in own)
        if labels is not None and any(labels in one.fields - output.fields for one in node.sources):
            if mixed:
                return True
            continue
        for value in (value for value in node.outputs if value.floating and value.sides == output.sides):
            reworked[value] = mixed or len(own) < len(node.sources)
            same = unconverted(value) is output or node.function in ("exp", *SOFTMAXES, *SIGMOIDS)
            if value.alive() is not None and not same:
                return True
    return False


def _check_exits(trace: Trace, head: Head, wishes: Wishes) -> None:
    """Refuse a step that has not decided in torch, and has used its scores outside it."""
    exits = [node for node in trace.nodes if node.function in EXITS - BRANCHES]
    labels = head.labels or wishes.labels
    scored, used = False, False
    for node in exits:
        value, is_kept = node.operands[0], callable(node.result) and node.result() is not None
        source = unconverted(value).node
        per_sample = value.shape[:1] == (head.scores.count,) or (
            source and source.function in ("getitem", "unbind")
        )
        own = Scores(value, 1).module_outputs() & head.scores.module_outputs()
        if per_sample and value.floating and own and value.fields <= head.scores.value.fields:
            scored, used = True, used or not is_kept
        elif labels is not None and value.fields == labels.fields and value.shape:
            used |= not is_kept
    if scored and used:
        raise ValueError(
            "The step takes its scores out of torch, where we cannot see how it decides. If it compares a "
            f"probability with a threshold, pass Recorder(threshold=...). Otherwise: {REMEDY}"
        )
