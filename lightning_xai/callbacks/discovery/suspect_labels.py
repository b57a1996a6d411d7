"""The SuspectLabels callback."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Trainer

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.galleries import GALLERY_SIZE, gallery
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes, positions_in
from lightning_xai.records.report import ALARM, Report, Table
from lightning_xai.records.suspects import (
    CONFIDENTLY_WRONG,
    FORGOTTEN,
    TALLIES,
    stored_tallies,
    suspects,
    tally,
)
from lightning_xai.stats.intervals import rate


class SuspectLabels(Observer):
    """Ranks the samples that are confidently wrong throughout, or are learned and forgotten again and again.

    Args:
        min_confidence: How sure of another class the model must be.
        alarm: A finding is an alarm if the whole interval of the confidently wrong share lies above this,
            and among the surer half of the samples above half of it.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "SuspectLabels", "suspects"

    def __init__(
        self,
        *,
        min_confidence: float = 0.9,
        alarm: float = 0.01,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_epochs, name)
        if not 0 <= min_confidence <= 1:
            raise ValueError(f"`min_confidence` must be a probability, got {min_confidence!r}.")
        self.min_confidence, self.alarm = min_confidence, alarm

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return ["confidently_wrong_rate", "forgotten_rate"]

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        current.reservoir(f"{self.name}/worst", 4 * GALLERY_SIZE, use="show").offer(
            batch, batch.wrong, -batch.results.loss
        )
        return {}

    def _before(self, current: Pass) -> pa.Table | None:
        history = self.history(current)
        return self.recall(history[-1], lambda stored: stored_tallies(stored, self.name)) if history else None

    def derive(self, current: Pass) -> Mapping[str, Any]:
        tallies = tally(current.ledger, self._before(current))
        return {name: tallies[name] for name in TALLIES}

    def report(self, current: Pass) -> Report:
        tallies = current.ledger.select(ledger.own_columns(current.ledger))
        for name in TALLIES:
            tallies = tallies.append_column(name, current.ledger[f"{self.name}/{name}"])
        found = suspects(tallies, current.class_names, self.min_confidence)
        stubborn = ledger.column(found, "id").filter(ledger.values(found, "reason") == CONFIDENTLY_WRONG)
        flags = positions_in(ledger.column(tallies, "id"), stubborn) >= 0
        share, low, high = rate(flags, group_codes(ledger.groups(current.ledger), len(flags)))
        report = Report(
            {
                "confidently_wrong_rate": share,
                "forgotten_rate": float((ledger.values(found, "reason") == FORGOTTEN).sum()) / len(flags),
            }
        )
        if len(stubborn):
            # An overconfident model's own errors spare the samples on which it is surest. Wrong labels do
            # not.
            sureness = ledger.values(tallies, "confidence")
            surest = flags[sureness >= np.median(sureness)] if current.classifies else flags
            alarming = low > self.alarm and len(surest) > 0 and rate(surest, None)[1] > self.alarm / 2
            report.findings[f"{ALARM * alarming}labels"] = (
                f"Check the labels of {len(stubborn):,} samples ({share:.1%}; {low:.1%} to {high:.1%}): "
                "the model is confidently wrong on them throughout."
            )
        caption = (
            "Samples whose labels are in doubt. Label score is the label's mean probability over the passes."
        )
        report.tables["table"] = Table(caption, found)
        kept = current.kept(f"{self.name}/worst")
        places = positions_in(
            pa.array([sample.id for sample in kept], found["id"].type), ledger.column(found, "id")
        )
        shown = [kept[index] for index in np.argsort(places) if places[index] >= 0][:GALLERY_SIZE]
        report.include(gallery(current, shown, "gallery", "Suspect labels", "The most doubtful first."))
        report.keep_figures()
        return report
