"""Maps laid over pictures. The dashboard uses this too, so it imports no torch."""

import numpy as np
from PIL import Image

FOR, AGAINST, NEUTRAL = (255, 30, 20), (40, 120, 255), (130, 130, 130)


def plane(values: np.ndarray) -> np.ndarray:
    """Return a volume as four evenly spaced slices, two by two, and a vector as one row."""
    if values.ndim < 3:
        return np.atleast_2d(values)
    first, second, third, fourth = values[np.arange(1, 8, 2) * len(values) // 8]
    return np.block([[first, second], [third, fourth]])


def stretch(
    values: np.ndarray, base: np.ndarray, resample: Image.Resampling = Image.Resampling.NEAREST
) -> np.ndarray:
    """Return a map at the size of a picture."""
    image = Image.fromarray(np.ascontiguousarray(plane(values), dtype=np.float32))
    return np.asarray(image.resize(base.shape[1::-1], resample))


def stretch_labels(labels: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return a map of whole numbers at the size of a picture."""
    return stretch(labels, base).astype(int)


def colour_key(signed: bool) -> str:
    """Return how to read the colours of `overlay`."""
    return "Red speaks for it, blue against." if signed else "Bright matters most."


def overlay(base: np.ndarray, values: np.ndarray, signed: bool) -> np.ndarray:
    """Lay a map over a picture in grey: dark to yellow, or blue (against) to red (for) when signed."""
    from matplotlib import colormaps  # slow to import

    heat = stretch(np.nan_to_num(values / (np.abs(values).max() or 1)), base, Image.Resampling.BILINEAR)
    heat = (heat / (np.quantile(np.abs(heat), 0.995) or np.abs(heat).max() or 1)).clip(-1, 1)
    grey = base.mean(2, keepdims=True)
    if signed:
        colours = np.where(heat[..., None] > 0, FOR, AGAINST)
        opacity = np.abs(heat)[..., None]
        blend = 0.6 * grey * (1 - opacity) + colours * opacity
    else:
        blend = 0.3 * grey + 0.7 * colormaps["inferno"](heat.clip(0, 1), bytes=True)[..., :3]
    return blend.round().astype(np.uint8)
