"""What the callbacks that explain single samples share: the probes, and the masker."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_xai.callbacks.base import Observer
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch, Sample, stack_inputs
from lightning_xai.functional.perturbation.masking import default_masker
from lightning_xai.maskers.base import Masker
from lightning_xai.maskers.tabular.masker import TabularMasker
from lightning_xai.records import ledger
from lightning_xai.records.names import check_choice
from lightning_xai.tasks.base import TaskModel

Scope = Literal["probes", "all"]
T = TypeVar("T")
SHOWN_CARDS = 4
_EVERY_SAMPLE = 2**62


class Prober(Observer):
    """The base of the callbacks that explain the probes, or every sample.

    Attributes:
        masker: Its own masker, which comes before the Recorder's.
    """

    calls_model = uses_probes = True
    masker: Masker | None = None

    def __init__(self, samples: Scope, every_n_epochs: int, name: str | None) -> None:
        super().__init__(every_n_epochs, name)
        check_choice("samples", samples, ("probes", "all"))
        self.samples = samples

    def uses_masker(self, current: Pass) -> bool:
        """Tell whether it explains this pass's kind of data through a masker."""
        return False

    def figures_of(
        self, model: TaskModel, inputs: Any, labels: Tensor, regions: Mapping[str, Tensor], current: Pass
    ) -> Mapping[str, Any]:
        """Return the ledger columns of a batch, for `samples="all"`."""
        raise NotImplementedError

    def _given_masker(self, inputs: Any, current: Pass) -> Masker:
        masker = self.masker or current.recorder.masker or default_masker(inputs)
        if isinstance(masker, TabularMasker) and masker.normalize is None:
            return masker.in_units((current.space.mean, current.space.std))
        return masker

    def masker_for(self, inputs: Any, current: Pass) -> Masker:
        """Return the masker, with a background from the data if it needs one."""
        if (key := f"{self.name}/masker") not in current.notes:
            masker = self._given_masker(inputs, current)
            if masker.lacks_background:
                rows = [sample.inputs for sample in current.kept(f"background/{masker.lacks_background}")]
                masker = masker.with_background(stack_inputs(rows))
            current.notes[key] = masker
        found: Masker = current.notes[key]
        return found

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        if (key := f"{self.name}/lacks") not in current.notes:
            masks = self.uses_masker(current)
            current.notes[key] = masks and self._given_masker(batch.inputs, current).lacks_background
        if lacks := current.notes[key]:
            current.reservoir(f"background/{lacks}", lacks).offer(batch)
        if self.samples == "probes" or current.rehearsal:
            return {}
        if lacks:  # these must wait for the background, which is complete only when the pass ends
            current.reservoir(f"{self.name}/waiting", _EVERY_SAMPLE).offer(batch)
            return {}
        return self.figures_of(batch.model, batch.inputs, batch.labels, batch.regions, current)

    def finish(self, current: Pass) -> None:
        current.recorder.check_probes(current)
        if waiting := current.kept(f"{self.name}/waiting"):

            def rows(model: TaskModel, inputs: Any, samples: list[Sample]) -> list[dict[str, Any]]:
                columns = self.figures_of(model, inputs, *labels_and_regions(samples), current)
                return [
                    {name: values[row].item() for name, values in columns.items()}
                    for row in range(len(samples))
                ]

            found = dict(
                zip((str(sample.id) for sample in waiting), self.share(waiting, rows, current), strict=True)
            )
            # Identical samples without ids share a fingerprint, to which the ledger has added a number.
            ids = [str(key) for key in ledger.column(current.ledger, "id").to_pylist()]
            ordered = [found.get(key) or found[key.rpartition("-")[0]] for key in ids]
            for name in ordered[0]:
                values = np.array([row[name] for row in ordered])
                current.ledger = current.ledger.append_column(f"{self.name}/{name}", [values])

    def share(
        self, samples: list[Sample], work: Callable[[TaskModel, Any, list[Sample]], list[T]], current: Pass
    ) -> list[T]:
        """Return `work(model, inputs, some samples)` for each sample, shared out over the ranks."""

        def on_a_few(few: list[Sample]) -> list[T]:
            assert current.model is not None
            extras = tuple(map(stack_inputs, zip(*(sample.extras for sample in few), strict=True)))
            return work(replace(current.model, extras=extras), stack_inputs([s.inputs for s in few]), few)

        return current.share(samples, on_a_few, type(self).__name__)


def labels_and_regions(samples: list[Sample]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the labels of samples, and their masks of each region."""
    regions = {name: torch.stack([sample.regions[name] for sample in samples]) for name in samples[0].regions}
    return torch.tensor([sample.label for sample in samples]), regions


def card_title(current: Pass, sample: Sample) -> str:
    """Return the line that says which sample a card is about."""
    return f"id {sample.id} is {current.class_name(sample.label)} → {current.class_name(sample.prediction)}"
