"""Logging our scalars through Lightning, and reading the user's."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_xai.engine.compat import is_spawned, without_reduction
from lightning_xai.engine.loggers import would_alter
from lightning_xai.engine.observer import observers_of
from lightning_xai.engine.ranks import gather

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
    values = torch.tensor([scalars[name] for name in names], dtype=torch.float64).unbind()
    room = _MOST_LOGGED_SPAWNED if is_spawned(trainer) else _MOST_LOGGED
    rest = names[room:]
    with without_reduction(trainer):  # Lightning warns unless it syncs, and these are equal already
        for name, value in zip(names[:room], values, strict=False):
            shown = not any(would_alter(logger, name) for logger in trainer.loggers)
            rest += [] if shown else [name]
            options: dict[str, Any] = {
                "batch_size": 1,
                "reduce_fx": "max",
                "sync_dist": trainer.world_size > 1,
            }
            module.log(name, value, logger=None if shown else False, **options)
    trainer.callback_metrics.update(zip(names[room:], values[room:], strict=True))
    return {name: scalars[name] for name in rest}


def withdraw_scalars(trainer: Trainer, names: Iterable[str]) -> None:
    """Keep scalars out of what a spawned process hands back to its parent."""
    for name in names if is_spawned(trainer) else ():
        trainer.callback_metrics.pop(name, None)


class UsersScalars:
    """Tells which of the user's scalars are new. Lightning keeps old values, so only a new tensor is one."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._seen: dict[str, torch.Tensor] = {}
        self.names: set[str] = set()

    def fresh(self) -> dict[str, list[float]]:
        """Return each rank's value of those that were logged since the last look. All ranks must call it."""
        old, self._seen = self._seen, users_scalars(self._trainer)
        mine = {
            name: float(value)
            for name, value in self._seen.items()
            if name not in old or value.data_ptr() != old[name].data_ptr()
        }
        found: dict[str, list[float]] = {}
        for name, value in (item for own in gather(self._trainer, mine) for item in own.items()):
            found.setdefault(name, []).append(value)
        self.names.update(found)
        return found


def users_scalars(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the values that the user has logged."""
    ours = {observer.name for observer in observers_of(trainer)}
    return {
        name: value
        for name, value in trainer.callback_metrics.items()
        if not ("/" in name and name.partition("/")[0] in ours) and value.numel() == 1
    }
