"""Curves and matrices, drawn by matplotlib without touching pyplot's global state."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from PIL import Image

from lightning_xai.records.report import Curves, Matrix, Scatter, Swarm
from lightning_xai.render.fonts import drawable

_LONGEST_NAME = 22
_LOW_TO_HIGH = ("#2f7de1", "#b45cb8", "#f57c00")


def _set(texts: Iterable[Text], size: float) -> None:
    """Show users' text as it is: not as mathematics, and in a font that has it."""
    for text in texts:
        content, path = drawable(text.get_text())
        text.set(
            text=content, parse_math=False, usetex=False, fontproperties=FontProperties(fname=path, size=size)
        )


def _short(name: str) -> str:
    name = drawable(name)[0]
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def _axes(title: str, box: tuple[float, float, float, float], height: float = 5) -> tuple[Figure, Any]:
    figure = Figure(figsize=(7, height), dpi=100, facecolor="white")
    _set([figure.text(0.015, 1 - 0.32 / height, title)], min(16, 830 / len(title)))
    return figure, figure.add_axes(box)


def _image(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def draw_curves(curves: Curves) -> Image.Image:
    """Draw lines."""
    figure, axes = _axes(curves.title, (0.12, 0.14, 0.84, 0.75))
    lines = [
        axes.plot(curves.x, values, marker="o" * (len(curves.x) < 30), linewidth=2.5)[0]
        for values in curves.lines.values()
    ]
    axes.set_ylim((-0.03, 1.03) if curves.shares else (0, None))
    if curves.x_ticks is not None:
        axes.set_xticks(curves.x, curves.x_ticks)
    axes.tick_params(labelsize=13)
    axes.grid(alpha=0.3)
    _set([axes.set_xlabel(curves.x_label), axes.set_ylabel(curves.y_label)], 14)
    _set(axes.legend(lines, [_short(name) for name in curves.lines], fontsize=12).get_texts(), 12)
    return _image(figure)


def draw_scatter(plot: Scatter) -> Image.Image:
    """Draw points, and the line on which they should lie."""
    figure, axes = _axes(plot.title, (0.16, 0.14, 0.8, 0.75))
    axes.scatter(plot.x, plot.y, 14, alpha=0.5, linewidths=0)
    ends = np.array([min(plot.x, default=0), max(plot.x, default=1)])
    axes.plot(ends, plot.slope * ends, color="black", linewidth=1)
    axes.tick_params(labelsize=13)
    axes.grid(alpha=0.3)
    _set([axes.set_xlabel(plot.x_label), axes.set_ylabel(plot.y_label)], 14)
    return _image(figure)


def draw_swarm(plot: Swarm) -> Image.Image:
    """Draw a row of points per feature, coloured by how high the feature is."""
    names = [_short(name) for name in plot.features]
    left, height = (0.3 + 0.1 * max(map(len, names), default=0)) / 7, 1.3 + 0.38 * max(len(names), 4)
    figure, axes = _axes(plot.title, (left, 0.7 / height, 0.87 - left, 1 - 1.2 / height), height)
    colours = LinearSegmentedColormap.from_list("", _LOW_TO_HIGH).with_extremes(bad="grey")
    points = np.array(
        [(x, row + 0.4 * y, level) for row, own in enumerate(plot.points) for x, y, level in own]
    ).reshape(-1, 3)
    dots = axes.scatter(
        *points.T[:2], 18, points[:, 2], cmap=colours, vmin=0, vmax=1, plotnonfinite=True, linewidths=0
    )
    axes.axvline(0, color="black", linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(alpha=0.3, axis="y")
    _set([*axes.get_yticklabels(), axes.set_xlabel("SHAP value: what it adds to the score")], 12)
    if np.isfinite(points[:, 2]).any():
        key = figure.colorbar(dots, figure.add_axes((0.89, 0.7 / height, 0.015, 1 - 1.2 / height)))
        key.set_ticks([0, 1], labels=["low", "high"])
        key.set_label("the feature's value", labelpad=-12)
    return _image(figure)


def draw_matrix(matrix: Matrix) -> Image.Image:
    """Draw shaded cells with their texts."""
    rows, columns = [_short(name) for name in matrix.rows], [_short(name) for name in matrix.columns]
    size = min(14, 260 / max(len(rows), len(columns)))
    letter = size * 0.0087  # inches
    left = 0.55 + letter * max(map(len, rows))
    longest = letter * max(map(len, columns))
    slanted = longest > (6.8 - left) / len(columns)
    bottom = 0.55 + (0.72 * longest if slanted else 0.2)
    body = min(0.6 * len(rows), 4.6)
    height = bottom + body + 0.5
    figure, axes = _axes(matrix.title, (left / 7, bottom / height, (6.85 - left) / 7, body / height), height)
    axes.imshow(matrix.shades, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axes.set_xticks(range(len(columns)), columns, **slant)
    axes.set_yticks(range(len(rows)), rows)
    _set([*axes.get_xticklabels(), *axes.get_yticklabels()], size)
    _set([axes.set_xlabel(matrix.column_label), axes.set_ylabel(matrix.row_label)], 14)
    for (row, column), shade in np.ndenumerate(matrix.shades):
        if text := matrix.texts[row][column]:
            fitted = min(size, (6.6 - left) / len(columns) / 0.0095 / len(text))
            colour = "white" if shade > 0.55 else "black"
            axes.text(column, row, text, ha="center", va="center", size=fitted, color=colour)
    return _image(figure)
