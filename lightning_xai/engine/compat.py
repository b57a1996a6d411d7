"""Every use of Lightning's private parts, so that a new release of Lightning has one file to break."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import nn


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's own list of callbacks."""
    return trainer.callbacks  # type: ignore[attr-defined,no-any-return]


def put_first(trainer: Trainer, callback: Callback) -> None:
    """Move or add a callback to the front, in a new list, because Lightning is going through the old one."""
    trainer.callbacks = [callback, *(one for one in callbacks_of(trainer) if one is not callback)]  # type: ignore[attr-defined]
    callback.log, callback.log_dict = trainer.lightning_module.log, trainer.lightning_module.log_dict  # type: ignore[attr-defined]


def logged_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs this pass's scalars, which is not `global_step`."""
    return int(trainer.callback_metrics.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))


def is_spawned(trainer: Trainer) -> bool:
    """Tell whether this process hands its scalars back to a parent, as under `ddp_spawn`."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def takes_turns(combined: Any) -> bool:
    """Tell whether a `CombinedLoader` goes through its loaders one after another."""
    return bool(combined._mode == "sequential")


def sharded_sampler(sampler: Any) -> Any:
    """Return the sampler that Lightning has wrapped in order to shard it, or None."""
    return getattr(sampler.dataset, "_sampler", None)


def attached_trainer(module: nn.Module) -> Trainer | None:
    """Return the Trainer that a module belongs to, if any."""
    return getattr(module, "_trainer", None)


def step_compiler(module: nn.Module) -> Callable[[Any], Any] | None:
    """Return what has compiled the steps of a LightningModule that was given to `torch.compile` whole."""
    return (getattr(module, "_compiler_ctx", None) or {}).get("dynamo_ctx")


@contextmanager
def without_inference_mode(trainer: Trainer) -> Iterator[None]:
    """Make `validate` and `test` run under `no_grad`."""
    modes = [(loop, loop.inference_mode) for loop in (trainer.validate_loop, trainer.test_loop)]
    for loop, _ in modes:
        loop.inference_mode = False
    try:
        yield
    finally:
        for loop, mode in modes:
            loop.inference_mode = mode


@contextmanager
def without_minimums(trainer: Trainer) -> Iterator[None]:
    """Let `should_stop` take effect whatever `min_epochs` and `min_steps` say."""
    loop = trainer.fit_loop
    minimums = loop.min_epochs, loop.epoch_loop.min_steps
    loop.min_epochs, loop.epoch_loop.min_steps = 0, None
    try:
        yield
    finally:
        loop.min_epochs, loop.epoch_loop.min_steps = minimums
