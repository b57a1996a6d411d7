"""Cards as HTML for a notebook. Users' text is escaped, and no style or script is loaded."""

import base64
import io
from collections.abc import Sequence
from html import escape

from PIL import Image

from lightning_xai.records.cells import in_notebook
from lightning_xai.records.report import Bar, Card
from lightning_xai.render.heat import AGAINST, FOR, NEUTRAL

_BAR = 70  # pixels


def _colour(rgb: tuple[int, int, int], opacity: float = 1) -> str:
    return f"rgba({rgb[0]},{rgb[1]},{rgb[2]},{opacity:.2f})"


def _bars(bars: Sequence[Bar], signed: bool) -> str:
    scale, rows = _BAR / max((abs(bar.value) for bar in bars), default=1) if signed else _BAR, []
    for bar in bars:
        width = abs(bar.value) * scale
        left = signed * (_BAR - width * (bar.value < 0))
        colour = _colour(NEUTRAL if not signed else FOR if bar.value > 0 else AGAINST)
        box = (
            f'<div style="margin-left:{left:.0f}px;width:{width:.0f}px;height:1em;background:{colour}"></div>'
        )
        rows.append(f"<tr><td>{escape(bar.name)}</td><td>{box}</td><td>{bar.text(signed)}</td></tr>")
    return f"<table>{''.join(rows)}</table>" if rows else ""


def html_image(image: Image.Image, description: str) -> str:
    """Return a picture inside its tag."""
    image.save(file := io.BytesIO(), "PNG")
    content = base64.b64encode(file.getvalue()).decode()
    return f'<img src="data:image/png;base64,{content}" alt="{escape(description)}">'


def _card(card: Card) -> str:
    blocks = [
        f"<div>{html_image(Image.fromarray(pixels), caption)}<br>{escape(caption)}</div>"
        for caption, pixels in card.pictures
    ]
    blocks += [_bars(card.classes, False), _bars(card.bars, True)]
    words = "".join(
        f'<span style="background:{_colour(FOR if shade > 0 else AGAINST, 0.55 * abs(shade))}">'
        f"{escape(text)}</span>"
        for text, shade in card.words
    )
    paragraphs = [
        f'<p style="white-space:pre-wrap">{text}</p>' for text in (words, *map(escape, card.lines)) if text
    ]
    row = f'<div style="display:flex;flex-wrap:wrap;gap:1.5em;align-items:start">{"".join(blocks)}</div>'
    return f'<div style="margin-bottom:1.5em"><b>{escape(card.title)}</b>{"".join(paragraphs)}{row}</div>'


def to_html(cards: Sequence[Card], key: str = "") -> str:
    """Return the cards, one under another, after a line on how to read them."""
    return in_notebook(f"<p>{escape(key)}</p>" * bool(key), *map(_card, cards))
