"""The samples behind a scalar, for a test of whether it has changed by more than luck."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.comparing import slice_columns
from lightning_xai.records.results.base import Results
from lightning_xai.records.results.tasks import RESULTS, results_of
from lightning_xai.records.run import StoredPass

TESTABLE = (
    "loss",
    *(metric.name for kind in RESULTS.values() for metric in kind.metrics),
    *(f"worst_{kind.metrics[0].name}" for kind in RESULTS.values()),
)
ATTACKS = ("FGSM", "PGD", "StrongAttack")


@dataclass(frozen=True)
class Measure:
    """One metric of some predictions, over the rows that `members` returns."""

    results: Results
    metric: str
    members: Callable[[], np.ndarray]


def measures(stored: StoredPass, rows: pa.Table, scalar: str) -> dict[str, Measure]:
    """Return what a scalar measures. For the worst of several, it returns each of these, by its own name.

    Args:
        stored: The pass that has the scalar.
        rows: Its ledger, in any order.
        scalar: The full name.
    """
    callback, stage, name = scalar.split("/", 2)
    kind, (place, _, metric) = RESULTS[ledger.task(rows)], name.rpartition("/")
    worst = name == f"worst_{kind.metrics[0].name}"
    metric = metric.removeprefix("worst_") if worst else metric
    known = [one.name for one in kind.metrics] + ["loss"] * (name == "loss")
    found = {
        "/".join(filter(None, (callback, stage, own, metric))): Measure(results, metric, members)
        for own, results, members, among_worst in (_all(stored, rows, callback) if metric in known else ())
        if (among_worst if worst else own == place)
    }
    if not found:
        raise ValueError(f"`alpha` needs a metric of samples, such as an accuracy; {scalar} is none.")
    return found


def _all(
    stored: StoredPass, rows: pa.Table, callback: str
) -> Iterator[tuple[str, Results, Callable[[], np.ndarray], bool]]:
    kind, results, everyone = stored.callbacks.get(callback), results_of(rows), partial(np.arange, len(rows))
    pieces = [name.split("/") for name in rows.column_names if name.startswith(f"{callback}/")]
    changes = [one[1] for one in pieces if one[2:] in (["prediction"], ["correct"]) and one[1] != "by"]
    for change in dict.fromkeys(changes) if kind in ("Interventions", *ATTACKS) else ():
        results = results_of(rows, f"{callback}/{change}/")  # the largest epsilon comes last
        yield change, results, everyone, kind == "Interventions"
    if kind in ("Recorder", *ATTACKS):
        yield "", results, everyone, False
    for column in slice_columns(rows, callback):
        codes = np.asarray(column.indices)
        for code, key in enumerate(column.dictionary.to_pylist()):
            yield key, results, partial(_rows_with, codes, code), True


def _rows_with(codes: np.ndarray, code: int) -> np.ndarray:
    return np.flatnonzero(codes == code)
