"""Logging our scalars through Lightning, and reading the user's."""

from collections.abc import Iterable, Mapping

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_xai.engine.compat import is_spawned
from lightning_xai.engine.loggers import would_alter

_MOST_LOGGED = 1000  # each `self.log` makes a Metric, which is slow for the slices of a thousand classes
_MOST_LOGGED_SPAWNED = 100  # `ddp_spawn` returns its scalars through a pipe, and hangs if they fill it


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
    room = _MOST_LOGGED_SPAWNED if is_spawned(trainer) else _MOST_LOGGED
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
    for name in names if is_spawned(trainer) else ():
        trainer.callback_metrics.pop(name, None)


def users_scalars(trainer: Trainer, ours: set[str]) -> dict[str, float]:
    """Return the values that the user has logged, given the names of our callbacks."""
    return {
        name: float(value)
        for name, value in trainer.callback_metrics.items()
        if not ("/" in name and name.partition("/")[0] in ours) and value.numel() == 1
    }
