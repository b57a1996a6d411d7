"""Working with the other processes of a distributed run. With one process, each function is a plain call."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer

T = TypeVar("T")


def gather(trainer: Trainer, value: T) -> list[T]:
    """Return every rank's value, on every rank. All ranks must call it."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(values, value)
    return values


def together(trainer: Trainer, work: Callable[[], T]) -> list[T]:
    """Return every rank's `work()`. An error on one rank is raised on all, so that none is left waiting."""
    if trainer.world_size == 1:
        return [work()]
    try:
        result = work()
    except Exception as error:
        gather(trainer, (None, _portable(error)))
        raise
    outcomes = gather(trainer, (result, None))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_first_rank(trainer: Trainer, work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give all ranks its result or its error."""
    results: list[Any] = together(trainer, work if trainer.is_global_zero else lambda: None)
    first: T = results[0]
    return first


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except (pickle.PickleError, TypeError, AttributeError):
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy


def is_sharded(trainer: Trainer) -> bool:
    """Tell whether each rank holds only part of the weights, so that none can call the model on its own."""
    kinds = " ".join(kind.__name__ for kind in type(trainer.strategy).__mro__)
    return any(name in kinds for name in ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"))
