"""One line to start with, and the findings at the end of a run."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_xai.callbacks.discovery.audit.training_audit import TrainingAudit
from lightning_xai.callbacks.discovery.shortcut_scan import ShortcutScan
from lightning_xai.callbacks.discovery.slice_finder import SliceFinder
from lightning_xai.callbacks.discovery.suspect_labels import SuspectLabels
from lightning_xai.callbacks.explainers.saliency import Saliency
from lightning_xai.callbacks.performance.calibration import Calibration
from lightning_xai.callbacks.performance.paired_errors import PairedErrors
from lightning_xai.callbacks.performance.precision_recall import PrecisionRecall
from lightning_xai.callbacks.performance.slice_metrics import SliceMetrics
from lightning_xai.callbacks.recorder import Recorder
from lightning_xai.engine.bundle import Bundle
from lightning_xai.engine.compat import PortableCallback, is_tuning
from lightning_xai.engine.faults import sparing_training
from lightning_xai.engine.journal import journal_of
from lightning_xai.engine.weights_tracker import STALE
from lightning_xai.records.calls import Facts, Observation
from lightning_xai.records.findings import summarise
from lightning_xai.records.names import printable, say

_SPARSE = 5


class Findings(PortableCallback):
    """When a fit, a validation or a test ends, prints the other callbacks' alarms, and which did not run."""

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        journal = journal_of(trainer)
        if not trainer.is_global_zero or is_tuning() or journal is None or journal.call is None:
            return
        with sparing_training(trainer, "The findings could not be shown"):
            if (last := journal.call.last) is not None:
                say("\n".join(_lines(journal.stamp.folder, last)))


def _lines(folder: str, last: Observation) -> Iterator[str]:
    passes = Facts(folder, {}).passes(last)
    for stage in dict.fromkeys(stored.stage for stored in passes):
        summary = summarise([stored for stored in passes if stored.stage == stage], last.missing)
        yield printable(f"Findings on {stage}. {summary.headline}")
        nothing = "The checks that ran have raised no alarm." if summary.missing else "Nothing stands out."
        yield from (f"  - {printable(line)}" for line in summary.alarms or [nothing])
        yield from (f"  - Did not run: {printable(line)}" for line in summary.missing)
    absent = [
        why
        for key, why in last.missing.items()
        if "/" in key and key.partition("/")[2] not in ("*", *(one.stage for one in passes))
    ]
    if not passes:
        yield printable(
            "No findings: "
            f"{last.unseen or next(iter([*absent, *last.missing.values()]), 'there were no samples.')}"
        )
        return
    yield from (f"Did not run: {printable(why)}" for why in absent if why != STALE)
    yield f"  The XAI tab has the evidence: tensorboard --logdir {folder.removesuffix('/xai')}"


def default_callbacks(*, every_n_epochs: int = _SPARSE, **recorder_options: Any) -> list[Callback]:
    """Return a set that looks for shortcuts, weak slices, wrong labels and leaks, and prints what it finds.

    One that cannot work on a model or its data says so once, and is left out. For a model of an
    unsupported task all are, and it trains as it would.

    Args:
        every_n_epochs: How often the Recorder draws its galleries.
        **recorder_options: For the `Recorder`, such as `attributes`, `class_names` or `normalize`.
    """
    others = [
        SliceMetrics(every_n_epochs=_SPARSE),
        PairedErrors(every_n_epochs=_SPARSE),
        SliceFinder(every_n_epochs=_SPARSE),
        SuspectLabels(),
        TrainingAudit(every_n_epochs=_SPARSE),
        Calibration(every_n_epochs=_SPARSE),
        PrecisionRecall(every_n_epochs=_SPARSE),
        Saliency(samples="errors", error_target="contrast", every_n_epochs=_SPARSE),
        ShortcutScan(count=64, every_n_epochs=_SPARSE),
    ]
    for observer in others:
        observer.optional = True
    recorder = Recorder(every_n_epochs=every_n_epochs, **recorder_options)
    recorder.stands_aside = True
    return [recorder, *others, Findings()]


class Defaults(Bundle):
    """`default_callbacks()` as one callback, for LightningCLI, Hydra and `LIGHTNING_XAI_CONFIG`.

    Args:
        **recorder_options: For the `Recorder`, such as `attributes`, `class_names` or `normalize`.
    """

    def __init__(self, **recorder_options: Any) -> None:
        super().__init__(default_callbacks(**recorder_options))
