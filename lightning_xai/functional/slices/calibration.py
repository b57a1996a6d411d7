"""Whether a model is as often right as it is sure."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torchmetrics.functional.classification import binary_calibration_error

from lightning_xai.functional.slices.metrics import DEFAULT_MIN_COUNT, slice_table
from lightning_xai.functional.slices.partitions import By, by_name, partitions
from lightning_xai.records.columns import check_length, group_codes, to_numpy
from lightning_xai.records.names import check_count
from lightning_xai.records.pairing import as_flags
from lightning_xai.stats.bins import Bins
from lightning_xai.stats.intervals import rates


def calibration_error(confidence: np.ndarray, correct: np.ndarray, n_bins: int) -> float:
    """Return the expected calibration error of the predicted class; NaN if any confidence is."""
    if np.isnan(confidence).any():
        return float("nan")
    return float(
        binary_calibration_error(
            torch.tensor(confidence), torch.tensor(correct).long(), n_bins, validate_args=False
        )
    )


def calibration(
    confidence: Any,
    correct: Any,
    by: By | None = None,
    *,
    n_bins: int = 15,
    bins: Mapping[str, Bins] | None = None,
    groups: Any = None,
    min_count: int = DEFAULT_MIN_COUNT,
) -> pa.Table:
    """Return a row per slice, with its `accuracy` and interval, its mean `confidence`, and its `ece`.

    The expected calibration error is torchmetrics'. Chance alone raises it in a small slice.

    Args:
        confidence: The probability of each prediction.
        correct: Whether each is right.
        by: A value per sample for each attribute's name; booleans serve as a predicate. A tuple of names with
            a tuple of values is a crossing. By default all samples are one slice.
        n_bins: How many bins of confidence to compare in.
        bins: For a numeric attribute, its inner edges or a number of quantile bins.
        groups: A value per sample; samples with the same one are not independent.
        min_count: A slice with fewer samples is marked `small`.

    Examples:
        >>> round(calibration([0.9, 0.9], [True, False])["ece"][0].as_py(), 3)
        0.4
    """
    check_count("n_bins", n_bins)
    sure, right = to_numpy(confidence).astype(float), as_flags(correct, "correct")
    check_length("`confidence`", len(sure), len(right))
    if sure.ndim != 1 or ((sure < 0) | (sure > 1)).any():
        raise ValueError("`confidence` must be one probability per sample: that of the predicted class.")
    codes, tables = group_codes(groups, len(right)), []
    for partition in partitions(by_name(by) or {"all": np.ones(len(right), bool)}, len(right), bins):
        accuracy = rates(right, partition.codes, len(partition.values), codes)
        table = slice_table(partition, np.bincount(partition.codes), min_count, {"accuracy": accuracy})
        members = partition.members()
        table = table.append_column("confidence", [[sure[rows].mean() for rows in members]])
        tables.append(
            table.append_column(
                "ece", [[calibration_error(sure[rows], right[rows], n_bins) for rows in members]]
            )
        )
    return pa.concat_tables(tables)


def reliability(
    confidence: np.ndarray, correct: np.ndarray, count: int = 10
) -> tuple[list[float], list[float]]:
    """Return the mean confidence and the accuracy in bins of equally many samples."""
    order = np.argsort(confidence, kind="stable")[: np.count_nonzero(~np.isnan(confidence))]
    parts = [rows for rows in np.array_split(order, count) if len(rows)]
    return [float(confidence[rows].mean()) for rows in parts], [float(correct[rows].mean()) for rows in parts]
