"""The PGD callback."""

from collections.abc import Sequence
from typing import Any

from lightning_xai.callbacks.attacks.base import AttackCallback
from lightning_xai.callbacks.performance.slicer import SliceBy
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.attacks.base import Attack, Norm
from lightning_xai.functional.attacks.pgd import check_options, pgd


class PGD(AttackCallback):
    """Robust accuracy under projected gradient descent, which is never above that under FGSM.

    Args:
        epsilons: Budgets in pixel units, given the Recorder's `normalize` and `bounds`.
        steps: Steps per start. Each costs a forward and a backward pass per sample that still holds.
        step_size: In pixel units. By default 2.5 x epsilon / steps.
        norm: `"inf"` or `"l2"`.
        random_start: Start at a random point within the budget, drawn by the Recorder's seed, and not at the
            input.
        restarts: How many random starts to try.
        subset: Attack only so many samples: the same ones in every pass, drawn by the Recorder's seed. All
            figures, intervals and slices are then about these.
        by: Slices, as in `SliceMetrics`. By default that callback's, or else the classes.
        examples: How many adversarial inputs to store exactly, per epsilon.
        audit_queries: How many forward passes to search without gradients, for a sample that holds and whose
            gradient misleads. None switches this audit and the probes' smallest epsilons off.
        batch_size: Samples per call of the model; by default chosen for the device.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "PGD", "pgd"

    def __init__(
        self,
        epsilons: float | Sequence[float] | None = None,
        *,
        steps: int = 10,
        step_size: float | None = None,
        norm: Norm = "inf",
        random_start: bool = True,
        restarts: int = 1,
        subset: int | None = None,
        by: SliceBy | None = None,
        examples: int = 4,
        audit_queries: int | None = 100,
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(
            epsilons,
            subset=subset,
            by=by,
            examples=examples,
            audit_queries=audit_queries,
            batch_size=batch_size,
            every_n_epochs=every_n_epochs,
            name=name,
        )
        check_options(steps, step_size, norm, restarts)
        self.norm, self.method = norm, f"{'L2 ' * (norm == 'l2')}PGD-{steps}"
        self.options: dict[str, Any] = {
            "steps": steps,
            "step_size": step_size,
            "norm": norm,
            "random_start": random_start,
            "restarts": restarts,
        }

    def attack(self, batch: Batch, current: Pass, **shared: Any) -> Attack:
        options: dict[str, Any] = self.options | ({"steps": 1, "restarts": 1} if current.rehearsal else {})
        return pgd(batch.model, batch.inputs, batch.labels, self.epsilons, **options, **shared)
