"""The ledger: one row per sample of one pass."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.records.columns import concatenate, group_codes, positions_in, repeated, to_numpy
from lightning_xai.stats.sameness import unproven

CORE_COLUMNS = ("id", "label", "prediction", "confidence", "loss", "fingerprint", "group")
PAIRING_COLUMNS = ("id", "label", "prediction", "fingerprint")
SAMPLES, NAMED = b"lightning_xai.samples", b"lightning_xai.named"  # keys of a ledger's metadata
TASK, TOLERANCE = b"lightning_xai.task", b"lightning_xai.tolerance"
CLASSIFICATION = "classification"
TASK_COLUMNS = ("residual", "correct")  # of other tasks, which also have some of these groups of columns:
_TASK_GROUPS = ("outputs", "map", "pixels", "borders", "regions", "confusions", "boxes", "objects", "counts")
IGNORED_LABEL = -100  # as in torch's losses
NO_PREDICTION = -1  # of a sample whose outputs are NaN
NOTHING = -2  # the label or the prediction of a sample that has no class at all, such as an empty image
_BATCHES_PER_CHUNK, _BATCHES_PER_MOVE = 4, 1024  # small arrays that linger would split up the heap
_ROWS_PER_CHUNK = 4096


class LedgerBuilder:
    """Collects rows batch by batch, in memory that does not depend on the batch size."""

    def __init__(self) -> None:
        self._chunks: dict[str, list[pa.Array]] = defaultdict(list)
        self._waiting: dict[str, list[Any]] = defaultdict(list)

    def append(self, columns: Mapping[str, Any]) -> None:
        """Add a batch. A matrix becomes a column of fixed-size lists."""
        for name, values in columns.items():
            if getattr(values, "is_cpu", True):
                self._waiting[name].append(
                    values if isinstance(values, pa.Array) else _as_arrow(np.array(to_numpy(values)))
                )
            else:  # reading it now would make the host wait for the device
                self._waiting[name].append(values.detach().clone())
            own = self._waiting[name]
            if len(own) >= (_BATCHES_PER_CHUNK if isinstance(own[-1], pa.Array) else _BATCHES_PER_MOVE):
                self._settle(name)

    def _settle(self, name: str) -> None:
        parts = self._waiting[name]
        if parts and not any(isinstance(part, pa.Array) for part in parts):
            whole, start = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:]), 0
            for part in parts:
                whole[start : (start := start + len(part))] = part
            parts = [whole]
        arrays = [part if isinstance(part, pa.Array) else _as_arrow(to_numpy(part)) for part in parts]
        chunks = self._chunks[name]
        if arrays and chunks and len(chunks[-1]) < _ROWS_PER_CHUNK:
            arrays.insert(0, chunks.pop())
        chunks += [concatenate(arrays)] if arrays else []
        self._waiting[name] = []

    def build(self) -> pa.Table:
        """Return the rows so far."""
        for name in self._waiting:
            self._settle(name)
        return pa.table({name: concatenate(self._chunks[name]) for name in self._waiting})


def _as_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[1])


def stack(parts: Sequence[pa.Table]) -> pa.Table:
    """Join the ledgers of several ranks."""
    return pa.table({name: concatenate([column(p, name) for p in parts]) for name in parts[0].column_names})


def with_columns(ledger: pa.Table, columns: Mapping[str, Mapping[str, Any]]) -> pa.Table:
    """Return a ledger with further columns, by their callback and their name. None removes a column."""
    named = dict(zip(ledger.column_names, ledger.columns, strict=True))
    named |= {f"{owner}/{name}": values for owner, own in columns.items() for name, values in own.items()}
    return pa.table(
        {name: values for name, values in named.items() if values is not None},
        metadata=ledger.schema.metadata,
    )


def column(ledger: pa.Table, name: str) -> pa.Array:
    """Return a column as one Arrow array."""
    return ledger[name].combine_chunks()


def values(ledger: pa.Table, name: str) -> np.ndarray:
    """Return a column as a NumPy array; a column of fixed-size lists gives a matrix."""
    array = column(ledger, name)
    if pa.types.is_fixed_size_list(array.type):
        return np.asarray(array.flatten()).reshape(len(array), -1)
    return np.asarray(array)


def lists(values: np.ndarray, counts: Sequence[int] | np.ndarray) -> pa.Array:
    """Return a column with so many of the values in each row."""
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(counts)).astype(np.int32), pa.array(values))


def entries(ledger: pa.Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return all values of a column of lists, and the row of each."""
    array = column(ledger, name)
    return np.asarray(array.flatten()), np.repeat(np.arange(len(array)), np.asarray(array.value_lengths()))


def task(ledger: pa.Table) -> str:
    """Return the name of its task."""
    return str((ledger.schema.metadata or {}).get(TASK, CLASSIFICATION.encode()).decode())


def tolerance(ledger: pa.Table) -> float:
    """Return the `loss` up to which a sample counts as right. A classifier's ledger has none."""
    return float(ledger.schema.metadata[TOLERANCE])


def own_columns(ledger: pa.Table) -> list[str]:
    """Return the names of the columns that are neither attributes nor a callback's."""
    further = task(ledger) != CLASSIFICATION
    return [
        name
        for name in ledger.column_names
        if name in CORE_COLUMNS
        or (further and (name in TASK_COLUMNS or ("/" in name and name.split("/")[0] in _TASK_GROUPS)))
    ]


def measured_by(ledger: pa.Table, callback: str) -> np.ndarray:
    """Return the rows that a callback has measured: all, or the subset in which its columns are not null."""
    own = [ledger[name] for name in ledger.column_names if name.startswith(f"{callback}/")]
    return np.flatnonzero(np.any([one.is_valid() for one in own], 0)) if own else np.arange(len(ledger))


def without_labels(ledger: pa.Table) -> pa.Table:
    """Return a ledger in which all is null that the predictions have given as stand-ins for labels."""
    for name in {"label", "loss", "correct", "pixels/true", "pixels/intersection", "pixels/right"} & set(
        ledger.column_names
    ):
        ledger = ledger.set_column(
            ledger.column_names.index(name), name, pa.nulls(len(ledger), ledger[name].type)
        )
    return ledger


def has_labels(ledger: pa.Table) -> bool:
    """Tell whether its samples have labels."""
    return "label" not in ledger.column_names or not ledger["label"].null_count


def check_labelled(ledger: pa.Table) -> None:
    """Raise `ValueError` unless they have."""
    if not has_labels(ledger):
        raise ValueError("This pass has no labels, so no prediction is right or wrong.")


def correct(ledger: pa.Table) -> np.ndarray:
    """Return which samples were predicted right, or within the tolerance."""
    check_labelled(ledger)
    if task(ledger) != CLASSIFICATION:
        return values(ledger, "correct")
    return np.asarray(values(ledger, "prediction") == values(ledger, "label"))


def groups(ledger: pa.Table) -> pa.Array | None:
    """Return the samples' groups, where the pass had any."""
    return column(ledger, "group") if "group" in ledger.column_names else None


def with_groups(ledger: pa.Table, given: Any) -> pa.Table:
    """Return a ledger with the user's `groups`, if there are any."""
    codes = group_codes(given, len(ledger))
    return ledger if codes is None else ledger.append_column("group", pa.array(codes))


class SampleMismatch(ValueError):
    """Two sets of predictions that were to be paired are not about the same samples."""


def match_ids(ids: pa.Array, others: pa.Array, other_name: str) -> np.ndarray:
    """Return the order of `others` that lines it up with `ids`; both must hold the same ids, once each."""
    same = ids.equals(others)
    for side in (ids,) if same else (ids, others):
        if twice := repeated(side):
            raise SampleMismatch(f"Ids must be unique to pair samples, but {twice[0]!r} occurs twice.")
    if same:
        return np.arange(len(ids))
    order = positions_in(ids, others)
    lone = ids.filter(order < 0) if (order < 0).any() else others.filter(positions_in(others, ids) < 0)
    if len(lone):
        shared = int((order >= 0).sum())
        raise SampleMismatch(
            f"The samples do not match those of {other_name}: {len(ids) - shared} of {len(ids)} ids are only "
            f"here and {len(others) - shared} of {len(others)} only there, such as {lone[0].as_py()!r}. "
            "Evaluate the same samples on both sides. If the loader shuffles or streams, name them with "
            "Recorder(ids=...), and do not combine shuffling with limit_val_batches."
        )
    return order


def align(ledger: pa.Table, other: pa.Table, other_name: str) -> pa.Table:
    """Return `other` in the row order of `ledger`, having checked that it is about the same samples."""
    check_labelled(ledger)
    check_labelled(other)
    if task(ledger) != task(other):
        raise SampleMismatch(f"This pass is of {task(ledger)}, and {other_name} is of {task(other)}.")
    other = other.take(match_ids(column(ledger, "id"), column(other, "id"), other_name))
    labels, theirs = values(ledger, "label"), values(other, "label")
    rounding = 0.01 * (np.abs(labels) + labels.std()) if labels.dtype.kind == "f" else 0  # as in 16 bits
    differing = np.flatnonzero(np.abs(labels - theirs) > rounding)
    if len(differing):
        raise SampleMismatch(
            f"The samples do not match those of {other_name}: {len(differing)} ids have another label there, "
            f"such as {ledger['id'][differing[0]].as_py()!r}. Evaluate the same data on both sides, and name "
            "the samples with Recorder(ids=...) if their order can change."
        )
    if len(doubtful := unproven_rows(ledger, other)):
        raise SampleMismatch(
            f"The samples do not match those of {other_name}: {len(doubtful)} of {len(ledger)} have the same "
            f"position and label there but other inputs, such as {ledger['id'][doubtful[0]].as_py()!r}. "
            "Evaluate the same data on both sides. If only the preprocessing differs, name the samples with "
            "Recorder(ids=...), by something other than their position."
        )
    return other


def unproven_rows(ledger: pa.Table, other: pa.Table) -> np.ndarray:
    """Return the rows of two ledgers with the same ids that may yet be of other samples.

    One loader has the same samples in each pass, and names tell samples apart. Positions do not.
    """
    mine, theirs = (one.schema.metadata or {} for one in (ledger, other))
    one_loader = mine.get(SAMPLES) and mine.get(SAMPLES) == theirs.get(SAMPLES)
    comparable = all("fingerprint" in one.column_names for one in (ledger, other))
    if one_loader or (mine.get(NAMED) and theirs.get(NAMED)) or not comparable or not len(ledger):
        return np.zeros(0, int)
    first, second = (values(one, "fingerprint").astype(float) for one in (ledger, other))
    return unproven(first, second, strata(values(ledger, "label")))


def strata(labels: np.ndarray) -> np.ndarray:
    """Return the kinds of samples that labels tell apart: their classes, or for quantities just one."""
    return np.zeros(len(labels), np.int64) if labels.dtype.kind == "f" else labels


def in_common(ledger: pa.Table, other: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return the rows of the ids that two ledgers both have, in one order."""
    places = positions_in(column(ledger, "id"), column(other, "id"))
    return ledger.filter(places >= 0), other.take(places[places >= 0])


def share_samples(ledger: pa.Table, other: pa.Table) -> bool:
    """Tell whether the ids that two ledgers have in common are of the same samples."""
    return not len(unproven_rows(*in_common(ledger, other)))
