"""From all that a step does with scores per position to its logits, its labels and its rule."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_xai.model.capture.graph import BRANCHES, EXITS, Value, derived
from lightning_xai.model.capture.layouts import ALL_SIGMOIDS, ALL_SOFTMAXES, arrangements
from lightning_xai.model.inputs import widen
from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.tasks.classification.rules import logit
from lightning_xai.tasks.classification.scores import Outputs, may_be_probabilities
from lightning_xai.tasks.following import FORWARD, Followed, TracedStep, is_displaced, is_raw
from lightning_xai.tasks.maps import thinned
from lightning_xai.tasks.masking import selector, without_masked, without_unpicked
from lightning_xai.tasks.segmentation.task import Segmentation, whole_numbers
from lightning_xai.tasks.segmentation.uses import Rank, Use, class_axis, is_decided, labels_met, uses

_REWORKED = "the step changes the classes after it has decided on them"


@dataclass(frozen=True)
class Candidate:
    """Scores per position with labels that fit them. `met` are these as the step has judged against them."""

    scores: Value
    axis: int
    labels: Value
    met: Value
    uses: list[Use]

    @property
    def rank(self) -> Rank:
        """That of its surest use."""
        return max(use.rank for use in self.uses)


def candidates(traced: TracedStep) -> list[Candidate]:
    """Return the scores of a step that fit labels per position, and whose uses are the surest."""
    by_origin: dict[int, list[Use]] = {}
    for use in uses(traced):
        by_origin.setdefault(use.chain[-1].key, []).append(use)
    found = [one for own in by_origin.values() if (one := _fitted(own, traced) or _enlarged(own, traced))]
    surest = [one for one in found if one.rank == max(other.rank for other in found)]
    if len(surest) < 2:
        return surest
    named = [one for one in surest if one.scores.name in ("out", "logits", "output")]
    # A loss may take the classes one by one, or smaller versions beside the one at full size.
    whole = [one for one in found if all(one.scores in other.scores.ancestors() for other in surest)]
    largest = [one for one in surest if one.labels.count == max(other.labels.count for other in surest)]
    return next((some for some in (named, largest, whole) if len(some) == 1), surest)


def _fitted(own: list[Use], traced: TracedStep) -> Candidate | None:
    forms = [
        one
        for one in reversed(max(own, key=lambda use: use.rank).chain)
        if one.floating and len(one.shape) > 1
    ]
    for met in labels_met(own, traced) if forms else ():
        for labels in (
            one for one in reversed(arrangements(met)) if one.count >= met.count or met.count % one.count == 0
        ):
            for scores in forms:
                if (axis := class_axis(scores.shape, labels.shape, traced)) is not None and is_raw(
                    scores, labels
                ):
                    return Candidate(scores, axis, labels, met, own)
    return None


def _resized(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(logits, size, mode="bilinear", align_corners=False)


def _enlarged(own: list[Use], traced: TracedStep) -> Candidate | None:
    """Return Hugging Face's small logits at the size at which the loss inside the model has judged them."""
    logits = own[0].chain[-1]
    if (node := logits.node) is None or _inner_ignore_index(logits) is None or len(logits.shape) != 4:
        return None
    for labels in (
        one for one in node.operands if len(one.shape) == 3 and not one.floating and traced.is_label(one)
    ):
        logits.content = traced.content(logits)
        large = derived(
            traced.trace, _resized, replace(node, order=node.order + 1), logits, tuple(labels.shape[1:])
        )
        return Candidate(large, 1, labels, labels, [Use([large], Rank.SQUASH, True, of_probabilities=False)])
    return None


def _inner_ignore_index(scores: Value) -> int | None:
    modules = (
        part
        for one in scores.ancestors()
        if one.node and one.node.is_module
        for part in one.node.call.modules()
    )
    known = (getattr(getattr(part, "config", None), "semantic_loss_ignore_index", None) for part in modules)
    return next((index for index in known if index is not None), None)


def _ignored(own: Candidate, traced: TracedStep, classes: int) -> int | None:
    """Return the label that the step leaves out: by an argument, or by a mask of its own."""
    after = set(traced.descendants(own.uses[0].chain[-1]))
    given = [call.settings.get("ignore_index") for call in traced.trace.metrics if call.preds in after]
    if not given or None not in given:  # one metric may leave out a class that another counts
        given = [*given, *(use.ignore_index for use in own.uses)]
    else:
        given = [
            index
            for index in (*given, *(use.ignore_index for use in own.uses))
            if index not in range(classes)
        ]
    forms = {
        one for one in traced.descendants(own.labels) if not one.learned and own.labels in arrangements(one)
    }
    for node in (node for one in forms for node in traced.trace.users.get(one, ())):
        if node.function in ("ne", "eq") and type(index := node.leaves[-1]) is int:
            masks = any(
                user.function == "mul" and forms & set(user.operands)
                for user in traced.trace.users.get(node.outputs[0], ())
            )
            given += [index] * (index not in range(classes) or (node.function == "ne" and masks))
    return next(
        (index for index in (*given, _inner_ignore_index(own.scores)) if index not in (None, IGNORED_LABEL)),
        None,
    )


def _squashes(chain: list[Value], start: Value | None = None) -> bool:
    """Tell whether probabilities come out at the end of a chain, from one of its values on."""
    names = [one.node.function for one in chain[: chain.index(start) if start in chain else -1] if one.node]
    return next(
        (
            not name.startswith("log")
            for name in names
            if name in (*ALL_SOFTMAXES, *ALL_SIGMOIDS, "exp", "log")
        ),
        False,
    )


def _outputs(own: Candidate, scores: Tensor, each: bool) -> Outputs:
    if _squashes(arrangements(own.scores)):
        return "probabilities"
    for use in own.uses:
        if use.of_probabilities is not None and not _squashes(use.chain, own.scores):
            return "probabilities" if use.of_probabilities else "logits"
    rows = thinned(scores, scores.ndim - 2, 4096).movedim(1, -1).reshape(-1, scores.shape[1])
    return "probabilities" if may_be_probabilities(rows, each) else "logits"


def _cuts(own: Candidate, outputs: Outputs, traced: TracedStep) -> tuple[float, ...]:
    if traced.threshold is not None:
        return tuple(map(logit, traced.threshold))
    judged = {one for call in traced.trace.metrics for one in arrangements(call.preds)}
    deciding = [use for use in own.uses if use.threshold is not None]
    deciding = [use for use in deciding if use.rank is Rank.METRIC or use.result in judged] or deciding
    cuts = {
        tuple(round(logit(cut) if squashed else cut, 6) + 0.0 for cut in use.threshold)
        for use in deciding
        for squashed in [use.rank is Rank.METRIC or outputs == "probabilities" or _squashes(use.chain)]
        if use.threshold
    }
    left = any(
        node.function in EXITS - BRANCHES
        and one.floating
        and one.count >= own.scores.count // traced.size
        and own.scores in arrangements(one)
        for one in traced.descendants(own.scores)
        for node in traced.trace.users.get(one, ())
    )
    if len(cuts) > 1 or (left and not cuts):
        how = "with several thresholds" if cuts else "outside torch"
        raise ValueError(
            f"The step decides on its scores {how}. Pass Recorder(threshold=...), as a probability."
        )
    return next(iter(cuts), (0.0,))


def _reworked(own: Candidate, traced: TracedStep) -> Value | None:
    """Return the classes that a step has judged, if they are not those of its decision."""
    decided = {use.result for use in own.uses if use.result is not None}
    after = {one for result in decided for one in traced.descendants(result)}
    for call in traced.trace.metrics:
        if (
            call.preds.count == own.labels.count
            and is_decided(call.preds)
            and (call.preds in after or call.preds.returned)
        ):
            return None if decided & set(arrangements(call.preds)) else call.preds
    changed = [use.result for use in own.uses if use.threshold == () and use.result is not None]
    for node in (node for node in traced.trace.nodes if node.outputs and after.intersection(node.operands)):
        data = [one for one in node.operands if one is not selector(node)]
        if not any({*decided, *changed} & set(arrangements(one)) for one in data):
            continue
        shifts = node.function in ("add", "sub") and len(node.operands) == 1
        looks_up = (
            node.function == "getitem" and not node.operands[0].fields and len(node.operands[0].shape) == 1
        )
        resizes = node.function == "interpolate" or "pool" in node.function
        replaces = node.function in ("where", "masked_fill", "setitem") or (
            node.function == "mul"
            and all(one.fields and not one.learned for one in data[1:])
            and len(data) > 1
        )
        changed += node.outputs[:1] * (shifts or looks_up or resizes or replaces)
    judged = (
        value
        for value in reversed(changed)
        if any(one.fields & own.labels.fields - value.fields for one in traced.descendants(value))
    )
    return next(judged, None)


def _classes_second(values: Any, axis: int) -> Tensor:
    values = values.as_subclass(Tensor)
    values = values[:, None] if axis == 0 else values.movedim(axis, 1)
    return values.reshape(*values.shape[:2], *(side for side in values.shape[2:] if side > 1))  # type: ignore[no-any-return]


def _arranged(values: Any, axis: int) -> Tensor:
    return widen(_classes_second(values, axis))


def follow(traced: TracedStep, outputs: Outputs | None) -> Followed:
    """Return the predictions of a segmentation's step, or raise `ValueError` with a remedy."""
    if len(found := candidates(traced)) != 1:
        seen = (
            f"judges {len(found)} sets of scores" if found else "has no scores that fit labels per position"
        )
        raise ValueError(f"The step {seen}. Pass {FORWARD}, and if need be `labels=`.")
    (own,), arrange = found, partial(_arranged, axis=found[0].axis)
    scores, labels = arrange(traced.content(own.scores)), whole_numbers(traced.content(own.labels))
    if spread := labels.numel() == scores.numel() and scores.shape[1] > 1:
        labels = _classes_second(labels.view(own.scores.shape), own.axis)
    votes = [
        use.competing for use in sorted(own.uses, key=lambda use: -use.rank) if use.competing is not None
    ]
    if spread and not votes:
        votes = [bool((labels.sum(1) == 1).all())]
    task = Segmentation(each=spread and not votes[0], arranged=True)
    task = replace(task, outputs=outputs or _outputs(own, scores, task.each))
    if task.each or scores.shape[1] == 1:
        task = replace(task, cuts=_cuts(own, task.outputs or "logits", traced))
    ignored = (
        _ignored(own, traced, max(scores.shape[1], 2)) if traced.ignore_index is None else traced.ignore_index
    )
    labels = labels if ignored is None else labels.masked_fill(labels == ignored, IGNORED_LABEL)
    labels = without_unpicked(labels, IGNORED_LABEL, own.met, traced)
    labels = task.fitted(labels, scores) if spread else labels.reshape(scores[:, 0].shape)
    labels = without_masked(labels, IGNORED_LABEL, own.uses[0].chain[-1], own.labels, traced)
    task = replace(task, ignored=ignored, displaced=is_displaced(own.scores, own.labels, traced))
    followed = Followed(task, scores, labels, own.labels.fields, own.scores, arrange)
    if (other := _reworked(own, traced)) is None:
        return followed
    if other.count != labels.numel():
        raise ValueError(f"Cannot follow the step: {_REWORKED}. Pass {FORWARD}, as logits.")
    predicted = whole_numbers(traced.content(other)).view(labels.shape)
    same = bool(((predicted == task.predict(task.logits(scores))) | (labels < 0)).all())
    return followed if same else replace(followed, predicted=predicted, obstacle=_REWORKED)
