"""The Occlusion callback."""

import itertools
from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.explainers.base import Explainer
from lightning_xai.callbacks.probing import Context
from lightning_xai.callbacks.recorder import recorder_of
from lightning_xai.engine.passes import Pass
from lightning_xai.functional.explanation import Explanation, Target
from lightning_xai.functional.perturbation.occlusion import occlusion, region_combinations
from lightning_xai.maskers.base import Masker
from lightning_xai.records.names import check_choice, escape
from lightning_xai.records.report import Report, Table
from lightning_xai.stats.means import mean_of_defined
from lightning_xai.tasks.base import Score, TaskModel

_AGREEMENT = "agreement/"


def _drop_name(regions: tuple[str, ...]) -> str:
    return f"drop/{'&'.join(map(escape, regions))}"


class Occlusion(Explainer):
    """Follows how far a class score drops when a window, or one of the Recorder's regions, is hidden.

    Args:
        window: A side, or a tuple (height, width); by default a quarter of each side. A list gives several,
            and their agreement is reported.
        stride: The step between windows, as a side or a tuple: one for all windows, or a list with one each.
            By default half the window.
        baseline: What fills a window, in the units of the inputs: a number, a tuple with a value per channel,
            `"mean"`, `"blur"` or an image. A list gives several, and their agreement is reported.
        score: `"logit"` or `"probability"`.
        masker: Hide its parts, and no windows. Texts and rows go through the Recorder's masker by default.
        batch_size: Inputs per call of the model; by default chosen for the device.
        **shared: `samples`, `target`, `error_target`, `max_errors`, `pinned`, `every_n_epochs` and `name`,
            which `Explainer` describes.
    """

    kind, default_name = "Occlusion", "occlusion"
    signed = True

    def __init__(
        self,
        window: Any = None,
        stride: Any = None,
        *,
        baseline: Any = 0.0,
        score: Score = "logit",
        masker: Masker | None = None,
        batch_size: int | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_choice("score", score, ("logit", "probability"))
        self.options = {"window": window, "stride": stride, "baseline": baseline, "batch_size": batch_size}
        self.score, self.masker = score, masker

    def uses_masker(self, current: Pass) -> bool:
        sliding = self.options["window"] is not None or current.settings.reader.regions
        return self.masker is not None or not (current.has_pictures or sliding)

    def title(self) -> str:
        return "Occlusion"

    def scalar_names(self, trainer: Trainer) -> list[str]:
        recorder = recorder_of(trainer)
        drops = map(
            _drop_name, region_combinations(list(recorder.settings.reader.regions) if recorder else [])
        )
        several = any(
            isinstance(value, MutableSequence) and len(value) > 1 for value in self.options.values()
        )
        return [*super().scalar_names(trainer), *drops, *["agreement"] * several]

    def explain(
        self,
        model: TaskModel,
        inputs: Tensor,
        target: Target | None,
        regions: Mapping[str, Tensor],
        context: Context,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        if (masker := context.masker) is not None:
            by_part = occlusion(model, inputs, target, score=self.score, masker=masker, **self.options)
            return replace(by_part, class_names=context.class_names), {}
        result = occlusion(model, inputs, target, score=self.score, regions=regions, **self.options)
        figures = {_drop_name(names): drop for names, drop in result.regions.items()}
        for (i, first), (j, second) in itertools.combinations(enumerate(result.settings), 2):
            figures[f"{_AGREEMENT}{first} against {second}"] = result.agreement[:, i, j]
        return result, figures

    def summarise(self, figures: Mapping[str, np.ndarray], regions: Sequence[str]) -> Report:
        report = Report()
        if combinations := region_combinations(regions):
            drops = {names: mean_of_defined(figures[_drop_name(names)]) for names in combinations}
            report.scalars |= {_drop_name(names): drop for names, drop in drops.items()}
            rows = [
                {
                    "hidden": " + ".join(names),
                    "drop": drop,
                    "sum_of_single_drops": sum(drops[(n,)] for n in names),
                }
                for names, drop in sorted(drops.items(), key=lambda item: -item[1])
            ]
            caption = (
                f"Mean drop of the {self.score} with regions hidden. Where two cost more than the sum "
                "of each alone, they stand in for each other."
            )
            report.tables["region_drops"] = Table(caption, pa.Table.from_pylist(rows))
        pairs = {
            name: mean_of_defined(values) for name, values in figures.items() if name.startswith(_AGREEMENT)
        }
        if pairs:
            report.scalars["agreement"] = mean_of_defined(list(pairs.values()))
            table = pa.table(
                {
                    "settings": [name.removeprefix(_AGREEMENT) for name in pairs],
                    "cosine": list(pairs.values()),
                }
            )
            caption = "Mean cosine between the maps of two settings. Trust what they agree on."
            report.tables["agreement_table"] = Table(caption, table.sort_by("cosine"))
        return report
