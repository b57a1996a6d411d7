"""From a classifier's decision to a `Rule`, which decides in the same way on other inputs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.comparisons import Comparison
from lightning_xai.step.decisions import SORTS, Decision
from lightning_xai.step.provenance import Kind, Provenance
from lightning_xai.tasks.classification.rules import Rule


@dataclass(frozen=True)
class Decided:
    """How one comparison has decided.

    Attributes:
        rule: All but its cuts.
        thresholds: The cuts on the scale of the scores that the step has read.
        classes: The step's own predictions for all rows that it has decided on.
        signed: Whether its two classes are -1 and 1.
        in_range: Whether torchmetrics has read the scores as probabilities only because they lie in [0, 1].
    """

    rule: Rule
    thresholds: tuple[float, ...] | None = None
    classes: Tensor | None = None
    signed: bool = False
    in_range: bool = False


def decided(provenance: Provenance, own: Comparison) -> Decided | None:
    """Return how a comparison of a class per sample has decided, or None if no rule of ours does the same."""
    step, scores = provenance.step, own.scores
    if scores is None:
        return None
    single = step.size == 1 or not scores.shape
    width = scores.count if single else scores.count // max(scores.shape[0], 1)
    if own.decision is not None and own.classes is not None:
        return _Reader(provenance, own.decision, own.classes, own.versus_rest is not None).read()
    if own.metric is None or (own.axis is not None and own.versus_rest is None):
        return Decided(Rule())
    values = step.content(own.predictions)
    is_squashed = any(value.function in ops.SQUASHES for value in provenance.chain(own.predictions))
    in_range = not is_squashed and bool(((values >= 0) & (values <= 1)).all())
    rule = Rule(multilabel=width > 1 and own.versus_rest is None)
    return Decided(rule, (float(own.metric.settings["threshold"]),), in_range=in_range)


class _Reader:
    """Follows a decision to the classes that the step has made of it."""

    def __init__(self, provenance: Provenance, decision: Decision, classes: Value, one_column: bool) -> None:
        self.step, self.decision, source = provenance.step, decision, decision.source
        # The classes of all rows, before the step has selected some of them.
        between = [
            value for value in provenance.between(classes) if provenance.kind(value) is not Kind.DECISION
        ]
        between = [value for value in between if decision.result in value.ancestors(self._is_earlier)]
        selections = [value for value in between if provenance.kind(value) in (Kind.SELECTION, Kind.MASK)]
        self.classes = provenance.link(selections[-1]).sources[0] if selections else classes  # type: ignore[union-attr]
        later = between[: between.index(selections[-1])] if selections else []
        self.is_changed_later = any(provenance.kind(value) is Kind.CHANGE for value in later)
        self.is_moved = provenance.only_moves(self.classes, decision.result)
        self.is_plain = self.is_moved and self.classes.count == decision.result.count
        if decision.axis is not None:
            self.width = source.shape[decision.axis]
        else:
            single = (self.step.size == 1 and not one_column) or not source.shape
            self.width = source.count if single else source.count // max(source.shape[0], 1)
        self.count = source.count // max(self.width, 1)
        self.transposed = decision.axis == 0 and len(source.sides) > 1

    def _is_earlier(self, value: Value) -> bool:
        return value.node is None or value.node.order <= self.decision.node.order

    def read(self) -> Decided | None:
        decision = self.decision
        if not self.count:
            return Decided(Rule(sign=decision.sign), decision.thresholds)
        if self.is_changed_later or decision.thresholds == ():
            return None
        given = self.step.content(self.classes)
        found = self._ranking(given) if decision.thresholds is None else self._threshold(given)
        return found and replace(found, thresholds=decision.thresholds)

    def _ranked(self, sign: int) -> Tensor:
        """Return the class that a ranking has put first, or for the opposite `sign` last."""
        ranks = self.step.content(self.decision.result)
        ranks = ranks.T if self.transposed and ranks.ndim == 2 else ranks
        return ranks.reshape(self.count, -1)[:, 0 if sign == self.decision.sign else -1]

    def _ranking(self, given: Tensor) -> Decided | None:
        decision, count = self.decision, self.count
        if self.is_plain and given.numel() == count:
            return Decided(Rule(sign=decision.sign), classes=self._ranked(decision.sign))
        signs = (decision.sign, -decision.sign) if decision.node.function in SORTS else (decision.sign,)
        if self.is_moved and given.numel() % count == 0:  # of the best five, say, the best is the prediction
            tables = given.reshape(count, -1), given.reshape(-1, count).T
            fitting = (
                s for s in signs if any((table == self._ranked(s)[:, None]).any(1).all() for table in tables)
            )
            return next((Decided(Rule(sign=sign), classes=self._ranked(sign)) for sign in fitting), None)
        if given.numel() != count:
            return None
        sign, table = max(
            ((sign, self._class_of_each_column(sign)) for sign in signs), key=lambda p: len(set(p[1]))
        )
        found = given.new_tensor(table)[self._ranked(sign)]
        if min(table) < 0 or any(number % 1 for number in table) or not torch.equal(found, given.flatten()):
            return None
        numbers = tuple(map(int, table))
        if numbers == tuple(range(self.width)):
            return Decided(Rule(sign=sign), classes=found.long())
        return Decided(Rule(sign=sign, classes_of=numbers, width=max(*numbers, 1) + 1), classes=found.long())

    def _threshold(self, given: Tensor) -> Decided | None:
        decision, rule = self.decision, Rule(sign=self.decision.sign)
        assert decision.thresholds is not None
        scores = self.step.content(decision.source).reshape(self.count, self.width)
        is_flags = decision.node.function in ops.ABOVE | ops.BELOW
        flags = (
            self.step.content(decision.result)
            if is_flags
            else scores > scores.new_tensor(decision.thresholds)
        )
        answers = flags.reshape(self.count, self.width).long()
        if given.numel() == answers.numel():
            # A batch with only yes does not show what a changed no would be, so that is probed below.
            is_simple = (
                (self.is_plain and decision.node.function != "sign") or self.width > 1 or decision.implied
            )
            if (self.is_plain and is_flags) or (
                is_simple and torch.equal(given.reshape(answers.shape).long(), answers)
            ):
                return Decided(replace(rule, multilabel=self.width > 1), classes=answers.squeeze(1))
            if self.width == 1 and not decision.implied:  # turned round, or into -1 and 1
                cut = decision.thresholds[0]
                no, yes = (
                    self._probe(torch.full_like(scores, cut + side * decision.sign))[0]
                    for side in (-0.4, 0.4)
                )
                expected = torch.where(answers[:, 0] > 0, yes, no)
                if {no, yes} in ({0, 1}, {-1, 1}) and torch.equal(given.flatten().float(), expected):
                    sign = decision.sign if yes > 0 else -decision.sign
                    return Decided(Rule(sign=sign), classes=(expected > 0).long(), signed=-1 in (no, yes))
        if given.numel() == self.count and self.width > 1 and len(decision.thresholds) == 1:
            levels, rule = answers.sum(1), replace(rule, ordinal=True)
            offsets = (given.flatten() - levels).unique().tolist()
            if offsets == [1]:
                rule = replace(rule, classes_of=tuple(range(1, self.width + 2)), width=self.width + 2)
            return Decided(rule, classes=levels + int(offsets[0])) if offsets in ([0], [1]) else None
        return None

    def _class_of_each_column(self, sign: int) -> list[float]:
        """Learn what a step makes of each column, as by `names[scores.argmax(1)]`, by letting each win."""
        source, table = self.step.content(self.decision.source), list[float]()
        while len(table) < self.width:
            winners = (len(table) + torch.arange(self.count, device=source.device)) % self.width
            scores = sign * torch.nn.functional.one_hot(winners, self.width).to(source)
            table += self._probe(scores.T if self.transposed else scores)
        return table[: self.width]

    def _probe(self, scores: Tensor) -> list[float]:
        """Return what the classes would have been for other scores. No module runs."""
        decision = self.decision
        between = {
            own for own in self.classes.ancestors() if decision.result in own.ancestors(self._is_earlier)
        }
        between |= set(decision.node.outputs)
        operands = [
            own for value in between if value.node for own in value.node.operands if own not in between
        ]
        if any(value.is_module_output for value in between) or not all(own.is_at_hand for own in operands):
            return [-2.0] * self.count
        given = {own: own.tensor for own in operands} | {
            decision.source: scores.reshape(decision.source.shape)
        }
        return self.step.replay(self.classes, given).flatten().tolist()  # type: ignore[no-any-return]
