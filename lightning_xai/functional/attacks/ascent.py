"""The loop of the attacks that take many steps."""

from collections.abc import Sequence

from torch import Tensor

from lightning_xai.functional.attacks.base import AttackedBatch, per_sample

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

    def standing(self) -> Sequence[Tensor]:
        """Return the samples that can still get worse, in groups that fit into memory."""
        rows = self._batch.everyone[self._errors < self._batch.task.worst_error]
        return rows.split(max(_VALUES_AT_ONCE // self.inputs[0].numel(), 1)) if len(rows) else ()

    def _note(self, rows: Tensor, changed: Tensor, predictions: Tensor) -> Tensor:
        """Keep the inputs that are at least as bad, and return which samples still stand."""
        task, before = self._batch.task, self._errors[rows]
        errors = task.error(predictions, self._batch.labels[rows])
        worse = (before < task.worst_error) & (errors >= before)
        self.inputs[rows] = changed.where(per_sample(worse, changed), self.inputs[rows])
        self.predicted[rows] = predictions.where(per_sample(worse, predictions), self.predicted[rows])
        self._errors[rows] = errors = errors.where(worse, before)
        return errors < task.worst_error

    def judge(self, rows: Tensor, changed: Tensor) -> None:
        """Ask about changed inputs of some samples."""
        self._note(rows, changed, self._batch.ask(rows, changed.__getitem__)[0])

    def ascend(self, rows: Tensor, changed: Tensor, epsilon: float, sizes: Sequence[float]) -> None:
        """Take a step of each size up the loss, and drop a sample once it is broken."""
        batch = self._batch
        for number, size in enumerate(sizes):
            predictions, direction, _, _ = batch.ascent(rows, changed)
            held = self._note(rows, changed, predictions)
            if changed.is_cpu or number % 2:  # on a device, dropping the broken ones costs a wait
                if not len(kept := held.nonzero()[:, 0]):
                    return
                rows, changed, direction = rows[kept], changed[kept], direction[kept]
            changed = batch.move(
                rows, batch.change(rows, changed) + direction.to(changed.dtype) * size, epsilon
            )
        self.judge(rows, changed)
