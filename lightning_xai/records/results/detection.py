"""A detector's results: COCO's average precision, and TIDE's kinds of error (Bolya et al., 2020)."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.records.names import distinct_names, escape
from lightning_xai.records.report import ALARM, Report, Table
from lightning_xai.records.results.base import Figures, Metric, Results, ratio
from lightning_xai.stats.average_precision import average_precision
from lightning_xai.stats.means import mean_where_defined

OVERLAPS = np.linspace(0.5, 0.95, 10)
# What a box can be, in the order of their numbers in the ledger.
MATCHES = ("found", "localisation", "class", "duplicate", "background", "both", "ignored")
_ERRORS = {
    "localisation": "boxes that are badly placed",
    "class": "boxes of the wrong class",
    "duplicate": "second boxes on one object",
    "background": "boxes on the background",
    "both": "boxes that are badly placed and of the wrong class",
    "missed": "objects that are missed",
}
_SIZES = {"small": 32**2, "medium": 96**2, "large": np.inf}


class DetectionResults(Results):
    """Boxes were matched once, when they were recorded.

    A class without true boxes is left out of the mean.
    """

    task, own_score = "detection", "F1"
    further = ("error={}/cost", "class={}/ap_50")
    metrics = (Metric("map_50", "mAP@0.5"), Metric("map", "mAP"), Metric("f1", "F1"))
    explained, most_folds = "the largest true object", 100

    @cached_property
    def _objects(self) -> dict[str, np.ndarray]:
        own = {name: self.listed(f"objects/{name}")[0] for name in ("class", "area", "crowd", "score")}
        return own | {"row": self.listed("objects/class")[1]}

    @cached_property
    def _boxes(self) -> dict[str, np.ndarray]:
        """The predicted boxes of all samples, by class and then by falling score."""
        names = "class", "score", "hits", "ignored", "match", "object", "area"
        own = {name: self.listed(f"boxes/{name}")[0] for name in names} | {
            "row": self.listed("boxes/class")[1]
        }
        own["object"] = np.where(
            own["object"] < 0, -1, own["object"] + np.searchsorted(self._objects["row"], own["row"])
        )
        order = np.lexsort((-own["score"], own["class"]))
        return {name: values[order] for name, values in own.items()}

    @cached_property
    def _classes(self) -> int:
        return int(max(one["class"].max(initial=0) for one in (self._boxes, self._objects))) + 1

    @cached_property
    def tallies(self) -> np.ndarray:
        return np.column_stack([self.values(f"counts/{name}") for name in ("found", "false", "missed")])

    def from_sums(self, sums: np.ndarray) -> Figures:
        return {"f1": ratio(2 * sums[:, 0], sums[:, 0] + sums.sum(1))}

    def without(self, rows: np.ndarray, folds: np.ndarray, count: int) -> Figures:
        fold = np.full(len(self), -1)
        fold[rows] = folds
        true = (fold[self._objects["row"]] >= 0) & ~self._objects["crowd"]
        cells = fold[self._objects["row"][true]] * self._classes + self._objects["class"][true]
        objects = np.bincount(cells, minlength=count * self._classes).reshape(count, -1)
        inside = np.flatnonzero(fold[self._boxes["row"]] >= 0)
        classes, hits, ignored, row = (
            self._boxes[name][inside] for name in ("class", "hits", "ignored", "row")
        )
        each = []
        for bit in 1 << np.arange(len(OVERLAPS)):
            kept = ignored & bit == 0
            each.append(average_precision(classes[kept], hits[kept] & bit > 0, fold[row[kept]], objects))
        found = {"map_50": mean_where_defined(each[0]), "map": mean_where_defined(np.mean(each, 0))}
        return super().without(rows, folds, count) | found | {"each": each[0]}

    def _repaired(self, error: str, size: tuple[float, float] = (-1, np.inf)) -> tuple[np.ndarray, int]:
        """Return each class's AP at 0.5 with the errors of one kind and size repaired, and their number."""
        boxes, objects = self._boxes, self._objects
        classes, hits, kept = boxes["class"].copy(), boxes["hits"] & 1 > 0, boxes["ignored"] & 1 == 0
        claims = np.flatnonzero(np.isin(boxes["match"], (1, 2)))
        claims = claims[np.isnan(objects["score"][boxes["object"][claims]])]
        claims = claims[np.argsort(-boxes["score"][claims], kind="stable")]
        claimed, best = np.unique(boxes["object"][claims], return_index=True)
        wanted = ~objects["crowd"]
        if error == "missed":
            chosen = (
                wanted
                & np.isnan(objects["score"])
                & (objects["area"] > size[0])
                & (objects["area"] <= size[1])
            )
            chosen[claimed] = False
            wanted = wanted & ~chosen
        else:
            area = np.where(
                boxes["object"] < 0, boxes["area"], np.append(objects["area"], 0)[boxes["object"]]
            )
            chosen = (boxes["match"] == MATCHES.index(error)) & (area > size[0]) & (area <= size[1])
            mended = claims[best][chosen[claims[best]]]
            kept &= ~chosen
            kept[mended] = True
            hits[mended] = True
            classes[mended] = objects["class"][boxes["object"][mended]]
        order = np.flatnonzero(kept)[np.lexsort((-boxes["score"][kept], classes[kept]))]
        counts = np.bincount(objects["class"][wanted], minlength=self._classes)[None]
        return average_precision(classes[order], hits[order], np.zeros(len(order), int), counts)[-1], int(
            chosen.sum()
        )

    def describe(self, class_names: Sequence[str]) -> Report:
        report = Report({metric.name: float(self.of_all[metric.name][-1]) for metric in self.metrics})
        before, repaired = self.of_all["each"][-1], {error: self._repaired(error) for error in _ERRORS}

        def cost(after: np.ndarray) -> float:
            return max(float(np.nan_to_num(mean_where_defined(after) - mean_where_defined(before))), 0.0)

        costs = {error: cost(after) for error, (after, _) in repaired.items()}
        report.scalars |= {f"error={error}/cost": value for error, value in costs.items()}
        rows: list[dict[str, Any]] = [
            {"error": error, "what": _ERRORS[error], "count": repaired[error][1], "cost": costs[error]}
            for error in sorted(costs, key=lambda error: -costs[error])
        ]
        note = "is what mAP@0.5 would gain if these errors alone were repaired."
        report.tables["errors"] = Table(
            f"The cost {note} Boxes of any score count.", pa.Table.from_pylist(rows)
        )
        if report.scalars["map_50"] < 0.05:
            report.findings[f"{ALARM}chance"] = "The model finds next to nothing."
        elif costly := [
            f"{row['what']} ({100 * row['cost']:.1f} points)" for row in rows[:2] if row["cost"] > 5e-4
        ]:
            report.findings["errors"] = f"What costs most: {', and '.join(costly)}."
        sizes, objects = [], self._objects
        for (name, high), low in zip(_SIZES.items(), (-1, *_SIZES.values()), strict=False):
            own = ~objects["crowd"] & (objects["area"] > low) & (objects["area"] <= high)
            sizes.append(
                {"size": name, "objects": int(own.sum())}
                | {"recall": float(np.mean(~np.isnan(objects["score"][own]))) if own.any() else np.nan}
                | {f"{error}_cost": cost(self._repaired(error, (low, high))[0]) for error in _ERRORS}
            )
        caption = f"Small is up to 32 x 32 pixels, and large over 96 x 96. A cost {note}"
        report.tables["by_size"] = Table(caption, pa.Table.from_pylist(sizes))
        self._add_classes(
            report, class_names, {error: after - before for error, (after, _) in repaired.items()}
        )
        return report

    def _add_classes(self, report: Report, class_names: Sequence[str], costs: dict[str, np.ndarray]) -> None:
        names = distinct_names([self.label_name(index, class_names) for index in range(self._classes)])
        counts = np.bincount(self._objects["class"][~self._objects["crowd"]], minlength=self._classes)
        columns: dict[str, Any] = {"class": names, "objects": counts}
        seen = np.zeros((len(self), self._classes), bool)
        seen[self._objects["row"], self._objects["class"]] = True
        columns |= self.of_each("each", seen).columns("ap_50")
        columns |= {f"{error}_cost": np.nan_to_num(values).clip(0) for error, values in costs.items()}
        table = pa.table(columns).filter(counts > 0).sort_by("ap_50")
        lines = table.select(["class", "objects", "ap_50"]).to_pylist()
        report.scalars |= {f"class={escape(line['class'])}/ap_50": line["ap_50"] for line in lines}
        report.tables["by_class"] = Table(
            "The lowest AP first, with what each kind of error costs it.", table
        )
        if len(lines) > 1:
            report.findings["worst"] = (
                "The lowest AP is that of {class}: {ap_50:.1%} on {objects:,} objects.".format_map(lines[0])
            )
