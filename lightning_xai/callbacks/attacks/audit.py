"""What an attack's callback says of whether its figures can be trusted."""

import warnings
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from lightning_xai.engine.passes import Pass
from lightning_xai.records import ledger
from lightning_xai.records.report import ALARM, Report, Table

AUDIT_SCALARS = (
    "no_gradient_rate",
    "misleading_rate",
    "black_box_rate",
    "huge_epsilon_accuracy",
    "median_epsilon",
)
_ALARMING = 0.05


def audit_report(name: str, correct: Mapping[float, np.ndarray], current: Pass) -> Report:
    """Return the figures of the audit, and an alarm if it has cost many samples their robustness."""
    rows, report, doubts = current.ledger, Report(), []
    unattacked = report.scalars["no_gradient_rate"] = float(ledger.values(rows, f"{name}/no_gradient").mean())
    if unattacked > _ALARMING * (not current.classifies):
        doubts.append(f"{unattacked:.1%} of the samples have no gradient")
    if f"{name}/misleading" in rows.column_names:
        misleading, broken = (
            ledger.values(rows, f"{name}/{column}") for column in ("misleading", "black_box")
        )
        audited = np.any([misleading, *(flags for epsilon, flags in correct.items() if epsilon)], 0)
        share = misleading.sum() / max(audited.sum(), 1) if current.classifies else misleading.mean()
        report.scalars |= {"misleading_rate": float(share), "black_box_rate": float(broken.mean())}
        if share > _ALARMING:
            doubts.append(f"{share:.1%} of those that held have misleading gradients")
    if doubts and not current.rehearsal:
        outcome = "they count as not robust" if current.classifies else "its figures are undefined"
        sentence = report.findings[f"{ALARM}masked"] = f"In {name}, {' and '.join(doubts)}, so {outcome}."
        warnings.warn(
            f"{sentence} Look for rounding, thresholds or dead units in the model.",
            RuntimeWarning,
            stacklevel=1,
        )
    return report


def smallest_epsilons(epsilons: list[float], current: Pass) -> Report:
    """Return the table of the shortest step that breaks each probe."""
    values, probes = np.array(epsilons), current.probes
    report = Report(
        {
            "huge_epsilon_accuracy": float(np.isinf(values).mean()),
            "median_epsilon": float(np.sort(values)[(len(values) - 1) // 2]),
        }
    )
    texts = ["wrong already" if not e else "not found" if np.isinf(e) else f"{e:.3g}" for e in epsilons]
    columns = {
        "id": [p.id for p in probes],
        "label": [current.class_name(p.label) for p in probes],
        "epsilon": texts,
    }
    caption = "The shortest step along the gradient that makes each probe wrong, in pixel units."
    report.tables["smallest_epsilon"] = Table(
        caption, pa.table(columns).take(np.argsort(values, kind="stable"))
    )
    return report
