"""The gates' verdicts, and `xai/verdict.json`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lightning_xai.records.calls import Call, earlier_calls
from lightning_xai.records.files import DamagedFile, json_number, read_json, remove, write_json
from lightning_xai.records.run import Run


@dataclass(frozen=True)
class Verdict:
    """One gate's judgement.

    Attributes:
        name: The gate's name.
        metric: The scalar that it judges.
        limits: Its limits, by name.
        passed: False also if it could not judge.
        reason: A sentence with the value and the limit.
        value: What it judged, or None.
        baseline: The baseline run's value, or None.
        epoch: The epoch in which it judged, or None if it never did.
        step: The Trainer's `global_step` at that time.
        weights: The fingerprint of the weights that it judged.
        unknown: Whether it failed because nothing has its scalar's name.
    """

    name: str
    metric: str
    limits: dict[str, float]
    passed: bool
    reason: str
    value: float | None = None
    baseline: float | None = None
    epoch: int | None = None
    step: int | None = None
    weights: str | None = None
    unknown: bool = False


def write_verdicts(folder: str, call: Call, verdicts: Sequence[Verdict], finished: bool) -> None:
    """Write `verdict.json`. It says that the run has passed only if that has ended, and has gates."""
    gates = [
        asdict(one) | {"value": json_number(one.value), "baseline": json_number(one.baseline)}
        for one in verdicts
    ]
    passed = finished and bool(verdicts) and all(verdict.passed for verdict in verdicts)
    content = {"passed": passed, "finished": finished, "run": call.run, "call": call.number, "gates": gates}
    write_json(f"{folder}/verdict.json", content)


def take_verdict(folder: str) -> dict[str, Any]:
    """Remove `verdict.json`, and return what it said."""
    try:
        return read_json(f"{folder}/verdict.json") or {}
    except DamagedFile:
        return {}
    finally:
        remove(f"{folder}/verdict.json")


def standing_failures(earlier: dict[str, Any], call: Call, verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Return the gates that a run has failed before a call that neither trained nor judged them again."""
    judged = [(verdict.metric, verdict.limits) for verdict in verdicts]
    gates = earlier["gates"] if earlier.get("run") == call.run and not call.trained else []
    return [
        Verdict(**one) for one in gates if not one["passed"] and (one["metric"], one["limits"]) not in judged
    ]


def load_verdict(run: Run) -> dict[str, Any]:
    """Return the `verdict.json` of a run's folder if it is about that run, and else one without gates."""
    content = read_json(f"{run.folder}/verdict.json") or {}
    if content and content.get("run", "") == run.passes[-1].run:
        return content
    calls = earlier_calls(run.folder, sys.maxsize)
    ended = next((call.status == "finished" for call in calls if call.run == run.passes[-1].run), True)
    return {"passed": False, "finished": ended, "gates": []}
