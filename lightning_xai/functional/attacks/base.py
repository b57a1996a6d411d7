"""What the attacks share: the budget, the step, and the rule by which a sample counts as robust."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_xai.functional.explanation import Classes
from lightning_xai.model.batching import choose_batch_size, in_batches, logits_in_batches
from lightning_xai.model.devices import constant, fetch
from lightning_xai.model.gradients import input_gradient
from lightning_xai.model.inputs import Layout, widen
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.model.predictor import DETERMINISTIC
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records.cells import html_table, in_notebook
from lightning_xai.records.columns import id_keys, scramble, to_numpy
from lightning_xai.records.names import check_count
from lightning_xai.records.results.base import Results
from lightning_xai.records.results.tasks import results_from
from lightning_xai.stats.intervals import rate
from lightning_xai.tasks.base import TaskModel

Norm = Literal["inf", "l2"]
_RECHECKED_ROWS = 4  # a coin toss per sample then shows 15 times in 16
_USUAL_LEVELS = (1, 2, 4, 8)  # of 255


@dataclass(frozen=True)
class Audit:
    """Each (N,).

    Attributes:
        misleading: Along the gradient, the loss never changed as it says, within a factor of 10.
        broken: For such a sample, random noise or a search without gradients changed the prediction.
    """

    misleading: Tensor
    broken: Tensor


Auditor = Callable[["AttackedBatch", Tensor, float], Audit]


@dataclass(frozen=True)
class Attack:
    """What an attack did to each sample.

    Attributes:
        epsilons: The budgets, in the order given.
        rows: (N,): which of the inputs were attacked: all, or a `subset`.
        correct: (epsilons, N): right before the attack and after it. A sample without a gradient was not
            attacked, so it is not shown to be robust and is False at every epsilon above 0.
        predictions: (epsilons, N): the predictions on the adversarial inputs.
        clean_correct: (N,): right before the attack.
        no_gradient: (N,): the gradient was all zero or not finite.
        audit: With `audit_queries`, which of the samples that hold have misleading gradients. The attack has
            shown nothing about these, so they are False in `correct` above 0, though `predictions` is right.
        columns: For each epsilon, what a ledger keeps of a task other than classification.
            For these, `correct` means within the tolerance.
    """

    epsilons: tuple[float, ...]
    rows: np.ndarray
    correct: Tensor
    predictions: Tensor
    clean_correct: Tensor
    no_gradient: Tensor
    audit: Audit | None
    columns: list[dict[str, Any]] = field(repr=False)
    _results: Callable[[], list[Results]] = field(repr=False)
    _adversarial: Callable[[slice | Sequence[int]], Tensor] = field(repr=False)

    @property
    def accuracy(self) -> Tensor:
        """The robust accuracy at each epsilon."""
        return self.correct.cpu().double().mean(1)

    @property
    def metrics(self) -> dict[str, Tensor]:
        """The task's figures at each epsilon, by name."""
        if not self.columns:
            return {"accuracy": self.accuracy}
        results = self._results()
        names = [metric.name for metric in results[0].metrics]
        return {name: torch.tensor([one.of_all[name][-1] for one in results]) for name in names}

    @property
    def interval(self) -> Tensor:
        """(epsilons, 2): the 95% interval of the accuracy, or of another task's first figure."""
        found = [one.overall() for one in self._results()] or [
            rate(one, None) for one in to_numpy(self.correct)
        ]
        return torch.tensor(found, dtype=torch.float64)[:, 1:]

    def _repr_html_(self) -> str:
        name, values = next(iter(self.metrics.items()))
        columns = zip(self.epsilons, values.tolist(), self.interval.tolist(), strict=True)
        rows = [
            {"epsilon": f"{e:.4g}", name: value, f"{name}_low": low, f"{name}_high": high}
            for e, value, (low, high) in columns
        ]
        caption = f"{len(self.rows):,} samples under attack, with 95% intervals. Epsilon is in pixel units."
        return in_notebook(html_table(rows, caption))

    def adversarial(self, rows: slice | Sequence[int] = slice(None)) -> Tensor:
        """Return the inputs that the model was asked about, (epsilons, rows, ...), in at least float32."""
        return self._adversarial(rows)


def check_epsilons(
    epsilons: float | Sequence[float] | None, space: PixelSpace, norm: Norm = "inf"
) -> tuple[float, ...]:
    """Return the budgets as floats, having checked that they are in pixel units."""
    if epsilons is None:
        return tuple(level * _span(space) / 255 for level in _USUAL_LEVELS)
    array = to_numpy(epsilons).reshape(-1)
    if array.dtype.kind not in "iuf" or not len(array) or not all(0 <= e < math.inf for e in array):
        raise ValueError(f"`epsilons` must be numbers of at least 0, such as [0.01, 0.03]; got {epsilons!r}.")
    if norm == "inf" and array.max() > space.high - space.low:
        raise ValueError(
            f"`epsilons` are in pixel units, and {array.max():g} exceeds the whole range of "
            f"bounds=({space.low:g}, {space.high:g}). Did you mean {array.max():g} / 255?"
        )
    return tuple(map(float, array))


def _span(space: PixelSpace) -> float:
    return space.high - space.low if math.isfinite(space.high - space.low) else 1.0


class AttackedBatch:
    """A batch under attack. Build and use it inside the model's `observed()`.

    Attributes:
        inputs: The clean inputs, in at least float32.
        labels: Their classes.
        budgets: The epsilons.
        span: The range of a pixel, or 1 if it has no bounds.
        clean: The predictions on them.
        direction: The step of length 1 that raises the loss most, in pixel units.
        loss: The loss of the clean inputs.
        slope: How fast the gradient says that it rises in that direction.
    """

    def __init__(
        self,
        model: TaskModel,
        inputs: Tensor | np.ndarray,
        labels: Classes,
        budgets: tuple[float, ...],
        space: PixelSpace,
        norm: Norm,
        batch_size: int | None,
        subset: int | None = None,
        seed: int = 0,
    ) -> None:
        model, batch = model.accept(inputs)
        self._given, self._rows = model.task.labels(labels, len(batch), "labels"), np.arange(len(batch))
        if subset is not None:
            check_count("subset", subset)
            self._rows = np.sort(np.argsort(scramble(id_keys(pa.array(self._rows)), seed))[:subset])
            batch, self._given, model = batch[self._rows], self._given[self._rows], model.rows(self._rows)
        self._model = model = model.for_floats(batch)
        self._layout = model.layout or Layout()
        coarse = (weight := model.weight) is not None and weight.element_size() <= 2 and any(budgets)
        largest = batch.abs().max() if coarse else None
        self._unchecked: tuple[Any, ...] = batch.new_empty(0), space.extremes(batch), largest
        self.inputs, self.budgets, self._space, self._norm = widen(batch), budgets, space, norm
        self.labels = self._given.to(batch.device)
        if batch.is_cpu:
            self.read(None)
        self._model = tuned(model, self.inputs, len(batch) * (2 + len(budgets)))
        self._size = choose_batch_size(batch, batch_size)
        self.span = _span(space)
        self.everyone = torch.arange(len(batch), device=batch.device)
        self.task, self._like = model.task, torch.empty(0)
        self.clean, self.direction, self.loss, self.slope = self.ascent(self.everyone, self.inputs)
        self.labels = self.task.fitted(self.labels, self._like)
        if DETERMINISTIC not in model.memo:
            self._check_determinism()

    def _check_determinism(self) -> None:
        """Refuse a random model: an attack keeps each sample's worst answer, and would find mere bad luck."""
        rows = slice(len(self._like))
        if not self._model.agree(self._model.rows(rows)(self.inputs[rows].clone()), self._like):
            raise ValueError(
                "The model gives other outputs when it is asked again, so an attack would count its bad "
                "luck as a weakness. Make it deterministic: fix its noise, or average its outputs over fixed "
                "draws."
            )
        self._model.memo[DETERMINISTIC] = True

    def read(self, values: Any) -> Any:
        """Return values on the host. The first time, the inputs are checked in the same move."""
        if not self._unchecked:
            return fetch(values)[0]
        (like, *ends), self._unchecked = self._unchecked, ()
        values, extremes, largest = fetch(values, *ends)
        self._space.check(like, "An attack", extremes)
        if largest is not None and (weight := self._model.weight) is not None:
            _check_resolution(weight.dtype, float(largest), self.budgets, self._space)
        return values

    def _clean_loss(self, rows: Tensor, logits: Tensor) -> Tensor:
        self._like = self._like if len(self._like) else logits[:_RECHECKED_ROWS].detach()
        self.task.check_labels(self.task.fitted(self._given, logits), logits)
        return self.task.attack_loss(logits, self.task.fitted(self.labels[rows], logits))

    def rivals(self, most: int) -> tuple[Tensor, Tensor]:
        """Return the nearest wrong classes of each sample of a classifier, and their leads."""
        logits = logits_in_batches(self._model, self.inputs, self._size)
        rivals = self.task.rivals(logits, self.labels, most)
        return rivals, torch.stack([self.task.rival_lead(logits, self.labels, one) for one in rivals.T], 1)

    def _loss(self, rows: Tensor, logits: Tensor, rivals: Tensor | None = None) -> Tensor:
        if rivals is not None:
            return self.task.rival_lead(logits, self.labels[rows], rivals[rows])
        return self.task.attack_loss(logits, self.labels[rows], self.clean[rows])

    def ask(
        self, rows: Tensor, inputs: Callable[[slice], Tensor], rivals: Tensor | None = None
    ) -> list[Tensor]:
        """Return some samples' predictions and losses. `inputs` builds a few, by their place in `rows`."""

        def work(part: slice) -> tuple[Tensor, Tensor]:
            logits = self._model.rows(rows[part])(inputs(part).clone())
            return self.task.predict(logits), self._loss(rows[part], logits, rivals)

        return [torch.cat(pieces) for pieces in zip(*in_batches(work, len(rows), self._size), strict=True)]

    def ascent(self, rows: Tensor, inputs: Tensor, rivals: Tensor | None = None) -> list[Tensor]:
        """Return the predictions, directions, losses and slopes at changed inputs of some samples.

        With a rival for each sample of the batch, the loss is that one's lead.
        """

        def work(part: slice) -> tuple[Tensor, ...]:
            loss = partial(
                self._clean_loss if inputs is self.inputs else partial(self._loss, rivals=rivals), rows[part]
            )
            logits, gradient = input_gradient(self._model.rows(rows[part]), inputs[part], loss)
            usable = ~broadcastable(gradient.flatten(1).sum(1).isnan(), gradient)
            gradient = (gradient / self._space.statistics(gradient)[1]).nan_to_num_() * usable
            if self._norm == "inf":
                direction = gradient.sign().to(torch.int8)
            else:
                # Its square may be 0.
                scaled = gradient / broadcastable(gradient.flatten(1).abs().amax(1), gradient)
                direction = (scaled / _length(scaled)).nan_to_num()
            if inputs is self.inputs:  # a pixel that a bound holds back adds nothing to the slope
                pixels, space = self._space.to_pixels(inputs[part]), self._space
                gradient *= torch.where(direction > 0, pixels < space.high - 1e-5, pixels > space.low + 1e-5)
            return (
                self._model.task.predict(logits),
                direction,
                loss(logits),
                (gradient * direction).flatten(1).sum(1),
            )

        return [torch.cat(pieces) for pieces in zip(*in_batches(work, len(rows), self._size), strict=True)]

    def move(
        self, rows: Tensor | slice | Sequence[int], change: Tensor, epsilon: float | None = None
    ) -> Tensor:
        """Return some inputs plus a change in pixel units, within the bounds and a budget."""
        if epsilon is not None and self._norm == "inf":
            change = change.clamp(-epsilon, epsilon)
        inputs, space = self.inputs[rows], self._space
        mean, std = space.statistics(inputs)
        # An input that rounding left just outside the bounds stays where it is.
        low, high = inputs.clamp(max=(space.low - mean) / std), inputs.clamp(min=(space.high - mean) / std)
        moved = torch.addcdiv(inputs, change, std).clamp_(low, high)
        if epsilon is None or self._norm == "inf":
            return moved
        # The bounds come first, or the budget would be spent on changes that they then undo.
        return inputs.lerp(moved, (epsilon / _length((moved - inputs) * std)).clamp(max=1))

    def change(self, rows: Tensor, inputs: Tensor) -> Tensor:
        """Return how far changed inputs are from the clean ones, in pixel units."""
        return (inputs - self.inputs[rows]) * self._space.statistics(inputs)[1]

    def one_step(self, rows: Tensor | slice | Sequence[int], epsilon: float | Tensor) -> Tensor:
        """Return some inputs after a single step that spends the whole budget."""
        return self.move(rows, self.direction[rows].to(self.inputs.dtype) * epsilon)

    def verdict(
        self,
        predictions: Tensor,
        adversarial: Callable[[slice | Sequence[int]], Tensor],
        audit: Auditor | None,
    ) -> Attack:
        """Return the result, from the (epsilons, N) predictions on the adversarial inputs."""
        exposed = self.task.open_to_attack(self.clean, self.labels)
        classes = self.task.count_classes(self._like)
        lost, found = ~self.direction.flatten(1).any(1) & exposed, None
        attacked = constant(self.budgets, torch.float32, lost.device)[:, None].gt(0)
        columns = [
            self.task.judge(one, self.labels, classes)
            for one in (self.clean, *predictions)
            if self.task.graded
        ]
        results = [results_from(self.task.name, one) for one in columns]
        flags = (
            torch.tensor(np.array([one.correct for one in results]), device=lost.device) if results else None
        )
        right = self.clean == self.labels if flags is None else flags[0]
        correct = (predictions == self.labels if flags is None else flags[1:]) & right & ~(attacked & lost)
        if audit is not None and self.task.smooth:
            held = exposed & ~lost & attacked.any() if results else (correct & attacked).any(0)
            found = audit(self, held, max(self.budgets))
            correct &= ~(found.misleading & attacked)
        self.read(None)
        del self._model  # the result keeps this object, and must not keep the model or its folded weights

        def as_given(rows: slice | Sequence[int]) -> Tensor:
            return torch.stack([self._layout.original(one) for one in adversarial(rows)])

        return Attack(
            self.budgets,
            self._rows,
            correct,
            predictions,
            right,
            lost,
            found,
            columns[1:],
            lambda: results[1:],
            as_given,
        )


def broadcastable(values: Tensor, like: Tensor) -> Tensor:
    """Return a value per sample, shaped to broadcast against a batch."""
    return values.view(-1, *[1] * (like.ndim - 1))


def _length(values: Tensor) -> Tensor:
    return broadcastable(values.flatten(1).norm(dim=1), values)


def _check_resolution(
    dtype: torch.dtype, largest: float, budgets: Sequence[float], space: PixelSpace
) -> None:
    spacing = torch.finfo(dtype).eps * 2.0 ** (np.ceil(np.log2(largest or 1)) - 1)
    smallest = min(filter(None, budgets))
    if smallest / max(space.std) <= spacing / 2:
        raise ValueError(
            f"A step of epsilon={smallest:g} would round to nothing in the model's {dtype} inputs. "
            "Use a larger epsilon, or mixed or full precision."
        )
