"""The copies that a stored run has found."""

import os

import pyarrow as pa

from lightning_xai.records.ledger import stack
from lightning_xai.records.run import TRAINING, Run, load_run


def find_duplicates(run: Run | str | os.PathLike[str]) -> pa.Table:
    """Return the samples that `TrainingAudit` has found to be copies of a training sample.

    The columns are `stage` and `id`; `twin_stage`, which is `train`, and `twin_id`; whether the copy is
    `exact`; both labels; and whether these are in `conflict`. Of copies within the training set, the first is
    the twin, so dropping every `id` leaves one of each. Where the stages' ids differ in type, all are text.

    Args:
        run: A stored run, or its log directory.
    """
    run = run if isinstance(run, Run) else load_run(run)
    tables = {
        stored.stage: (stored, name)
        for stored in run.of_run(run.passes[-1].run).passes
        for owner in stored.named("TrainingAudit")
        if (name := f"{owner}/{stored.stage}/{'duplicates' if stored.stage == TRAINING else 'leaks'}")
        in stored.tables
    }
    if not tables:
        raise ValueError(
            f"No copies were looked for in {run.folder}. Train with xai.TrainingAudit(), which says why if "
            "it cannot."
        )
    return stack([stored.table(name) for stored, name in tables.values()])
