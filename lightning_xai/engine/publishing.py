"""Handing results to the Trainer's loggers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_xai.engine.loggers import send_pages, would_alter
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.records.run import xai_folder
from lightning_xai.render.writers import Pages

_MOST_LOGGED = 1000  # each `self.log` makes a Metric, which is slow for the slices of a thousand classes
_MOST_LOGGED_SPAWNED = 100  # `ddp_spawn` returns its scalars through a pipe, and hangs if they fill it


def run_folder(trainer: Trainer) -> str:
    """Return the folder of the stored run. All ranks must call it."""
    folder, logger = trainer.log_dir or trainer.default_root_dir, trainer.logger
    if logger is not None and logger.log_dir is None and type(logger).__name__ != "DummyLogger":
        # Such a logger's runs share one `log_dir`, and each has its own folder below, beside its checkpoints.
        folder = on_first_rank(trainer, lambda: f"{folder}/{_own_folder(logger)}")
    return xai_folder(folder)


def _own_folder(logger: Any) -> str:
    getattr(logger, "experiment", None)  # a run has no version until it has started
    return f"{logger.name}/{logger.version}"


def logged_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs this pass's scalars, which is not `global_step`."""
    return int(trainer.callback_metrics.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))


def show(trainer: Trainer, pages: Pages, folder: str, step: int) -> bool:
    """Send pictures and tables to the loggers, or else to files. Return whether they went to files."""
    taken = [send_pages(logger, pages, step) for logger in trainer.loggers]
    if not any(taken):
        pages.to_files(folder)
    return not any(taken)


def _is_spawned(trainer: Trainer) -> bool:
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def log_scalars(module: LightningModule, scalars: Mapping[str, float]) -> dict[str, float]:
    """Log values that every rank agrees on, without rounding them to float32.

    Returns:
        Those that monitors see but the loggers have yet to get: for which `self.log` has no room, or whose
        names a logger would alter.
    """
    trainer = module.trainer
    names = sorted(scalars, key=lambda name: ("=" in name, name.count("/")))
    dtype = torch.float32 if module.device.type == "mps" else torch.float64
    values = torch.tensor([scalars[name] for name in names], dtype=dtype, device=module.device).unbind()
    room = _MOST_LOGGED_SPAWNED if _is_spawned(trainer) else _MOST_LOGGED
    rest = names[room:]
    for name, value in zip(names[:room], values, strict=False):
        shown = not any(would_alter(logger, name) for logger in trainer.loggers)
        rest += [] if shown else [name]
        # Lightning warns unless it syncs, and the maximum of equal values is exact.
        module.log(
            name,
            value,
            batch_size=1,
            logger=None if shown else False,
            reduce_fx="max",
            sync_dist=trainer.world_size > 1,
        )
    trainer.callback_metrics.update(zip(names[room:], values[room:], strict=True))
    return {name: scalars[name] for name in rest}


def withdraw_scalars(trainer: Trainer, names: Iterable[str]) -> None:
    """Keep scalars out of what a spawned process hands back to its parent."""
    for name in names if _is_spawned(trainer) else ():
        trainer.callback_metrics.pop(name, None)


def users_scalars(trainer: Trainer, ours: set[str]) -> dict[str, float]:
    """Return the values that the user has logged, given the names of our callbacks."""
    return {
        name: float(value)
        for name, value in trainer.callback_metrics.items()
        if not ("/" in name and name.partition("/")[0] in ours) and value.numel() == 1
    }
