"""The result that every map method returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_xai.model.batching import choose_batch_size, in_batches
from lightning_xai.model.classifier import Classifier
from lightning_xai.model.outputs import per_sample_classes

Classes = int | list[int] | Tensor | np.ndarray


@dataclass(frozen=True)
class Explanation:
    """A raw map per sample, on the model's device.

    Attributes:
        values: The maps, (N, height, width) for images.
        target: The class that each map explains, (N,).
        logits: The model's logits for the inputs, (N, classes) or (N, 1).
    """

    values: Tensor
    target: Tensor
    logits: Tensor


def explain_in_batches(
    model: Classifier,
    inputs: Tensor,
    target: Classes | None,
    batch_size: int | None,
    explain: Callable[[Classifier, Tensor, Tensor | None], list[Tensor]],
) -> list[Tensor]:
    """Call `explain(model, inputs, target)` batch by batch, and join each of the tensors that it returns."""
    classes = None if target is None else per_sample_classes(target, len(inputs), "target")
    parts = in_batches(
        lambda rows: explain(model.rows(rows), inputs[rows], None if classes is None else classes[rows]),
        len(inputs),
        choose_batch_size(inputs, batch_size),
    )
    return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
