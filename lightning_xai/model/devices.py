"""Moving values between the host and a device.

The host waits for the device at each move, so they are few.
"""

import mmap
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

_MOST_WAITING_BYTES, _LEAST_MAPPED_BYTES = 2**28, 2**21


def is_on_device(value: Any) -> bool:
    """Tell whether a value is a tensor that the host cannot read."""
    return isinstance(value, Tensor) and not value.is_cpu


def fetch(*values: Any) -> list[Any]:
    """Return the values with each tensor on the host, by one move per device."""
    found = list(values)
    for device in {value.device for value in values if is_on_device(value)}:
        places = [n for n, value in enumerate(values) if is_on_device(value) and value.device == device]
        places.sort(key=lambda n: -values[n].element_size())  # so that each starts where its type may
        raw = [
            values[n].detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            for n in places
        ]
        for n, part in zip(places, torch.cat(raw).cpu().split([len(one) for one in raw]), strict=True):
            found[n] = part.view(values[n].dtype).view(values[n].shape).clone()
    return found


def _lasting(like: Tensor) -> Tensor:
    """Return an empty tensor on the host. A large one lies off the heap, whose gaps it would keep open."""
    if like.nbytes < _LEAST_MAPPED_BYTES:
        return torch.empty(like.shape, dtype=like.dtype)
    return torch.frombuffer(mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY), dtype=like.dtype).view(
        like.shape
    )


def lasting_copy(values: Tensor) -> Tensor:
    """Return a copy of a tensor of the host that is to outlive its batch."""
    return _lasting(values).copy_(values.detach())


class HostTransfer:
    """Brings tensors to the host along with the next ones that are needed there.

    Attributes:
        waited: The seconds spent waiting for work that others had given the device.
    """

    def __init__(self) -> None:
        self.waited = 0.0
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._bytes = 0

    def later(self, value: Any) -> Any:
        """Return a copy on the host. That of a device's tensor is filled in only by the next `fetch`."""
        if not is_on_device(value):
            return lasting_copy(value) if isinstance(value, Tensor) else value
        self._waiting.append((value.detach().clone(), host := _lasting(value)))
        self._bytes += host.nbytes
        if self._bytes > _MOST_WAITING_BYTES:
            self.fetch()
        return host

    def fetch(self, *values: Any) -> list[Any]:
        """Return the values on the host, and fill in all that `later` has promised."""
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        found = fetch(*values, *(source for source, _ in waiting))
        with torch.inference_mode():  # either side may be an inference tensor
            for (_, host), content in zip(waiting, found[len(values) :], strict=True):
                host.copy_(content)
        return found[: len(values)]

    def wait_for(self, value: Any) -> None:
        """Let the device of a value finish its work, and note how long that took."""
        if is_on_device(value) and (
            finish := getattr(torch.get_device_module(value.device), "synchronize", None)
        ):
            start = time.perf_counter()
            finish(*[value.device] * (value.device.type in ("cuda", "xpu")))
            self.waited += time.perf_counter() - start


@lru_cache(maxsize=256)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return some numbers on a device, to which they move only once. Do not change them."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 for a device that lacks it, as Apple's does."""
    try:
        return torch.zeros(1, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on a device, in a type that the device has."""
    return tensor.to(device, widest_float(device) if tensor.dtype == torch.float64 else tensor.dtype)


def free_bytes(device: torch.device) -> int | None:
    """Return how much memory torch can still use on a device, if the device says."""
    own = torch.get_device_module(device)
    if device.type in ("cuda", "xpu"):
        return int(own.mem_get_info(device)[0] + own.memory_reserved(device) - own.memory_allocated(device))
    return (
        int(own.recommended_max_memory() - own.current_allocated_memory()) if device.type == "mps" else None
    )


@contextmanager
def any_kernel() -> Iterator[None]:
    """Allow kernels that are not deterministic, as the backward of a layer that training never reaches."""
    if torch.get_deterministic_debug_mode() < 2:
        yield
        return
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode("error")
