"""One pass over one loader, as callbacks see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
from lightning.pytorch import Trainer

from lightning_xai.engine.listener import Listener
from lightning_xai.engine.progress import progress
from lightning_xai.engine.ranks import together
from lightning_xai.engine.samples import Reservoir, Sample
from lightning_xai.model.batching import chunks
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.ledger import NO_PREDICTION
from lightning_xai.tasks.base import TaskModel

if TYPE_CHECKING:
    from lightning_xai.callbacks.recorder import Recorder

T = TypeVar("T")
_SHARE_SIZE, _ROWS_SHARE_SIZE = 8, 64


@dataclass
class Pass:
    """What the callbacks share while a loader is evaluated, and afterwards.

    Attributes:
        trainer: The Trainer.
        recorder: Has the user's settings.
        listener: Knows how the step calls the model.
        stage: `val` or `test`, with the loader's name or index where there are several.
        rehearsal: Whether this is the sanity check, of which nothing is logged or kept.
        class_names: A name per class, once a batch has been seen.
        has_pictures: Whether the samples can be drawn, which texts and rows of a table cannot.
        model: The verified model, where a callback calls it and this rank has seen a batch.
        ledger: A row per sample, once the pass has ended.
        notes: For each callback by name, anything that it needs from one hook to the next.
        reservoirs: The samples that callbacks keep, by a name that starts with theirs.
        workers: The ranks that have a `model`.
    """

    trainer: Trainer
    recorder: "Recorder"
    listener: Listener
    stage: str
    rehearsal: bool
    class_names: list[str] = field(default_factory=list)
    has_pictures: bool = False
    model: TaskModel | None = None
    ledger: pa.Table = field(default_factory=lambda: pa.table({}))
    notes: dict[str, Any] = field(default_factory=dict)
    reservoirs: dict[str, Reservoir] = field(default_factory=dict)
    workers: list[int] = field(default_factory=list)

    @property
    def epoch(self) -> int:
        """The Trainer's epoch."""
        return self.trainer.current_epoch

    @property
    def space(self) -> PixelSpace:
        """How inputs relate to pixels."""
        return self.recorder.space

    @property
    def probes(self) -> list[Sample]:
        """The samples to explain; in a rehearsal, just enough to find a mistake."""
        return self.kept("probes")[: 2 if self.rehearsal else None]

    def class_name(self, index: int) -> str:
        """Return the name of a label or a prediction."""
        return "NaN" if index == NO_PREDICTION else self.class_names[index]

    def reservoir(self, name: str, size: int, stratified: bool = False) -> Reservoir:
        """Return the reservoir of that name, made on first use."""
        return self.reservoirs.setdefault(name, Reservoir(size, stratified, self.recorder.seed))

    def kept(self, name: str) -> list[Sample]:
        """Return a reservoir's samples, from all ranks."""
        return self.reservoirs[name].samples if name in self.reservoirs else []

    def share(
        self, samples: Sequence[Sample], work: Callable[[list[Sample]], list[T]], title: str
    ) -> list[T]:
        """Share samples out over the ranks, and return all results in order. All ranks must call it.

        `work` gets a few samples of one shape at a time.
        """

        def my_part() -> dict[int, T]:
            if self.trainer.global_rank not in self.workers:
                return {}
            mine = range(self.workers.index(self.trainer.global_rank), len(samples), len(self.workers))
            by_shape: dict[Any, list[int]] = {}
            for index in mine:
                parts = (samples[index].inputs, *samples[index].extras)
                by_shape.setdefault(tuple(getattr(part, "shape", ()) for part in parts), []).append(index)
            results: dict[int, T] = {}
            size = _SHARE_SIZE if self.has_pictures else _ROWS_SHARE_SIZE
            with progress(self.trainer, title, len(mine)) as advance:
                for indices in (same[rows] for same in by_shape.values() for rows in chunks(len(same), size)):
                    results.update(zip(indices, work([samples[index] for index in indices]), strict=True))
                    advance(len(indices))
            return results

        merged = {index: result for part in together(self.trainer, my_part) for index, result in part.items()}
        return [merged[index] for index in range(len(samples))]
