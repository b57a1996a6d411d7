"""The Gate callback."""

import os
from typing import Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_xai.callbacks.gate.gate_set import GateEntry, GateSet
from lightning_xai.callbacks.gate.names import check_name, check_stage, is_ours
from lightning_xai.callbacks.recorder import Recorder, install_recorder, recorder_of
from lightning_xai.engine.best import best_saver
from lightning_xai.engine.journal import install_journal, withdraw_verdict
from lightning_xai.engine.observer import XAICallback, observers_of
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.engine.stages import find_stages
from lightning_xai.records.calls import Facts
from lightning_xai.records.gates import Criterion, baseline_values, judge_gate, load_baselines
from lightning_xai.records.judge import Limits
from lightning_xai.records.names import check_count
from lightning_xai.records.run import Run
from lightning_xai.records.verdicts import Verdict

Baseline = str | os.PathLike[str] | Run


class Gate(XAICallback):
    """Fails the run when a scalar breaks a limit. A NaN, a stale value or no value at all fails too.

    It judges the weights that training has ended with (or the test), never the sanity check. The checkpoint,
    TensorBoard's events and `xai/verdict.json` are written first; then `GateFailed` names every broken gate.

    Args:
        metric: One of our scalars, such as `fgsm/val/accuracy`, or one that you log. `*` stands for any
            text between two slashes, and every scalar that fits must pass: `slices/val/label=*/accuracy`.
        min: The lowest value that passes.
        max: The highest value that passes.
        baseline: A stored run or its log directory, whose value of `metric` the next two count from. Or
            several, of other seeds, whose spread then counts.
        max_drop: How far below the baseline the value may be.
        max_rise: How far above it.
        alpha: Fail only where the paired samples show, at this level, that the change exceeds its limit.
            The test respects groups, and is corrected for the number of scalars that `*` stands for.
        weights: `"best"` judges the Trainer's best checkpoint, and that of each baseline.
        after_epoch: Judge from this epoch on, counted from 0.
        patience: Stop training once the gate is broken in this many validations in a row, whatever
            `min_epochs` says. By default training runs to its end.
        stage: `"test"` for a scalar of your own that only `trainer.test` logs, unless its name says so.
        every_n_epochs: Count towards `patience` only in every n-th epoch.
        name: Names it in the verdict; by default the metric.

    Attributes:
        verdict: Its judgement at the end of the Trainer's last call.
        awaits_test: Whether only `trainer.test` can give its value, and has not yet.
    """

    default_name = "gate"

    def __init__(
        self,
        metric: str,
        min: float | None = None,
        max: float | None = None,
        *,
        baseline: Baseline | list[Baseline] | None = None,
        max_drop: float | None = None,
        max_rise: float | None = None,
        alpha: float | None = None,
        weights: Literal["last", "best"] = "last",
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
        self.baselines = (
            []
            if baseline is None
            else [baseline]
            if isinstance(baseline, str | os.PathLike | Run)
            else list(baseline)
        )
        if self.limits.relative != bool(self.baselines):
            raise ValueError("`baseline` goes together with `max_drop` or `max_rise`. Pass both or neither.")
        check_count("patience", 0 if patience is None else patience, 0)
        self.name = metric if name is None else str(name)
        self.metric, self.patience = metric, patience
        self.criterion = Criterion(metric, self.limits, self.name, alpha, weights, after_epoch, stage)
        self._forget_verdict()

    def _forget_verdict(self) -> None:
        self.verdict: Verdict = judge_gate(self.criterion, Facts("", {}))
        self.awaits_test = self.criterion.is_of_the_test

    @property
    def state_key(self) -> str:
        own = self.criterion
        further = f", {own.alpha}, {own.weights}" if own.alpha or own.weights == "best" else ""
        return f"lightning_xai.Gate[{self.name}, {self.limits}, {own.after_epoch}, {self.patience}{further}]"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "predict":
            return
        self._forget_verdict()
        journal = install_journal(trainer)
        if observers_of(trainer) or self.metric.startswith(f"{Recorder.default_name}/"):
            install_recorder(trainer, stage)
        check_name(self.metric, trainer)
        best = self.criterion.weights == "best"
        if best and stage == "fit" and best_saver(trainer) is None:
            raise ValueError(
                "weights='best' needs a best checkpoint. Add ModelCheckpoint(monitor=...) to the Trainer."
            )
        assert journal.call is not None
        if not isinstance(gate_set := journal.gate_set, GateSet):
            gate_set = journal.gate_set = GateSet(trainer, journal.stamp.folder, journal.call)
        baselines = on_first_rank(trainer, lambda: self._read_baselines(journal.stamp.folder))
        gate_set.entries.append(GateEntry(self, self.criterion, baselines, self.patience))
        gate_set.wants_best |= best
        journal.call.gates.append(type(self).__name__)

    def _read_baselines(self, own: str) -> list[Facts]:
        baselines = load_baselines(self.baselines, own)
        for baseline in baselines:
            baseline_values(self.criterion, baseline)
        return baselines

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recorder = recorder_of(trainer)
        if recorder and is_ours(self.metric, trainer) and self.criterion.is_of_the_test == trainer.testing:
            kind, loaders = (
                ("test", trainer.test_dataloaders) if trainer.testing else ("val", trainer.val_dataloaders)
            )
            stages = [stage.name for stage in find_stages(kind, loaders, recorder.settings.label_stages)]
            if not trainer.global_step or trainer.state.fn != "fit":  # later, it would cost training
                check_stage(self.metric, stages)

    on_test_start = on_validation_start

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        withdraw_verdict(trainer, exception)
