"""What the explainers share that draw masked copies of a sample: LIME and SHAP."""

from typing import Any, ClassVar

from torch import Tensor

from lightning_xai.callbacks.explainers.base import Explainer
from lightning_xai.callbacks.probing import Context
from lightning_xai.engine.passes import Pass


class SamplingExplainer(Explainer):
    """Its weights are of a masker's parts, and have a sampling error.

    Attributes:
        rehearsed_samples: How many copies the sanity check draws.
        num_samples: How many any other pass draws, or None for the method's default.
        seed: Draws them, or None for the Recorder's.
    """

    signed = True
    rehearsed_samples: ClassVar[int]
    num_samples: int | None
    seed: int | None

    def uses_masker(self, current: Pass) -> bool:
        return True

    def title(self) -> str:
        return self.kind

    def sampling(self, context: Context) -> dict[str, Any]:
        """Return the arguments that both functions take."""
        return {
            "num_samples": self.rehearsed_samples if context.rehearsal else self.num_samples,
            "class_names": context.class_names,
            "seed": context.seed if self.seed is None else self.seed,
        }


def noise(errors: Tensor, weights: Tensor) -> Tensor:
    """Return each sample's sampling error as a share of its weights."""
    share: Tensor = errors.norm(dim=1) / weights.norm(dim=1)
    return share
