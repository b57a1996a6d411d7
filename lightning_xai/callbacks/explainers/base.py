"""What all explainers share: maps of the probes, their drift, and their share in named regions."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.explainers.errors import SHOWN_ERRORS, error_report, small
from lightning_xai.callbacks.explainers.filmstrips import MOST_FRAMES, filmstrips, probe_table
from lightning_xai.callbacks.explainers.history import (
    MEASURES,
    MOST_ROWS,
    Explained,
    Frame,
    compare,
    most_moved,
)
from lightning_xai.callbacks.explainers.regions import region_report
from lightning_xai.callbacks.explainers.targets import TargetChoice, Wanted
from lightning_xai.callbacks.probing import (
    SHOWN_CARDS,
    Context,
    Prober,
    Scope,
    card_title,
    labels_and_regions,
)
from lightning_xai.callbacks.recorder import recorder_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch, Sample
from lightning_xai.functional.explanation import Explanation, PartsExplanation, Target
from lightning_xai.functional.map_measures import is_empty, region_share
from lightning_xai.model.devices import fetch, lasting_copy
from lightning_xai.model.inputs import map_shape
from lightning_xai.records import ledger
from lightning_xai.records.names import check_count, escape
from lightning_xai.records.report import Deck, Report
from lightning_xai.records.run import StoredPass
from lightning_xai.stats.means import mean_of_defined
from lightning_xai.tasks.base import Task, TaskModel


@dataclass
class _Maps:
    probes: dict[str, Explained] = field(default_factory=dict)
    early: dict[tuple[int, int], Explained] = field(default_factory=dict)  # from `samples="all"`, by place


class Explainer(Prober):
    """The base of the callbacks that make a map per sample.

    Args:
        samples: `"probes"`; `"errors"`, to explain the errors too; or `"all"`, to take the empty rate and the
            region shares over every sample, and keep them in the ledger. Drift is always of the probes.
        target: `"label"`, the default, which is the same in every epoch; `"prediction"`; `"contrast"`, the
            prediction's score less the label's, or the runner-up's where it is right; a class or an output,
            by index or name; or a function from the model's outputs to a score per sample.
        error_target: The `target` of a classifier's errors, if it is to be another.
        max_errors: The most errors to explain. By default 1,000, and all further ones that have a picture.
        pinned: The epoch whose maps `drift_pinned` compares with: the first explained one from this on.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    needs_labels = False

    def __init__(
        self,
        *,
        samples: Scope = "probes",
        target: Wanted = None,
        error_target: Wanted = None,
        max_errors: int | None = None,
        pinned: int = 0,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(samples, every_n_epochs, name, max_errors)
        check_count("pinned", pinned, 0)
        self.target_choice, self.pinned = TargetChoice(target), pinned
        self._choice_for_errors = TargetChoice(target if error_target is None else error_target)

    def explain(
        self,
        model: TaskModel,
        inputs: Tensor,
        target: Target | None,
        regions: Mapping[str, Tensor],
        context: Context,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        """Return the maps of a batch, and any further figures per sample by name."""
        raise NotImplementedError

    def title(self) -> str:
        """Return the method's name for captions."""
        raise NotImplementedError

    def summarise(self, figures: Mapping[str, np.ndarray], regions: Sequence[str]) -> Report:
        """Report on the further figures of `explain`. `regions` are the names of the Recorder's."""
        return Report()

    def across_samples(self, figures: Mapping[str, np.ndarray], probes: Frame, current: Pass) -> Report:
        """Report on what the maps have in common."""
        return Report()

    def scalar_names(self, trainer: Trainer) -> list[str]:
        recorder = recorder_of(trainer)
        regions = [
            f"region/{escape(name)}" for name in (recorder.settings.reader.regions if recorder else ())
        ]
        moved = [name + suffix for name in (*MEASURES, "flip_rate") for suffix in ("", "_pinned")]
        return ["empty_rate", *moved, *regions]

    def _run(
        self,
        model: TaskModel,
        inputs: Any,
        labels: Tensor,
        regions: Mapping[str, Tensor],
        context: Context,
        target_choice: TargetChoice | None = None,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        model, target = (target_choice or self.target_choice).at(model, labels, context.class_names)
        explanation, figures = self.explain(model, inputs, target, regions, context)
        score = model.task.score(explanation.logits, explanation.target, "probability")
        figures = {"score": score, "empty": is_empty(explanation.values), **figures}
        for name, mask in regions.items():
            figures[f"region/{escape(name)}"] = region_share(explanation.values, mask, map_shape(inputs))
        return explanation, figures

    def figures_of(
        self, model: TaskModel, inputs: Any, labels: Tensor, regions: Mapping[str, Tensor], context: Context
    ) -> Mapping[str, Any]:
        return self._run(model, inputs, labels, regions, context)[1]

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        if self.samples == "errors" and current.has_pictures:
            order = -batch.results.confidence if batch.severity is None else batch.severity
            current.reservoir(f"{self.name}/shown", SHOWN_ERRORS, use="show").offer(batch, batch.wrong, order)
        if self.samples != "all" or current.rehearsal or self.uses_masker(current):
            return super().measure(batch, current)
        context = self.context(batch.inputs, current)
        return self._keep_probes(
            *self._run(batch.model, batch.inputs, batch.labels, batch.regions, context), batch, current
        )

    def _keep_probes(
        self, result: Explanation, figures: dict[str, Tensor], batch: Batch, current: Pass
    ) -> dict[str, Tensor]:
        """Keep the maps of a batch's probes, which then need not be made again, and return its figures."""
        state, probes = current.state(self.name, _Maps), current.probes
        state.early = {one.place: state.early[one.place] for one in probes if one.place in state.early}
        if new := {one.place[1]: one for one in probes if one.place[0] == batch.origin[2]}:
            explained = self._explained(batch.task, result, figures, new, current)
            state.early |= {one.place: own for one, own in zip(new.values(), explained, strict=True)}
        return figures

    def _explained(
        self,
        task: Task,
        result: Explanation,
        figures: Mapping[str, Tensor],
        probes: Mapping[int, Sample],
        current: Pass,
    ) -> list[Explained]:
        """Return what is kept of some rows of a result, given the probe of each."""
        maps, targets, *columns = fetch(
            torch.stack([result.values[row] for row in probes]).float(), result.target, *figures.values()
        )
        explained = []
        for (row, probe), values in zip(probes.items(), lasting_copy(maps).numpy(), strict=True):
            own = {name: float(column[row]) for name, column in zip(figures, columns, strict=True)}
            one = Explained(probe.id, values, probe.label, probe.prediction, own["score"], probe.loss, own)
            if task.name != "regression" and task.target_class(targets[row]) >= 0:
                one = replace(one, target=task.target_name(targets[row], current.class_names))
            if isinstance(result, PartsExplanation):
                shown = not current.has_pictures or probe.id in {
                    first.id for first in current.probes[:SHOWN_CARDS]
                }
                one = replace(
                    one,
                    values=values[: len(result.parts[row]) or 1]
                    if result.values is result.weights
                    else values,
                    features=result.parts[row].features,
                    strongest=", ".join(f"{name} ({weight:+.3f})" for name, weight in result.top(row, 5)),
                    card=result.card(row, card_title(current, probe), current.space) if shown else None,
                )
            explained.append(one)
        return explained

    def _explain(
        self, model: TaskModel, inputs: Any, samples: list[Sample], current: Pass, target_choice: TargetChoice
    ) -> list[Explained]:
        found = self._run(
            model, inputs, *labels_and_regions(samples), self.context(inputs, current), target_choice
        )
        return self._explained(model.task, *found, dict(enumerate(samples)), current)

    def _target_of_errors(self, current: Pass) -> TargetChoice:
        return self._choice_for_errors if current.classifies else self.target_choice

    def explain_samples(
        self, model: TaskModel, inputs: Any, samples: list[Sample], current: Pass
    ) -> list[Explained]:
        return list(
            map(small, self._explain(model, inputs, samples, current, self._target_of_errors(current)))
        )

    def finish(self, current: Pass) -> None:
        super().finish(current)
        early = current.state(self.name, _Maps).early

        def explain(model: TaskModel, inputs: Any, probes: list[Sample]) -> list[Explained]:
            if all(probe.place in early for probe in probes):
                return [early[probe.place] for probe in probes]
            return self._explain(model, inputs, probes, current, self.target_choice)

        explained = self.share(current.probes, explain, current)
        current.state(self.name, _Maps).probes = {
            str(p.id): e for p, e in zip(current.probes, explained, strict=True)
        }

    def report(self, current: Pass) -> Report:
        now = Frame(current.epoch, current.state(self.name, _Maps).probes)
        figures, labels = self._figures(current, now)
        report = Report({"empty_rate": float(figures["empty"].mean())})
        report.include(region_report(self.title(), current, figures, labels))
        report.include(self.summarise(figures, list(current.settings.reader.regions)))
        report.include(self.across_samples(figures, now, current))
        self._add_history(report, current, now)
        report.arrays = now.arrays()  # only now, when the earlier maps are no longer in memory
        if self.samples == "errors":
            errors = [one for _, one in self.errors(current)]
            whose = self._target_of_errors(current).in_words(current)
            shown = current.kept(f"{self.name}/shown")
            report.include(error_report(current, self.title(), whose, self.signed, errors, shown))
        return report

    def _add_history(self, report: Report, current: Pass, now: Frame) -> None:
        history = self.history(current)
        pinned = self._pinned(history)
        shown = self.spaced_history(current, MOST_FRAMES)
        latest = history[-1] if history else None
        frames: dict[str, Frame] = {}
        moves: dict[str, dict[str, float]] = {}
        drawn = [str(probe.id) for probe in current.probes[:MOST_ROWS]]
        for entry in {one["location"]: one for one in (latest, pinned, *shown) if one}.values():
            suffixes = [suffix for suffix, one in (("", latest), ("_pinned", pinned)) if one is entry]
            if frame := self.recall(entry, partial(self._frame, current), bool(suffixes)):
                found = self._add_drift(report, frame, now, suffixes, current) if suffixes else {}
                moves = found if entry is latest else moves
                frames[entry["location"]] = frame = frame.only([*drawn, *most_moved(moves)])  # one at a time
        previous = latest and frames.get(latest["location"])
        report.tables["probes"] = probe_table(
            self.title(), self.target_choice.in_words(current), current, now, moves
        )
        report.evidence |= {f"cards/{key}": probe.card for key, probe in now.probes.items() if probe.card}
        if cards := [probe.card for probe in now.probes.values() if probe.card][:SHOWN_CARDS]:
            note = "Red raises the score, and blue lowers it." if self.signed else "Longer matters more."
            report.figures["cards"] = Deck(f"{self.title()}, epoch {current.epoch}", note, cards)
        if current.has_pictures:
            strip = [frames[entry["location"]] for entry in shown if entry["location"] in frames]
            whose = self.target_choice.in_words(current)
            report.include(
                filmstrips(self.title(), whose, self.signed, current, [*strip, now], previous or None, moves)
            )

    def _pinned(self, history: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
        return next((entry for entry in history if entry["epoch"] >= self.pinned), None)

    def needs(self, stage: str) -> list[dict[str, Any]]:
        return [*super().needs(stage), *filter(None, [self._pinned(self.passes(stage))])]

    def _figures(self, current: Pass, now: Frame) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return each figure per sample, and the samples' labels: of the probes, or of all."""
        probes = list(now.probes.values())
        if self.samples == "all" and not current.rehearsal:
            columns = {
                name: ledger.values(current.ledger, f"{self.name}/{name}") for name in probes[0].figures
            }
            return columns, ledger.values(current.ledger, "label")
        figures = {name: np.array([probe.figures[name] for probe in probes]) for name in probes[0].figures}
        return figures, np.array([probe.label for probe in probes])

    def _frame(self, current: Pass, stored: StoredPass) -> Frame:
        same = current.has_samples_of(stored)
        return Frame.load(stored, f"{self.name}/{current.stage}/") if same else Frame(stored.epoch, {})

    def _add_drift(
        self, report: Report, before: Frame, now: Frame, suffixes: list[str], current: Pass
    ) -> dict[str, dict[str, float]]:
        moves = compare(before, now, current.device)
        if not moves:
            warnings.warn(
                f"{self.name} has no drift: none of its probes was one in epoch {before.epoch}. "
                "If the loader shuffles or streams, name the samples with Recorder(ids=...).",
                RuntimeWarning,
                stacklevel=1,
            )
        for name in (*MEASURES, *["flip_rate"] * current.classifies):
            mean = mean_of_defined([move[name] for move in moves.values()])
            report.scalars |= {name + suffix: mean for suffix in suffixes}
        return moves
