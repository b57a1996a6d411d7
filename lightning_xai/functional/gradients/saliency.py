"""Saliency: the gradient of a class score by the input."""

import numpy as np
from torch import Tensor

from lightning_xai.functional.explanation import Explanation, Target, explain_in_batches
from lightning_xai.model.gradients import embedding_gradient, input_gradient
from lightning_xai.model.inputs import kind_of
from lightning_xai.model.predictor import Model
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.tasks.base import Score, TaskModel, TaskName
from lightning_xai.tasks.targets import with_target
from lightning_xai.tasks.wrapping import task_model


def saliency(
    model: Model,
    inputs: Tensor | np.ndarray,
    target: Target | None = None,
    *,
    score: Score = "logit",
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> Explanation:
    """Return |d score / d input|, with the maximum over channels (Simonyan, Vedaldi and Zisserman, 2014).

    For token ids it is the gradient by each token's embedding. Costs one forward and one backward pass.

    Args:
        model: A module or differentiable function that returns logits or probabilities.
        inputs: A batch as the model reads it, (N, C, H, W) for images.
        target: The class to explain, for all samples or for each; by default the predicted one. Or a
            class's name, a `Versus`, or a function from the model's outputs to a score per sample.
        score: `"logit"` or `"probability"`.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Samples per call of the model; by default chosen for the device.

    Examples:
        >>> import torch
        >>> saliency(lambda x: 3 * x[:, 0, 0, 0], torch.ones(1, 1, 2, 2)).values.tolist()
        [[[3.0, 0.0], [0.0, 0.0]]]
    """

    def explain(model: TaskModel, batch: Tensor, classes: Tensor | None) -> list[Tensor]:
        tokens, own = model.reads_tokens(batch), model.task
        logits, gradient = (embedding_gradient if tokens else input_gradient)(
            model, batch, lambda logits: own.score(logits, own.target(classes, logits), score)
        )
        values = (
            gradient.abs().amax(-1 if tokens else 1)
            if tokens or kind_of(batch) == "images"
            else gradient.abs()
        )
        return [values, own.target(classes, logits), logits]

    wrapped, target = with_target(task_model(model, task), target)
    with wrapped.observed():
        wrapped, inputs = wrapped.accept(inputs)
        if not wrapped.reads_tokens(inputs):
            wrapped = wrapped.for_floats(inputs)
        faster = tuned(wrapped, inputs, 2 * len(inputs))
        return Explanation(*explain_in_batches(faster, inputs, target, batch_size, explain), inputs=inputs)
