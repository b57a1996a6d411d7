"""The IntegratedGradients callback."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.explainers.base import Explainer
from lightning_xai.callbacks.probing import Context
from lightning_xai.functional.explanation import Explanation, Target
from lightning_xai.functional.gradients.averaged import integrated_gradients
from lightning_xai.records.names import check_count
from lightning_xai.records.report import Report
from lightning_xai.tasks.base import TaskModel


class IntegratedGradients(Explainer):
    """Follows how the logit's rise from a baseline is shared out over the input.

    Args:
        baseline: Where the line starts, in the units of the inputs: a number, a tuple with a value per
            channel, `"mean"`, `"blur"` or an image.
        steps: Gradients per probe.
        batch_size: Inputs per call of the model; by default chosen for the device.
        **shared: `samples`, `target`, `error_target`, `max_errors`, `pinned`, `every_n_epochs` and `name`,
            which `Explainer` describes.
    """

    kind, default_name = "IntegratedGradients", "integrated_gradients"
    signed = True

    def __init__(
        self, baseline: Any = 0.0, *, steps: int = 50, batch_size: int | None = None, **shared: Any
    ) -> None:
        super().__init__(**shared)
        check_count("steps", steps)
        self.baseline, self.steps, self.batch_size = baseline, steps, batch_size

    def title(self) -> str:
        return "Integrated Gradients"

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return [*super().scalar_names(trainer), "completeness_error"]

    def explain(
        self,
        model: TaskModel,
        inputs: Tensor,
        target: Target | None,
        regions: Mapping[str, Tensor],
        context: Context,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        steps = 1 if context.rehearsal else self.steps
        result = integrated_gradients(
            model, inputs, target, baseline=self.baseline, steps=steps, batch_size=self.batch_size
        )
        return result, {"error": result.completeness_error.abs(), "difference": result.difference.abs()}

    def summarise(self, figures: Mapping[str, np.ndarray], regions: Sequence[str]) -> Report:
        return Report(
            {"completeness_error": float(figures["error"].sum() / (figures["difference"].sum() or np.nan))}
        )
