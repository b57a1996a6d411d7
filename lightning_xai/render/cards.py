"""Cards as a picture, since TensorBoard's text cannot be coloured."""

import re
from collections.abc import Sequence

from PIL import Image

from lightning_xai.records.report import Bar, Card, Deck, Sheet
from lightning_xai.render.fonts import lettering
from lightning_xai.render.heat import AGAINST, FOR, NEUTRAL
from lightning_xai.render.sheets import draw_sheet

_WIDTH, _GAP, _TEXT, _LINE, _INK = 720, 8, 16, 22, (30, 30, 30)
_MOST_LINES, _TALLEST = 6, 1200


def _write(canvas: Image.Image, text: str, x: int, y: int, room: int, right: bool = False) -> None:
    mask = lettering(text, _TEXT, room)
    canvas.paste(_INK, (x + right * (room - mask.width), y), mask)


def _flow(
    canvas: Image.Image, pieces: Sequence[tuple[str, float]], top: int, ink: tuple[int, int, int] = _INK
) -> int:
    """Set shaded pieces of text as a paragraph, and return where it ends."""
    x, y = _GAP, top
    for text, shade in pieces:
        for word in re.findall(r"\S+|\s+", text):
            if word.isspace():
                x += 5
                continue
            mask = lettering(word, _TEXT, _WIDTH - 2 * _GAP)
            if x + mask.width > _WIDTH - _GAP:
                x, y = _GAP, y + _LINE
            if y >= top + _MOST_LINES * _LINE:
                _write(canvas, "…", x, y, _WIDTH)
                return y + _LINE
            tint = tuple(round(255 - 0.55 * abs(shade) * (255 - c)) for c in (FOR if shade > 0 else AGAINST))
            canvas.paste(tint, (x, y, x + mask.width, y + mask.height))
            canvas.paste(ink, (x, y), mask)
            x += mask.width
    return y + _LINE if pieces else top


def _bars(canvas: Image.Image, bars: Sequence[Bar], signed: bool, left: int, right: int, top: int) -> int:
    """Draw a name, a bar and a figure per line, and return where they end."""
    figure, reach = (132, 45) if signed else (44, 40)
    origin = right - figure - reach
    scale = reach / max((abs(bar.value) for bar in bars), default=1) if signed else reach
    for bar in bars:
        _write(canvas, bar.name, left, top, origin - signed * reach - left - _GAP, right=True)
        start, stop = sorted((origin, origin + round(bar.value * scale)))
        colour = NEUTRAL if not signed else FOR if bar.value > 0 else AGAINST
        canvas.paste(colour, (start, top + 3, stop + 1, top + _LINE - 5))
        _write(canvas, bar.text(signed), right - figure + 4, top, figure - 4)
        top += _LINE
    return top


def _draw_card(card: Card) -> Image.Image:
    canvas = Image.new("RGB", (_WIDTH, _TALLEST), "white")
    canvas.paste((232, 232, 232), (0, 0, _WIDTH, _LINE))
    _write(canvas, card.title, _GAP, 0, _WIDTH - 2 * _GAP)
    top = _flow(canvas, card.words, _LINE + 4)
    for index, line in enumerate(card.lines):
        top = _flow(canvas, [(line, 0)], top, NEUTRAL if index > 1 else _INK)
    x, bottom = _GAP, top
    for caption, pixels in card.pictures:
        canvas.paste(Image.fromarray(pixels), (x, top))
        _write(canvas, caption, x, top + len(pixels), pixels.shape[1])
        x, bottom = x + pixels.shape[1] + _GAP, top + len(pixels) + _LINE * bool(caption)
    bottom = max(bottom, _bars(canvas, card.classes, False, x, x + 210, top))
    bottom = max(bottom, _bars(canvas, card.bars, True, x + 218, _WIDTH - _GAP, top))
    return canvas.crop((0, 0, _WIDTH, bottom + _GAP))


def draw_deck(deck: Deck) -> Image.Image:
    """Draw the title, the note, and the cards one under another."""
    images = [draw_sheet(Sheet(deck.title, deck.note, [])), *map(_draw_card, deck.cards)]
    canvas, top = Image.new("RGB", (_WIDTH, sum(image.height for image in images)), "white"), 0
    for image in images:
        canvas.paste(image, (0, top))
        top += image.height
    return canvas
