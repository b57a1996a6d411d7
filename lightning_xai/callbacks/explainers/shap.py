"""The SHAP callback."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.explainers.history import Frame
from lightning_xai.callbacks.explainers.sampling import SamplingExplainer, noise
from lightning_xai.callbacks.probing import Context
from lightning_xai.engine.passes import Pass
from lightning_xai.functional.explanation import Explanation, Target
from lightning_xai.functional.perturbation.masking import check_queries
from lightning_xai.functional.perturbation.shap import shap
from lightning_xai.maskers.base import Masker
from lightning_xai.maskers.tabular.rows import RowParts
from lightning_xai.records.names import escape
from lightning_xai.records.report import Curves, Report, Table
from lightning_xai.render.swarms import FeatureValues
from lightning_xai.stats.means import mean_of_defined
from lightning_xai.tasks.base import TaskModel

_MOST_LINES, _MOST_EPOCHS = 6, 20


class SHAP(SamplingExplainer):
    """Follows each probe's Shapley values, and for rows each feature's mean absolute value.

    Args:
        masker: By default the Recorder's, or else that of the kind of data.
        num_samples: Masks per sample: by default 1,000 of an image or a text, and 200 of a row, or more for
            many parts. Each costs a forward pass, and for a row 128 or one per background row. The values are
            exact where that is enough for every mask: by default for ten parts, and a background of 128 rows.
        seed: Draws the masks. By default the Recorder's.
        batch_size: Inputs per call of the model; by default chosen for the device.
        **shared: `samples`, `target`, `error_target`, `max_errors`, `pinned`, `every_n_epochs` and `name`,
            which `Explainer` describes.
    """

    kind, default_name = "SHAP", "shap"
    rehearsed_samples = 2

    def __init__(
        self,
        masker: Masker | None = None,
        *,
        num_samples: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_queries("num_samples", num_samples, 2)
        self.masker, self.num_samples, self.seed, self.batch_size = masker, num_samples, seed, batch_size

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return [*super().scalar_names(trainer), "noise", "importance/{}"]

    def explain(
        self,
        model: TaskModel,
        inputs: Any,
        target: Target | None,
        regions: Mapping[str, Tensor],
        context: Context,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        result = shap(
            model, inputs, context.masker, target, batch_size=self.batch_size, **self.sampling(context)
        )
        figures = {"noise": noise(result.errors, result.weights), "base": result.base}
        if isinstance(result.parts[0], RowParts):
            levels = torch.from_numpy(np.stack([parts.levels for parts in result.parts])).float()
            for index, name in enumerate(result.parts[0].features):
                figures |= {
                    f"value/{escape(name)}": result.weights[:, index],
                    f"level/{escape(name)}": levels[:, index],
                }
        return result, figures

    def summarise(self, figures: Mapping[str, np.ndarray], regions: Sequence[str]) -> Report:
        return Report({"noise": mean_of_defined(figures["noise"])})

    def across_samples(self, figures: Mapping[str, np.ndarray], probes: Frame, current: Pass) -> Report:
        if current.has_pictures:  # one image's parts say nothing of another's
            return Report()
        each, report = list(probes.probes.values()), Report()
        if of_rows := any(name.startswith("value/") for name in figures):
            columns = {
                name: np.stack([figures[f"{kind}/{escape(name)}"] for kind in ("value", "level")])
                for name in each[0].features
            }
            values = FeatureValues(columns, len(figures["noise"]))
        else:
            values = FeatureValues.of((one.features, one.values, one.values * math.nan) for one in each)
        importance, whose = values.importance(), f"for {self.target_choice.in_words(current)}"
        swarm = values.swarm(f"SHAP values {whose}, epoch {current.epoch}")
        report.figures["beeswarm"] = report.evidence["beeswarm"] = swarm
        report.tables["importance"] = Table(
            f"The mean absolute SHAP value {whose}, over {values.samples} samples.",
            pa.table(
                {"feature" if of_rows else "word": list(importance), "importance": list(importance.values())}
            ),
        )
        if of_rows:
            report.scalars = {f"importance/{escape(name)}": value for name, value in importance.items()}
            report.figures["over_time"] = report.evidence["over_time"] = self._over_time(importance, current)
        return report

    def _over_time(self, importance: Mapping[str, float], current: Pass) -> Curves:
        entries = self.spaced_history(current, _MOST_EPOCHS)
        earlier = {
            one["epoch"]: self.recall(one, attrgetter("scalars"), needed=False) or {} for one in entries
        }
        earlier.pop(current.epoch, None)
        prefix, epochs = f"{self.name}/{current.stage}/importance/", [*earlier, current.epoch]
        lines = {
            name: [*(scalars.get(prefix + escape(name), math.nan) for scalars in earlier.values()), value]
            for name, value in islice(importance.items(), _MOST_LINES)
        }
        title = "The most important features over the epochs"
        return Curves(
            title, "epoch", "mean absolute SHAP value", epochs, lines, list(map(str, epochs)), False
        )
