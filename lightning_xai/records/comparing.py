"""Two stored passes side by side, by sample id."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes
from lightning_xai.records.names import escape
from lightning_xai.records.pairing import PairedTable, paired_by_slice, paired_errors
from lightning_xai.records.run import StoredPass
from lightning_xai.stats.paired import difference


def slice_columns(rows: pa.Table, callback: str) -> list[pa.DictionaryArray]:
    """Return the ledger's columns that say in which slice of a SliceMetrics each sample is."""
    return [ledger.column(rows, name) for name in rows.column_names if name.startswith(f"{callback}/by/")]


@dataclass(frozen=True)
class Comparison:
    """The ledgers of passes `a` and `b` in one order, and their four-cell table."""

    a: StoredPass
    b: StoredPass
    rows: pa.Table
    others: pa.Table
    overall: PairedTable

    @staticmethod
    def of(a: StoredPass, b: StoredPass) -> "Comparison":
        """Pair two passes.

        Raises:
            SampleMismatch: If they are about other samples.
        """
        rows = a.ledger()
        others = ledger.align(rows, b.ledger(), "the other pass")
        overall = paired_errors(ledger.correct(rows), ledger.correct(others), groups=ledger.groups(rows))
        return Comparison(a, b, rows, others, overall)

    def by_slice(self) -> list[dict[str, Any]]:
        """Return the whole and then each of the first pass's slices, those where it falls behind first."""
        first, second = ledger.correct(self.rows), ledger.correct(self.others)
        groups, lines = group_codes(ledger.groups(self.rows), len(first)), []
        for callback in self.a.named("SliceMetrics")[:1]:
            table = self.a.table(f"{callback}/{self.a.stage}/table", ["key", "slice"])
            titles = dict(zip(*table.to_pydict().values(), strict=True))
            for column in slice_columns(self.rows, callback):
                tables = paired_by_slice(first, second, np.asarray(column.indices), groups)
                keys = column.dictionary.to_pylist()
                lines += [_line(titles[key], paired) for key, paired in zip(keys, tables, strict=True)]
        return [_line("all", self.overall), *sorted(lines, key=lambda line: line["difference"])]

    def conditions(self) -> list[dict[str, Any]]:
        """Return each pass's accuracy under each condition that either has, paired where both have it."""
        answers: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for side, stored, rows in (("a", self.a, self.rows), ("b", self.b, self.others)):
            for callback in stored.named("Interventions"):
                for condition in stored.table(f"{callback}/{stored.stage}/table")["condition"].to_pylist():
                    name = condition if callback == "interventions" else f"{callback}: {condition}"
                    predicted = ledger.values(rows, f"{callback}/{escape(condition)}/prediction")
                    answers[name][side] = predicted == ledger.values(rows, "label")
        groups, lines = group_codes(ledger.groups(self.rows), len(self.rows)), []
        for name, sides in answers.items():
            line = {"condition": name} | {
                f"accuracy_{s}": float(sides[s].mean()) if s in sides else None for s in "ab"
            }
            figures: tuple[float | None, ...] = (None,) * 4
            if len(sides) == 2:
                paired = paired_errors(sides["a"], sides["b"], groups=groups)
                figures = (*difference(sides["a"], sides["b"], groups), paired.p_value)
            lines.append(
                line
                | dict(
                    zip(("difference", "difference_low", "difference_high", "p_value"), figures, strict=True)
                )
            )
        return lines


def _line(title: str, paired: PairedTable) -> dict[str, Any]:
    count = sum(paired.counts)
    return {
        "slice": title,
        "count": count,
        "accuracy_a": (paired.both_right + paired.only_a) / count,
        "accuracy_b": (paired.both_right + paired.only_b) / count,
        "difference": (paired.only_a - paired.only_b) / count,
        "only_a": paired.only_a,
        "only_b": paired.only_b,
        "both_wrong": paired.both_wrong,
        "p_value": paired.p_value,
    }
