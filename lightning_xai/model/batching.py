"""Cutting work into batches that suit the device."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_xai.model.inputs import kind_of, take
from lightning_xai.model.predictor import Predictor
from lightning_xai.records.names import check_count

_CPU_VALUES = 2**20  # input values per batch: about 7 photographs, so that activations stay in the cache
_GPU_VALUES = 2**23
_MOST_ROWS, _VALUES_PER_TOKEN = 1024, 512
_MOST_CPU_IMAGES = 64  # networks for small images keep their full size for longer
T = TypeVar("T")


def choose_batch_size(inputs: Tensor, batch_size: int | None) -> int:
    """Return the user's batch size, or one that suits samples like these on their device."""
    if batch_size is not None:
        check_count("batch_size", batch_size)
        return batch_size
    budget = _CPU_VALUES if inputs.device.type == "cpu" else _GPU_VALUES
    if kind_of(inputs) == "integers":
        budget //= _VALUES_PER_TOKEN
    most = _MOST_CPU_IMAGES if inputs.is_cpu and kind_of(inputs) == "images" else _MOST_ROWS
    return min(max(budget // max(inputs[0].numel(), 1), 1), most)


def chunks(count: int, size: int) -> Iterator[slice]:
    """Yield the slices that cover `count` rows, `size` at a time."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def out_of_memory(error: BaseException) -> bool:
    """Tell whether an error is a failed allocation, on any device."""
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def in_batches(work: Callable[[slice], T], count: int, size: int) -> list[T]:
    """Return `work(rows)` for consecutive slices of `count` rows, halving `size` whenever memory runs out."""
    results, start = [], 0
    while start < count:
        stop = min(start + size, count)
        try:
            results.append(work(slice(start, stop)))
            start = stop
        except (MemoryError, RuntimeError) as error:
            if not out_of_memory(error) or stop - start == 1:
                raise
            size = (stop - start) // 2
    return results


def logits_in_batches(model: Predictor, inputs: Any, size: int) -> Tensor:
    """Return the logits of `inputs`, which the model cannot overwrite."""
    return torch.cat(in_batches(lambda rows: model.rows(rows)(take(inputs, rows)), len(inputs), size))
