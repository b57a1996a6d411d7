"""The samples behind a scalar, for a test of whether it has changed by more than luck."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.comparing import slice_columns
from lightning_xai.records.run import StoredPass

TESTABLE = ("accuracy", "worst_accuracy", "loss")
_ATTACKS = ("FGSM", "PGD")


def measures(stored: StoredPass, rows: pa.Table, scalar: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each sample's value, and which samples count, for a scalar that is their mean.

    For the worst of several means, it returns each of these. They are named as their own scalars are.

    Args:
        stored: The pass that has the scalar.
        rows: Its ledger, in any order.
        scalar: The full name.
    """
    callback, stage, name = scalar.split("/", 2)
    found = {
        f"{callback}/{stage}/{own}": (values, members())
        for own, values, members, among_worst in _all(stored, rows, callback)
        if own == name or (among_worst and name == "worst_accuracy")
    }
    if not found:
        raise ValueError(
            f"`alpha` needs a scalar that is a mean over samples, such as an accuracy; {scalar} is none."
        )
    return found


def _all(
    stored: StoredPass, rows: pa.Table, callback: str
) -> Iterator[tuple[str, np.ndarray, Callable[[], np.ndarray], bool]]:
    kind, right, labels = stored.callbacks.get(callback), ledger.correct(rows), ledger.values(rows, "label")
    everyone = partial(np.arange, len(rows))
    own = {
        name.removeprefix(f"{callback}/"): name
        for name in rows.column_names
        if name.startswith(f"{callback}/")
    }
    if kind == "Recorder":
        yield "accuracy", right, everyone, False
        yield "loss", ledger.values(rows, "loss"), everyone, False
    for short, name in own.items():
        if kind == "Interventions" and short.endswith("/prediction"):
            yield (
                short.replace("/prediction", "/accuracy"),
                ledger.values(rows, name) == labels,
                everyone,
                True,
            )
        elif kind in _ATTACKS and short.endswith("/correct"):  # the largest epsilon comes last
            right = ledger.values(rows, name)
            yield short.replace("/correct", "/accuracy"), right, everyone, False
    if kind in _ATTACKS:
        yield "accuracy", right, everyone, False
    for column in slice_columns(rows, callback):
        codes = np.asarray(column.indices)
        for code, key in enumerate(column.dictionary.to_pylist()):
            yield f"{key}/accuracy", right, partial(_rows_with, codes, code), True


def _rows_with(codes: np.ndarray, code: int) -> np.ndarray:
    return np.flatnonzero(codes == code)
