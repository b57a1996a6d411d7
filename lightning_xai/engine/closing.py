"""A validation pass of our own at the end of `fit`, unnoticed by the module and the other callbacks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pickle import UnpicklingError
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_xai.engine.compat import validation_batches
from lightning_xai.engine.conductor import Conductor
from lightning_xai.engine.publisher import Closing
from lightning_xai.engine.stages import find_stages
from lightning_xai.engine.stamp import Stamp
from lightning_xai.model.checkpoints import read_weights
from lightning_xai.model.fingerprints import weights_fingerprint
from lightning_xai.model.isolation import attributes_kept, untouched

Attributes = dict[tuple[torch.nn.Module, str], Any]


def run_closing_pass(
    trainer: Trainer,
    conductor: Conductor,
    closing: Closing,
    stamp: Stamp,
    flags: Attributes,
    checkpoint: str = "",
) -> None:
    """Run the module's `validation_step`, and none of its hooks, for the callbacks that are owed a pass.

    Args:
        trainer: One whose training has ended.
        conductor: That of the call.
        closing: What the pass is for.
        stamp: That of the call.
        flags: The attributes that hooks set for a validation.
        checkpoint: The weights to use, if not the module's own.
    """
    module = trainer.lightning_module
    with (
        untouched(module),
        _weights_of(checkpoint, trainer) if checkpoint else nullcontext(),
        _unnoticed(trainer),
    ):
        for (owner, name), value in flags.items():
            vars(owner)[name] = value
        stamp.weights = stamp.weights or weights_fingerprint(module)
        conductor.start("val", trainer.val_dataloaders, closing)
        try:
            for batch, loader, arguments in validation_batches(trainer):
                conductor.before_step(batch, loader)
                conductor.after_step(batch, trainer.strategy.validation_step(*arguments), loader)
        finally:
            conductor.close()
        conductor.finish(module)
    conductor.publish()


@contextmanager
def _unnoticed(trainer: Trainer) -> Iterator[None]:
    """Let nothing stay of what a step logs, collects, or draws from its loader's generator."""
    module, loggers, stage = trainer.lightning_module, trainer.loggers, trainer.state.stage
    loaders = [one.loader for one in find_stages("val", trainer.val_dataloaders, {})]
    owners = [owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None))]
    generators = [
        (own, own.get_state())
        for owner in owners
        if isinstance(own := getattr(owner, "generator", None), torch.Generator)
    ]
    with attributes_kept(module):
        vars(module).update(log=_nothing, log_dict=_nothing, print=_nothing)
        trainer.loggers, trainer.validating = [DummyLogger() for _ in loggers], True
        try:
            yield
        finally:
            trainer.loggers, trainer.state.stage = loggers, stage
            for generator, state in generators:
                generator.set_state(state)


def _nothing(*arguments: object, **options: object) -> None:
    pass


@contextmanager
def _weights_of(checkpoint: str, trainer: Trainer) -> Iterator[None]:
    own = {
        name: value for name, value in trainer.lightning_module.state_dict().items() if torch.is_tensor(value)
    }
    try:
        weights = trainer.strategy.checkpoint_io.load_checkpoint(checkpoint)["state_dict"]
    except UnpicklingError:  # torch refuses objects among the hyperparameters
        weights = read_weights(checkpoint)
    saved = {name: value.to("cpu", copy=True) for name, value in own.items()}
    try:
        for name, value in own.items():
            value.copy_(weights[name])
        yield
    finally:
        for name, value in own.items():
            value.copy_(saved[name])
