"""Tables as Markdown or plain text, in which users' text stays text."""

import re

from lightning_xai.records.cells import MOST_ROWS, cells
from lightning_xai.records.names import printable
from lightning_xai.records.report import Table

_SPECIAL = re.compile(r"[\\`*\[\]<>&|#~!]|(?<![^\W_])_|_(?![^\W_])|^\s|\s$|(?<= ) |[\x00-\x1f]")


def escape(text: str) -> str:
    """Return Markdown that shows exactly `text`, also inside a table cell."""
    return _SPECIAL.sub(lambda match: "<br>" if match[0] == "\n" else f"&#{ord(match[0])};", text)


def _page(table: Table, caption: str, lines: list[str]) -> str:
    more = len(table.rows) - MOST_ROWS
    rest = f"\n\n{more:,} more rows are in the stored run." if more > 0 else ""
    body = "\n".join(lines) if len(table.rows) else "None."
    return f"{caption}\n\n{body}{rest}\n"


def to_markdown(table: Table) -> str:
    """Return the caption and the first rows."""
    header, *rows = (list(map(escape, line)) for line in cells(table.rows))
    lines = [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows)]
    return _page(table, escape(table.caption), lines)


def to_text(table: Table) -> str:
    """Return the caption and the first rows in columns, with no character that would steer a terminal."""
    lines = [[printable(cell) for cell in line] for line in cells(table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return _page(table, printable(table.caption), aligned)
