"""One pass over one loader, as callbacks see it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_xai.engine.progress import progress
from lightning_xai.engine.ranks import collect, on_first_rank
from lightning_xai.engine.samples import Reservoir, Sample, Use, stack_inputs
from lightning_xai.engine.settings import Settings
from lightning_xai.model.batching import choose_batch_size, chunks
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.columns import positions_in
from lightning_xai.records.ledger import CLASSIFICATION, PAIRING_COLUMNS, column, share_samples
from lightning_xai.records.results.base import Results
from lightning_xai.records.results.tasks import RESULTS, results_of
from lightning_xai.records.run import StoredPass
from lightning_xai.tasks.base import TaskModel

T = TypeVar("T")
_SHARE_SIZE, _ROWS_SHARE_SIZE = 8, 64
_SHARE_VALUES = 2**22


@dataclass(frozen=True)
class Pass:
    """What the callbacks share while a loader is evaluated, and afterwards. None of them can change it.

    Attributes:
        trainer: The Trainer.
        settings: The Recorder's.
        root: The user's module.
        stage: `val` or `test`, with the loader's name or index where there are several.
        epoch: The Trainer's epoch.
        rehearsal: Whether this is the sanity check, of which nothing is logged or kept.
        labelled: Whether its samples have labels. If not, their predictions stand in for these until it is
            stored.
        loader: Gives its batches, unless they are mixed with those of others.
        task: The name of the task, once a batch has been seen.
        class_names: A name per class, once a batch has been seen.
        has_pictures: Whether the samples can be drawn, which texts and rows of a table cannot.
        other_inputs: The fields that the model reads beside the inputs, which no callback changes.
        ledger: A row per sample, once the pass has ended.
        whole: For a callback with a `subset`, whose ledger has only that: the pass with all samples.
        reservoirs: The samples that callbacks keep, by a name that starts with theirs.
        models: The functions that have given this rank's predictions, by `Sample.model`.
    """

    trainer: Trainer
    settings: Settings
    root: nn.Module
    stage: str
    epoch: int
    rehearsal: bool
    labelled: bool = True
    loader: Any = None
    task: str = CLASSIFICATION
    class_names: list[str] = field(default_factory=list)
    has_pictures: bool = False
    other_inputs: tuple[str, ...] = ()
    ledger: pa.Table = field(default_factory=lambda: pa.table({}))
    whole: "Pass | None" = None
    reservoirs: dict[str, Reservoir] = field(default_factory=dict)
    models: dict[int, TaskModel] = field(default_factory=dict)
    _states: dict[tuple[str, type], Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        """The one that this rank computes on."""
        return self.trainer.strategy.root_device

    @property
    def space(self) -> PixelSpace:
        """How inputs relate to pixels."""
        return self.settings.space

    @property
    def probes(self) -> list[Sample]:
        """The samples to explain; in a rehearsal, just enough to find a mistake."""
        return self.kept("probes")[: 2 if self.rehearsal else None]

    @property
    def classifies(self) -> bool:
        """Whether each sample is simply right or wrong."""
        return self.task == CLASSIFICATION

    @property
    def kind(self) -> type[Results]:
        """Has the task's metrics and words."""
        return RESULTS[self.task]

    def results(self, prefix: str = "") -> Results:
        """Return the ledger's predictions, or those whose columns begin with `prefix`."""
        return results_of(self.ledger, prefix)

    def class_name(self, index: float) -> str:
        """Return a label or a prediction in words."""
        return self.kind.label_name(index, self.class_names)

    def label_name(self, label: float) -> str | None:
        """Return a sample's label in words, if it has one."""
        return self.class_name(label) if self.labelled else None

    def state(self, owner: str, kind: type[T]) -> T:
        """Return what a callback carries from one phase of this pass to the next: at first, `kind()`."""
        if (owner, kind) not in self._states:
            self._states[owner, kind] = kind()
        state: T = self._states[owner, kind]
        return state

    def reservoir(self, name: str, size: int, stratified: bool = False, use: Use = "explain") -> Reservoir:
        """Return the reservoir of that name, made on first use."""
        return self.reservoirs.setdefault(name, Reservoir(size, stratified, self.settings.seed, use))

    def kept(self, name: str) -> list[Sample]:
        """Return a reservoir's samples, from all ranks."""
        return self.reservoirs[name].samples if name in self.reservoirs else []

    def places(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return the ledger's row of each sample."""
        ids = column(self.ledger, "id")
        return positions_in(pa.array([sample.id for sample in samples], ids.type), ids)

    def _share_size(self, sample: Any) -> int:
        usual = _SHARE_SIZE if self.has_pictures else _ROWS_SHARE_SIZE
        if not torch.is_tensor(sample):
            return usual
        if self.device.type == "cpu":
            return min(usual, max(_SHARE_VALUES // max(sample.numel(), 1), 1))
        return choose_batch_size(torch.empty((), device=self.device).expand(1, *sample.shape), None)

    def share(
        self, samples: Sequence[Sample], work: Callable[[TaskModel, Any, list[Sample]], list[T]], title: str
    ) -> list[T]:
        """Return `work(model, inputs, a few samples)` for each sample, in order. All ranks must call it.

        A sample goes to the rank that has recorded it, and to the function that gave its prediction.
        """

        def my_part() -> dict[int, T]:
            mine = [n for n, sample in enumerate(samples) if sample.rank == self.trainer.global_rank]
            alike: dict[Hashable, list[int]] = {}
            for index in sorted(mine, key=lambda n: samples[n].place if samples[n].extras else (0, 0)):
                one = samples[index]
                # Further arguments can tie samples to their batch and its order, as sorted lengths do.
                batch = one.place[0] if one.extras else None
                alike.setdefault(
                    (one.model, *(getattr(own, "shape", ()) for own in (one.inputs, one.labels)), batch), []
                ).append(index)
            results: dict[int, T] = {}
            size = self._share_size(samples[mine[0]].inputs if mine else None)
            with progress(self.trainer, title, len(mine)) as advance, ExitStack() as observing:
                for indices in (same[rows] for same in alike.values() for rows in chunks(len(same), size)):
                    few = [samples[index] for index in indices]
                    extras = tuple(map(stack_inputs, zip(*(one.extras for one in few), strict=True)))
                    model = replace(self.models[few[0].model], extras=extras)
                    observing.enter_context(model.observed())
                    found = work(model, stack_inputs([one.inputs for one in few]), few)
                    results.update(zip(indices, found, strict=True))
                    advance(len(indices))
            return results

        merged = {index: result for part in collect(self.trainer, my_part) for index, result in part.items()}
        return on_first_rank(self.trainer, lambda: [merged[index] for index in range(len(samples))])

    def has_samples_of(self, stored: StoredPass) -> bool:
        """Tell whether the ids that it shares with an earlier pass are of the same samples."""
        return share_samples(self.ledger, stored.ledger(list(PAIRING_COLUMNS)))

    def release(self) -> None:
        """Let go of the samples and all that callbacks have kept, ahead of the garbage collector."""
        for held in (self.reservoirs, self.models, self._states):
            held.clear()
