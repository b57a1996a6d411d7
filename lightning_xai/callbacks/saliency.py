"""The Saliency callback."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_xai.callbacks.engine.passes import Pass
from lightning_xai.callbacks.explainer import Explainer
from lightning_xai.functional.explanation import Explanation
from lightning_xai.functional.saliency import saliency
from lightning_xai.model.classifier import Classifier
from lightning_xai.model.outputs import Score
from lightning_xai.records.names import check_choice


class Saliency(Explainer):
    """Follows the absolute gradient of a class score by the input.

    Args:
        score: `"logit"` or `"probability"`.
        batch_size: Samples per call of the model; by default chosen for the device.
        **shared: `samples`, `target`, `pinned`, `every_n_epochs` and `name`, as for every explainer.
    """

    default_name = "saliency"

    def __init__(self, *, score: Score = "logit", batch_size: int | None = None, **shared: Any) -> None:
        super().__init__(**shared)
        check_choice("score", score, ("logit", "probability"))
        self.score, self.batch_size = score, batch_size

    def title(self, current: Pass) -> str:
        return "Saliency"

    def explain(
        self, model: Classifier, inputs: Tensor, target: Tensor, regions: Mapping[str, Tensor], current: Pass
    ) -> tuple[Explanation, dict[str, Tensor]]:
        return saliency(model, inputs, target, score=self.score, batch_size=self.batch_size), {}
