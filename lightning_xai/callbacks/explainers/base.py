"""What all explainers share: maps of the probes, their drift, and their share in named regions."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_xai.callbacks.explainers.filmstrips import MOST_FRAMES, filmstrip
from lightning_xai.callbacks.explainers.history import (
    MEASURES,
    MOST_ROWS,
    Explained,
    Frame,
    compare,
    mean_of_defined,
    most_moved,
)
from lightning_xai.callbacks.explainers.regions import region_report
from lightning_xai.callbacks.galleries import answer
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
from lightning_xai.functional.drift import is_empty, region_share
from lightning_xai.functional.explanation import Explanation, PartsExplanation
from lightning_xai.model.devices import fetch, lasting_copy
from lightning_xai.model.inputs import map_shape
from lightning_xai.records import ledger
from lightning_xai.records.names import check_count, escape
from lightning_xai.records.report import Deck, Report, Table
from lightning_xai.records.run import StoredPass, evenly_spaced
from lightning_xai.tasks.base import TaskModel


@dataclass
class _Maps:
    probes: dict[str, Explained] = field(default_factory=dict)
    early: dict[tuple[int, int], Explained] = field(default_factory=dict)  # from `samples="all"`, by place


class Explainer(Prober):
    """The base of the callbacks that make a map per sample.

    Args:
        samples: `"probes"`, or `"all"` to take the empty rate and the region shares over every sample, and
            keep them in the ledger. Drift and pictures are always of the probes.
        target: The class or the output to explain for every sample. By default it follows from each
            sample's labels, which, unlike its prediction, are the same in every epoch.
        pinned: The epoch whose maps `drift_pinned` compares with: the first explained one from this on.
        every_n_epochs: As for every callback.
        name: As for every callback.
    """

    def __init__(
        self,
        *,
        samples: Scope = "probes",
        target: int | None = None,
        pinned: int = 0,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(samples, every_n_epochs, name)
        check_count("pinned", pinned, 0)
        if target is not None:
            check_count("target", target, 0)
        self.target, self.pinned = target, pinned

    def explain(
        self,
        model: TaskModel,
        inputs: Tensor,
        target: Tensor,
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

    def explained(self, current: Pass) -> str:
        """Return in words what its maps are about."""
        if self.target is None:
            return current.kind.explained
        return (
            f"output {self.target}"
            if current.task == "regression"
            else f"class {current.class_name(self.target)}"
        )

    def scalar_names(self, trainer: Trainer) -> list[str]:
        recorder = recorder_of(trainer)
        regions = [
            f"region/{escape(name)}" for name in (recorder.settings.reader.regions if recorder else ())
        ]
        moved = [name + suffix for name in (*MEASURES, "flip_rate") for suffix in ("", "_pinned")]
        return ["empty_rate", *moved, *regions]

    def _run(
        self, model: TaskModel, inputs: Any, labels: Tensor, regions: Mapping[str, Tensor], context: Context
    ) -> tuple[Explanation, dict[str, Tensor]]:
        target = model.task.aim(labels, self.target)
        explanation, figures = self.explain(model, inputs, target, regions, context)
        figures = {"empty": is_empty(explanation.values), **figures}
        for name, mask in regions.items():
            figures[f"region/{escape(name)}"] = region_share(explanation.values, mask, map_shape(inputs))
        return explanation, figures

    def figures_of(
        self, model: TaskModel, inputs: Any, labels: Tensor, regions: Mapping[str, Tensor], context: Context
    ) -> Mapping[str, Any]:
        return self._run(model, inputs, labels, regions, context)[1]

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        if self.samples == "probes" or current.rehearsal or self.uses_masker(current):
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
            explained = self._explained(batch.model, result, figures, new, current)
            state.early |= {one.place: own for one, own in zip(new.values(), explained, strict=True)}
        return figures

    def _explained(
        self,
        model: TaskModel,
        result: Explanation,
        figures: Mapping[str, Tensor],
        probes: Mapping[int, Sample],
        current: Pass,
    ) -> list[Explained]:
        """Return what is kept of some rows of a result, given the probe of each."""
        maps, scores, *columns = fetch(
            torch.stack([result.values[row] for row in probes]).float(),
            model.task.score(result.logits, result.target, "probability"),
            *figures.values(),
        )
        explained = []
        for (row, probe), values in zip(probes.items(), lasting_copy(maps).numpy(), strict=True):
            own = {name: float(column[row]) for name, column in zip(figures, columns, strict=True)}
            one = Explained(
                probe.id, values, probe.label, probe.prediction, float(scores[row]), probe.loss, own
            )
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

    def finish(self, current: Pass) -> None:
        super().finish(current)
        early = current.state(self.name, _Maps).early

        def explain(model: TaskModel, inputs: Any, probes: list[Sample]) -> list[Explained]:
            if all(probe.place in early for probe in probes):
                return [early[probe.place] for probe in probes]
            context = self.context(inputs, current)
            result, figures = self._run(model, inputs, *labels_and_regions(probes), context)
            return self._explained(model, result, figures, dict(enumerate(probes)), current)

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
        return report

    def _add_history(self, report: Report, current: Pass, now: Frame) -> None:
        history = self.history(current)
        pinned = self._pinned(history)
        shown = evenly_spaced([*history, None], MOST_FRAMES)[:-1]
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
        report.tables["probes"] = self._probe_table(current, now, moves)
        report.evidence |= {f"cards/{key}": probe.card for key, probe in now.probes.items() if probe.card}
        if cards := [probe.card for probe in now.probes.values() if probe.card][:SHOWN_CARDS]:
            note = "Red raises the score, and blue lowers it." if self.signed else "Longer matters more."
            report.figures["cards"] = Deck(f"{self.title()}, epoch {current.epoch}", note, cards)
        if current.has_pictures:
            strip = [frames[entry["location"]] for entry in shown if entry["location"] in frames]
            self._add_filmstrips(report, current, [*strip, now], previous or None, moves)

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

    def _probe_table(self, current: Pass, now: Frame, moves: Mapping[str, Mapping[str, float]]) -> Table:
        rows: list[dict[str, Any]] = []
        for key, probe in now.probes.items():
            row = {
                "id": probe.id,
                "label": current.class_name(probe.label),
                "prediction": answer(current, probe.prediction, probe.loss),
            }
            move = moves.get(key, {})
            figures = {name: move.get(name, math.nan) for name in MEASURES if moves}
            flags = ({"flipped": bool(move.get("flip_rate"))} if current.classifies else {}) | {
                "empty": bool(probe.figures["empty"])
            }
            strongest = {} if probe.strongest is None else {"strongest": probe.strongest}
            rows.append({**row, **figures, **flags, **strongest})
        rows.sort(key=lambda row: -np.nan_to_num(row.get("drift", 0), nan=-1))
        order = (
            "those that moved most since the previous pass first"
            if moves
            else "with no earlier pass to compare"
        )
        return Table(f"{self.title()} of the probes, {order}.", pa.Table.from_pylist(rows))

    def _add_filmstrips(
        self,
        report: Report,
        current: Pass,
        frames: list[Frame],
        previous: Frame | None,
        moves: Mapping[str, Mapping[str, float]],
    ) -> None:
        title = self.title()
        whose = self.explained(current)
        key = "Red speaks for it, blue against." if self.signed else "Bright matters most."
        note = f"Maps {'and probability ' * current.classifies}of {whose}; → is the prediction. {key}"
        report.figures["filmstrip"] = filmstrip(
            current, f"{title} over the epochs", note, current.probes[:MOST_ROWS], frames, self.signed
        )
        if previous and (drifts := most_moved(moves)):
            probes = {str(probe.id): probe for probe in current.probes}
            report.figures["moved_most"] = filmstrip(
                current,
                f"{title}: the probes that moved most",
                note,
                [probes[key] for key in drifts],
                [previous, frames[-1]],
                self.signed,
                drifts,
            )
