"""The audit's scalars, findings and tables."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from lightning_xai.callbacks.discovery.audit.training_set import TrainingSet
from lightning_xai.engine.passes import Pass
from lightning_xai.functional.discovery.duplicates import Pairs
from lightning_xai.records import ledger
from lightning_xai.records.report import ALARM, Report, Table
from lightning_xai.records.run import TRAINING
from lightning_xai.stats.intervals import rate

_ALARMING_SHARE, _ALARMING_EXACT = 0.01, 3
_NEIGHBOURS, _VALUES_AT_ONCE = 5, 2**24


def _names(classes: np.ndarray, class_names: Sequence[str]) -> pa.Array:
    return pa.array(class_names, pa.string()).take(classes)


def training_ledger(known: TrainingSet, name: str) -> pa.Table:
    """Return a row per training sample, in the order of the ids. Its figures are means over the epochs."""
    own, margins = known.samples, known.samples.mean("margin")
    labels, rivals = (own.columns[key].astype(np.int64) for key in ("label", "rival"))
    columns = {"id": own.ids, "label": labels, "prediction": np.where(margins < 0, rivals, labels)}
    columns |= {key: own.mean(key) for key in ("confidence", "loss")}
    suspect = np.isin(np.arange(len(labels)), known.suspects.rows)
    further = {"margin": margins, "times_seen": own.columns["seen"], "suspect": suspect}
    return pa.table(columns | {f"{name}/{key}": values for key, values in further.items()}).sort_by("id")


def label_report(known: TrainingSet, class_names: Sequence[str]) -> Report:
    """Return the samples whose labels are in doubt."""
    own, rows = known.samples, known.suspects.rows
    share = len(rows) / len(own.ids)
    report = Report({"suspect_rate": share})
    report.findings["summary"] = (
        f"The model has trained on {len(own.ids):,} samples, and doubts {share:.1%} of their labels."
    )
    if len(rows) and not known.suspects.clear:
        report.findings["summary"] += " Its own errors can explain that."
    if known.suspects.clear:
        report.findings[f"{ALARM}wrong_labels"] = (
            f"About {len(rows):,} training labels ({share:.1%}) look wrong: the model disagrees with "
            "them, even where it is surest. functional.suspect_labels(log_dir, 'train') "
            "lists them."
        )
    table = {
        "id": own.ids.take(rows),
        "label": _names(own.columns["label"][rows], class_names),
        "likely_label": _names(own.columns["rival"][rows], class_names),
        "margin": own.mean("margin")[rows],
    }
    caption = (
        "The most doubtful first. Margin is the label's logit less the highest other, as a mean over the "
        "epochs."
    )
    report.tables["wrong_labels"] = Table(caption, pa.table(table))
    return report


def _twins(
    known: TrainingSet, pairs: Pairs, stage: str, ids: pa.Array, labels: np.ndarray, names: Sequence[str]
) -> pa.Table:
    """Return the table of `find_duplicates`, conflicts first.

    `ids` and `labels` are those of `pairs.rows`.
    """
    twins = known.duplicates.copies.ids.take(pairs.twins)
    theirs = known.samples.columns["label"][known.rows_of(twins)]
    table = {
        "stage": pa.repeat(stage, len(ids)),
        "id": ids,
        "twin_stage": pa.repeat(TRAINING, len(ids)),
        "twin_id": twins,
        "exact": pairs.exact,
        "label": _names(labels, names),
        "twin_label": _names(theirs, names),
        "conflict": labels != theirs,
    }
    return pa.table(table).sort_by([("conflict", "descending"), ("exact", "descending")])


def _low(count: int, among: int) -> float:
    return rate(np.arange(among) < count, None)[1]


def duplicate_report(known: TrainingSet, class_names: Sequence[str]) -> Report:
    """Return the copies within the training set."""
    pairs, count = known.duplicates.within, len(known.copies.ids)
    ids = known.duplicates.copies.ids.take(pairs.rows)
    labels = known.samples.columns["label"][known.rows_of(ids)]
    table = _twins(known, pairs, TRAINING, ids, labels, class_names)
    conflicts = int(ledger.values(table, "conflict").sum())
    report = Report({"duplicate_rate": len(ids) / count, "conflict_rate": conflicts / count})
    report.tables["duplicates"] = Table("The training samples that are copies of an earlier one.", table)
    if len(ids):
        alarming = _low(int((~pairs.common).sum()), count) > _ALARMING_SHARE
        report.findings[f"{ALARM * alarming}duplicates"] = (
            f"{len(ids):,} training samples ({len(ids) / count:.1%}) are copies of another: "
            f"{pairs.exact.sum():,} exact, and {conflicts:,} with another label. "
            "functional.find_duplicates(log_dir) lists them."
        )
    return _unless_blind(report, known)


def _unless_blind(report: Report, known: TrainingSet) -> Report:
    """Rates that may be too low must pass no gate. What has been found still stands."""
    if known.blind_spot:
        report.scalars = dict.fromkeys(report.scalars, math.nan)
        report.findings["blind_spot"] = f"The rate of copies is unknown. {known.blind_spot}"
    return report


def leak_report(known: TrainingSet, pairs: Pairs, current: Pass) -> Report:
    """Return a pass's samples that have a twin in the training set, and its accuracy without them."""
    rows, right = current.ledger, ledger.correct(current.ledger)
    leaked, ids = np.isin(np.arange(len(rows)), pairs.rows), ledger.column(rows, "id").take(pairs.rows)
    table = _twins(
        known, pairs, current.stage, ids, ledger.values(rows, "label")[pairs.rows], current.class_names
    )
    on, without = (float(right[side].mean()) if side.any() else math.nan for side in (leaked, ~leaked))
    report = Report(
        {"leak_rate": float(leaked.mean()), "accuracy_on_leaks": on, "accuracy_without_leaks": without}
    )
    report.tables["leaks"] = Table("The samples that have a twin in the training set.", table)
    if leaked.any():
        telling = ~pairs.common
        alarming = (pairs.exact & telling).sum() >= _ALARMING_EXACT or _low(
            int(telling.sum()), len(rows)
        ) > _ALARMING_SHARE
        if pairs.common.any() and not alarming:
            # Rows of frequent values meet as often within the training set.
            usual = len(known.duplicates.within.rows) / len(known.copies.ids)
            alarming = _low(len(ids), len(rows)) > 2 * usual + _ALARMING_SHARE
        text = current.kind.metrics[0].text
        report.findings[f"{ALARM * bool(alarming)}leaks"] = (
            f"{len(ids):,} of {len(rows):,} samples ({leaked.mean():.1%}) have leaked: each has a twin in "
            f"the training set, {pairs.exact.sum():,} an exact one. Accuracy is {text(right.mean())} with "
            f"them, and {text(without)} without."
        )
    return _unless_blind(report, known)


def neighbour_table(
    known: TrainingSet,
    embeddings: list[tuple[pa.Array, np.ndarray]],
    errors: pa.Table,
    class_names: Sequence[str],
) -> pa.Table:
    """Return the nearest training samples of some errors, which have `stage`, `id` and `embedding`.

    `embeddings` are those of the training samples, the latest last.
    """
    rows = np.concatenate([known.rows_of(ids) for ids, _ in embeddings])[::-1]
    rows, latest = np.unique(rows, return_index=True)
    rows, latest = rows[rows >= 0], latest[rows >= 0]
    points = np.concatenate([own for _, own in embeddings])[::-1][latest].astype(np.float32)
    queries, count = ledger.values(errors, "embedding").astype(np.float32), min(_NEIGHBOURS, len(rows))
    nearest, cosines = [], []
    for some in np.array_split(queries, min(len(queries) * len(points) // _VALUES_AT_ONCE + 1, len(queries))):
        found = (torch.from_numpy(some) @ torch.from_numpy(points).T).topk(count)
        nearest.append(rows[found.indices.numpy()].ravel())
        cosines.append(found.values.numpy().ravel())
    places = np.concatenate(nearest)
    own = errors.drop_columns("embedding").take(np.arange(len(errors)).repeat(count))
    further = {
        "neighbour_id": known.samples.ids.take(places),
        "neighbour_label": _names(known.samples.columns["label"][places], class_names),
        "suspect": np.isin(places, known.suspects.rows),
        "similarity": np.concatenate(cosines).clip(max=1),
    }
    return pa.table(dict(zip(own.column_names, own.columns, strict=True)) | further)
