"""Which task a step is about, from the ways in which it compares the model's outputs with labels."""

from typing import Any

from torch import nn

from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.choice import label_names
from lightning_xai.step.comparisons import Comparison, Strength
from lightning_xai.step.detections import has_detector
from lightning_xai.step.grids import grids
from lightning_xai.step.provenance import Provenance
from lightning_xai.step.traced import FORWARD, TracedStep, UnsupportedTask

_NOISE = ("randn", "randn_like", "rand", "normal", "randint", "rand_like")
_LANGUAGE_MODELS = ("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForConditionalGeneration")
_LEAST_VOCABULARY = 50  # a smaller embedding with as many rows as there are classes is a coincidence


def _unsupported(kind: str, why: str) -> UnsupportedTask:
    return UnsupportedTask(
        f"This is {kind}: {why}. lightning_xai supports classification, regression, segmentation and "
        "detection. If it is one of these, say which with Recorder(task=...)."
    )


def task_of(provenance: Provenance, found: list[Comparison]) -> str:
    """Return the task's name. Where nothing speaks for another one, that is classification.

    Raises:
        UnsupportedTask: For a generative model and its like.
        ValueError: If the step has two tasks.
    """
    step = provenance.step
    if has_detector(step):
        return "detection"
    labelled = [
        own for own in found if own.labels and own.labels.fields and not reconstructs(provenance, own)
    ]
    distances = [own for own in labelled if own.is_distance]
    quantities = {
        f for own in distances if _are_quantities(step, own.labels) for f in label_names(provenance, own)
    }
    classes = [own for own in labelled if _is_about_classes(provenance, own, found, quantities)]
    dense = [own for own in classes if is_dense(provenance, own)]
    names = {label_names(provenance, own) for own in dense}
    per_sample = [own for own in classes if own not in dense and label_names(provenance, own) not in names]
    if any(own.strength >= Strength.LOSS and not own.is_distance for own in per_sample):
        if any(own.strength >= Strength.LOSS for own in dense):
            raise ValueError(
                "The step compares a class per sample and one per position. Pick one with Recorder(task=...)."
            )
        return "classification"
    _check_language(provenance, found)
    if dense:
        return "segmentation"
    if any(own not in classes for own in distances) or config_value(step, "problem_type") == "regression":
        return "regression"
    if not (labelled or step.returned or any(own.decides for own in found)):
        _check_generative(provenance, found)
    labels = step.labels or mask_field(step)
    if labels and not per_sample and any(_fits_a_mask(step, own, labels) for own in found if not own.labels):
        return "segmentation"
    is_decided = step.returned or per_sample or any(own.decides for own in found)
    stored = [own.labels for own in labelled if own.strength is Strength.STORED]
    measures = any(_are_quantities(step, own) for own in (step.labels, *stored))
    return "regression" if measures and not is_decided else "classification"


def is_dense(provenance: Provenance, own: Comparison) -> bool:
    """Tell whether a comparison has a label for each pixel or token, and not for each sample."""
    candidates = grids(provenance, [own.label_values], False) if own.label_values else []
    if not candidates:
        return own.labels is not None and len(provenance.origin(own.labels).sides) > 1
    sides = [side for side in candidates[0].shape[1:] if side > 1]
    if len(sides) != 1 or own.axis is not None or (own.is_encoded and own.function not in ops.BINARY_LOSSES):
        return bool(sides)
    # One more axis could also have the labels of a multilabel model, or one-hot classes.
    scores = provenance.origin(own.scores or own.predictions)
    inputs = provenance.step.inputs or max(scores.fields, key=lambda field: field.count, default=scores)
    return len(scores.shape) > 2 and len(inputs.shape) <= 3 and sides[0] in inputs.shape[1:]


def reconstructs(provenance: Provenance, own: Comparison) -> bool:
    """Tell whether the labels are what the model was given, and not a later piece of the same series."""
    if own.labels is None or len(fields := provenance.origin(own.labels).fields) != 1:
        return False
    (field,), read = fields, own.predictions.fields
    return (
        field in read
        and (field is provenance.step.inputs or read == fields)
        and own.labels.count == field.count
    )


def mask_field(step: TracedStep) -> Value | None:
    """Return the batch's only field of several axes beside the inputs, which is then its mask."""
    others = [field for field in step.trace.fields if field is not step.inputs and len(field.shape) > 1]
    read = {
        field for node in step.trace.nodes if node.is_module for own in node.operands for field in own.fields
    }
    others = [field for field in others if field not in read] or others  # a model may take its labels too
    return others[0] if len(others) == 1 and step.inputs and not step.options.picks_labels else None


def _are_whole(step: TracedStep, labels: Value) -> bool:
    return not labels.floating or not bool(step.content(labels).nan_to_num().frac().any())


def _are_quantities(step: TracedStep, labels: Value | None) -> bool:
    """Tell whether labels can be neither classes nor their probabilities."""
    if labels is None or _are_whole(step, labels):
        return False
    values = step.content(labels).nan_to_num()
    return bool(((values < 0) | (values > 1)).any())


def _is_about_classes(
    provenance: Provenance, own: Comparison, found: list[Comparison], quantities: set[str]
) -> bool:
    step = provenance.step
    assert own.label_values is not None
    if own.function in ops.CLASS_LOSSES | ops.BINARY_LOSSES or (own.metric and not own.is_distance):
        return not (own.decides and label_names(provenance, own) <= quantities)
    if own.decides:  # a regressor may count how often its sign, or its ratio to the label, is right
        return quantities.isdisjoint(label_names(provenance, own) | {f.name for f in own.predictions.fields})
    if not _are_whole(step, own.label_values):
        return False
    if not own.is_distance and (own.axis is not None or own.is_encoded):
        return True
    # A Brier score, or a squared error on one-hot labels, is no regressor's loss.
    labels = step.content(own.label_values).float()
    are_flags = bool(((labels == 0) | (labels == 1)).all())
    is_squashed = any(value.function in ops.SQUASHES for value in provenance.chain(own.predictions))
    if not own.is_distance:
        return is_squashed or (are_flags and own.strength is Strength.STORED)
    is_one_hot = are_flags and labels.ndim == 2 and labels.shape[1] > 1 and bool((labels.sum(1) == 1).all())
    is_decided = any(other.strength is Strength.DECISION and other.scores for other in found)
    is_known = is_one_hot or is_decided or step.returned is not None or own.is_encoded
    return (is_squashed and labels.ndim > 2 and int(labels.max()) in (0, 1, 255)) or (
        len(own.label_values.sides) <= 2
        and (is_known or (are_flags and (is_squashed or own.function in ops.DIFFERENCES)))
    )


def _fits_a_mask(step: TracedStep, own: Comparison, labels: Value) -> bool:
    """Tell whether scores that were not compared have a class or a flag for each position of a mask."""
    scores = own.scores or own.predictions
    sides = [side for side in labels.shape[1:] if side > 1]
    if (
        not sides
        or not _are_whole(step, labels)
        or (step.inputs and labels.shape == step.inputs.shape and labels.floating and len(sides) < 2)
    ):
        return False
    if config_value(step, "semantic_loss_ignore_index") is not None:
        return True
    whole = max(
        (scores, *(value for value in scores.ancestors(lambda v: v.is_module_output) if value.learned)),
        key=lambda v: v.count,
    )
    if whole.count > labels.count:
        return whole.count % labels.count == 0 and len(whole.sides) > len(sides)
    is_binary = own.strength > Strength.OUTPUT or step.returned is not None
    return (
        is_binary
        and whole.count == labels.count
        and len(sides) > 1
        and int(step.content(labels).max()) in (0, 1, 255)
    )


def config_value(step: TracedStep, name: str) -> Any:
    """Return a setting of a Hugging Face model that the step has called."""
    parts = (part for node in step.trace.nodes if node.is_module for part in node.call.modules())
    values = (getattr(getattr(part, "config", None), name, None) for part in parts)
    return next((value for value in values if value is not None), None)


def _check_language(provenance: Provenance, found: list[Comparison]) -> None:
    step = provenance.step
    sizes = {part.num_embeddings for part in step.root.modules() if isinstance(part, nn.Embedding)}
    for own in found:
        if (
            own.labels
            and own.scores
            and own.axis is not None
            and len(provenance.origin(own.labels).sides) > 1
        ):
            width = own.scores.shape[own.axis]
            if (width in sizes and width >= _LEAST_VOCABULARY) or own.labels.fields == own.scores.fields == {
                step.inputs
            }:
                raise _unsupported(
                    "a language model, or another generative one", "it predicts its own kind of tokens"
                )


def _check_generative(provenance: Provenance, found: list[Comparison]) -> None:
    step = provenance.step
    calls = [node for node in step.trace.nodes if node.is_module]
    names = " ".join(type(part).__name__ for node in calls for part in node.call.modules())
    if any(kind in names for kind in _LANGUAGE_MODELS):
        raise _unsupported("a language model", "it predicts its own kind of tokens")
    if any(reconstructs(provenance, own) and own.strength >= Strength.LOSS for own in found):
        raise _unsupported(
            "an autoencoder, or another generative model", "its step compares its outputs with its inputs"
        )
    read = (value for node in calls for operand in node.operands for value in operand.ancestors())
    if any(value.function in _NOISE for value in read):
        raise _unsupported(
            "a generative model, such as a GAN or a diffusion model",
            "its step feeds it noise, and uses no labels",
        )
    for node in step.trace.nodes:
        views = {own.fields for own in node.sources if own.learned and node.function not in ops.JOINS}
        uses_labels = any(
            own.fields and not own.learned
            for later in step.trace.nodes
            if later.order >= node.order
            for own in later.sources
        )
        if (
            len(views) > 1
            and not uses_labels
            and any(
                own.count == 1
                for later in step.trace.nodes
                if later.order >= node.order
                for own in later.outputs
            )
        ):
            raise _unsupported(
                "a self-supervised model", "its step compares outputs with each other, and with no labels"
            )


def hidden_loss(step: TracedStep) -> ValueError | None:
    """Return the refusal of a step whose labels go only into a module, which returns a loss."""
    for node in reversed(step.trace.nodes):
        takes_labels = sum(bool(own.fields) for own in node.operands) > 1 and any(
            not own.learned for own in node.operands
        )
        if node.is_module and takes_labels and any(own.count == 1 and own.floating for own in node.outputs):
            return ValueError(
                f"The loss is computed inside {f'self.{node.name}'.rstrip('.')}, so the step does not "
                "show which predictions it compares with which labels. Compute a metric of the predictions "
                "in the step, "
                f"or pass `labels=` and {FORWARD}."
            )
    return None
