"""Running a network on many copies of one image that each differ in a small box.

A box changes only a patch of each early feature map (Nakandala, Kumar and Papakonstantinou, 2019). A
`Patched` tensor holds the unchanged map once, and the patch of each copy. Convolutions, pooling, element-wise
operations and concatenation work on the patches alone. Any other operation gets the whole batch, as does
every one from the point where the patches fill the map. So the model's own code runs, and nothing is traced.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.model.compat import (
    NO_TORCH_FUNCTION,
    operator_arguments,
    tree_leaves,
    tree_map_only,
    wrapper_tensor,
)

aten = torch.ops.aten
_ALSO_POINTWISE = ("hardswish", "hardsigmoid", "hardtanh", "_prelu_kernel")


@dataclass(frozen=True)
class Boxes:
    """Where each copy differs from the unchanged map: from `low` up to `high`, each (copies, 2)."""

    low: np.ndarray
    high: np.ndarray

    def frames(self, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the corner of a frame around each box, inside a map, and the one size of all frames."""
        size = np.maximum((self.high - self.low).max(0), 1)
        return np.minimum(self.low, np.array(shape) - size), size


def _axes(corners: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows (copies, height, 1) and the columns (copies, 1, width) of frames."""
    return (corners[:, :1] + np.arange(size[0]))[:, :, None], (corners[:, 1:] + np.arange(size[1]))[:, None]


def _pixels(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])


class Tape:
    """The unchanged image's feature maps, in the order of their making, kept from one batch to the next."""

    def __init__(self) -> None:
        self._maps: list[tuple[Any, Tensor]] = []
        self.position = 0

    def __len__(self) -> int:
        return len(self._maps)

    def next(self, operation: Any, compute: Callable[[], Tensor]) -> Tensor:
        """Return the result of the next operation on the unchanged image."""
        if self.position >= len(self._maps) or self._maps[self.position][0] != operation:
            self._maps[self.position :] = [(operation, compute())]
        self.position += 1
        return self._maps[self.position - 1][1]


class Patched(Tensor):
    """A (copies, channels, height, width) tensor, held as one unchanged map and a patch per copy."""

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, clean: Tensor, patch: Tensor, boxes: Boxes, tape: Tape) -> "Patched":
        _, channels, height, width = clean.shape
        strides = (channels * height * width, 1, width * channels, channels)
        shape = (len(patch), channels, height, width)
        return wrapper_tensor(cls, shape, strides, patch)  # type: ignore[no-any-return]

    def __init__(self, clean: Tensor, patch: Tensor, boxes: Boxes, tape: Tape) -> None:
        self.clean, self.patch, self.boxes, self.tape = clean, patch, boxes, tape
        self.whole: Tensor | None = None  # once set, this alone counts: an operation may have changed it

    @staticmethod
    def hiding(image: Tensor, fill: Tensor, boxes: Boxes, tape: Tape) -> "Patched":
        """Return copies of a (1, channels, height, width) image, each with one box taken from `fill`."""
        rows, columns = _axes(*boxes.frames(image.shape[2:]))
        (top, left), (bottom, right) = (ends.T[:, :, None, None] for ends in (boxes.low, boxes.high))
        inside = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
        index = rows * image.shape[3] + columns + inside * math.prod(image.shape[2:])
        tape.position = 0
        return Patched(image, _gather([image, fill.to(image)], index), boxes, tape)

    def crop(self, corners: np.ndarray, size: np.ndarray, padding: float = 0.0) -> Tensor:
        """Return a frame of each copy, which may reach beyond the map."""
        (height, width), (own, own_size) = self.clean.shape[2:], self.boxes.frames(self.clean.shape[2:])
        if np.array_equal(size, own_size) and np.array_equal(corners, own):
            return self.patch
        (rows, columns), (down, across) = _axes(corners, size), _axes(corners - own, size)
        index = np.where(
            (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width), 1 + rows * width + columns, 0
        )
        in_patch = (down >= 0) & (down < own_size[0]) & (across >= 0) & (across < own_size[1])
        patch_rows = np.arange(len(own))[:, None, None] * own_size[0] + down
        index = np.where(in_patch, 1 + height * width + patch_rows * own_size[1] + across, index)
        return _gather(
            [self.clean.new_full((1, self.clean.shape[1], 1, 1), padding), self.clean, self.patch], index
        )

    def in_full(self) -> Tensor:
        """Return the whole batch."""
        if self.whole is None:
            self.whole = self.crop(np.zeros_like(self.boxes.low), np.array(self.clean.shape[2:]))
        return self.whole

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        patched = [operand for operand in operands if isinstance(operand, Patched)]
        if all(operand.whole is None for operand in patched):
            if (window := _window(func, args)) is not None and patched == [args[0]]:
                return _slide(func, args, *window)
            if _is_local(func, args, kwargs, operands, patched):
                return _each_position(func, args, kwargs, patched)
        result = func(
            *tree_map_only(Patched, Patched.in_full, args), **tree_map_only(Patched, Patched.in_full, kwargs)
        )
        return args[0] if _is_in_place(func) else result


def _gather(maps: Sequence[Tensor], index: np.ndarray) -> Tensor:
    """Return (copies, channels, height, width) from the pixels of some maps, numbered straight through."""
    pixels = torch.cat([_pixels(one) for one in maps])
    chosen = pixels.index_select(0, torch.from_numpy(index.reshape(-1)).to(pixels.device))
    return chosen.view(*index.shape, -1).permute(0, 3, 1, 2)


def _result(clean: Tensor, patch: Tensor, boxes: Boxes, tape: Tape) -> Tensor:
    return patch if patch.shape[2:] == clean.shape[2:] else Patched(clean, patch, boxes, tape)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _is_in_place(func: Any) -> bool:
    return bool(func.overloadpacket.__name__.endswith("_"))


@cache
def _is_pointwise(func: Any) -> bool:
    plain = getattr(aten, name := func.overloadpacket.__name__.removesuffix("_"), func.overloadpacket)
    return name in _ALSO_POINTWISE or any(
        torch.Tag.pointwise in getattr(plain, one).tags for one in plain.overloads()
    )


def _is_local(func: Any, args: Any, kwargs: Any, operands: list[Tensor], patched: list[Patched]) -> bool:
    """Tell whether each position of the result depends on the same position of the inputs alone."""
    if (
        "out" in kwargs
        or kwargs.get("memory_format") == torch.contiguous_format
        or len({p.shape[2:] for p in patched}) > 1
    ):
        return False
    if func is aten.native_batch_norm.default:
        return not args[5]
    if func is aten.cat.default:
        return args[1:] in ((1,), (-3,)) and len(patched) == len(operands)
    per_channel = all(
        isinstance(one, Patched) or (one.ndim <= 4 and one.numel() == (one.shape[-3] if one.ndim > 2 else 1))
        for one in operands
    )
    return _is_pointwise(func) and per_channel and (isinstance(args[0], Patched) or not _is_in_place(func))


def _each_position(func: Any, args: Any, kwargs: Any, patched: list[Patched]) -> Any:
    first = patched[0]
    boxes = Boxes(np.min([p.boxes.low for p in patched], 0), np.max([p.boxes.high for p in patched], 0))
    frames = boxes.frames(first.clean.shape[2:])

    def on(part: Callable[[Patched], Tensor]) -> Any:
        return func(*tree_map_only(Patched, part, args), **tree_map_only(Patched, part, kwargs))

    clean = first.tape.next(
        func, lambda: _first(on(lambda p: p.clean.clone() if _is_in_place(func) else p.clean))
    )
    patch = on(lambda p: p.crop(*frames))
    if _is_in_place(func):
        first.clean, first.patch, first.boxes = clean, patch, boxes
        return first
    result = _result(clean, _first(patch), boxes, first.tape)
    return (result, *patch[1:]) if isinstance(patch, tuple) else result


def _window(func: Any, args: Any) -> tuple[Any, Any, Any, Any, int, float] | None:
    """Return the kernel, stride, padding and dilation, the padding's place among `args`, and its value."""
    if func is aten.convolution.default and not args[6]:
        return args[1].shape[2:], args[3], args[4], args[5], 4, 0.0
    if func not in (aten.max_pool2d_with_indices.default, aten.avg_pool2d.default):
        return None
    given = operator_arguments(func, args)
    window = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]
    if "dilation" in given:
        return *window, given["dilation"], 3, -math.inf
    if not given["ceil_mode"] and (given["count_include_pad"] or not np.any(given["padding"])):
        return *window, 1, 3, 0.0
    return None


def _slide(
    func: Any, args: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, place: int, outside: float
) -> Any:
    source: Patched = args[0]
    stride, padding = np.array(stride), np.array(padding)
    reach = np.array(dilation) * (np.array(kernel) - 1)
    clean = source.tape.next(func, lambda: _first(func(source.clean, *args[1:])))
    shape = np.array(clean.shape[2:])
    low = (-((reach - padding - source.boxes.low) // stride)).clip(0, shape - 1)
    boxes = Boxes(low, ((source.boxes.high - 1 + padding) // stride + 1).clip(low + 1, shape))
    corners, size = boxes.frames(clean.shape[2:])
    frame = source.crop(corners * stride - padding, (size - 1) * stride + reach + 1, outside)
    patch = func(frame, *([0, 0] if index == place else value for index, value in enumerate(args) if index))
    result = _result(clean, _first(patch), boxes, source.tape)
    # Pooling's indices would refer to the frame. Whoever uses them fails, and the plain loop takes over.
    return (result, patch[1].new_empty(0)) if isinstance(patch, tuple) else result
