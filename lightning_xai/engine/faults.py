"""What happens when one of our callbacks fails: raise, skip it for a pass, or leave it out."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_xai.engine.observer import BaseObserver, OtherTask
from lightning_xai.records.ledger import SampleMismatch
from lightning_xai.step.traced import UnsupportedTask


@dataclass(frozen=True)
class Fault:
    """Why a callback has no result in a pass, and whether it is left out of all later ones too.

    It is not `missed` if it has no meaning for the task.
    """

    why: str
    lasting: bool = False
    missed: bool = True


@dataclass
class PassStatus:
    """How each callback has fared in one pass, by its name: what it has cost, and any fault."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    faults: dict[str, Fault] = field(default_factory=dict)

    @contextmanager
    def timed(self, observer: BaseObserver) -> Iterator[None]:
        """Charge the block's time to an observer."""
        start = time.perf_counter()
        try:
            yield
        except StopIteration as error:  # Lightning would take it for the end of the data
            raise RuntimeError(
                f"A function given to {type(observer).__name__} raised StopIteration."
            ) from error
        finally:
            self.seconds[observer.name] += time.perf_counter() - start


class FaultPolicy:
    """A fault raises until training has begun. From then on it costs only that callback's pass.

    Attributes:
        left_out: The optional callbacks that cannot work on this model or its data, and why.
        not_missed: Those of them that have no meaning for the task.
    """

    def __init__(self, trainer: Trainer, left_out: Mapping[str, str]) -> None:
        self._trainer, self.left_out = trainer, dict(left_out)
        self.not_missed: set[str] = set()
        self._proven: set[str] = set()
        self._told: set[str] = set()

    @contextmanager
    def guard(self, observer: BaseObserver, status: PassStatus) -> Iterator[None]:
        """Time a piece of an observer's work, and deal with its failure."""
        try:
            with status.timed(observer):
                yield
        except Exception as error:
            aside = isinstance(error, UnsupportedTask) and getattr(observer, "stands_aside", False)
            aside |= self._trainer.predicting  # no fault of ours ends a prediction either
            if aside or (
                observer.optional and (observer.name not in self._proven or isinstance(error, SampleMismatch))
            ):
                status.faults[observer.name] = Fault(str(error), True, not isinstance(error, OtherTask))
                return
            if not _is_training(self._trainer):
                raise
            fault = status.faults[observer.name] = Fault(f"{type(error).__name__}: {error}")
            where = f"{observer.name} is skipped in epoch {self._trainer.current_epoch}"
            warnings.warn(f"{where}, and a gate on it cannot pass. {fault.why}", RuntimeWarning, stacklevel=1)

    def note(self, faults: Mapping[str, Fault]) -> None:
        """Take in the faults on which all ranks have agreed."""
        for name, fault in faults.items():
            if fault.lasting and name not in self.left_out:
                self.tell(f"{name} is left out: {fault.why}")
                self.left_out[name] = fault.why
                self.not_missed.update([name] * (not fault.missed))

    def tell(self, message: str) -> None:
        """Say once what our results do not cover."""
        if message not in self._told:
            self._told.add(message)
            rank_zero_info(message)

    def prove(self, observers: Iterable[BaseObserver]) -> None:
        """Note that observers have been through a whole pass, so that their set-up is right."""
        self._proven.update(observer.name for observer in observers)


@contextmanager
def sparing_training(trainer: Trainer, what: str) -> Iterator[list[str]]:
    """Turn a failure during `fit`, as of a disk or an upload, into a warning. The list then holds it."""
    failure: list[str] = []
    try:
        yield failure
    except Exception as error:
        if not _is_training(trainer):
            raise
        failure.append(f"{what}. {type(error).__name__}: {error}")
        warnings.warn(failure[0], RuntimeWarning, stacklevel=1)


def _is_training(trainer: Trainer) -> bool:
    return (trainer.state.fn == "fit" and not trainer.sanity_checking) or trainer.predicting
