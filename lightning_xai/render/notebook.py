"""Results that draw themselves in a notebook."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.cells import folded, html_table, in_notebook
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.report import Bar, Card, Report
from lightning_xai.render.heat import overlay
from lightning_xai.render.html import html_image
from lightning_xai.render.parts import strongest
from lightning_xai.render.pictures import picture
from lightning_xai.render.writers import draw

T = TypeVar("T")
MOST_CARDS = 20
_MOST_BARS = 10


class DrawnReport(Report):
    """A report whose figures show too."""

    def _repr_html_(self) -> str:
        figures = (folded(name, html_image(draw(one), one.title)) for name, one in self.figures.items())
        return super()._repr_html_() + in_notebook(*figures)


class Listed(list[T]):
    """A list of results, which shows as `html` makes it."""

    def __init__(self, results: Sequence[T], html: Callable[[Sequence[T]], str]) -> None:
        super().__init__(results)
        self._html = html

    def _repr_html_(self) -> str:
        return self._html(self)


class Named(dict[str, T]):
    """Results by name, which show as a table with each one's `figures()`."""

    def __init__(self, results: Mapping[str, T], kind: str, caption: str) -> None:
        super().__init__(results)
        self._kind, self._caption = kind, caption

    def _repr_html_(self) -> str:
        results: Mapping[str, Any] = self
        return in_notebook(
            html_table([{self._kind: name} | one.figures() for name, one in results.items()], self._caption)
        )


def figures_table(results: Sequence[Any], caption: str) -> str:
    """Return a row of each result's `figures()`."""
    return in_notebook(html_table([one.figures() for one in results], caption))


def map_card(title: str, inputs: Tensor, values: Tensor, signed: bool) -> Card:
    """Return a sample beside its map, or for a row or token ids its strongest positions."""
    heat = to_numpy(values.float())
    if inputs.ndim > 1:
        base = picture(inputs, PixelSpace())
        return Card(title, [("input", base), ("map", overlay(base, heat, signed))])
    names = [
        f"x{index}" if inputs.is_floating_point() else f"position {index}" for index in np.arange(len(heat))
    ]
    return Card(title, bars=[Bar(names[index], float(heat[index])) for index in strongest(heat, _MOST_BARS)])
