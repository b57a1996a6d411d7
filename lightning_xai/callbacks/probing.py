"""What the callbacks that explain single samples share: the probes, and the masker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.galleries import answer, identity_lines
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import collect
from lightning_xai.engine.samples import Batch, Sample, stack_inputs
from lightning_xai.functional.perturbation.masking import default_masker
from lightning_xai.maskers.base import Masker
from lightning_xai.maskers.tabular.masker import TabularMasker
from lightning_xai.records import ledger
from lightning_xai.records.names import check_choice, check_count
from lightning_xai.tasks.base import TaskModel

Scope = Literal["probes", "errors", "all"]
T = TypeVar("T")
SHOWN_CARDS = 4
_EVERY_SAMPLE, _USUAL_ERRORS = 2**62, 1000


@dataclass(frozen=True)
class Context:
    """All that an explainer needs beside the model and a batch.

    Attributes:
        seed: The Recorder's.
        rehearsal: Whether this is the sanity check, in which a rough result will do.
        class_names: A name per class.
        tolerance: How far a regressor's output may move, once that is known.
        masker: Cuts the samples into parts, if the explainer uses one on this kind of data.
    """

    seed: int
    rehearsal: bool
    class_names: list[str]
    tolerance: float | None
    masker: Masker | None


@dataclass
class _Probing:
    lacking: int | None = None  # how many samples the masker needs as its background
    masker: Masker | None = None
    errors: list[tuple[Sample, Any]] = field(default_factory=list)  # each with its explanation
    # The figures that had to wait for it, by id.
    late: dict[str, dict[str, Any]] = field(default_factory=dict)


class Prober(Observer):
    """The base of the callbacks that explain the probes, or every sample.

    Attributes:
        masker: Its own masker, which comes before the Recorder's.
    """

    calls_model = changes_inputs = uses_probes = True
    masker: Masker | None = None

    def __init__(
        self, samples: Scope, every_n_epochs: int, name: str | None, max_errors: int | None = None
    ) -> None:
        super().__init__(every_n_epochs, name)
        check_choice("samples", samples, ("probes", "errors", "all"))
        check_count("max_errors", max_errors or 0, 0)
        self.samples, self.max_errors = samples, max_errors

    def uses_masker(self, current: Pass) -> bool:
        """Tell whether it explains this pass's kind of data through a masker."""
        return False

    def figures_of(
        self, model: TaskModel, inputs: Any, labels: Tensor, regions: Mapping[str, Tensor], context: Context
    ) -> Mapping[str, Any]:
        """Return the ledger columns of a batch, for `samples="all"`."""
        raise NotImplementedError

    def explain_samples(
        self, model: TaskModel, inputs: Any, samples: list[Sample], current: Pass
    ) -> list[Any]:
        """Return the explanation of each of some probes or errors."""
        raise NotImplementedError

    def errors(self, current: Pass) -> list[tuple[Sample, Any]]:
        """Return the errors that have been explained, without their inputs, and their explanations."""
        return current.state(self.name, _Probing).errors

    def _take_errors(self, batch: Batch, current: Pass) -> None:
        """Explain a batch's errors now, so that none is kept, unless they must wait for a background."""
        state = current.state(self.name, _Probing)
        most = _USUAL_ERRORS if self.max_errors is None else self.max_errors
        if state.lacking:
            current.reservoir(f"{self.name}/errors", most).offer(batch, batch.wrong, batch.severity)
            return
        wrong = np.flatnonzero(batch.wrong)
        room = np.arange(len(wrong)) < most / current.trainer.world_size - len(state.errors)
        if len(rows := wrong[room | np.isin(wrong, list(batch.shown) if self.max_errors is None else [])]):
            errors = batch.select(rows)
            samples = [errors.sample(row, None, to_show=False) for row in range(len(rows))]
            batch.transfer.fetch()
            with errors.model.observed():
                found = self.explain_samples(errors.model, errors.inputs, samples, current)
            state.errors += zip(map(Sample.bare, samples), found, strict=True)

    def _gather_errors(self, current: Pass) -> None:
        state, waiting = current.state(self.name, _Probing), current.kept(f"{self.name}/errors")
        shares = collect(current.trainer, lambda: state.errors)
        late = self.share(waiting, partial(self.explain_samples, current=current), current) if waiting else []
        found = list(
            {one[0].id: one for share in (*shares, zip(waiting, late, strict=True)) for one in share}.values()
        )
        if current.trainer.is_global_zero:
            state.errors = [found[index] for index in current.places([one[0] for one in found]).argsort()]

    def _given_masker(self, inputs: Any, current: Pass) -> Masker:
        masker = self.masker or current.settings.masker or default_masker(inputs)
        if isinstance(masker, TabularMasker) and masker.normalize is None:
            return masker.in_units((current.space.mean, current.space.std))
        return masker

    def masker_for(self, inputs: Any, current: Pass) -> Masker | None:
        """Return the masker if it uses one, with a background from the data if that is needed."""
        state = current.state(self.name, _Probing)
        if state.masker is None and self.uses_masker(current):
            masker = self._given_masker(inputs, current)
            if masker.lacks_background:
                rows = [sample.inputs for sample in current.kept(f"background/{masker.lacks_background}")]
                masker = masker.with_background(stack_inputs(rows))
            state.masker = masker
        return state.masker

    def context(self, inputs: Any, current: Pass) -> Context:
        """Return what explaining a batch needs of the pass."""
        masker = self.masker_for(inputs, current)
        tolerance = (
            ledger.tolerance(current.ledger)
            if ledger.task(current.ledger) != ledger.CLASSIFICATION
            else current.settings.tolerance
        )
        return Context(current.settings.seed, current.rehearsal, current.class_names, tolerance, masker)

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        state = current.state(self.name, _Probing)
        if state.lacking is None:
            masks = self.uses_masker(current)
            state.lacking = self._given_masker(batch.inputs, current).lacks_background if masks else 0
        if state.lacking:
            current.reservoir(f"background/{state.lacking}", state.lacking, use="everywhere").offer(batch)
        if self.samples == "errors" and not current.rehearsal:
            self._take_errors(batch, current)
        if self.samples != "all" or current.rehearsal:
            return {}
        if state.lacking:  # these must wait for the background, which is complete only when the pass ends
            current.reservoir(f"{self.name}/waiting", _EVERY_SAMPLE).offer(batch)
            return {}
        context = self.context(batch.inputs, current)
        return self.figures_of(batch.model, batch.inputs, batch.labels, batch.regions, context)

    def finish(self, current: Pass) -> None:
        if not current.rehearsal:
            current.settings.probes.check(current.probes, current.ledger["id"], current.stage)
        if self.samples == "errors":
            self._gather_errors(current)

        def rows(model: TaskModel, inputs: Any, samples: list[Sample]) -> list[dict[str, Any]]:
            columns = self.figures_of(
                model, inputs, *labels_and_regions(samples), self.context(inputs, current)
            )
            return [
                {name: values[row].item() for name, values in columns.items()} for row in range(len(samples))
            ]

        if waiting := current.kept(f"{self.name}/waiting"):
            found = zip(waiting, self.share(waiting, rows, current), strict=True)
            current.state(self.name, _Probing).late = {str(sample.id): row for sample, row in found}

    def derive(self, current: Pass) -> Mapping[str, Any]:
        if not (found := current.state(self.name, _Probing).late):
            return {}
        # Identical samples without ids share a fingerprint, to which the ledger has added a number.
        ids = [str(key) for key in ledger.column(current.ledger, "id").to_pylist()]
        ordered = [found.get(key) or found[key.rpartition("-")[0]] for key in ids]
        return {name: np.array([row[name] for row in ordered]) for name in ordered[0]}

    def share(
        self, samples: list[Sample], work: Callable[[TaskModel, Any, list[Sample]], list[T]], current: Pass
    ) -> list[T]:
        """Return `work(model, inputs, some samples)` for each sample, shared out over the ranks."""
        return current.share(samples, work, type(self).__name__)


def labels_and_regions(samples: list[Sample]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the labels of samples, and their masks of each region."""
    regions = {name: torch.stack([sample.regions[name] for sample in samples]) for name in samples[0].regions}
    own = [torch.tensor(sample.label) if sample.labels is None else sample.labels for sample in samples]
    return torch.stack(own), regions


def card_title(current: Pass, sample: Sample) -> str:
    """Return the line that says which sample a card is about."""
    return f"{' '.join(identity_lines(current, sample))} → {answer(current, sample.prediction, sample.loss)}"
