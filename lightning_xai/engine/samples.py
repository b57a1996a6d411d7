"""A batch as callbacks see it, and the few samples that outlive their batch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_xai.model.devices import HostTransfer
from lightning_xai.model.inputs import take
from lightning_xai.records.columns import scramble
from lightning_xai.records.ledger import strata
from lightning_xai.render.marks import Marks
from lightning_xai.render.pictures import reduced
from lightning_xai.tasks.base import Predictions, Task, TaskModel


@dataclass(frozen=True)
class Sample:
    """One sample, on the CPU.

    Attributes:
        labels: Its mask, boxes or values, where `label` does not say it all.
        marks: These and their prediction, ready to be drawn, where they have places.
        extras: Its rows of the model's further arguments.
        notes: Whatever the callback that kept it wanted with it.
        rank: The rank that recorded it.
        model: Names the function that gave its prediction, among that rank's `Pass.models`.
        place: The number of its batch, and its row there.
    """

    id: Any
    label: Any
    prediction: Any
    confidence: float
    loss: float
    inputs: Any
    labels: Tensor | None
    marks: Marks | None
    regions: dict[str, Tensor]
    extras: tuple[Any, ...]
    notes: Any
    rank: int
    model: int
    place: tuple[int, int]

    def bare(self) -> "Sample":
        """Return it without what is large."""
        return replace(self, inputs=None, labels=None, marks=None, regions={}, extras=(), notes=None)


@dataclass(frozen=True)
class Batch:
    """The real samples of one batch: no sampler padding, no ignored labels.

    Attributes:
        inputs: As the batch held them before the step. Callbacks must not change them.
        labels: Class indices on the CPU, or another task's labels on the device.
        ids: The samples' ids.
        draws: A seeded random 64-bit number per sample that depends on its id alone.
        logits: What validation computed; a classifier's are on the host.
        results: The ledger's columns.
        attributes: A column per attribute.
        regions: A mask per sample for each named region.
        verified: The model, where any callback calls it.
        rows: Where these samples stand in the step's batch.
        positions: Where they stand in the pass.
        size: How many the step's batch had.
        origin: The rank, the key of `verified` among its `Pass.models`, and the number of the batch.
        transfer: Copies what is kept of it to the host, where it is by the end of the pass.
        task: What the logits and the labels mean.
        predicted: The predictions of a task other than classification.
        shown: The rows that have a preview, or that a gallery may show.
    """

    inputs: Any
    labels: Tensor
    ids: pa.Array
    draws: np.ndarray
    logits: Tensor
    results: Predictions
    attributes: dict[str, pa.Array]
    regions: dict[str, Tensor]
    verified: TaskModel | None
    rows: np.ndarray
    positions: np.ndarray
    size: int
    origin: tuple[int, int, int]
    transfer: HostTransfer
    task: Task
    predicted: Tensor | None
    shown: set[int] = field(default_factory=set, repr=False)
    _copies: dict[tuple[int, Any], Any] = field(default_factory=dict, repr=False)

    @property
    def model(self) -> TaskModel:
        """The function that gave `logits`. Only for callbacks that set `calls_model`."""
        assert self.verified is not None
        return self.verified

    def select(self, rows: np.ndarray) -> "Batch":
        """Return some of its samples."""
        return replace(
            self,
            inputs=take(self.inputs, rows),
            labels=self.labels[rows],
            ids=self.ids.take(rows),
            draws=self.draws[rows],
            logits=self.logits[rows],
            results=self.results.select(rows),
            attributes={name: values.take(rows) for name, values in self.attributes.items()},
            regions={name: masks[rows] for name, masks in self.regions.items()},
            verified=self.verified and self.verified.rows(rows),
            rows=self.rows[rows],
            positions=self.positions[rows],
            predicted=None if self.predicted is None else self.predicted[rows],
            shown=set(),
            _copies={},
        )

    @property
    def wrong(self) -> np.ndarray:
        """Which predictions are wrong, or for the other tasks not flawless."""
        results = self.results
        return np.asarray(results.loss != 0 if self.task.graded else results.prediction != results.label)

    @property
    def severity(self) -> np.ndarray | None:
        """The priority that puts the worst samples first, where errors have degrees."""
        return -self.results.loss if self.task.graded else None

    def marks(self, labels: Tensor, predicted: Tensor, inputs: Any) -> Marks | None:
        """Return one sample's labels and predictions as they are drawn, where they have places."""
        if self.task.displaced:
            return None
        size = tuple(getattr(inputs, "shape", ())[1:])
        true, guessed = (self.task.annotation(one, size) for one in (labels, predicted))
        return (
            None
            if true is None
            else Marks(
                self.task.name,
                self.transfer.later(true),
                self.transfer.later(guessed),
                getattr(self.task, "each", False),
            )
        )

    def kept_inputs(self, row: int, to_show: bool) -> Any:
        """Return the copy of a sample's inputs that all callbacks share; `to_show`, a reduced one."""
        inputs = self.inputs[row]
        small = reduced(inputs) if to_show and (row, True) not in self._copies else inputs
        if (
            key := (row, to_show and (small is not inputs or (row, True) in self._copies))
        ) not in self._copies:
            self._copies[key] = self.transfer.later(small)
        return self._copies[key]

    def _marks_of(self, row: int) -> Marks | None:
        if self.task.graded and self.predicted is not None and (row, "marks") not in self._copies:
            self._copies[row, "marks"] = self.marks(self.labels[row], self.predicted[row], self.inputs[row])
        return self._copies.get((row, "marks"))

    def sample(self, row: int, notes: Any, to_show: bool) -> Sample:
        """Copy one sample, so that the batch's memory can go."""
        regions, extras = (
            ({}, ()) if to_show else (self.regions, self.verified.extras if self.verified else ())
        )
        self.shown.update([row] * to_show)
        results, (rank, model, number) = self.results, self.origin
        return Sample(
            self.ids[row].as_py(),
            results.label[row].item(),
            results.prediction[row].item(),
            float(results.confidence[row]),
            float(results.loss[row]),
            self.kept_inputs(row, to_show),
            self.transfer.later(self.labels[row]) if self.task.graded and not to_show else None,
            self._marks_of(row),
            {name: self.transfer.later(mask[row]) for name, mask in regions.items()},
            tuple(self.transfer.later(extra[row]) for extra in extras),
            notes,
            rank,
            model,
            (number, row),
        )


def stack_inputs(rows: Sequence[Any]) -> Any:
    """Return the inputs of single samples as a batch."""
    return torch.stack(list(rows)) if isinstance(rows[0], Tensor) else list(rows)


Use = Literal["show", "explain", "everywhere"]
_Rank = tuple[float, int, int]  # priority, draw, label


@dataclass
class Reservoir:
    """Keeps the first samples by priority and then by their draw, whatever the batches, order and ranks.

    Attributes:
        size: How many to keep.
        stratified: Take each label's first sample, then each label's second, and so on.
        seed: Orders the labels, for when there are more of them than places.
        use: `"show"` keeps only enough of each to draw it. `"everywhere"` gives every rank all samples, and
            otherwise only rank 0 has more than the ids, labels and predictions of another rank's.
    """

    size: int
    stratified: bool = False
    seed: int = 0
    use: Use = "explain"
    _kept: dict[_Rank, Sample] = field(default_factory=dict)
    _cut: _Rank | None = None  # once it is full, no sample behind this one can get in

    @property
    def samples(self) -> list[Sample]:
        """The samples, best first."""
        return [self._kept[rank] for rank in self._first(self._kept)]

    def offer(
        self,
        batch: Batch,
        where: np.ndarray | None = None,
        priority: np.ndarray | None = None,
        notes: Callable[[int], Any] = lambda row: None,
    ) -> None:
        """Consider a batch's samples: those that `where` marks, the lowest `priority` first."""
        rows = np.arange(len(batch.ids)) if where is None else np.flatnonzero(where)
        first = np.zeros(len(rows)) if priority is None else np.nan_to_num(priority[rows], nan=-np.inf)
        if self._cut is not None:
            near = (first < self._cut[0]) | ((first == self._cut[0]) & (batch.draws[rows] < self._cut[1]))
            rows, first = rows[near], first[near]
        ranks = zip(
            first.tolist(),
            batch.draws[rows].tolist(),
            strata(batch.results.label[rows]).tolist(),
            strict=True,
        )
        offered = dict(zip(ranks, rows.tolist(), strict=True))
        if len(self._kept) + len(offered) > self.size:
            chosen = self._first({*self._kept, *offered})
            self._kept = {rank: self._kept[rank] for rank in chosen if rank in self._kept}
            offered = {rank: offered[rank] for rank in chosen if rank in offered}
            self._cut = chosen[-1] if chosen and not self.stratified else None
        for rank in offered.keys() - self._kept.keys():
            self._kept[rank] = batch.sample(offered[rank], notes(offered[rank]), self.use == "show")

    def bare(self) -> "Reservoir":
        """Return it without what is large, for the ranks to agree on the winners."""
        return replace(self, _kept={rank: one.bare() for rank, one in self._kept.items()})

    def among(self, winners: "Reservoir") -> "Reservoir":
        """Return those of its samples that have won."""
        won = {
            rank: one
            for rank, one in self._kept.items()
            if getattr(winners._kept.get(rank), "rank", None) == one.rank
        }
        return replace(self, _kept=won)

    def fill(self, other: "Reservoir") -> None:
        """Take the whole samples that a rank has of its bare ones."""
        self._kept |= other._kept

    def absorb(self, other: "Reservoir") -> None:
        """Take in another rank's samples."""
        both = other._kept | self._kept
        self._kept = {rank: both[rank] for rank in self._first(both)}

    def _first(self, ranks: Iterable[_Rank]) -> list[_Rank]:
        ordered = sorted(ranks)
        if not self.stratified or not ordered:
            return ordered[: self.size]
        labels = np.array([label for _, _, label in ordered])
        by_label = np.argsort(labels, kind="stable")
        turn = np.empty(len(labels), dtype=int)
        turn[by_label] = np.arange(len(labels)) - np.searchsorted(labels[by_label], labels[by_label])
        return [ordered[index] for index in np.lexsort((scramble(labels, self.seed), turn))[: self.size]]
