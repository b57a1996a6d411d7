"""What is known of each training sample, from all the times that training has seen it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lightning_xai.records.columns import concatenate, positions_in
from lightning_xai.stats.twins import TwinSearch

_SUMMED = ("margin", "confidence", "loss", "weight")
_RAMP, _EARLY_EPOCHS, _SLACK, _STEEPNESS = 3, 4, 0.8, 8
_MOST_CHANGED = 0.02
_MOST_VIEWS, _SAME = 10, 0.02
_TRIED = 2048


class OtherSamples(ValueError):
    """The same ids come with other labels than before."""


def _rows_of(ids: pa.Array, known: pa.Array | None) -> tuple[np.ndarray, pa.Array]:
    """Return the row of each id among the known ones, and those with the new ones at their end."""
    new = ids.unique() if known is None else ids.filter(positions_in(ids, known) < 0).unique()
    known = new if known is None else concatenate([known, new]) if len(new) else known
    return positions_in(ids, known), known


def _grown(values: np.ndarray, count: int) -> np.ndarray:
    return (
        np.concatenate([values, np.zeros((count - len(values), *values.shape[1:]), values.dtype)])
        if count > len(values)
        else values
    )


@dataclass(frozen=True)
class Sightings:
    """A row per sample, or per time that one was seen.

    Attributes:
        ids: The samples' ids.
        columns: `index` in the training set, or -1; `given`, the batch's label, or -1; `label`, the loss's;
            `seen`, how often; the sums, by a `weight`, of `margin`, the label's log-probability less the
            highest other, of `confidence`, the highest probability, and of `loss`; and `rival`, the other
            class that has mostly been the highest, by so many `votes`.
        early: The mean amount by which margins were below 0 in the fourth epoch, or in the last so far.
    """

    ids: pa.Array
    columns: dict[str, np.ndarray]
    early: float = 0.0

    @staticmethod
    def of(
        ids: pa.Array,
        index: np.ndarray,
        given: np.ndarray,
        label: np.ndarray,
        own: np.ndarray,
        best: np.ndarray,
        rival: np.ndarray,
    ) -> "Sightings":
        """Return single sightings, from the log-probabilities of the label and of the highest other class."""
        whole = {"given": given, "label": label, "rival": rival, "seen": np.ones(len(ids))}
        sums = dict(
            zip(_SUMMED, (own - best, np.exp(np.maximum(own, best)), -own, np.ones_like(own)), strict=True)
        )
        return Sightings(
            ids,
            {
                "index": index,
                **{name: one.astype(np.int32) for name, one in whole.items()},
                **sums,
                "votes": np.zeros_like(own),
            },
        )

    def mean(self, name: str) -> np.ndarray:
        """Return each sample's mean of one of the sums."""
        return np.asarray(self.columns[name] / self.columns["weight"], np.float32)

    def to_bytes(self) -> bytes:
        """Return it as an Arrow stream."""
        batch = pa.record_batch({"id": self.ids, **self.columns}, metadata={"early": repr(self.early)})
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
            writer.write_batch(batch)
        return bytes(sink.getvalue().to_pybytes())

    @staticmethod
    def from_bytes(content: bytes) -> "Sightings":
        """Read what `to_bytes` gave."""
        batch = pa.ipc.open_stream(content).read_next_batch()
        return Sightings(
            batch["id"],
            {name: np.array(batch[name]) for name in batch.schema.names[1:]},
            float(batch.schema.metadata[b"early"]),
        )


def tallied(before: Sightings | None, singles: list[Sightings]) -> Sightings:
    """Add single sightings to a row per sample.

    In the first epochs the model knows little, and later it learns the wrong labels by heart, which shows as
    margins that no longer fall below 0. The sightings in between weigh most.

    Raises:
        OtherSamples: If many labels have changed. A sample whose label alone has is counted anew.
    """
    new = {name: np.concatenate([one.columns[name] for one in singles]) for name in singles[0].columns}
    rows, ids = _rows_of(concatenate([one.ids for one in singles]), before and before.ids)
    old = {name: one[:0] for name, one in new.items()} if before is None else before.columns
    own = {name: _grown(one, len(ids)).copy() for name, one in old.items()}
    changed = (own["seen"][rows] > 0) & (own["label"][rows] != new["label"])
    for name in ("index", "given", "label"):
        own[name][rows] = new[name]
    if (changed | (own["label"][rows] != new["label"])).mean() > _MOST_CHANGED:
        raise OtherSamples
    for name in ("seen", "votes", *_SUMMED):
        own[name][rows[changed]] = 0
    own["seen"] += np.bincount(rows, minlength=len(ids)).astype(np.int32)
    below = float(np.maximum(-new["margin"], 0).mean())
    early = below if before is None or len(ids) * _EARLY_EPOCHS >= own["seen"].sum() * 0.99 else before.early
    weights = np.minimum(own["seen"][rows], _RAMP) * max(
        min(below / (_SLACK * early or 1), 1) ** _STEEPNESS, 1e-9
    )
    for name in _SUMMED:
        own[name] += np.bincount(rows, weights * new[name], len(ids)).astype(own[name].dtype)
    # Boyer and Moore's vote, in which a later sighting weighs more.
    votes = own["votes"][rows] + weights * own["seen"][rows] * np.where(
        own["rival"][rows] == new["rival"], 1, -1
    )
    own["rival"][rows] = np.where(votes < 0, new["rival"], own["rival"][rows])
    own["votes"][rows] = np.abs(votes)
    return Sightings(ids, own, early)


@dataclass(frozen=True)
class SampleSignatures:
    """What tells whether samples are copies: a signature each, and a hash of the whole input."""

    ids: pa.Array
    signatures: np.ndarray
    hashes: np.ndarray


def _refound(pairs: np.ndarray) -> float:
    """Return in how many of (N, 2, width) pairs the search takes the second for a copy of the first."""
    if np.array_equal(pairs[:, 0], pairs[:, 1]):
        return 1.0
    first, second = pairs[np.unique(pairs[:, 0], axis=0, return_index=True)[1]].transpose(1, 0, 2)
    found = TwinSearch(first).twins(second)
    return int(np.count_nonzero(found.rows == found.twins)) / len(first)


class MeanSignatures:
    """Each training sample's mean signature, which evens augmentation out.

    Attributes:
        copies: Those so far. A hash is that of the first sighting.
        augmented: Whether a sample has had two different signatures.
        wants_more: Whether another epoch's would add anything.
        refound: The share of the samples whose second sighting is recognised as a copy of their first, once
            there are any.
    """

    def __init__(self) -> None:
        self.copies: SampleSignatures | None = None
        self.augmented, self.wants_more, self._views = False, True, np.zeros(0, np.float32)
        self.refound: float | None = None

    def add(self, parts: list[SampleSignatures]) -> None:
        """Take in some sightings."""
        old = self.copies or SampleSignatures(None, parts[0].signatures[:0], parts[0].hashes[:0])
        rows, ids = _rows_of(concatenate([one.ids for one in parts]), old.ids)
        means, hashes, self._views = (
            _grown(one, len(ids)) for one in (old.signatures, old.hashes, self._views)
        )
        again: list[np.ndarray] = []
        for part, own in zip(
            parts, np.split(rows, np.cumsum([len(one.ids) for one in parts[:-1]])), strict=True
        ):
            views, before = self._views[own], means[own].astype(np.float32)
            change = part.signatures - before
            if self.refound is None and sum(map(len, again)) < _TRIED:
                again.append(np.stack([before, part.signatures], 1)[views == 1][:_TRIED])
            moved = np.abs(change[views > 0]).sum(1) > _SAME * np.abs(before[views > 0]).sum(1)
            self.augmented |= bool(moved.sum() > 0.1 * len(moved))
            means[own], self._views[own] = before + change / (views + 1)[:, None], views + 1
            hashes[own] = np.where(views > 0, hashes[own], part.hashes)
        if self.refound is None and sum(map(len, again)) >= min(len(ids) / 4, _TRIED / 4):
            self.refound = _refound(np.concatenate(again))
        grew = len(ids) > len(old.hashes)
        self.wants_more = grew or bool(np.median(self._views) < (_MOST_VIEWS if self.augmented else 2))
        self.copies = SampleSignatures(ids, means, hashes)
