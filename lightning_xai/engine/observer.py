"""What all callbacks have in common."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

import pyarrow as pa
from lightning.pytorch import LightningModule, Trainer

from lightning_xai.engine.bundle import unbundle
from lightning_xai.engine.compat import PortableCallback, callbacks_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.records.files import FORMAT_VERSION, DamagedFile
from lightning_xai.records.names import check_count, escape
from lightning_xai.records.report import Report
from lightning_xai.records.run import StoredPass, evenly_spaced, load_pass

T = TypeVar("T")


class OtherTask(ValueError):
    """A callback has no meaning for the task at hand."""


class XAICallback(PortableCallback):
    """A callback with a name, a schedule, and plain state that goes into checkpoints.

    Args:
        every_n_epochs: In `fit`, run in every n-th epoch and in the last. `validate` and `test` always run.
        name: The first piece of the callback's scalar names. Two callbacks of one kind need two names.
    """

    default_name: ClassVar[str]

    def __init__(self, every_n_epochs: int = 1, name: str | None = None) -> None:
        check_count("every_n_epochs", every_n_epochs)
        self.every_n_epochs = every_n_epochs
        self.name = self.default_name if name is None else escape(str(name))
        if not self.name:
            raise ValueError("`name` must not be empty.")
        self.state: dict[str, Any] = {}
        self._trainer: weakref.ref[Trainer] | None = None
        self._fitting = True

    def is_due(self, trainer: Trainer) -> bool:
        """Tell whether the callback takes part in the pass that is starting."""
        if trainer.state.fn != "fit" or (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            return True
        between = trainer.check_val_every_n_epoch or 1
        if 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + between or trainer.should_stop:
            return True
        batches = getattr(trainer, "val_check_batch", None) or trainer.num_training_batches
        steps = batches * between / trainer.accumulate_grad_batches
        return 0 < trainer.max_steps < trainer.global_step + steps

    def belongs_to(self, trainer: Trainer) -> bool:
        """Tell whether this is the Trainer that the callback was last set up for."""
        return self._trainer is not None and self._trainer() is trainer

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        unbundle(trainer)
        self._fitting = stage == "fit"
        if self._fitting and not self.belongs_to(trainer):
            self.state = {}  # a new run; a checkpoint, if there is one, is loaded after this
        self._trainer = weakref.ref(trainer)

    def __getstate__(self) -> dict[str, Any]:
        # The Trainer lends its module's `log` to each callback, which would drag the model into a pickle.
        return {key: value for key, value in vars(self).items() if key not in ("log", "log_dict")} | {
            "_trainer": None
        }

    @property
    def state_key(self) -> str:
        return f"lightning_xai.{type(self).__name__}[{self.name}]"

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format_version"] > FORMAT_VERSION:
            raise ValueError("This checkpoint was written by a newer lightning_xai. Upgrade to resume it.")
        if self._fitting:  # `test(ckpt_path=...)` loads weights, and does not rewind the run
            self.state = {key: value for key, value in state_dict.items() if key != "format_version"}


class BaseObserver(XAICallback):
    """A callback that measures during a pass and reports at its end.

    The Conductor calls `prepare`, then `listen` and `measure` for each batch, then `finish`, `derive` and
    `report`. It takes all observers through one phase before the next, so their order changes no result.

    Attributes:
        kind: What the readers of a stored run take it for. A subclass inherits it.
        tasks: The tasks for which it has a meaning, or None for all.
        signed: Whether its maps speak for and against a class.
        changes_inputs: Whether its results are about changes to the inputs, and so about no other input.
        calls_model: Whether it needs `Batch.model` or `Pass.share`.
        uses_probes: Whether it needs `Pass.probes`.
        needs_labels: Whether it has no meaning for samples without labels.
        subset: How many seeded samples it measures and reports on, or None for all.
        optional: Whether to leave it out, and not to raise, if it cannot work on this model or data.
    """

    kind = ""
    tasks: tuple[str, ...] | None = None
    signed = False
    changes_inputs = False
    calls_model = False
    uses_probes = False
    needs_labels = True
    subset: int | None = None
    optional = False

    def check(self, trainer: Trainer) -> None:
        """Raise for any mistake that shows before the first batch. Runs once per fit, validate or test."""

    def check_task(self, task: str, labelled: bool = True) -> None:
        """Raise if it has no meaning for a task."""
        if self.needs_labels and not labelled:
            raise OtherTask(
                f"{type(self).__name__} needs labels, and the batch has none. If it has, pass "
                "Recorder(labels=...)."
            )
        if self.tasks is not None and task not in self.tasks:
            hint = " List the labels to follow, as Recorder(multilabel=[...])." * (task == "multilabel")
            raise OtherTask(
                f"{type(self).__name__} is for {' and '.join(self.tasks)}, and this is {task}.{hint}"
            )

    def wanted_attributes(self) -> Iterable[str]:
        """Return the attributes that it needs, which are read from the batch even if nobody listed them."""
        return ()

    def scalar_names(self, trainer: Trainer) -> list[str]:
        """Return the names that its report may have. `{}` stands for a piece that depends on the data."""
        raise NotImplementedError

    def prepare(self, current: Pass) -> None:
        """Get ready for a pass. Runs on every rank."""

    def listen(self, current: Pass) -> AbstractContextManager[Any]:
        """Return a context for the user's step to run in. It may watch, and must change nothing."""
        return nullcontext()

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        """Return further ledger columns for a batch. Runs on every rank, for its own batches."""
        return {}

    def finish(self, current: Pass) -> None:
        """Do the work that needs the model and the whole pass. Runs on every rank."""

    def derive(self, current: Pass) -> Mapping[str, Any]:
        """Return columns that need the whole ledger, or replace its own. None drops one. Runs on rank 0."""
        return {}

    def report(self, current: Pass) -> Report:
        """Turn the ledger, which is now final, into results. Runs on rank 0."""
        raise NotImplementedError

    def after_training(self, current: Pass) -> tuple[Pass, Report, pa.Table] | None:
        """Return a pass about the training set, its report and its previews, when `fit` ends.

        Runs on every rank.

        Only what rank 0 returns or raises counts. `current` is the pass to fill in.
        """
        return None

    def remember(self, stored: StoredPass) -> None:
        """Note a pass that it reported on, for later passes to compare with."""
        passes = self.state.get("passes", {})
        self.state["passes"] = passes | {stored.stage: [*passes.get(stored.stage, []), entry_of(stored)]}

    def history(self, current: Pass) -> list[dict[str, Any]]:
        """Return the `location` and `epoch` of its earlier passes of this stage, oldest first."""
        return [] if current.rehearsal else self.passes(current.stage)

    def spaced_history(self, current: Pass, most: int) -> list[dict[str, Any]]:
        """Return evenly spaced entries of `history`, which with the present pass are at most `most`."""
        return evenly_spaced([*self.history(current), None], most)[:-1]

    def passes(self, stage: str) -> list[dict[str, Any]]:
        """Return the passes of a stage that it remembers."""
        return list(self.state.get("passes", {}).get(stage, []))

    def needs(self, stage: str) -> list[dict[str, Any]]:
        """Return the earlier passes that its next numbers depend on, which must not be deleted."""
        return self.passes(stage)[-1:]

    def forget(self, stage: str, location: str) -> None:
        """Drop a pass that has been deleted."""
        if passes := self.passes(stage):
            self.state["passes"] = self.state["passes"] | {
                stage: [p for p in passes if p["location"] != location]
            }

    def recall(
        self, entry: Mapping[str, Any], read: Callable[[StoredPass], T], needed: bool = True
    ) -> T | None:
        """Return what `read` makes of an earlier pass.

        If that is gone or damaged, say so where it is needed.
        """
        why = f"{entry['location']} is gone. Keep the log directory of a run that you resume."
        try:
            if (stored := open_entry(entry)) is not None:
                return read(stored)
        except (DamagedFile, FileNotFoundError) as error:
            why = str(error)
        if needed:
            warnings.warn(
                f"{self.name} cannot compare with epoch {entry['epoch']}: {why}", RuntimeWarning, stacklevel=1
            )
        return None


def entry_of(stored: StoredPass) -> dict[str, Any]:
    """Return what a callback's state holds of a pass."""
    return {"location": stored.location, "epoch": stored.epoch, "identity": stored.identity}


def open_entry(entry: Mapping[str, Any]) -> StoredPass | None:
    """Return a remembered pass, or None if it is gone or damaged, or another has taken its place."""
    try:
        stored = load_pass(entry["location"])
    except (DamagedFile, OSError):
        return None
    if stored is None or "identity" in entry:
        return stored if stored and stored.identity == entry["identity"] else None
    return stored if (stored.epoch, stored.run) == (entry["epoch"], "") else None  # format 1


def observers_of(trainer: Trainer) -> list[BaseObserver]:
    """Return the Trainer's observers, in an order that does not depend on the user's."""
    found = [callback for callback in callbacks_of(trainer) if isinstance(callback, BaseObserver)]
    return sorted(found, key=lambda observer: (observer.uses_probes, observer.calls_model, observer.name))
