"""From a classifier's scores to predictions, ledger columns, and the numbers to explain and to attack."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.model.batching import joined
from lightning_xai.model.devices import fetch
from lightning_xai.model.predictor import Predictor
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.ledger import NO_PREDICTION
from lightning_xai.records.names import check_choice
from lightning_xai.tasks.base import Fetch, Predictions, Score, Task
from lightning_xai.tasks.classification.labels import check_classes, per_sample_classes
from lightning_xai.tasks.classification.rules import Rule, prior_offsets, with_offsets
from lightning_xai.tasks.classification.scores import (
    Outputs,
    ScoreWatch,
    as_declared,
    class_scores,
    find_scores,
    logits_from_probabilities,
    unknown_column,
)

_VALUES_AT_ONCE = 2**18
_OPEN = -(2**31)  # a side of a `Versus` that the outputs decide


@dataclass(frozen=True)
class Versus:
    """As a `target`: why this class, and not that one? It explains the first's score less the second's.

    Attributes:
        classes: A class for all samples, or one for each. None is the prediction.
        against: A class for all samples, or one for each. Where it equals the first, or is None, the nearest
            other class takes its place.
    """

    classes: Any = None
    against: Any = None


@dataclass(frozen=True)
class Classification(Task):
    """Outputs are (N, K) logits, and labels are class indices.

    Attributes:
        outputs: What the model's scores are. If that is None, its first call shows it.
        rule: How scores become a class.
        checked: Whether a step has borne `outputs` out. Its probabilities may be votes, which exceed 1.
        offsets: What a prior adds to each logit.
    """

    name, graded = "classification", False
    outputs: Outputs | None = None
    rule: Rule = field(default_factory=Rule)
    checked: bool = False
    offsets: tuple[float, ...] = ()

    def read(self, model: Predictor, inputs: Any) -> Tensor:
        outputs, each = self.outputs or model.memo.get("outputs"), self.rule.each
        with nullcontext() if outputs == "logits" else ScoreWatch() as watch:
            output = model.output(inputs)
        scores = class_scores(output, len(inputs))
        if watch is not None and outputs is None:
            is_tensor = isinstance(find_scores(output, len(inputs)), Tensor)
            if not is_tensor and scores.shape[1] == 1:
                raise unknown_column()
            in_torch = is_tensor and (model.module is not None or isinstance(inputs, Tensor))
            outputs = model.memo["outputs"] = watch.outputs(scores.detach(), each, in_torch)
        if outputs == "probabilities" and "declared" not in model.memo:
            model.memo["declared"] = (
                outputs if self.checked else as_declared(scores.detach(), "probabilities")
            )
        if watch is not None and outputs == "probabilities" == model.memo["declared"]:
            exact = watch.logits_behind(scores, each)  # a probability near 1 has lost the digits of its logit
            scores = logits_from_probabilities(scores, each) if exact is None else exact
        return self.rule.logits(self.with_offsets(scores))

    def logits(self, scores: Tensor) -> Tensor:
        """Return the logits of (N, K) scores that the model has already given."""
        squashed = self.outputs == "probabilities"
        logits = logits_from_probabilities(scores, self.rule.each) if squashed else scores
        return self.rule.logits(self.with_offsets(logits))

    def with_prior(self, prior: tuple[float, ...], width: int) -> "Classification":
        return replace(self, offsets=prior_offsets(prior, width, not self.rule.each))

    def with_offsets(self, logits: Tensor) -> Tensor:
        return with_offsets(logits, self.offsets)

    def decide(self, logits: Tensor) -> Tensor:
        """Return the predicted classes, or for a multilabel model a 0 or 1 for each label."""
        return (
            (logits > logits.new_tensor(self.rule.cuts)).long()
            if self.rule.multilabel
            else self.predict(logits)
        )

    def labels(self, values: Any, count: int, name: str) -> Tensor:
        return per_sample_classes(values, count, name)

    def check_labels(self, labels: Tensor, outputs: Tensor, name: str = "labels") -> None:
        check_classes(labels, count_classes(outputs), name)

    def predict(self, outputs: Tensor) -> Tensor:
        """Return the predicted classes. A row with NaN gets `NO_PREDICTION`, which is never right."""
        return _unless_nan(self.rule.classes(outputs), outputs)

    def columns(
        self, outputs: Tensor, labels: Tensor, predicted: Tensor | None = None, move: Fetch = fetch
    ) -> Predictions:
        self.check_labels(labels, outputs)
        predicted = self.predict(outputs) if predicted is None else _unless_nan(predicted, outputs)
        wanted = torch.stack([predicted.clamp_min(0), labels.to(outputs.device)], 1)
        size = max(_VALUES_AT_ONCE // outputs.shape[1], 1)
        picked = joined(
            lambda rows: log_probabilities(outputs[rows]).gather(1, wanted[rows]), len(wanted), size
        )
        own, true = picked.unbind(1)
        values = to_numpy(torch.stack([predicted.float(), own.exp().float(), 0 - true.float()]))
        return Predictions(to_numpy(labels), values[0].astype(np.int64), values[1], values[2])

    def judge(self, predicted: Tensor, labels: Tensor, classes: int) -> dict[str, Any]:
        return {"prediction": predicted}

    def count_classes(self, outputs: Tensor) -> int:
        return count_classes(outputs)

    def targets(self, values: Any, count: int) -> Tensor:
        if not isinstance(values, Versus):
            return per_sample_classes(values, count, "target")
        sides = (_OPEN if side is None else side for side in (values.classes, values.against))
        return torch.stack([per_sample_classes(side, count, "target") for side in sides], 1)

    def fixed_target(self, labels: Tensor, index: int | None) -> Tensor:
        return labels if index is None else torch.full_like(labels, index)

    def error(self, predicted: Tensor, labels: Tensor) -> Tensor:
        return (predicted != labels).float()

    def target(self, given: Tensor | None, outputs: Tensor) -> Tensor:
        if given is None:
            return self.predict(outputs.detach()).clamp_min(0)
        self.check_labels(given if given.ndim == 1 else given[given != _OPEN], outputs, "target")
        if given.ndim == 1:
            return given.to(outputs.device, copy=True)
        first, second = given.to(outputs.device).unbind(1)
        first = first.where(first != _OPEN, self.target(None, outputs))
        nearest = self.rivals(outputs.detach(), first, 1)[:, 0]
        return torch.stack([first, second.where((second != _OPEN) & (second != first), nearest)], 1)

    def target_name(self, target: Tensor, class_names: Sequence[str] | None) -> str:
        return " and not ".join(Task.target_name(self, one, class_names) for one in target.view(-1))

    def score(self, outputs: Tensor, target: Tensor, score: Score = "logit") -> Tensor:
        """Return each row's logit or probability of its target class, less that of a second one."""
        if target.ndim == 2:
            return self.score(outputs, target[:, 0], score) - self.score(outputs, target[:, 1], score)
        check_choice("score", score, ("logit", "probability"))
        if score == "probability":
            return log_probabilities(outputs).gather(1, target[:, None])[:, 0].exp()
        if outputs.shape[1] == 1:
            return outputs[:, 0] * (2 * target - 1)
        return outputs.gather(1, target[:, None])[:, 0]

    def attack_loss(self, outputs: Tensor, labels: Tensor, clean: Tensor | None = None) -> Tensor:
        """Return logsumexp(other logits) - (true logit), whose gradient points as the cross-entropy's."""
        logits = _per_class(outputs)
        others = logits.scatter(1, labels[:, None], -torch.inf)
        return others.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]

    def rivals(self, outputs: Tensor, labels: Tensor, most: int) -> Tensor:
        logits = _per_class(outputs).nan_to_num()
        return logits.scatter(1, labels[:, None], -torch.inf).topk(min(most, logits.shape[1] - 1)).indices

    def rival_lead(self, outputs: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
        return self.rule.lead(outputs, labels, rivals)


def count_classes(logits: Tensor) -> int:
    """Return how many classes the logits choose from."""
    return max(logits.shape[1], 2)


def log_probabilities(logits: Tensor) -> Tensor:
    """Return (N, classes) log-probabilities."""
    return _per_class(logits).log_softmax(1)


def _per_class(logits: Tensor) -> Tensor:
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _unless_nan(classes: Tensor, logits: Tensor) -> Tensor:
    return classes.masked_fill(logits.isnan().any(1), NO_PREDICTION)
