"""The ledger's columns for a batch of logits."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_xai.model.outputs import (
    check_classes,
    class_scores,
    count_classes,
    log_probabilities,
    per_sample_classes,
    predict,
)
from lightning_xai.records.columns import to_numpy


@dataclass(frozen=True)
class Predictions:
    """One entry per sample.

    Attributes:
        label: The true class.
        prediction: The predicted class, or -1 where the logits are NaN.
        confidence: The probability of the predicted class.
        loss: The cross-entropy, in nats.
    """

    label: np.ndarray
    prediction: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray


def predictions(logits: Tensor | np.ndarray, labels: Tensor | np.ndarray | list[int]) -> Predictions:
    """Return what the ledger keeps of each sample, from (N, classes) logits or a binary model's (N,).

    Example:
        >>> predictions(np.array([2.0, -1.0]), [1, 1]).prediction.tolist()
        [1, 0]
    """
    scores = class_scores(logits, len(labels)).detach()
    truth = per_sample_classes(labels, len(scores), "labels")
    check_classes(truth, count_classes(scores), "labels")
    logs = log_probabilities(scores)
    loss = 0 - logs.gather(1, truth.to(logs.device)[:, None])[:, 0]
    return Predictions(*map(to_numpy, (truth, predict(scores), logs.amax(1).exp().float(), loss.float())))
