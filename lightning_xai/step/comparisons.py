"""The first stage of the finder: every place at which a step compares the model's outputs with labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch

from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import MetricCall, Node, Value, derived
from lightning_xai.step.decisions import Decision, decision_at
from lightning_xai.step.provenance import MOVES, Kind, Provenance
from lightning_xai.step.verification.claims import family_of, is_qualified

_SCALE_FREE = ("r2", "pearson", "spearman", "kendall", "concordance", "explained_variance")
_RANKING_SETTINGS = {"thresholds", "n_bins", "squared"}  # of AUROC, calibration error and hinge loss


class Strength(IntEnum):
    """How sure a comparison makes us that it is about the step's predictions, from the least."""

    OUTPUT = 0  # the last module has returned them
    SQUASH = 1  # they go into a softmax or a sigmoid
    STORED = 2  # they are kept for the end of the epoch, beside the labels
    MEETING = 3  # they meet the labels in some other way, as in a Dice loss or an AUROC
    LOSS = 4  # a known loss, or a distance
    DECISION = 5  # classes are decided on and kept
    METRIC = 6  # classes are compared with the labels, or a distance is the step's metric


@dataclass(frozen=True, eq=False)
class Comparison:
    """One place at which a step compares outputs with labels.

    Attributes:
        predictions: The model's side, as the call has read it.
        labels: The other side, or None if the step has not paired them with labels.
        label_values: The labels before any encoding, such as one-hot.
        scores: The floats behind `predictions`, or None if these have come back from outside torch.
        axis: The axis of `scores` that has the classes, or None if the call takes them one by one.
        result: What the call gave for each element, to which the step may apply a mask.
        function: The name of the loss, or of the operation.
        decision: The call that made classes of the scores.
        classes: Those classes as they were compared, before any encoding.
        metric: The call of torchmetrics, if it is one.
        versus_rest: The one column of a softmax that was compared.
        is_reported: Whether it feeds a torchmetrics call, or a scalar that is logged under a metric's name.
    """

    strength: Strength
    predictions: Value
    labels: Value | None
    label_values: Value | None
    scores: Value | None
    order: float
    axis: int | None = None
    result: Value | None = None
    function: str = ""
    ignore_index: int | None = None
    decision: Decision | None = None
    classes: Value | None = None
    metric: MetricCall | None = None
    versus_rest: int | None = None
    is_reported: bool = False

    @property
    def label_fields(self) -> frozenset[Value]:
        """The fields of the batch that the labels come from."""
        return self.labels.fields if self.labels else frozenset()

    @property
    def is_distance(self) -> bool:
        """Whether it subtracts the labels, as a regressor's step does."""
        by_metric = self.metric is not None and ".classification" not in self.metric.family
        return by_metric or self.function in ops.DISTANCES | ops.DIFFERENCES

    @property
    def is_encoded(self) -> bool:
        """Whether the labels were spread over the classes."""
        return self.labels is not self.label_values

    @property
    def decides(self) -> bool:
        """Whether classes come of the scores, in the step or inside a metric."""
        return self.classes is not None or (self.strength is Strength.METRIC and not self.is_distance)

    def without_labels(self) -> "Comparison":
        """Return it for labels that come from elsewhere."""
        return replace(self, labels=None, label_values=None, result=None)


class Comparisons:
    """Lists the comparisons of one step.

    Attributes:
        decisions: All of the step's decisions.
        behind: The last decisions that a value is computed from.
        errors: The values that are computed from the result of a loss, a distance or an equality.
    """

    def __init__(self, provenance: Provenance) -> None:
        self.provenance, self.step = provenance, provenance.step
        self.decisions: list[Decision] = []
        self.behind: dict[Value, frozenset[Decision]] = {}
        self.errors: set[Value] = set()
        self.superseded: set[Decision] = set()  # those that later scores are computed from

    def with_labels(self) -> list[Comparison]:
        """Return the places at which the step has used the labels."""
        found: list[Comparison] = []
        products: set[Value] = set()  # of classes and flags, which may be the labels or a mask
        for node in self.step.trace.nodes:
            continues = bool(node.outputs) and self.provenance.link(node.outputs[0]) if products else None
            if not self.errors.isdisjoint(node.sources) or (
                not continues and products.intersection(node.sources)
            ):
                self.errors.update(node.outputs)
                continue
            self._note_decision(node)
            found += (own := list(self._at(node)))
            if any(comparison.strength >= Strength.LOSS for comparison in own):
                is_unclear = node.function in ops.PRODUCTS and self._may_be_a_mask(own[0])
                (products if is_unclear else self.errors).update(node.outputs)
            elif products.intersection(node.sources):
                products.update(node.outputs)
        found += filter(None, map(self._in_metric, self.step.trace.metrics))
        return self._with_names(_without_preparations(found, self))

    def _may_be_a_mask(self, own: Comparison) -> bool:
        """Tell `classes * valid` and `flags & (y != 255)` from `flags & (y == 2)` and `classes * y`."""
        assert own.labels is not None
        calls = {value.function for value in self.provenance.between(own.labels)}
        is_labels = self.step.labels in self.provenance.origin(own.labels).fields
        return not calls & {"eq", "one_hot"} and (not is_labels or bool(calls & {"ne", "ge", "lt", "isnan"}))

    def _note_decision(self, node: Node) -> None:
        behind = frozenset[Decision]().union(*(self.behind.get(source, ()) for source in node.sources))
        if (decision := decision_at(node, self.step)) is not None:
            self.decisions.append(decision)
            self.behind[decision.result] = frozenset([decision])
            self.provenance.bridge(decision.result, decision.source, decision.axis)
        if decision is not None or node.is_module or node.function in ops.CLASS_LOSSES | ops.BINARY_LOSSES:
            self.superseded |= behind
        elif behind and node.function not in ("any", "all"):
            self.behind |= dict.fromkeys(node.outputs, behind)

    def is_label(self, value: Any) -> bool:
        """Tell whether a value may be the labels: from the batch, or a tensor made of a list."""
        is_value = isinstance(value, Value) and not value.learned and value.device is not None
        return is_value and bool(value.fields or (value.shape and not value.returned))

    def _is_prediction(self, value: Any) -> bool:
        if not isinstance(value, Value) or not value.learned:
            return isinstance(value, Value) and value.returned and not value.fields
        # A mere weight comes neither from the batch nor from a network.
        return bool(value.fields) or any(own.is_module_output for own in value.ancestors())

    def _at(self, node: Node) -> Iterator[Comparison]:
        name, sides = node.function, sorted(node.sources[:3], key=lambda own: not self._is_prediction(own))
        if not name or not node.outputs or len(sides) < 2 or not self._is_prediction(sides[0]):
            return
        predictions, result = sides[0], node.outputs[0]
        labels = next(filter(self.is_label, sides[1:]), None)
        if name in ("getitem", "gather") and self._is_squashed(predictions, ops.ALL_SOFTMAXES):
            labels = next((own for own in node.sources[:0:-1] if self.is_label(own) and own.fields), None)
            axis = node.argument(1, "dim") if name == "gather" else 1
            picks_class = name == "gather" or (len(node.sources) == 3 and labels is node.sources[2])
            if labels and picks_class and not labels.boolean and predictions is node.sources[0]:
                yield self.make(Strength.LOSS, node, predictions, labels, axis % len(predictions.shape))
        elif labels is None:
            return
        elif name in ops.CLASS_LOSSES | ops.BINARY_LOSSES | ops.DISTANCES:
            labels = labels if name in ops.DISTANCES else node.argument(1, "target")
            if predictions.learned and self.is_label(labels):
                axis = min(1, len(predictions.shape) - 1) if predictions.count != labels.count else None
                yield self.make(
                    Strength.LOSS, node, predictions, labels, axis if name in ops.CLASS_LOSSES else None
                )
        elif name in ops.EQUALITIES and result.count == predictions.count:
            if labels.fields or labels.count == predictions.count:
                yield self.make(Strength.METRIC, node, predictions, labels, decided=True)
        elif predictions.learned and labels.fields and self._meets(node, predictions, labels):
            yield self._meeting(node, predictions, labels)

    def _meets(self, node: Node, predictions: Value, labels: Value) -> bool:
        """Tell whether a call pairs each prediction with a label, and not with a mask or a statistic."""
        if node.function in ops.POINTWISE - ops.REPLACEMENTS:
            made_of, field = self.provenance.origin(predictions), self.provenance.origin(labels)
            is_statistic = not field.shape or (
                field.function == "sum" and node.function not in ops.DIFFERENCES
            )
            is_input = field.fields <= made_of.fields and self.step.labels not in field.fields
            is_input &= node.function not in ops.DIFFERENCES
            return not (is_statistic or is_input or (labels.count == 1 < predictions.count // self.step.size))
        is_pair = node.function in ("getitem", "setitem", "stack", "masked_select", "index_put")
        return (
            is_pair
            and self._is_decided(predictions)
            and predictions.count == labels.count
            and not labels.boolean
        )

    def _meeting(self, node: Node, predictions: Value, labels: Value) -> Comparison:
        if self._is_decided(predictions):
            return self.make(Strength.METRIC, node, predictions, labels, decided=True)
        if node.function not in ops.DIFFERENCES:
            return self.make(Strength.MEETING, node, predictions, labels)
        if predictions.function == labels.function and labels.function in ops.LOGARITHMS:
            predictions, labels = (own.node.operands[0] for own in (predictions, labels))  # type: ignore[union-attr]
        is_distance = bool(self.uses(node.outputs[0]) & {*ops.MAGNITUDES, "self-product"})
        return self.make(Strength.LOSS if is_distance else Strength.MEETING, node, predictions, labels)

    def uses(self, value: Value) -> set[str]:
        """Return the functions that read a value, directly or after moves and changes of its elements."""
        found, waiting = set[str](), [value]
        while waiting:
            for user in self.step.trace.users.get(current := waiting.pop(), ()):
                found.add("self-product" if user.operands == [current, current] else user.function)
                waiting += [own for own in user.outputs[:1] if self.provenance.link(own)]
        return found

    def _in_metric(self, call: MetricCall) -> Comparison | None:
        predictions, labels = sorted((call.preds, call.target), key=lambda own: not self._is_prediction(own))
        if not self._is_prediction(predictions) or not self.is_label(labels) or predictions in self.errors:
            return None
        axis, strength, decided = None, Strength.METRIC, False
        if not any(part in call.family for part in (".classification", ".segmentation")):
            strength = Strength.LOSS if call.family.endswith(_SCALE_FREE) else strength
        elif not (decided := not predictions.floating or self._is_decided(predictions)):
            axis = 1 if predictions.count != labels.count and len(predictions.shape) > 1 else None
            if _RANKING_SETTINGS & set(call.settings) or (axis is None and "threshold" not in call.settings):
                strength = Strength.MEETING
        call = replace(call, family=call.family.replace(".segmentation", ".classification"))
        return self.make(strength, call, predictions, labels, axis, decided)

    def _is_decided(self, value: Value) -> bool:
        return value in self.behind and (
            not value.floating or Kind.DECISION in map(self.provenance.kind, self.provenance.chain(value))
        )

    def _is_squashed(self, value: Value, squashes: frozenset[str]) -> bool:
        return any(own.function in squashes for own in self.provenance.chain(value))

    def make(
        self,
        strength: Strength,
        call: Node | MetricCall | None,
        predictions: Value,
        labels: Value | None,
        axis: int | None = None,
        decided: bool = False,
    ) -> Comparison:
        """Return the comparison of two operands, with the scores and the plain labels behind them."""
        found = Comparison(strength, predictions, labels, labels, predictions, predictions.born, axis)
        if isinstance(call, MetricCall):
            ignored = call.settings.get("ignore_index")
            is_reported = strength is Strength.METRIC
            found = replace(
                found, order=call.order, metric=call, ignore_index=ignored, is_reported=is_reported
            )
        elif call is not None:
            result = call.outputs[0] if call.function in ops.POINTWISE or call.outputs[0].shape else None
            ignored = call.argument(None, "ignore_index")
            found = replace(
                found, order=call.order, function=call.function, result=result, ignore_index=ignored
            )
        by_flags = decided and bool(found.function) and found.function not in ops.EQUALITIES
        classes = self._decoded(predictions, by_flags) if decided else None
        if labels is not None and (not found.is_distance or self._is_squashed(predictions, ops.SQUASHES)):
            by_class = by_flags and any(
                own.function == "eq" for own in self.provenance.between(predictions, classes)
            )
            values = self._decoded(labels, by_flags, by_class, found.function in ops.BINARY_LOSSES)
            found = replace(found, label_values=values)
        if classes is not None:
            found = self._with_decision(found, classes)
        return self._with_whole_softmax(found) if found.axis is None and not found.is_distance else found

    def _decoded(self, value: Value, flags: bool, by_class: bool = True, smoothed: bool = False) -> Value:
        """Go back past one-hot, and with `flags` past `== 2`, `~` and a confusion matrix's `3 * labels`."""
        for own in self.provenance.chain(value):
            if (link := self.provenance.link(own)) is None or link.kind is Kind.DECISION:
                break
            node, name = own.node, own.function
            number = node.leaves[-1] if node and len(node.operands) == 1 else None
            is_flag = name in ops.NEGATIONS or (name in ("rsub", "mul", "rmul") and type(number) is int)
            is_flag |= by_class and name in ("eq", "ne") and number is not None
            is_smoothing = smoothed and name in ("mul", "rmul", "add", "radd") and type(number) is float
            if link.kind is Kind.ENCODING or (flags and is_flag) or is_smoothing:
                value = link.sources[0]
        return value

    def _with_decision(self, found: Comparison, classes: Value) -> Comparison:
        made = classes
        while (link := self.provenance.link(made)) and link.kind is not Kind.DECISION:
            made = link.sources[0]  # of classes that were decided sample by sample and joined, the first
        decisions = self.behind.get(made, frozenset())
        if len(decisions) != 1:
            return replace(found, scores=None, classes=classes)
        (decision,) = decisions
        source, axis = decision.source, decision.axis
        if made is not decision.result:  # as a sum over an ordinal head's levels, or a filter over a mask
            if axis is None and made.count != source.count and len(source.shape) == 2:
                axis = 1
            if made.count * (1 if axis is None else source.shape[axis]) != source.count:
                return replace(found, scores=None, classes=classes)
            self.provenance.bridge(made, source, axis)
        return replace(found, scores=source, axis=axis, decision=decision, classes=classes)

    def _with_whole_softmax(self, found: Comparison) -> Comparison:
        """Go from one column of a softmax, as in `probabilities[:, 1] > 0.3`, to all of its columns."""
        chain = self.provenance.chain(found.scores) if found.scores and not found.is_encoded else []
        column = next((own for own in chain if self.provenance.kind(own) not in MOVES[:2]), None)
        if column is None or column.node is None or column.function != "getitem":
            return found
        whole, index = column.node.operands[0], column.node.argument(1)
        rest = [own for own in self.provenance.chain(whole) if self.provenance.kind(own) not in MOVES[:2]]
        if len(whole.shape) != 2 or column.count != whole.shape[0] or rest[0].function not in ops.SOFTMAXES:
            return found
        if not isinstance(index, tuple) or not isinstance(index[-1], int | slice):
            return found
        self.provenance.bridge(column, whole, 1)
        number = int(torch.arange(whole.shape[1])[index[-1]])
        return replace(found, scores=whole, axis=1, versus_rest=number)

    def _with_names(self, found: list[Comparison]) -> list[Comparison]:
        """Mark the comparisons behind a scalar that is logged under a metric's name, such as `val_mae`."""
        errors, shares = set[Value](), set[Value]()
        for name, value in self.step.trace.logged:
            if isinstance(value, Value) and (family := family_of(name)) and not is_qualified(name, ()):
                behind = {"mae": errors, "rmse": errors, "accuracy": shares, "iou": shares, "f1": shares}
                behind.get(family, set()).update(value.ancestors(lambda own: own not in self.errors))
        nodes = [{own.node.order for own in side if own.node} for side in (errors, shares)]
        return [
            replace(own, strength=Strength.METRIC, is_reported=True)
            if own.metric is None and (own.is_distance or own.decides) and own.order in nodes[own.decides]
            else own
            for own in found
        ]

    def in_label_units(self, found: Comparison) -> Comparison:
        """Return a regressor's comparison on the labels' scale, where its loss takes logarithms or logits."""
        node = next(
            (own for own in self.step.trace.users.get(found.predictions, ()) if own.order == found.order),
            None,
        )
        is_log = found.function == "poisson_nll_loss" and node and node.argument(2, "log_input", default=True)
        if node is None or not (is_log or found.function == "binary_cross_entropy_with_logits"):
            return found
        self.step.content(found.predictions)
        scores = derived(self.step.trace, torch.exp if is_log else torch.sigmoid, node, found.predictions)
        return replace(found, predictions=scores, scores=scores, label_values=found.labels)


def _without_preparations(found: list[Comparison], listing: Comparisons) -> list[Comparison]:
    """Drop the meetings that only prepare a later comparison, as a mask or a scale of the batch does."""
    weak = [own for own in found if own.result and own.result not in listing.errors]
    if not weak:
        return found
    later = [own.predictions for own in found]
    later += [operand for node in listing.step.trace.nodes if node.is_module for operand in node.operands]
    read = {own for value in later for own in value.ancestors(lambda own: own.is_module_output)}
    return [own for own in found if own not in weak or own.result not in read]
