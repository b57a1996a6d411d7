"""Where a condition moves the pixels, so that masks and boxes can follow. That is measured, not assumed.

The condition is given ramps along each axis between two even greys, with the same random draws. They say
where each pixel has come from, whatever it does to brightness. A texture then shows whether that is true.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_DARK, _LIGHT, _CELL = 0.25, 0.75, 4
_UNMOVED, _FOLLOWED, _LOST = 0.98, 0.7, 0.15  # correlations


def _grid(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return the centre of each position, in shares of the sides: (axes, *shape)."""
    centres = [(torch.arange(side, device=like.device) + 0.5) / side for side in shape]
    return torch.stack(torch.meshgrid(*centres, indexing="ij"))


def _likeness(found: Tensor, texture: Tensor, sources: Tensor, known: Tensor) -> float:
    """Return how well a changed texture correlates with what these sources would make of it."""
    places = [
        (axis.nan_to_num() * side).long().clamp(0, side - 1)
        for axis, side in zip(sources, texture.shape, strict=True)
    ]
    pair = torch.stack([found[known], texture[tuple(places)][known]])
    return abs(float(torch.corrcoef(pair)[0, 1].nan_to_num())) if pair.shape[1] > 2 else 0.0


def find_sources(name: str, change: Callable[[Tensor], Tensor], like: Tensor) -> list[Tensor | None]:
    """Return for each sample where its changed pixels come from, NaN for a filling; or None if they stay.

    Args:
        name: The condition's.
        change: From a grey pattern in [0, 1] to what the condition makes of it in each sample, (N,
            *positions).
        like: One channel of one sample.
    """
    shape, generator = tuple(like.shape), torch.Generator().manual_seed(0)
    cells = torch.rand(
        1, 1, *(-(-side // min(_CELL, max(side // 8, 1))) for side in shape), generator=generator
    )
    texture = F.interpolate(_DARK + (_LIGHT - _DARK) * cells, shape)[0, 0].to(like.device)
    textures = change(texture)
    still, everywhere = _grid(textures.shape[1:], like), torch.ones_like(textures[0], dtype=torch.bool)
    in_place = None if textures.shape[1:] == shape else still
    if all(_likeness(one, texture, still, everywhere) > _UNMOVED for one in textures):
        return [in_place] * len(textures)
    dark, light = (change(torch.full_like(texture, grey)) for grey in (_DARK, _LIGHT))
    ramps = torch.stack([change(_DARK + (_LIGHT - _DARK) * ramp) for ramp in _grid(shape, like)], 1)
    found: list[Tensor | None] = []
    for own, low, span, ramp in zip(textures, dark, light - dark, ramps, strict=True):
        known = span.abs() > 0.5 * span.abs().max()
        sources = ((ramp - low) / span).where(known, torch.nan)
        stays, moves = (_likeness(own, texture, one, known) for one in (still, sources))
        if moves > max(_FOLLOWED, stays + 0.05):
            found.append(sources)
        elif stays > _LOST or not float((sources - still).abs().nanmedian()) > 0.1:
            found.append(in_place)
        else:
            raise ValueError(
                f"Condition {name!r} moves the pixels, and changes them too much to see where the labels go. "
                "Make one condition of its geometry, and another of the rest."
            )
    return found
