"""Fonts for captions, in whatever script the user's text is."""

from functools import cache, lru_cache

from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from lightning_xai.records.names import printable


@cache
def _characters(path: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(path).get_charmap())


@cache
def _installed() -> list[str]:
    paths = {entry.fname for entry in font_manager.fontManager.ttflist if entry.style == "normal"}
    usable = sorted(path for path in paths if "LastResort" not in path)
    return [str(font_manager.findfont("DejaVu Sans")), *usable]


def drawable(text: str) -> tuple[str, str]:
    """Return `text` on one line and the file of a font that has its characters.

    Where no installed font has them all, the missing ones are spelled as escapes, so that two different names
    never look alike.
    """
    text = printable(text)
    needed = set(map(ord, text))
    if path := next((path for path in _installed() if needed <= _characters(path)), None):
        return text, path
    path = _installed()[0]
    return "".join(
        c if ord(c) in _characters(path) else c.encode("unicode_escape").decode() for c in text
    ), path


@cache
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size, layout_engine=None)


@lru_cache(maxsize=2048)
def lettering(text: str, size: int, width: int) -> Image.Image:
    """Return one line of text as a mask no wider than `width`: set smaller, and then cut in the middle."""
    text, path = drawable(text)
    length = _font(path, size).getlength(text)
    font = _font(path, max(int(size * width / length), size * 3 // 4) if length > width else size)
    shown, keep = text, min(len(text), width)
    while font.getlength(shown) > width and keep > 2:
        keep -= 1
        shown = f"{text[: (keep + 1) // 2]}…{text[len(text) - keep // 2 :]}"
    mask = Image.new("L", (max(round(font.getlength(shown)) + 1, 1), round(size * 1.3)))
    ImageDraw.Draw(mask).text((0, size), shown, fill=255, font=font, anchor="ls")
    return mask
