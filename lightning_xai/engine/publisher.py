"""Storing the results of a pass, and handing them to the Trainer's loggers."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_xai.engine.compat import logged_step
from lightning_xai.engine.faults import sparing_training
from lightning_xai.engine.loggers import send_pages, send_scalars
from lightning_xai.engine.observer import BaseObserver
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.retention import retain
from lightning_xai.engine.scalars import log_scalars, users_scalars, withdraw_scalars
from lightning_xai.engine.stamp import Stamp, new_name
from lightning_xai.records.merging import absorb
from lightning_xai.records.report import ALARM, Report, Thumbnail
from lightning_xai.records.run import StoredPass, commit_pass, new_pass, write_pass
from lightning_xai.records.verification import Verification
from lightning_xai.render.writers import Pages

# A DataLoader worker that is forked while our thread holds a lock, such as matplotlib's or that of an import,
# would wait for it for ever. So a fork waits until the pictures are shown.
_SHOWING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_SHOWING.acquire, after_in_parent=_SHOWING.release, after_in_child=_SHOWING.release
    )


def show(loggers: Sequence[Any], pages: Pages, folder: str, step: int) -> bool:
    """Send pictures and tables to the loggers, or else to files. Return whether they went to files."""
    with _SHOWING:
        taken = [send_pages(logger, pages, step) for logger in loggers]
        if not any(taken):
            pages.to_files(folder)
    return not any(taken)


def _add_overview(pages: Pages, stored: StoredPass) -> None:
    """Add the page of a pass's findings, with the alarms first."""
    sentences = stored.findings | {name: f"{name} did not run: {why}" for name, why in stored.faults.items()}
    ordered = sorted(sentences.items(), key=lambda item: ALARM not in item[0])
    lines = [Thumbnail(None, [line], "wrong" if ALARM in name else "plain") for name, line in ordered]
    pages.add_overview(f"{stored.stage}/findings", f"Findings, epoch {stored.epoch}", lines)


@dataclass(frozen=True)
class Closing:
    """A pass that we run ourselves when `fit` has ended.

    Attributes:
        epoch: The last one that the weights were trained in.
        done: The callbacks that have seen these weights already.
        aside: Whether the weights are the best checkpoint's, so that the pass is no part of the history.
    """

    epoch: int
    done: frozenset[str]
    aside: bool


class Publisher:
    """Serves one call of the Trainer. A pass is written at its end, and completed once it is logged.

    Attributes:
        stored: The passes of the last validation or test. Only rank 0 has them.
        lost: Why one of them could not be stored, by its stage.
    """

    def __init__(
        self, trainer: Trainer, observers: Sequence[BaseObserver], stamp: Stamp, keep: int | None
    ) -> None:
        self.stored: list[StoredPass] = []
        self.lost: dict[str, str] = {}
        self._trainer, self._observers, self._stamp, self._keep = trainer, observers, stamp, keep
        self._call = new_name()
        self._closing: Closing | None = None
        self._earlier: dict[str, StoredPass] = {}  # those that a closing pass completes, by stage
        self._written: list[tuple[StoredPass, Pages]] = []
        self._unlogged: dict[str, float] = {}
        self._overflow: set[str] = set()
        self._told_where = False
        self._worker = ThreadPoolExecutor(1, "lightning_xai")  # draws and uploads while training goes on
        self._showing: list[tuple[int, Future[bool]]] = []

    def start(self, closing: Closing | None) -> None:
        """Begin a validation or a test."""
        repeats = closing is not None and closing.done and not closing.aside
        self._earlier = {one.stage: one for one in self.stored} if repeats else {}
        self.stored, self.lost, self._written, self._closing = [], {}, [], closing

    @contextmanager
    def _storing(self, stage: str, epoch: int) -> Iterator[None]:
        what = f"The results of epoch {epoch} could not be written to {self._stamp.folder}"
        with sparing_training(self._trainer, what) as failure:
            yield
        if failure:
            self.lost[stage] = failure[0]

    def write(
        self,
        current: Pass,
        report: Report,
        pages: Pages,
        previews: pa.Table,
        reporters: Sequence[BaseObserver],
        faults: Mapping[str, str],
    ) -> None:
        """Write the data of a pass. Runs on rank 0."""
        with self._storing(current.stage, current.epoch):
            stored = StoredPass(
                location=new_pass(self._stamp.folder),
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
                run=self._stamp.run,
                weights=self._stamp.weights,
                faults=dict(faults),
                aside=self._closing is not None and self._closing.aside,
                task=current.task,
            )
            write_pass(stored, report.ledgers[current.stage], report, previews)
            self._written.append((stored, pages))

    def log(self, module: LightningModule, scalars: Mapping[str, float]) -> None:
        """Log all stages' scalars, on every rank. A closing pass's and a prediction's go to loggers alone."""
        if self._trainer.predicting:
            self._unlogged = dict(scalars)
        elif self._closing is None:
            self._unlogged = log_scalars(module, scalars)
            self._overflow.update(self._unlogged)
        elif not self._closing.aside:
            known = {name for one in self._earlier.values() for name in one.scalars}
            self._unlogged = {name: value for name, value in scalars.items() if name not in known}

    def log_late(self, scalars: Mapping[str, float], returned: Sequence[dict[str, Any]]) -> None:
        """Log scalars after `self.log` has closed. `returned` are the dicts that `validate` will return."""
        if self._closing is None:
            values = {name: torch.tensor(value) for name, value in scalars.items()}
            for logged in (self._trainer.callback_metrics, *returned):
                logged.update(values)
        if self._closing is None or not (self._closing.aside or self._earlier):
            self._unlogged |= scalars

    def publish(
        self, recorder: str = "", verified: Mapping[str, Verification] | None = None
    ) -> dict[str, str]:
        """Complete the written passes, now that the user's own scalars are current, and show them.

        Args:
            recorder: The Recorder's name.
            verified: How each stage compares with the module's own metrics.

        Returns:
            The findings that say so.
        """
        trainer, step = self._trainer, logged_step(self._trainer)
        self._wait()
        written, unlogged, self._written, self._unlogged = self._written, self._unlogged, [], {}
        for logger in trainer.loggers if unlogged else ():
            with sparing_training(trainer, f"{type(logger).__name__} has not taken our scalars"):
                send_scalars(logger, unlogged, step)
        users = users_scalars(trainer) if self._closing is None and not trainer.predicting else {}
        findings: dict[str, str] = {}
        for stored, pages in written:
            with self._storing(stored.stage, stored.epoch):
                scalars = {name: float(value) for name, value in users.items()} | stored.scalars
                stored = replace(stored, step=step, scalars=scalars)
                if verification := (verified or {}).get(stored.stage):
                    prefix = f"{recorder}/{stored.stage}"
                    kind = f"{ALARM}metric_mismatch" if verification.is_contradicted else "verification"
                    findings |= (own := {f"{prefix}/{kind}": verification.explanation(stored.task)})
                    scalars[f"{prefix}/verified"] = verification.scalar
                    stored = replace(stored, findings=stored.findings | own, verification=verification)
                _add_overview(pages, stored)
                self.stored.append(self._commit(stored))
            if stored.stage not in self.lost and not stored.aside:
                self._pass_on(stored, pages)
        return findings

    def _commit(self, stored: StoredPass) -> StoredPass:
        earlier = self._earlier.get(stored.stage)
        commit_pass(whole := (earlier and absorb(stored, earlier)) or stored)
        if earlier and whole is not stored:
            commit_pass(replace(earlier, aside=True))  # callbacks may still compare with it
        return whole

    def _pass_on(self, stored: StoredPass, pages: Pages) -> None:
        trainer = self._trainer
        with sparing_training(trainer, f"Epoch {stored.epoch} could not be added to the run's history"):
            for observer in self._observers:
                if observer.name in stored.callbacks:
                    observer.remember(stored)
            if self._keep is not None:
                retain(stored.stage, self._keep, self._observers, self._stamp)
        sent = self._worker.submit(
            show, list(trainer.loggers), pages, f"{stored.location}/pages", stored.step
        )
        self._showing.append((stored.epoch, sent))
        if trainer.state.fn != "fit":
            self._wait()

    def _wait(self) -> None:
        """Let the earlier passes' pictures and tables be shown, and say what has become of them."""
        while self._showing:
            epoch, sent = self._showing.pop(0)
            with sparing_training(
                self._trainer, f"The pictures and tables of epoch {epoch} could not be shown"
            ):
                if sent.result() and not self._told_where:
                    self._told_where = True
                    rank_zero_info(
                        f"No logger takes pictures and tables: they are in {self._stamp.folder}/passes"
                    )

    def close(self) -> None:
        """End the Trainer's call."""
        self._wait()
        withdraw_scalars(self._trainer, self._overflow)
