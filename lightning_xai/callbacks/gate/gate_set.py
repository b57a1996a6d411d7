"""Judging all gates of a Trainer, during and after one of its calls."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_xai.callbacks.gate.names import is_promised, looks_mistyped
from lightning_xai.callbacks.gate.verdicts import raise_if_broken, show_verdicts
from lightning_xai.engine.compat import logged_step, without_minimums
from lightning_xai.engine.faults import sparing_training
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.records.calls import Call, Facts, Observation
from lightning_xai.records.gates import Criterion, judge_gate
from lightning_xai.records.verdicts import Verdict


@dataclass
class GateEntry:
    """One gate during one call.

    Attributes:
        gate: Has the `state` that counts its broken validations in a row, and takes the `verdict`.
        patience: After how many failed validations in a row to stop training, or None.
        has_value: Whether its scalar has had a value in this call.
        has_warned: Whether we have said that it has had none so far.
    """

    gate: Any
    criterion: Criterion
    baselines: list[Facts]
    patience: int | None
    has_value: bool = False
    has_warned: bool = False


@dataclass
class GateSet:
    """Stops the training that a gate has run out of patience with, and fails the call."""

    trainer: Trainer
    folder: str
    call: Call
    entries: list[GateEntry] = field(default_factory=list)
    wants_best: bool = False
    _stopping: ExitStack = field(default_factory=ExitStack)

    def _verdicts(self, entries: list[GateEntry], observation: Observation) -> list[Verdict]:
        """Judge one observation as if it were the last."""
        facts = Facts(self.folder, {"val": observation}, observation)
        return (
            on_first_rank(
                self.trainer, lambda: [judge_gate(one.criterion, facts, one.baselines) for one in entries]
            )
            if entries
            else []
        )

    def _begun(self, observation: Observation) -> list[GateEntry]:
        return [
            one
            for one in self.entries
            if not one.criterion.is_of_the_test and observation.epoch >= one.criterion.after_epoch
        ]

    def observe(self, fresh: Observation) -> None:
        entries = [one for one in self._begun(fresh) if one.patience is not None or not one.has_value]
        for entry, verdict in zip(entries, self._verdicts(entries, fresh), strict=True):
            if verdict.value is None:
                continue
            entry.has_value, gate = True, entry.gate
            if entry.patience is not None and (fresh.epoch + 1) % gate.every_n_epochs == 0:
                gate.state["strikes"] = 0 if verdict.passed else gate.state.get("strikes", 0) + 1
                if gate.state["strikes"] >= max(entry.patience, 1):
                    self.call.stopped_by.append(entry.criterion.metric)
                    self._stop()

    def check_names(self, known: Observation) -> None:
        entries = [
            one
            for one in self._begun(known)
            if not one.has_value and not is_promised(one.criterion.metric, self.trainer)
        ]
        for entry, verdict in zip(entries, self._verdicts(entries, known), strict=True):
            metric = entry.criterion.metric
            if not verdict.unknown:
                continue
            if on_first_rank(self.trainer, partial(looks_mistyped, metric, known.scalars, self.trainer)):
                self._stop()
            elif not entry.has_warned:  # the module may log it only in some epochs
                entry.has_warned = True
                rank_zero_warn(
                    f"Nothing has logged {metric!r} yet. Its gate fails unless the last epoch does."
                )

    def _stop(self) -> None:
        """End training in the usual way, so that the checkpoint is saved."""
        self._stopping.enter_context(without_minimums(self.trainer))
        self.trainer.should_stop = True

    def _waits(self, entry: GateEntry, verdict: Verdict) -> bool:
        return entry.criterion.is_of_the_test and self.call.function != "test" and verdict.value is None

    def judge(self, facts: Facts) -> tuple[list[Verdict], bool]:
        verdicts = [judge_gate(entry.criterion, facts, entry.baselines) for entry in self.entries]
        return verdicts, not any(map(self._waits, self.entries, verdicts))

    def conclude(self, verdicts: list[Verdict] | None) -> None:
        self._stopping.close()
        due = []
        for entry, verdict in zip(self.entries, verdicts or (), strict=False):
            entry.gate.verdict, entry.gate.awaits_test = verdict, self._waits(entry, verdict)
            if entry.gate.awaits_test:
                rank_zero_info(f"The gate on {verdict.metric} waits for trainer.test.")
            else:
                due.append(verdict)
        if due and self.trainer.is_global_zero:
            with sparing_training(self.trainer, "The verdicts could not be shown"):
                stage = "test" if self.call.function == "test" else "val"
                show_verdicts(self.trainer, self.folder, due, stage, logged_step(self.trainer))
        raise_if_broken(due, self.folder)
