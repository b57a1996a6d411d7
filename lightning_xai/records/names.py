"""Scalar names: keeping users' text apart inside them, and suggesting the one that was meant."""

import difflib
import hashlib
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from urllib.parse import quote

MISSING = "(missing)"
_LONGEST_FILE_NAME = 243  # of 255 bytes, with room for an ending
_RESERVED = re.compile(r"[%/\\=&\x00-\x1f\x7f]|^\((?=missing\)$)|^\.(?=\.?$)")


def escape(text: str | None) -> str:
    """Return `text` as one piece of a scalar name; two different texts never give the same piece."""
    if text is None:
        return MISSING
    return _RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", text)


def distinct_names(names: Sequence[str]) -> list[str]:
    """Return class names, with their index where they are equal: ImageNet has two cranes."""
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def file_name(tag: str) -> str:
    """Return a name for `tag` that every file system takes and that stays inside its folder."""
    name = ".".join(
        quote(piece, safe="", errors="backslashreplace").replace(".", "%2E") for piece in tag.split("/")
    )
    if len(name) <= _LONGEST_FILE_NAME:
        return name
    return f"{name[:140]}+{hashlib.blake2b(name.encode(), digest_size=8).hexdigest()}+{name[-60:]}"


def printable(text: str) -> str:
    """Return `text` on one line, with control characters spelled as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    """Print text, with escapes for the characters that the console has not."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def matches(pattern: str, name: str) -> bool:
    """Tell whether a scalar's name fits a pattern, in which `*` stands for anything between two slashes."""
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", "[^/]*"), name))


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


def is_listed(value: object) -> bool:
    """Tell whether an argument is a list, a tuple, or a configuration library's like of them."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
