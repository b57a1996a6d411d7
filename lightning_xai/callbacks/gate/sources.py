"""Where a gate's scalar comes from, and whether its value is fresh."""

import re
from dataclasses import dataclass
from difflib import get_close_matches

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.gate.verdicts import UnknownMetric
from lightning_xai.callbacks.recorder import recorder_of
from lightning_xai.engine.conductor import Conductor
from lightning_xai.engine.observer import BaseObserver, observers_of
from lightning_xai.engine.ranks import gather
from lightning_xai.records.names import suggest


@dataclass(frozen=True)
class Measurement:
    """A fresh value, and the relative rounding of the type that it was logged in."""

    number: float
    rounding: float = 1e-12


@dataclass(frozen=True)
class Absence:
    """Why there is no fresh value, and whether that is because nothing has such a name."""

    why: str
    unknown: bool = False


def _known_names(trainer: Trainer, stage: str) -> list[str]:
    return [
        f"{observer.name}/{stage}/{name}"
        for observer in observers_of(trainer)
        for name in (*observer.scalar_names(trainer), "seconds")
    ]


def _hint(metric: str, trainer: Trainer, stage: str) -> str:
    promised = [name.replace("{}", "<value>") for name in _known_names(trainer, stage)]
    real = [name for name in trainer.callback_metrics if name != metric]
    return suggest(metric, real + [name for name in promised if not real or "<value>" not in name])


class OurScalar:
    """A scalar of one of our callbacks, read exactly from its report."""

    def __init__(self, metric: str, owner: BaseObserver, trainer: Trainer) -> None:
        self._metric, self._owner, self._trainer = metric, owner, trainer
        self.full_stage = metric.split("/")[1]
        self.stage = self.full_stage.partition("_")[0]
        stage = self.full_stage if self.stage in ("val", "test") else "val"
        known = _known_names(trainer, stage)
        if not any(re.fullmatch(re.escape(name).replace(r"\{\}", "[^/]*"), metric) for name in known):
            raise UnknownMetric(f"No callback logs {metric!r}. {_hint(metric, trainer, stage)}")
        self._promised = metric in known

    def check_stages(self, stages: list[str]) -> None:
        """Raise if the loaders give no such stage."""
        if self.full_stage not in stages:
            names = [self._metric.replace(f"/{self.full_stage}/", f"/{stage}/", 1) for stage in stages]
            raise UnknownMetric(f"The loaders give no {self._metric!r}. {suggest(self._metric, names)}")

    def fresh(self) -> list[Measurement]:
        """Return the value in the pass that just ended, if it has one."""
        scalars = self._conductor.report.scalars
        return [Measurement(scalars[self._metric])] if self._metric in scalars else []

    @property
    def _conductor(self) -> Conductor:
        recorder = recorder_of(self._trainer)
        assert recorder is not None and recorder.conductor is not None
        return recorder.conductor

    def absence(self) -> Absence:
        """Say why the last pass had no value."""
        name = self._owner.name
        if fault := self._conductor.faults.get(f"{name}/{self.full_stage}"):
            return Absence(f"{name} was skipped after {fault.why}")
        if self._owner not in self._conductor.due:
            return Absence(f"{name} runs every {self._owner.every_n_epochs} epochs, so its value is stale.")
        if self._promised:
            return Absence(f"{name} had no earlier pass to compare with, or no sample.")
        return Absence(f"there is no such slice. {_hint(self._metric, self._trainer, self.full_stage)}", True)


class UsersScalar:
    """A scalar that the user logs. Lightning keeps old values, so only a new tensor is a fresh value."""

    def __init__(self, metric: str, trainer: Trainer) -> None:
        self._metric, self._trainer = metric, trainer
        self._seen: Tensor | None = None
        self.stage: str | None
        self.stage = "test" if re.search(r"(?<![a-z])test(?![a-z])", metric.lower()) else None

    def fresh(self) -> list[Measurement]:
        """Return each rank's value, if it was logged since the last look. All ranks must call it."""
        old, new = self._seen, self._trainer.callback_metrics.get(self._metric)
        self._seen, mine = new, None
        if new is not None and (old is None or new.data_ptr() != old.data_ptr()):
            # A float32 step at most: a coarser type must not buy a wider margin.
            mine = Measurement(
                float(new), 1e-12 if new.dtype == torch.float64 else torch.finfo(torch.float32).eps
            )
        return list(filter(None, gather(self._trainer, mine)))

    def absence(self) -> Absence:
        """Say why the last pass had no value. All ranks must call it."""
        if any(gather(self._trainer, self._metric in self._trainer.callback_metrics)):
            return Absence("it was not logged again, and its old value is stale.")
        hint = _hint(self._metric, self._trainer, self.stage or "val")
        later = "If it comes later, set `after_epoch` or stage='test'."
        return Absence(f"nothing has logged it. {hint} {later}", True)


def find_source(metric: str, trainer: Trainer, our_names: set[str]) -> OurScalar | UsersScalar:
    """Return the source of a scalar, or raise if its name is recognisably a wrong one of ours."""
    first, _, rest = metric.partition("/")
    owners = {observer.name: observer for observer in observers_of(trainer)}
    if rest and first in owners:
        return OurScalar(metric, owners[first], trainer)
    if match := re.fullmatch(r"((?:val|test)[^/]*)/.+", rest):
        same_ending = [name for name in _known_names(trainer, match[1]) if name.partition("/")[2] == rest]
        if first in our_names or get_close_matches(first, [name.partition("/")[0] for name in same_ending]):
            raise UnknownMetric(
                f"No callback in this Trainer logs {metric!r}. {_hint(metric, trainer, match[1])}"
            )
    return UsersScalar(metric, trainer)
