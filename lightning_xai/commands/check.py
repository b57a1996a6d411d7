"""`lightning-xai check`."""

import re
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa

from lightning_xai.commands.gate_files import read_gates, read_limit
from lightning_xai.records.calls import Facts, earlier_calls, load_facts
from lightning_xai.records.gates import Criterion, baseline_values, judge_gate, load_baselines
from lightning_xai.records.judge import Limits
from lightning_xai.records.names import matches, printable, say
from lightning_xai.records.report import Table
from lightning_xai.records.run import read_run
from lightning_xai.records.verdicts import Verdict
from lightning_xai.render.markdown import to_markdown

_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def main(
    run: str,
    config: Path | None,
    baseline: list[str],
    alpha: float | None,
    weights: str | None,
    unfinished: bool,
    junit: Path | None,
    summary: Path | None,
    **flags: list[str],
) -> bool:
    """Judge every gate, write the results, and return whether all passed."""
    if junit:
        junit.unlink(missing_ok=True)  # an earlier result must not stand for a check that ends in an error
    facts = load_facts(run, unfinished)
    classes = {name for call in earlier_calls(facts.folder, sys.maxsize) for name in call.gates}
    gates = (read_gates(config, classes) if config else []) + _from_flags(flags)
    if not gates:
        raise ValueError("There is no gate to check. Pass --min, --max, --max-drop, --max-rise or --config.")
    criteria = [_criterion(gate, alpha, weights) for gate in gates]
    if (baseline or alpha is not None) and not any(criterion.limits.relative for criterion in criteria):
        raise ValueError("--baseline and --alpha need a limit on the change: --max-drop or --max-rise.")
    verdicts = [
        _judge(one, facts, baseline or gate.get("baseline"))
        for one, gate in zip(criteria, gates, strict=True)
    ]
    caption = f"{sum(verdict.passed for verdict in verdicts)} of {len(verdicts)} gates passed."
    rows = [
        {"verdict": "passed" if one.passed else "FAILED", "reason": printable(one.reason)} for one in verdicts
    ]
    say("\n".join([*(f"{row['verdict']}: {row['reason']}" for row in rows), caption]))
    if summary:
        with summary.open("a", encoding="utf-8") as file:
            file.write(f"\n{to_markdown(Table(caption, pa.Table.from_pylist(rows)))}")
    if junit:
        _write_junit(verdicts, junit)
    return all(verdict.passed for verdict in verdicts)


def _from_flags(flags: dict[str, list[str]]) -> list[dict[str, Any]]:
    gates = []
    for kind, flag in ((kind, flag) for kind, given in flags.items() for flag in given):
        metric, _, limit = flag.rpartition("=")
        if not metric:
            raise ValueError(f"--{kind.replace('_', '-')} takes SCALAR=LIMIT, such as fgsm/val/accuracy=0.4.")
        gates.append({"metric": metric, kind: limit})
    return gates


def _criterion(gate: dict[str, Any], alpha: float | None, weights: str | None) -> Criterion:
    """Return what a gate demands. `alpha` and `weights` serve the gates that have none of their own."""
    limits = Limits(**{f.name: read_limit(gate[f.name], f.name) for f in fields(Limits) if f.name in gate})
    alpha = read_limit(gate["alpha"], "alpha") if "alpha" in gate else alpha if limits.relative else None
    name = f"{gate.get('name') or gate['metric']} ({limits})"
    judged = gate.get("weights", weights or "last")
    return Criterion(
        gate["metric"], limits, name, alpha, judged, gate.get("after_epoch", 0), gate.get("stage")
    )


def _judge(criterion: Criterion, facts: Facts, baseline: str | list[str] | None) -> Verdict:
    sources = (
        ([baseline] if isinstance(baseline, str) else baseline or []) if criterion.limits.relative else []
    )
    if criterion.limits.relative and not sources:
        raise ValueError(f"The limit on the change of {criterion.metric} needs --baseline.")
    baselines = load_baselines(sources)
    for one in baselines:
        baseline_values(criterion, one)
    verdict = judge_gate(criterion, facts, baselines)
    if not verdict.unknown:
        return verdict
    passes = reversed(read_run(facts.folder).passes)
    if stored := next(
        (one for one in passes if any(matches(criterion.metric, name) for name in one.scalars)), None
    ):
        why = f"it is from pass {stored.number}, of epoch {stored.epoch}, and of other weights than the last"
        return replace(verdict, reason=f"{criterion.metric} is stale: {why}.")
    raise ValueError(verdict.reason)


def _write_junit(verdicts: list[Verdict], path: Path) -> None:
    def legal(text: str) -> str:
        return _NOT_IN_XML.sub(lambda match: ascii(match[0])[1:-1], text)

    failures = str(sum(not verdict.passed for verdict in verdicts))
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name="lightning-xai", tests=str(len(verdicts)), failures=failures
    )
    for verdict in verdicts:
        case = ElementTree.SubElement(suite, "testcase", classname="gates", name=legal(verdict.name))
        if not verdict.passed:
            ElementTree.SubElement(case, "failure", message=legal(verdict.reason))
    ElementTree.ElementTree(root).write(path, "utf-8", xml_declaration=True)
