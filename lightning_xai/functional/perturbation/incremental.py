"""Occlusion windows through `Patched` tensors, where that gives the same logits and takes less time."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.perturbation.windows import Windows
from lightning_xai.model.batching import choose_batch_size, in_batches
from lightning_xai.model.predictor import same_outputs
from lightning_xai.model.speedups.patches import Boxes, Patched, Tape
from lightning_xai.tasks.base import TaskModel

LEAST_WINDOWS, LEAST_PIXELS = 32, 96 * 96
_LEAST_OPERATIONS, _DEEP = 5, 100
_BATCHES_IN_ONE = 6  # patches are small, so this many plain batches' worth of windows go through at once


class Incremental:
    """Scores the windows of one layout, an image at a time.

    Attributes:
        is_deep: Whether the trial has shown so many feature maps that they would not stay in the cache.
    """

    def __init__(self, windows: Windows, size: int) -> None:
        low, high = windows.boxes()
        # Patches are cut off at the map's edge, so windows equally far from the edges share a batch.
        margins = np.minimum(low, high.max(0) - high)
        ranks = [np.unique(margins[:, axis], return_inverse=True)[1] for axis in (0, 1)]
        band = ranks[0] // max(round(math.sqrt(size / 4)), 1)
        self._order = np.lexsort((np.where(band % 2, -ranks[1], ranks[1]), band))
        self.is_deep = False
        self._low, self._high, self._size = low[self._order], high[self._order], size

    def logits(self, model: TaskModel, image: Tensor, fill: Tensor, rows: slice, tape: Tape) -> Tensor:
        """Return the logits with some windows hidden, in its own order."""
        return model(Patched.hiding(image, fill, Boxes(self._low[rows], self._high[rows]), tape))

    def scores(
        self, model: TaskModel, image: Tensor, fill: Tensor, read: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return `read(logits)` for each window of a (1, channels, height, width) image."""
        tape, count = Tape(), len(self._order)
        even = math.ceil(count / math.ceil(count / self._size))
        found = in_batches(lambda rows: read(self.logits(model, image, fill, rows, tape)), count, even)
        return torch.cat(found)[np.argsort(self._order)]

    def is_faster(
        self, model: TaskModel, image: Tensor, fill: Tensor, plain: Callable[[Tensor], Tensor], size: int
    ) -> bool:
        """Try some windows both ways. `plain` gives the logits of windows by their indices."""

        def timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
            start = time.perf_counter()
            logits = work().cpu()
            return logits, (time.perf_counter() - start) / len(logits)

        tape, middle = Tape(), len(self._order) // 2
        rows = slice(middle, middle + max(min(self._size // 3, middle), 1))
        checked = torch.tensor([self._order[0], *self._order[rows][: max(size - 1, 1)]], device=image.device)
        try:
            corner = self.logits(model, image, fill, slice(1), tape).cpu()
            if (
                len(tape) < _LEAST_OPERATIONS
            ):  # such as a transformer, whose first attention mixes all patches
                return False
            found, ours = timed(lambda: self.logits(model, image, fill, rows, tape))
        except Exception:  # the model wants more of its inputs than operations on them, such as their memory
            return False
        self.is_deep = len(tape) > _DEEP
        expected, theirs = timed(lambda: plain(checked))
        return ours < theirs and same_outputs(torch.cat([corner, found])[: len(expected)], expected)


def incremental(
    model: TaskModel,
    inputs: Tensor,
    fill: Tensor,
    windows: Windows,
    batch_size: int | None,
    plain: Callable[[Tensor], Tensor],
) -> Incremental | None:
    """Return the incremental way for these windows, if it suits the model."""
    suits = inputs.ndim == 4 and inputs.is_floating_point() and inputs[0, 0].numel() >= LEAST_PIXELS
    if not suits or len(windows) < LEAST_WINDOWS or model.is_half_precision or model.is_rough:
        return None
    size = choose_batch_size(inputs, batch_size)
    if (
        key := ("incremental", inputs.shape[1:], windows.size, windows.boxes()[0].tobytes(), size)
    ) not in model.memo:
        way = Incremental(windows, batch_size or size * _BATCHES_IN_ONE)
        faster = way.is_faster(model.rows(slice(1)), inputs[:1], fill[:1], plain, size)
        if way.is_deep and inputs.is_cpu:
            way = Incremental(windows, batch_size or size * _BATCHES_IN_ONE // 2)
        model.memo[key] = way if faster else None
    found: Incremental | None = model.memo[key]
    return found
