"""The loop of the attacks that take many steps."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lightning_xai.functional.attacks.base import Attack, AttackedBatch, Auditor, Norm, broadcastable

_VALUES_AT_ONCE = 2**24


class Worst:
    """The worst input that has been found for each sample of a batch.

    Attributes:
        inputs: Those inputs.
        predicted: The predictions on them.
    """

    def __init__(self, batch: AttackedBatch) -> None:
        self._batch, self.inputs, self.predicted = batch, batch.inputs.clone(), batch.clean.clone()
        self._errors = batch.task.error(batch.clean, batch.labels)

    def standing(self, among: Tensor | bool = True) -> Sequence[Tensor]:
        """Return the samples that can still get worse, in groups that fit into memory."""
        rows = self._batch.everyone[(self._errors < self._batch.task.worst_error) & among]
        return rows.split(max(_VALUES_AT_ONCE // self.inputs[0].numel(), 1)) if len(rows) else ()

    def _note(self, rows: Tensor, changed: Tensor, predictions: Tensor) -> Tensor:
        """Keep the inputs that are at least as bad, and return which samples still stand."""
        task, before = self._batch.task, self._errors[rows]
        errors = task.error(predictions, self._batch.labels[rows])
        worse = (before < task.worst_error) & (errors >= before)
        self.inputs[rows] = changed.where(broadcastable(worse, changed), self.inputs[rows])
        self.predicted[rows] = predictions.where(broadcastable(worse, predictions), self.predicted[rows])
        self._errors[rows] = errors = errors.where(worse, before)
        return errors < task.worst_error

    def judge(self, rows: Tensor, changed: Tensor, rivals: Tensor | None = None) -> Tensor:
        """Ask about changed inputs of some samples, and return their losses."""
        predictions, losses = self._batch.ask(rows, changed.__getitem__, rivals)
        self._note(rows, changed, predictions)
        return losses

    def ascend(
        self,
        rows: Tensor,
        changed: Tensor,
        epsilon: float,
        sizes: Sequence[float],
        momentum: float = 0.0,
        rivals: Tensor | None = None,
    ) -> Tensor:
        """Take a step of each size up the loss, and drop a sample once it is broken.

        Args:
            rows: The samples.
            changed: Where they start.
            epsilon: The budget.
            sizes: Of the steps.
            momentum: The share of each move that the next one repeats.
            rivals: For each sample of the batch, the wrong class to aim at.

        Returns:
            The highest loss on the way, for each sample of the batch.
        """
        batch, before = self._batch, changed
        highest = torch.full_like(batch.loss, -torch.inf)
        for number, size in enumerate(sizes):
            predictions, direction, loss, _ = batch.ascent(rows, changed, rivals)
            highest[rows] = highest[rows].fmax(loss)
            held = self._note(rows, changed, predictions)
            if changed.is_cpu or number % 2:  # on a device, dropping the broken ones costs a wait
                if not len(kept := held.nonzero()[:, 0]):
                    return highest
                if len(kept) < len(rows):
                    rows, changed, before, direction = (
                        one[kept] for one in (rows, changed, before, direction)
                    )
            ahead = before.lerp(changed, 1 + momentum) if momentum else changed
            before = changed
            changed = batch.move(rows, batch.change(rows, ahead).add_(direction, alpha=size), epsilon)
        highest[rows] = highest[rows].fmax(self.judge(rows, changed, rivals))
        return highest


def worst_at_each(
    batch: AttackedBatch, search: Callable[[Worst, float], None], audit: Auditor | None
) -> Attack:
    """Attack at each budget, the smallest first: by FGSM's one step, and then by `search`."""
    worst, found = Worst(batch), {}
    for epsilon in sorted(set(batch.budgets)):
        for way in batch.task.ways if epsilon else ():
            for rows in worst.standing():
                worst.judge(rows, batch.one_step(rows, way * epsilon))
        if epsilon:
            search(worst, epsilon)
        found[epsilon] = worst.inputs.clone(), worst.predicted.clone()
    return batch.verdict(
        torch.stack([found[epsilon][1] for epsilon in batch.budgets]),
        lambda rows: torch.stack([found[epsilon][0][rows] for epsilon in batch.budgets]),
        audit,
    )


@lru_cache(maxsize=1)
def random_starts(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, norm: Norm, count: int, seed: int
) -> list[Tensor]:
    """Return changes within a budget of 1, drawn on the CPU to be alike on any device."""
    generator = torch.Generator().manual_seed(seed)

    def draw() -> Tensor:
        if norm == "inf":
            return 2 * torch.rand(shape, generator=generator) - 1
        noise = torch.randn(shape, generator=generator)
        return noise / noise.norm() * torch.rand((), generator=generator)

    return [draw().to(device, dtype) for _ in range(count)]
