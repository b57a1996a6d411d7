"""Cheap numbers that describe a sample, for slices where the data has no attributes."""

import warnings
from typing import Any

import numpy as np
import torch
from scipy.cluster.vq import kmeans2, vq
from torch import Tensor

from lightning_xai.functional.discovery.signatures import projection
from lightning_xai.model.inputs import kind_of
from lightning_xai.model.pixels import PixelSpace

PROPERTIES = ("brightness", "contrast", "sharpness", "warmth", "greenness", "length")
SKETCH_WIDTH = 24
_MOST_CLUSTERS, _ROWS_PER_CLUSTER, _FITTED_ROWS = 32, 60, 10_000


def input_properties(inputs: Any, space: PixelSpace, padding: int | None = None) -> dict[str, Any]:
    """Return the brightness, contrast, sharpness and colour cast of images, or the length of texts."""
    kind = kind_of(inputs)
    if kind == "texts":
        return {"length": np.array([len(text) for text in inputs])}
    if kind == "other" and all(getattr(one, "ndim", 0) >= 2 for one in inputs):  # images of several sizes
        each = [input_properties(one[None], space) for one in inputs]
        return {
            name: torch.cat([one[name] for one in each])
            for name in each[0]
            if all(name in one for one in each)
        }
    if kind not in ("images", "signals"):
        return {"length": (inputs != padding).sum(1)} if kind == "integers" and padding is not None else {}
    pixels = space.to_pixels(inputs[..., :: inputs.shape[-2] // 64 + 1, :]).float()
    grey = pixels.mean(1) if kind == "images" else pixels
    contrast = grey.flatten(1).std(1)
    properties = {
        "brightness": grey.flatten(1).mean(1),
        "contrast": contrast,
        "sharpness": (grey.diff().abs().flatten(1).mean(1) / contrast).nan_to_num(),
    }
    if pixels.ndim == 4 and pixels.shape[1] == 3:
        red, green, blue = pixels.mean((2, 3)).unbind(1)
        properties |= {"warmth": red - blue, "greenness": green - (red + blue) / 2}
    # Rounded, so that a condition in words picks the same rows of the stored ledger.
    return {name: (values * 1e4).round() / 1e4 for name, values in properties.items()}


def sketch(embedding: Tensor, width: int = SKETCH_WIDTH) -> Tensor:
    """Return unit-length embeddings in few columns, by a fixed random projection."""
    flat = embedding.flatten(1).float()
    if flat.shape[1] > width:
        flat = flat @ projection(flat.shape[1], width, flat.device)
    return torch.nn.functional.normalize(flat.nan_to_num(0, 0, 0))


def clusters(points: np.ndarray, seed: int) -> np.ndarray:
    """Return each point's k-means cluster. Errors play no part, so any rows can confirm what is found."""
    count = min(max(len(points) // _ROWS_PER_CLUSTER, 1), _MOST_CLUSTERS)
    fitted = points[np.random.default_rng(seed).permutation(len(points))[:_FITTED_ROWS]].astype(float)
    count = min(count, len(np.unique(fitted, axis=0)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centres, _ = kmeans2(fitted, count, minit="++", seed=np.random.default_rng(seed))
    return np.asarray(vq(points.astype(float), centres)[0])
