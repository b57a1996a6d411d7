"""Which task a step is about, from what it does with the model's outputs."""

from torch import nn

from lightning_xai.model.capture.graph import Value
from lightning_xai.model.capture.layouts import (
    ALL_SIGMOIDS,
    ALL_SOFTMAXES,
    BINARY_LOSSES,
    CLASS_LOSSES,
    arrangements,
)
from lightning_xai.tasks.classification.judgements import Evidence, Judgement, Judgements
from lightning_xai.tasks.detection.following import detector_call
from lightning_xai.tasks.following import TracedStep, UnsupportedTask
from lightning_xai.tasks.regression.following import Distance, by_sample, distances
from lightning_xai.tasks.segmentation.following import Candidate, candidates
from lightning_xai.tasks.segmentation.uses import Rank

_NOISE = ("randn", "randn_like", "rand", "normal", "randint", "rand_like")
_LEAST_VOCABULARY = 50


def unsupported(kind: str, why: str) -> UnsupportedTask:
    """Return the refusal of a task that we do not have."""
    return UnsupportedTask(
        f"This is {kind}: {why}. lightning_xai supports classification, regression, segmentation and "
        "detection. If it is one of these, say which with Recorder(task=...)."
    )


def task_of(traced: TracedStep) -> str:
    """Return the task's name. Where nothing speaks for another one, that is classification.

    Raises:
        UnsupportedTask: For a generative model and its like.
        ValueError: If the step has two tasks.
    """
    losses = {one.name for node in traced.trace.nodes if node.is_module for one in node.outputs}
    if traced.trace.box_metrics or detector_call(traced) or losses & {"loss_box_reg", "bbox_regression"}:
        return "detection"
    judgements = Judgements(traced.trace, traced.inputs, traced.size == 1).all()
    masks = [one for one in candidates(traced) if _is_segmentation(one, traced)]
    dense = {field for one in masks for field in one.labels.fields}
    classes = [
        one
        for one in judgements
        if _is_per_sample(one, traced) and not (one.labels and one.labels.fields & dense)
    ]
    if any(
        one.evidence in (Evidence.LOSS, Evidence.COMPARISON) and _are_classes(one, traced) for one in classes
    ):
        if any(one.rank > Rank.SQUASH for one in masks):
            raise ValueError(
                "The step judges a class per sample and one per position. Pick one with Recorder(task=...)."
            )
        return "classification"
    _check_language(masks, traced)
    if masks:
        return "segmentation"
    measured = [
        one
        for own in distances(traced)
        if traced.is_label(own.labels) and (one := by_sample(own, traced.size))
    ]
    quantities = [one for one in measured if not _is_the_input(one.labels, one.scores, traced)]
    if quantities and not all(_may_be_classes(one, classes, traced) for one in quantities):
        return "regression"
    if _has_regression_head(traced):
        return "regression"
    if not (quantities or traced.returned or any(one.evidence >= Evidence.DECISION for one in classes)):
        _check_generative(traced)
    if (
        traced.inputs and traced.labels and traced.labels.shape == traced.inputs.shape and not traced.returned
    ):  # two views
        check_self_supervised(traced)
    undecided = not (traced.returned or any(one.evidence >= Evidence.LOSS for one in classes))
    return "regression" if undecided and _are_quantities(traced.labels, traced) else "classification"


def _are_quantities(labels: Value | None, traced: TracedStep) -> bool:
    """Tell whether labels can be neither classes nor their probabilities."""
    if labels is None or not labels.floating:
        return False
    values = traced.content(labels).nan_to_num()
    return bool((values.frac().any() & ((values < 0) | (values > 1)).any()).item())


def _are_classes(one: Judgement, traced: TracedStep) -> bool:
    """Tell a classifier's judgement from a regressor's count of how often its sign is right."""
    if one.labels is None or not traced.is_label(one.labels):
        return False
    measured = (
        own.labels for own in distances(traced) if own.rank > 1 and own.labels.fields == one.labels.fields
    )
    return one.evidence is Evidence.LOSS or not any(_are_quantities(own, traced) for own in measured)


def _is_per_sample(one: Judgement, traced: TracedStep) -> bool:
    if (
        one.labels is not None
        and traced.inputs
        and one.labels.fields == {traced.inputs}
        and one.labels.count > traced.size
    ):
        return False
    return one.scores is None or one.scores.value.content is not None


def _is_segmentation(one: Candidate, traced: TracedStep) -> bool:
    inputs = traced.inputs.shape if traced.inputs else max(one.scores.fields, key=lambda own: own.count).shape
    places = [side for axis, side in enumerate(one.scores.shape) if axis not in (0, one.axis) and side > 1]
    # One axis of positions could also be one of labels, or of an episode's queries.
    if len(places) == 1 and (
        len(one.scores.shape) < 3 or len(inputs) > 3 or places[0] not in (*inputs[1:], inputs[-1] - 1)
    ):
        return False
    if _is_the_input(one.labels, one.scores, traced) and one.labels.floating:
        return False
    if any(use.rank in (Rank.LOSS, Rank.METRIC) for use in one.uses):
        return True
    labels = traced.content(one.labels)
    if labels.is_floating_point() and bool(labels.frac().any()):
        return False
    if labels.numel() < one.scores.count:
        return True
    return (any(use.competing is not None for use in one.uses) or traced.returned is not None) and int(
        labels.max()
    ) in (0, 1, 255)


def _is_the_input(labels: Value, scores: Value, traced: TracedStep) -> bool:
    """Tell whether a step's labels are what the model was given, and not a later piece of the same series."""
    if len(labels.fields) != 1 or not labels.fields <= scores.fields:
        return False
    (field,) = labels.fields
    return (field is traced.inputs or scores.fields == labels.fields) and labels.count == field.count


def _may_be_classes(one: Distance, judgements: list[Judgement], traced: TracedStep) -> bool:
    """Tell a Brier score, or a squared error on one-hot labels, from a regressor's loss."""
    labels = traced.content(one.labels).float()
    if bool(labels.frac().any()):
        return False
    flags = bool(((labels == 0) | (labels == 1)).all())
    squashed = any(
        own.node and own.node.function in (*ALL_SOFTMAXES, *ALL_SIGMOIDS) for own in arrangements(one.scores)
    )
    one_hot = (
        flags
        and len(one.labels.sides) == 1 + (traced.size > 1)
        and bool((labels.reshape(traced.size, -1).sum(1) == 1).all())
    )
    decided = any(
        own.evidence is Evidence.DECISION
        and own.scores
        and not own.scores.value.fields & (one.labels.fields - one.scores.fields)
        for own in judgements
    )
    return decided or one_hot or (flags and (squashed or one.rank == 1)) or traced.returned is not None


def _has_regression_head(traced: TracedStep) -> bool:
    """Tell whether a Hugging Face model has taken the squared error itself."""
    parts = (part for node in traced.trace.nodes if node.is_module for part in node.call.modules())
    return any(getattr(getattr(part, "config", None), "problem_type", None) == "regression" for part in parts)


def _check_language(masks: list[Candidate], traced: TracedStep) -> None:
    sizes = {one.num_embeddings for one in traced.root.modules() if isinstance(one, nn.Embedding)}
    for one in masks:
        width = one.scores.shape[one.axis]
        if (width in sizes and width >= _LEAST_VOCABULARY) or one.labels.fields == one.scores.fields == {
            traced.inputs
        }:
            raise unsupported(
                "a language model, or another generative one", "it predicts its own kind of tokens"
            )


def _check_generative(traced: TracedStep) -> None:
    trace = traced.trace
    for node in (one for one in trace.nodes if one.is_module):
        names = " ".join(type(part).__name__ for part in node.call.modules())
        if any(
            kind in names
            for kind in ("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForConditionalGeneration")
        ):
            raise unsupported("a language model", "it predicts its own kind of tokens")
    pairs = [(one.scores, one.labels) for one in distances(traced, any_loss=True)]
    pairs += [
        (one.operands[0], one.operands[1])
        for one in trace.nodes
        if one.function in (*CLASS_LOSSES, *BINARY_LOSSES) and len(one.operands) > 1
    ]
    if any(traced.is_label(labels) and not _is_the_input(labels, scores, traced) for scores, labels in pairs):
        return
    if any(_is_the_input(labels, scores, traced) for scores, labels in pairs):
        raise unsupported(
            "an autoencoder, or another generative model", "its step judges how well it rebuilds its inputs"
        )
    read = {
        one
        for node in trace.nodes
        if node.is_module
        for operand in node.operands
        for one in operand.ancestors()
    }
    labelled = traced.labels is not None and any(
        traced.labels in one.fields
        for node in trace.nodes
        if not node.is_module and any(own.learned for own in node.operands)
        for one in node.operands
        if not one.learned
    )
    if not labelled and any(one.node and one.node.function in _NOISE for one in read):
        raise unsupported(
            "a generative model, such as a GAN or a diffusion model",
            "its step feeds it noise, and judges no labels",
        )


def check_self_supervised(traced: TracedStep) -> None:
    """Name a step that judges the model's outputs only against each other, where it was no classifier's."""
    nodes = [node for node in traced.trace.nodes if any(one.learned for one in node.outputs)]
    calls, after = [node for node in nodes if node.is_module], [node for node in nodes if not node.is_module]
    labelled = any(one.fields and not one.learned for node in after for one in node.sources)
    views = {frozenset().union(*(one.fields for one in node.operands)) for node in calls}
    if (
        len(frozenset().union(*views)) > 1
        and not labelled
        and any(one.count == 1 for node in after for one in node.outputs)
    ):
        raise unsupported(
            "a self-supervised model", "its step judges outputs against each other, and no labels"
        )
