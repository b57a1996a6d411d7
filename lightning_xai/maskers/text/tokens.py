"""Where tokens lie in the text that they decode to."""

from collections.abc import Callable
from itertools import accumulate

Decode = Callable[[list[str]], str]

_BLOCK, _CONTEXT = 128, 8  # tokens


def token_ends(tokens: list[str], decode: Decode) -> list[int]:
    """Return where each token ends in the text, without the spaces after it."""
    if not tokens:
        return []
    first = decode(tokens[:1])
    added = {token: decode([tokens[0], token])[len(first) :] for token in set(tokens[1:])}
    pieces = [first, *(added[token] for token in tokens[1:])]
    if "".join(pieces) != decode(tokens):  # as where several tokens share a character
        return _ends_in_context(tokens, decode)
    starts = accumulate(map(len, pieces), initial=0)
    ends = (
        at + len(piece.rstrip()) if piece.strip() else 0 for at, piece in zip(starts, pieces, strict=False)
    )
    return list(accumulate(ends, max))


def _ends_in_context(tokens: list[str], decode: Decode) -> list[int]:
    """Decode ever more tokens, a block at a time."""
    ends = []
    for start in range(0, len(tokens), _BLOCK):
        first = max(start - _CONTEXT, 0)
        before = len(decode(tokens[:start])) - len(decode(tokens[first:start])) if first else 0
        stops = range(start + 1, min(start + _BLOCK, len(tokens)) + 1)
        ends += [before + len(decode(tokens[first:stop]).rstrip()) for stop in stops]
    return ends
