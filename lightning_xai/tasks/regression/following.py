"""Where a step measures a distance between the model's outputs and the labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_xai.model.capture.graph import CONVERSIONS, Node, Value, derived
from lightning_xai.model.capture.layouts import (
    ALL_SIGMOIDS,
    ALL_SOFTMAXES,
    BINARY_LOSSES,
    DIFFERENCES,
    DISTANCES,
    PERMUTATIONS,
    arrangements,
)
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.model.inputs import widen
from lightning_xai.tasks.following import FORWARD, Followed, TracedStep, is_displaced, is_raw
from lightning_xai.tasks.masking import without_masked, without_unpicked
from lightning_xai.tasks.regression.task import Regression

_LOGARITHMS, _FACTORS = ("log", "log1p", "log2", "log10"), ("mul", "rmul", "div", "truediv")
_UNSCALINGS = (*_FACTORS, "add", "radd", "exp", "expm1", "pow", "rpow", "square", *CONVERSIONS)
_SCALE_FREE = ("r2", "pearson", "spearman", "kendall", "concordance", "explained_variance")


@dataclass(frozen=True)
class Distance:
    """One such place.

    `rank` is highest for a metric that has units, and `result` holds the distances if the step has them.
    """

    scores: Value
    labels: Value
    rank: int
    result: Value | None = None


def distances(traced: TracedStep, any_loss: bool = False) -> Iterator[Distance]:
    """Yield them, whether or not the labels are the batch's. With `any_loss`, a cross-entropy is one too."""
    for call in traced.trace.metrics:
        pair = sorted((call.preds, call.target), key=lambda one: not traced.is_predicted(one))
        if not call.classifies and traced.is_predicted(pair[0]) and not pair[1].learned:
            yield Distance(pair[0], pair[1], 2 if call.settings["family"].endswith(_SCALE_FREE) else 3)
    for node in traced.trace.nodes:
        known = node.function in DISTANCES or (any_loss and node.function in BINARY_LOSSES)
        if (known or node.function in DIFFERENCES) and len(node.operands) > 1 and node.outputs:
            scores, labels = sorted(node.operands[:2], key=lambda one: not traced.is_predicted(one))
            if (
                (a := scores.node)
                and (b := labels.node)
                and a.function == b.function
                and a.function in _LOGARITHMS
            ):
                scores, labels = a.operands[0], b.operands[0]
            raw = known or is_raw(arrangements(scores)[-1], labels)
            if traced.is_predicted(scores) and not labels.learned and raw:
                yield Distance(_in_units(scores, node, traced), labels, 1 + known, node.outputs[0])


def _in_units(scores: Value, loss: Node, traced: TracedStep) -> Value:
    """Return scores on the labels' scale, where a loss takes them on another."""
    logarithm = loss.function == "poisson_nll_loss" and loss.argument(2, "log_input", default=True)
    if not (logarithm or loss.function == "binary_cross_entropy_with_logits"):
        return scores
    scores.content = traced.content(scores)
    return derived(traced.trace, torch.exp if logarithm else torch.sigmoid, loss, scores)


def _layouts(value: Value) -> list[tuple[Value, bool]]:
    """Return the arrangements of a value that hold the same numbers, and whether each has another order."""
    found, permuted = [], False
    for one in arrangements(value):
        found.append((one, permuted))
        if one.node is not None and one.node.function in (
            *ALL_SIGMOIDS,
            *ALL_SOFTMAXES,
            "exp",
            "log",
            "clamp",
            "one_hot",
        ):
            break
        permuted |= one.node is not None and one.node.function in PERMUTATIONS
    return found[::-1]


def by_sample(distance: Distance, size: int) -> Distance | None:
    """Return the earliest forms of both sides that have a row per sample, or None if they do not pair up."""
    for scores, turned in _layouts(distance.scores):
        for labels, also_turned in _layouts(distance.labels):
            rows = size == 1 or scores.shape[:1] == labels.shape[:1] == (size,)
            in_order = not (turned or also_turned) or (
                turned and also_turned and scores.sides == labels.sides
            )
            if rows and scores.floating and scores.count == labels.count and in_order:
                return replace(distance, scores=scores, labels=labels)
    return None


def _of_all_outputs(distance: Distance) -> Distance:
    """Go from a distance of one column on both sides to that of all columns."""
    nodes = [unconverted(one).node for one in (distance.scores, distance.labels)]
    if not all(node and node.function == "getitem" for node in nodes):
        return distance
    (scores, index), (labels, other) = ((node.operands[0], node.leaves[1:]) for node in nodes if node)
    return (
        replace(distance, scores=scores, labels=labels)
        if index == other and scores.shape == labels.shape
        else distance
    )


def _steps_back(value: Value, start: Value) -> list[Node]:
    """Return the calls that have rescaled one value into another; none if that is not what they did."""
    nodes = []
    while value.key != start.key and (node := value.node) and node.function in _UNSCALINGS:
        if any(arrangements(one)[-1].boolean for one in node.operands):
            return []
        nodes.append(node)
        value = max(node.sources, key=lambda one: (one.learned, one.count))
    return nodes if value.key == start.key else []


def _is_absolute(distance: Distance, traced: TracedStep) -> bool:
    result = distance.result
    nodes = [result.node, *traced.trace.users.get(result, ())] if result else []
    return any(node and node.function in ("l1_loss", "abs", "absolute") for node in nodes)


def _undoes(later: Distance, earlier: Distance, traced: TracedStep) -> bool:
    """Tell whether a step has unscaled both sides of a distance, as by `y * std + mean`."""
    nodes = _steps_back(later.scores, earlier.scores)
    after = later.result is None or earlier.result is None or later.result.born > earlier.result.born
    if not (after and nodes and _steps_back(later.labels, earlier.labels)):
        return False
    if any(node.function not in (*_FACTORS, *CONVERSIONS) for node in nodes):
        return True
    # A factor alone may also weigh a loss. Then the units are those in which the step takes its own MAE.
    if (absolute := _is_absolute(later, traced)) != _is_absolute(earlier, traced):
        return absolute
    return not any(one.fields and not one.learned for node in nodes for one in node.sources)


def _chosen(found: list[tuple[Distance, Distance]], traced: TracedStep) -> list[tuple[Distance, Distance]]:
    """Return the distances that are of the step's predictions, each as it was measured and as paired."""
    if len({one.scores.key for _, one in found}) > 1:
        found = [(own, _of_all_outputs(one)) for own, one in found]
    found = [
        pair
        for pair in found
        if pair[1].rank == 3 or not any(_undoes(one, pair[1], traced) for _, one in found)
    ]
    # A metric comes before a loss. Of two scales, that of the labels as the batch has them comes first.
    best = max((one.rank == 3, unconverted(one.labels).is_field) for _, one in found)
    leading = [one for _, one in found if (one.rank == 3, unconverted(one.labels).is_field) == best]
    if len({one.scores.key for one in leading}) > 1:
        last = max(leading, key=lambda one: one.scores.born)
        if not {one.scores.key for one in leading} <= {one.key for one in last.scores.ancestors()}:
            names = sorted({field.name for one in leading for field in one.labels.fields})
            remedy = "Pick one with Recorder(labels=...)" if len(names) > 1 else f"Pass {FORWARD}"
            raise ValueError(
                f"The step measures several outputs against the batch's {' and '.join(map(repr, names))}. "
                f"{remedy}."
            )
        leading = [last]
    return sorted(
        (pair for pair in found if pair[1].scores.key == leading[0].scores.key),
        key=lambda pair: -pair[1].rank,
    )


def _is_judged_as_it_is(output: Value, labels: Value, traced: TracedStep) -> bool:
    """Tell whether a step changes nothing about a module's output before it brings the labels in."""
    before = (one for one in traced.descendants(output) if one.count == output.count and is_raw(one, labels))
    met = [
        one
        for one in before
        if any(not is_raw(made, labels) for node in traced.trace.users.get(one, ()) for made in node.outputs)
    ]
    return all(output in arrangements(one) for one in met)


def _unmasked(scores: Value) -> Value:
    """Return the scores before a mask was multiplied in, as in `l1_loss(scores * valid, labels * valid)`."""
    node = unconverted(scores).node
    learned = [one for one in node.operands if one.learned] if node and node.function == "mul" else []
    return learned[0] if len(learned) == 1 else scores


def _rows(values: Any, shape: tuple[int, ...]) -> Tensor:
    return widen(values.as_subclass(Tensor)).reshape(-1, *shape)


def follow(traced: TracedStep) -> Followed:
    """Return the predictions of a regressor's step, or raise `ValueError` with a remedy."""
    found = [
        (one, paired)
        for one in distances(traced, any_loss=True)
        if traced.is_label(one.labels) and (paired := by_sample(one, traced.size))
    ]
    if traced.returned is not None:
        found = [
            pair for pair in found if pair[1].scores.key in {one.key for one in arrangements(traced.returned)}
        ]
    if not found and traced.labels is not None:  # the loss is inside the model, or of the user's own making
        outputs = [one for node in traced.trace.nodes if node.is_module for one in node.outputs if one.shape]
        last = [one for one in outputs if one.node is outputs[-1].node and one.count == traced.labels.count]
        last = [one for one in last if _is_judged_as_it_is(one, traced.labels, traced)]
        unjudged = [
            Distance(one, traced.labels, 0) for one in ([traced.returned] if traced.returned else last)
        ]
        found = [(one, paired) for one in unjudged if (paired := by_sample(one, traced.size))]
    if not found:
        raise ValueError(
            "Cannot tell which tensor holds the batch's predictions: the step measures no distance between "
            f"the labels and outputs of their shape, as with quantiles. Pass {FORWARD}, and if need be "
            "`labels=`."
        )
    own, (best, *_) = zip(*_chosen(found, traced), strict=True)
    labels = Regression().labels(traced.content(best.labels), traced.size, "labels")
    labels = without_unpicked(labels, math.nan, own[0].labels, traced)
    labels = without_masked(labels, math.nan, _unmasked(best.scores), best.labels, traced)
    task = Regression(displaced=is_displaced(best.scores, best.labels, traced))
    if traced.ignore_index is not None:
        labels = labels.masked_fill(labels == traced.ignore_index, math.nan)
    arrange, value = partial(_rows, shape=labels.shape[1:]), best.scores
    return Followed(task, arrange(traced.content(value)), labels, best.labels.fields, value, arrange)
