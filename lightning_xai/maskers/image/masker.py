"""Images, whose parts are superpixels."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.maskers.base import Masker, Parts
from lightning_xai.maskers.fills import fill_for
from lightning_xai.maskers.image.segments import METHODS, segment
from lightning_xai.maskers.rules import KeptParts, Rules
from lightning_xai.model.batching import choose_batch_size
from lightning_xai.model.inputs import Layout, as_tensor, kind_of, map_shape, widen
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.names import check_choice, check_count

_DONORS = 32


class ImageMasker(Masker):
    """Hides superpixels of grey or colour images, with their channels first or last.

    Args:
        segments: `"slic"`, `"quickshift"`, `"grid"`; a number of SLIC parts; a label map for all images or
            one per image; or a function from a (height, width, channels) array in [0, 1] to a label map.
        fill: What a hidden part becomes, in the units of the inputs: `"mean"`, its own mean colour; a number
            or a value per channel; `"blur"`; or `"others"`, the same pixels of a random background image.
        count: About how many parts `segments` makes. By default one per 48 pixels, but from 8 to 50.
        background: The images for `fill="others"`. A callback takes them from the data if there are none.
    """

    def __init__(
        self, segments: Any = "slic", fill: Any = "mean", *, count: int | None = None, background: Any = None
    ) -> None:
        if isinstance(segments, int):
            segments, count = "slic", segments
        if isinstance(segments, str):
            check_choice("segments", segments, METHODS)
        if isinstance(fill, str):
            check_choice("fill", fill, ("mean", "blur", "others"))
        check_count("count", 1 if count is None else count)
        self.segments, self.fill, self.count, self.background = segments, fill, count, background

    @property
    def _borrows(self) -> bool:
        return isinstance(self.fill, str) and self.fill == "others"

    @property
    def lacks_background(self) -> int:
        return _DONORS if self._borrows and self.background is None else 0

    def with_background(self, background: Any) -> "ImageMasker":
        masker = copy.copy(self)
        masker.background = background
        return masker

    def split(self, inputs: Any) -> list[Parts]:
        if self.lacks_background:
            raise ValueError("fill='others' needs images. Pass ImageMasker(background=...).")
        images = _channels_first(inputs, "inputs")
        donors = _channels_first(self.background, "background").to(images) if self._borrows else None
        if donors is not None and donors.shape[1:] != images.shape[1:]:
            raise ValueError(
                f"`background` must be images of shape {images.shape[1:]}, got {donors.shape[1:]}."
            )
        methods = [self.segments] * len(images)
        if not isinstance(self.segments, str) and not callable(self.segments):
            maps = to_numpy(self.segments)
            maps = maps.reshape(-1, *maps.shape[2 - images.ndim :])
            if len(maps) not in (1, len(images)):
                raise ValueError(f"`segments` must be one label map or {len(images)}, got {len(maps)}.")
            methods = list(maps) * (len(images) // len(maps))
        parts: list[Parts] = []
        for image, method in zip(images, methods, strict=True):
            labels = segment(to_numpy(widen(image).movedim(0, -1)), method, self.count)
            segments = torch.from_numpy(labels).to(image.device)
            parts.append(
                ImageParts(image, segments, self._fill(image, segments) if donors is None else donors, inputs)
            )
        return parts

    def _fill(self, image: Tensor, segments: Tensor) -> Tensor:
        if isinstance(self.fill, str) and self.fill == "mean":
            flat = segments.flatten().cpu().numpy()
            sums = np.stack([np.bincount(flat, band) for band in to_numpy(widen(image).flatten(1))])
            fill = torch.from_numpy(sums / np.bincount(flat)).to(widen(image))[:, segments][None]
        else:
            fill = fill_for(image[None], self.fill, "fill")
        return (fill if image.is_floating_point() else fill.round()).to(image.dtype)


def _channels_first(inputs: Any, argument: str) -> Tensor:
    if kind_of(inputs) not in ("images", "signals"):
        got = f"shape {tuple(inputs.shape)}" if hasattr(inputs, "shape") else type(inputs).__name__
        raise ValueError(f"`{argument}` must be a batch of images for an ImageMasker, got {got}.")
    images = as_tensor(inputs, argument)
    return images[:, None] if kind_of(images) == "signals" else Layout.of(images).standard(images)  # type: ignore[no-any-return]


class ImageParts(Parts):
    """The superpixels of one image.

    Attributes:
        image: (channels, *positions).
        segments: Each position's part.
    """

    num_samples, budget = 1000, 5000

    def __init__(self, image: Tensor, segments: Tensor, fills: Tensor, like: Any) -> None:
        self.image, self.segments, self._fills = image, segments, fills
        self.names = [f"part {index}" for index in range(int(segments.max()) + 1)]
        self.random, self.batch_size = len(fills) > 1, choose_batch_size(image[None], None)
        self.fills = len(fills)
        self._layout = replace(Layout.of(like), as_array=isinstance(like, np.ndarray))
        self._grey = kind_of(like) == "signals"

    def images(self, neighbours: np.ndarray) -> Tensor:
        """Return the neighbours as tensors with their channels first."""
        rows = torch.from_numpy(neighbours).to(self.image.device)
        kept = (
            rows[:, :-1]
            .bool()
            .index_select(1, self.segments.flatten())
            .view(len(rows), 1, *self.segments.shape)
        )
        fills = self._fills[rows[:, -1] % len(self._fills)] if self.random else self._fills
        return torch.where(kept, self.image, fills)

    def build(self, neighbours: np.ndarray) -> Any:
        images = self.images(neighbours)
        return self._layout.for_model((images[:, 0] if self._grey else images).contiguous())

    def rules(self) -> Rules:
        return KeptParts(self.names, self._found_in)

    def _found_in(self, parts: list[int], inputs: Any) -> np.ndarray:
        images = _channels_first(inputs, "inputs").to(self.image.device)
        if images.shape[1:] != self.image.shape:
            raise ValueError(f"`inputs` must have the explained image's size {map_shape(self.image[None])}.")
        inside = torch.isin(self.segments, self.segments.new_tensor(parts))
        same = torch.isclose(images[:, :, inside].float(), self.image[:, inside].float(), atol=1e-6)
        return to_numpy(same.flatten(1).all(1))

    def spread(self, weights: Tensor) -> Tensor:
        """Share each weight out over its pixels, so that a region's share of the map is one of weight."""
        segments = self.segments.to(weights.device)
        return (weights / segments.flatten().bincount())[segments]
