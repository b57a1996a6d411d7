"""Samples whose labels are in doubt, from how the model did on them over the passes."""

import os

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.diagnosis import diagnose
from lightning_xai.records.ledger import PAIRING_COLUMNS
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import TRAINING, Run, StoredPass, load_run

TALLIES = ("passes", "times_wrong", "times_forgotten", "label_score")
CONFIDENTLY_WRONG = "confidently wrong"
FORGOTTEN = "learned and forgotten"
OUTLIER = "far worse than the rest"
_READ = (*PAIRING_COLUMNS, "confidence", "loss", "correct", "group")
_DEVIATIONS = 9  # median absolute deviations above the median error: 4.3 standard deviations of noise


def tally(rows: pa.Table, before: pa.Table | None) -> pa.Table:
    """Return a ledger's core columns with the tallies of all passes so far, from the last such table."""
    wrong, loss = ~ledger.correct(rows), ledger.values(rows, "loss")
    # An error in the user's units counts in tolerances, so that the score does not depend on the unit.
    score = np.nan_to_num(
        np.exp(-loss / (1 if ledger.task(rows) == ledger.CLASSIFICATION else 4 * ledger.tolerance(rows) or 1))
    )
    columns = [np.ones(len(rows), np.int32), wrong.astype(np.int32), np.zeros(len(rows), np.int32), score]
    if before is not None:
        before = ledger.align(rows, before, "the previous pass")
        passes, errors, forgotten, mean = (ledger.values(before, name) for name in TALLIES)
        lost = wrong & ledger.correct(before)
        columns = [
            passes + 1,
            errors + wrong,
            forgotten + lost,
            (mean + (score - mean) / (passes + 1)).astype(np.float32),
        ]
    core = {name: rows[name] for name in _READ if name in rows.column_names}
    return pa.table(core | dict(zip(TALLIES, columns, strict=True)), metadata=rows.schema.metadata)


def stored_tallies(stored: StoredPass, callback: str) -> pa.Table:
    """Return what `tally` gave a SuspectLabels callback in a stored pass."""
    rows = stored.ledger([*_READ, *(f"{callback}/{name}" for name in TALLIES)])
    names = [name.removeprefix(f"{callback}/") for name in rows.column_names]
    return pa.table(rows.columns, names, metadata=rows.schema.metadata)


def suspects(tallies: pa.Table, class_names: list[str], min_confidence: float) -> pa.Table:
    """Return the samples in doubt, those whose label got the lowest mean probability first."""
    passes, errors, forgotten, _ = (ledger.values(tallies, name) for name in TALLIES)
    unsure = ledger.values(tallies, "confidence") < min_confidence  # a regressor has none
    wrong, flapping = ~ledger.correct(tallies), forgotten >= np.maximum(3, passes / 5)
    if classifies := ledger.task(tallies) == ledger.CLASSIFICATION:
        stubborn = wrong & (ledger.values(tallies, "confidence") >= min_confidence) & (errors >= 0.8 * passes)
        chosen, other = (stubborn | flapping) & ~diagnose(tallies, class_names).explained, FORGOTTEN
    else:
        chosen, other = wrong & _outliers(ledger.values(tallies, "loss")), OUTLIER
        stubborn = chosen & ~unsure & (errors >= 0.8 * passes)
    rows = (
        tallies.select(["id", "label", "prediction", "confidence", *["loss"] * (not classifies), *TALLIES])
        .append_column("reason", pa.array(np.where(stubborn, CONFIDENTLY_WRONG, other)))
        .filter(chosen)
    )
    kind = RESULTS[ledger.task(tallies)]
    for place, name in ((1, "label"), (2, "prediction")) if pa.types.is_integer(rows["label"].type) else ():
        names = [kind.label_name(value, class_names) for value in rows[name].to_pylist()]
        rows = rows.set_column(place, name, pa.array(names, pa.string()))
    return rows.sort_by("label_score")


def _outliers(errors: np.ndarray) -> np.ndarray:
    known = errors[np.isfinite(errors)]
    usual = np.median(known) if len(known) else np.nan
    return np.asarray(errors > usual + _DEVIATIONS * np.median(np.abs(known - usual) if len(known) else 0))


def suspect_labels(
    run: Run | str | os.PathLike[str], stage: str | None = None, *, min_confidence: float = 0.9
) -> pa.Table:
    """Return the samples of a stored run whose labels deserve a second look, the most doubtful first.

    A sample is confidently wrong if it is wrong now with at least `min_confidence`, and was in 80% of the
    passes. It is learned and forgotten if it went from right to wrong three times, and in a fifth of them.
    Errors that collapse, chance level or class imbalance explain say nothing of a label, and are left out.
    For the other tasks, a sample is in doubt if its error is far above the usual one, and the tolerance.

    For the stage `train` they are those that `TrainingAudit` has flagged, each with its `likely_label`.

    Args:
        run: A stored run, or its log directory.
        stage: By default that of the last pass.
        min_confidence: How sure of another class the model must be.
    """
    run = run if isinstance(run, Run) else load_run(run)
    last, tallies = run.last(stage), None
    if last.stage == TRAINING:
        return last.table(f"{last.named('TrainingAudit')[0]}/{TRAINING}/wrong_labels")
    # A closing pass repeats the weights of the one before it.
    own = {
        (one.epoch, one.weights or one.number): one
        for one in run.of_run(last.run).passes
        if one.stage == last.stage
    }
    for stored in own.values():
        tallies = tally(stored.ledger(list(_READ)), tallies)
    for name in last.named("SuspectLabels"):  # it has also seen the passes that are deleted or elsewhere
        if ledger.values(kept := stored_tallies(last, name), "passes").max() > len(own):
            tallies = kept
    assert tallies is not None
    return suspects(tallies, last.class_names, min_confidence)
