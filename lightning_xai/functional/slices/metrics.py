"""Slice metrics: how well a model does on each part of the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.functional.slices.class_figures import ClassFigures, class_figures
from lightning_xai.functional.slices.custom_metrics import Metrics, metric_columns, name_metrics
from lightning_xai.functional.slices.partitions import (
    By,
    Partition,
    by_class,
    by_label,
    by_name,
    everything,
    partitions,
)
from lightning_xai.model.batching import chunks
from lightning_xai.records.columns import (
    as_column,
    as_texts,
    check_length,
    concatenate,
    encode,
    group_codes,
    to_numpy,
)
from lightning_xai.records.ledger import NO_PREDICTION, with_groups
from lightning_xai.records.names import check_count, distinct_names
from lightning_xai.records.results.base import Results
from lightning_xai.records.results.segmentation import MultilabelResults
from lightning_xai.records.results.tasks import METRICS, ledger_from, results_of
from lightning_xai.stats.bins import Bins
from lightning_xai.stats.intervals import Estimate, check_confidence
from lightning_xai.tasks.base import TaskName
from lightning_xai.tasks.classification.labels import as_classes
from lightning_xai.tasks.detection.boxes import detections
from lightning_xai.tasks.segmentation.masks import plain_masks
from lightning_xai.tasks.wrapping import task_named

DEFAULT_MIN_COUNT = 10
FIGURES = ("accuracy", "precision", "recall", "f1")
_VALUES_AT_ONCE = 2**19


def slice_metrics(
    predictions: Any,
    labels: Any,
    by: By | None = None,
    *,
    bins: Mapping[str, Bins] | None = None,
    groups: Any = None,
    metrics: Metrics | None = None,
    probabilities: Any = None,
    class_names: Sequence[str] | None = None,
    min_count: int = DEFAULT_MIN_COUNT,
    confidence: float = 0.95,
    resamples: int = 200,
    seed: int = 0,
    task: TaskName = "classification",
) -> pa.Table:
    """Return a table with a row per slice, in which an undefined figure is null.

    The columns are `slice` (its name), `key` (its piece of a scalar name), `count`, `groups` (with groups),
    `small`, then `accuracy`, `precision`, `recall`, `f1` and each of `metrics`, each with `_low` and `_high`.
    The last, `classes`, lists each class's count, share, precision, recall and F1 within the slice.

    A slice's own precision, recall and F1 are those of class 1 with two classes, and otherwise the mean over
    the classes for which they are defined. The slices by class give that class's figures over all samples.

    Args:
        predictions: The predicted classes, as indices or names.
        labels: The true classes, likewise.
        by: A value per sample for each attribute's name; booleans serve as a predicate. A tuple of names
            with a tuple of values is a crossing. By default the slices are the true classes.
        bins: For a numeric attribute, its inner edges or a number of quantile bins.
        groups: A value per sample; samples with the same one are not independent.
        metrics: torchmetrics objects, which are given `probabilities`.
        probabilities: (N, classes), or (N,) for class 1 of two. By default the predictions, one-hot.
        class_names: The name of each class index.
        min_count: A slice with fewer samples is marked `small`.
        confidence: The level of the intervals.
        resamples: Bootstrap draws for the intervals of `metrics`; 0 leaves these out.
        seed: Seeds those draws.
        task: For another task, `predictions` are values, masks of classes or dicts of boxes, like its
            `labels`. The figures are then that task's, and there are no `classes`.

    Examples:
        >>> table = slice_metrics([1, 0, 1, 1], [1, 0, 0, 1], by={"camera": ["a", "a", "b", "b"]})
        >>> table.select(["slice", "accuracy"]).to_pylist()
        [{'slice': 'camera=a', 'accuracy': 1.0}, {'slice': 'camera=b', 'accuracy': 0.5}]
    """
    check_count("min_count", min_count, 0)
    check_count("resamples", resamples, 0)
    if task != "classification":
        if metrics is not None:
            raise ValueError(f"`metrics` are for classification. A table of {task} has that task's own.")
        results = _results(predictions, labels, task, class_names, groups)
        own = (
            partitions(named_by, len(results), bins)
            if (named_by := by_name(by))
            else [by_label(results.values("label"), task, class_names)]
        )
        return results_table(results, own, min_count, confidence)
    predicted, true, names = _read_classes(predictions, labels, class_names)
    codes, by = group_codes(groups, len(true)), by_name(by)
    named = name_metrics(metrics)
    scores = _read_probabilities(probabilities, predicted, len(names)) if named else np.empty(0)
    tables = []
    for partition in partitions(by, len(true), bins) if by else [by_class(true, names)]:
        figures = class_figures(predicted, true, len(names), partition, codes, confidence)
        if partition.of_classes:
            overall = class_figures(predicted, true, len(names), everything(len(true)), codes, confidence)
            headline = {name: overall.cells[name][overall.cell_count > 0] for name in figures.macro}
        else:
            headline = _of_class_one(figures) if len(names) == 2 else figures.macro
        estimates = {"accuracy": figures.accuracy, **headline}
        for name, metric in named.items():
            if name in {*FIGURES, "slice", "key", "count", "groups", "small", "classes"}:
                raise ValueError(f"`metrics` must not be named {name!r}, as a built-in column is. Rename it.")
            options: dict[str, Any] = {"confidence": confidence, "resamples": resamples, "seed": seed}
            estimates |= metric_columns(name, metric, scores, true, partition, codes, **options)
        table = slice_table(partition, figures.count, min_count, estimates)
        if codes is not None:
            table = table.add_column(3, "groups", pa.array(figures.units))
        tables.append(table.append_column("classes", _class_lists(figures, names)))
    return pa.concat_tables(tables)


def _results(
    predictions: Any, labels: Any, name: str, class_names: Sequence[str] | None, groups: Any
) -> Results:
    task, count = task_named(name), len(labels)
    check_length("`predictions`", len(predictions), count)
    truth = task.labels(labels, count, "labels")
    predicted = (
        detections(predictions, truth)
        if name == "detection"
        else task.labels(predictions, count, "predictions")
    )
    if name != "detection" and predicted.shape != truth.shape:
        raise ValueError(
            f"`predictions` must have the shape of `labels`, {tuple(truth.shape)}. Of logits, pass their "
            "argmax."
        )
    if name == "segmentation":
        predicted, truth = plain_masks(predicted, truth, class_names is not None)
    highest = max(int(truth.max()), int(predicted.max()), 1) if name == "segmentation" else 0
    classes = highest + 1 if class_names is None else len(class_names)
    size = max(_VALUES_AT_ONCE // truth[0].numel(), 1)
    rows = ledger_from(
        name, *(task.judge(predicted[part], truth[part], classes) for part in chunks(count, size))
    )
    return results_of(with_groups(rows, groups))


def results_table(
    results: Results,
    cuts: Sequence[Partition],
    min_count: int,
    confidence: float = 0.95,
    class_names: Sequence[str] = (),
) -> pa.Table:
    """Return a row per slice, with each of the task's metrics."""
    check_confidence(confidence)
    return pa.concat_tables(
        _of_each_label(results, class_names, min_count, confidence)
        if isinstance(results, MultilabelResults) and one.attributes == (results.label_slices,)
        else slice_table(one, np.bincount(one.codes), min_count, results.estimates(one.codes, confidence))
        for one in cuts
    )


def _of_each_label(
    results: MultilabelResults, names: Sequence[str], min_count: int, confidence: float
) -> pa.Table:
    """Return a row per label, as for the classes of a classifier: its F1 over all samples, and its recall."""
    labels = Partition(("label",), [(name,) for name in distinct_names(names)], np.empty(0), of_classes=True)
    estimates = {
        "f1": results.of_classes("f1", confidence),
        "accuracy": results.of_classes("recall", confidence),
    }
    return slice_table(labels, results.values("pixels/true").sum(0, dtype=int), min_count, estimates)


def slice_table(
    partition: Partition, count: np.ndarray, min_count: int, estimates: Mapping[str, Estimate]
) -> pa.Table:
    """Return the columns that every per-slice table starts with, and those of the estimates."""
    columns = {"slice": partition.titles, "key": partition.keys, "count": count, "small": count < min_count}
    return pa.table(columns | _estimate_columns(estimates))


def worst_slice(table: pa.Table, column: str | None = None) -> dict[str, Any] | None:
    """Return the row with the worst figure, which it also has as `judged`. None if every slice is small.

    A small slice is judged by the better end of its interval: it is the worst only if that is certain enough.

    Args:
        table: That of `slice_metrics`.
        column: The figure; by default the first. Only an error such as `mae` is worst where it is highest.
    """
    column = column or next(name for name in table.column_names if f"{name}_low" in table.column_names)
    sign = METRICS[column].sign if column in METRICS else 1
    better = f"{column}_{'high' if sign > 0 else 'low'}"
    rows = table.select(["slice", "count", "small", column, better]).to_pylist()
    rows = [
        row | {"judged": row[better if row["small"] else column]} for row in rows if row[column] is not None
    ]
    return None if all(row["small"] for row in rows) else min(rows, key=lambda row: sign * row["judged"])


def confusion_matrix(predictions: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Return counts by true class (rows) and predicted class (columns)."""
    cells = (labels * classes + predictions)[predictions != NO_PREDICTION]
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def _estimate_columns(estimates: Mapping[str, Estimate]) -> dict[str, pa.Array]:
    return {
        column: pa.array(values, pa.float64(), from_pandas=True)
        for name, estimate in estimates.items()
        for column, values in estimate.columns(name).items()
    }


def _of_class_one(figures: ClassFigures) -> dict[str, Estimate]:
    chosen = figures.cell_class == 1
    estimates = {}
    for name in figures.macro:
        ends = np.full((3, len(figures.count)), np.nan)
        ends[:, figures.cell_slice[chosen]] = list(figures.cells[name][chosen].columns(name).values())
        estimates[name] = Estimate(*ends)
    return estimates


def _class_lists(figures: ClassFigures, names: Sequence[str]) -> pa.Array:
    fields = {"class": pa.array(names).take(figures.cell_class), "count": pa.array(figures.cell_count)}
    fields |= _estimate_columns(figures.cells)
    offsets = np.searchsorted(figures.cell_slice, np.arange(len(figures.count) + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(list(fields.values()), list(fields)))


def _read_classes(
    predictions: Any, labels: Any, class_names: Sequence[str] | None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    check_length("`predictions`", len(predictions), len(labels))
    class_names = None if class_names is None else list(class_names)
    if not len(labels):
        raise ValueError("`labels` is empty: there are no samples to slice.")
    if any(isinstance(to_numpy(side).flat[0], str) for side in (predictions, labels)):
        both = concatenate([as_column(predictions, "`predictions`"), as_column(labels, "`labels`")])
        if both.null_count:
            raise ValueError("`predictions` and `labels` must not be missing. Leave those samples out.")
        codes, found = encode(both)
        names = list(map(str, as_texts(found)))
        if class_names is not None:
            if unknown := set(names) - set(class_names):
                raise ValueError(f"`class_names` must list every class, but lacks {min(unknown)!r}.")
            codes = np.array([list(class_names).index(name) for name in names])[codes]
        return codes[: len(labels)], codes[len(labels) :], list(names if class_names is None else class_names)
    predicted, true = as_classes(predictions, "predictions").numpy(), as_classes(labels, "labels").numpy()
    count = max(int(predicted.max()), int(true.max()), 1) + 1
    seen = np.flatnonzero(
        np.bincount(true.clip(0), minlength=count) + np.bincount(predicted[predicted >= 0], minlength=count)
    )
    if class_names is None and len(seen) == 2 and seen[1] > 1 and true.min() >= 0:
        raise ValueError(
            f"`labels` and `predictions` have the two classes {seen[0]} and {seen[1]}, and nothing says "
            f"which is the positive one, or whether there are others. Pass `labels == {seen[1]}` and "
            "likewise for the predictions, or name every class from 0 on in `class_names`."
        )
    names = list(map(str, range(count) if class_names is None else class_names))
    if true.min() < 0 or predicted.min() < NO_PREDICTION or count > len(names):
        raise ValueError(
            f"`labels` and `predictions` must lie in 0..{len(names) - 1}, got "
            f"{min(true.min(), predicted.min())} to {count - 1}. Number the classes from 0, and give each a "
            "name in `class_names` or none."
        )
    return predicted, true, names


def _read_probabilities(probabilities: Any, predicted: np.ndarray, classes: int) -> np.ndarray:
    if probabilities is None:
        return (predicted[:, None] == np.arange(classes)).astype(np.float32)
    scores = to_numpy(probabilities)
    check_length("`probabilities`", len(scores), len(predicted))
    scores = scores.reshape(len(scores), -1)
    if (scores < 0).any() or (scores > 1).any():
        raise ValueError("`probabilities` must lie in [0, 1]. Apply a softmax or a sigmoid to logits first.")
    return np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores
