"""The LIME callback."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.explainers.sampling import SamplingExplainer, noise
from lightning_xai.callbacks.probing import Context
from lightning_xai.functional.explanation import Explanation, Target
from lightning_xai.functional.perturbation.lime import check_options, lime
from lightning_xai.maskers.base import Masker
from lightning_xai.records.report import Report
from lightning_xai.stats.means import mean_of_defined
from lightning_xai.tasks.base import TaskModel


class LIME(SamplingExplainer):
    """Follows the weights of a linear model around each probe, with the same neighbours in every epoch.

    Args:
        masker: By default the Recorder's, or else that of the kind of data.
        num_samples: Neighbours per sample: by default 1,000 of an image, and 5,000 of a text or a row. Each
            costs a forward pass per probe.
        num_features: How many parts to select. By default all.
        selection: `"forward"`, `"highest_weights"`, `"lasso"`, or `"auto"`: forward for up to six parts.
        kernel_width: By default 0.25 in cosine distance, and for rows 0.75 x sqrt(features).
        seed: Draws the neighbours. By default the Recorder's.
        batch_size: Inputs per call of the model; by default chosen for the device.
        **shared: `samples`, `target`, `error_target`, `max_errors`, `pinned`, `every_n_epochs` and `name`,
            which `Explainer` describes.
    """

    kind, default_name = "LIME", "lime"
    rehearsed_samples = 16

    def __init__(
        self,
        masker: Masker | None = None,
        *,
        num_samples: int | None = None,
        num_features: int | None = None,
        selection: str = "auto",
        kernel_width: float | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_options(num_samples, num_features, selection, kernel_width)
        self.masker, self.num_samples, self.seed = masker, num_samples, seed
        self.options: dict[str, Any] = {
            "num_features": num_features,
            "selection": selection,
            "kernel_width": kernel_width,
            "batch_size": batch_size,
        }

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return [*super().scalar_names(trainer), "fit", "noise"]

    def explain(
        self,
        model: TaskModel,
        inputs: Any,
        target: Target | None,
        regions: Mapping[str, Tensor],
        context: Context,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        result = lime(model, inputs, context.masker, target, **self.sampling(context), **self.options)
        return result, {"fit": result.fit, "noise": noise(result.errors, result.weights)}

    def summarise(self, figures: Mapping[str, np.ndarray], regions: Sequence[str]) -> Report:
        return Report({name: mean_of_defined(figures[name]) for name in ("fit", "noise")})
