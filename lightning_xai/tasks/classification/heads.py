"""Choosing, among all that a step has judged, the one set of predictions to record."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_xai.model.capture.graph import Trace, Value
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.records.columns import to_numpy
from lightning_xai.tasks.classification.asides import without_asides
from lightning_xai.tasks.classification.exits import check_exits
from lightning_xai.tasks.classification.hints import REMEDY, Hints
from lightning_xai.tasks.classification.judgements import Evidence, Judgement, Judgements
from lightning_xai.tasks.classification.rules import Rule
from lightning_xai.tasks.classification.tracks import Scores, is_network_output, row_selection
from lightning_xai.tasks.classification.unjudged import only_output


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


def find_head(trace: Trace, hints: Hints) -> Head:
    """Return the predictions of a step, or raise `ValueError` with a remedy."""
    finder = Judgements(trace, hints.inputs, hints.count == 1)
    found, picked = _with_the_users_labels(_plausible(finder.all(), hints), hints)
    unexplained = [one for one in found if one.scores is None]
    heads = _heads([one for one in found if one.scores is not None])
    if (returned := hints.returned) is not None:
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
            "The step measures a distance to the labels and decides on no class, so it looks like "
            f"regression. Pass Recorder(task='regression'). If it is a classifier: {REMEDY}"
        )
    judgements = heads[0] if heads else []
    scores = _scores(judgements[0]) if judgements else only_output(trace, finder.predicted, hints)
    head = Head(scores, judgements, _labels([*judgements, *unexplained], picked), unexplained)
    if scores.value.content is None:
        raise ValueError(
            f"The step judges scores of shape {scores.value.shape}: a class for each pixel or token, and not "
            "for each sample. Pass Recorder(task='segmentation')."
        )
    if hints.given_labels is not None and judgements and not picked and _unjudged_outputs(trace, scores):
        raise ValueError(f"The step judges none of the model's outputs against these `labels`. {REMEDY}")
    if not (head.decisions or unexplained or returned or hints.has_threshold):
        check_exits(trace, scores, head.labels or hints.labels)
    if not returned and not any(one.evidence is Evidence.COMPARISON for one in (*judgements, *unexplained)):
        head = replace(head, rivals=[*unexplained, *finder.other_classes(scores)])
    return head


def _scores(judgement: Judgement) -> Scores:
    assert judgement.scores is not None
    return judgement.scores


def _plausible(found: list[Judgement], hints: Hints) -> list[Judgement]:
    """Drop what is no judgement of the batch's classes, such as a reconstruction loss."""

    def prefer(
        wanted: Callable[[Judgement], Any], among: Callable[[Judgement], Any] = lambda one: True
    ) -> None:
        if any(wanted(one) for one in found if among(one)):
            found[:] = [one for one in found if wanted(one) or not among(one)]

    found = [
        one
        for one in without_asides(found)
        if not (one.evidence is Evidence.DISTANCE and one.labels and hints.inputs in one.labels.fields)
        and not (one.evidence is Evidence.DECISION and hints.count not in (None, _scores(one).count))
    ]
    prefer(lambda one: one.evidence > Evidence.DISTANCE)
    prefer(lambda one: one.labels and one.labels.fields, lambda one: one.labels)
    prefer(lambda one: one.rule.multilabel == hints.multilabel, lambda one: one.evidence >= Evidence.DECISION)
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


def _with_the_users_labels(found: list[Judgement], hints: Hints) -> tuple[list[Judgement], bool]:
    """Return the judgements that `labels=` picks, and whether the step's labels are the user's."""
    given, value = hints.given_labels, hints.labels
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
    """Group judgements by their scores.

    A loss gives way to a decision on the same labels or the same scores.
    """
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
