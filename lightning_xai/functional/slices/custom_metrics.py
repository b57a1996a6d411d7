"""Any torchmetrics metric per slice, with a bootstrap interval and "undefined" where it has no value."""

import copy
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torchmetrics import Metric, MetricCollection

from lightning_xai.functional.slices.partitions import Partition
from lightning_xai.stats.intervals import Estimate

Metrics = Metric | MetricCollection | Sequence[Metric] | Mapping[str, Metric]


def name_metrics(metrics: Metrics | None) -> dict[str, Metric]:
    """Return the metrics by name; one without a name is called after its class."""
    if isinstance(metrics, Mapping | MetricCollection):
        pairs = [(str(name), metric) for name, metric in metrics.items()]
    else:
        listed = metrics if isinstance(metrics, Sequence) else [] if metrics is None else [metrics]
        pairs = [(type(metric).__name__, metric) for metric in listed]
    for _, metric in pairs:
        if not isinstance(metric, Metric):
            raise TypeError(f"`metrics` must be torchmetrics objects such as BinaryAUROC(), got {metric!r}.")
    if len(dict(pairs)) < len(pairs):
        raise ValueError("Two of `metrics` have one class. Name them: metrics={'top1': ..., 'top5': ...}.")
    return dict(pairs)


class _Evaluator:
    """Computes a private copy of a metric on chosen rows."""

    def __init__(self, metric: Metric, probabilities: np.ndarray, labels: np.ndarray) -> None:
        self._metric = copy.deepcopy(metric).cpu()
        for part in self._metric.modules():
            if isinstance(part, Metric):
                part.sync_on_compute = part._to_sync = False  # the rows are already gathered
        self._labels = torch.tensor(labels)
        self._scores = torch.tensor(probabilities, dtype=torch.float32)
        self._perfect = torch.zeros_like(self._scores).scatter_(1, self._labels[:, None], 1.0)
        self._wrong = self._perfect.roll(1, 1)
        if probabilities.shape[1] == 2 and not any(hasattr(p, "num_classes") for p in metric.modules()):
            self._scores, self._perfect, self._wrong = (
                s[:, 1] for s in (self._scores, self._perfect, self._wrong)
            )

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the metric's values, with NaN wherever torchmetrics would put a made-up 0."""
        if self._scores[rows].isnan().any():
            return self._compute(self._perfect, rows) * np.nan
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            value = self._compute(self._scores, rows)
            undefined = np.full(len(value), any(_says_undefined(str(w.message)) for w in caught))
            if hasattr(self._metric, "zero_division"):
                chosen = self._metric.zero_division
                self._metric.zero_division = 0 if chosen == 1 else 1  # type: ignore[assignment]
                undefined |= self._compute(self._scores, rows) != value
                self._metric.zero_division = chosen
            if not value.all():  # a 0 that neither right nor wrong answers would change means nothing
                extremes = [self._compute(scores, rows) for scores in (self._perfect, self._wrong)]
                undefined |= ~np.any([value, *extremes], 0)
        return np.where(undefined, np.nan, value)

    def _compute(self, scores: torch.Tensor, rows: np.ndarray) -> np.ndarray:
        self._metric.reset()
        self._metric.update(scores[rows], self._labels[rows])
        value = self._metric.compute()
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"`metrics` must give a number or a number per class, but {type(self._metric).__name__} "
                f"gives a {type(value).__name__}."
            )
        return value.double().reshape(-1).numpy().copy()


def _says_undefined(warning: str) -> bool:
    return "No positive samples" in warning or "No negative samples" in warning


def metric_columns(
    name: str,
    metric: Metric,
    probabilities: np.ndarray,
    labels: np.ndarray,
    partition: Partition,
    groups: np.ndarray | None,
    *,
    confidence: float,
    resamples: int,
    seed: int,
) -> dict[str, Estimate]:
    """Return the metric's estimate per slice; a metric with several values gives `name_0`, `name_1`, ..."""
    evaluate = _Evaluator(metric, probabilities, labels)
    per_slice = []
    for rows in partition.members():
        value = evaluate(rows)
        ends = np.full((2, len(value)), np.nan)
        unit = np.arange(len(rows)) if groups is None else np.unique(groups[rows], return_inverse=True)[1]
        units, generator = int(unit.max()) + 1, np.random.default_rng(seed)
        if resamples and units > 1 and not np.isnan(value).all():
            draws = (
                np.bincount(generator.integers(units, size=units), minlength=units) for _ in range(resamples)
            )
            samples = torch.tensor(np.stack([evaluate(rows.repeat(copies[unit])) for copies in draws]))
            tails = torch.tensor([1 - confidence, 1 + confidence], dtype=samples.dtype) / 2
            ends = np.where(np.isnan(value), np.nan, samples.nanquantile(tails, dim=0).numpy())
        per_slice.append([value, *ends])
    estimate = Estimate(*np.array(per_slice).transpose(1, 2, 0))
    count = len(estimate.value)
    return {name if count == 1 else f"{name}_{index}": estimate[index] for index in range(count)}
