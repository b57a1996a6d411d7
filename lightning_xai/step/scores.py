"""What the scores of a classifier or a segmenter are: logits, probabilities, or neither."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_xai.step.alignment import Aligned
from lightning_xai.step.candidates import network_outputs
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.comparisons import Comparison
from lightning_xai.step.provenance import Kind, Provenance, takes_rows
from lightning_xai.step.traced import FORWARD, REMEDY, TracedStep
from lightning_xai.step.verification.claims import OF_COUNTS, family_of
from lightning_xai.tasks.classification.scores import Outputs, ScoreWatch, as_declared, may_be_probabilities
from lightning_xai.tasks.maps import thinned

_SAMPLED_POSITIONS = 4096  # of each mask, enough to see whether its scores lie in [0, 1]


def outputs_of(
    step: TracedStep, group: Sequence[Comparison], aligned: Aligned, scores: Tensor, each: bool
) -> Outputs:
    """Return what (samples, classes, *positions) scores are. `each` says that the classes do not compete."""
    source = aligned.source
    if source and source.squash:
        return "logits"
    if "outputs" in step.known:
        return step.known["outputs"]  # type: ignore[no-any-return]
    rows = thinned(scores, scores.ndim - 2, _SAMPLED_POSITIONS).movedim(1, -1).flatten(0, -2)
    value = source.value if source else group[0].scores
    assert value is not None
    calls = [own.function for own in value.ancestors(lambda own: own.is_module_output)]
    last = next((name for name in calls if name in (*ops.SQUASHES, "exp", *ops.LOGARITHMS)), "log")
    losses = {
        own.function
        for own in group
        if own.predictions.key == value.key or source is None or not source.squash
    }
    if step.options.outputs:
        found = as_declared(rows, step.options.outputs)
    elif "binary_cross_entropy" in losses:
        found = "probabilities"
    elif not last.startswith("log") and not each and rows.shape[1] > 1:  # votes need not sum to 1
        found = "probabilities" if bool((rows.nan_to_num() >= 0).all()) else "logits"
    elif not may_be_probabilities(rows, each):
        found = "logits"
    elif not last.startswith("log"):
        found = "probabilities"
    elif scores.ndim > 2:
        found = "logits" if losses & (ops.CLASS_LOSSES | ops.BINARY_LOSSES) else "probabilities"
    elif rows.shape[1] > 1 and not each and not bool(((rows == 0) | (rows == 1)).all()):
        found = "probabilities"
    else:
        watch, again = _watched(step, value)
        arranged = rows if source is None else source.layout(again).flatten(1)
        found = watch.outputs(arranged, each, isinstance(again, Tensor) and not value.returned)
    if not rows.isnan().all():
        step.known["outputs"] = found
    return found


def _watched(step: TracedStep, value: Value) -> tuple[ScoreWatch, Any]:
    """Compute a value once more from the batch, and watch the calls inside the model."""
    if step.rerun is None:
        raise ValueError(
            "The range of the model's scores does not show what they are, and a sharded model cannot be "
            "asked again. Pass Recorder(outputs='logits') or outputs='probabilities'."
        )
    with step.rerun(), ScoreWatch() as watch:
        return watch, step.replay(value, {own: own.content for own in value.ancestors() if own.is_field})


def is_a_raw_score(step: TracedStep, group: Sequence[Comparison], aligned: Aligned, outputs: Outputs) -> bool:
    """Tell whether one score per label is a distance or a risk, for which 0 is no threshold.

    Scores of one sign are logits only if a loss or a sigmoid reads them so, or a linear layer gives them.
    """
    source, scores = aligned.source, aligned.scores
    is_shown = any(own.function in ops.BINARY_LOSSES or (own.metric and own.decides) for own in group)
    if outputs != "logits" or step.options.outputs or source is None or source.squash or is_shown:
        return False
    if "raw score" not in step.known and scores.numel():
        has_one_sign = bool((scores.nan_to_num() >= 0).all() | (scores.nan_to_num() <= 0).all())
        step.known["raw score"] = (
            has_one_sign and bool(step.rerun) and _watched(step, source.value)[0].is_one_sided
        )
    return bool(step.known.get("raw score"))


def needs_threshold() -> ValueError:
    """Return the refusal of a raw score on which the step does not decide."""
    return ValueError(
        "The model gives a score that is neither a logit nor a probability, such as a distance or a risk, "
        "and the step compares it with no threshold. Pass Recorder(threshold=...): the score above which a "
        "sample is positive. If it is a logit, pass Recorder(outputs='logits')."
    )


def check_label_leak(provenance: Provenance, aligned: Aligned) -> None:
    """Refuse scores that change with their own sample's label, as those of an angular margin head do."""
    step, source, grid = provenance.step, aligned.source, aligned.grid
    if source is None or grid.value is None or grid.rows is None or ("leak", source.key) in step.known:
        return
    field = provenance.chain(grid.value)[-1]
    if not field.is_field or not _reads(source.value, field) or field is step.inputs or step.rerun is None:
        return
    labels = step.content(field).clone()
    rows = grid.rows.to(labels.device)
    if len(field.sides) > 1:
        labels[rows] = labels[rows].roll(1, -1)
    else:  # labels outside the classes stay, since they mark samples to leave out
        own, classes = labels[rows], max(aligned.scores.shape[1], 2)
        labels[rows] = torch.where((own >= 0) & (own < classes), (own + 1) % classes, own).to(own.dtype)
    unaffected = source.value.ancestors(lambda own: field not in own.fields and own.is_at_hand)
    given = {own: own.tensor for own in unaffected if field not in own.fields and own.is_at_hand}
    with step.rerun():
        first, second = (
            source.layout(step.replay(source.value, given | {field: own})) for own in (field.content, labels)
        )
        again = source.layout(step.replay(source.value, given | {field: field.content}))
    if _same(first, again) and not _same(first, second):  # a random model differs anyway
        raise ValueError(
            "The step computes its scores from the labels, as an angular margin head (ArcFace) does, so "
            "they are not the model's predictions. Compute an accuracy without the labels in the step, or "
            f"pass {FORWARD}."
        )
    step.known["leak", source.key] = False


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True)


def _reads(scores: Value, field: Value) -> bool:
    """Tell whether a field goes into scores in another way than by choosing their rows."""
    seen, waiting = {scores}, [scores]
    while waiting:
        if (node := waiting.pop().node) is not None:
            chooses = node.function in ops.SLICINGS and takes_rows(node) and node.operands[0].fields
            sources = node.sources[:1] if chooses else node.sources
            waiting += (new := [own for own in sources if field in own.fields and own not in seen])
            seen.update(new)
    return field in seen


def decides_outside_torch(
    provenance: Provenance, scores: Value, count: int, labels: frozenset[Value]
) -> ValueError | None:
    """Return the refusal of a step that uses its scores outside torch and logs no metric to verify by."""
    step = provenance.step
    numbers = [name for name, value in step.trace.logged if not isinstance(value, Value) or not value.learned]
    if any(family_of(name) in (*OF_COUNTS, "ranking") for name in numbers):
        return None  # the verification checks the first kind, and an AUROC needs no decision
    outputs = network_outputs(scores)

    def is_scores(value: Value) -> bool:
        kinds = set(map(provenance.kind, provenance.chain(value)))
        is_per_sample = value.count >= count or (Kind.SELECTION in kinds and count > 1)
        behind = (own.key for own in value.ancestors(lambda own: own.is_module_output))
        return (
            value.floating
            and is_per_sample
            and not labels & (value.fields - scores.fields)
            and not outputs.isdisjoint(behind)
        )

    has_left, is_used, is_binary = False, False, scores.count <= 2 * count
    for node in (node for node in step.trace.nodes if node.function in ops.EXITS):
        value, is_kept = node.operands[0], callable(node.result) and node.result() is not None
        if node.function in ops.BRANCHES:  # as in `1 if p > 0.2 else 0 for p in scores`
            compared = value.node.operands if value.node and not value.shape and is_binary else []
            if any(not own.shape and is_scores(own) for own in compared) and count > 1:
                has_left = is_used = True
        elif is_scores(value):
            has_left, is_used = True, is_used or not is_kept
        elif is_binary and value.shape and not value.learned and labels & value.fields:
            is_used |= not is_kept
    known = [node.result for node in step.trace.nodes if isinstance(node.result, float)]
    is_used |= any(isinstance(value, float) and value not in known for _, value in step.trace.logged)
    if not (has_left and is_used):
        return None
    return ValueError(
        "The step takes its scores out of torch, where we cannot see how it decides, and logs no metric "
        "there to check ours against. If it compares a probability with a threshold, pass "
        f"Recorder(threshold=...). Otherwise: {REMEDY}"
    )
