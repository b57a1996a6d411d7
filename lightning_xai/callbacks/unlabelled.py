"""What the Recorder shows of samples that have no labels."""

from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.callbacks.galleries import GALLERY_SIZE, gallery
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.records import ledger
from lightning_xai.records.report import Report, Table


def offer(name: str, batch: Batch, current: Pass) -> dict[str, Any]:
    """Keep the samples on which the model is least sure."""
    if current.classifies:
        current.reservoir(f"{name}/unsure", GALLERY_SIZE, use="show").offer(
            batch, priority=batch.results.confidence
        )
    return {}


def report(name: str, current: Pass) -> Report:
    """Return how often each class is predicted, and how surely."""
    count = len(current.ledger)
    found = Report({"count": float(count)}, {"summary": f"{count:,} samples without labels."})
    if not current.classifies:
        return found
    sure = ledger.values(current.ledger, "confidence").astype(float)
    classes, codes, counts = np.unique(
        ledger.values(current.ledger, "prediction"), return_inverse=True, return_counts=True
    )
    found.scalars["confidence"] = float(sure.mean())
    found.findings["summary"] += f" The mean confidence is {sure.mean():.1%}."
    columns = {"prediction": list(map(current.class_name, classes)), "count": counts, "share": counts / count}
    table = pa.table(columns | {"confidence": np.bincount(codes, sure) / counts})
    found.tables["predictions"] = Table(
        "The most frequent predictions first.", table.sort_by([("count", "descending")])
    )
    shown = gallery(
        current,
        current.kept(f"{name}/unsure"),
        "least_sure",
        "The least sure predictions",
        "The lowest confidence first.",
    )
    found.include(shown)
    found.keep_figures()
    return found
