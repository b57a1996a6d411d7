"""Which samples of the training set each batch holds."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch.utils.data import IterableDataset

from lightning_xai.engine.compat import training_iterators
from lightning_xai.model.compat import sampler_of, tapping
from lightning_xai.model.isolation import Overrides


class _Tap:
    """Stands in for a batch sampler, and notes each batch that it hands out. Workers get them early."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.waiting: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.waiting = waiting = deque[Any]()
        return (waiting.append(batch) or batch for batch in self.sampler)  # type: ignore[func-returns-value]


@contextmanager
def noting_indices(trainer: Trainer) -> Iterator[None]:
    """Tap the training's loaders as Lightning prepares them, which is before their first batch is drawn."""
    prepare = trainer.strategy.process_dataloader
    with ExitStack() as tapped:

        def prepare_and_tap(loader: Any) -> Any:
            loader = prepare(loader)
            stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
            if trainer.training and not stream and getattr(loader, "in_order", True):
                tapped.close()  # a loader that is made anew for each epoch must not keep the old ones alive
                tapped.enter_context(tapping(loader, _Tap))
            return loader

        with Overrides({trainer.strategy: {"process_dataloader": prepare_and_tap}}):  # type: ignore[dict-item]
            yield


def next_indices(trainer: Trainer) -> tuple[Any, np.ndarray | None]:
    """Return the loader of the batch that is beginning, and its indices if they are known.

    Call it once each.
    """
    (loader, iterator), *others = training_iterators(trainer)
    if not isinstance(tap := sampler_of(iterator), _Tap) or not tap.waiting or others:
        return loader, None
    indices = np.array(tap.waiting.popleft())
    return loader, indices.astype(np.int64) if indices.ndim == 1 and indices.dtype.kind in "iu" else None
