"""The SmoothGrad callback."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_xai.callbacks.explainers.base import Explainer
from lightning_xai.callbacks.probing import Context
from lightning_xai.functional.explanation import Explanation, Target
from lightning_xai.functional.gradients.averaged import smooth_grad
from lightning_xai.records.names import check_count
from lightning_xai.tasks.base import TaskModel


class SmoothGrad(Explainer):
    """Follows saliency averaged over noisy copies, with the same noise in every epoch.

    Args:
        num_samples: Gradients per probe.
        std: The noise's, in the units of the inputs. By default 0.15 of each sample's range.
        batch_size: Inputs per call of the model; by default chosen for the device.
        **shared: `samples`, `target`, `error_target`, `max_errors`, `pinned`, `every_n_epochs` and `name`,
            which `Explainer` describes.
    """

    kind, default_name = "SmoothGrad", "smooth_grad"

    def __init__(
        self, num_samples: int = 25, *, std: float | None = None, batch_size: int | None = None, **shared: Any
    ) -> None:
        super().__init__(**shared)
        check_count("num_samples", num_samples)
        self.num_samples, self.std, self.batch_size = num_samples, std, batch_size

    def title(self) -> str:
        return "SmoothGrad"

    def explain(
        self,
        model: TaskModel,
        inputs: Tensor,
        target: Target | None,
        regions: Mapping[str, Tensor],
        context: Context,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        count, seed = 1 if context.rehearsal else self.num_samples, context.seed
        return smooth_grad(
            model, inputs, target, num_samples=count, std=self.std, seed=seed, batch_size=self.batch_size
        ), {}
