"""Galleries and filmstrips. TensorBoard has no captions, so they are drawn in."""

import textwrap

from PIL import Image

from lightning_xai.records.report import Sheet, Tile
from lightning_xai.render.fonts import lettering
from lightning_xai.render.pictures import SIDE

_TONES = {"plain": (30, 30, 30), "right": (0, 110, 50), "wrong": (200, 20, 20)}
_GREY = (95, 95, 95)
_GAP, _TEXT, _LINE, _TITLE = 8, 16, 20, 22
_LEAST_WIDTH = 680


def draw_sheet(sheet: Sheet) -> Image.Image:
    """Draw the title, the note, the headings and the grid."""
    columns = max(map(len, sheet.rows), default=1)
    width = max(columns * (SIDE + _GAP) + _GAP, _LEAST_WIDTH)
    pitch = (width - _GAP) // columns
    note = textwrap.wrap(sheet.note, width // 9)
    heights = [max(map(_height, row)) + _GAP for row in sheet.rows]
    top = 2 * _GAP + _TITLE + 6 + _LINE * (len(note) + bool(sheet.headings))
    canvas = Image.new("RGB", (width, top + sum(heights)), "white")

    def write(text: str, x: int, y: int, room: int, colour: tuple[int, ...], size: int = _TEXT) -> None:
        canvas.paste(colour, (x, y), lettering(text, size, room))

    write(sheet.title, _GAP, _GAP // 2, width - 2 * _GAP, _TONES["plain"], _TITLE)
    for index, line in enumerate(note):
        write(line, _GAP, _GAP + _TITLE + 4 + index * _LINE, width - 2 * _GAP, _GREY)
    for index, heading in enumerate(sheet.headings):
        write(heading, _GAP + index * pitch, top - _LINE - 2, pitch - _GAP, _TONES["plain"])
    for row, height in zip(sheet.rows, heights, strict=True):
        for index, tile in enumerate(row):
            x, y = _GAP + index * pitch, top
            if tile.picture is not None:
                canvas.paste(Image.fromarray(tile.picture), (x, y))
                y += len(tile.picture)
            for number, line in enumerate(tile.lines):
                write(line, x, y + number * _LINE, pitch - _GAP, _TONES[tile.tone])
        top += height
    return canvas


def _height(tile: Tile) -> int:
    return (0 if tile.picture is None else len(tile.picture)) + _LINE * len(tile.lines)
