"""Saliency: the gradient of a class score by the input."""

import numpy as np
from torch import Tensor

from lightning_xai.functional.explanation import Classes, Explanation, explain_in_batches
from lightning_xai.model.classifier import Classifier, Model
from lightning_xai.model.gradients import embedding_gradient, input_gradient
from lightning_xai.model.outputs import Score, resolve_target, target_score
from lightning_xai.model.speedups.tuning import tuned


def saliency(
    model: Model,
    inputs: Tensor | np.ndarray,
    target: Classes | None = None,
    *,
    score: Score = "logit",
    batch_size: int | None = None,
) -> Explanation:
    """Return |d score / d input|, with the maximum over channels (Simonyan, Vedaldi and Zisserman, 2014).

    For token ids it is the gradient by each token's embedding. Costs one forward and one backward pass.

    Args:
        model: A module or differentiable function that returns logits.
        inputs: A batch as the model reads it, (N, C, H, W) for images.
        target: The class to explain, for all samples or for each; by default the predicted one.
        score: `"logit"` or `"probability"`.
        batch_size: Samples per call of the model; by default chosen for the device.

    Example:
        >>> import torch
        >>> saliency(lambda x: 3 * x[:, 0, 0, 0], torch.ones(1, 1, 2, 2)).values.tolist()
        [[[3.0, 0.0], [0.0, 0.0]]]
    """

    def explain(model: Classifier, batch: Tensor, classes: Tensor | None) -> list[Tensor]:
        tokens = batch.ndim == 2 and not batch.is_floating_point()
        logits, gradient = (embedding_gradient if tokens else input_gradient)(
            model, batch, lambda logits: target_score(logits, resolve_target(classes, logits), score)
        )
        values = gradient.abs().amax(2 if tokens else 1) if tokens or batch.ndim >= 4 else gradient.abs()
        return [values, resolve_target(classes, logits), logits]

    classifier = Classifier.of(model)
    with classifier.observed():
        inputs = classifier.place(inputs)
        faster = tuned(classifier, inputs, 2 * len(inputs))
        return Explanation(*explain_in_batches(faster, inputs, target, batch_size, explain))
