"""The callback that gives a run its identity, and keeps the record of each call of the Trainer."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from lightning.pytorch import LightningModule, Trainer

from lightning_xai.engine.best import BestCheckpoint
from lightning_xai.engine.compat import callbacks_of, is_spawned, is_tuning, put_before_checkpoints
from lightning_xai.engine.faults import sparing_training
from lightning_xai.engine.observer import XAICallback
from lightning_xai.engine.ranks import is_sharded, on_first_rank
from lightning_xai.engine.stamp import Stamp, new_name, own_folder, run_folder
from lightning_xai.engine.weights_tracker import WeightsTracker
from lightning_xai.records.calls import (
    Call,
    Facts,
    Observation,
    earlier_calls,
    facts_of,
    run_of_weights,
    shares_folder,
    write_call,
)
from lightning_xai.records.files import claim_number, remove
from lightning_xai.records.verdicts import Verdict, standing_failures, take_verdict, write_verdicts


class Gates(Protocol):
    """Judges a Trainer's gates during one call. All ranks call each method."""

    wants_best: bool

    def observe(self, fresh: Observation) -> None:
        """Take in new values, from a validation or from an epoch of training."""

    def check_names(self, known: Observation) -> None:
        """Look for mistyped names, after a whole epoch with a validation."""

    def judge(self, facts: Facts) -> tuple[list[Verdict], bool]:
        """Return every gate's verdict, and whether none waits for a test. Runs on rank 0."""

    def conclude(self, verdicts: list[Verdict] | None) -> None:
        """Show the verdicts, and raise if any is broken. None ends a call that is not to be judged."""


class Journal(XAICallback):
    """Our other callbacks add it to their Trainer. It stands behind them, and before any checkpoint is saved.

    Attributes:
        stamp: That of the call that is running.
        gate_set: Set by the gates, if there are any.
        call: The record of the call that is running.
        verdict_raised: The error with which the gates have ended the last call.
    """

    default_name = "journal"
    stamp: Stamp
    _tracker: WeightsTracker

    def __init__(self) -> None:
        super().__init__()
        self.gate_set: Gates | None = None
        self.call: Call | None = None
        self.verdict_raised: BaseException | None = None
        self._loaded = self._in_epoch = False
        self._final_weights = ""
        self._best: BestCheckpoint | None = None
        self._earlier_verdict: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "gate_set": None,
            "call": None,
            "_tracker": None,
            "_best": None,
            "verdict_raised": None,
        }

    @property
    def _record(self) -> Call:
        assert self.call is not None
        return self.call

    def open(self, trainer: Trainer) -> None:
        """Begin a call.

        The old verdict goes first, so that it cannot stand for a call that goes on to crash.
        """
        self.stamp = stamp = Stamp(run_folder(trainer))
        function = str(getattr(trainer.state.fn, "value", ""))
        self.gate_set, self._best, self._loaded, self._in_epoch = None, None, False, False
        self.state = {"run": self.state["run"]} if trainer.global_step and "run" in self.state else {}

        def begin() -> Call:
            self._earlier_verdict = take_verdict(stamp.folder)
            call = Call(claim_number(f"{stamp.folder}/calls"), self.state.get("run", stamp.run), function)
            write_call(stamp.folder, call)
            return call

        self.call = on_first_rank(trainer, begin)
        stamp.run = self.call.run
        self._tracker = WeightsTracker(trainer, stamp)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pass  # `install_journal` opens it

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | (self._best.state() if self.call and self._best else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._loaded = True

    def _join(self, trainer: Trainer, run: str) -> None:
        self._record.run = self.stamp.run = self.state["run"] = run
        self._write(trainer)

    def _write(self, trainer: Trainer) -> None:
        self._record.weights = self._tracker.seen
        if trainer.is_global_zero:
            with sparing_training(trainer, f"The run's record could not be written to {self.stamp.folder}"):
                write_call(self.stamp.folder, self._record)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker.epoch, self._record.trained = max(trainer.current_epoch - 1, 0), True
        self._best = BestCheckpoint(self._tracker, self.state, self.stamp.folder)
        self._join(trainer, self.state.get("run", self.stamp.run))

    def _follow_best(self) -> None:
        if self._best is not None:
            self._best.follow()
            best = self._record.best = self._best.known
            self.stamp.spared = best.passes if best else []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._in_epoch:
            self._end_epoch(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        self._follow_best()
        self._in_epoch, self._tracker.epoch = True, trainer.current_epoch

    def _end_epoch(self, trainer: Trainer) -> Observation:
        self._in_epoch, trained = False, self._tracker.end_epoch()
        self._follow_best()
        if self.gate_set is not None:
            self.gate_set.observe(trained)
            if (last := self._tracker.last) is not None:
                self.gate_set.check_names(replace(last, scalars=trained.scalars | last.scalars))
        return trained

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker.start_pass()
        if trainer.state.fn != "fit":
            self._join(trainer, on_first_rank(trainer, lambda: self._run_of_the_weights(trainer)))
            best = facts_of(self.stamp.folder, self._record).best if trainer.is_global_zero else None
            self.stamp.spared = best.passes if best else []

    def _run_of_the_weights(self, trainer: Trainer) -> str:
        """Return the run that has trained or validated the module's weights, or else a new one."""
        if self._loaded or (is_sharded(trainer) and "run" in self.state):
            return str(self.state.get("run", self.stamp.run))
        return run_of_weights(self.stamp.folder, self.stamp.weights, self._record.number) or new_name()

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        self._tracker.before_batch()

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        self._tracker.after_batch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow_best()  # one may have been saved after the last step
        if (observation := self._tracker.end_pass()) is not None:
            self._record.last = observation
            if self.gate_set is not None and observation.trained:
                self.gate_set.observe(observation)
            self._write(trainer)

    def on_test_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        self._tracker.after_batch()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        call, trained = self._record, self._end_epoch(trainer)
        call.last = final = self._tracker.final(trained.scalars)
        if (best := call.best) is not None and self._best is not None:
            if on_first_rank(
                trainer, lambda: best.step == final.step and best.weights in ("", final.weights)
            ):
                call.best = final
            elif self.gate_set is not None and self.gate_set.wants_best:
                call.best = self._tracker.close_on_checkpoint(best, self._best.path)
        self._final_weights = self._tracker.fingerprint()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.call is None:
            return
        call, gate_set = self.call, self.gate_set
        if call.trained and call.last and (weights := self._tracker.fingerprint()) != self._final_weights:
            why = "the weights were changed after training had ended. Call trainer.validate."
            call.last = Observation("val", call.last.epoch, call.last.step, weights, trained=True, unseen=why)
            self._tracker.seen.append(weights)
        call.status = "failed" if is_tuning() else "finished"
        call.weights = self._tracker.seen
        self.call = None
        self.state = {"run": call.run}
        verdicts = None if is_tuning() else on_first_rank(trainer, lambda: self._conclude(trainer, call))
        try:
            if gate_set is not None:
                gate_set.conclude(verdicts)
        except Exception as error:
            self.verdict_raised = error
            raise

    def _conclude(self, trainer: Trainer, call: Call) -> list[Verdict]:
        folder = self.stamp.folder
        if call.function == "fit" and not call.trained:  # as when a run that has ended is resumed
            weights = self._tracker.fingerprint()
            same = (
                one
                for one in earlier_calls(folder, call.number)
                if one.trained and one.weights[-1:] == [weights]
            )
            trained = next(same, None)
            call.run = trained.run if trained else new_name()
            # A job that was killed after its last epoch and is resumed has validated these very weights.
            is_requeued = self._loaded and trained is not None and trained.status != "finished"
            if is_requeued and trained and trained.last and trained.last.weights == weights:
                call.last, call.stopped_by = trained.last, trained.stopped_by
        facts = facts_of(folder, call)
        verdicts, finished = self.gate_set.judge(facts) if self.gate_set else ([], True)
        with sparing_training(trainer, f"The verdict could not be written to {folder}") as failure:
            write_call(folder, call)
            standing = standing_failures(self._earlier_verdict, call, verdicts)
            write_verdicts(folder, call, [*verdicts, *standing], finished and not shares_folder(folder, call))
        return (
            self.gate_set.judge(replace(facts, doubt=failure[0]))[0]
            if failure and self.gate_set
            else verdicts
        )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        call, self.call = self.call, None
        if call is None:
            return
        call.status = "failed"
        if trainer.is_global_zero:
            with suppress(OSError):
                write_call(self.stamp.folder, call)
                write_verdicts(self.stamp.folder, call, [], finished=False)
        if self.gate_set is not None:
            self.gate_set.conclude(None)


def journal_of(trainer: Trainer) -> Journal | None:
    """Return the Trainer's Journal."""
    return next((one for one in callbacks_of(trainer) if isinstance(one, Journal)), None)


def install_journal(trainer: Trainer) -> Journal:
    """Make sure that the Trainer has a Journal, in its place and open."""
    journal = journal_of(trainer) or Journal()
    put_before_checkpoints(trainer, journal)
    if journal.call is None:
        journal.open(trainer)
    return journal


def withdraw_verdict(trainer: Trainer, exception: BaseException) -> None:
    """Take the folder's verdict away after a crash, which may have come before any callback was set up."""
    judged = (journal := journal_of(trainer)) is not None and journal.verdict_raised is exception
    judged |= is_spawned(trainer) and "GateFailed: " in str(exception)  # the parent gets only its text
    if trainer.is_global_zero and trainer.state.fn != "predict" and not judged:
        with suppress(OSError):
            remove(f"{own_folder(trainer)}/verdict.json")
