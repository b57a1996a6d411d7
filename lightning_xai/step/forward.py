"""Recording what `Recorder(forward=...)` gives, in place of the predictions that the step shows."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.model.forward import Forward, call_forward
from lightning_xai.model.predictor import Predictor
from lightning_xai.model.structure import named_data
from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.step.finder import Finder
from lightning_xai.step.found import Found
from lightning_xai.step.readings.shared import SeveralThresholds
from lightning_xai.step.traced import TracedStep
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.rules import plain_rule
from lightning_xai.tasks.classification.scores import ScoreWatch, class_scores, find_scores
from lightning_xai.tasks.classification.task import Classification, log_probabilities
from lightning_xai.tasks.detection.task import Detection
from lightning_xai.tasks.segmentation.task import Segmentation
from lightning_xai.tasks.wrapping import task_named


def find_with_forward(
    step: TracedStep, forward: Forward, inputs: Any, model: Predictor, memo: dict[str, bool]
) -> Found:
    """Return the predictions of `forward` for a batch's `inputs`. `memo` lasts for one pass."""
    finder, own = Finder(step), None
    try:
        own = finder.find()
    except SeveralThresholds:
        raise
    except ValueError:  # `forward` is the remedy for it
        pass
    if finder.task == "classification" and step.returned is not None:
        if own is not None and own.doubt is None:
            return own
        return find_with_forward(replace(step, returned=None), forward, inputs, model, memo)
    if own is not None and (memo.get("is the step") or (own.rows is not None and not len(own.rows))):
        return own
    is_numeric = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf"
    inputs = torch.tensor(inputs) if is_numeric else copy.deepcopy(inputs)
    if finder.task == "classification":
        return _of_a_classifier(step, forward, inputs, model, own, memo)
    return _of_another_task(step, forward, inputs, model, own, finder.task)


def _with_batch_labels(step: TracedStep, found: Found) -> Found:
    labels = None if step.read_labels is None else step.read_labels()
    fields = step.labels.fields if step.labels else frozenset()
    return replace(found, labels=labels, label_fields=fields, ignored=step.options.ignore_index)


def _rows_of(outputs: Tensor, own: Found | None) -> Tensor:
    """Return the rows that the step has evaluated, of outputs for the whole batch."""
    is_whole = own is None or own.rows is None or np.array_equal(own.rows, np.arange(len(outputs)))
    return outputs if is_whole or own.size != len(outputs) else outputs[own.rows]  # type: ignore[union-attr,index]


def _of_a_classifier(
    step: TracedStep,
    forward: Forward,
    inputs: Any,
    model: Predictor,
    own: Found | None,
    memo: dict[str, bool],
) -> Found:
    options, known = step.options, step.options.outputs or step.known.get("outputs of forward")
    with model.observed(), model.precision(), nullcontext() if known else ScoreWatch() as watch:
        output = call_forward(forward, step.root, inputs)
    scores = class_scores(output, step.size).detach()
    if watch is not None:
        in_torch = isinstance(find_scores(output, step.size), Tensor)
        known = step.known["outputs of forward"] = watch.outputs(scores, options.multilabel, in_torch)
    plain = Classification(known, plain_rule(scores.shape[1], options.multilabel, options.threshold))
    if own is None or len(own.scores) != len(_rows_of(scores, own)):
        return _with_batch_labels(step, Found(plain, scores, None, np.arange(len(scores)), len(scores)))
    assert isinstance(own.task, Classification)
    found = replace(own, scores=_rows_of(scores, own), task=plain, predicted=None, doubt=None, function=None)
    if own.scores.shape != found.scores.shape:
        return found
    task, rule = Classification(known, own.task.rule), own.task.rule
    theirs, ours = own.task.logits(own.scores), task.logits(found.scores).to(own.scores.device)
    has_decided = own.predicted is not None or own.doubt is not None
    if model.agree(*(logits if rule.each else log_probabilities(logits) for logits in (ours, theirs))):
        if own.doubt is not None and own.doubt.args[0].startswith("The step predicts"):
            _warn_of_other_classes()
        memo["is the step"] = torch.equal(found.scores.to(own.scores), own.scores) and own.doubt is None
        return replace(found, task=task, predicted=own.predicted)
    if has_decided and not torch.equal(task.predict(ours), task.predict(theirs)):
        _warn_of_other_classes()
    keeps_cuts = rule.sign > 0 and not rule.ordinal and rule.versus_rest is None
    return replace(
        found, task=replace(plain, rule=replace(plain.rule, cuts=rule.cuts)) if keeps_cuts else plain
    )


def _warn_of_other_classes() -> None:
    warnings.warn(
        "Recorder(forward=...) predicts other classes than the step did. Its logits are the ones "
        "recorded, so check that it does all that the step does.",
        stacklevel=1,
    )


def _of_another_task(
    step: TracedStep, forward: Forward, inputs: Any, model: Predictor, own: Found | None, name: str
) -> Found:
    options, task = step.options, own.task if own else task_named(name)
    if isinstance(task, Segmentation):
        cuts = task.cuts if options.threshold is None else plain_rule(1, True, options.threshold).cuts
        task = replace(task, outputs=options.outputs, cuts=cuts, arranged=False)
    elif isinstance(task, Detection):
        task = replace(task, threshold=Detection.of(options.threshold).threshold)
    # A task takes the number and the kind of the samples from one tensor, which a dict of inputs is not.
    tensors = [
        data for _, data in named_data(inputs) if len(getattr(data, "shape", ())) and len(data) == step.size
    ]
    is_rows = isinstance(inputs, Tensor | list) and len(inputs) == step.size
    stand_in = inputs if is_rows or not tensors else max(tensors, key=lambda data: np.prod(data.shape))

    def call(given: Any) -> Any:
        return call_forward(forward, step.root, given if is_rows else inputs)

    asked = TaskModel(**vars(replace(model, call=call, memo={})), task=task)
    with asked.observed():
        scores = _rows_of(asked(stand_in), own)
    if own is not None and own.labels is not None and len(own.labels) == len(scores):
        return Found(task, scores, own.labels, own.rows, own.size, own.label_fields, are_logits=True)
    assert step.read_labels is not None
    labels = task.labels(step.read_labels(), len(scores), "labels")
    if options.ignore_index is not None and name != "detection":
        labels = labels.masked_fill(
            labels == options.ignore_index, np.nan if labels.is_floating_point() else IGNORED_LABEL
        )
    return Found(
        task, scores, task.fitted(labels, scores), np.arange(len(scores)), len(scores), are_logits=True
    )
