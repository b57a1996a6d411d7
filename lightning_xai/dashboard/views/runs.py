"""Views of whole runs."""

from typing import Any

from lightning_xai.dashboard.views.source import ATTACKS, Source
from lightning_xai.records.names import matches
from lightning_xai.records.report import ALARM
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
        last, ends = run.last(), {one.stage: one for one in run.passes}
        metric, latest = RESULTS[last.task].metrics[0], self._nearest(name, last)

        def worst(kinds: tuple[str, ...], figure: str, finding: str) -> dict[str, Any] | None:
            found: list[dict[str, Any]] = [
                {
                    "value": one.scalars.get(f"{prefix}/{figure}"),
                    "about": one.findings.get(f"{prefix}/{finding}"),
                }
                for callback, one in latest.items()
                if one.callbacks[callback] in kinds and (prefix := f"{callback}/{one.stage}")
            ]
            known = [one for one in found if one["value"] is not None]
            return min(known, key=lambda one: metric.sign * one["value"], default=None)

        return {
            "name": name,
            "stage": last.stage,
            "epoch": last.epoch,
            "verdict": _in_a_word(run),
            "metric": metric.title,
            "headline": worst(("Recorder",), metric.name, metric.name),
            "slice": worst(("SliceMetrics",), f"worst_{metric.name}", "worst"),
            "robustness": worst(ATTACKS, metric.name, metric.name),
            "alarms": [
                sentence
                for end in ends.values()
                for callback, one in self._nearest(name, end).items()
                for key, sentence in one.findings.items()
                if key.startswith(f"{callback}/{one.stage}/{ALARM}")
            ],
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
        return found | {"gates": [gate | {"place": _place(own, gate)} for gate in found["gates"]]}


def _in_a_word(run: Run) -> str:
    try:
        verdict = load_verdict(run)
    except (ValueError, OSError):  # it must not cost the other runs their line
        return "Unreadable"
    if not all(gate["passed"] for gate in verdict["gates"]):
        return "Failed"
    return "Passed" if verdict["passed"] else "No gates" if verdict.get("finished") else "Not ended"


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
