"""Handing results to the Trainer's loggers."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_xai.records.run import xai_folder
from lightning_xai.render.writers import Pages


def run_folder(trainer: Trainer) -> str:
    """Return the folder of the stored run. All ranks must call it."""
    return xai_folder(trainer.log_dir or trainer.default_root_dir)


def logged_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs this pass's scalars, which is not `global_step`."""
    return int(trainer.callback_metrics.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))


def tensorboard_writers(trainer: Trainer) -> list[Any]:
    """Return the writer of each TensorBoard logger, from either of Lightning's two packages."""
    return [
        logger.experiment  # type: ignore[attr-defined]
        for logger in trainer.loggers
        if any(kind.__name__ == "TensorBoardLogger" for kind in type(logger).__mro__)
    ]


def show(trainer: Trainer, pages: Pages, folder: str, step: int) -> bool:
    """Send pictures and tables to TensorBoard, or else to files. Return whether they went to files."""
    writers = tensorboard_writers(trainer)
    for writer in writers:
        pages.to_tensorboard(writer, step)
    if not writers:
        pages.to_files(folder)
    return not writers


def log_scalars(module: LightningModule, scalars: Mapping[str, float]) -> None:
    """Log values that every rank agrees on, without rounding them to float32."""
    dtype = torch.float32 if module.device.type == "mps" else torch.float64
    values = torch.tensor(list(scalars.values()), dtype=dtype, device=module.device)
    for name, value in zip(scalars, values, strict=True):
        # Lightning warns unless it syncs, and the maximum of equal values is exact.
        module.log(name, value, batch_size=1, reduce_fx="max", sync_dist=module.trainer.world_size > 1)


def users_scalars(trainer: Trainer, ours: set[str]) -> dict[str, float]:
    """Return the values that the user has logged, given the names of our callbacks."""
    return {
        name: float(value)
        for name, value in trainer.callback_metrics.items()
        if not ("/" in name and name.partition("/")[0] in ours) and value.numel() == 1
    }
