"""Masks, maps and boxes drawn on a sample: its labels, its predictions, and the errors between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from lightning_xai.records.columns import to_numpy
from lightning_xai.records.results.detection import MATCHES
from lightning_xai.render.heat import AGAINST, FOR, overlay, stretch, stretch_labels
from lightning_xai.tasks.detection.boxes import CLASS, CROWD
from lightning_xai.tasks.detection.matching import match

MARKED_SIDE = 144
_FOUND, _CONFUSED = (40, 220, 70), (255, 220, 0)
KEYS = {
    "regression": "Among the errors, red is too high and blue too low.",
    "segmentation": "Among the errors, blue is missed, red is false, and yellow is another class.",
    "detection": "Among the errors, green is found, blue is missed, and red is false.",
}


def class_colours(classes: np.ndarray) -> np.ndarray:
    """Return the colour of each class from 1 on."""
    palette = colormaps["tab20"](np.r_[0:20:2, 1:20:2], bytes=True)[:, :3]
    return np.asarray(palette[(classes - 1) % len(palette)])


def _tinted(base: np.ndarray, where: np.ndarray, colours: np.ndarray) -> np.ndarray:
    grey = 0.8 * base.mean(2, keepdims=True)
    return np.where(where[..., None], 0.3 * grey + 0.7 * colours, grey).round().astype(np.uint8)


def _boxed(base: np.ndarray, boxes: np.ndarray, colours: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
    image = Image.fromarray(base)
    for box, colour in zip(
        boxes[:, :4].clip(0, 1) * np.tile(np.array(image.size) - 1, 2), colours, strict=True
    ):
        ImageDraw.Draw(image).rectangle(
            [*box[:2], *np.maximum(box[:2], box[2:])], outline=tuple(colour), width=2
        )
    return np.asarray(image)


@dataclass(frozen=True)
class Marks:
    """One sample's labels and predictions, as its task's `annotation` gives them.

    With `each`, the classes of a mask count from 1, and 0 is none of them.
    """

    task: str
    true: Tensor
    predicted: Tensor
    each: bool

    def classes(self) -> set[int]:
        """Return the classes that have a colour in it."""
        if self.task == "detection":
            return {int(one) for side in (self.true, self.predicted) for one in side[:, CLASS] if one >= 0}
        return {
            int(one)
            for side in (self.true, self.predicted)
            for one in side.unique()
            if one > 0 and not side.is_floating_point()
        }

    def labels(self, base: np.ndarray) -> np.ndarray:
        """Return a picture with the labels on it."""
        return self._side(base, to_numpy(self.true))

    def predictions(self, base: np.ndarray) -> np.ndarray:
        """Return a picture with the predictions on it."""
        return self._side(base, to_numpy(self.predicted))

    def _side(self, base: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self.task == "detection":
            boxes = values[values[:, CLASS] >= 0]
            return _boxed(base, boxes, class_colours(boxes[:, CLASS].astype(int)))
        if self.task == "segmentation":
            return _tinted(base, (classes := stretch_labels(values, base)) > 0, class_colours(classes))
        low, high = np.nanmin(to_numpy(self.true)), np.nanmax(to_numpy(self.true))
        return np.asarray(
            colormaps["viridis"](stretch((values - low) / (high - low or 1), base), bytes=True)[..., :3]
        )

    def errors(self, base: np.ndarray) -> np.ndarray:
        """Return a picture with the errors on it, in the colours that `KEYS` names."""
        true, predicted = to_numpy(self.true), to_numpy(self.predicted)
        if self.task == "regression":
            return overlay(base, np.nan_to_num(predicted - true), signed=True)
        if self.task == "segmentation":
            true, predicted = stretch_labels(true, base), stretch_labels(predicted, base)
            colours = np.select([true[..., None] == 0, predicted[..., None] == 0], [FOR, AGAINST], _CONFUSED)
            return _tinted(base, (true != predicted) & (true >= 0), colours)
        found = match(predicted, true)
        missed = found.objects[np.isnan(found.scores) & (found.objects[:, CROWD] == 0)]
        counted = found.match != MATCHES.index("ignored")
        picture = _boxed(_tinted(base, np.zeros(base.shape[:2], bool), base), missed, [AGAINST] * len(missed))
        return _boxed(
            picture, found.boxes[counted], [FOR if kind else _FOUND for kind in found.match[counted]]
        )
