"""What a callback has to say about a pass, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from lightning_xai.records.cells import folded, html_findings, html_table, in_notebook

ALARM = "alarm/"  # starts the name of a finding that calls for action


@dataclass(frozen=True)
class Table:
    """Rows in the order to show them. Columns `x_low` and `x_high` are the interval of column `x`."""

    caption: str
    rows: pa.Table

    def _repr_html_(self) -> str:
        return in_notebook(html_table(self.rows, self.caption))


@dataclass(frozen=True)
class Thumbnail:
    """A picture (uint8, height x width x 3) or none, with lines of text under it and a badge on it."""

    picture: np.ndarray | None
    lines: Sequence[str] = ()
    tone: Literal["plain", "right", "wrong"] = "plain"
    badge: str = ""


@dataclass(frozen=True)
class Sheet:
    """A grid of captioned pictures: a gallery, or a filmstrip with a heading per column."""

    title: str
    note: str
    rows: Sequence[Sequence[Thumbnail]]
    headings: Sequence[str] = ()


@dataclass(frozen=True)
class Curves:
    """Lines over a common x axis. With `shares`, they lie between 0 and 1."""

    title: str
    x_label: str
    y_label: str
    x: Sequence[float]
    lines: Mapping[str, Sequence[float]]
    x_ticks: Sequence[str] | None = None
    shares: bool = True


@dataclass(frozen=True)
class Scatter:
    """A point per sample, and the line through the origin on which they would lie for a perfect model."""

    title: str
    x_label: str
    y_label: str
    x: Sequence[float]
    y: Sequence[float]
    slope: float


@dataclass(frozen=True)
class Swarm:
    """A beeswarm: a row of points per feature, and a point per sample.

    Attributes:
        title: Says whose values they are.
        features: The rows' names, from the top.
        points: For each row, each point's value, its offset between -1 and 1, and its feature's level between
            0 and 1 or NaN.
    """

    title: str
    features: Sequence[str]
    points: Sequence[Sequence[Sequence[float]]]


@dataclass(frozen=True)
class Matrix:
    """Cells shaded by a share between 0 and 1, each with a text."""

    title: str
    row_label: str
    column_label: str
    rows: Sequence[str]
    columns: Sequence[str]
    shades: np.ndarray
    texts: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Bar:
    """A named value, with its standard error."""

    name: str
    value: float
    error: float = 0.0

    def text(self, signed: bool) -> str:
        """Return the figure that stands beside the bar."""
        form = ".1e" if 0 < abs(self.value) < 5e-4 else ".3f"
        return (
            f"{self.value:+{form}}{f' ± {self.error:{form}}' * (self.error > 0)}"
            if signed
            else f"{self.value:.2f}"
        )


@dataclass(frozen=True)
class Card:
    """The explanation of one sample.

    Attributes:
        title: Says which sample it is.
        pictures: Each with its caption.
        words: Its text in pieces, each shaded from -1 (against) to 1 (for).
        bars: The strongest parts.
        classes: The most probable classes.
        lines: A rule, its figures, and then examples.
    """

    title: str
    pictures: Sequence[tuple[str, np.ndarray]] = ()
    words: Sequence[tuple[str, float]] = ()
    bars: Sequence[Bar] = ()
    classes: Sequence[Bar] = ()
    lines: Sequence[str] = ()


@dataclass(frozen=True)
class Deck:
    """Cards, one under another."""

    title: str
    note: str
    cards: Sequence[Card]


Figure = Sheet | Curves | Scatter | Swarm | Matrix | Deck


@dataclass
class Report:
    """Scalars, findings, tables, figures and arrays, by name.

    Attributes:
        scalars: Numbers to log, monitor or gate on.
        findings: One plain sentence per callback and stage, for the overview.
        tables: Shown as Markdown, stored as Parquet.
        figures: Drawn for TensorBoard or as files.
        arrays: Stored exactly, such as maps and adversarial inputs.
        evidence: Sheets, curves and cards that the dashboard shows.
        columns: Stored with the ledger. Other callbacks do not see them, as they see those of `derive`.
        ledgers: The ledger of each stage, in the report that `evaluate` returns.
    """

    scalars: dict[str, float] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict, repr=False)
    tables: dict[str, Table] = field(default_factory=dict, repr=False)
    figures: dict[str, Figure] = field(default_factory=dict, repr=False)
    arrays: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    evidence: dict[str, Sheet | Curves | Scatter | Swarm | Card] = field(default_factory=dict, repr=False)
    columns: dict[str, pa.Array] = field(default_factory=dict, repr=False)
    ledgers: dict[str, pa.Table] = field(default_factory=dict, repr=False)

    def _repr_html_(self) -> str:
        scalars = [
            {"scalar": name, "value": value} for name, value in self.scalars.items() if "=" not in name
        ]
        pages = [html_table(scalars[at : at + 20], "") for at in range(0, len(scalars), 20)]
        tables = (folded(name, html_table(one.rows, one.caption)) for name, one in self.tables.items())
        return in_notebook(html_findings(self.findings, ALARM), folded("scalars", "".join(pages)), *tables)

    def remark(self, sentence: str) -> None:
        """Add a sentence to the caption of every table, sheet and deck."""
        self.tables = {
            name: replace(one, caption=f"{one.caption} {sentence}") for name, one in self.tables.items()
        }
        for name, figure in self.figures.items():
            if isinstance(figure, Sheet | Deck):
                self.figures[name] = replace(figure, note=f"{figure.note} {sentence}")

    def keep_figures(self) -> None:
        """Make the figures evidence too, so that the dashboard shows them. It draws its own matrices."""
        self.evidence |= {
            name: one for name, one in self.figures.items() if not isinstance(one, Matrix | Deck)
        }

    def include(self, other: "Report", prefix: str = "") -> None:
        """Add all of `other`, with `prefix` before each name."""
        for part, mine in vars(self).items():
            mine.update({prefix + name: value for name, value in getattr(other, part).items()})
