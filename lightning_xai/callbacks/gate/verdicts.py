"""Showing the gates' verdicts, and failing the run."""

from collections.abc import Sequence

import pyarrow as pa
from lightning.pytorch import Trainer

from lightning_xai.engine.publisher import show
from lightning_xai.records.report import Report, Table, Thumbnail
from lightning_xai.records.verdicts import Verdict
from lightning_xai.render.writers import Pages


class GateFailed(RuntimeError):
    """One or more gates are broken.

    Attributes:
        verdicts: The verdict of each broken gate.
    """

    def __init__(self, message: str, verdicts: Sequence[Verdict] = ()) -> None:
        super().__init__(message)
        self.verdicts = list(verdicts)


class UnknownMetric(GateFailed, ValueError):
    """A gate names a scalar that no callback will log."""


def show_verdicts(trainer: Trainer, folder: str, verdicts: Sequence[Verdict], stage: str, step: int) -> None:
    """Put the verdicts beside the other tables, the broken ones first."""
    ordered = sorted(verdicts, key=lambda verdict: verdict.passed)
    rows = {
        "verdict": ["passed" if v.passed else "FAILED" for v in ordered],
        "reason": [v.reason for v in ordered],
    }
    pages = Pages()
    caption = f"{rows['verdict'].count('passed')} of {len(ordered)} gates passed."
    pages.add(Report(tables={f"gate/{stage}/verdict": Table(caption, pa.table(rows))}))
    lines = [
        Thumbnail(
            None, [f"{'Passed' if v.passed else 'FAILED'}: {v.reason}"], "right" if v.passed else "wrong"
        )
        for v in ordered
    ]
    pages.add_overview(f"{stage}/gates", caption, lines)
    show(trainer.loggers, pages, folder, step)


def raise_if_broken(verdicts: Sequence[Verdict], folder: str | None = None) -> None:
    """Raise `GateFailed` with every broken gate."""
    if broken := [verdict for verdict in verdicts if not verdict.passed]:
        lines = [f"{len(broken)} of {len(verdicts)} gates failed:", *(f"  {v.reason}" for v in broken)]
        raise GateFailed("\n".join(lines + ([f"See {folder}/verdict.json"] if folder else [])), broken)
