"""The Saliency callback."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_xai.callbacks.explainers.base import Explainer
from lightning_xai.callbacks.probing import Context
from lightning_xai.engine.passes import Pass
from lightning_xai.functional.explanation import Explanation, PartsExplanation, Target
from lightning_xai.functional.gradients.saliency import saliency
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.names import check_choice
from lightning_xai.tasks.base import Score, TaskModel


class Saliency(Explainer):
    """Follows the absolute gradient of a class score by the input.

    Args:
        score: `"logit"` or `"probability"`.
        batch_size: Samples per call of the model; by default chosen for the device.
        **shared: `samples`, `target`, `error_target`, `max_errors`, `pinned`, `every_n_epochs` and `name`,
            which `Explainer` describes.
    """

    kind, default_name = "Saliency", "saliency"

    def __init__(self, *, score: Score = "logit", batch_size: int | None = None, **shared: Any) -> None:
        super().__init__(**shared)
        check_choice("score", score, ("logit", "probability"))
        self.score, self.batch_size = score, batch_size

    def title(self) -> str:
        return "Saliency"

    def explain(
        self,
        model: TaskModel,
        inputs: Tensor,
        target: Target | None,
        regions: Mapping[str, Tensor],
        context: Context,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        if not isinstance(inputs, Tensor):
            raise TypeError("Saliency needs a tensor, and strings have no gradient. Use Occlusion or LIME.")
        result = saliency(model, inputs, target, score=self.score, batch_size=self.batch_size)
        if context.masker is None:
            return result, {}
        parts = context.masker.split(inputs)
        pooled = [
            torch.tensor(one.pool(row)) for one, row in zip(parts, to_numpy(result.values), strict=True)
        ]
        weights = pad_sequence(pooled, batch_first=True)
        return PartsExplanation(
            result.values, result.target, result.logits, weights, parts, context.class_names, model.task
        ), {}

    def uses_masker(self, current: Pass) -> bool:
        """Tell whether columns or tokens have names to be shown under."""
        return not current.has_pictures and current.settings.masker is not None
