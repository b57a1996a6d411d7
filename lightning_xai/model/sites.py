"""Where a model has feature maps of its input, and how they are laid out. That is measured, not assumed.

Three copies of a sample go through the model: as it is, changed in one block, and changed everywhere. An
output is of the input if it changes, and lies over the input as we would draw it if it changes in that block.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.model.inputs import kind_of, map_shape, widen
from lightning_xai.model.isolation import hooked
from lightning_xai.model.predictor import Predictor

Grid = tuple[int, ...]
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = ("MaxPool", "AvgPool", "LPPool")
_COPIES, _MOST_OTHER_TOKENS, _MOST_SHIFT = 3, 16, 0.07


@dataclass(frozen=True)
class Site:
    """Where a feature map appears: one use of one module, and how its output is laid out.

    Attributes:
        first_token: Among tokens, the first that is a patch of the grid, and not, say, a class token.
        width: Its number of channels.
        batch_axis: 1 where tokens come before samples, as in CLIP.
        extent: The share of each side that lies over the input, where the model pads that at its ends.
    """

    name: str
    module: nn.Module
    use: int
    layout: Literal["channels_first", "channels_last", "tokens"]
    grid: Grid
    first_token: int = 0
    batch_axis: int = 0
    width: int = 0
    extent: tuple[float, ...] = ()

    def as_map(self, values: Tensor) -> Tensor:
        """Return the module's output, or its gradient, as (N, channels, *grid)."""
        if self.layout == "tokens":
            patches = values.movedim(self.batch_axis, 0).narrow(1, self.first_token, math.prod(self.grid))
            values = patches.unflatten(1, self.grid)
        return widen(values if self.layout == "channels_first" else values.movedim(-1, 1))


def first_tensor(output: Any) -> Tensor | None:
    """Return a module's output, or the first of several, if it holds floats."""
    first = output[0] if type(output) in (tuple, list) and output else output
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


class Survey:
    """Lists every output that is a feature map of the input, in the order of finishing.

    Attributes:
        sites: Those outputs.
        has_positions: Whether the model's outputs have places of their own, as masks and boxes do.
        obstacle: Why others, which look like feature maps, are none of the input as it is drawn.
    """

    def __init__(self, model: Predictor, layers: Mapping[str, nn.Module], inputs: Tensor) -> None:
        self.sites: list[Site] = []
        self.obstacle = ""
        self._uses = dict.fromkeys(layers, 0)
        self._grids = _with_halvings(map_shape(inputs))
        self._block, self._is_image = _block(map_shape(inputs), inputs.device), kind_of(inputs) == "images"
        self._tokens: dict[int, tuple[Grid, int] | None] = {}  # the grid and its first token, by their number
        self._entry: nn.Module | None = None  # the first convolution
        self._in_place = True  # whether what has last entered there lies as the input does
        self._changed: list[Tensor] = []
        self._extent: tuple[float, ...] = ()
        with hooked({module: partial(self._note, name) for name, module in layers.items()}):
            self.has_positions = model.rows(slice(1))(_copies(inputs[:1], self._block)).ndim > 2
        changed = torch.stack(self._changed).tolist() if self._changed else []
        # With frozen statistics and no change anywhere, as behind a layer of zeros, nothing tells them apart.
        self.sites = [
            site for site, flag in zip(self.sites, changed, strict=True) if flag or not any(changed)
        ]

    def _note(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._uses[name] += 1
        values = first_tensor(output)
        if values is None or values.ndim < 3:
            return
        if isinstance(module, _CONVOLUTIONS) and self._entry in (None, module) and args:
            self._entry, self._in_place = module, self._enters_in_place(args[0])
        axis = 0 if len(values) == _COPIES else 1
        if not self._in_place or values.shape[axis] != _COPIES or (axis and values.ndim != 3):
            return
        values = values.movedim(axis, 0)
        pools = self._entry is not None and any(kind in type(module).__name__ for kind in _POOLS)
        if isinstance(module, (*_CONVOLUTIONS, nn.Upsample)) or pools:
            self._grids = list(dict.fromkeys(_with_halvings(tuple(values.shape[2:])) + self._grids))
        if (found := self._layout(values, axis)) and math.prod(found[1]) > 1:
            width = values.shape[1 if found[0] == "channels_first" else -1]
            self.sites.append(Site(name, module, self._uses[name] - 1, *found, axis, width, self._extent))
            self._changed.append((values[2] != values[0]).any())

    def _enters_in_place(self, entering: Tensor) -> bool:
        if len(entering) != _COPIES:
            self.obstacle = (
                "its convolutions get other rows than the samples, such as frames or flipped copies"
            )
            return False
        if not self._is_image or entering.ndim != self._block.ndim + 2:
            return True
        if torch.equal(entering[2], entering[0]):  # another image, through the same encoder
            return False
        change = widen(entering[1] - entering[0]).abs().sum(0)
        if change.shape != self._block.shape:  # a detector pads its images to a multiple of its stride
            reached = (entering[2] != entering[0]).any(0).nonzero().cpu()
            if not reached.amin(0).any() and (ends := reached.amax(0) + 1).tolist() != list(change.shape):
                self._extent = tuple((ends / torch.tensor(change.shape)).tolist())
                change = change[tuple(map(slice, ends.tolist()))]
        found, expected = _centre(change > 0.3 * change.max()), _centre(self._block)
        slack = _MOST_SHIFT + 0.25 / min(change.shape)
        if not (in_place := bool(((found - expected).abs() <= slack).all()) or bool(change.isnan().any())):
            self.obstacle = "the image is flipped, turned or cropped before its first convolution"
        return in_place

    def _layout(self, values: Tensor, batch_axis: int) -> tuple[Any, Grid, int] | None:
        """Read an output's shape against the grids seen so far, the latest first."""
        shape = tuple(values.shape[1:])
        for grid in () if batch_axis else self._grids:
            if shape[1:] == grid:
                return "channels_first", grid, 0
            if len(grid) > 1 and shape[:-1] == grid:
                return "channels_last", grid, 0
        if len(shape) != 2:
            return None
        # Tokens are measured where they first appear, before attention has spread the change over all.
        if shape[0] not in self._tokens and (options := self._token_grids(shape[0])):
            change = widen(values[1] - values[0]).abs().sum(1)
            if bool(change.any()):
                fit, *best = max((self._fit(change, grid, first), grid, first) for grid, first in options)
                self._tokens[shape[0]] = (best[0], best[1]) if fit > 0 else None  # type: ignore[assignment]
        measured = self._tokens.get(shape[0])
        return measured and ("tokens", *measured)

    def _token_grids(self, count: int) -> list[tuple[Grid, int]]:
        grids = [
            grid
            for grid in self._grids
            if len(grid) > 1 and 0 <= count - math.prod(grid) <= _MOST_OTHER_TOKENS
        ]
        return [
            (grid, first) for grid in grids if math.prod(grid) > 1 for first in {count - math.prod(grid), 0}
        ]

    def _fit(self, change: Tensor, grid: Grid, first: int) -> float:
        """Return how much more of the change lies in the block, on this grid, than would by chance."""
        if not self._is_image or len(grid) != self._block.ndim:  # as for a spectrogram that the model makes
            return math.prod(grid) + first / 100
        pool = F.adaptive_max_pool2d if len(grid) == 2 else F.adaptive_max_pool3d
        inside = pool(self._block[None].float(), grid).flatten()
        share = (change.narrow(0, first, len(inside)) * inside).sum() / change.sum()
        return float(share - 1.1 * inside.sum() / len(change))


def _with_halvings(grid: Grid) -> list[Grid]:
    """Return a grid and those that patch merging may make of it."""
    grids = [grid]
    while max(grid) > 1:
        grids.append(tuple(size // 2 for size in grid))
        grid = tuple((size + 1) // 2 for size in grid)
        grids.append(grid)
    return grids


def _block(shape: Grid, device: torch.device) -> Tensor:
    """Return a mask of a block towards the top right, which any flip or turn would move."""
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    mask[tuple(slice(side // 8, max(3 * side // 8, side // 8 + 1)) for side in shape)] = True
    return mask.flip(-1)


def _copies(sample: Tensor, block: Tensor) -> Tensor:
    """Return it thrice. A changed value goes to the far end of the sample's range, so ids stay valid."""
    values = widen(sample)
    low, high = torch.aminmax(values)
    high = torch.where(low == high, (low == 0).to(low), high)
    far = torch.where((values - low).abs() < (values - high).abs(), high, low).to(sample.dtype)
    return torch.cat([sample, torch.where(block, far, sample), far])


def _centre(mask: Tensor) -> Tensor:
    """Return the centre of a mask, as a share of each side."""
    places = mask.nonzero().cpu() + 0.5
    return places.mean(0) / torch.tensor(mask.shape)
