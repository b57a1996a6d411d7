"""Scalar names: keeping users' text apart inside them, and suggesting the one that was meant."""

import difflib
import re
from collections.abc import Collection, Iterable
from urllib.parse import quote

MISSING = "(missing)"
_RESERVED = re.compile(r"[%/\\=&\x00-\x1f\x7f]|^\((?=missing\)$)|^\.(?=\.?$)")


def escape(text: str | None) -> str:
    """Return `text` as one piece of a scalar name; two different texts never give the same piece."""
    if text is None:
        return MISSING
    return _RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", text)


def file_name(tag: str) -> str:
    """Return a name for `tag` that every file system takes and that stays inside its folder."""
    return ".".join(quote(piece, safe="").replace(".", "%2E") for piece in tag.split("/"))


def printable(text: str) -> str:
    """Return `text` on one line, with control characters spelled as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def suggest(wanted: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the known names nearest to `wanted`."""
    names = sorted({str(name) for name in known})
    nearest = difflib.get_close_matches(str(wanted), names, n=3, cutoff=0.6)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    if not names:
        return "There are none."
    return f"Known: {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else ''}."


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{argument}` must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def check_count(argument: str, value: object, least: int = 1) -> None:
    """Raise `ValueError` unless `value` is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"`{argument}` must be a whole number of at least {least}, got {value!r}.")
