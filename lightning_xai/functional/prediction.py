"""The ledger's columns for a batch of outputs."""

from typing import Any

import torch

from lightning_xai.model.predictor import Predictor
from lightning_xai.tasks.base import Predictions, TaskName
from lightning_xai.tasks.classification.scores import class_scores
from lightning_xai.tasks.maps import main_output
from lightning_xai.tasks.wrapping import task_named


def predictions(logits: Any, labels: Any, *, task: TaskName = "classification") -> Predictions:
    """Return what the ledger keeps of each sample.

    Args:
        logits: (N, classes), or a binary model's (N,). For another task, what its model returns, with the
            classes of a segmentation on axis 1.
        labels: The true classes, values, masks or boxes.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.

    Examples:
        >>> predictions(torch.tensor([2.0, -1.0]), [1, 1]).prediction.tolist()
        [1, 0]
    """
    own, count = task_named(task, "logits"), len(labels)
    truth = own.labels(labels, count, "labels")
    if task == "classification":
        outputs = class_scores(logits, count)
    elif task == "segmentation":
        outputs = main_output(logits, task)
        outputs = outputs[:, None] if outputs.shape == truth.shape and outputs.ndim <= 3 else outputs
    else:
        outputs = own.read(Predictor(lambda inputs: logits), torch.zeros(count, 1))
    return own.columns(outputs.detach(), own.fitted(truth, outputs))
