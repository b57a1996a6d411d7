"""Every place at which a step judges the model: a loss, a metric, a comparison, a decision."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum

import torch
from torch import Tensor

from lightning_xai.model.capture.graph import BRANCHES, EXITS, MetricCall, Node, Trace, Value
from lightning_xai.model.capture.layouts import BINARY_LOSSES, CLASS_LOSSES, DISTANCES
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.tasks.classification.decisions import (
    Decision,
    decision_at,
    follow,
    is_signed,
    only_rearranges,
)
from lightning_xai.tasks.classification.rules import Rule
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.tracks import Scores, row_selection, track

_EQUALITIES = ("eq", "ne", "not_equal", "isclose")


class Evidence(IntEnum):
    """How sure a judgement makes us of what the step predicts, from the least."""

    DISTANCE = 0  # a loss that suits regression too
    LOSS = 1  # scores meet the labels
    DECISION = 2  # classes are decided on, and kept or counted
    COMPARISON = 3  # classes are compared with the labels


@dataclass(frozen=True)
class Judgement:
    """One such place.

    Attributes:
        scores: What was judged. None says that we cannot tell how the step came by `classes`.
        labels: What it was judged against, where the step shows that.
        order: Its place in the step.
        rule: How the scores become a class, but for the cuts.
        thresholds: The cuts, as the step has them.
        of_probabilities: Whether these are probabilities, whatever the scores are.
        in_range: Whether torchmetrics has taken the scores for probabilities only because of their range.
        classes: The step's own predictions.
        selection: The mask or the indices by which only some rows of the scores and labels were judged.
        outputs: What a loss takes the scores for.
        signed: Whether its two classes are -1 and 1.
        rearranged: Whether `classes` are only some entries of a ranking, such as the second best.
    """

    evidence: Evidence
    scores: Scores | None
    labels: Value | None
    order: float
    rule: Rule = field(default_factory=Rule)
    thresholds: tuple[float, ...] | None = None
    of_probabilities: bool = False
    in_range: bool = False
    classes: Tensor | None = None
    selection: Value | None = None
    ignore_index: int | None = None
    outputs: Outputs | None = None
    signed: bool = False
    rearranged: bool = False


class Judgements:
    """Finds them in a trace.

    Attributes:
        predicted: The values that the model has had a part in.
    """

    def __init__(self, trace: Trace, inputs: Value | None, single: bool) -> None:
        self._trace, self._single = trace, single
        values = [value for node in trace.nodes for value in node.outputs]
        # A model can lack weights, and then all that is computed from the inputs is its work.
        self.predicted = {one for one in values if one.learned} or {
            one for one in values if inputs in one.fields
        }
        # The last decisions that a value is computed from.
        self._behind: dict[Value, frozenset[Decision]] = {}
        self._decisions: list[Decision] = []
        self._on_the_way: set[Decision] = set()  # those that later scores are computed from
        self._one_by_one: set[tuple[Value, Value]] = set()
        for node in trace.nodes:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        behind = frozenset[Decision]().union(*(self._behind.get(one, ()) for one in node.sources))
        if (decision := decision_at(node, self._trace, self.predicted, self._single)) is not None:
            self._decisions.append(decision)
            self._behind[decision.result] = frozenset([decision])
        elif behind and not node.is_module and node.function not in ("any", "all"):
            self._behind |= dict.fromkeys(node.outputs, behind)
            return
        if decision is not None or node.is_module:
            self._on_the_way |= behind

    def all(self) -> list[Judgement]:
        """Return them, without the decisions that are only kept where any are compared with the labels."""
        found = [judgement for node in self._trace.nodes for judgement in self._at(node)]
        found += [judgement for call in self._trace.metrics for judgement in self._in_metric(call)]
        if all(one.evidence < Evidence.COMPARISON or _is_coarser(one, found) for one in found):
            found += filter(None, map(self._kept, self._decisions))
        return found

    def _may_be_labels(self, value: Value) -> bool:
        return not value.learned and value not in self._behind and isinstance(value.content, Tensor)

    def _at(self, node: Node) -> Iterator[Judgement]:
        if node.function in _EQUALITIES and len(node.operands) == 2 and node.outputs:
            for classes, labels in (node.operands, node.operands[::-1]):
                fits = labels.fields or (
                    labels.shape and labels.count == classes.count and not labels.returned
                )
                if self._is_decided(classes) and fits and node.outputs[0].count == classes.count:
                    yield from self._compared(classes, _unexpanded(labels), node.order)
        elif node.function in (*CLASS_LOSSES, *BINARY_LOSSES, *DISTANCES):
            scores, labels = node.argument(0, "input"), node.argument(1, "target")
            if scores in self.predicted and not labels.learned and labels not in self._behind:
                self._on_the_way |= self._behind.get(scores, frozenset())
                yield self._loss(node, scores, labels)

    def _is_decided(self, value: Value) -> bool:
        return value in self.predicted or (value.returned and not value.fields)

    def _width(self, scores: Value, competing: bool) -> int:
        if competing:
            return scores.shape[1] if len(scores.shape) > 1 else scores.count
        return scores.count if self._single or not scores.shape else scores.count // max(scores.shape[0], 1)

    def _loss(self, node: Node, scores: Value, labels: Value) -> Judgement:
        competing = node.function in CLASS_LOSSES
        judgement = _judged(scores, self._width(scores, competing), False, labels, node.order)
        return replace(
            judgement,
            evidence=Evidence.DISTANCE if node.function in DISTANCES else Evidence.LOSS,
            rule=Rule(multilabel=not competing and self._width(scores, False) > 1),
            ignore_index=node.argument(None, "ignore_index"),
            outputs="probabilities" if node.function == "binary_cross_entropy" else None,
        )

    def _in_metric(self, call: MetricCall) -> Iterator[Judgement]:
        preds, labels, settings = call.preds, call.target, call.settings
        if labels.learned and not preds.learned:  # in scikit-learn's order
            preds, labels = labels, preds
        if not self._is_decided(preds) or labels.learned:
            return
        ignored = settings.get("ignore_index")
        if not preds.floating or unconverted(preds) in self._behind:
            yield from (
                replace(one, ignore_index=ignored) for one in self._compared(preds, labels, call.order)
            )
            return
        competing = call.classifies and preds.count != labels.count
        width = self._width(preds, competing)
        judgement = replace(_judged(preds, width, False, labels, call.order), ignore_index=ignored)
        rule = Rule(multilabel=not competing and width > 1)
        if not call.classifies:
            yield replace(judgement, evidence=Evidence.DISTANCE, rule=rule)
        elif {"thresholds", "n_bins", "squared"} & set(settings) or not (
            competing or "threshold" in settings
        ):
            yield replace(judgement, rule=rule)  # such as AUROC, which decides nothing
        elif competing or preds.content is None:
            classes = None if preds.content is None else preds.content.reshape(-1, width).argmax(1)
            yield replace(judgement, evidence=Evidence.COMPARISON, classes=classes)
        else:
            assert judgement.scores is not None
            # torchmetrics takes a batch for logits if any of it lies outside [0, 1].
            values, threshold = preds.content.reshape(-1, width), float(settings["threshold"])
            squashed = judgement.scores.squash and not judgement.scores.squash.startswith("log")
            in_range = not squashed and bool(((values >= 0) & (values <= 1)).all())
            yield replace(
                judgement,
                evidence=Evidence.COMPARISON,
                rule=rule,
                thresholds=(threshold,),
                of_probabilities=True,
                in_range=in_range,
                classes=((values if squashed or in_range else values.sigmoid()) > threshold)
                .long()
                .squeeze(1),
            )

    def _compared(self, classes: Value, labels: Value, order: float) -> Iterator[Judgement]:
        if (
            labels.learned
            or labels in self._behind
            or (labels in self.predicted and classes.count != labels.count)
        ):
            return
        if (
            not classes.shape
            and (own := _vector_of(classes))
            and (true := _vector_of(labels))
            and own.shape == true.shape
        ):
            if (own, true) not in self._one_by_one:  # a loop over the samples
                self._one_by_one.add((own, true))
                yield from self._compared(own, true, order)
            return
        selection = row_selection(unconverted(classes))
        if selection is not None and (whole := _unselected(labels, selection)) is not None:
            classes, labels = unconverted(classes).node.operands[0], whole  # type: ignore[union-attr]
        else:
            selection = None
        decisions = list(self._behind.get(classes, ()))
        judgement = self._decided(decisions[0], classes, labels) if len(decisions) == 1 else None
        if judgement is None:
            part = len(decisions) == 1 and only_rearranges(classes, decisions[0].result)
            judgement = Judgement(
                Evidence.COMPARISON, None, labels, order, classes=classes.content, rearranged=part
            )
        if classes.count:
            yield replace(judgement, order=order, selection=selection or judgement.selection)

    def _decided(self, decision: Decision, classes: Value, labels: Value | None) -> Judgement | None:
        if (followed := follow(decision, classes)) is None:
            return None
        judged = _judged(decision.source, decision.width, decision.transposed, labels, decision.node.order)
        assert judged.scores is not None
        if decision.thresholds and judged.scores.versus_rest is None and "softmax" in judged.scores.squash:
            judged = Judgement(judged.evidence, Scores(decision.source, decision.width), labels, judged.order)
        return replace(
            judged,
            evidence=Evidence.DECISION if labels is None else Evidence.COMPARISON,
            rule=followed[0],
            thresholds=decision.thresholds,
            classes=followed[1],
            signed=decision.width == 1 and is_signed(decision, classes),
        )

    def _outlives(self, value: Value) -> bool:
        users = self._trace.users.get(value, ())
        return value.alive() is not None or any(user.function in EXITS - BRANCHES for user in users)

    def other_classes(self, scores: Scores) -> Iterator[Judgement]:
        """Yield the classes that a step makes of some scores and keeps, and that no rule of ours gives."""
        for value, behind in self._behind.items():
            content = value.content
            if (
                value.sides != (scores.count,)
                or value.fields != scores.value.fields
                or not isinstance(content, Tensor)
            ):
                continue
            if (
                content.dtype == torch.bool
                or not self._outlives(value)
                or not Scores(value, 1).module_outputs() & scores.module_outputs()
            ):
                continue
            if (
                len(behind) == 1
                and (only_rearranges(value, (own := next(iter(behind))).result) or follow(own, value))
                and not (own.node.function == "round" and content.max() > 1)
            ):
                continue
            if not value.floating or (content.any() and not content.frac().any()):
                yield Judgement(Evidence.DECISION, None, None, value.born, classes=content)

    def _kept(self, decision: Decision) -> Judgement | None:
        """Return a decision that outlives the step, leaves torch, or is counted against the batch."""
        if decision in self._on_the_way or (decision.thresholds is None and decision.width < 2):
            return None
        own, kept, counted = decision.source.fields, None, False
        for value, behind in self._behind.items():
            per_sample = value.count in (decision.count, decision.result.count) and value.shape
            if behind == {decision} and value.fields == own and (per_sample or value is decision.result):
                users = self._trace.users.get(value, ())
                if self._outlives(value):
                    kept = value
                counted |= any(
                    one.fields and self._may_be_labels(one) for user in users for one in user.sources
                )
        if kept is None and (not counted or decision.implied):
            return None
        return (kept and self._decided(decision, kept, None)) or self._decided(
            decision, decision.result, None
        )


def _is_coarser(one: Judgement, found: list[Judgement]) -> bool:
    """Tell whether a comparison merges the classes of a loss, as a grade of 2 or more is "referable"."""
    merged = (
        one.rule.classes_of is not None and one.labels is not None and not unconverted(one.labels).is_field
    )
    return merged and any(
        other.evidence is Evidence.LOSS and other.labels and unconverted(other.labels).is_field
        for other in found
    )


def _vector_of(element: Value) -> Value | None:
    node = element.node
    return (
        node.operands[0]
        if node and node.function in ("getitem", "unbind") and len(node.operands[0].shape) == 1
        else None
    )


def _unexpanded(labels: Value) -> Value:
    while (node := labels.node) is not None and node.function in ("expand", "expand_as", "repeat"):
        if node.function == "repeat" and len(labels.sides) < 2:
            break
        labels = node.operands[0]
    return labels


def _unselected(labels: Value, selection: Value) -> Value | None:
    """Return all labels, if the step has chosen these by the same index as the scores."""
    labels = unconverted(labels)
    index = row_selection(labels)
    return labels.node.operands[0] if labels.node and index and index.key == selection.key else None


def _judged(value: Value, width: int, transposed: bool, labels: Value | None, order: float) -> Judgement:
    scores = track(value, width, transposed, unselect=labels is not None)
    if labels is not None and scores.selection is not None:
        if (whole := _unselected(labels, scores.selection)) is not None:
            return Judgement(Evidence.LOSS, scores, whole, order, selection=scores.selection)
        scores = track(value, width, transposed)
    return Judgement(Evidence.LOSS, scores, labels, order)
