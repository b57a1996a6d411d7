"""The MapQuality callback."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Trainer

from lightning_xai.callbacks.probing import Prober, labels_and_regions
from lightning_xai.callbacks.recorder import recorder_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Sample
from lightning_xai.functional.quality import (
    DEFAULT_METHODS,
    STEPS,
    Methods,
    map_quality,
    name_methods,
    overall_gain,
)
from lightning_xai.records.names import escape, suggest
from lightning_xai.records.report import Curves, Report, Table
from lightning_xai.stats.means import mean_of_defined
from lightning_xai.tasks.base import TaskModel

_CHECKS = ("deletion_gain", "insertion_gain", "randomised", "agreement", "pointing")


@dataclass
class _Checked:
    probes: list[dict[tuple[str, str], Any]] = field(default_factory=list)  # by method and check


class MapQuality(Prober):
    """Ranks explanation methods for this model, by checks of their maps of the probes' labels.

    Args:
        methods: Some of `"saliency"`, `"grad_cam"`, `"occlusion"`, `"integrated_gradients"` and
            `"smooth_grad"`, or names mapped to functions that are called like these.
        region: The Recorder's region that holds the object, for the pointing game.
        baseline: What a deleted cell becomes, as in `functional.occlusion`.
        batch_size: Inputs per call of the model; by default chosen for the device.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "MapQuality", "map_quality"
    tasks = ("classification", "segmentation", "detection", "multilabel")

    def __init__(
        self,
        methods: Methods = DEFAULT_METHODS,
        *,
        region: str | None = None,
        baseline: Any = "mean",
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__("probes", every_n_epochs, name)
        self.methods, self.region = name_methods(methods), region
        self.options: dict[str, Any] = {
            "methods": self.methods,
            "baseline": baseline,
            "batch_size": batch_size,
        }
        self._checks = _CHECKS[: None if region else -1]

    def check(self, trainer: Trainer) -> None:
        known = recorder.settings.reader.regions if (recorder := recorder_of(trainer)) else {}
        if self.region is not None and self.region not in known:
            raise ValueError(
                f"`region` must be one of the Recorder's, got {self.region!r}. {suggest(self.region, known)}"
            )

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return [f"{escape(name)}/{check}" for name in self.methods for check in ("gain", *self._checks)]

    def finish(self, current: Pass) -> None:
        super().finish(current)

        def check(model: TaskModel, inputs: Any, probes: list[Sample]) -> list[dict[tuple[str, str], Any]]:
            labels, regions = labels_and_regions(probes)
            found = map_quality(
                model,
                inputs,
                model.task.fixed_target(labels, None),
                mask=regions.get(self.region or ""),
                seed=current.settings.seed,
                **self.options,
            )
            return [
                {
                    (method, name): values[row].numpy()
                    for method, one in found.items()
                    for name, values in vars(one).items()
                }
                for row in range(len(probes))
            ]

        current.state(self.name, _Checked).probes = self.share(current.probes, check, current)

    def report(self, current: Pass) -> Report:
        probes, report, rows = current.state(self.name, _Checked).probes, Report(), []
        found = {key: np.array([probe[key] for probe in probes]) for key in probes[0]}
        for method in self.methods:
            figures = {"gain": overall_gain(found[method, "deletion_gain"], found[method, "insertion_gain"])}
            figures |= {check: mean_of_defined(found[method, check]) for check in self._checks}
            report.scalars |= {f"{escape(method)}/{name}": value for name, value in figures.items()}
            rows.append({"method": method, **figures})
        table = pa.Table.from_pylist(rows).sort_by([("gain", "descending")])
        caption = (
            f"The best method for this model first, on {len(probes)} probes. "
            "A gain of 0 is no better than a random order. "
            "Near 1 in randomised, a map shows the image and not the model."
        )
        report.tables["table"] = Table(caption, table)
        report.findings["best"] = (
            f"The most faithful map is {table['method'][0]} (gain {table['gain'][0].as_py():.2f})."
        )
        for name in ("deletion", "insertion"):
            lines = {method: list(map(mean_of_defined, found[method, name].T)) for method in self.methods}
            shares = np.linspace(0, 1, STEPS).tolist()
            plot = Curves(
                f"{name.capitalize()}, epoch {current.epoch}",
                "share of the image",
                "probability",
                shares,
                lines,
            )
            report.figures[name] = report.evidence[name] = plot
        return report
