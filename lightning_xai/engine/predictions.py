"""A step's predictions: from the logits that it returns, from the user's `forward`, or from its trace."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.engine.picking import BatchCopy
from lightning_xai.engine.settings import Settings
from lightning_xai.model.capture.graph import Trace, Value
from lightning_xai.model.capture.path import Path
from lightning_xai.model.forward import call_forward
from lightning_xai.model.predictor import Predictor
from lightning_xai.tasks.classification.following import (
    SeveralThresholds,
    differs_from_rivals,
    disagreement,
    plain_rule,
    returned_scores,
    rule_of,
    shown_outputs,
)
from lightning_xai.tasks.classification.heads import Head, find_head
from lightning_xai.tasks.classification.hints import Hints
from lightning_xai.tasks.classification.scores import (
    Outputs,
    ScoreWatch,
    as_declared,
    class_scores,
    find_scores,
)
from lightning_xai.tasks.classification.task import Classification, log_probabilities
from lightning_xai.tasks.classification.tracks import as_matrix


@dataclass(frozen=True)
class StepPredictions:
    """A row per prediction. `labels` are the step's, and `head` is None where `forward=` replaces it."""

    scores: Tensor
    task: Classification
    classes: Tensor | None
    labels: Value | None
    head: Head | None
    signed: bool = False


class PredictionFinder:
    """Serves the steps of one loader in one pass.

    Args:
        settings: The Recorder's.
        root: The user's module.
        model: Has the root, and the Trainer's precision.
        sharded: Whether this rank alone cannot call the model.
        outputs: What earlier passes have shown the scores of the step and of `forward` to be. It is added to.
    """

    def __init__(
        self,
        settings: Settings,
        root: nn.Module,
        model: Predictor,
        sharded: bool,
        outputs: dict[str, Outputs],
    ) -> None:
        self._settings, self._root, self._model = settings, root, model
        self._sharded, self._outputs = sharded, outputs
        self._forward_is_the_step = False

    def find(self, trace: Trace, before: BatchCopy, output: Any) -> StepPredictions:
        """Return the predictions of a step that has returned `output`."""
        settings, reader = self._settings, self._settings.reader
        count = before.labels.count or before.inputs.count
        returned = output["logits"] if isinstance(output, Mapping) and "logits" in output else None
        hints = Hints(
            before.inputs.value,
            before.labels.value,
            None if reader.labels is None else before.labels.content,
            count,
            None if returned is None else returned_scores(returned, trace, count),
            bool(reader.multilabel),
            settings.threshold is not None,
        )
        if settings.forward is None or returned is not None:
            found = self._of_head(head := find_head(trace, hints), trace)
            if settings.threshold is not None or not self._disagrees(head, found, returned is not None):
                return found
            if settings.forward is None:
                raise disagreement(returned is not None)
            hints = replace(hints, returned=None)
        try:
            own = self._of_head(find_head(trace, replace(hints, has_threshold=True)), trace)
        except SeveralThresholds:
            raise
        except ValueError:  # `forward` is the remedy for it
            own = None
        return own if own and self._forward_is_the_step else self._of_forward(before, own)

    def _of_head(self, head: Head, trace: Trace) -> StepPredictions:
        settings, multilabel = self._settings, bool(self._settings.reader.multilabel)
        if (outputs := "logits" if head.scores.squash else self._outputs.get("step")) is None:
            declared = settings.outputs and as_declared(head.scores.matrix, settings.outputs)
            outputs = declared or shown_outputs(head, multilabel) or self._watched(head, trace)
            if not head.scores.matrix.isnan().all():
                self._outputs["step"] = outputs
        rule, decision = rule_of(head, outputs, multilabel, settings.threshold)
        if rule.classes_of is not None:
            rule = replace(rule, width=max(rule.width, len(settings.reader.class_names or ())))
        classes = None if decision is None or settings.threshold is not None else decision.classes
        if classes is not None and len(classes) != head.scores.count:  # it has decided on some rows only
            classes = None
        elif classes is not None and multilabel:
            classes = classes.reshape(len(classes), -1)
        labels = head.labels and ((decision and decision.labels) or head.labels)
        signed = decision is not None and decision.signed
        return StepPredictions(
            head.scores.matrix, Classification(outputs, rule, checked=True), classes, labels, head, signed
        )

    def _watched(self, head: Head, trace: Trace) -> Outputs:
        """Learn whether scores in [0, 1] are probabilities, by watching the model compute them once more."""
        scores = head.scores
        each = bool(self._settings.reader.multilabel) or any(one.rule.ordinal for one in head.judgements)
        if scores.width > 1 and not each and not bool(((scores.matrix == 0) | (scores.matrix == 1)).all()):
            return "probabilities"
        if self._sharded:
            raise ValueError(
                "The model's scores all lie in [0, 1], and a sharded model cannot be asked again to learn "
                "what they are. Pass Recorder(outputs='logits') or outputs='probabilities'."
            )
        fields = [value for value in trace.fields if value in set(scores.value.ancestors())]
        path = Path(scores.value, fields, self._root)
        copies = [copy.deepcopy(value.content) for value in fields]
        with self._model.observed(), self._model.precision(), ScoreWatch() as watch:
            again = path.run(self._root, copies)
        in_torch = isinstance(again, Tensor) and not scores.value.returned
        return watch.outputs(as_matrix(again, scores.width, scores.transposed), each, in_torch)

    def _disagrees(self, head: Head, found: StepPredictions, any_will_do: bool) -> bool:
        if not head.rivals:
            return False
        logits, rule = found.task.logits(found.scores), found.task.rule
        ours = (logits > logits.new_tensor(rule.cuts)).long() if rule.multilabel else rule.classes(logits)
        return differs_from_rivals(head, ours, ~logits.isnan().any(1), any_will_do)

    def _of_forward(self, before: BatchCopy, own: StepPredictions | None) -> StepPredictions:
        """Return the predictions of the user's `forward`, by the step's rule if it has the same scores."""
        settings, multilabel = self._settings, bool(self._settings.reader.multilabel)
        assert settings.forward is not None
        inputs = before.inputs.content
        inputs = settings.reader.field(before.batch, "inputs") if inputs is None else inputs
        count = before.labels.count or len(inputs)
        known = settings.outputs or self._outputs.get("forward")
        with (
            self._model.observed(),
            self._model.precision(),
            nullcontext() if known else ScoreWatch() as watch,
        ):
            copied = (
                torch.tensor(inputs)
                if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf"
                else copy.deepcopy(inputs)
            )
            output = call_forward(settings.forward, self._root, copied)
        scores = class_scores(output, count).detach()
        if known is None:
            assert watch is not None
            known = watch.outputs(scores, multilabel, isinstance(find_scores(output, count), Tensor))
            self._outputs["forward"] = known
        plain = Classification(known, plain_rule(scores.shape[1], multilabel, settings.threshold))
        if own is None or own.head is None or own.scores.shape != scores.shape:
            return StepPredictions(scores, plain, None, None, None)
        task = Classification(known, own.task.rule)
        theirs, ours = own.task.logits(own.scores), task.logits(scores).to(own.scores.device)
        if self._model.agree(*(one if task.rule.each else log_probabilities(one) for one in (ours, theirs))):
            if settings.threshold is None and self._disagrees(own.head, own, any_will_do=True):
                _warn_of_other_classes()
            self._forward_is_the_step = torch.equal(scores.to(own.scores), own.scores) and not own.head.rivals
            return replace(own, scores=scores, task=task)
        if not torch.equal(task.predict(ours), task.predict(theirs)):
            _warn_of_other_classes()
        rule = (
            replace(plain.rule, cuts=own.task.rule.cuts)
            if own.task.rule.sign > 0 and not own.task.rule.ordinal and own.task.rule.versus_rest is None
            else plain.rule
        )
        return replace(own, scores=scores, task=replace(plain, rule=rule), classes=None)


def _warn_of_other_classes() -> None:
    warnings.warn(
        "Recorder(forward=...) predicts other classes than the step did. Its logits are the ones "
        "recorded, so check that it does all that the step does.",
        stacklevel=1,
    )
