"""One line to start with, and the findings at the end of a run."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_xai.callbacks.discovery.shortcut_scan import ShortcutScan
from lightning_xai.callbacks.discovery.slice_finder import SliceFinder
from lightning_xai.callbacks.discovery.suspect_labels import SuspectLabels
from lightning_xai.callbacks.explainers.saliency import Saliency
from lightning_xai.callbacks.performance.calibration import Calibration
from lightning_xai.callbacks.performance.paired_errors import PairedErrors
from lightning_xai.callbacks.performance.slice_metrics import SliceMetrics
from lightning_xai.callbacks.recorder import Recorder
from lightning_xai.engine.publisher import run_folder
from lightning_xai.records.names import printable
from lightning_xai.records.report import ALARM
from lightning_xai.records.run import Run, read_run

_SPARSE = 5


def latest_findings(run: Run, stage: str) -> list[str]:
    """Return a stage's accuracy and its alarms, from the last pass in which each callback ran."""
    passes = [stored for stored in run.passes if stored.series == run.last(stage).series]
    latest = {name: stored for stored in passes for name in stored.callbacks}
    lines: list[str] = []
    for name, stored in latest.items():
        for key, sentence in stored.findings.items():
            if key.startswith(f"{name}/") and stored.callbacks[name] == "Recorder":
                lines.insert(0, sentence)
            elif key.startswith(f"{name}/{stage}/{ALARM}"):
                lines.append(f"{sentence} See {name}/{stage}, epoch {stored.epoch}.")
    return lines


class Findings(Callback):
    """Prints the alarms that the other callbacks have raised, when a fit, a validation or a test ends."""

    def __init__(self) -> None:
        self._folder, self._known = "", 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._folder = run_folder(trainer)
        self._known = max((stored.number for stored in read_run(self._folder).passes), default=0)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        run = read_run(self._folder)
        for name in dict.fromkeys(stored.stage for stored in run.passes if stored.number > self._known):
            accuracy, *alarms = map(printable, latest_findings(run, name))
            lines = [
                f"Findings on {name}. {accuracy}",
                *(f"  - {line}" for line in alarms or ["Nothing stands out."]),
            ]
            print(
                *lines,
                f"  The XAI tab has the evidence: tensorboard --logdir {self._folder.removesuffix('/xai')}",
                sep="\n",
            )


def default_callbacks(**recorder_options: Any) -> list[Callback]:
    """Return a set that looks for shortcuts, weak slices and wrong labels, and prints what it finds.

    One that cannot work on a model or its data says so once, and is left out.

    Args:
        **recorder_options: For the `Recorder`, such as `attributes`, `class_names` or `normalize`.
    """
    others = [
        SliceMetrics(every_n_epochs=_SPARSE),
        PairedErrors(every_n_epochs=_SPARSE),
        SliceFinder(every_n_epochs=_SPARSE),
        SuspectLabels(),
        Calibration(every_n_epochs=_SPARSE),
        Saliency(every_n_epochs=_SPARSE),
        ShortcutScan(count=64, every_n_epochs=_SPARSE),
    ]
    for observer in others:
        observer.optional = True
    return [Recorder(**{"every_n_epochs": _SPARSE, **recorder_options}), *others, Findings()]
