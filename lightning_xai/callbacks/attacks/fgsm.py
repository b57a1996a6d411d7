"""The FGSM callback."""

from typing import Any

from lightning_xai.callbacks.attacks.base import AttackCallback
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.attacks.base import Attack
from lightning_xai.functional.attacks.fgsm import fgsm


class FGSM(AttackCallback):
    """Robust accuracy under the fast gradient sign method, at several budgets from one gradient.

    Costs a forward and a backward pass per sample, and a forward per epsilon.

    Args:
        epsilons: L-infinity budgets in pixel units, given the Recorder's `normalize` and `bounds`. By default
            1, 2, 4 and 8 of 255 parts of `bounds`.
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

    kind, default_name = "FGSM", "fgsm"
    method = "FGSM"

    def attack(self, batch: Batch, current: Pass, **shared: Any) -> Attack:
        return fgsm(batch.model, batch.inputs, batch.labels, self.epsilons, **shared)
