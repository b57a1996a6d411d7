"""The samples behind a gated scalar: whether a baseline has the same ones, and whether they are few."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_xai.records import ledger
from lightning_xai.records.run import StoredPass


def check_same_samples(own: Mapping[str, StoredPass], baseline: Mapping[str, StoredPass]) -> None:
    """Raise `SampleMismatch` if a stage has other samples than its baseline.

    The inputs may differ, as they do for another image size, and so may the order. So we compare the number
    of samples, their names if the user has given any, and the number in each class.
    """
    for stage in own.keys() & baseline.keys() - {"train"}:
        ours, theirs = (side[stage].ledger(["id", "label"]) for side in (own, baseline))
        difference = ""
        if len(ours) != len(theirs):
            difference = f"{len(theirs):,} samples in {stage}, and this run has {len(ours):,}"
        elif all((rows.schema.metadata or {}).get(ledger.NAMED) for rows in (ours, theirs)):
            names = [set(map(str, rows["id"].to_pylist())) for rows in (ours, theirs)]
            difference = f"other ids in {stage}" * (names[0] != names[1])
        elif own[stage].task == baseline[stage].task == ledger.CLASSIFICATION:
            first, second = (np.sort(ledger.values(rows, "label")) for rows in (ours, theirs))
            difference = f"other labels in {stage}" * (not np.array_equal(first, second))
        if difference:
            raise ledger.SampleMismatch(
                f"its baseline has {difference}. Evaluate both on the same samples, with the same "
                "`limit_val_batches`."
            )


class SmallSlices:
    """Looks up the slices that a callback has marked as small, and reads each table once."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}

    def interval(self, stored: StoredPass, scalar: str) -> tuple[float, float] | None:
        """Return the interval of a scalar such as `slices/val/label=3/f1`, if its slice is small."""
        callback, stage, *parts = scalar.split("/")
        # A NaN that comes from the model's outputs is no matter of a slice's size.
        has_nans = any(value for name, value in stored.scalars.items() if name.endswith("/nan_rate"))
        if len(parts) != 2 or has_nans or (name := f"{callback}/{stage}/table") not in stored.tables:
            return None
        if (stored.location, name) not in self._rows:
            rows = stored.table(name).to_pylist()
            self._rows[stored.location, name] = {row["key"]: row for row in rows if row.get("small")}
        if (row := self._rows[stored.location, name].get(parts[0])) is None:
            return None
        ends = (row.get(f"{parts[1]}_{end}") for end in ("low", "high"))
        low, high = (stored.scalars[scalar] if end is None or math.isnan(end) else end for end in ends)
        return low, high
