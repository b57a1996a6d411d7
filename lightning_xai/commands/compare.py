"""`lightning-xai compare`."""

import json
from pathlib import Path

import pyarrow as pa

from lightning_xai.records.comparing import Comparison
from lightning_xai.records.evidence import as_json
from lightning_xai.records.names import say
from lightning_xai.records.pairing import CELLS
from lightning_xai.records.report import Table
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import load_run
from lightning_xai.render.markdown import to_markdown, to_text

_FORMATS = {".md": "markdown", ".json": "json", ".html": "html"}


def main(run_a: str, run_b: str, format: str | None, output: Path | None, stage: str | None) -> None:
    """Compare the last passes of one stage."""
    format = format or _FORMATS.get(output.suffix if output else "", "text")
    first, second = load_run(run_a), load_run(run_b)
    a = first.of_run(first.last().run).last(stage)
    both = Comparison.of(a, second.of_run(second.last().run).last(a.stage))
    slices, conditions = both.by_slice(), both.conditions()
    cells = dict(zip(CELLS, both.overall.table.counts, strict=True)) | {"p_value": both.overall.p_value}
    if format == "html":
        from lightning_xai.commands.report import run_name
        from lightning_xai.dashboard.report import html_report

        name, other = f"A: {run_name(run_a)}", f"B: {run_name(run_b)}"
        start = {"run": name, "view": "Paired errors", "stage": a.stage, "against": other, "beside": other}
        text = html_report({name: first.of_run(a.run), other: second.of_run(both.b.run)}, 2, start)
    elif format == "json":
        sides = {"a": {"run": run_a, "epoch": a.epoch}, "b": {"run": run_b, "epoch": both.b.epoch}}
        text = json.dumps(
            as_json({**sides, "stage": a.stage, "paired": cells, "slices": slices, "conditions": conditions}),
            indent=1,
        )
    else:
        kind = RESULTS[a.task]
        about = f"Stage {a.stage}. A is {run_a}, epoch {a.epoch}. B is {run_b}, epoch {both.b.epoch}."
        parts = {
            about: [cells],
            f"By slice. P-values are from {kind.test}, and not corrected for the number of slices.": slices,
            f"{kind.metrics[0].heading} by condition, and A less B with its 95% interval.": conditions,
        }
        write = to_markdown if format == "markdown" else to_text
        text = "\n".join(
            write(Table(caption, pa.Table.from_pylist(rows))) for caption, rows in parts.items() if rows
        )
    if output:
        output.write_text(text, "utf-8")
    else:
        say(text)
