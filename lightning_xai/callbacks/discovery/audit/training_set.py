"""All that the first rank has learned of the training set."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_xai.engine.training.listener import StepNotes
from lightning_xai.functional.discovery.duplicates import Duplicates
from lightning_xai.records.columns import positions_in
from lightning_xai.records.sightings import MeanSignatures, OtherSamples, SampleSignatures, Sightings, tallied
from lightning_xai.stats.wrong_labels import WrongLabels, wrong_labels

_LEAST_REFOUND, _LEAST_COVERED = 0.9, 0.95
CHANGING = (
    "the same samples come with other labels each time, as when a collate function reorders them, or the "
    "labels are drawn at random. If the batch has a name for each sample, pass Recorder(ids=...)."
)


class TrainingSet:
    """Grows with each epoch.

    Attributes:
        sightings: A row per sample, once any has been seen.
        signatures: Their means.
        of_rows: Whether the samples are a table's rows.
        of_pictures: Whether they are images, which are often augmented.
        refusal: Why it is of no use, if it is not.
    """

    def __init__(self, sightings: Sightings | None = None, refound: float | None = None) -> None:
        self._refound = refound  # before a resume
        self.sightings, self.signatures = sightings, MeanSignatures()
        self.of_rows, self.of_pictures, self.refusal, self._silence = False, False, "", ""

    @property
    def why_not(self) -> str:
        """Why there is nothing to report, or an empty text."""
        if self.sightings is None:
            return self.refusal or self._silence or "no training step has run."
        return self.refusal or (
            "" if np.ptp(self.sightings.columns["label"]) else "all its labels are the same."
        )

    @property
    def refound(self) -> float | None:
        """How often a sample is recognised the second time, once that is known."""
        return self._refound if self.signatures.refound is None else self.signatures.refound

    @property
    def blind_spot(self) -> str:
        """Why copies may have been missed, or an empty text."""
        if len(self.copies.ids) < _LEAST_COVERED * len(self.samples.ids):
            return "Some training samples have not come again since the resume."
        if (refound := self.refound) is None:
            return "A second epoch must show whether augmentation hides copies." * self.of_pictures
        return (
            f"Augmentation hides copies: only {refound:.0%} of the training samples are recognised the "
            "second time. To count them, train two epochs without it."
        ) * (refound < _LEAST_REFOUND)

    def add(self, shares: list[StepNotes], other_loader: bool) -> None:
        """Take in what the ranks have noted. With another loader than before, the samples may be others."""
        self._silence = next((one.refusal for one in shares if one.refusal), self._silence)
        if singles := [part for one in shares for part in one.sightings]:
            try:
                self.sightings = tallied(self.sightings, singles)
            except OtherSamples:
                if other_loader and self.sightings is not None:
                    self.sightings, self.signatures = None, MeanSignatures()
                    return self.add(shares, False)
                self.refusal = CHANGING
            vars(self).pop("suspects", None)
            vars(self).pop("content", None)
        if parts := [part for one in shares for part in one.copies]:
            before = self.signatures.copies
            self.signatures.add(parts)
            if self.signatures.augmented or before is None or len(before.ids) < len(self.copies.ids):
                vars(self).pop("duplicates", None)
        return None

    @property
    def samples(self) -> Sightings:
        """The sightings, where there are any."""
        assert self.sightings is not None
        return self.sightings

    @property
    def copies(self) -> SampleSignatures:
        """The signatures, where there are any."""
        assert self.signatures.copies is not None
        return self.signatures.copies

    @cached_property
    def content(self) -> bytes:
        """The sightings, for a checkpoint."""
        return self.samples.to_bytes()

    @cached_property
    def suspects(self) -> WrongLabels:
        """The samples whose labels are in doubt."""
        own = self.samples
        figures = own.columns["label"], own.columns["rival"], own.mean("margin"), own.mean("confidence")
        return wrong_labels(*figures, float(np.median(own.columns["seen"])))

    @cached_property
    def duplicates(self) -> Duplicates:
        """The search for copies, whose rows are in the order of the ids."""
        own = self.copies
        order = np.asarray(pc.sort_indices(own.ids))
        return Duplicates(
            SampleSignatures(own.ids.take(order), own.signatures[order], own.hashes[order]), self.of_rows
        )

    def rows_of(self, ids: pa.Array) -> np.ndarray:
        """Return where samples stand in `sightings`."""
        return positions_in(ids, self.samples.ids)
