"""The Calibration callback."""

import math
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.performance.slice_metrics import shared_slicer
from lightning_xai.callbacks.performance.slicer import SliceBy, Slicer
from lightning_xai.engine.passes import Pass
from lightning_xai.functional.slices.calibration import calibration, calibration_error, reliability
from lightning_xai.records import ledger
from lightning_xai.records.names import check_count
from lightning_xai.records.report import Curves, Report, Table


class Calibration(Observer):
    """The expected calibration error, overall and per slice, with a reliability plot.

    Args:
        by: Slices, as in `SliceMetrics`. By default that callback's, or else the classes.
        n_bins: How many bins of confidence to compare in.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "Calibration", "calibration"
    tasks = ("classification",)

    def __init__(
        self, by: SliceBy | None = None, *, n_bins: int = 15, every_n_epochs: int = 1, name: str | None = None
    ) -> None:
        super().__init__(every_n_epochs, name)
        check_count("n_bins", n_bins)
        self._slicer, self.n_bins = None if by is None else Slicer(by), n_bins

    def wanted_attributes(self) -> Iterable[str]:
        return self._slicer.attributes() if self._slicer else ()

    def scalar_names(self, trainer: Trainer) -> list[str]:
        each = [f"{key}/ece" for key in shared_slicer(trainer, self._slicer).key_patterns()]
        return ["ece", "worst_ece", "overconfidence", *each]

    def report(self, current: Pass) -> Report:
        rows, slicer = current.ledger, shared_slicer(current.trainer, self._slicer)
        sure, right = ledger.values(rows, "confidence").astype(float), ledger.correct(rows)
        options: dict[str, Any] = {
            "n_bins": self.n_bins,
            "groups": ledger.groups(rows),
            "min_count": slicer.min_count,
        }
        table = calibration(sure, right, slicer.partitions(current), **options)
        table = table.sort_by([("small", "ascending"), ("ece", "descending")])
        overall = calibration_error(sure, right, self.n_bins)
        worst = math.nan if table["small"][0].as_py() or math.isnan(overall) else table["ece"][0].as_py()
        report = Report(
            {"ece": overall, "worst_ece": worst, "overconfidence": float(sure.mean() - right.mean())}
        )
        report.scalars |= {
            f"{row['key']}/ece": row["ece"] for row in table.select(["key", "ece"]).to_pylist()
        }
        report.findings["ece"] = (
            f"Mean confidence is {sure.mean():.1%}, and the calibration error {overall:.3f}."
        )
        report.tables["table"] = Table(
            "Expected calibration error, the worst first. Chance raises it in small slices.", table
        )
        confidence, accuracy = reliability(sure, right)
        lines = {"this model": accuracy, "calibrated": confidence}
        plot = Curves(f"Reliability, epoch {current.epoch}", "confidence", "accuracy", confidence, lines)
        report.figures["reliability"] = report.evidence["reliability"] = plot
        return report
