"""The usual ways in which people compute a metric, each applied to our recorded predictions."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, hstack, identity

from lightning_xai.records import ledger
from lightning_xai.records.results.base import ratio
from lightning_xai.records.results.tasks import results_of
from lightning_xai.stats.means import mean_where_defined
from lightning_xai.step.verification.claims import OF_COUNTS

_MOST_CELLS = 5_000_000  # groups times classes; more would take seconds and hundreds of megabytes
_MOST_SINGLE_CLASSES = 256  # beyond it, some class's own value would too often match by chance
_SMOOTHINGS = (0, 1, 100)  # added above and below the line in a Dice score or an IoU
_TOP_K = (2, 3, 4, 5, 10)


@dataclass(frozen=True)
class BatchRows:
    """The samples of one batch as the module saw them, including a distributed sampler's repeated ones.

    Attributes:
        rank: The process that had it.
        rows: Its samples' positions in the pass while it is recorded, and then their rows in the ledger.
        size: Its number of samples, including those without a label.
        label_ranks: For a classifier, how many classes score above each sample's label.
    """

    rank: int
    rows: np.ndarray
    size: int
    label_ranks: np.ndarray | None = None


class Variants:
    """Computes the variants of each metric on demand.

    Args:
        ledgers: That of one loader, or one for each label of a multilabel model.
        batches: The batches of the first ledger.
    """

    def __init__(self, ledgers: Sequence[pa.Table], batches: Sequence[BatchRows]) -> None:
        self.ledgers, self.batches = ledgers, batches
        self.task = "multilabel" if len(ledgers) > 1 else ledger.task(ledgers[0])
        self._count = len(ledgers[0])
        self._usual: dict[str, float] = {}
        self._known: dict[str, np.ndarray] = {}

    @cached_property
    def populations(self) -> list[np.ndarray]:
        """The sets of rows that a module may evaluate: all, all with repeats, and the first rank's share."""
        found = [np.arange(self._count)]
        if any(batch.rank for batch in self.batches):
            found += [_joined(self.batches), _joined([batch for batch in self.batches if batch.rank == 0])]
        return found

    def usual(self, family: str) -> float:
        """Return a metric as we report it, or NaN if the task has no such metric."""
        if family not in self._usual:
            self._usual[family] = float(
                next(self._values(family, whole_only=True), np.array([np.nan])).flat[0]
            )
        return self._usual[family]

    def all(self, family: str) -> np.ndarray:
        """Return the values of all variants of a metric."""
        if family not in self._known:
            self._known[family] = np.concatenate([[], *map(np.ravel, self._values(family))])
        return self._known[family]

    def _groupings(self) -> Iterator[tuple[csr_array, list[np.ndarray]]]:
        """Yield each way to group the rows, with the weights by which people average over the groups."""
        for rows in self.populations:
            yield _membership([rows], self._count), [np.ones(1)]
        ranks = sorted({batch.rank for batch in self.batches})
        by_rank = [[batch for batch in self.batches if batch.rank == rank] for rank in ranks]
        for batches in [self.batches, *by_rank[: len(ranks) > 1]]:
            weights = [[batch.size for batch in batches], [len(batch.rows) for batch in batches]]
            members = _membership([batch.rows for batch in batches], self._count)
            yield members, [*np.array(weights, float), np.ones(len(batches))]
        if len(ranks) > 1:
            yield _membership(list(map(_joined, by_rank)), self._count), [np.ones(len(ranks))]
        for rows in self.populations if self.task != ledger.CLASSIFICATION else ():
            yield csr_array(identity(self._count))[rows], [np.ones(len(rows))]

    def _values(self, family: str, whole_only: bool = False) -> Iterator[np.ndarray]:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            found = []
            for members, weights in self._groupings():
                for values in self._per_group(family, members):
                    found += _averages(values.reshape(len(values), -1), weights)
                    if whole_only:
                        return iter(found)
        return iter(found)

    def _per_group(self, family: str, members: csr_array) -> Iterator[np.ndarray]:
        """Yield (groups,) or (groups, variants) values of a metric, the one that we report first."""
        if self.task == "detection":
            if family in ("map_50", "map") and members.shape[0] * self._count <= _MOST_CELLS // 10:
                results = results_of(self.ledgers[0])
                groups = (np.unique(rows) for rows in np.split(members.indices, members.indptr[1:-1]))
                found = [results.without(rows, np.zeros(len(rows), int), 1) for rows in groups]
                yield np.array([own[family][-1] for own in found])
                yield np.array([own["map_50"][-1] for own in found])  # which Pascal VOC calls mAP
        elif self.task == "regression":
            yield from self._errors(family, members)
        elif family == "loss" and self.task == ledger.CLASSIFICATION:
            yield _mean_per_group(members, ledger.values(self.ledgers[0], "loss"))
        elif family == "top_k":
            yield from self._top_k(members)
        elif family in ("kappa", "mcc"):
            yield from self._agreement(family, members)
        elif family in OF_COUNTS:
            yield from self._from_counts(family, members)

    def _errors(self, family: str, members: csr_array) -> Iterator[np.ndarray]:
        sums = members @ results_of(self.ledgers[0]).tallies
        count, _, absolute, squared, first, second = np.split(sums, 6, 1)
        if family == "r2":
            variation = second - first**2 / count
            yield mean_where_defined(1 - squared / variation)
            yield np.column_stack([1 - squared.sum(1) / variation.sum(1), 1 - squared / variation])
        elif family == "mape" and "map/count" not in self.ledgers[0].column_names:
            labels, predictions = results_of(self.ledgers[0]).pairs  # type: ignore[attr-defined]
            sizes = np.abs(labels)
            for size in (
                np.maximum(sizes, 1.17e-6),
                np.where(sizes > 0, sizes, np.nan),
                sizes + 1e-8,
                sizes + 1,
            ):
                shares = np.abs(predictions - labels) / size
                yield (members @ np.nansum(shares, 1)) / (members @ np.isfinite(shares).sum(1))
        elif family in ("mae", "mse", "rmse"):
            totals, power = absolute if family == "mae" else squared, 0.5 if family == "rmse" else 1
            yield (totals.sum(1) / count.sum(1)) ** power
            each = (totals / count) ** power
            yield np.column_stack(
                [mean_where_defined(each), np.nansum(each, 1), each[:, :_MOST_SINGLE_CLASSES]]
            )

    def _top_k(self, members: csr_array) -> Iterator[np.ndarray]:
        ranks = np.full(self._count, np.nan)
        for batch in self.batches:
            ranks[batch.rows] = np.nan if batch.label_ranks is None else batch.label_ranks
        for k in () if np.isnan(ranks).any() else _TOP_K:
            yield _mean_per_group(members, ranks < k)
            if members.shape[0] * (true := self._counts[2]).shape[1] <= _MOST_CELLS:
                hits, totals = ((members @ part).toarray() for part in (true * (ranks < k)[:, None], true))
                yield mean_where_defined(ratio(hits, totals))

    @cached_property
    def _counts(self) -> list[csr_array]:
        """Three (samples, classes) counts: the right positions, the predicted ones and the labelled ones."""
        if ledger.task(self.ledgers[0]) != ledger.CLASSIFICATION:
            names = "intersection", "predicted", "true"
            return [csr_array(ledger.values(self.ledgers[0], f"pixels/{name}") * 1.0) for name in names]
        sides = [[ledger.values(rows, name) for rows in self.ledgers] for name in ("prediction", "label")]
        if self.task == "multilabel":
            predicted, true = (
                hstack([csr_array(1.0 * (own[:, None] == 1)) for own in side]) for side in sides
            )
        else:
            shape = self._count, max(2, *(int(side[0].max()) + 1 for side in sides))
            predicted, true = (
                csr_array((1.0 * (own >= 0), (np.arange(self._count), own.clip(0))), shape)
                for (own,) in sides
            )
        return [csr_array(part) for part in (predicted * true, predicted, true)]

    @cached_property
    def _right(self) -> tuple[np.ndarray, np.ndarray]:
        """How many of each sample's positions or labels are right, and how many it has."""
        if ledger.task(rows := self.ledgers[0]) != ledger.CLASSIFICATION:
            return ledger.values(rows, "pixels/right") * 1.0, ledger.values(rows, "pixels/count") * 1.0
        return np.sum([ledger.correct(own) for own in self.ledgers], 0), np.full(len(rows), len(self.ledgers))

    def _agreement(self, family: str, members: csr_array) -> Iterator[np.ndarray]:
        """Yield Matthews' correlation or Cohen's kappa; for ordered classes, also the weighted kappas."""
        classes = self._counts[0].shape[1]
        if self.task == "multilabel" or max(members.shape[0], classes) * classes > _MOST_CELLS:
            return
        both, predicted, true = ((members @ part).toarray() for part in self._counts)
        count, chance = true.sum(1), (predicted * true).sum(1)
        spreads = [count**2 - (side**2).sum(1) for side in (predicted, true)]
        scale = np.sqrt(spreads[0] * spreads[1]) if family == "mcc" else count**2 - chance
        yield (both.sum(1) * count - chance) / scale
        if family == "kappa" and self.task == ledger.CLASSIFICATION:
            errors = np.abs(
                np.subtract(*(ledger.values(self.ledgers[0], own) for own in ("prediction", "label")))
            )
            distances = np.abs(np.subtract.outer(np.arange(classes), np.arange(classes)))
            for power in (2, 1):
                yield 1 - count * (members @ errors**power) / (predicted @ distances**power * true).sum(1)

    def _from_counts(self, family: str, members: csr_array) -> Iterator[np.ndarray]:
        if family == "accuracy":
            right, count = self._right
            yield (members @ right) / (members @ count)
            if self.task == "multilabel":
                yield _mean_per_group(members, right == count)
        if members.shape[0] * self._counts[0].shape[1] > _MOST_CELLS:
            return
        counts = np.array([(members @ part).toarray() for part in self._counts])
        subsets = [slice(None)]
        if self.task == "segmentation" or family != "accuracy":  # without the background, first or last
            subsets += [slice(1, None), slice(-1)] * (counts.shape[2] > 1)
        if self.task == ledger.CLASSIFICATION and counts.shape[2] == 2:
            subsets.insert(0, subsets.pop(len(subsets) > 1))  # the positive class comes first
        for smoothing in _SMOOTHINGS if family in ("iou", "f1") and self.task == "segmentation" else (0,):
            for subset in subsets:
                yield from _over_classes(family, counts[..., subset], smoothing)
            if family != "accuracy" and self.task == "segmentation":
                yield _score(family, counts, smoothing)[:, :_MOST_SINGLE_CLASSES]


def _score(family: str, counts: np.ndarray, smoothing: float) -> np.ndarray:
    both, predicted, true = counts
    top, bottom = {
        "iou": (both, predicted + true - both),
        "f1": (2 * both, predicted + true),
        "f2": (5 * both, predicted + 4 * true),
        "precision": (both, predicted),
    }.get(family, (both, true))
    return ratio(top + smoothing, bottom + smoothing)


def _over_classes(family: str, counts: np.ndarray, smoothing: float) -> Iterator[np.ndarray]:
    """Yield the macro, weighted and micro averages, with each usual treatment of an absent class."""
    scores, (_, predicted, true) = _score(family, counts, smoothing), counts
    zeroed = np.nan_to_num(scores)
    for kept in (scores, np.where(true > 0, zeroed, np.nan), np.where(predicted + true > 0, zeroed, np.nan)):
        yield mean_where_defined(kept)
        if len(kept) > 1:  # each class's mean over the groups first, as MONAI can take it
            yield np.full(len(kept), mean_where_defined(mean_where_defined(kept.T)))
    yield np.column_stack([zeroed.mean(1), np.nan_to_num(scores, nan=1).mean(1)])
    if family == "f1":  # the harmonic mean of the macro precision and the macro recall
        precision, recall = (np.nan_to_num(_score(own, counts, 0)).mean(1) for own in ("precision", "recall"))
        yield 2 * precision * recall / (precision + recall)
    yield np.column_stack([(zeroed * true).sum(1) / true.sum(1), _score(family, counts.sum(2), smoothing)])


def _averages(values: np.ndarray, weights: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the means over the groups, with an undefined group left out, counted as 0, or counted as 1."""
    defined = ~np.isnan(values)
    found = [weight @ np.nan_to_num(values) / (weight @ defined) for weight in weights]
    fills = () if defined.all() else (0, 1)
    return found + [w @ np.nan_to_num(values, nan=fill) / w.sum() for w in weights for fill in fills]


def _mean_per_group(members: csr_array, values: np.ndarray) -> np.ndarray:
    return np.asarray(members @ values.astype(float) / members.sum(1))


def _joined(batches: Sequence[BatchRows]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *(batch.rows for batch in batches)])


def _membership(groups: Sequence[np.ndarray], count: int) -> csr_array:
    """Return the (groups, rows) matrix that counts how often each group has each row."""
    ends, rows = np.cumsum([0, *map(len, groups)]), np.concatenate(groups)
    return csr_array((np.ones(len(rows)), rows, ends), (len(groups), count))
