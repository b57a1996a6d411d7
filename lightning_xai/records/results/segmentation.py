"""Results with a count per class in each sample: of its pixels, voxels or tokens, or of its many labels."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.names import distinct_names, escape
from lightning_xai.records.report import ALARM, Report, Table
from lightning_xai.records.results.base import Figures, Metric, Results, ratio
from lightning_xai.stats.intervals import Estimate
from lightning_xai.stats.means import mean_where_defined

COUNTS = ("intersection", "predicted", "true")
SIZES = {"small": 0.01, "medium": 0.1, "large": 1.0}  # the largest share of the sample that an object covers
_LISTED, _MOST_CONFUSIONS, _LEAST_SAMPLES, _NEGLECTED = 3, 50, 5, 0.1


class SegmentationResults(Results):
    """Counts are pooled over the samples. A class that is neither labelled nor predicted is left out."""

    task, own_score = "segmentation", "IoU"
    explained = "the largest true class, where it is labelled"
    further: ClassVar[tuple[str, ...]] = (
        "nan_rate",
        "class={}/iou",
        "border_error_rate",
        "inside_error_rate",
        "{}_object_recall",
    )
    metrics: ClassVar[tuple[Metric, ...]] = (
        Metric("miou", "mean IoU"),
        Metric("dice", "Dice"),
        Metric("pixel_accuracy", "pixel accuracy"),
    )

    @cached_property
    def tallies(self) -> np.ndarray:
        return np.column_stack([self.values(f"pixels/{name}") for name in (*COUNTS, "right", "count")])

    def from_sums(self, sums: np.ndarray) -> Figures:
        both, predicted, true = np.split(sums[:, :-2], 3, 1)
        each = {
            "each iou": ratio(both, predicted + true - both),
            "each f1": ratio(2 * both, predicted + true),
            "each precision": ratio(both, predicted),
            "each recall": ratio(both, true),
        }
        means = {"miou": mean_where_defined(each["each iou"]), "dice": mean_where_defined(each["each f1"])}
        return {**means, "pixel_accuracy": ratio(sums[:, -2], sums[:, -1]), **each}

    def of_classes(self, figure: str, confidence: float = 0.95) -> Estimate:
        """Return each class's `iou`, `f1`, `precision` or `recall` over all samples."""
        true, predicted = (self.values(f"pixels/{name}") > 0 for name in ("true", "predicted"))
        seen = {"recall": true, "precision": predicted}.get(figure, true | predicted)
        return self.of_each(f"each {figure}", seen, confidence)

    def _per_class(self, class_names: Sequence[str], word: str, figure: str, title: str) -> Report:
        """Return the metrics, and a table with a row per `word`, the lowest `figure` first."""
        names, samples = distinct_names(class_names), (self.values("pixels/true") > 0).sum(0)
        columns = {word: np.array(names, object), "samples": samples}
        for name in (figure, "precision", "recall"):
            columns |= self.of_classes(name).columns(name)
        values, order = columns[figure], np.argsort(columns[figure], kind="stable")
        report = Report({metric.name: float(self.of_all[metric.name][-1]) for metric in self.metrics})
        report.scalars |= {
            f"{word}={escape(name)}/{figure}": float(v) for name, v in zip(names, values, strict=True)
        }
        report.scalars["nan_rate"] = float((self.values("prediction") == ledger.NO_PREDICTION).mean())
        table = pa.table({name: pa.array(own, from_pandas=True) for name, own in columns.items()}).take(order)
        report.tables[f"by_{word}"] = Table(
            f"The lowest {title} first. Samples are those that have the {word}.", table
        )
        seen = np.maximum(samples, (self.values("pixels/predicted") > 0).sum(0))
        if worst := [n for n in order if seen[n] >= _LEAST_SAMPLES][:_LISTED]:
            listed = ", ".join(f"{names[n]} ({values[n]:.1%})" for n in worst[: max(len(names) - 1, 1)])
            report.findings[f"{ALARM * bool(values[worst[0]] < _NEGLECTED)}worst"] = (
                f"The lowest {title}: {listed}."
            )
        return report

    def describe(self, class_names: Sequence[str]) -> Report:
        report = self._per_class(class_names, "class", "iou", "IoU")
        if self.has("confusions/true"):
            self._add_confusions(report, distinct_names(class_names))
        if self.has("regions/count"):
            self._add_places(report)
        return report

    def _add_confusions(self, report: Report, names: Sequence[str]) -> None:
        true, predicted, pixels = (
            self.listed(f"confusions/{name}")[0] for name in ("true", "predicted", "pixels")
        )
        pairs, index = np.unique(true.astype(np.int64) * len(names) + predicted, return_inverse=True)
        counts = Counter(dict(zip(pairs.tolist(), np.bincount(index, pixels).tolist(), strict=True)))
        totals = self.values("pixels/true").sum(0)
        rows = [
            {"true": names[pair // len(names)], "predicted": names[pair % len(names)], "count": int(count)}
            | {"share_of_the_class": count / totals[pair // len(names)]}
            for pair, count in counts.most_common(_MOST_CONFUSIONS)
        ]
        if rows:
            worst = max(rows[:10], key=lambda row: row["share_of_the_class"])
            report.findings["confusion"] = (
                f"{worst['share_of_the_class']:.1%} of {worst['true']} is taken for {worst['predicted']}."
            )
            report.tables["confusions"] = Table("The most frequent errors first.", pa.Table.from_pylist(rows))

    def _add_places(self, report: Report) -> None:
        (border, inside), (at_border, within) = (
            self.values(f"borders/{name}").sum(0) for name in ("count", "wrong")
        )
        rates = ratio(np.array([at_border, within]), np.array([border, inside]))
        report.scalars |= {"border_error_rate": float(rates[0]), "inside_error_rate": float(rates[1])}
        if border and inside and at_border + within:
            report.findings["borders"] = (
                f"{at_border / (at_border + within):.0%} of the errors lie at a border between classes: "
                f"{rates[0]:.1%} is wrong there, and {rates[1]:.1%} inside."
            )
        count, found = (self.values(f"regions/{name}").sum(0) for name in ("count", "found"))
        recall = ratio(found, count)
        report.scalars |= {
            f"{size}_object_recall": float(value) for size, value in zip(SIZES, recall, strict=True)
        }
        caption = (
            "An object is a connected region of one class, and is found if half of it is. A small one covers "
            "up to 1% of its sample, and a large one over 10%."
        )
        columns = {"size": list(SIZES), "objects": count, "recall": pa.array(recall, from_pandas=True)}
        report.tables["objects"] = Table(caption, pa.table(columns))
        if count[0] and count[1:].any():
            report.findings["small"] = (
                f"{recall[0]:.0%} of {count[0]:,} small objects are found, and "
                f"{found[1:].sum() / count[1:].sum():.0%} of the others."
            )


class MultilabelResults(SegmentationResults):
    """All labels of a multilabel model at once. F1 is the mean over the labels, and accuracy that of all."""

    task, own_score = "multilabel", "IoU"
    explained, label_slices = "the first true label", "first_label"
    further = ("nan_rate", "label={}/f1")
    metrics = (Metric("f1", "mean F1"), Metric("accuracy", "accuracy"))

    def from_sums(self, sums: np.ndarray) -> Figures:
        found = super().from_sums(sums)
        return found | {"f1": found["dice"], "accuracy": found["pixel_accuracy"]}

    def describe(self, class_names: Sequence[str]) -> Report:
        return self._per_class(class_names, "label", "f1", "F1")

    def wrong_about(self, key: str, class_names: Sequence[str]) -> np.ndarray | None:
        keys = [f"label={escape(name)}" for name in distinct_names(class_names)]
        wrong = self.values("pixels/true") != self.values("pixels/predicted")
        return wrong[:, keys.index(key)] if key in keys else None
