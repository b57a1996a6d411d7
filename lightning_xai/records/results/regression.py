"""A regressor's results: how large its errors are, and whether they lean one way."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.columns import id_keys, scramble
from lightning_xai.records.names import escape
from lightning_xai.records.report import ALARM, Report, Scatter, Table
from lightning_xai.records.results.base import Figures, Metric, Results, ratio
from lightning_xai.stats.jackknife import interval
from lightning_xai.stats.means import mean_where_defined

_BINS, _LEAST_PER_BIN, _MOST_POINTS = 5, 10, 1000
_OF_THE_SPREAD = 0.25


class RegressionResults(Results):
    """Errors are pooled over all labelled values. R2 is the mean over the outputs, and pooled for a map."""

    task, explained = "regression", "the output"
    further = ("nan_rate", "output={}/mae")
    metrics = (
        Metric("mae", "MAE", "error"),
        Metric("rmse", "RMSE", "error"),
        Metric("r2", "R²", "fit"),
        Metric("bias", "bias", "signed"),
        Metric("spread", "spread", "error"),
    )

    @classmethod
    def label_name(cls, label: float, class_names: Sequence[str]) -> str:
        return f"{label:.4g}"

    @classmethod
    def usual_tolerance(cls, rows: pa.Table) -> float:
        """Return a quarter of the labels' standard deviation, which is the same for every model."""
        count, *_, first, second = np.split(cls(rows).tallies.sum(0), 6)
        return _OF_THE_SPREAD * float(
            np.nanmean(np.sqrt(np.maximum(ratio(second, count) - ratio(first, count) ** 2, 0)))
        )

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the predictions, (samples, outputs). A map has its means."""
        if not self.has("outputs/label"):
            return self.values("label")[:, None], self.values("prediction")[:, None]
        (labels, rows), predictions = self.listed("outputs/label"), self.listed("outputs/prediction")[0]
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        both = np.full((2, len(self), columns.max() + 1), np.nan)  # horizons can differ from batch to batch
        both[:, rows, columns] = labels, predictions
        return both[0], both[1]

    @cached_property
    def tallies(self) -> np.ndarray:
        """Per output: the count, the residual, its size, its square, the centred label, and its square."""
        labels, predictions = self.pairs
        known, errors = ~np.isnan(labels), predictions - labels
        centred = labels - mean_where_defined(labels.T)
        parts = [known, errors, np.abs(errors), errors**2, centred, centred**2]
        if self.has("map/count"):
            parts[2:4] = self.values("loss")[:, None], self.values("map/squared_error")[:, None]
            parts[5] = parts[5] + self.values("map/label_variance")[:, None]
            parts = [part * self.values("map/count")[:, None] for part in parts]
        return np.hstack([np.where(known, part, 0) for part in parts])

    def from_sums(self, sums: np.ndarray) -> Figures:
        count, errors, sizes, squares, first, second = np.split(sums, 6, 1)
        total, variation = count.sum(1), second - first**2 / count
        varies = variation > 1e-12 * np.abs(second[-1:]) + 1e-300
        fits = np.where(varies, 1 - np.maximum(squares, 0) / variation, np.nan)
        bias, mse = ratio(errors.sum(1), total), ratio(np.maximum(squares.sum(1), 0), total)
        return {
            "mae": ratio(np.maximum(sizes.sum(1), 0), total),
            "rmse": np.sqrt(mse),
            "r2": mean_where_defined(fits) + 0 * mse,
            "bias": bias,
            "spread": np.sqrt(np.maximum(mse - bias**2, 0)),
            "each mae": ratio(np.maximum(sizes, 0), count),
            "each bias": ratio(errors, count),
            "each r2": fits,
        }

    def describe(self, class_names: Sequence[str]) -> Report:
        report = Report({metric.name: float(self.of_all[metric.name][-1]) for metric in self.metrics})
        report.scalars["nan_rate"] = float(np.isnan(self.values("prediction")).mean())
        fit, bias = interval(self.of_all["r2"], "fit"), interval(self.of_all["bias"], "signed")
        if len(self) >= 2 * _LEAST_PER_BIN and fit.value < 0.1 and fit.low <= 0:
            report.findings[f"{ALARM}chance"] = (
                f"The model is no better than the labels' mean: R² is {fit.value:.2f}."
            )
        elif (least := max(bias.low, -bias.high)) > 0:
            alarming = least > max(report.scalars["spread"], ledger.tolerance(self.rows)) / 2
            report.findings[f"{ALARM}bias" if alarming else "bias"] = (
                f"Predictions are too {'high' if bias.value > 0 else 'low'} by {abs(bias.value):.3g} on "
                f"average, and spread by {report.scalars['spread']:.3g} around that."
            )
        self._add_true_values(report)
        if self.has("outputs/label"):
            self._add_outputs(report, class_names)
        self._add_plots(report, class_names)
        return report

    def _add_true_values(self, report: Report) -> None:
        labels = self.values("label")
        edges = np.quantile(labels, np.linspace(0, 1, min(_BINS, len(self) // _LEAST_PER_BIN) + 1)[1:-1])
        codes = np.unique(np.searchsorted(edges, labels), return_inverse=True)[1]
        found = self.estimates(codes)
        names = [
            f"{labels[codes == n].min():.4g} to {labels[codes == n].max():.4g}"
            for n in range(codes.max() + 1)
        ]
        columns = {
            key: own for name in ("bias", "spread", "mae") for key, own in found[name].columns(name).items()
        }
        caption = "Bias is the mean of the prediction less the label, and spread its standard deviation."
        report.tables["by_true_value"] = Table(
            caption, pa.table({"true value": names, "count": np.bincount(codes), **columns})
        )
        if found["bias"].low[0] > 0 > found["bias"].high[-1]:
            report.findings["ends"] = (
                f"Predictions are drawn to the middle: {found['bias'].value[0]:+.3g} for true values from "
                f"{names[0]}, and {found['bias'].value[-1]:+.3g} from {names[-1]}."
            )

    def _add_outputs(self, report: Report, class_names: Sequence[str]) -> None:
        names, columns = list(class_names[: self.pairs[0].shape[1]]), dict[str, np.ndarray]()
        for metric in (self.metrics[0], self.metrics[3], self.metrics[2]):
            columns |= interval(self.of_all[f"each {metric.name}"], metric.scale).columns(metric.name)
        report.scalars |= {
            f"output={escape(name)}/mae": float(v) for name, v in zip(names, columns["mae"], strict=True)
        }
        report.tables["outputs"] = Table("Each output on its own.", pa.table({"output": names, **columns}))

    def _add_plots(self, report: Report, class_names: Sequence[str]) -> None:
        rows = np.argsort(scramble(id_keys(ledger.column(self.rows, "id"))))[:_MOST_POINTS]
        labels, predictions = (side[rows, 0] for side in self.pairs)
        shown = np.isfinite(labels + predictions)
        labels, predictions = labels[shown], predictions[shown]
        of = (
            f" of output {class_names[0]}"
            if self.has("outputs/label")
            else ", means of each map" * self.has("map/count")
        )
        plots = {
            "predicted_against_true": Scatter(
                f"Predicted against true{of}", "true", "predicted", labels.tolist(), predictions.tolist(), 1
            ),
            "residuals": Scatter(
                f"Residuals{of}",
                "predicted",
                "predicted less true",
                predictions.tolist(),
                (predictions - labels).tolist(),
                0,
            ),
        }
        report.figures |= plots
        report.keep_figures()
