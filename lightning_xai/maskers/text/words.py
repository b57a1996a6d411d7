"""Finding the words of a text in any script."""

import re
import unicodedata
from collections.abc import Callable, Sequence

Words = str | Callable[[str], Sequence[str]] | None
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"  # kana and Chinese characters


def find_words(text: str, words: Words) -> list[tuple[int, int]]:
    """Return where each word starts and stops.

    Args:
        text: Any text.
        words: A regular expression that matches a word, or a function from the text to its words in order.
            By default a word is a run of letters, digits and their accents, with any apostrophes inside it.
            A Chinese or Japanese character, or a symbol such as an emoji, is a word of its own.
    """
    if callable(words):
        return _locate(text, words(text))
    return [match.span() for match in re.finditer(words or _pattern(text), text) if match[0]]


def _pattern(text: str) -> str:
    # Python's \w lacks the combining marks of Hindi, Thai and decomposed Vietnamese.
    kinds = {character: unicodedata.category(character) for character in sorted(set(text))}
    marks = "".join(c for c, kind in kinds.items() if kind[0] == "M") + "\u200c\u200d"
    symbols = "".join(c for c, kind in kinds.items() if kind == "So")
    run = f"(?:[^\\W{_UNSPACED}][{marks}]*)+"
    return f"[{_UNSPACED}{symbols}][{marks}]*|{run}(?:['\u2019]{run})*"


def _locate(text: str, words: Sequence[str]) -> list[tuple[int, int]]:
    spans, stop = [], 0
    for word in filter(str.strip, words):
        if (start := text.find(word, stop)) < 0:
            raise ValueError(
                f"`words` must return pieces of the text in order, but {word!r} is not in {text!r}."
            )
        spans.append((start, stop := start + len(word)))
    return spans
