"""The results of each task, by its name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.results.base import Results
from lightning_xai.records.results.classification import ClassificationResults
from lightning_xai.records.results.detection import DetectionResults
from lightning_xai.records.results.regression import RegressionResults
from lightning_xai.records.results.segmentation import MultilabelResults, SegmentationResults

RESULTS: dict[str, type[Results]] = {
    kind.task: kind
    for kind in (
        ClassificationResults,
        RegressionResults,
        SegmentationResults,
        DetectionResults,
        MultilabelResults,
    )
}

METRICS = {metric.name: metric for kind in RESULTS.values() for metric in kind.metrics}


def results_of(rows: pa.Table, prefix: str = "") -> Results:
    """Return a ledger's predictions, or those whose columns begin with `prefix`."""
    return RESULTS[ledger.task(rows)](rows, prefix)


def with_task(rows: pa.Table, task: str, tolerance: float | None = None) -> pa.Table:
    """Return a ledger that knows its task, and so which of its samples are right."""
    if "id" not in rows.column_names:
        rows = rows.add_column(0, "id", pa.array(np.arange(len(rows))))
    if task == ledger.CLASSIFICATION:
        return rows
    tolerance = RESULTS[task].usual_tolerance(rows) if tolerance is None else tolerance
    rows = rows.add_column(
        rows.column_names.index("loss") + 1, "correct", pa.array(ledger.values(rows, "loss") <= tolerance)
    )
    return rows.replace_schema_metadata(
        {**(rows.schema.metadata or {}), ledger.TASK: task, ledger.TOLERANCE: repr(tolerance)}
    )


def ledger_from(task: str, *batches: Mapping[str, Any]) -> pa.Table:
    """Return a ledger of the columns of some batches, outside a Trainer."""
    builder = ledger.LedgerBuilder()
    for columns in batches:
        builder.append(columns)
    return with_task(builder.build(), task)


def results_from(task: str, *batches: Mapping[str, Any]) -> Results:
    """Return the results in such a ledger."""
    return results_of(ledger_from(task, *batches))
