"""Accuracy, precision, recall, F1 and class shares of every slice of a partition at once."""

from dataclasses import dataclass

import numpy as np

from lightning_xai.functional.slices.partitions import Partition
from lightning_xai.stats.intervals import Estimate, Units, distinct, find_units


@dataclass(frozen=True)
class ClassFigures:
    """The figures of each slice, and of each cell: a class that a slice holds or predicts.

    Attributes:
        count: Samples per slice.
        units: Groups per slice, or samples where there are no groups.
        accuracy: Per slice.
        macro: Precision, recall and F1 per slice, as means over the classes for which they are defined.
        cell_slice: Each cell's slice, ascending.
        cell_class: Each cell's class.
        cell_count: The samples of each cell's class in its slice.
        cells: Share, precision, recall and F1 per cell.
    """

    count: np.ndarray
    units: np.ndarray
    accuracy: Estimate
    macro: dict[str, Estimate]
    cell_slice: np.ndarray
    cell_class: np.ndarray
    cell_count: np.ndarray
    cells: dict[str, Estimate]


def class_figures(
    predictions: np.ndarray,
    labels: np.ndarray,
    classes: int,
    partition: Partition,
    groups: np.ndarray | None,
    confidence: float,
) -> ClassFigures:
    """Compute all figures from one count of the rows. A prediction of -1 is wrong and names no class."""
    slices = len(partition.values)
    pairs = labels * (classes + 1) + predictions + 1
    units, unit, pair, count = find_units(partition.codes, slices, pairs, groups, confidence)
    label, prediction = pair // (classes + 1), pair % (classes + 1) - 1
    right, size = count * (label == prediction), np.bincount(unit, count)
    accuracy, _ = units.ratios(np.arange(len(size)), units.slice, slices, np.bincount(unit, right), size)

    # One entry per unit and class, with its true positives, its samples and its predictions.
    named = prediction >= 0
    keys = np.concatenate([unit * classes + label, (unit * classes + prediction)[named]])
    entries, entry = distinct(keys, len(size) * classes)
    hits, actual = (np.bincount(entry[: len(unit)], weights, len(entries)) for weights in (right, count))
    predicted = np.bincount(entry[len(unit) :], count[named], len(entries))
    owner = entries // classes
    cells, cell = distinct(units.slice[owner] * classes + entries % classes, slices * classes)
    cell_slice = cells // classes
    cell_count = np.bincount(cell, units.copies[owner] * actual)

    figures, macro = {"share": _shares(units, size, owner, cell, cell_slice, cell_count, actual)}, {}
    for name, bottom in (("precision", predicted), ("recall", actual), ("f1", (actual + predicted) / 2)):
        figures[name], change = units.ratios(owner, cell, len(cells), hits, bottom)
        macro[name] = _mean_over_classes(units, size, figures[name].value, cell_slice, owner, change)
    counts = (values.round().astype(np.int64) for values in (units.per_slice(size), units.per_slice()))
    return ClassFigures(
        next(counts),
        next(counts),
        accuracy,
        macro,
        cell_slice,
        cells % classes,
        cell_count.astype(np.int64),
        figures,
    )


def _mean_over_classes(
    units: Units,
    size: np.ndarray,
    values: np.ndarray,
    cell_slice: np.ndarray,
    owner: np.ndarray,
    change: np.ndarray,
) -> Estimate:
    defined = np.bincount(cell_slice, ~np.isnan(values), units.slices)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.bincount(cell_slice, np.nan_to_num(values), units.slices) / defined
        squares = units.per_slice(np.bincount(owner, change, len(size)) ** 2) / defined**2
    return units.estimate(mean, units.per_slice(size), squares, units.per_slice())


def _shares(
    units: Units,
    size: np.ndarray,
    owner: np.ndarray,
    cell: np.ndarray,
    cell_slice: np.ndarray,
    cell_count: np.ndarray,
    actual: np.ndarray,
) -> Estimate:
    total = units.per_slice(size)
    share, squares = cell_count / total[cell_slice], None
    if units.grouped:
        # Deleting a group changes the share of every class, also of those that it lacks and has no entry for.
        rest = np.maximum(total[units.slice] - size, 1)
        if_absent = share[cell] * (size / rest)[owner]
        squares = share**2 * units.per_slice((size / rest) ** 2)[cell_slice]
        squares += np.bincount(cell, (if_absent - actual / rest[owner]) ** 2 - if_absent**2)
    return units.estimate(share, total[cell_slice], squares, units.per_slice()[cell_slice])
