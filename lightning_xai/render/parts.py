"""Cards: what is shown of the parts of one sample, whatever its kind."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt
from skimage.segmentation import find_boundaries
from torch import Tensor

from lightning_xai.maskers.base import Parts
from lightning_xai.maskers.image.masker import ImageParts
from lightning_xai.maskers.tabular.rows import RowParts
from lightning_xai.maskers.text.masker import TextParts
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.report import Bar, Card
from lightning_xai.render.fonts import lettering
from lightning_xai.render.heat import AGAINST, FOR, stretch_labels
from lightning_xai.render.pictures import picture
from lightning_xai.tasks.classification.task import log_probabilities

_SIDE, _MOST_BARS, _MOST_CLASSES = 168, 6, 3


def strongest(weights: np.ndarray, count: int) -> list[int]:
    """Return the parts of the largest absolute weights, but none of weight 0."""
    size = np.nan_to_num(np.abs(weights))
    return [int(index) for index in np.argsort(-size, kind="stable")[:count] if size[index] > 0]


def class_bars(logits: Tensor, class_names: Sequence[str] | None) -> list[Bar]:
    """Return the most probable classes of one sample."""
    chances = to_numpy(log_probabilities(logits[None])[0].exp())
    names = [f"class {index}" for index in range(len(chances))] if class_names is None else class_names
    return [Bar(str(names[index]), float(chances[index])) for index in strongest(chances, _MOST_CLASSES)]


def _highlighted(parts: Parts, weights: np.ndarray) -> list[tuple[str, float]]:
    if not isinstance(parts, TextParts):
        return []
    shades = np.zeros(len(parts.pieces))
    shades[1::2] = np.nan_to_num(weights / (np.abs(weights).max(initial=0) or 1))[parts.owners]
    return list(zip(parts.pieces, shades.tolist(), strict=True))


def _pictured(
    parts: ImageParts, space: PixelSpace | None, image: Tensor | None = None
) -> tuple[np.ndarray, np.ndarray]:
    base = picture(parts.image if image is None else image, space or PixelSpace(), parts.image, _SIDE)
    return base, stretch_labels(to_numpy(parts.segments), base)


def weights_card(
    title: str,
    parts: Parts,
    weights: np.ndarray,
    errors: np.ndarray | None,
    classes: Sequence[Bar],
    space: PixelSpace | None,
) -> Card:
    """Return signed bars, with the strongest superpixels outlined or the words highlighted."""
    shown, pictures = strongest(weights, _MOST_BARS), []
    if isinstance(parts, ImageParts):
        base, labels = _pictured(parts, space)
        painted = base * 0.85
        for index in reversed(shown):
            inside, colour = labels == index, np.array(FOR if weights[index] > 0 else AGAINST)
            opacity = 0.55 * abs(weights[index] / weights[shown[0]])
            painted[inside] = (1 - opacity) * base[inside] + opacity * colour
            painted[find_boundaries(inside, mode="inner")] = colour
        image = Image.fromarray(painted.round().astype(np.uint8))
        for index in (index for index in shown if (labels == index).any()):
            depth = distance_transform_edt(np.pad(labels == index, 1))
            number = lettering(str(index), 13, _SIDE)
            y, x = divmod(int(depth.argmax()), depth.shape[1])
            image.paste("white", (x - number.width // 2, y - number.height // 2), number)
        pictures = [("", np.asarray(image))]
    bars = [
        Bar(parts.names[i], float(weights[i]), 0.0 if errors is None else float(errors[i])) for i in shown
    ]
    return Card(title, pictures, _highlighted(parts, weights), bars, classes)


def anchor_card(
    title: str,
    parts: Parts,
    kept: Sequence[int],
    lines: Sequence[str],
    examples: Sequence[np.ndarray],
    space: PixelSpace | None,
) -> Card:
    """Return a rule with its parts, and a neighbour each where the prediction holds and breaks."""
    chosen = np.isin(np.arange(len(parts)), kept)
    cases = [(name, one) for name, one in zip(("holds", "breaks"), examples, strict=True) if len(one)]
    if isinstance(parts, ImageParts):
        base, labels = _pictured(parts, space)
        visible = np.where(chosen[labels][..., None], base, 235).astype(np.uint8)
        others = [(name, _pictured(parts, space, parts.images(one)[0])[0]) for name, one in cases]
        return Card(title, [("input", base), ("anchor", visible), *others], lines=lines)
    assert isinstance(parts, TextParts | RowParts)
    texts = [f"{name}: {parts.in_words(one)}" for name, one in cases]
    return Card(title, words=_highlighted(parts, chosen.astype(float)), lines=[*lines, *texts])
