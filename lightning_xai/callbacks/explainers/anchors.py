"""The Anchors callback."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.probing import SHOWN_CARDS, Context, Prober, Scope, card_title
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Sample
from lightning_xai.functional.perturbation.masking import check_queries
from lightning_xai.functional.rules.anchor import LEAST_BUDGET, Anchor, anchors
from lightning_xai.functional.rules.evidence import Goal
from lightning_xai.maskers.base import Masker
from lightning_xai.records import ledger
from lightning_xai.records.report import Deck, Report, Table
from lightning_xai.records.run import StoredPass
from lightning_xai.stats.means import mean_of_defined
from lightning_xai.tasks.base import TaskModel

_FIGURES = ("found", "proven", "precision", "coverage", "length")
_REHEARSED_BUDGET = 16


@dataclass
class _Found:
    rows: list[dict[str, Any]] = field(default_factory=list)


def _figures(anchor: Anchor) -> dict[str, Any]:
    return {
        "found": anchor.found,
        "proven": anchor.proven,
        "precision": anchor.precision,
        "coverage": anchor.coverage * anchor.found,
        "length": float(len(anchor.conditions)) if anchor.found else math.nan,
    }


class Anchors(Prober):
    """Follows the rule under which each probe's prediction almost never changes.

    A probe without an anchor counts with its best rule's precision, with a coverage of 0, and with no length.

    Args:
        masker: By default the Recorder's, or else that of the kind of data.
        threshold: The precision that an anchor must reach.
        delta: The chance that the true precision is below an anchor's `lower_bound`.
        beam: How many rules of each length are extended: by default 1, and for rows 8.
        budget: The most forward passes per probe: by default 5,000 for an image, 20,000 for a text and
            100,000 for a row.
        max_length: The most parts that a rule may be about.
        prove: Accept only proven rules of a row, which takes a background of thousands and gives narrower
            ones. Those of images and texts are always proven.
        tolerance: For regression: how far the first output may move and still count as the same. By default
            the Recorder's, which `samples="all"` needs given.
        max_errors: The most errors to explain. By default 1,000, and all further ones that have a picture.
        samples: `"probes"`; `"errors"`, for a table of their rules too; or `"all"` to take the means over
            every sample, and keep them in the ledger.
        seed: Draws the neighbours. By default the Recorder's.
        batch_size: Inputs per call of the model; by default chosen for the device.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    needs_labels = False

    kind, default_name = "Anchors", "anchors"
    tasks = ("classification", "regression")

    def __init__(
        self,
        masker: Masker | None = None,
        *,
        threshold: float = 0.95,
        delta: float = 0.1,
        beam: int | None = None,
        budget: int | None = None,
        max_length: int | None = None,
        prove: bool = False,
        tolerance: float | None = None,
        samples: Scope = "probes",
        max_errors: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(samples, every_n_epochs, name, max_errors)
        check_queries("budget", budget, LEAST_BUDGET)
        self.masker, self.budget, self.seed, self.tolerance = masker, budget, seed, tolerance
        self.options: dict[str, Any] = {
            **vars(Goal(threshold, delta, beam, max_length, prove)),
            "batch_size": batch_size,
        }

    def uses_masker(self, current: Pass) -> bool:
        return True

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return ["found_rate", "proven_rate", *_FIGURES[2:], "drift", "changed_rate", "flip_rate"]

    def _anchors(self, model: TaskModel, inputs: Any, context: Context) -> list[Anchor]:
        return anchors(
            model,
            inputs,
            context.masker,
            budget=_REHEARSED_BUDGET if context.rehearsal else self.budget,
            tolerance=context.tolerance if self.tolerance is None and model.task.graded else self.tolerance,
            class_names=context.class_names,
            seed=context.seed if self.seed is None else self.seed,
            **self.options,
        )

    def figures_of(
        self, model: TaskModel, inputs: Any, labels: Tensor, regions: Mapping[str, Tensor], context: Context
    ) -> Mapping[str, Any]:
        rows = [_figures(anchor) for anchor in self._anchors(model, inputs, context)]
        return {name: np.array([row[name] for row in rows]) for name in _FIGURES}

    def explain_samples(
        self, model: TaskModel, inputs: Any, samples: list[Sample], current: Pass
    ) -> list[dict[str, Any]]:
        return [
            {
                **_figures(anchor),
                "rule": str(anchor),
                "rule_coverage": anchor.coverage,
                "lower_bound": anchor.lower_bound,
                "samples": anchor.samples,
                "conditions": anchor.conditions if anchor.found else None,
                "card": anchor.card(card_title(current, probe), current.space),
            }
            for probe, anchor in zip(
                samples, self._anchors(model, inputs, self.context(inputs, current)), strict=True
            )
        ]

    def finish(self, current: Pass) -> None:
        super().finish(current)

        current.state(self.name, _Found).rows = self.share(
            current.probes, partial(self.explain_samples, current=current), current
        )

    def report(self, current: Pass) -> Report:
        found, probes = current.state(self.name, _Found).rows, current.probes
        everything = self.samples == "all" and not current.rehearsal
        means = {
            name: mean_of_defined(
                ledger.values(current.ledger, f"{self.name}/{name}")
                if everything
                else [row[name] for row in found]
            )
            for name in _FIGURES
        }
        report = Report({"found_rate": means.pop("found"), "proven_rate": means.pop("proven"), **means})
        report.arrays = {
            "ids": np.array([probe.id for probe in probes]),
            "labels": np.array([probe.label for probe in probes]),
            "predictions": np.array([probe.prediction for probe in probes]),
            "conditions": np.array([json.dumps(row["conditions"]) for row in found]),
        }
        rows = _rows(zip(probes, found, strict=True), current)
        report.evidence = {f"cards/{probe.id}": row["card"] for probe, row in zip(probes, found, strict=True)}
        self._add_changes(report, rows, current)
        caption = f"Each probe's anchor at a precision of {self.options['threshold']:g}."
        report.tables["rules"] = Table(caption, pa.Table.from_pylist(rows))
        if self.samples == "errors":
            errors = self.errors(current)
            report.tables["errors"] = Table(
                "Each error's anchor.", pa.Table.from_pylist(_rows(errors, current))
            )
            report.arrays["errors/ids"] = np.array([sample.id for sample, _ in errors])
            report.evidence |= {f"errors/cards/{sample.id}": row["card"] for sample, row in errors}
        note = "While the rule is met, the prediction holds, whatever the rest is."
        report.figures["cards"] = Deck(
            f"Anchors, epoch {current.epoch}", note, [row["card"] for row in found[:SHOWN_CARDS]]
        )
        return report

    def _add_changes(self, report: Report, rows: list[dict[str, Any]], current: Pass) -> None:
        """Compare each probe's conditions with those of the previous pass, and put the most changed first."""
        history = self.history(current)

        def read(stored: StoredPass) -> dict[Any, Any]:
            return (
                _by_probe(stored.arrays(f"{self.name}/{current.stage}/"))
                if current.has_samples_of(stored)
                else {}
            )

        if not history or (before := self.recall(history[-1], read)) is None:
            return
        now, flips = _by_probe(report.arrays), []
        for row, key in zip(
            rows, zip(*(report.arrays[n].tolist() for n in ("ids", "labels")), strict=True), strict=True
        ):
            row |= {"drift": math.nan, "gained": "", "lost": ""}
            if key in before:
                (old, was), (new, predicted) = before[key], now[key]
                flips.append(
                    was != predicted
                    if current.classifies
                    else abs(was - predicted) > (self.tolerance or ledger.tolerance(current.ledger))
                )
                if old is not None and new is not None:
                    gained, lost = set(new) - set(old), set(old) - set(new)
                    row["drift"] = len(gained | lost) / max(len({*old, *new}), 1)
                    row |= {"gained": "; ".join(sorted(gained)), "lost": "; ".join(sorted(lost))}
        drifts = np.array([row["drift"] for row in rows])
        report.scalars |= {
            "drift": mean_of_defined(drifts),
            "changed_rate": mean_of_defined(np.sign(drifts)),
            "flip_rate": mean_of_defined(flips),
        }
        rows.sort(key=lambda row: -np.nan_to_num(row["drift"], nan=-1))


def _rows(found: Iterable[tuple[Sample, dict[str, Any]]], current: Pass) -> list[dict[str, Any]]:
    return [
        {"id": sample.id, "label": current.label_name(sample.label)}
        | {name: row[name] for name in ("rule", "precision", "samples", "lower_bound", "proven")}
        | {"coverage": row["rule_coverage"]}
        for sample, row in found
    ]


def _by_probe(arrays: Mapping[str, np.ndarray]) -> dict[tuple[str, int], tuple[list[str] | None, int]]:
    columns = (arrays[name].tolist() for name in ("ids", "labels", "conditions", "predictions"))
    return {
        (key, label): (json.loads(rule), predicted)
        for key, label, rule, predicted in zip(*columns, strict=True)
    }
