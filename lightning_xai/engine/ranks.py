"""Working with the other processes of a distributed run. With one process, each function is a plain call."""

import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

import torch.distributed as dist
from lightning.pytorch import Trainer

T = TypeVar("T")


@lru_cache(maxsize=1)
def _off_the_device(world: Any) -> Any:
    """Return a group of all ranks that sends from the host's memory: NCCL would need room on the GPU."""
    if "gloo" in dist.get_backend(world):
        return world
    try:
        group = dist.new_group(backend="gloo")
    except RuntimeError:  # such as where the nodes cannot reach each other by their host names
        group = None
    made: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(made, group is not None)
    return group if all(made) else world


def _broadcast(value: T) -> T:
    box = [value]
    dist.broadcast_object_list(box, 0, _off_the_device(dist.group.WORLD))
    return box[0]


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def collect(trainer: Trainer, work: Callable[[], T]) -> list[T]:
    """Return every rank's `work()` on rank 0, and nothing on the others. An error on one is raised on all."""
    if trainer.world_size == 1:
        return [work()]
    result, error = _attempt(work)
    outcomes: list[Any] = [None] * trainer.world_size * trainer.is_global_zero
    dist.gather_object(
        (result, error and _portable(error)), outcomes or None, 0, _off_the_device(dist.group.WORLD)
    )
    if (failure := _broadcast(next((one for _, one in outcomes if one is not None), None))) is not None:
        raise error or failure
    return [result for result, _ in outcomes]


def on_first_rank(trainer: Trainer, work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give all ranks its result or its error."""
    if trainer.world_size == 1:
        return work()
    result, error = _attempt(work) if trainer.is_global_zero else (None, None)
    shared, failure = _broadcast((result, error and _portable(error)))
    if failure is not None:
        raise error or failure
    return cast(T, result if trainer.is_global_zero else shared)


def gather(trainer: Trainer, value: T) -> list[T]:
    """Return every rank's small value, on every rank. All ranks must call it."""
    values = collect(trainer, lambda: value)
    return on_first_rank(trainer, lambda: values)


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
