"""Where pictures and tables go: TensorBoard, or files."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from lightning_xai.records.files import write_file
from lightning_xai.records.names import file_name
from lightning_xai.records.report import Curves, Deck, Figure, Report, Scatter, Sheet, Swarm, Table, Thumbnail
from lightning_xai.render.cards import draw_deck
from lightning_xai.render.markdown import to_markdown
from lightning_xai.render.plots import draw_curves, draw_matrix, draw_scatter, draw_swarm
from lightning_xai.render.sheets import draw_sheet


def draw(figure: Figure) -> Image.Image:
    """Return any figure of a report as an image."""
    if isinstance(figure, Sheet):
        return draw_sheet(figure)
    if isinstance(figure, Deck):
        return draw_deck(figure)
    if isinstance(figure, Swarm):
        return draw_swarm(figure)
    if isinstance(figure, Scatter):
        return draw_scatter(figure)
    return draw_curves(figure) if isinstance(figure, Curves) else draw_matrix(figure)


def _encoded(figure: Figure) -> Summary.Image:
    image, encoded = draw(figure), io.BytesIO()
    image.save(encoded, "PNG", compress_level=2)
    return Summary.Image(
        height=image.height, width=image.width, colorspace=3, encoded_image_string=encoded.getvalue()
    )


@dataclass
class Pages:
    """Figures and tables by tag. They are rendered when they are first asked for."""

    figures: dict[str, Figure] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)

    @cached_property
    def pictures(self) -> dict[str, Summary.Image]:
        """The figures as PNG."""
        return {tag: _encoded(figure) for tag, figure in self.figures.items()}

    @cached_property
    def texts(self) -> dict[str, str]:
        """The tables as Markdown."""
        return {tag: to_markdown(table) for tag, table in self.tables.items()}

    def add(self, report: Report, prefix: str = "") -> None:
        """Take all of a report."""
        self.tables |= {prefix + name: table for name, table in report.tables.items()}
        self.figures |= {prefix + name: figure for name, figure in report.figures.items()}

    def add_overview(self, name: str, title: str, lines: Sequence[Thumbnail]) -> None:
        """Put sentences into the group that TensorBoard, which sorts by name, opens first."""
        self.add(Report(figures={f"0_overview/{name}": Sheet(title, "", [[line] for line in lines])}))

    def to_tensorboard(self, writer: Any, step: int) -> None:
        """Write to a `SummaryWriter`."""
        for tag, picture in self.pictures.items():
            # add_image would want raw pixels, and encode them again at a slower setting.
            writer._get_file_writer().add_summary(
                Summary(value=[Summary.Value(tag=tag, image=picture)]), step
            )
        for tag, text in self.texts.items():
            writer.add_text(tag, text, step)
        writer.flush()

    def to_files(self, folder: str) -> None:
        """Write a file per picture and table."""
        for tag, picture in self.pictures.items():
            write_file(f"{folder}/{file_name(tag)}.png", picture.encoded_image_string)
        for tag, text in self.texts.items():
            write_file(f"{folder}/{file_name(tag)}.md", text.encode())
