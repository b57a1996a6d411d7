"""Galleries and filmstrips. TensorBoard has no captions, so they are drawn in."""

import textwrap
from dataclasses import replace

from PIL import Image

from lightning_xai.records.report import Sheet, Thumbnail
from lightning_xai.render.fonts import lettering
from lightning_xai.render.pictures import SIDE

_TONES = {"plain": (30, 30, 30), "right": (0, 110, 50), "wrong": (200, 20, 20)}
_GREY = (95, 95, 95)
_GAP, _TEXT, _LINE, _TITLE = 8, 16, 20, 22
_LEAST_WIDTH, _PROSE, _PROSE_WIDTH = 680, 25, 50


def draw_sheet(sheet: Sheet) -> Image.Image:
    """Draw the title, the note, the headings and the grid. A single column of text is set larger."""
    columns = max(map(len, sheet.rows), default=1)
    side = max(
        [SIDE, *(one.picture.shape[1] for row in sheet.rows for one in row if one.picture is not None)]
    )
    width = max(columns * (side + _GAP) + _GAP, _LEAST_WIDTH)
    pitch = (width - _GAP) // columns
    note = textwrap.wrap(sheet.note, width // 9)
    prose = all(len(row) == 1 and row[0].picture is None for row in sheet.rows)
    rows = [[_wrapped(row[0])] for row in sheet.rows] if prose else sheet.rows
    size, line_height = (_PROSE, _PROSE + 6) if prose else (_TEXT, _LINE)
    heights = [max(_height(thumbnail, line_height) for thumbnail in row) + _GAP for row in rows]
    top = 2 * _GAP + _TITLE + 6 + _LINE * (len(note) + bool(sheet.headings))
    canvas = Image.new("RGB", (width, top + sum(heights)), "white")

    def write(text: str, x: int, y: int, room: int, colour: tuple[int, ...], size: int = _TEXT) -> None:
        canvas.paste(colour, (x, y), lettering(text, size, room))

    write(sheet.title, _GAP, _GAP // 2, width - 2 * _GAP, _TONES["plain"], _TITLE)
    for index, line in enumerate(note):
        write(line, _GAP, _GAP + _TITLE + 4 + index * _LINE, width - 2 * _GAP, _GREY)
    for index, heading in enumerate(sheet.headings):
        write(heading, _GAP + index * pitch, top - _LINE - 2, pitch - _GAP, _TONES["plain"])
    for row, height in zip(rows, heights, strict=True):
        for index, thumbnail in enumerate(row):
            x, y = _GAP + index * pitch, top
            if thumbnail.picture is not None:
                canvas.paste(Image.fromarray(thumbnail.picture), (x, y))
                y += len(thumbnail.picture)
            for number, line in enumerate(thumbnail.lines):
                write(line, x, y + number * line_height, pitch - _GAP, _TONES[thumbnail.tone], size)
            if thumbnail.badge:
                _draw_badge(canvas, thumbnail, x, y)
        top += height
    return canvas


def _draw_badge(canvas: Image.Image, thumbnail: Thumbnail, x: int, y: int) -> None:
    """Put the badge at the end of the last line, or on the picture above `y` if that line is too long."""
    badge = lettering(thumbnail.badge, _TEXT, SIDE)
    x += SIDE - badge.width
    fits = lettering(thumbnail.lines[-1], _TEXT, SIDE).width + _GAP + badge.width <= SIDE
    y += (len(thumbnail.lines) - 1) * _LINE if fits else -badge.height
    canvas.paste((255, 255, 255), (x - 2, y, x + badge.width, y + badge.height))
    canvas.paste(_TONES[thumbnail.tone], (x, y), badge)


def _wrapped(thumbnail: Thumbnail) -> Thumbnail:
    return replace(
        thumbnail, lines=[part for line in thumbnail.lines for part in textwrap.wrap(line, _PROSE_WIDTH)]
    )


def _height(thumbnail: Thumbnail, line_height: int) -> int:
    return (0 if thumbnail.picture is None else len(thumbnail.picture)) + line_height * len(thumbnail.lines)
