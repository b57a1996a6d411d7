"""How much a binary model finds at a precision that one can afford, overall and per slice."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.functional.slices.metrics import DEFAULT_MIN_COUNT
from lightning_xai.functional.slices.partitions import By, by_name, partitions
from lightning_xai.records.columns import check_length, to_numpy
from lightning_xai.records.pairing import as_flags
from lightning_xai.stats.bins import Bins
from lightning_xai.stats.thresholds import Sweep

Sweeps = Mapping[tuple[str, str], Sweep]  # by a slice's name and its piece of a scalar name
ALL = ("all", "")


def check_precision(precision: float) -> None:
    """Raise `ValueError` unless it is one."""
    if not 0 < precision <= 1:
        raise ValueError(f"`precision` must lie between 0 and 1, such as 0.9; got {precision!r}.")


def sweeps(
    scores: np.ndarray, positive: np.ndarray, by: By | None, bins: Mapping[str, Bins] | None = None
) -> Sweeps:
    """Return the sweep of all samples, and of each slice."""
    found = {ALL: Sweep.of(scores, positive)}
    for one in partitions(by, len(scores), bins) if by else ():
        for title, key, rows in zip(one.titles, one.keys, one.members(), strict=True):
            found[title, key] = Sweep.of(scores[rows], positive[rows])
    return found


def summary(found: Sweeps, precision: float, min_count: int) -> pa.Table:
    """Return the table of `precision_recall`."""
    shared, rows = found[ALL].threshold_for(precision) if ALL in found else None, []
    for (title, key), sweep in found.items():
        own = sweep.threshold_for(precision)
        row = {"slice": title, "key": key, "positives": sweep.positives, "small": sweep.positives < min_count}
        row |= {
            "average_precision": sweep.average_precision,
            "recall_at_precision": sweep.at(own)[1],
            "threshold": own,
        }
        if shared is not None:
            row |= dict(zip(("shared_precision", "shared_recall"), sweep.at(shared), strict=True))
        rows.append(row)
    return pa.Table.from_pylist(rows)


def precision_recall(
    scores: Any,
    labels: Any,
    by: By | None = None,
    *,
    precision: float = 0.9,
    bins: Mapping[str, Bins] | None = None,
    min_count: int = DEFAULT_MIN_COUNT,
) -> pa.Table:
    """Return a row for all samples, and one per slice.

    `recall_at_precision` is the highest recall at any threshold whose precision is at least `precision`, and
    `threshold` is that one: infinite if there is none. `shared_precision` and `shared_recall` are the slice's
    at the threshold of all samples, which is the one that would be deployed.

    Args:
        scores: A probability or a logit of the positive class per sample.
        labels: 0 or 1, or flags.
        by: A value per sample for each attribute's name; booleans serve as a predicate. A tuple of names with
            a tuple of values is a crossing. By default the slices are the true classes.
        precision: The least that is of use.
        bins: For a numeric attribute, its inner edges or a number of quantile bins.
        min_count: A slice with fewer positives is marked as small.

    Examples:
        >>> precision_recall([0.9, 0.8, 0.7, 0.1], [1, 0, 1, 0])["recall_at_precision"].to_pylist()
        [0.5]
    """
    check_precision(precision)
    values, positive = to_numpy(scores).astype(float), as_flags(labels, "labels")
    if values.size != len(values):
        raise ValueError(
            f"`scores` must be one per sample, got shape {values.shape}. Pass the positive class's."
        )
    check_length("`scores`", len(values), len(positive))
    return summary(sweeps(values.reshape(-1), positive, by_name(by), bins), precision, min_count)
