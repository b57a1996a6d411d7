"""A classifier's results. Each sample is right or wrong, so its intervals and tests are exact ones."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lightning_xai.records import ledger
from lightning_xai.records.confusions import confusions
from lightning_xai.records.diagnosis import diagnose
from lightning_xai.records.pairing import paired_errors
from lightning_xai.records.report import ALARM, Report
from lightning_xai.records.results.base import Metric, Pairing, Results
from lightning_xai.stats.intervals import Estimate, rate, rates
from lightning_xai.stats.paired import difference


class ClassificationResults(Results):
    """Reads the column `prediction`, or for an attack `correct`."""

    task, test = "classification", "McNemar's exact test"
    metrics, further = (Metric("accuracy", "accuracy"),), ("loss", "nan_rate")

    @cached_property
    def correct(self) -> np.ndarray:
        if self.prefix and self.has("correct"):
            return self.values("correct")
        return np.asarray(self.values("prediction") == ledger.values(self.rows, "label"))

    def estimates(self, codes: np.ndarray, confidence: float = 0.95) -> dict[str, Estimate]:
        return {"accuracy": rates(self.correct, codes, int(codes.max()) + 1, self.groups, confidence)}

    def overall(self) -> tuple[float, float, float]:
        return rate(self.correct, self.groups)

    def pair(self, other: Results, rows: np.ndarray) -> Pairing:
        a, b = self.correct[rows], other.correct[rows]
        table = paired_errors(a, b, groups=None if self.groups is None else self.groups[rows])
        return Pairing(table, float(a.mean()), float(b.mean()), table.p_value)

    def lead(self, other: Results) -> tuple[float, float, float]:
        return difference(self.correct, other.correct, self.groups)

    def units(self, metric: str, rows: np.ndarray, like: Results) -> tuple[np.ndarray, np.ndarray | None]:
        values = self.values("loss") if metric == "loss" else self.correct
        return values[rows], None if like.groups is None else like.groups[rows]

    def describe(self, class_names: Sequence[str]) -> Report:
        scalars = {
            "accuracy": np.count_nonzero(self.correct) / len(self),
            "loss": float(self.values("loss").mean(dtype=float)),
            "nan_rate": float(np.mean(self.values("prediction") == ledger.NO_PREDICTION)),
        }
        diagnosis = diagnose(self.rows, class_names)
        report = Report(scalars, {ALARM + name: text for name, text in diagnosis.findings.items()})
        report.include(confusions(self.rows, class_names, diagnosis.explained))
        return report
