"""Cutting work into batches that suit the device."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_xai.model.devices import free_bytes
from lightning_xai.model.inputs import kind_of, take
from lightning_xai.model.predictor import Predictor
from lightning_xai.records.names import check_count

_CPU_VALUES = 2**20  # input values per batch: about 7 photographs, so that activations stay in the cache
_GPU_VALUES = 2**23  # where the free memory is unknown
_MOST_GPU_VALUES = 2**26  # larger batches gain nothing
_BYTES_PER_VALUE = 1024  # about twice what the backward pass of a ResNet-50 needs
_MOST_ROWS, _VALUES_PER_TOKEN = 1024, 512
_MOST_CPU_IMAGES = 64  # networks for small images keep their full size for longer
_KEPT_BYTES = 31 * 2**20
_NO_MEMORY = re.compile(
    "can't allocate memory|out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED|OUT_OF_(DEVICE_)?MEMORY|Invalid "
    "buffer size|unable to find an engine|Unable to find a valid cuDNN algorithm"
)
T = TypeVar("T")


def choose_batch_size(inputs: Tensor, batch_size: int | None) -> int:
    """Return the user's batch size, or one that suits samples like these on their device."""
    if batch_size is not None:
        check_count("batch_size", batch_size)
        return batch_size
    budget = _CPU_VALUES if inputs.is_cpu else _device_budget(inputs.device)
    if kind_of(inputs) == "integers":
        budget //= _VALUES_PER_TOKEN
    most = _MOST_CPU_IMAGES if inputs.is_cpu and kind_of(inputs) == "images" else _MOST_ROWS
    return min(max(budget // max(inputs[0].numel(), 1), 1), most)


def _device_budget(device: torch.device) -> int:
    """Return a power of two, so that small changes in the free memory do not change how results round."""
    if (free := free_bytes(device)) is None:
        return _GPU_VALUES
    return min(1 << max(free // _BYTES_PER_VALUE, 2).bit_length() - 1, _MOST_GPU_VALUES)


def chunks(count: int, size: int) -> Iterator[slice]:
    """Yield the slices that cover `count` rows, `size` at a time."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def out_of_memory(error: BaseException) -> bool:
    """Tell whether an error is a failed allocation, on any device."""
    worded = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    return worded or isinstance(error, MemoryError | torch.OutOfMemoryError)


def in_batches(work: Callable[[slice], T], count: int, size: int) -> list[T]:
    """Return `work(rows)` for consecutive slices of `count` rows, halving `size` whenever memory runs out."""
    # Once glibc has seen a block of this size go, it keeps the activations' memory from batch to batch.
    torch.empty(_KEPT_BYTES, dtype=torch.uint8, device="cpu")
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


def joined(work: Callable[[slice], Tensor], count: int, size: int) -> Tensor:
    """Return the rows that `work` gives `in_batches`, as one tensor.

    It is made beforehand: many small results between the large batches would keep their memory from reuse.
    """
    whole: list[Tensor] = []

    def fill(rows: slice) -> None:
        part = work(rows)
        if not whole:
            whole.append(part.new_empty(count, *part.shape[1:]))
        whole[0][rows] = part

    in_batches(fill, count, size)
    return whole[0]


def logits_in_batches(model: Predictor, inputs: Any, size: int) -> Tensor:
    """Return the logits of `inputs`, which the model cannot overwrite."""
    return torch.cat(in_batches(lambda rows: model.rows(rows)(take(inputs, rows)), len(inputs), size))
