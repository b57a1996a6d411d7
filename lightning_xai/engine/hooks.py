"""Lightning's hooks, handed to the Conductor on behalf of all observers."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_xai.engine.compat import without_inference_mode
from lightning_xai.engine.conductor import Conductor
from lightning_xai.engine.observer import BaseObserver, observers_of
from lightning_xai.engine.ranks import is_sharded, on_first_rank
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.stamp import Stamp
from lightning_xai.model.fingerprints import weights_fingerprint
from lightning_xai.records.calls import run_of_weights
from lightning_xai.records.report import Report


class HookHost(BaseObserver):
    """The one observer of a Trainer that Lightning's hooks reach.

    Attributes:
        conductor: That of the Trainer's call that is running.
        stands_aside: Whether to let a model of an unsupported task train, and not to raise.
        last_report: The results of the last validation or test.
    """

    settings: Settings
    stands_aside = False

    def __init__(self, every_n_epochs: int, name: str | None) -> None:
        super().__init__(every_n_epochs, name)
        self.conductor: Conductor | None = None
        self.last_report = Report()
        self._until_the_end = ExitStack()
        self._last_task: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        fresh = {"conductor": None, "last_report": Report(), "_until_the_end": ExitStack()}
        return super().__getstate__() | fresh

    def open(self, trainer: Trainer, stamp: Stamp) -> None:
        """Get ready for one call of the Trainer."""
        observers = [one for one in observers_of(trainer) if not (trainer.predicting and one.needs_labels)]
        names = [observer.name for observer in observers]
        for name in {name for name in names if names.count(name) > 1}:
            default = any(one.optional and one.name == name for one in observers)
            raise ValueError(
                f"Two callbacks are named {name!r}, and would log over each other. Set `name=`"
                f"{' on yours: the other is among the default callbacks' * default}."
            )
        for observer in observers:
            observer.check(trainer)
            if self.settings.task is not None and not observer.optional:
                observer.check_task(self.settings.task)
        callers = [type(one).__name__ for one in observers if one.calls_model and not one.optional]
        callers += ["Recorder(forward=...)"] * (self.settings.forward is not None)
        if callers and is_sharded(trainer):
            raise ValueError(
                f"{' and '.join(callers)} must call the model, which this strategy shards over the devices. "
                "Train with the callbacks that only read predictions, and run the others "
                "on the checkpoint with lightning_xai.evaluate."
            )
        # Without labels no step shows its task, so that of the last validation stands.
        settings = (
            replace(self.settings, task=self.settings.task or self._last_task)
            if trainer.predicting
            else self.settings
        )
        self.conductor, self.last_report = Conductor(trainer, self, settings, stamp), Report()
        self._until_the_end.callback(self.conductor.close)
        if any(observer.calls_model for observer in observers):
            # A tensor that the model caches under inference mode cannot take part in a gradient.
            self._until_the_end.enter_context(without_inference_mode(trainer))

    def _close(self) -> None:
        self._until_the_end.close()
        if self.conductor is not None:
            self._last_task = min(self.conductor.tasks, default=self._last_task)
            self.last_report, self.conductor = self.conductor.report, None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    @property
    def _running(self) -> Conductor:
        assert self.conductor is not None
        return self.conductor

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.start("val", trainer.val_dataloaders)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.start("test", trainer.test_dataloaders)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._running.before_step(batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._running.after_step(batch, outputs, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.finish(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.publish()

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A prediction has no Journal, and joins the run that has seen its weights.
        stamp = self._running.stamp
        stamp.weights = "" if is_sharded(trainer) else weights_fingerprint(pl_module)
        stamp.run = on_first_rank(trainer, lambda: run_of_weights(stamp.folder, stamp.weights) or stamp.run)
        self._running.start("predict", trainer.predict_dataloaders)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.publisher.publish()
        for stored in self._running.publisher.stored:
            rank_zero_info(
                f"The predictions are stored under the stage {stored.stage!r} in {stored.location}"
            )

    on_predict_batch_start = on_test_batch_start = on_validation_batch_start
    on_predict_batch_end = on_test_batch_end = on_validation_batch_end
    on_predict_epoch_end = on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end
