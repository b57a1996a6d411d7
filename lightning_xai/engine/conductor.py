"""Runs all observers of a Trainer through each pass, so that their order in the list changes nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from lightning.pytorch import LightningModule, Trainer

from lightning_xai.engine.compat import returned_scalars
from lightning_xai.engine.datasets import changes_batches, found_space
from lightning_xai.engine.faults import Fault, FaultPolicy, sparing_training
from lightning_xai.engine.observer import BaseObserver, observers_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.previews import Previews
from lightning_xai.engine.publisher import Closing, Publisher
from lightning_xai.engine.ranks import is_sharded, on_first_rank
from lightning_xai.engine.recording import Recording
from lightning_xai.engine.retention import relocate
from lightning_xai.engine.samples import Batch
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.stages import Stage, find_stages
from lightning_xai.engine.stamp import Stamp, new_name
from lightning_xai.engine.step import Step
from lightning_xai.engine.steps import StepReader
from lightning_xai.engine.subsets import spread
from lightning_xai.engine.verification import PassVerifier
from lightning_xai.model.isolation import private_randomness
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.model.structure import is_empty
from lightning_xai.records.ledger import measured_by, with_columns, without_labels
from lightning_xai.records.previews import PREVIEWS
from lightning_xai.records.report import Report
from lightning_xai.records.verification import Verification
from lightning_xai.render.writers import Pages
from lightning_xai.step.traced import NoPredictions, SkippedBatch
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.segmentation.task import ManyLabels

_ALL_SKIPPED = (
    "The step has returned early from every batch, before it called the model. Pass Recorder(forward=...) to "
    "record predictions all the same."
)


class Conductor:
    """Lives for one call of `fit`, `validate` or `test`.

    Attributes:
        report: The results of the last validation or test. Ranks other than 0 have only the scalars.
        due: The observers that took part in it.
        stamp: That of the call.
        publisher: Stores and shows the results.
    """

    def __init__(self, trainer: Trainer, recorder: BaseObserver, settings: Settings, stamp: Stamp) -> None:
        self.report = Report()
        self.due: list[BaseObserver] = []
        self._trainer, self._recorder, self.stamp = trainer, recorder, stamp
        self._observers = observers_of(trainer)
        self._settings = settings.with_attributes(
            name for one in self._observers for name in one.wanted_attributes()
        )
        unable = [one.name for one in self._observers if one.calls_model and is_sharded(trainer)]
        self._policy = FaultPolicy(trainer, dict.fromkeys(unable, "the model is sharded over the devices."))
        self.publisher = Publisher(trainer, self._observers, stamp, settings.keep)
        self._previews: dict[str, Previews] = defaultdict(partial(Previews, settings.previews))
        self._steps = StepReader(trainer, self._settings)
        self._verifier = PassVerifier(trainer, settings.verify)
        self._unverified: tuple[int, bool] | None = None  # the pass's epoch, and whether it is a closing one
        self._returned: list[dict[str, Any]] = []
        self._recordings: list[Recording] = []
        self._faults: dict[str, Fault] = {}
        self._empty: dict[str, str] = {}  # why a stage of the last pass has no samples
        self._loaders: dict[str, tuple[Any, str]] = {}  # each stage's last loader, and our name for it
        self._spaces: dict[str, PixelSpace] = {}
        self._listening = ExitStack()
        self._relocated = False

    @property
    def able(self) -> list[BaseObserver]:
        """The observers that have not been left out."""
        left_out = self._policy.left_out
        return [
            one for one in self._observers if one.name not in left_out and self._recorder.name not in left_out
        ]

    @property
    def tasks(self) -> set[str]:
        """The tasks that the steps have shown so far."""
        return self._steps.tasks

    @property
    def missing(self) -> dict[str, str]:
        """Why the last pass has no result, by `<callback>/<stage>` or `<callback>/*`. Whole on rank 0."""
        found = {
            f"{one.name}/*": f"{one.name} runs every {one.every_n_epochs} epochs, so its value is stale."
            for one in self._observers
            if one not in self.due
        }
        found |= {f"{name}/*": f"{name} is left out: {why}" for name, why in self._policy.left_out.items()}
        found |= {
            key: f"{key} was skipped after {fault.why}"
            for key, fault in self._faults.items()
            if not fault.lasting
        }
        without_results = self._empty | self.publisher.lost
        found |= {f"{due.name}/{stage}": why for stage, why in without_results.items() for due in self.due}
        return {
            key: why for key, why in found.items() if key.partition("/")[0] not in self._policy.not_missed
        }

    def start(self, kind: str, loaders: Any, closing: Closing | None = None) -> None:
        """Begin a validation, a test or a prediction."""
        trainer, rehearsal = self._trainer, self._trainer.sanity_checking
        self.report, self._faults = Report(), {}
        self.publisher.start(closing)
        if trainer.ckpt_path and trainer.state.fn == "fit" and not self._relocated:
            self._relocated = True
            with sparing_training(trainer, "The run's earlier passes could not be looked for"):
                relocate(self._observers, self.stamp.folder, str(trainer.ckpt_path))
        self.due = [
            one
            for one in self.able
            if (one.name not in closing.done if closing else rehearsal or one.is_due(trainer))
            and not (trainer.predicting and one.needs_labels)
        ]
        if self.due and self._recorder not in self.due:
            self.due.insert(0, self._recorder)
        epoch = closing.epoch if closing else trainer.current_epoch
        self._recordings = [
            Recording(
                replace(self.blank_pass(stage.name, epoch), rehearsal=rehearsal, loader=stage.loader),
                stage,
                self._name(stage),
            )
            for stage in (find_stages(kind, loaders, self._settings.label_stages) if self.due else ())
        ]
        if self._recordings and not rehearsal and not trainer.predicting:
            self._unverified = epoch, closing is not None
            self._verifier.start()
        with private_randomness():
            for recording in self._recordings:
                for observer in self.due:
                    with self._policy.guard(observer, recording.status):
                        observer.prepare(recording.current)

    def blank_pass(self, stage: str, epoch: int) -> Pass:
        """Return a pass of which nothing is known yet."""
        return Pass(self._trainer, self._settings, self._steps.root, stage, epoch, rehearsal=False)

    def _name(self, stage: Stage) -> str:
        if self._loaders.get(stage.name, (self,))[0] is not stage.loader:
            self._loaders[stage.name] = stage.loader, new_name()
        return self._loaders[stage.name][1]

    @contextmanager
    def _guard_recorder(self, recordings: Sequence[Recording]) -> Iterator[None]:
        """Do the Recorder's work for recordings, all of which a fault ends."""
        with self._policy.guard(self._recorder, recordings[0].status):
            yield
        if fault := recordings[0].status.faults.get(self._recorder.name):
            for recording in recordings:
                recording.status.faults[self._recorder.name] = fault

    def before_step(self, batch: Any, loader: int) -> None:
        """Copy the batch, which the step may change, and start to follow the step."""
        self._verifier.enter_step(loader)
        if recordings := self._of_loader(loader):
            with self._guard_recorder(recordings), private_randomness():
                for recording in recordings:
                    for observer in self._working(recording):
                        self._listening.enter_context(observer.listen(recording.current))
                self._steps.before(batch, loader)

    def after_step(self, batch: Any, output: Any, loader: int) -> None:
        """Record the batch, and let each observer measure it."""
        self._steps.stop()
        self._listening.close()
        self._verifier.enter_step(None)
        if not (recordings := self._of_loader(loader)):
            return
        with private_randomness(), ExitStack() as cleanup:
            cleanup.callback(self._steps.release)
            step = model = None
            if is_empty(batch):
                for recording in recordings:
                    recording.skip()
                return
            with self._guard_recorder(recordings):
                try:
                    step = self._steps.after(batch, output)
                    self._verifier.exclude(loader, self._steps.unrelated)
                    transfer = self._steps.transfer  # the step's own work on the device is not our cost
                    recordings[0].status.seconds[self._recorder.name] -= transfer.waited
                    transfer.waited = 0.0
                except SkippedBatch as skipped:
                    for recording in recordings:
                        recording.skip(skipped.size)
                    recordings[0].refusal = NoPredictions(_ALL_SKIPPED)
                except NoPredictions as error:  # another loader may have the predictions, as for k-NN
                    if all(one.stage.index == loader for one in self._recordings):
                        raise
                    recordings[0].refusal = error
            if step is None:
                return
            for recording in recordings:
                task = (
                    ManyLabels.name
                    if step.has_many_labels and recording.stage.column is None
                    else step.task.name
                )
                for observer in self._working(recording):
                    with self._policy.guard(observer, recording.status):
                        observer.check_task(task, step.has_labels)
                        needs_model = observer.calls_model and step.labelled.any()
                        model = model or (step.model() if needs_model else None)
            for recording in recordings:
                self._record(recording, step, model)

    def _set_space(self, recording: Recording, step: Step) -> None:
        """Take the normalisation from the dataset, on a stage's first batch of images."""
        current, given = recording.current, self._settings.space
        if self._settings.finds_space and step.reading.has_pictures and current.stage not in self._spaces:
            space = found_space(current.loader, step.reading.inputs, given, changes_batches(self._trainer))
            self._spaces[current.stage] = space
            if space != given:
                mean, std = (", ".join(f"{value:.4g}" for value in part) for part in (space.mean, space.std))
                self._policy.tell(f"Using normalize=([{mean}], [{std}]), from the dataset's transform.")
        if (space := self._spaces.get(current.stage, given)) != current.space:
            recording.current = replace(current, settings=replace(current.settings, space=space))

    def _record(self, recording: Recording, step: Step, model: TaskModel | None) -> None:
        batches: list[Batch] = []
        with self._guard_recorder([recording]):
            self._set_space(recording, step)
            batches, current = recording.record(step, model, self._steps.transfer), recording.current
            for batch in batches:
                if any(observer.uses_probes for observer in self.due):
                    self._settings.probes.offer(
                        batch, current.reservoirs, self._settings.seed, current.rehearsal
                    )
                if not current.rehearsal:
                    self._previews[current.stage].offer(batch, current, recording.stage.index, len(batches))
        for batch in batches:
            for observer in self._working(recording):
                with self._policy.guard(observer, recording.status):
                    recording.measure(observer, batch)

    def finish(self, module: LightningModule) -> None:
        """Gather, report, store and log, while the model still has the weights that were validated."""
        recordings, self._recordings = self._recordings, []
        self._steps.transfer.fetch()
        with private_randomness():
            for recording in self._with_predictions(recordings):
                self._finish(recording)
        for recording in recordings:
            recording.current.release()
            if fault := recording.status.faults.get(self._recorder.name):
                self._policy.note({self._recorder.name: fault})
                self._faults |= {f"{one.name}/{recording.stage.name}": fault for one in self.due}
        self._steps.end_pass()
        if not self._trainer.sanity_checking:
            self._policy.prove(self.due)
            self.publisher.log(module, self.report.scalars)
            self._returned = returned_scalars(self._trainer)

    def publish(self) -> None:
        """Verify the pass, now that the module's own hooks have run, and complete its stored results."""
        self._verifier.stop()
        unverified, self._unverified, found = self._unverified, None, dict[str, Verification]()
        if unverified is not None:
            with sparing_training(self._trainer, "Our metrics could not be verified"), private_randomness():
                found = on_first_rank(self._trainer, partial(self._verifier.verify, *unverified))
        for stage, verification in found.items():
            scalar = {f"{self._recorder.name}/{stage}/verified": verification.scalar}
            self.report.scalars.update(scalar)
            self.publisher.log_late(scalar, self._returned)
        self.report.findings.update(self.publisher.publish(self._recorder.name, found))

    def _with_predictions(self, recordings: list[Recording]) -> list[Recording]:
        """Gather each recording, and return those that have predictions."""
        filled = []
        for recording in recordings:
            with self._guard_recorder([recording]):
                filled += [recording] * recording.close(self._recorder.name)
        # Unjudged outputs of another width than the judged ones are features, and not scores.
        widths = {len(one.current.class_names) for one in filled if one.judged}
        kept = [one for one in filled if not widths or len(one.current.class_names) in widths]
        self._empty = {
            own.stage.name: f"{own.stage.name} gave no labelled predictions."
            for own in recordings
            if own not in kept and self._recorder.name not in own.status.faults
        }
        for recording in recordings:
            if recording.refusal and not kept:
                with self._guard_recorder([recording]):
                    raise recording.refusal
            elif recording not in kept and (recording.refusal or recording in filled):
                self._policy.tell(f"{recording.stage.name} is left out: its steps evaluate no predictions.")
        return kept

    def _finish(self, recording: Recording) -> None:
        current, previews = recording.current, PREVIEWS.empty_table()
        with recording.status.timed(self._recorder), sparing_training(self._trainer, "The previews are lost"):
            previews = previews if current.rehearsal else self._previews[current.stage].collect(current)
        for observer in self._working(recording):
            with self._policy.guard(observer, recording.status):
                observer.finish(current)
        scalars, faults = on_first_rank(self._trainer, partial(self._conclude, recording, previews))
        self.report.scalars.update(scalars)
        self._policy.note(faults)
        self._faults |= {f"{name}/{current.stage}": fault for name, fault in faults.items()}

    def _conclude(
        self, recording: Recording, previews: pa.Table
    ) -> tuple[dict[str, float], dict[str, Fault]]:
        status, derived = recording.status, {}
        for observer in self._working(recording):
            with self._policy.guard(observer, status):
                derived[observer.name] = observer.derive(recording.current)
        current = replace(recording.current, ledger=with_columns(recording.current.ledger, derived))
        report, pages, stored_only = Report(), Pages(), {}
        for observer in self._working(recording):
            with self._policy.guard(observer, status):
                prefix, own = f"{observer.name}/{current.stage}/", _report(observer, current)
                if observer.changes_inputs and current.other_inputs:
                    self._name_other_inputs(observer, own, current)
                if not current.rehearsal:
                    pages.add(own, prefix)
                stored_only[observer.name] = own.columns
                report.include(replace(own, columns={}), prefix)
        rows = with_columns(current.ledger, stored_only)
        report.ledgers[current.stage] = rows if current.labelled else without_labels(rows)
        if self._working(recording) and not current.rehearsal:
            if current.labelled:
                stage = recording.stage
                self._verifier.add(
                    stage.index, stage.name, current.ledger, recording.batches, current.class_names
                )
            with status.timed(self._recorder):
                faults = {
                    name: why
                    for name, why in self._policy.left_out.items()
                    if name not in self._policy.not_missed
                }
                faults |= {name: fault.why for name, fault in status.faults.items() if fault.missed}
                self.publisher.write(current, report, pages, previews, self._working(recording), faults)
        for observer in self._working(recording):
            report.scalars[f"{observer.name}/{current.stage}/seconds"] = status.seconds[observer.name]
        self.report.include(report)
        return report.scalars, status.faults

    def _name_other_inputs(self, observer: BaseObserver, report: Report, current: Pass) -> None:
        names = " and ".join(map(repr, current.other_inputs))
        report.findings["other_inputs"] = f"{observer.name} leaves out {names}, which the model reads too."
        report.remark(f"Leaves out {names}.")
        self._policy.tell(
            f"Explanations, attacks and conditions leave out {names}, which the model reads too. "
            "Recorder(inputs=...) picks the field that they are about."
        )

    def close(self) -> None:
        """Stop following the step, at the end of the Trainer's call or after an exception."""
        self._steps.stop()
        self._listening.close()
        self._verifier.stop()
        self.publisher.close()

    def _of_loader(self, loader: int) -> list[Recording]:
        return [
            recording
            for recording in self._recordings
            if recording.stage.index == loader and self._working(recording)
        ]

    def _working(self, recording: Recording) -> list[BaseObserver]:
        faults = recording.status.faults
        return [] if self._recorder.name in faults else [one for one in self.due if one.name not in faults]


def _report(observer: BaseObserver, current: Pass) -> Report:
    """Return an observer's report. With a subset, its ledger has only the samples that it has measured."""
    if observer.subset is None:
        return observer.report(current)
    rows = measured_by(current.ledger, observer.name)
    report = observer.report(replace(current, ledger=current.ledger.take(rows), whole=current))
    return replace(
        report, columns={name: spread(own, rows, len(current.ledger)) for name, own in report.columns.items()}
    )
