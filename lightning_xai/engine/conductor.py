"""Runs all observers of a Trainer through each pass, so that their order in the list changes nothing."""

import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_xai.callbacks.base import Observer, observers_of
from lightning_xai.engine.listener import Listener
from lightning_xai.engine.loggers import send_scalars
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.previews import Previews
from lightning_xai.engine.publishing import (
    log_scalars,
    logged_step,
    run_folder,
    show,
    users_scalars,
    withdraw_scalars,
)
from lightning_xai.engine.ranks import is_sharded, on_first_rank
from lightning_xai.engine.reading import Reading
from lightning_xai.engine.recording import Recording
from lightning_xai.engine.stages import find_stages
from lightning_xai.model.batching import out_of_memory
from lightning_xai.model.isolation import private_randomness
from lightning_xai.records.ledger import CORE_COLUMNS, SampleMismatch
from lightning_xai.records.report import ALARM, Report, Thumbnail
from lightning_xai.records.run import StoredPass, commit_pass, new_pass, write_pass
from lightning_xai.render.writers import Pages
from lightning_xai.tasks.base import TaskModel

if TYPE_CHECKING:
    from lightning_xai.callbacks.recorder import Recorder

_LEFT_OUT = "is left out: "


class Conductor:
    """Lives for one call of `fit`, `validate` or `test`.

    Attributes:
        report: The results of the last validation or test. Ranks other than 0 have only the scalars.
        faults: Why a callback was skipped in it, by `<callback>/<stage>`.
        due: The observers that took part in it.
    """

    def __init__(self, trainer: Trainer, recorder: "Recorder") -> None:
        self.report = Report()
        self.faults: dict[str, str] = {}
        self.due: list[Observer] = []
        self._trainer, self._recorder = trainer, recorder
        self._observers = observers_of(trainer)
        self._folder = run_folder(trainer)
        wanted = {name for observer in self._observers for name in observer.wanted_attributes()}
        joined = recorder.metadata.names if recorder.metadata else ()
        unlisted = sorted(wanted - {*CORE_COLUMNS, *recorder.reader.attributes, *joined})
        attributes = {**recorder.reader.attributes, **{name: name for name in unlisted if "/" not in name}}
        self._reader = replace(recorder.reader, attributes=attributes)
        self._listener: Listener | None = None
        self._recordings: list[Recording] = []
        self._before_step: tuple[Any, Reading] | None = None
        self._written: list[tuple[StoredPass, Pages]] = []
        self._last_loader: int | None = None
        self._proven: set[str] = set()
        self._left_out = {
            o.name for o in self._observers if o.optional and o.calls_model and is_sharded(trainer)
        }
        self._unlogged: dict[str, float] = {}
        self._overflow: set[str] = set()
        self._listening = ExitStack()
        self._call = uuid.uuid4().hex[:12]
        self._previews: dict[str, Previews] = defaultdict(partial(Previews, recorder.previews))
        self._told_where = False

    def start(self, module: LightningModule, kind: str, loaders: Any) -> None:
        """Begin a validation or a test."""
        trainer, recorder = self._trainer, self._recorder
        self.report, self.faults, self._last_loader = Report(), {}, None
        self.due = [one for one in self._observers if trainer.sanity_checking or one.is_due(trainer)]
        self.due = [one for one in self.due if one.name not in self._left_out]
        if self.due and recorder not in self.due:
            self.due.insert(0, recorder)
        if self._listener is None:
            root = getattr(module, "evaluated_model", module)
            precision = trainer.precision_plugin.forward_context
            self._listener = Listener(
                root,
                recorder.forward,
                recorder.outputs,
                precision,
                bool(recorder.reader.multilabel),
                is_sharded(trainer),
            )
        self._recordings = [
            Recording(Pass(trainer, recorder, self._listener, stage.name, trainer.sanity_checking), stage)
            for stage in (find_stages(kind, loaders, recorder.reader.multilabel) if self.due else ())
        ]
        with private_randomness():
            for recording in self._recordings:
                for observer in self.due:
                    with self._turn(observer, recording):
                        observer.prepare(recording.current)

    def before_step(self, batch: Any, loader: int) -> None:
        """Copy the batch, which the step may change, and start listening."""
        if self._recordings and self._listener:
            with self._timed(self._recorder, self._of_loader(loader)[0]), private_randomness():
                self._before_step = None if batch is None else (batch, self._reader.read(batch))
                self._listener.tap.open()
                for recording in self._of_loader(loader):
                    for observer in self._working(recording):
                        self._listening.enter_context(observer.listen(recording.current))

    def after_step(self, batch: Any, output: Any, loader: int) -> None:
        """Record the batch, and let each observer measure it."""
        if not self._recordings or not self._listener:
            return
        self._listening.close()
        calls, recordings = self._listener.tap.close(), self._of_loader(loader)
        if loader != self._last_loader:
            self._listener.restart()
        held, self._before_step, self._last_loader = self._before_step, None, loader
        with private_randomness():
            with self._timed(self._recorder, recordings[0]):
                # A step that takes the iterator fetches its own batch, after `before_step`.
                reading = held[1] if held and held[0] is batch else self._reader.read(batch)
                logits, model = self._listener.hear(calls, output, reading.inputs, reading.original), None
            for recording, observer in (
                (one, working) for one in recordings for working in self._working(one)
            ):
                if observer.calls_model and model is None:
                    with self._turn(observer, recording):
                        model = self._listener.classifier(calls, reading.inputs, reading.original)
            for recording in recordings:
                with self._timed(self._recorder, recording):
                    samples = recording.record(reading, logits, model)
                    if samples is None:
                        continue
                    if any(observer.uses_probes for observer in self.due):
                        self._recorder.offer_probes(samples, recording.current)
                    if not recording.current.rehearsal:
                        self._previews[recording.stage.name].offer(
                            samples, recording.current, self._batches(loader)
                        )
                for observer in self._working(recording):
                    with self._turn(observer, recording):
                        recording.add_columns(observer.name, observer.measure(samples, recording.current))

    def _batches(self, loader: int) -> float:
        counts = self._trainer.num_test_batches if self._trainer.testing else self._trainer.num_val_batches
        return float(counts[loader] if isinstance(counts, list) else counts)

    def _of_loader(self, loader: int) -> list[Recording]:
        return [recording for recording in self._recordings if recording.stage.index == loader]

    def finish(self, module: LightningModule) -> None:
        """Gather, report, store and log, while the model still has the weights that were validated."""
        recordings, self._recordings = self._recordings, []
        with private_randomness():
            for recording in recordings:
                with self._timed(self._recorder, recording):
                    if not recording.close():
                        continue
                    previews = (
                        None
                        if recording.current.rehearsal
                        else self._previews[recording.stage.name].collect(recording.current)
                    )
                for observer in self._working(recording):
                    with self._turn(
                        observer, recording, recording.current.model if observer.calls_model else None
                    ):
                        observer.finish(recording.current)
                scalars, recording.faults = on_first_rank(
                    self._trainer, partial(self._conclude, recording, previews)
                )
                self.report.scalars.update(scalars)
                for name, fault in recording.faults.items():
                    if fault.startswith(_LEFT_OUT) and name not in self._left_out:
                        rank_zero_info(f"{name} {fault}")
                        self._left_out.add(name)
                self.faults.update(
                    {f"{name}/{recording.current.stage}": f for name, f in recording.faults.items()}
                )
        if self._listener:
            self._listener.restart()  # frees the folded weights
        if not self._trainer.sanity_checking:
            self._proven.update(observer.name for observer in self.due)
            self._unlogged = log_scalars(module, self.report.scalars)
            self._overflow.update(self._unlogged)

    def _conclude(self, recording: Recording, previews: pa.Table) -> tuple[dict[str, float], dict[str, str]]:
        current, report, pages = recording.current, Report(), Pages()
        for observer in self._working(recording):
            with self._turn(observer, recording):
                prefix, own = f"{observer.name}/{current.stage}/", observer.report(current)
                if not current.rehearsal:
                    pages.add(own, prefix)
                report.include(own, prefix)
        reported = [observer.name for observer in self._working(recording)]
        if not current.rehearsal:
            with self._timed(self._recorder, recording), self._on_disk():
                ordered = sorted(report.findings.items(), key=lambda item: ALARM not in item[0])
                findings = [
                    Thumbnail(None, [line], "wrong" if ALARM in name else "plain") for name, line in ordered
                ]
                pages.add_overview(f"{current.stage}/findings", f"Findings, epoch {current.epoch}", findings)
                kinds = {observer.name: type(observer).__name__ for observer in self._working(recording)}
                stored = StoredPass(
                    location=new_pass(self._folder),
                    stage=current.stage,
                    epoch=current.epoch,
                    step=0,
                    seed=self._recorder.seed,
                    class_names=current.class_names,
                    scalars=report.scalars,
                    tables={tag: table.caption for tag, table in report.tables.items()},
                    callbacks=kinds,
                    findings=report.findings,
                    series=f"{self._call}-{current.stage}",
                )
                write_pass(stored, current.ledger, report, previews)
                self._written.append((stored, pages))
        for name in reported:
            report.scalars[f"{name}/{current.stage}/seconds"] = recording.seconds[name]
        report.ledgers[current.stage] = current.ledger
        self.report.include(report)
        return report.scalars, recording.faults

    def publish(self) -> None:
        """Complete the stored passes, now that the user's own scalars are current, and show them."""
        written, self._written = self._written, []
        unlogged, self._unlogged = self._unlogged, {}
        for logger in self._trainer.loggers if unlogged else ():
            send_scalars(logger, unlogged, logged_step(self._trainer))
        users = users_scalars(self._trainer, {observer.name for observer in self._observers})
        for stored, pages in written:
            stored = replace(stored, step=logged_step(self._trainer), scalars=users | stored.scalars)
            with self._on_disk():
                commit_pass(stored)
                for observer in self._observers:
                    if observer.name in stored.callbacks:
                        observer.remember(stored)
                self._recorder.retain(stored, self._observers)
                if (
                    show(self._trainer, pages, f"{stored.location}/pages", stored.step)
                    and not self._told_where
                ):
                    self._told_where = True
                    rank_zero_info(f"No logger takes pictures and tables: they are in {self._folder}/passes")

    def close(self) -> None:
        """End the Trainer's call, also after an exception."""
        withdraw_scalars(self._trainer, self._overflow)
        self._listening.close()
        if self._listener:
            self._listener.tap.close()

    def _working(self, recording: Recording) -> list[Observer]:
        return [observer for observer in self.due if observer.name not in recording.faults]

    @contextmanager
    def _timed(self, observer: Observer, recording: Recording) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except StopIteration as error:  # Lightning would take it for the end of the data
            raise RuntimeError(
                f"A function given to {type(observer).__name__} raised StopIteration."
            ) from error
        finally:
            recording.seconds[observer.name] += time.perf_counter() - start

    @contextmanager
    def _turn(
        self, observer: Observer, recording: Recording, model: TaskModel | None = None
    ) -> Iterator[None]:
        """Time an observer. A fault that is no mistake in the set-up skips it, and training goes on."""
        try:
            with self._timed(observer, recording), model.observed() if model else nullcontext():
                yield
        except Exception as error:
            later = observer.name in self._proven and not isinstance(error, SampleMismatch)
            if observer.optional and not later:
                recording.faults[observer.name] = f"{_LEFT_OUT}{error}"
                return
            if not self._training or not (later or out_of_memory(error) or isinstance(error, OSError)):
                raise
            fault = recording.faults[observer.name] = f"{type(error).__name__}: {error}"
            where = f"{observer.name} is skipped in epoch {recording.current.epoch}"
            warnings.warn(f"{where}, and a gate on it cannot pass. {fault}", RuntimeWarning, stacklevel=1)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._training:
                raise
            where = (
                f"The results of epoch {self._trainer.current_epoch} could not be written to {self._folder}"
            )
            warnings.warn(f"{where}. {error}", RuntimeWarning, stacklevel=1)

    @property
    def _training(self) -> bool:
        return self._trainer.state.fn == "fit" and not self._trainer.sanity_checking
