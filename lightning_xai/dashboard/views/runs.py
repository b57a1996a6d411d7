"""Views of whole runs."""

import sys
from typing import Any

import numpy as np

from lightning_xai.dashboard.views.source import Source
from lightning_xai.records.calls import earlier_calls
from lightning_xai.records.measures import ATTACKS
from lightning_xai.records.names import matches
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import Run, StoredPass
from lightning_xai.records.verdicts import load_verdict


class RunViews(Source):
    """Which runs there are, how they have fared, and their scalars over time."""

    def runs(self) -> dict[str, Any]:
        """Return every run's passes. `series` differs where a folder has been emptied and used again."""
        names = "number", "stage", "epoch", "series"
        return {
            "runs": [
                {
                    "name": name,
                    "stage": run.last().stage,
                    "passes": [{key: getattr(one, key) for key in names} for one in run.passes],
                }
                for name, run in self._library.runs().items()
            ],
            "problems": self._library.problems(),
        }

    def glance(self) -> dict[str, Any]:
        """Return a line per run, about its last passes."""
        return {"lines": [self._line(name, run) for name, run in self._library.runs().items()]}

    def _line(self, name: str, run: Run) -> dict[str, Any]:
        """Where there are several loaders or labels, each figure is that of the worst of their stages."""
        last = run.last()
        metric = RESULTS[last.task].metrics[0]
        ends = [one for one in _ends(run) if one.stage.partition("_")[0] == last.stage.partition("_")[0]]

        def worst(kinds: tuple[str, ...], figure: str) -> dict[str, Any] | None:
            found = [
                (one.scalars[f"{callback}/{one.stage}/{figure}"], f"{callback}/{one.stage}", one)
                for end in ends
                for callback, one in self._nearest(name, end).items()
                if one.callbacks[callback] in kinds and f"{callback}/{one.stage}/{figure}" in one.scalars
            ]
            if not found:
                return None
            value, prefix, stored = min(
                found, key=lambda one: np.nan_to_num(metric.sign * one[0], nan=-np.inf)
            )
            about = (
                stored.findings.get(f"{prefix}/{figure}", "").partition(",")[0]
                if kinds == ATTACKS
                else metric.title
            )
            if kinds == ("SliceMetrics",):
                about = (
                    stored.tables[f"{prefix}/table"].partition(", against")[0].removeprefix("Worst slice: ")
                )
            return {
                "value": value,
                "about": about + f" ({stored.stage}, the worst of {len(ends)} stages)" * (len(ends) > 1),
            }

        return {
            "name": name,
            "stage": last.stage.partition("_")[0] if len(ends) > 1 else last.stage,
            "epoch": last.epoch,
            "verdict": _in_a_word(run),
            "headline": worst(("Recorder",), metric.name),
            "slice": worst(("SliceMetrics",), f"worst_{metric.name}"),
            "robustness": worst(ATTACKS, metric.name),
            "alarms": [
                f"{one['stage']}: " * (len(ends) > 1) + one["sentence"]
                for one in self.findings(name)["findings"]
                if one["alarm"]
            ],
        }

    def findings(self, run: str) -> dict[str, Any]:
        """Return those of each stage's last pass."""
        return {
            "findings": [one for end in _ends(self._library.run(run)) for one in self._findings(run, end)]
        }

    def history(self, run: str, stage: str) -> dict[str, Any]:
        """Return the scalars of a stage over its passes, but for those of single slices."""
        passes = [stored for stored in self._library.run(run).passes if stored.stage == stage]
        names = dict.fromkeys(
            name for stored in passes for name in stored.scalars if "=" not in name or "/epsilon=" in name
        )
        return {
            "numbers": [one.number for one in passes],
            "epochs": [one.epoch for one in passes],
            "scalars": {name: [stored.scalars.get(name) for stored in passes] for name in names},
        }

    def verdict(self, run: str) -> dict[str, Any]:
        """Return the gates' verdicts, each with the place of its evidence."""
        found = load_verdict(own := self._library.run(run))
        return found | {
            "gates": [gate | {"place": _place(own, gate)} for gate in found["gates"]],
            "word": _in_a_word(own),
        }


def _ends(run: Run) -> list[StoredPass]:
    return list({one.stage: one for one in run.passes}.values())


def _in_a_word(run: Run) -> str:
    try:
        verdict = load_verdict(run)
        calls = [one for one in earlier_calls(run.folder, sys.maxsize) if one.run == run.passes[-1].run]
    except (ValueError, OSError):  # it must not cost the other runs their line
        return "Unreadable"
    if not all(gate["passed"] for gate in verdict["gates"]):
        return "Failed"
    if verdict["passed"]:
        return "Passed"
    if calls and calls[0].status == "failed":
        return "Crashed"
    if not verdict.get("finished"):
        return "Not ended"
    return "Not kept" if any(one.gates for one in calls) else "No gates"


def _place(run: Run, gate: dict[str, Any]) -> dict[str, Any] | None:
    """Return the pass, the callback and the slice that a gate has judged.

    Of the scalars that a `*` stands for, its reason names those that have broken it.
    """

    def judged(stored: StoredPass) -> list[str]:
        if "*" not in gate["metric"]:
            return [gate["metric"]] * (gate["metric"] in stored.scalars)
        names = [name for name in stored.scalars if matches(gate["metric"], name)]
        return sorted(names, key=lambda name: (gate["reason"] + f"{name} ").index(f"{name} "))

    def fit(stored: StoredPass) -> tuple[bool, ...]:
        same = stored.weights == gate.get("weights"), stored.epoch == gate.get("epoch")
        return *same, f"{judged(stored)[0]} " in gate["reason"], gate["metric"].startswith(f"{stored.stage}_")

    if (stored := max(filter(judged, reversed(run.passes)), key=fit, default=None)) is None:
        return None
    callback, *middle, figure = (judged(stored)[0] + "/" * ("/" not in gate["metric"])).split("/")
    key = middle[1] if len(middle) > 1 else "worst" if figure.startswith("worst_") else None
    kind = stored.callbacks.get(callback)
    return {"stage": stored.stage, "number": stored.number, "callback": callback, "kind": kind, "slice": key}
