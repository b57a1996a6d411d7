"""Judging all gates of a Trainer, during and after one of its calls."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_xai.callbacks.gate.names import is_promised
from lightning_xai.callbacks.gate.verdicts import raise_if_broken, show_verdicts
from lightning_xai.engine.compat import logged_step, without_minimums
from lightning_xai.engine.faults import sparing_training
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.records.calls import Call, Facts, Observation
from lightning_xai.records.gates import Criterion, judge_gate
from lightning_xai.records.verdicts import Verdict


@dataclass
class Watch:
    """One gate during one call.

    Attributes:
        gate: Has the `state` that counts its broken validations in a row, and takes the `verdict`.
        patience: As for the Gate.
        has_value: Whether its scalar has had a value in this call.
    """

    gate: Any
    criterion: Criterion
    baselines: list[Facts]
    patience: int | None
    has_value: bool = False


@dataclass
class GateKeeper:
    """Stops the training that a gate has run out of patience with, and fails the call."""

    trainer: Trainer
    folder: str
    call: Call
    watches: list[Watch] = field(default_factory=list)
    wants_best: bool = False
    _stopping: ExitStack = field(default_factory=ExitStack)

    def _verdicts(self, watches: list[Watch], observation: Observation) -> list[Verdict]:
        """Judge one observation as if it were the last."""
        facts = Facts(self.folder, {"val": observation}, observation)
        return (
            on_first_rank(
                self.trainer, lambda: [judge_gate(one.criterion, facts, one.baselines) for one in watches]
            )
            if watches
            else []
        )

    def _begun(self, observation: Observation) -> list[Watch]:
        return [
            one
            for one in self.watches
            if not one.criterion.is_of_the_test and observation.epoch >= one.criterion.after_epoch
        ]

    def observe(self, fresh: Observation) -> None:
        watches = [one for one in self._begun(fresh) if one.patience is not None or not one.has_value]
        for watch, verdict in zip(watches, self._verdicts(watches, fresh), strict=True):
            if verdict.value is None:
                continue
            watch.has_value, gate = True, watch.gate
            if watch.patience is not None and (fresh.epoch + 1) % gate.every_n_epochs == 0:
                gate.state["strikes"] = 0 if verdict.passed else gate.state.get("strikes", 0) + 1
                if gate.state["strikes"] >= max(watch.patience, 1):
                    self.call.stopped_by.append(watch.criterion.metric)
                    self._stop()

    def check_names(self, known: Observation) -> None:
        watches = [
            one
            for one in self._begun(known)
            if not one.has_value and not is_promised(one.criterion.metric, self.trainer)
        ]
        if any(verdict.unknown for verdict in self._verdicts(watches, known)):
            self._stop()

    def _stop(self) -> None:
        """End training in the usual way, so that the checkpoint is saved."""
        self._stopping.enter_context(without_minimums(self.trainer))
        self.trainer.should_stop = True

    def _waits(self, watch: Watch, verdict: Verdict) -> bool:
        return watch.criterion.is_of_the_test and self.call.function != "test" and verdict.value is None

    def judge(self, facts: Facts) -> tuple[list[Verdict], bool]:
        verdicts = [judge_gate(watch.criterion, facts, watch.baselines) for watch in self.watches]
        return verdicts, not any(map(self._waits, self.watches, verdicts))

    def conclude(self, verdicts: list[Verdict] | None) -> None:
        self._stopping.close()
        due = []
        for watch, verdict in zip(self.watches, verdicts or (), strict=False):
            watch.gate.verdict, watch.gate.awaits_test = verdict, self._waits(watch, verdict)
            if watch.gate.awaits_test:
                rank_zero_info(f"The gate on {verdict.metric} waits for trainer.test.")
            else:
                due.append(verdict)
        if due and self.trainer.is_global_zero:
            with sparing_training(self.trainer, "The verdicts could not be shown"):
                stage = "test" if self.call.function == "test" else "val"
                show_verdicts(self.trainer, self.folder, due, stage, logged_step(self.trainer))
        raise_if_broken(due, self.folder)
