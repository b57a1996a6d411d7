"""The ledger's columns for a batch of logits."""

import numpy as np
from torch import Tensor

from lightning_xai.tasks.classification.scores import class_scores
from lightning_xai.tasks.classification.task import Classification, Predictions


def predictions(logits: Tensor | np.ndarray, labels: Tensor | np.ndarray | list[int]) -> Predictions:
    """Return what the ledger keeps of each sample, from (N, classes) logits or a binary model's (N,).

    Example:
        >>> predictions(np.array([2.0, -1.0]), [1, 1]).prediction.tolist()
        [1, 0]
    """
    task, scores = Classification(), class_scores(logits, len(labels)).detach()
    return task.columns(scores, task.labels(labels, len(scores), "labels"))
