"""Tying the Trainer's best checkpoint to what is known of its weights."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_xai.engine.weights_tracker import WeightsTracker
from lightning_xai.records.calls import Facts, Observation
from lightning_xai.records.files import DamagedFile


def best_saver(trainer: Trainer) -> Any:
    """Return the first callback that keeps a best checkpoint, or None."""
    savers = trainer.checkpoint_callbacks
    return next(
        (one for one in savers if getattr(one, "monitor", None) and getattr(one, "save_top_k", 0)), None
    )


class BestCheckpoint:
    """Follows one `fit`.

    Attributes:
        known: What is known of its weights, or None while there is none.
    """

    def __init__(self, tracker: WeightsTracker, state: dict[str, Any], folder: str) -> None:
        """Begin with the best checkpoint so far, of which the `state` in a resumed checkpoint may tell."""
        self._tracker, self._saver = tracker, best_saver(tracker.trainer)
        self._seen = self._mark()
        self.known = tracker.unvalidated(-1, "", {}) if self.path else None
        if self.known and state.get("best") and state["best_mark"] == self._name():
            self.known = _found_again(Observation(**state["best"]), folder)

    @property
    def path(self) -> str:
        """Its file."""
        return str(getattr(self._saver, "best_model_path", ""))

    def _mark(self) -> tuple[str, Any]:
        return self.path, getattr(self._saver, "best_model_score", None)

    def _name(self) -> str:
        """Tell it from earlier ones, which may have had the same file."""
        return f"{self.path} {None if (score := self._mark()[1]) is None else float(score)}"

    def follow(self) -> None:
        """Notice a new one. Call it before each step changes the weights."""
        (path, score), (old_path, old_score), last = self._mark(), self._seen, self._tracker.last
        self._seen = path, score
        if path != old_path or (score is not old_score and float(score) != float(old_score)):
            self.known = self._tracker.unvalidated(self._tracker.trainer.global_step, "", {})
        if self.known is not None and last is not None and last.step == self.known.step:
            self.known = last

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint holds of it."""
        self.follow()
        return {"best": self.known and asdict(self.known), "best_mark": self._name()}


def _found_again(best: Observation, folder: str) -> Observation:
    """Return a checkpoint's observation without those of its passes that are not in this folder."""
    with suppress(DamagedFile):
        if all(stored.weights == best.weights for stored in Facts(folder, {}).passes(best)):
            return best
    return replace(best, passes=[], missing={}, unseen="its validation is stored in another log directory.")
