"""`lightning-xai check`."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from lightning_xai.commands.gate_files import read_gates, read_limit
from lightning_xai.records.judge import Limits, judge
from lightning_xai.records.report import Table
from lightning_xai.records.run import Run, load_run
from lightning_xai.render.markdown import to_markdown


@dataclass(frozen=True)
class _Result:
    name: str
    passed: bool
    reason: str


def main(
    run: str,
    config: Path | None,
    baseline: str | None,
    junit: Path | None,
    summary: Path | None,
    **flags: list[str],
) -> bool:
    """Judge every gate, write the results, and return whether all passed."""
    if junit:
        junit.unlink(missing_ok=True)  # an earlier result must not stand for a check that ends in an error
    gates = read_gates(config) if config else []
    for kind, given in flags.items():
        for flag in given:
            metric, _, limit = flag.rpartition("=")
            if not metric:
                raise ValueError(
                    f"--{kind.replace('_', '-')} takes SCALAR=LIMIT, such as fgsm/val/accuracy=0.4."
                )
            gates.append({"metric": metric, kind: limit})
    if not gates:
        raise ValueError("There is no gate to check. Pass --min, --max, --max-drop, --max-rise or --config.")
    stored = load_run(run)
    results = [_judge(stored, gate, baseline) for gate in gates]
    if baseline and not any({"max_drop", "max_rise"} & set(gate) for gate in gates):
        raise ValueError("--baseline needs a limit on the change: --max-drop or --max-rise.")
    caption = f"{sum(result.passed for result in results)} of {len(results)} gates passed."
    rows = [{"verdict": "passed" if r.passed else "FAILED", "reason": r.reason} for r in results]
    print(*(f"{row['verdict']}: {row['reason']}" for row in rows), caption, sep="\n")
    if summary:
        with summary.open("a", encoding="utf-8") as file:
            file.write(f"\n{to_markdown(Table(caption, pa.Table.from_pylist(rows)))}")
    if junit:
        _write_junit(results, junit)
    return all(result.passed for result in results)


def _judge(run: Run, gate: dict[str, Any], baseline: str | None) -> _Result:
    metric, baseline = gate["metric"], baseline or gate.get("baseline")
    limits = Limits(**{f.name: read_limit(gate[f.name], f.name) for f in fields(Limits) if f.name in gate})
    if limits.relative and baseline is None:
        raise ValueError(f"The limit on the change of {metric} needs --baseline.")
    before = load_run(baseline).having(metric).scalars[metric] if baseline and limits.relative else None
    stored, name = run.having(metric), f"{gate.get('name') or metric} ({limits})"
    value, last = stored.scalars[metric], run.last(stored.stage)
    if stored is not last:
        return _Result(
            name, False, f"{metric} is stale: it is from epoch {stored.epoch}, and the last pass lacks it."
        )
    if last.epoch < gate.get("after_epoch", 0):
        return _Result(
            name, False, f"{metric} was never judged: the run ends before epoch {gate['after_epoch']}."
        )
    ours = metric.partition("/")[0] in stored.callbacks
    rounding = 1e-12 if ours or float(np.float32(value)) != value else float(np.finfo(np.float32).eps)
    broken = judge(value, limits, before, rounding)
    return _Result(
        name, not broken, f"{metric} {broken or f'is {value:.6g}, within {limits}'} (epoch {stored.epoch})."
    )


def _write_junit(results: list[_Result], path: Path) -> None:
    def legal(text: str) -> str:
        return re.sub(r"[\x00-\x1f]", lambda match: repr(match[0])[1:-1], text)

    failures = str(sum(not result.passed for result in results))
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name="lightning-xai", tests=str(len(results)), failures=failures
    )
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", classname="gates", name=legal(result.name))
        if not result.passed:
            ElementTree.SubElement(case, "failure", message=legal(result.reason))
    ElementTree.ElementTree(root).write(path, "utf-8", xml_declaration=True)
