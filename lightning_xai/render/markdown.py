"""Tables as Markdown or plain text, in which users' text stays text."""

import math
import re
from typing import Any

from lightning_xai.records.names import MISSING, printable
from lightning_xai.records.report import Table

MOST_ROWS = 100
_SPECIAL = re.compile(r"[\\`*\[\]<>&|#~!]|(?<![^\W_])_|_(?![^\W_])|^\s|\s$|(?<= ) |[\x00-\x1f]")


def escape(text: str) -> str:
    """Return Markdown that shows exactly `text`, also inside a table cell."""
    return _SPECIAL.sub(lambda match: "<br>" if match[0] == "\n" else f"&#{ord(match[0])};", text)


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


def cells(table: Table) -> list[list[str]]:
    """Return the header and the first rows as plain text, with each interval beside its figure."""
    names = table.rows.column_names
    hidden = {"key", *(f"{name}_{end}" for name in names for end in ("low", "high"))}
    rows = table.rows.slice(0, MOST_ROWS).to_pylist()
    shown = {
        name: _digits([row[name] for row in rows])
        if str(table.rows[name].type) in ("float", "double")
        else None
        for name in names
        if name not in hidden
    }
    body = [[_cell(name, row, digits) for name, digits in shown.items()] for row in rows]
    return [[name.replace("_", " ") for name in shown], *body]


def _page(table: Table, caption: str, lines: list[str]) -> str:
    more = len(table.rows) - MOST_ROWS
    rest = f"\n\n{more:,} more rows are in the stored run." if more > 0 else ""
    body = "\n".join(lines) if len(table.rows) else "None."
    return f"{caption}\n\n{body}{rest}\n"


def to_markdown(table: Table) -> str:
    """Return the caption and the first rows."""
    header, *rows = (list(map(escape, line)) for line in cells(table))
    lines = [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows)]
    return _page(table, escape(table.caption), lines)


def to_text(table: Table) -> str:
    """Return the caption and the first rows in columns, with no character that would steer a terminal."""
    lines = [[printable(cell) for cell in line] for line in cells(table)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return _page(table, printable(table.caption), aligned)
