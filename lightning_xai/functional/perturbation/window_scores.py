"""Asking the model about a batch with one window at a time taken from other images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_xai.functional.perturbation.incremental import Incremental, incremental
from lightning_xai.functional.perturbation.windows import Windows
from lightning_xai.model.batching import choose_batch_size, joined
from lightning_xai.model.inputs import with_channel_axis
from lightning_xai.tasks.base import TaskModel

Read = Callable[[Tensor, Tensor], Tensor]  # from each row's sample and its logits to a number


@dataclass(frozen=True)
class Replacer:
    """Replaces parts of each sample of a batch by the same parts of its `fill`.

    Attributes:
        model: The model, inside its `observed()`.
        batch: The samples.
        read: What to keep of the logits.
        batch_size: The user's, or None.
    """

    model: TaskModel
    batch: Tensor
    read: Read
    batch_size: int | None

    def _logits(self, fill: Tensor, sample: Tensor, kept: Tensor) -> Tensor:
        batch = self.batch
        changed = torch.where(with_channel_axis(kept, batch), batch[sample], fill[sample]).to(batch.dtype)
        return self.model.rows(sample)(changed).to(batch.device)

    def masks(self, fill: Tensor, count: int, kept: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return (N, count) readings under the masks `kept(sample, index)`."""

        def work(rows: slice) -> Tensor:
            flat = torch.arange(rows.start, rows.stop, device=self.batch.device)
            sample = flat // count
            return self.read(sample, self._logits(fill, sample, kept(sample, flat % count)))

        size = choose_batch_size(self.batch, self.batch_size)
        return joined(work, len(self.batch) * count, size).view(-1, count)

    def patches(self, fill: Tensor, windows: Windows) -> Incremental | None:
        """Return the way to compute only what each window changes, if that is faster."""

        def of_the_first(indices: Tensor) -> Tensor:
            return self._logits(fill, 0 * indices, windows.kept(indices))

        if self.model.layout and self.model.layout.as_array:
            return None
        return incremental(self.model, self.batch, fill, windows, self.batch_size, of_the_first)

    def windows(self, fill: Tensor, windows: Windows) -> Tensor:
        """Return (N, windows) readings, by patches where that is faster."""
        model, batch, way = self.model, self.batch, self.patches(fill, windows)
        if way is None:
            return self.masks(fill, len(windows), lambda sample, index: windows.kept(index))

        def read(sample: Tensor, logits: Tensor) -> Tensor:
            return self.read(sample.expand(len(logits)), logits)

        rows = enumerate(torch.arange(len(batch), device=batch.device))
        return torch.stack(
            [
                way.scores(model.rows([n]), batch[n, None], fill[n, None], partial(read, row))
                for n, row in rows
            ]
        )
