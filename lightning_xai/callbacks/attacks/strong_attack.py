"""The StrongAttack callback."""

from collections.abc import Sequence
from typing import Any

from lightning_xai.callbacks.attacks.base import AttackCallback
from lightning_xai.callbacks.performance.slicer import SliceBy
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.attacks.base import Attack, Norm
from lightning_xai.functional.attacks.pgd import pgd
from lightning_xai.functional.attacks.strong import strong_attack
from lightning_xai.records.names import check_choice


class StrongAttack(AttackCallback):
    """A robust accuracy to gate a release on: about AutoAttack's, with nothing to tune.

    Args:
        epsilons: Budgets in pixel units, given the Recorder's `normalize` and `bounds`.
        norm: `"inf"` or `"l2"`.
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

    kind, default_name = "StrongAttack", "strong_attack"
    caveat = "A model that was made to fool gradients needs an attack that is made for it."

    def __init__(
        self,
        epsilons: float | Sequence[float] | None = None,
        *,
        norm: Norm = "inf",
        subset: int | None = None,
        by: SliceBy | None = None,
        examples: int = 4,
        audit_queries: int | None = 100,
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        check_choice("norm", norm, ("inf", "l2"))
        self.norm, self.method = norm, f"the strong {'L2 ' * (norm == 'l2')}attack"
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

    def attack(self, batch: Batch, current: Pass, **shared: Any) -> Attack:
        if current.rehearsal:
            return pgd(
                batch.model, batch.inputs, batch.labels, self.epsilons, norm=self.norm, steps=1, **shared
            )
        return strong_attack(batch.model, batch.inputs, batch.labels, self.epsilons, norm=self.norm, **shared)
