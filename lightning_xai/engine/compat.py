"""Every use of Lightning's private parts, so that a new release of Lightning has one file to break."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer
from lightning_utilities.core.imports import RequirementCache
from torch import nn

from lightning_xai.model.isolation import Overrides
from lightning_xai.step.verification.claims import LoggedScalar

# Before 2.6, a Trainer of `pytorch_lightning` refuses a callback that does not extend that package's class.
if TYPE_CHECKING or not RequirementCache("pytorch-lightning>=2.4,<2.6"):
    PortableCallback = Callback
else:
    import pytorch_lightning

    class PortableCallback(Callback, pytorch_lightning.Callback):
        """A callback for the Trainers of both of Lightning's packages."""


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's own list of callbacks."""
    return trainer.callbacks  # type: ignore[attr-defined,no-any-return]


def replace_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    """Give the Trainer a new list, because Lightning may be going through the old one."""
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def put_first(trainer: Trainer, callback: Callback) -> None:
    """Move or add a callback to the front."""
    replace_callbacks(trainer, [callback, *(one for one in callbacks_of(trainer) if one is not callback)])
    callback.log, callback.log_dict = trainer.lightning_module.log, trainer.lightning_module.log_dict  # type: ignore[attr-defined]


def put_before_checkpoints(trainer: Trainer, callback: Callback) -> None:
    """Move or add a callback to behind all others but those that save checkpoints."""
    others = [one for one in callbacks_of(trainer) if one is not callback]
    savers = trainer.checkpoint_callbacks
    rest = [one for one in others if not any(one is saver for saver in savers)]
    replace_callbacks(trainer, [*rest, callback, *savers])


def is_tuning() -> bool:
    """Tell whether the `fit` that is being torn down was only the Tuner's."""
    return type(sys.exc_info()[1]).__name__ == "_TunerExitException"


def can_validate(trainer: Trainer) -> bool:
    """Tell whether `fit` has validation batches, whether or not it has come to use them."""
    return trainer.enable_validation and not trainer.fit_loop.epoch_loop.val_loop.skip


def validation_batches(trainer: Trainer) -> Iterator[tuple[Any, int, tuple[Any, ...]]]:
    """Yield each validation batch of `fit` on its device, its loader's index, and the step's arguments."""
    loop, module = trainer.fit_loop.epoch_loop.val_loop, trainer.lightning_module
    assert loop._combined_loader is not None
    several = loop._is_sequential and loop.num_dataloaders > 1
    loop._combined_loader.limits = loop.max_batches
    takes_iterator = "dataloader_iter" in inspect.signature(module.validation_step).parameters
    for batch, number, index in loop._combined_loader:
        if takes_iterator:  # such a step moves the batch to its device itself
            yield batch, index, (iter([(batch, number, index)]),)
            continue
        batch = module._on_before_batch_transfer(
            trainer.precision_plugin.convert_input(batch), dataloader_idx=index
        )
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=index)
        named = loop._build_kwargs(batch, number, index if several else None)
        yield batch, index, loop._build_step_args_from_hook_kwargs(named, "validation_step")


def logged_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs this pass's scalars, which is not `global_step`."""
    return int(trainer.callback_metrics.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))


def logged_scalars(trainer: Trainer) -> list[LoggedScalar]:
    """Return what has been logged in the validation or the test that is ending, and in nothing before it."""
    results, values, found = trainer._results, trainer.callback_metrics, []
    for result in results.values() if results is not None else ():
        meta, name = result.meta, results._forked_name(result, on_step=False)[0]  # type: ignore[union-attr]
        if not result.has_reset and meta.on_epoch and name in values and values[name].numel() == 1:
            in_step = meta.fx.partition(".")[0].endswith(("_step", "_batch_end"))
            loader = (meta.dataloader_idx or 0) if in_step and meta.add_dataloader_idx else None
            metric = None if result.is_tensor else result.value
            is_mean = meta.is_mean_reduction or not in_step or metric is not None
            found.append(LoggedScalar(meta.name, float(values[name]), loader, is_mean, metric))
    return found


def returned_scalars(trainer: Trainer) -> list[dict[str, Any]]:
    """Return the dicts, one per loader, that the running `validate` or `test` will return."""
    return getattr(trainer._active_loop, "_logged_outputs", [])


def is_spawned(trainer: Trainer) -> bool:
    """Tell whether this process hands its scalars back to a parent, as under `ddp_spawn`."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def training_iterators(trainer: Trainer) -> list[tuple[Any, Any]]:
    """Return each loader of the training that is running, with its iterator."""
    combined = trainer.fit_loop._combined_loader
    assert combined is not None and combined._iterator is not None
    return list(zip(combined.flattened, combined._iterator.iterators, strict=True))


def takes_turns(combined: Any) -> bool:
    """Tell whether a `CombinedLoader` goes through its loaders one after another."""
    return bool(combined._mode == "sequential")


def sharded_sampler(sampler: Any) -> Any:
    """Return the sampler that Lightning has wrapped in order to shard it, or None."""
    return getattr(sampler.dataset, "_sampler", None)


def batch_sampler_of(loader: Any) -> Any:
    """Return a loader's batch sampler, without what Lightning wraps it in for `predict`."""
    own = getattr(loader, "batch_sampler", None)
    return own._batch_sampler if type(own).__name__ == "_IndexBatchSamplerWrapper" else own  # type: ignore[union-attr]


def attached_trainer(module: nn.Module) -> Trainer | None:
    """Return the Trainer that a module belongs to, if any."""
    return getattr(module, "_trainer", None)


def step_compiler(module: nn.Module) -> Callable[[Any], Any] | None:
    """Return what has compiled the steps of a LightningModule that was given to `torch.compile` whole."""
    return (getattr(module, "_compiler_ctx", None) or {}).get("dynamo_ctx")


@contextmanager
def without_inference_mode(trainer: Trainer) -> Iterator[None]:
    """Make `validate`, `test` and `predict` run under `no_grad`."""
    modes = [
        (loop, loop.inference_mode)
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    ]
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


def _as_it_is(value: Any, *arguments: Any, **options: Any) -> Any:
    return value


@contextmanager
def without_reduction(trainer: Trainer) -> Iterator[None]:
    """Let what is logged in the block count as synced, at no cost. `log` keeps the function that it finds."""
    with Overrides({trainer.strategy: {"reduce": _as_it_is}}):  # type: ignore[dict-item]
        yield
