"""Which weights each result is about: from the validations of one call to what is known of its end."""

from dataclasses import replace
from enum import Enum

import torch
from lightning.pytorch import Trainer

from lightning_xai.engine.closing import Attributes, run_closing_pass
from lightning_xai.engine.compat import can_validate
from lightning_xai.engine.conductor import Conductor
from lightning_xai.engine.faults import sparing_training
from lightning_xai.engine.hooks import HookHost
from lightning_xai.engine.observer import observers_of
from lightning_xai.engine.publisher import Closing
from lightning_xai.engine.ranks import is_sharded, on_first_rank
from lightning_xai.engine.scalars import UsersScalars
from lightning_xai.engine.stamp import Stamp
from lightning_xai.engine.training.ending import with_training
from lightning_xai.model.fingerprints import weights_fingerprint
from lightning_xai.records.calls import Observation, StageKind
from lightning_xai.records.columns import hash_text

STALE = "it was not logged again, and its old value is stale."
_FLAGS = (bool, int, float, str, Enum, type(None))


class WeightsTracker:
    """Follows one call of the Trainer. All ranks must call each method.

    Attributes:
        trainer: The Trainer.
        last: What is known from the last validation or test.
        seen: The fingerprints of all weights that have been evaluated.
        epoch: The last one in which training has made a step.
    """

    def __init__(self, trainer: Trainer, stamp: Stamp) -> None:
        self.last: Observation | None = None
        self.seen: list[str] = []
        self.epoch = trainer.current_epoch
        self.trainer, self._stamp = trainer, stamp
        self._users = UsersScalars(trainer)
        self._of_training: dict[str, list[float]] = {}
        # The weights before, during and after the last pass: hooks may swap them.
        self._around: list[str] = []
        self._before: Attributes = {}
        self._flags: Attributes = {}  # as hooks set them for a validation, such as to use averaged weights
        self._prepared = False  # whether hooks set the module up for a pass, which a closing pass cannot

    @property
    def conductor(self) -> Conductor | None:
        """That of the call, if the Trainer has a Recorder."""
        return next((one.conductor for one in observers_of(self.trainer) if isinstance(one, HookHost)), None)

    def fingerprint(self) -> str:
        """Return that of the module's weights as they are."""
        own = "" if is_sharded(self.trainer) else weights_fingerprint(self.trainer.lightning_module)
        return own or f"{hash_text(f'{self._stamp.run} {self.trainer.global_step}'):016x}"

    def _attributes(self) -> Attributes:
        return {
            (module, name): value
            for module in self.trainer.lightning_module.modules()
            for name, value in vars(module).items()
            if isinstance(value, _FLAGS) or type(value) is torch.Tensor
        }

    def start_pass(self) -> None:
        """Note the module as it is before its hooks have run."""
        self._of_training |= self._users.fresh()
        self._around, self._before = [self.fingerprint()], self._attributes()
        self._stamp.weights = self._around[0]

    def before_batch(self) -> None:
        """Note the attributes that hooks have set for the validation."""
        if len(self._around) == 1:
            changed = {
                key: value
                for key, value in self._attributes().items()
                if self._before.get(key, self) is not value
            }
            self._flags |= {key: value for key, value in changed.items() if isinstance(value, _FLAGS)}
            self._prepared = any(torch.is_tensor(one) and one.any() for one in changed.values())  # no counter

    def after_batch(self) -> None:
        """Note the weights that the pass evaluates."""
        if len(self._around) == 1:
            self._around.append(self.fingerprint())
            self._stamp.weights, self._before = self._around[1], {}
            self._prepared |= self._around[0] != self._around[1]

    def end_pass(self) -> Observation | None:
        """Return what the pass has shown, unless it was the sanity check."""
        trainer, scalars = self.trainer, self._users.fresh()
        if trainer.sanity_checking:
            self._around = []
            return None
        self._around.append(self.fingerprint())
        self.seen = list(dict.fromkeys([*self.seen, *self._around]))
        kind: StageKind = "test" if trainer.testing else "val"
        stale = dict.fromkeys(self._users.names - scalars.keys(), STALE)
        bare = Observation(
            kind,
            trainer.current_epoch,
            trainer.global_step,
            self._stamp.weights,
            [],
            scalars,
            stale,
            trainer.state.fn == "fit",
        )
        self.last = self._with_ours(bare)
        return self.last

    def _with_ours(self, observation: Observation, done: frozenset[str] = frozenset()) -> Observation:
        if (conductor := self.conductor) is None:
            return observation
        owed = {one.name for one in conductor.due} - done
        missing = {key: why for key, why in observation.missing.items() if key.removesuffix("/*") not in owed}
        missing |= {key: why for key, why in conductor.missing.items() if key.partition("/")[0] not in done}
        passes = [*observation.passes, *(stored.number for stored in conductor.publisher.stored)]
        return replace(observation, passes=passes, missing=missing)

    def end_epoch(self) -> Observation:
        """Return the scalars that the training loop has logged in the epoch that has ended."""
        scalars, self._of_training = self._of_training | self._users.fresh(), {}
        if self.last is not None and self.last.step == self.trainer.global_step:
            missing = {name: why for name, why in self.last.missing.items() if name not in scalars}
            self.last = replace(self.last, scalars=scalars | self.last.scalars, missing=missing)
        return self.unvalidated(self.trainer.global_step, "", scalars)

    def unvalidated(self, step: int, weights: str, scalars: dict[str, list[float]]) -> Observation:
        """Return what is known of weights that no validation has seen."""
        why = "no validation ran."
        if self.last is not None:
            why = (
                f"the last validation saw other weights, those of step {self.last.step}. "
                "End training on a validation, or call trainer.validate."
            )
        return Observation("val", self.epoch, step, weights, [], scalars, trained=True, unseen=why)

    def final(self, scalars: dict[str, list[float]]) -> Observation:
        """Return what is known of the final weights, after a closing pass if one helps."""
        step, weights = self.trainer.global_step, self.fingerprint()
        self.seen.append(weights)
        same = self.last is not None and self.last.step == step and weights in self._around
        same, can = on_first_rank(
            self.trainer, lambda: (same, not self._prepared or (same and weights == self._stamp.weights))
        )
        known = self.last if same and self.last else self.unvalidated(step, weights, scalars)
        if known.unseen and not can:
            known = replace(
                known, unseen=f"{known.unseen} No closing pass can, since hooks prepare each validation."
            )
        known = self.close(known) if can else known
        self._stamp.weights = known.weights
        return known if self.conductor is None else with_training(self.trainer, self.conductor, known)

    def close_on_checkpoint(self, known: Observation, checkpoint: str) -> Observation:
        """Return what is known of a checkpoint's weights, after a closing pass if one helps."""
        can = on_first_rank(self.trainer, lambda: not self._prepared) and not is_sharded(self.trainer)
        return self.close(known, checkpoint) if can else known

    def close(self, known: Observation, checkpoint: str = "") -> Observation:
        """Add the results of the callbacks that have not seen these weights."""
        if (conductor := self.conductor) is None or not can_validate(self.trainer):
            return known
        names = {one.name for one in conductor.able}
        done = on_first_rank(
            self.trainer,
            lambda: frozenset(
                name for name in names if not known.unseen and f"{name}/*" not in known.missing
            ),
        )
        if done == names:
            return known
        self._stamp.weights, self._stamp.spared = known.weights, [*self._stamp.spared, *known.passes]
        with sparing_training(self.trainer, "The closing pass has failed") as failure:
            run_closing_pass(
                self.trainer,
                conductor,
                Closing(known.epoch, done, bool(checkpoint)),
                self._stamp,
                self._flags,
                checkpoint,
            )
            known = replace(self._with_ours(known, done), weights=self._stamp.weights)
        return replace(
            known, missing=known.missing | {f"{name}/*": why for name in names - done for why in failure}
        )
