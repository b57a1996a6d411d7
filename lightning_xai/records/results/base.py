"""One set of predictions in a ledger. Slices, pairs, conditions and attacks are a metric over its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes, id_keys, members, scramble
from lightning_xai.records.pairing import PairedTable, paired_errors
from lightning_xai.records.report import Report
from lightning_xai.stats.intervals import Estimate
from lightning_xai.stats.jackknife import Scale, folds_of, interval, paired_test, pseudo_values

Figures = dict[str, np.ndarray]  # by metric: its value without each fold, and then with all
_LEAST_FOLDS, _MOST_VALUES = 100, 2_000_000


@dataclass(frozen=True)
class Metric:
    """A figure of a task: its name in scalars, its name in sentences, and its range."""

    name: str
    title: str
    scale: Scale = "share"

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return -1 if self.scale == "error" else 1

    @property
    def heading(self) -> str:
        """Its title at the start of a sentence."""
        return self.title if self.title.startswith("mAP") else self.title[0].upper() + self.title[1:]

    def text(self, value: float) -> str:
        """Return a value as a sentence has it."""
        if math.isnan(value):
            return "undefined"
        return f"{value:.1%}" if self.scale == "share" else f"{value:.4g}"


@dataclass(frozen=True)
class Pairing:
    """Two sets of predictions on the same samples: their cells, each one's headline, and a test of these."""

    table: PairedTable
    a: float
    b: float
    p_value: float


class Results:
    """The base for each task. Its intervals and tests leave out samples, or the ledger's groups.

    Args:
        rows: A ledger.
        prefix: Begins the names of the columns of other predictions than the validation's, such as
            `fgsm/epsilon=0.1/`.

    Attributes:
        task: The name of the task.
        metrics: Its figures, the headline first.
        further: The names of its other scalars.
        test: What to call its paired test.
        explained: What its maps explain by default.
        own_score: What to call one less a sample's `loss`, if that is how well the sample went.
        label_slices: What to call slices by `label`, which hold whole samples and not one class's positions.
    """

    task: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]
    further: ClassVar[tuple[str, ...]]
    test: ClassVar[str] = "a paired t-test"
    explained: ClassVar[str] = "the true class"
    own_score: ClassVar[str] = ""
    label_slices: ClassVar[str] = "largest"

    def __init__(self, rows: pa.Table, prefix: str = "") -> None:
        self.rows, self.prefix, self.headline = rows, prefix, self.metrics[0]

    def __len__(self) -> int:
        return len(self.rows)

    def has(self, name: str) -> bool:
        """Tell whether it has a column."""
        return self.prefix + name in self.rows.column_names

    def values(self, name: str) -> np.ndarray:
        """Return one of its columns."""
        return ledger.values(self.rows, self.prefix + name)

    def listed(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return all entries of one of its columns of lists, and the row of each."""
        return ledger.entries(self.rows, self.prefix + name)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """Each sample's group, as an index."""
        return group_codes(ledger.groups(self.rows), len(self))

    @cached_property
    def correct(self) -> np.ndarray:
        """Which samples are right, or within the tolerance."""
        return np.asarray(self.values("loss") <= ledger.tolerance(self.rows))

    def wrong_about(self, key: str, class_names: Sequence[str]) -> np.ndarray | None:
        """Return the errors of a slice that is no set of samples, as one label of many is. Else None."""
        return None

    @classmethod
    def label_name(cls, label: float, class_names: Sequence[str]) -> str:
        """Return a label or a prediction of the ledger in words."""
        if label < 0:
            return "nothing" if label == ledger.NOTHING else "NaN"
        return class_names[int(label)] if label < len(class_names) else f"{label:g}"

    @classmethod
    def caption(cls, prediction: float, loss: float, class_names: Sequence[str]) -> str:
        """Return in a word or two what the model has made of a sample."""
        return f"{cls.own_score} {1 - loss:.2f}" if cls.own_score else cls.label_name(prediction, class_names)

    @classmethod
    def scalar_names(cls) -> list[str]:
        """Return the names that `describe` may give. `{}` stands for a piece that depends on the data."""
        return [*(metric.name for metric in cls.metrics), *cls.further]

    @classmethod
    def usual_tolerance(cls, rows: pa.Table) -> float:
        """Return the `loss` up to which a sample counts as right, unless the user says."""
        return 0.3

    @cached_property
    def tallies(self) -> np.ndarray:
        """The numbers of each sample whose sums `from_sums` takes."""
        raise NotImplementedError

    def from_sums(self, sums: np.ndarray) -> Figures:
        """Return each metric for each row of sums."""
        raise NotImplementedError

    @property
    def most_folds(self) -> int:
        """How many folds it can afford."""
        return max(_MOST_VALUES // int(self.tallies.shape[1]), _LEAST_FOLDS)

    def without(self, rows: np.ndarray, folds: np.ndarray, count: int) -> Figures:
        """Return the metrics of some rows, without each of `count` folds in turn and then with all."""
        sums = csr_array((np.ones(len(rows)), (folds, np.arange(len(rows)))), (count + 1, len(rows)))
        sums = sums @ self.tallies[rows].astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.from_sums(sums.sum(0) - sums)

    @cached_property
    def _keys(self) -> np.ndarray:
        return scramble(id_keys(ledger.column(self.rows, "id")) if self.groups is None else self.groups)

    def figures(self, rows: np.ndarray | None = None, like: "Results | None" = None) -> Figures:
        """Return `without` for some rows or all, on its own folds or on those of other predictions."""
        rows, like = np.arange(len(self)) if rows is None else rows, self if like is None else like
        return self.without(rows, *folds_of(like._keys[rows], like.most_folds))

    def estimates(self, codes: np.ndarray, confidence: float = 0.95) -> dict[str, Estimate]:
        """Return each metric with its interval in each slice, given each sample's slice as an index."""
        found = [self.figures(rows) for rows in members(codes)]
        each = {m.name: [interval(one[m.name], m.scale, confidence) for one in found] for m in self.metrics}
        return {
            name: Estimate(*np.array([(e.value, e.low, e.high) for e in own]).T) for name, own in each.items()
        }

    @cached_property
    def of_all(self) -> Figures:
        """The figures of all samples."""
        return self.figures()

    def of_each(self, name: str, seen: np.ndarray, confidence: float = 0.95) -> Estimate:
        """Return a share for each class with its interval.

        `seen` is (samples, classes): where each has a part.
        """
        folds, count = folds_of(self._keys, self.most_folds)
        among = csr_array((np.ones(len(self)), (folds, np.arange(len(self)))), (count, len(self)))
        return interval(self.of_all[name], "share", confidence, (among @ seen > 0).sum(0))

    def overall(self) -> tuple[float, float, float]:
        """Return the headline of all samples, and the ends of its interval."""
        found = interval(self.of_all[self.headline.name], self.headline.scale)
        return float(found.value), float(found.low), float(found.high)

    def pair(self, other: "Results", rows: np.ndarray) -> Pairing:
        """Compare it with other predictions on some rows. Both ledgers must have one order."""
        a, b = (side.figures(rows, self)[self.headline.name] for side in (self, other))
        table = paired_errors(self.correct[rows], other.correct[rows])
        return Pairing(table, float(a[-1]), float(b[-1]), paired_test(a, b))

    def lead(self, other: "Results") -> tuple[float, float, float]:
        """Return its headline less that of other predictions, and the ends of that interval."""
        found = interval(
            self.of_all[self.headline.name] - other.figures(like=self)[self.headline.name], "signed"
        )
        return float(found.value), float(found.low), float(found.high)

    def units(self, metric: str, rows: np.ndarray, like: "Results") -> tuple[np.ndarray, np.ndarray | None]:
        """Return values whose mean is a metric of some rows, and their groups if they are not independent."""
        return pseudo_values(self.figures(rows, like)[metric]), None

    def describe(self, class_names: Sequence[str]) -> Report:
        """Return the scalars, findings, tables and plots that are the task's own."""
        raise NotImplementedError


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Return shares, which are NaN where there is nothing to share."""
    return top / np.where(bottom > 0, bottom, np.nan)
