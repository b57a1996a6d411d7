"""The base class for a callback of one's own."""

from lightning.pytorch import LightningModule, Trainer

from lightning_xai.callbacks.recorder import install_recorder
from lightning_xai.engine.journal import withdraw_verdict
from lightning_xai.engine.observer import BaseObserver


class Observer(BaseObserver):
    """A callback that works from the Recorder's recording. Where a Trainer has no Recorder, it adds one."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        install_recorder(trainer, stage)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        withdraw_verdict(trainer, exception)
