"""Two stored passes side by side, by sample id."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.columns import members
from lightning_xai.records.names import escape
from lightning_xai.records.results.base import Pairing, Results
from lightning_xai.records.results.tasks import results_of
from lightning_xai.records.run import StoredPass


def slice_columns(rows: pa.Table, callback: str) -> list[pa.DictionaryArray]:
    """Return the ledger's columns that say in which slice of a SliceMetrics each sample is."""
    return [ledger.column(rows, name) for name in rows.column_names if name.startswith(f"{callback}/by/")]


@dataclass(frozen=True)
class Comparison:
    """The ledgers of passes `a` and `b` in one order, and how they compare on all samples."""

    a: StoredPass
    b: StoredPass
    rows: pa.Table
    others: pa.Table
    overall: Pairing

    @staticmethod
    def of(a: StoredPass, b: StoredPass) -> "Comparison":
        """Pair two passes.

        Raises:
            SampleMismatch: If they are about other samples.
        """
        rows = a.ledger()
        others = ledger.align(rows, b.ledger(), "the other pass")
        overall = results_of(rows).pair(results_of(others), np.arange(len(rows)))
        return Comparison(a, b, rows, others, overall)

    def by_slice(self) -> list[dict[str, Any]]:
        """Return the whole and then each of the first pass's slices, those where it falls behind first."""
        first, second, lines = results_of(self.rows), results_of(self.others), []
        for callback in self.a.named("SliceMetrics")[:1]:
            table = self.a.table(f"{callback}/{self.a.stage}/table", ["key", "slice"])
            titles = dict(zip(*table.to_pydict().values(), strict=True))
            for column in slice_columns(self.rows, callback):
                slices = zip(column.dictionary.to_pylist(), members(np.asarray(column.indices)), strict=True)
                lines += [_line(titles[key], first, first.pair(second, rows)) for key, rows in slices]
        lines.sort(key=lambda line: np.nan_to_num(first.headline.sign * line["difference"]))
        return [_line("all", first, self.overall), *lines]

    def conditions(self) -> list[dict[str, Any]]:
        """Return each pass's headline under each condition that either has, paired where both have it."""
        answers: dict[str, dict[str, Results]] = defaultdict(dict)
        for side, stored, rows in (("a", self.a, self.rows), ("b", self.b, self.others)):
            for callback in stored.named("Interventions"):
                for condition in stored.table(f"{callback}/{stored.stage}/table")["condition"].to_pylist():
                    name = condition if callback == "interventions" else f"{callback}: {condition}"
                    answers[name][side] = results_of(rows, f"{callback}/{escape(condition)}/")
        metric, lines = results_of(self.rows).headline.name, []
        for name, sides in answers.items():
            line = {"condition": name} | {
                f"{metric}_{s}": sides[s].overall()[0] if s in sides else None for s in "ab"
            }
            figures: tuple[float | None, ...] = (None,) * 4
            if len(sides) == 2:
                figures = (
                    *sides["a"].lead(sides["b"]),
                    sides["a"].pair(sides["b"], np.arange(len(self.rows))).p_value,
                )
            names = "difference", "difference_low", "difference_high", "p_value"
            lines.append(line | dict(zip(names, figures, strict=True)))
        return lines


def _line(title: str, results: Results, paired: Pairing) -> dict[str, Any]:
    return {
        "slice": title,
        "count": sum(paired.table.counts),
        f"{results.headline.name}_a": paired.a,
        f"{results.headline.name}_b": paired.b,
        "difference": paired.a - paired.b,
        "only_a": paired.table.only_a,
        "only_b": paired.table.only_b,
        "both_wrong": paired.table.both_wrong,
        "p_value": paired.p_value,
    }
