"""Storing the results of a pass, and handing them to the Trainer's loggers."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_xai.engine.compat import logged_step
from lightning_xai.engine.faults import FaultPolicy
from lightning_xai.engine.loggers import send_pages, send_scalars
from lightning_xai.engine.observer import BaseObserver
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.engine.scalars import log_scalars, users_scalars, withdraw_scalars
from lightning_xai.records.report import ALARM, Report, Thumbnail
from lightning_xai.records.run import StoredPass, commit_pass, new_pass, write_pass, xai_folder
from lightning_xai.render.writers import Pages


def run_folder(trainer: Trainer) -> str:
    """Return the folder of the stored run. All ranks must call it."""
    folder, logger = trainer.log_dir or trainer.default_root_dir, trainer.logger
    if logger is not None and logger.log_dir is None and type(logger).__name__ != "DummyLogger":
        # Such a logger's runs share one `log_dir`, and each has its own folder below, beside its checkpoints.
        folder = on_first_rank(trainer, lambda: f"{folder}/{_own_folder(logger)}")
    return xai_folder(folder)


def _own_folder(logger: Any) -> str:
    getattr(logger, "experiment", None)  # a run has no version until it has started
    return f"{logger.name}/{logger.version}"


def show(trainer: Trainer, pages: Pages, folder: str, step: int) -> bool:
    """Send pictures and tables to the loggers, or else to files. Return whether they went to files."""
    taken = [send_pages(logger, pages, step) for logger in trainer.loggers]
    if not any(taken):
        pages.to_files(folder)
    return not any(taken)


class Publisher:
    """Serves one call of the Trainer. A pass is written at its end, and completed once it is logged.

    Attributes:
        folder: That of the stored run.
    """

    def __init__(self, trainer: Trainer, observers: Sequence[BaseObserver], policy: FaultPolicy) -> None:
        self.folder = run_folder(trainer)
        self._trainer, self._observers, self._policy = trainer, observers, policy
        self._call = uuid.uuid4().hex[:12]
        self._written: list[tuple[StoredPass, Pages]] = []
        self._unlogged: dict[str, float] = {}
        self._overflow: set[str] = set()
        self._told_where = False

    def write(
        self,
        current: Pass,
        report: Report,
        pages: Pages,
        previews: pa.Table,
        reporters: Sequence[BaseObserver],
    ) -> None:
        """Write the data of a pass. Runs on rank 0."""
        with self._policy.writing(self.folder):
            ordered = sorted(report.findings.items(), key=lambda item: ALARM not in item[0])
            lines = [Thumbnail(None, [line], "wrong" if ALARM in name else "plain") for name, line in ordered]
            pages.add_overview(f"{current.stage}/findings", f"Findings, epoch {current.epoch}", lines)
            stored = StoredPass(
                location=new_pass(self.folder),
                stage=current.stage,
                epoch=current.epoch,
                step=0,
                seed=current.settings.seed,
                class_names=current.class_names,
                scalars=report.scalars,
                tables={tag: table.caption for tag, table in report.tables.items()},
                callbacks={one.name: one.kind or type(one).__name__ for one in reporters},
                findings=report.findings,
                series=f"{self._call}-{current.stage}",
                signed=[one.name for one in reporters if one.signed],
            )
            write_pass(stored, report.ledgers[current.stage], report, previews)
            self._written.append((stored, pages))

    def log(self, module: LightningModule, scalars: Mapping[str, float]) -> None:
        """Log the scalars of all stages, on every rank."""
        self._unlogged = log_scalars(module, scalars)
        self._overflow.update(self._unlogged)

    def publish(self) -> None:
        """Complete the written passes, now that the user's own scalars are current, and show them."""
        written, unlogged, step = self._written, self._unlogged, logged_step(self._trainer)
        self._written, self._unlogged = [], {}
        for logger in self._trainer.loggers if unlogged else ():
            send_scalars(logger, unlogged, step)
        users = users_scalars(self._trainer, {observer.name for observer in self._observers})
        for stored, pages in written:
            with self._policy.writing(self.folder):
                commit_pass(stored := replace(stored, step=step, scalars=users | stored.scalars))
                # The Recorder comes last, so that it deletes nothing that another has just come to need.
                for observer in sorted(self._observers, key=lambda observer: observer.kind == "Recorder"):
                    if observer.name in stored.callbacks:
                        observer.remember(stored)
                if show(self._trainer, pages, f"{stored.location}/pages", step) and not self._told_where:
                    self._told_where = True
                    rank_zero_info(f"No logger takes pictures and tables: they are in {self.folder}/passes")

    def close(self) -> None:
        """End the Trainer's call."""
        withdraw_scalars(self._trainer, self._overflow)
