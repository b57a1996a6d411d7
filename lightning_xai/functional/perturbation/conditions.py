"""Built-in conditions for interventions. Each takes and returns a batch of images in pixel units."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from lightning_xai.maskers.fills import fill_for
from lightning_xai.maskers.regions import region_mask
from lightning_xai.model.inputs import map_shape, with_channel_axis
from lightning_xai.model.pixels import Bounds
from lightning_xai.records.names import check_choice, check_count, suggest

_UNIT = (0.0, 1.0)


class _InPlace:
    """A condition that moves nothing, so that no time is spent on finding out where the labels go."""

    keeps_places = True


def _check_amount(argument: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"`{argument}` must be a number of at least 0, got {value!r}.")


@dataclass(frozen=True)
class Brightness(_InPlace):
    """Multiply the pixels by `factor`."""

    factor: float = 0.5

    def __post_init__(self) -> None:
        _check_amount("factor", self.factor)

    def __call__(self, pixels: Tensor, bounds: Bounds = _UNIT) -> Tensor:
        black = bounds[0] if math.isfinite(bounds[0]) else 0.0
        return (black + (pixels - black) * self.factor).clamp(*bounds)


@dataclass(frozen=True)
class Contrast(_InPlace):
    """Multiply each pixel's distance from its image's mean grey by `factor`."""

    factor: float = 0.5

    def __post_init__(self) -> None:
        _check_amount("factor", self.factor)

    def __call__(self, pixels: Tensor, bounds: Bounds = _UNIT) -> Tensor:
        grey = transforms.rgb_to_grayscale(pixels) if pixels.ndim == 4 and pixels.shape[1] == 3 else pixels
        mean = grey.mean(tuple(range(1, pixels.ndim)), keepdim=True)
        return (mean + (pixels - mean) * self.factor).clamp(*bounds)


@dataclass(frozen=True)
class Blur(_InPlace):
    """Blur with a Gaussian of `sigma` pixels."""

    sigma: float = 1.0

    def __post_init__(self) -> None:
        _check_amount("sigma", self.sigma)

    def __call__(self, pixels: Tensor) -> Tensor:
        width, height = (2 * min(math.ceil(3 * self.sigma), side - 1) + 1 for side in pixels.shape[:-3:-1])
        return transforms.gaussian_blur(pixels, [width, height], [self.sigma] * 2) if self.sigma else pixels


@dataclass(frozen=True)
class Noise(_InPlace):
    """Add Gaussian noise with standard deviation `std`, in pixel units."""

    std: float = 0.1

    def __post_init__(self) -> None:
        _check_amount("std", self.std)

    def __call__(self, pixels: Tensor, bounds: Bounds = _UNIT) -> Tensor:
        noise = torch.randn(pixels.shape, dtype=pixels.dtype, device=pixels.device)
        return (pixels + self.std * noise).clamp(*bounds)


@dataclass(frozen=True)
class Shift:
    """Move the image `down` and `right` by whole pixels. The `gap` is filled by `"edge"` or by `"wrap"`."""

    down: int = 0
    right: int = 0
    gap: str = "edge"  # OmegaConf refuses a dataclass with a Literal

    def __post_init__(self) -> None:
        check_choice("gap", self.gap, ("edge", "wrap"))
        check_count("abs(down) + abs(right)", abs(self.down) + abs(self.right))

    def __call__(self, pixels: Tensor) -> Tensor:
        for axis, offset in ((-2, self.down), (-1, self.right)):
            side = pixels.shape[axis]
            source = torch.arange(side, device=pixels.device) - offset
            pixels = pixels.index_select(
                axis, source % side if self.gap == "wrap" else source.clamp(0, side - 1)
            )
        return pixels


@dataclass(frozen=True)
class JPEG(_InPlace):
    """Compress and decompress at `quality`, from 1 to 100."""

    quality: int = 25

    def __post_init__(self) -> None:
        if self.quality not in range(1, 101):
            raise ValueError(f"`quality` must be a whole number from 1 to 100, got {self.quality!r}.")

    def __call__(self, pixels: Tensor, bounds: Bounds = _UNIT) -> Tensor:
        low, span = bounds[0], bounds[1] - bounds[0]
        if not math.isfinite(span):
            raise ValueError("JPEG needs the range of the pixels. Pass bounds=(low, high).")
        levels = ((pixels - low) / span * 255).round().clamp(0, 255).to("cpu", torch.uint8)
        channels = 3 if pixels.ndim == 4 and pixels.shape[1] == 3 else 1  # other bands are compressed apart
        decoded = torch.stack([self._recode(x) for x in levels.reshape(-1, channels, *levels.shape[-2:])])
        return decoded.reshape(pixels.shape).to(pixels) / 255 * span + low

    def _recode(self, image: Tensor) -> Tensor:
        file = io.BytesIO()
        transforms.to_pil_image(image).save(file, "JPEG", quality=self.quality)
        return transforms.pil_to_tensor(Image.open(file))


@dataclass(frozen=True)
class Cover(_InPlace):
    """Paint over a region.

    Attributes:
        region: The name of one of the Recorder's regions, a box (top, left, height, width) or a mask.
        fill: In pixel units: a number, a value per channel, `"mean"`, `"blur"` or an image.
    """

    region: Any
    fill: Any = 0.0

    def __call__(self, pixels: Tensor, regions: Mapping[str, Tensor] | None = None) -> Tensor:
        region, known = self.region, regions or {}
        if isinstance(region, str):
            if region not in known:
                raise ValueError(f"{region!r} is not one of the named `regions`. {suggest(region, known)}")
            region = known[region]
        inside = region_mask(region, len(pixels), map_shape(pixels), type(self).__name__, pixels.device)
        painted = with_channel_axis(self._painted(inside), pixels)
        return torch.where(painted, fill_for(pixels, self.fill, "fill"), pixels)

    def _painted(self, inside: Tensor) -> Tensor:
        return inside


class ReplaceBackground(Cover):
    """Paint over everything outside a region, which marks the object.

    Attributes:
        region: What is kept: the name of one of the Recorder's regions, a box or a mask.
        fill: In pixel units: a number, a value per channel, `"mean"`, `"blur"` or an image.
    """

    def _painted(self, inside: Tensor) -> Tensor:
        return ~inside
