"""The TrainingAudit callback."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.discovery.audit import reports
from lightning_xai.callbacks.discovery.audit.pictures import PreviewLookup, illustrate
from lightning_xai.callbacks.discovery.audit.training_set import TrainingSet
from lightning_xai.callbacks.galleries import GALLERY_SIZE
from lightning_xai.callbacks.recorder import recorder_of
from lightning_xai.engine.datasets import found_names
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import collect, on_first_rank
from lightning_xai.engine.samples import Batch
from lightning_xai.engine.training.indices import noting_indices
from lightning_xai.engine.training.listener import EMBEDDING_WIDTH, StepNotes, TrainingListener
from lightning_xai.functional.discovery.duplicates import Pairs
from lightning_xai.functional.discovery.properties import sketch
from lightning_xai.model.compat import is_compiled
from lightning_xai.records import ledger
from lightning_xai.records.columns import as_ids
from lightning_xai.records.report import Report, Table
from lightning_xai.records.sightings import Sightings

_LEAST_ERRORS, _COMPARISONS = 200, 10**8
_MEASURED = ("signature", "hash", "embedding")


@dataclass
class _Validation:
    """What the audit keeps of a pass until training ends."""

    read: list[Tensor] = field(default_factory=list)  # by the head, in this step
    pairs: Pairs | None = None
    leaks: pa.Table | None = None
    errors: pa.Table | None = None
    class_names: list[str] = field(default_factory=list)
    inputs: Callable[[Any], Any] = lambda key: None


class TrainingAudit(Observer):
    """Finds wrong labels and copies in a classifier's training set, leaks, and each error's neighbours.

    It reads what each training step gives to its loss, and never calls the model. When `fit` ends, it stores
    a pass of the stage `train`, whose ids are indices in the training set, or else the Recorder's `ids`.

    Args:
        every_n_epochs: How often to look for leaks in the validation set.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "TrainingAudit", "training_audit"
    tasks = ("classification",)

    def __init__(self, *, every_n_epochs: int = 1, name: str | None = None) -> None:
        super().__init__(every_n_epochs, name)
        vars(self).update(self._fresh())

    @staticmethod
    def _fresh() -> dict[str, Any]:
        return {
            "_listener": None,
            "_known": TrainingSet(),
            "_loader": None,
            "_held": {},
            "_tapping": ExitStack(),
        }

    _listener: TrainingListener | None
    _known: TrainingSet
    _loader: Any
    _held: dict[str, _Validation]
    _tapping: ExitStack

    def __getstate__(self) -> dict[str, Any]:
        return (
            super().__getstate__()
            | self._fresh()
            | {"_known": TrainingSet(self._known.sightings, self._known.refound)}
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | (
            {}
            if self._known.sightings is None
            else {"sightings": self._known.content, "refound": self._known.refound}
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if content := self.state.pop("sightings", None):
            self._known = TrainingSet(Sightings.from_bytes(content), self.state.pop("refound"))

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return [
            "suspect_rate",
            "duplicate_rate",
            "conflict_rate",
            "leak_rate",
            "accuracy_on_leaks",
            "accuracy_without_leaks",
        ]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._tapping.close()
            vars(self).update(self._fresh() | ({"_known": self._known} if self.belongs_to(trainer) else {}))
            self._tapping.enter_context(noting_indices(trainer))
        super().setup(trainer, pl_module, stage)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._tapping.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._tapping.close()
        super().on_exception(trainer, pl_module, exception)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._listener is not None:
            self._listener.start_epoch()

    def _tell_listener(self, method: Callable[[TrainingListener, Any], None], argument: Any) -> None:
        if (listener := self._listener) is not None and not listener.refusal:
            try:
                method(listener, argument)
            except Exception as error:  # no fault of ours ends a training
                listener.refusal = str(error)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recorder = recorder_of(trainer)
        if recorder and recorder.conductor and self in recorder.conductor.able:
            self._listener = TrainingListener(trainer, recorder.settings)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._tell_listener(TrainingListener.before, batch)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._tell_listener(TrainingListener.backward, loss)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *batch: Any
    ) -> None:
        self._tell_listener(TrainingListener.after, outputs)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Bring all that the ranks have noted to the first, before a report or a checkpoint needs it."""
        if (listener := self._listener) is None or trainer.state.fn != "fit":
            return
        notes = [StepNotes([], [], "")]
        self._tell_listener(lambda own, _: notes.append(own.take()), None)
        shares = collect(trainer, lambda: (notes[-1], listener.refusal))

        def add() -> bool:
            known = self._known
            known.refusal = next(filter(None, [known.refusal, *(why for _, why in shares)]), "")
            try:
                known.of_rows, known.of_pictures = listener.content == "rows", listener.content == "pictures"
                known.add([one for one, _ in shares], listener.loader is not self._loader)
            except Exception as error:
                known.refusal = str(error)
            return known.signatures.wants_more

        listener.signing, self._loader = on_first_rank(trainer, add), listener.loader

    on_train_epoch_end = on_validation_start

    def listen(self, current: Pass) -> AbstractContextManager[Any]:
        head = None if self._listener is None else self._listener.head
        if head is None or current.trainer.state.fn != "fit" or is_compiled(current.root):
            return nullcontext()
        (read := current.state(self.name, _Validation).read).clear()
        return head.register_forward_pre_hook(
            lambda _, args: read.extend(sketch(x.detach(), EMBEDDING_WIDTH) for x in args[:1] if x.ndim == 2)
        )

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        if (listener := self._listener) is None or listener.refusal or current.rehearsal:
            return {}
        current.reservoir(f"{self.name}/errors", GALLERY_SIZE, use="show").offer(
            batch, batch.wrong, -batch.results.confidence
        )
        signed = listener.sign(batch.inputs) if listener.content else None
        columns = dict(zip(_MEASURED, signed or (), strict=False))
        if listener.head is not None and current.trainer.state.fn == "fit":
            read = current.state(self.name, _Validation).read
            width = min(listener.head.in_features, EMBEDDING_WIDTH)
            whole = len(read) == 1 and len(read[0]) == batch.size
            columns["embedding"] = (
                read[0][batch.rows] if whole else torch.zeros(len(batch.ids), width)
            ).half()
        return columns

    def derive(self, current: Pass) -> Mapping[str, Any]:
        rows, known, own = current.ledger, self._known, current.state(self.name, _Validation)
        found = {
            name: ledger.values(rows, key)
            for name in _MEASURED
            if (key := f"{self.name}/{name}") in rows.column_names
        }
        columns: dict[str, Any] = dict.fromkeys(found)
        if known.why_not:
            return columns
        if (
            "signature" in found
            and (copies := known.signatures.copies)
            and copies.signatures.shape[1:] == found["signature"].shape[1:]
        ):
            own.pairs = known.duplicates.of(found["signature"], found["hash"])
            columns["leaked"] = np.isin(np.arange(len(rows)), own.pairs.rows)
        if "embedding" in found:
            own.errors = _errors(
                current, self.name, max(_LEAST_ERRORS, _COMPARISONS // len(known.samples.ids))
            )
        return columns

    def report(self, current: Pass) -> Report:
        known, own = self._known, current.state(self.name, _Validation)
        if self._listener is None or current.rehearsal:
            return Report()
        if known.refusal:
            raise ValueError(f"It cannot audit the training: {known.refusal}")
        if known.why_not:
            return Report(findings={"not_audited": f"The training set is not audited: {known.why_not}"})
        report = Report()
        if own.pairs is not None:
            report.include(reports.leak_report(known, own.pairs, current))
            own.leaks = report.tables["leaks"].rows
        if current.trainer.state.fn == "fit":
            shown = {sample.id: sample.inputs for sample in current.kept(f"{self.name}/errors")}
            own.class_names, own.read = current.class_names, []
            own.inputs = partial(
                _inputs, self._listener, current.loader, ledger.column(current.ledger, "id"), shown
            )
            self._held[current.stage] = own
        return report

    def after_training(self, current: Pass) -> tuple[Pass, Report, pa.Table] | None:
        trainer, listener, known = current.trainer, self._listener, self._known
        held, self._held = self._held, {}
        if listener is None:
            return None
        self.on_train_epoch_end(trainer, trainer.lightning_module)
        shares = collect(trainer, lambda: listener.embeddings)
        embeddings = [part for epoch in zip(*shares, strict=True) for own in epoch for part in own]
        listener.embeddings = [], []
        if not trainer.is_global_zero:
            return None
        if known.why_not:
            raise ValueError(known.why_not)
        candidates = [*(one.class_names for one in held.values()), current.settings.reader.class_names]
        names = next((list(one) for one in candidates if one and len(one) == listener.classes), None)
        names = (
            names
            or found_names(current.root, listener.loader, listener.classes)
            or list(map(str, range(listener.classes)))
        )
        current = replace(
            current,
            class_names=names,
            has_pictures=listener.content == "pictures",
            ledger=reports.training_ledger(known, self.name),
        )
        lookup = PreviewLookup(current, listener, known, {stage: one.inputs for stage, one in held.items()})
        lookup.check()
        report = reports.label_report(known, names)
        if known.signatures.copies is None:
            report.findings["no_copies"] = (
                "No copies were looked for. Point Recorder(inputs=...) at a tensor or at texts."
            )
        else:
            report.include(reports.duplicate_report(known, names))
        if embeddings and (errors := [one.errors for one in held.values() if one.errors]):
            caption = (
                "The training samples that are nearest to each error, by the cosine of what the last layer "
                "reads."
            )
            report.tables["neighbours"] = Table(
                caption, reports.neighbour_table(known, embeddings, ledger.stack(errors), names)
            )
        illustrate(report, [one.leaks for one in held.values() if one.leaks], lookup)
        return current, report, lookup.table()


def _errors(current: Pass, name: str, most: int) -> pa.Table:
    """Return the most confident errors of a pass that have an embedding."""
    rows, key = current.ledger, f"{name}/embedding"
    wrong = rows.filter(~ledger.correct(rows) & ledger.values(rows, key).any(1)).sort_by(
        [("confidence", "descending")]
    )[:most]
    names = {
        one: pa.array(map(current.class_name, wrong[one].to_pylist()), pa.string())
        for one in ("label", "prediction")
    }
    return pa.table(
        {"stage": pa.repeat(current.stage, len(wrong)), "id": wrong["id"], **names, "embedding": wrong[key]}
    )


def _inputs(
    listener: TrainingListener, loader: Any, ids: pa.Array, shown: Mapping[Any, Any], key: Any
) -> Any:
    """Return a validation sample's inputs: as they were kept, or from a loader that has all in order."""
    if key in shown or len(ids) != len(loader.dataset):
        return shown.get(key)
    row = ids.index(key).as_py()
    batch = loader.collate_fn([loader.dataset[row]])
    named = listener.field(batch, "ids")
    return (
        listener.inputs(batch)[0]
        if key == (row if named is None else as_ids(named, "`ids`")[0].as_py())
        else None
    )
