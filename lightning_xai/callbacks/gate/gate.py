"""The Gate callback."""

import os
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_xai.callbacks.gate.sources import Measurement, OurScalar, UsersScalar, find_source
from lightning_xai.callbacks.gate.verdicts import Verdict, raise_if_broken, show_verdicts, write_verdicts
from lightning_xai.callbacks.recorder import Recorder, install_recorder, recorder_of
from lightning_xai.engine.compat import callbacks_of, logged_step, without_minimums
from lightning_xai.engine.observer import BaseObserver, XAICallback, observers_of
from lightning_xai.engine.publisher import run_folder
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.engine.stages import find_stages
from lightning_xai.records.judge import Limits, judge
from lightning_xai.records.names import check_choice, check_count
from lightning_xai.records.run import Run, load_run


class Gate(XAICallback):
    """Fails the run when a scalar breaks a limit. A NaN, a stale value or no value at all fails too.

    It judges the last validation (or the test), never the sanity check. The checkpoint, TensorBoard's events
    and `xai/verdict.json` are written first; then `GateFailed` names every broken gate.

    Args:
        metric: One of our scalars, such as `fgsm/val/accuracy`, or one that you log.
        min: The lowest value that passes.
        max: The highest value that passes.
        baseline: A stored run or its log directory, whose last value of `metric` the next two count from.
        max_drop: How far below the baseline the value may be.
        max_rise: How far above it.
        after_epoch: Judge from this epoch on, counted from 0.
        patience: Stop training once the gate is broken in this many validations in a row, whatever
            `min_epochs` says. By default training runs to its end.
        stage: `"test"` for a scalar of your own that only `trainer.test` logs, unless its name says so.
        every_n_epochs: Count towards `patience` only in every n-th epoch.
        name: Names it in the verdict; by default the metric.
    """

    default_name = "gate"

    def __init__(
        self,
        metric: str,
        min: float | None = None,
        max: float | None = None,
        *,
        baseline: str | os.PathLike[str] | Run | None = None,
        max_drop: float | None = None,
        max_rise: float | None = None,
        after_epoch: int = 0,
        patience: int | None = None,
        stage: Literal["val", "test"] | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_epochs, name)
        if not isinstance(metric, str) or not metric:
            raise TypeError(f"`metric` must be a scalar's name, such as 'fgsm/val/accuracy'; got {metric!r}.")
        self.limits = Limits(min, max, max_drop, max_rise)
        if self.limits.relative != (baseline is not None):
            raise ValueError("`baseline` goes together with `max_drop` or `max_rise`. Pass both or neither.")
        check_count("after_epoch", after_epoch, 0)
        check_count("patience", 0 if patience is None else patience, 0)
        check_choice("stage", stage or "val", ("val", "test"))
        self.name = metric if name is None else str(name)
        self.metric, self.baseline = metric, baseline
        self.stage: str | None = stage
        self.after_epoch, self.patience = after_epoch, patience
        self._source: OurScalar | UsersScalar | None = None
        self._baseline_value: float | None = None
        self._stopping = ExitStack()
        self._folder, self._step = "", 0
        # Within one call of the Trainer: whether it saw a pass, got a value, and stopped the run; and whether
        # the verdict of an earlier call stands if this one gives no value.
        self._saw_pass = self._has_value = self._stopped = self._rests = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_source": None, "_stopping": ExitStack()}

    @property
    def state_key(self) -> str:
        return f"lightning_xai.Gate[{self.name}, {self.limits}, {self.after_epoch}, {self.patience}]"

    @property
    def verdict(self) -> Verdict:
        """The gate's judgement so far."""
        if "verdict" in self.state:
            return Verdict(**self.state["verdict"])
        since = f" from epoch {self.after_epoch} on" if self.after_epoch else ""
        kind = "test" if self.stage == "test" else "validation"
        reason = f"{self.metric} was never judged against {self.limits}: no {kind} ran{since}."
        return Verdict(self.name, self.metric, self.limits.given, False, reason)

    @property
    def awaits_test(self) -> bool:
        """Whether only `trainer.test` can give its value, and has not yet."""
        return self.stage == "test" and "verdict" not in self.state

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        same_trainer = self.belongs_to(trainer)
        super().setup(trainer, pl_module, stage)
        self._source, self._saw_pass, self._has_value, self._stopped = None, False, False, False
        if stage == "predict":
            return
        self._folder = run_folder(trainer)
        # First of all, so that an earlier run's verdict cannot stand for one that goes on to crash.
        on_first_rank(trainer, lambda: write_verdicts(self._folder, [], finished=False))
        if observers_of(trainer) or self.metric.startswith(f"{Recorder.default_name}/"):
            install_recorder(trainer, stage)
        source = find_source(self.metric, trainer, _default_names(BaseObserver))
        self._baseline_value = on_first_rank(trainer, self._read_baseline)
        ours = isinstance(source, OurScalar)
        self.stage = source.stage if ours else self.stage or source.stage
        elsewhere = self.stage is not None and (self.stage == "test") != (stage == "test")
        self._source = None if elsewhere else source
        maybe_elsewhere = self.stage is None and (same_trainer or stage == "test")
        self._rests = not self._fitting and "verdict" in self.state and (elsewhere or maybe_elsewhere)
        if not self._rests and (elsewhere or not self._fitting):
            self.state.pop("verdict", None)

    def _read_baseline(self) -> float | None:
        if self.baseline is None:
            return None
        run = self.baseline if isinstance(self.baseline, Run) else load_run(self.baseline)
        return run.having(self.metric).scalars[self.metric]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(self._source, OurScalar) and (recorder := recorder_of(trainer)):
            loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            stages = find_stages(
                "test" if trainer.testing else "val", loaders, recorder.settings.reader.multilabel
            )
            self._source.check_stages([stage.name for stage in stages])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = logged_step(trainer)
        if self._source is None:
            return
        values, early = self._source.fresh(), self._fitting and trainer.current_epoch < self.after_epoch
        if trainer.sanity_checking or self._stopped or early:
            return
        self._saw_pass = True
        if values:
            self._judge(trainer, values, trainer.current_epoch)
        elif not self._rests:
            absence = self._source.absence()
            reason = f"{self.metric} has no value in the last pass to meet {self.limits}: {absence.why}"
            self.state["verdict"] = asdict(Verdict(self.name, self.metric, self.limits.given, False, reason))
            if absence.unknown and not self._has_value and isinstance(self._source, OurScalar):
                self._stop(trainer)

    on_test_start = on_validation_start
    on_test_end = on_validation_end

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Judge a scalar of the training loop, which is complete only once its epoch has ended."""
        if not isinstance(self._source, UsersScalar):
            return
        values, epoch = self._source.fresh(), trainer.current_epoch - 1
        if self._stopped or epoch < self.after_epoch:
            return
        if values:
            self._judge(trainer, values, epoch)
        elif self._saw_pass and self._source.absence().unknown:  # not after a whole epoch with validation
            self._stop(trainer)

    on_train_end = on_train_epoch_start

    def _judge(self, trainer: Trainer, values: list[Measurement], epoch: int) -> None:
        judged = [(judge(v.number, self.limits, self._baseline_value, v.rounding), v.number) for v in values]
        broken, number = next((pair for pair in judged if pair[0]), judged[0])
        reason = f"{self.metric} {broken or f'is {number:.6g}, within {self.limits}'}."
        facts = (reason, number, self._baseline_value, epoch, trainer.global_step)
        self.state["verdict"] = asdict(Verdict(self.name, self.metric, self.limits.given, not broken, *facts))
        self._has_value = True
        if self._fitting and self.patience is not None and (epoch + 1) % self.every_n_epochs == 0:
            self.state["strikes"] = self.state.get("strikes", 0) + 1 if broken else 0
            if broken and self.state["strikes"] >= self.patience:
                self._stop(trainer)

    def _stop(self, trainer: Trainer) -> None:
        """End training in the usual way, so that the checkpoint is saved; `teardown` then raises."""
        self._stopped = True
        if self._fitting:
            first = next(one for one in callbacks_of(trainer) if isinstance(one, Gate))
            first._stopping.enter_context(without_minimums(trainer))
            trainer.should_stop = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        judged_step = self.verdict.step
        if self._fitting and self.verdict.passed and (judged_step or 0) < trainer.global_step:
            if self._has_value:
                warnings.warn(
                    f"The gate on {self.metric} judged the weights of step {judged_step}, and training went "
                    f"on to step {trainer.global_step}. Call trainer.validate to judge the final weights.",
                    stacklevel=1,
                )
            else:  # the verdict came with the checkpoint, and is about weights from before this run
                del self.state["verdict"]
        gates = [callback for callback in callbacks_of(trainer) if isinstance(callback, Gate)]
        if self is gates[-1]:
            self._conclude(trainer, gates, "test" if stage == "test" else "val")

    def _conclude(self, trainer: Trainer, gates: list["Gate"], stage: str) -> None:
        """Write the verdicts of all gates, and only then raise, on every rank."""
        due = [gate.verdict for gate in gates if stage == "test" or not gate.awaits_test]
        for gate in gates:
            gate._stopping.close()
            if stage != "test" and gate.awaits_test:
                rank_zero_info(f"The gate on {gate.metric} waits for trainer.test.")

        def write() -> None:
            write_verdicts(self._folder, [gate.verdict for gate in gates], finished=len(due) == len(gates))
            if due:
                show_verdicts(trainer, self._folder, due, stage, max(gate._step for gate in gates))

        on_first_rank(trainer, write)
        raise_if_broken(due, self._folder)


def _default_names(kind: type[BaseObserver]) -> set[str]:
    own = {kind.default_name} if hasattr(kind, "default_name") else set()
    return own.union(*map(_default_names, kind.__subclasses__()))
