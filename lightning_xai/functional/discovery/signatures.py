"""A short vector per sample, which is nearly the same for a sample and a copy of it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal
from zlib import crc32

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.model.inputs import kind_of

Content = Literal["pictures", "sequences", "rows"]
_FREQUENCIES, _LARGEST_SIDE, _POOLED_SIDE = 14, 48, 32
_HASHED, _MOST_COLUMNS = 128, 256


def content_of(inputs: Any, is_table: bool) -> Content | None:
    """Return what a batch holds, or None if its samples cannot be compared. Integers may be a table."""
    kind = kind_of(inputs)
    if kind == "other":
        return "pictures" if all(isinstance(one, Tensor) and one.ndim > 1 for one in inputs) else None
    if kind in ("images", "signals"):
        return "pictures"
    return "rows" if kind == "rows" or (kind == "integers" and is_table) else "sequences"


def signatures(inputs: Any, content: Content, padding: int | None = None) -> Tensor:
    """Return (N, width) floats, on the device of the inputs. Images have their channels first."""
    if content == "pictures":
        return (
            _spectra(inputs)
            if isinstance(inputs, Tensor)
            else torch.cat([_spectra(one[None]) for one in inputs])
        )
    if content == "sequences":
        return (
            _of_tokens(inputs, padding or 0) if isinstance(inputs, Tensor) else _of_tokens(_words(inputs), 0)
        )
    rows = inputs.detach().float().nan_to_num(0, 0, 0)
    return (
        rows.clone()
        if rows.shape[1] <= _MOST_COLUMNS
        else rows.asinh() @ projection(rows.shape[1], _MOST_COLUMNS, rows.device)
    )


@lru_cache(maxsize=4)
def projection(width: int, size: int, device: torch.device) -> Tensor:
    """Return a fixed random matrix, which about keeps the distances between rows of that width."""
    with torch.inference_mode(False):
        return torch.randn(width, size, generator=torch.Generator().manual_seed(0)).to(device)


def _spectra(images: Tensor) -> Tensor:
    """Return the strength of each low frequency beside that of like ones.

    A shift, a flip, a blur or a change of light leaves that about as it is.
    """
    planes = images.detach().float().reshape(len(images), -1, *images.shape[-2:])
    grey = planes[:, 0] if planes.shape[1] == 1 else planes.sum(1)
    if max(grey.shape[1:]) > _LARGEST_SIDE:
        grey = F.adaptive_avg_pool2d(grey, _POOLED_SIDE)
    down, across, weights, rings = _waves(*grey.shape[1:], grey.device)
    cc, cs, sc, ss = (
        (down @ (grey @ across))
        .unflatten(1, (2, -1))
        .unflatten(3, (2, -1))
        .permute(1, 3, 0, 2, 4)
        .flatten(0, 1)
    )
    strengths = ((cc - ss).hypot(cs + sc) + (cc + ss).hypot(cs - sc)).flatten(1)
    return F.normalize((strengths * weights / (strengths @ rings)).nan_to_num(0, 0, 0))


@lru_cache(maxsize=8)
def _waves(height: int, width: int, device: torch.device) -> list[Tensor]:
    """Return the cosines and sines along each axis, and each frequency's weight and like ones."""
    steps = np.arange(_FREQUENCIES)
    angles = [np.outer(steps, np.arange(side)) * 2 * np.pi / side for side in (height, width)]
    down, across = (np.vstack([np.cos(one), np.sin(one)]) for one in angles)
    radii = np.hypot(steps[:, None], steps).ravel()
    used = np.outer(2 * steps <= height, 2 * steps <= width).ravel() & (radii > 0)
    rings = np.exp(-0.5 * (radii[:, None] - radii) ** 2) * used[:, None] + 1e-9
    parts = down, across.T.copy(), used * np.maximum(radii, 1) ** -0.25, rings / rings.sum(0)
    with torch.inference_mode(False):
        return [torch.tensor(one, dtype=torch.float32, device=device) for one in parts]


def _words(texts: Sequence[str]) -> Tensor:
    """Return a number for each word, or for each character of a text without spaces, padded with zeros."""
    pieces = [words if len(words := text.casefold().split()) > 1 else list(text.casefold()) for text in texts]
    numbers = np.zeros((len(texts), max([1, *map(len, pieces)])), np.int64)
    for row, own in zip(numbers, pieces, strict=True):
        row[: len(own)] = [1 + crc32(piece.encode(errors="replace")) for piece in own]
    return torch.from_numpy(numbers)


def _of_tokens(tokens: Tensor, padding: int) -> Tensor:
    """Count tokens and pairs of tokens, each in a hashed place and with a hashed sign."""
    tokens = tokens.long()
    changes = F.pad(tokens.diff() != 0, (1, 0), value=True)
    # A run to the end is padding too.
    real = (tokens != padding) & (changes | (changes.flip(1).cumsum(1).flip(1) > 0))
    keys = torch.cat([tokens, tokens[:, :-1] * 1_000_003 + tokens[:, 1:] + 2**40], 1) * 0x2545F4914F6CDD1D
    keys = ((keys ^ (keys >> 29)) * 0x2545F4914F6CDD1D) >> 40
    counted = torch.cat([real, real[:, 1:] & real[:, :-1]], 1) * (2 * (keys & 1) - 1).float()
    return F.normalize(
        counted.new_zeros(len(tokens), _HASHED).scatter_add_(1, (keys >> 1) % _HASHED, counted)
    )
