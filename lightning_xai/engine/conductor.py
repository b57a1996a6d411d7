"""Runs all observers of a Trainer through each pass, so that their order in the list changes nothing."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from lightning.pytorch import LightningModule, Trainer

from lightning_xai.engine.faults import Fault, FaultPolicy
from lightning_xai.engine.observer import BaseObserver, observers_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.previews import Previews
from lightning_xai.engine.publisher import Publisher
from lightning_xai.engine.ranks import is_sharded, on_first_rank
from lightning_xai.engine.recording import Recording
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.stages import find_stages
from lightning_xai.engine.steps import Step, StepReader
from lightning_xai.model.isolation import private_randomness
from lightning_xai.records.ledger import CORE_COLUMNS, with_columns
from lightning_xai.records.report import Report
from lightning_xai.render.writers import Pages
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.hints import NothingJudged


class Conductor:
    """Lives for one call of `fit`, `validate` or `test`.

    Attributes:
        report: The results of the last validation or test. Ranks other than 0 have only the scalars.
        faults: Why a callback was skipped in it, by `<callback>/<stage>`.
        due: The observers that took part in it.
    """

    def __init__(self, trainer: Trainer, recorder: BaseObserver, settings: Settings) -> None:
        self.report = Report()
        self.faults: dict[str, Fault] = {}
        self.due: list[BaseObserver] = []
        self._trainer, self._recorder = trainer, recorder
        self._observers = observers_of(trainer)
        self._settings = _with_wanted_attributes(settings, self._observers)
        unable = [one.name for one in self._observers if one.calls_model and is_sharded(trainer)]
        self._policy = FaultPolicy(trainer, unable)
        self._publisher = Publisher(trainer, self._observers, self._policy)
        self._previews: dict[str, Previews] = defaultdict(partial(Previews, settings.previews))
        self._steps = StepReader(trainer, self._settings)
        self._recordings: list[Recording] = []
        self._listening = ExitStack()

    def start(self, kind: str, loaders: Any) -> None:
        """Begin a validation or a test."""
        trainer, rehearsal = self._trainer, self._trainer.sanity_checking
        self.report, self.faults = Report(), {}
        able = [one for one in self._observers if one.name not in self._policy.left_out]
        self.due = [one for one in able if rehearsal or one.is_due(trainer)]
        if self.due and self._recorder not in self.due:
            self.due.insert(0, self._recorder)
        self._recordings = [
            Recording(Pass(trainer, self._settings, self._steps.root, stage.name, rehearsal), stage)
            for stage in (find_stages(kind, loaders, self._settings.reader.multilabel) if self.due else ())
        ]
        with private_randomness():
            for recording in self._recordings:
                for observer in self.due:
                    with self._policy.turn(observer, recording.turns):
                        observer.prepare(recording.current)

    def before_step(self, batch: Any, loader: int) -> None:
        """Copy the batch, which the step may change, and start to follow the step."""
        if recordings := self._of_loader(loader):
            with recordings[0].turns.timed(self._recorder), private_randomness():
                for recording in recordings:
                    for observer in self._working(recording):
                        self._listening.enter_context(observer.listen(recording.current))
                self._steps.before(batch, loader)

    def after_step(self, batch: Any, output: Any, loader: int) -> None:
        """Record the batch, and let each observer measure it."""
        self._steps.stop()
        self._listening.close()
        if not (recordings := self._of_loader(loader)):
            return
        with private_randomness(), ExitStack() as cleanup:
            cleanup.callback(self._steps.release)
            try:
                with recordings[0].turns.timed(self._recorder):
                    step, model = self._steps.after(batch, output), None
            except NothingJudged as error:  # another loader may have the predictions, as for k-NN
                if len(recordings) == len(self._recordings):
                    raise
                recordings[0].refusal = error
                return
            for recording in recordings:
                for observer in self._working(recording):
                    if observer.calls_model and model is None:
                        with self._policy.turn(observer, recording.turns):
                            model = step.model()
            for recording in recordings:
                self._record(recording, step, model)

    def _record(self, recording: Recording, step: Step, model: TaskModel | None) -> None:
        with recording.turns.timed(self._recorder):
            if (batch := recording.record(step, model)) is None:
                return
            current = recording.current
            if any(observer.uses_probes for observer in self.due):
                self._settings.probes.offer(batch, current.reservoirs, self._settings.seed, current.rehearsal)
            if not current.rehearsal:
                self._previews[current.stage].offer(batch, current, recording.stage.index)
        for observer in self._working(recording):
            with self._policy.turn(observer, recording.turns):
                recording.add_columns(observer.name, observer.measure(batch, current))

    def finish(self, module: LightningModule) -> None:
        """Gather, report, store and log, while the model still has the weights that were validated."""
        recordings, self._recordings = self._recordings, []
        with private_randomness():
            for recording in self._with_predictions(recordings):
                self._finish(recording)
        self._steps.end_pass()
        if not self._trainer.sanity_checking:
            self._policy.prove(self.due)
            self._publisher.log(module, self.report.scalars)

    def _with_predictions(self, recordings: list[Recording]) -> list[Recording]:
        """Gather each recording, and return those that have predictions."""
        filled = []
        for recording in recordings:
            with recording.turns.timed(self._recorder):
                filled += [recording] * recording.close()
        # Unjudged outputs of another width than the judged ones are features, and not scores.
        widths = {len(one.current.class_names) for one in filled if one.judged}
        kept = [one for one in filled if not widths or len(one.current.class_names) in widths]
        for recording in recordings:
            if recording.refusal and not kept:
                raise recording.refusal
            if recording not in kept and (recording.refusal or recording in filled):
                self._policy.tell(f"{recording.stage.name} is left out: its steps judge no predictions.")
        return kept

    def _finish(self, recording: Recording) -> None:
        with recording.turns.timed(self._recorder):
            current = recording.current
            previews = None if current.rehearsal else self._previews[current.stage].collect(current)
        for observer in self._working(recording):
            with self._policy.turn(observer, recording.turns):
                observer.finish(current)
        scalars, faults = on_first_rank(self._trainer, partial(self._conclude, recording, previews))
        self.report.scalars.update(scalars)
        self._policy.note(faults)
        self.faults |= {f"{name}/{current.stage}": fault for name, fault in faults.items()}

    def _conclude(
        self, recording: Recording, previews: pa.Table | None
    ) -> tuple[dict[str, float], dict[str, Fault]]:
        turns, derived = recording.turns, {}
        for observer in self._working(recording):
            with self._policy.turn(observer, turns):
                derived[observer.name] = observer.derive(recording.current)
        current = replace(recording.current, ledger=with_columns(recording.current.ledger, derived))
        report, pages, stored_only = Report(), Pages(), {}
        for observer in self._working(recording):
            with self._policy.turn(observer, turns):
                prefix, own = f"{observer.name}/{current.stage}/", observer.report(current)
                if observer.changes_inputs and current.other_inputs:
                    self._name_other_inputs(observer, own, current)
                if not current.rehearsal:
                    pages.add(own, prefix)
                stored_only[observer.name] = own.columns
                report.include(replace(own, columns={}), prefix)
        report.ledgers[current.stage] = with_columns(current.ledger, stored_only)
        if previews is not None:
            with turns.timed(self._recorder):
                self._publisher.write(current, report, pages, previews, self._working(recording))
        for observer in self._working(recording):
            report.scalars[f"{observer.name}/{current.stage}/seconds"] = turns.seconds[observer.name]
        self.report.include(report)
        return report.scalars, turns.faults

    def _name_other_inputs(self, observer: BaseObserver, report: Report, current: Pass) -> None:
        names = " and ".join(map(repr, current.other_inputs))
        report.findings["other_inputs"] = f"{observer.name} leaves out {names}, which the model reads too."
        report.remark(f"Leaves out {names}.")
        self._policy.tell(
            f"Explanations, attacks and conditions leave out {names}, which the model reads too. "
            "Recorder(inputs=...) picks the field that they are about."
        )

    def publish(self) -> None:
        """Complete the stored passes, and show them."""
        self._publisher.publish()

    def close(self) -> None:
        """End the Trainer's call, also after an exception."""
        self._steps.stop()
        self._listening.close()
        self._publisher.close()

    def _of_loader(self, loader: int) -> list[Recording]:
        return [recording for recording in self._recordings if recording.stage.index == loader]

    def _working(self, recording: Recording) -> list[BaseObserver]:
        return [observer for observer in self.due if observer.name not in recording.turns.faults]


def _with_wanted_attributes(settings: Settings, observers: list[BaseObserver]) -> Settings:
    """Also read the fields of the batch that a callback slices by, and that nobody has listed."""
    wanted = {name for observer in observers for name in observer.wanted_attributes() if "/" not in name}
    listed, joined = settings.reader.attributes, settings.metadata.names if settings.metadata else ()
    attributes = {**listed, **{name: name for name in sorted(wanted - {*CORE_COLUMNS, *listed, *joined})}}
    return replace(settings, reader=replace(settings.reader, attributes=attributes))
