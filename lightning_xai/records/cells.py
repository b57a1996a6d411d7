"""Tables as the text of their cells, and as HTML for a notebook. Users' text stays text."""

import math
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

import pyarrow as pa

from lightning_xai.records.names import MISSING

MOST_ROWS = 100
_ROWS_IN_A_NOTEBOOK = 20


def _cell(name: str, row: dict[str, Any], digits: int | None) -> str:
    is_figure = digits is not None
    value = row[name]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "undefined" if is_figure else MISSING
    if isinstance(value, bool):
        return "yes" if value else ""
    if not is_figure:
        return str(value)
    if name == "p_value":
        return "< 0.0001" if value < 0.0001 else f"{value:.4f}"
    text = f"{round(value, digits) + 0:.{digits}f}"
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    return text if low is None or math.isnan(low) else f"{text} ({low:.{digits}f} to {high:.{digits}f})"


def _digits(values: list[float | None]) -> int:
    """Return three decimals, or more for a column in a unit that makes all its figures small."""
    largest = max((abs(value) for value in values if value and math.isfinite(value)), default=1)
    return min(1 - math.floor(math.log10(largest)), 12) if 1e-12 < largest < 0.01 else 3


def cells(table: pa.Table) -> list[list[str]]:
    """Return the header and the first rows as plain text, with each interval beside its figure."""
    names = table.column_names
    hidden = {"key", *(f"{name}_{end}" for name in names for end in ("low", "high"))}
    rows = table.slice(0, MOST_ROWS).to_pylist()
    shown = {
        name: _digits([row[name] for row in rows]) if str(table[name].type) in ("float", "double") else None
        for name in names
        if name not in hidden
    }
    body = [[_cell(name, row, digits) for name, digits in shown.items()] for row in rows]
    return [[name.replace("_", " ") for name in shown], *body]


def in_notebook(*blocks: str) -> str:
    """Return HTML as one output. The classes tell MathJax that `$` is not mathematics here."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def html_table(rows: pa.Table | list[dict[str, Any]], caption: str) -> str:
    """Return the first rows under a caption."""
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    header, *body = cells(table[:_ROWS_IN_A_NOTEBOOK])
    lines = [f"<tr>{_tagged('th', header)}</tr>", *(f"<tr>{_tagged('td', line)}</tr>" for line in body)]
    more = f"<p>{len(table) - len(body):,} more rows.</p>" * (len(table) > len(body))
    return f"<p>{escape(caption)}</p>" + (
        f"<table>{''.join(lines)}</table>{more}" if body else "<p>None.</p>"
    )


def html_findings(findings: Mapping[str, str], alarm: str) -> str:
    """Return sentences as a list. Those whose names have `alarm` come first, in bold."""
    ordered = sorted(findings.items(), key=lambda item: alarm not in item[0])
    items = (f"<b>{escape(text)}</b>" if alarm in name else escape(text) for name, text in ordered)
    return f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>"


def folded(name: str, content: str) -> str:
    """Return HTML that opens on a click."""
    return f"<details><summary>{escape(name)}</summary>{content}</details>"


def _tagged(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
