"""The calls by which a step decides on a class, and what it makes of their results."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_xai.model.capture.graph import Node, Trace, Value, derived
from lightning_xai.model.capture.path import Path
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.tasks.classification.rules import Rule
from lightning_xai.tasks.classification.tracks import as_matrix

# For each: whether the largest score comes first, and the place of `dim` among the arguments.
_RANKINGS = {"argmax": (1, 1), "max": (1, 1), "topk": (1, 2), "argmin": (-1, 1), "min": (-1, 1)}
_SORTS = ("sort", "argsort")
_COMPARISONS = dict.fromkeys(("gt", "ge", "greater", "greater_equal"), 1) | dict.fromkeys(
    ("lt", "le", "less", "less_equal"), -1
)
_REARRANGEMENTS = ("getitem", "t", "T", "transpose", "permute", "select", "narrow", "expand", "expand_as")


@dataclass(frozen=True, eq=False)
class Decision:
    """An argmax or its like, or a comparison with a threshold.

    Attributes:
        node: The call.
        source: The scores that it read.
        result: The classes, or the yes and no, that it gave.
        width: How many scores a sample has.
        sign: 1 if the largest wins or if above is yes, and -1 for the opposite.
        transposed: Whether the samples are the columns of `source`.
        thresholds: Of a comparison: one for all columns, or one for each.
        implied: Whether the step has not computed `source` itself, as the difference in `a > b`.
    """

    node: Node
    source: Value
    result: Value
    width: int
    sign: int = 1
    transposed: bool = False
    thresholds: tuple[float, ...] | None = None
    implied: bool = False

    @property
    def count(self) -> int:
        """How many samples it is about."""
        return self.source.count // max(self.width, 1)

    def ranked(self, sign: int) -> Tensor:
        """Return the class that a ranking has put first, or for the opposite `sign` last."""
        ranks = self.result.content
        return (ranks.T if self.transposed and ranks.ndim == 2 else ranks).reshape(self.count, -1)[
            :, 0 if sign == self.sign else -1
        ]

    def answers(self) -> Tensor:
        """Return a comparison's (samples, width) yes and no."""
        if self.node.function in _COMPARISONS:
            return self.result.content.reshape(self.count, self.width).long()  # type: ignore[no-any-return]
        scores = as_matrix(self.source.content, self.width, False)
        return (scores > scores.new_tensor(self.thresholds)).long()


def decision_at(node: Node, trace: Trace, predicted: set[Value], single: bool) -> Decision | None:
    """Return the decision that a node is, if it is one.

    Args:
        node: Any node.
        trace: Its trace.
        predicted: The values that the model has had a part in.
        single: Whether the batch has one sample, whose axis `squeeze` may have removed.
    """
    name, scored = node.function, [one for one in node.operands if one in predicted and one.floating]
    if not scored or not node.outputs or any(one.content is None for one in (*node.operands, *node.outputs)):
        return None
    if name in _RANKINGS or name in _SORTS:
        return _ranking(node) if not node.outputs[-1].floating and scored[0].shape else None
    result = node.outputs[0]
    width = result.count if single or not result.shape else result.count // max(result.shape[0], 1)
    if name in _COMPARISONS:
        return _comparison(node, trace, scored, width)
    if name == "bucketize":
        return _levels(node, trace, scored[0], node.argument(1, "boundaries"))
    if name == "round" and (top := _clamped_at(result, trace)) > 1:
        return _levels(node, trace, scored[0], torch.arange(top, device=result.device) + 0.5)
    if name in ("round", "sign"):
        return Decision(node, scored[0], result, width, thresholds=(0.5 if name == "round" else 0.0,))
    return None


def _ranking(node: Node) -> Decision:
    source = node.operands[0]
    sign, place = _RANKINGS.get(node.function, (-1, 1))
    if node.function in _SORTS and node.argument(2, "descending"):
        sign = 1
    if node.function == "topk" and not node.argument(3, "largest", default=True):
        sign = -1
    axis = node.argument(place, "dim", "axis")
    if axis is None and node.function.startswith("argm"):  # over all numbers
        return Decision(node, source, node.outputs[-1], source.count, sign)
    axis = (-1 if axis is None else axis) % len(source.shape)
    transposed = any(side > 1 for side in source.shape[axis + 1 :])
    return Decision(node, source, node.outputs[-1], source.shape[axis], sign, transposed)


def _comparison(node: Node, trace: Trace, scored: list[Value], width: int) -> Decision:
    left, right = node.argument(0, "input"), node.argument(1, "other")
    sign, result = _COMPARISONS[node.function], node.outputs[0]
    if left not in scored or (right in scored and right.count > left.count):
        left, right, sign = right, left, -sign
    if not isinstance(right, Value):
        return Decision(node, left, result, width, sign, thresholds=(float(right),))
    if not right.fields and left.count == result.count and right.count in (1, width):
        thresholds = tuple(torch.as_tensor(right.content).flatten().tolist())
        return Decision(node, left, result, width, sign, thresholds=thresholds)
    gap = derived(trace, torch.sub, node, left, right)
    return Decision(node, gap, result, width, sign, thresholds=(0.0,), implied=True)


def _above(scores: Tensor, cuts: Tensor) -> Tensor:
    return scores.reshape(-1, 1) - cuts


def _levels(node: Node, trace: Trace, source: Value, cuts: Value | Tensor) -> Decision:
    """Return the rounding of one number to a class as a comparison with each cut between two classes."""
    gaps = derived(trace, _above, node, source, cuts)
    return Decision(node, gaps, node.outputs[0], gaps.shape[1], thresholds=(0.0,), implied=True)


def _clamped_at(value: Value, trace: Trace) -> int:
    """Return the upper end of a clamp just before or after a rounding, or 0."""
    assert value.node is not None
    later = [
        user
        for one in (value, *(u.outputs[0] for u in trace.users.get(value, ()) if u.outputs))
        for user in trace.users.get(one, ())
    ]
    for node in (unconverted(value.node.operands[0]).node, *later):
        if node is not None and node.function in ("clamp", "clip"):
            top = node.argument(2, "max")
            return int(top) if isinstance(top, int | float) else 0
    return 0


def follow(decision: Decision, classes: Value) -> tuple[Rule, Tensor] | None:
    """Return the rule by which a step has come from a decision to `classes`, and those classes.

    None says that no rule of ours gives them.
    """
    count, given = decision.count, classes.content
    if given is None or not count:
        return None
    if decision.thresholds is None:
        return _follow_ranking(decision, classes)
    answers, rule = decision.answers(), Rule(sign=decision.sign)
    direct = unconverted(classes) is decision.result and decision.node.function in _COMPARISONS
    if classes.count == answers.numel():
        given = given.reshape(answers.shape).long()
        if direct or torch.equal(given, answers):
            return replace(rule, multilabel=decision.width > 1), answers.squeeze(1)
        if decision.width == 1 and not decision.implied:
            return _follow_binary(decision, classes, answers[:, 0])
    if classes.count == count and decision.width > 1 and len(decision.thresholds) == 1:
        offsets = (given.flatten() - answers.sum(1)).unique().tolist()
        if offsets == [0]:
            return replace(rule, ordinal=True), answers.sum(1)
        if offsets == [1]:
            numbers = tuple(range(1, decision.width + 2))
            return replace(rule, ordinal=True, classes_of=numbers, width=len(numbers) + 1), answers.sum(1) + 1
    return None


def _no_and_yes(decision: Decision, classes: Value) -> tuple[float, float]:
    """Return what a step makes of each answer of a comparison."""
    assert decision.thresholds is not None
    source, middle = decision.source.content, decision.thresholds[0]
    no, yes = (
        _probe(decision, classes, torch.full_like(source, middle + side * decision.sign))[0]
        for side in (-0.4, 0.4)
    )
    return no, yes


def is_signed(decision: Decision, classes: Value) -> bool:
    """Tell whether a step calls the two classes of a comparison -1 and 1."""
    converted = unconverted(classes) is decision.result and decision.node.function != "sign"
    plain = converted or decision.implied or decision.thresholds is None
    return not plain and -1 in _no_and_yes(decision, classes)


def _follow_binary(decision: Decision, classes: Value, answers: Tensor) -> tuple[Rule, Tensor] | None:
    """Follow a yes and no that the step has turned round, or into -1 and 1."""
    no, yes = _no_and_yes(decision, classes)
    expected = torch.where(answers > 0, yes, no)
    if {no, yes} not in ({0, 1}, {-1, 1}) or not torch.equal(classes.content.flatten().float(), expected):
        return None
    return Rule(sign=decision.sign if yes > 0 else -decision.sign), (expected > 0).long()


def _follow_ranking(decision: Decision, classes: Value) -> tuple[Rule, Tensor] | None:
    count, given = decision.count, classes.content
    if unconverted(classes) is decision.result and classes.count == count:
        return Rule(sign=decision.sign), decision.ranked(decision.sign)
    signs = (decision.sign, -decision.sign) if decision.node.function in _SORTS else (decision.sign,)
    if only_rearranges(classes, decision.result) and classes.count % count == 0:
        # Of the best five, say, the best is the prediction.
        tables = [given.reshape(count, -1), given.reshape(-1, count).T]
        for sign in signs:
            if any(bool((table == decision.ranked(sign)[:, None]).any(1).all()) for table in tables):
                return Rule(sign=sign), decision.ranked(sign)
        return None
    if classes.count != count:
        return None
    sign, table = max(
        ((sign, _class_of_each_column(decision, classes, sign)) for sign in signs),
        key=lambda pair: len(set(pair[1])),
    )
    found = given.new_tensor(table)[decision.ranked(sign)]
    if min(table) < 0 or any(one % 1 for one in table) or not torch.equal(found, given.flatten()):
        return None
    numbers = tuple(map(int, table))
    if numbers == tuple(range(decision.width)):
        return Rule(sign=sign), found.long()
    return Rule(sign=sign, classes_of=numbers, width=max(*numbers, 1) + 1), found.long()


def only_rearranges(value: Value, start: Value) -> bool:
    """Tell whether a value holds nothing but entries of another."""
    while (value := unconverted(value)) is not start:
        node = value.node
        if (
            node is None
            or node.function not in (*_REARRANGEMENTS, "view", "reshape")
            or len(node.sources) > 1
        ):
            return False
        value = node.operands[0]
    return True


def _class_of_each_column(decision: Decision, classes: Value, sign: int) -> list[float]:
    """Learn what a step makes of each column, as by `names[scores.argmax(1)]`, by letting each win."""
    source, table = decision.source.content, list[float]()
    while len(table) < decision.width:
        winners = (len(table) + torch.arange(decision.count, device=source.device)) % decision.width
        scores = sign * torch.nn.functional.one_hot(winners, decision.width).to(source)
        table += _probe(
            decision, classes, (scores.T if decision.transposed else scores).reshape(source.shape)
        )
    return table[: decision.width]


def _probe(decision: Decision, classes: Value, scores: Tensor) -> list[float]:
    """Return what `classes` would have been for other scores. No module runs."""
    between = {
        one for one in classes.ancestors() if decision.result in one.ancestors(_is_known_before(decision))
    }
    between |= set(decision.node.outputs)
    given = {
        one: None for value in between if value.node for one in value.node.operands if one not in between
    }
    if any(value.node and value.node.is_module for value in between) or any(
        one.content is None for one in given
    ):
        return [-2.0] * decision.count
    contents = [scores if one is decision.source else one.content for one in given]
    copies = [one.clone() if isinstance(one, Tensor) else one for one in contents]
    return Path(classes, list(given), None).run(None, copies).flatten().tolist()  # type: ignore[no-any-return]


def _is_known_before(decision: Decision) -> Callable[[Value], bool]:
    return lambda value: value.node is None or value.node.order <= decision.node.order
