"""What the tasks with a value per position share: finding that tensor, thinning it, and moving it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.model.inputs import widen

OUTPUT_NAMES = ("logits", "out", "output", "prediction", "predictions", "pred", "preds", "predicted_depth")
_DRAWN_SIDE = 320


def named_output(output: Any, task: str) -> Tensor | np.ndarray:
    """Return the floats that a model has returned: alone, first in a tuple, or under a usual name."""
    found = output.to_numpy() if hasattr(output, "iloc") else output
    if not isinstance(found, Tensor | np.ndarray):
        named = (
            found
            if isinstance(found, Mapping)
            else {n: getattr(found, n) for n in OUTPUT_NAMES if hasattr(found, n)}
        )
        found = next((named[name] for name in OUTPUT_NAMES if name in named), found)
    if isinstance(found, list | tuple) and found:
        found = np.array(found, float) if isinstance(found[0], int | float | list) else found[0]
    if not isinstance(found, Tensor | np.ndarray):
        raise ValueError(
            f"For {task}, the model must return a tensor: alone, first in a tuple, or under the name "
            f"'logits' or 'out'; got {type(output).__name__}. Wrap it in a function that returns it (in a "
            "Trainer: Recorder(forward=...))."
        )
    return found


def main_output(output: Any, task: str) -> Tensor:
    """Return them as a plain tensor, in at least float32."""
    found = named_output(output, task)
    return widen(found.as_subclass(Tensor) if isinstance(found, Tensor) else torch.tensor(found.copy()))


def thinned(values: Tensor, axes: int, most: int) -> Tensor:
    """Return every n-th position along the last `axes`, such that at most `most` positions are left."""
    shape, step = np.array(values.shape[values.ndim - axes :]), 1
    while np.prod(-(-shape // step)) > most:
        step += 1
    return values[(slice(None),) * (values.ndim - axes) + (slice(None, None, step),) * axes]


def drawn(values: Tensor) -> Tensor:
    """Return one sample's map with no more values than a picture of it needs."""
    if values.ndim == 3:  # of eight slices, a picture shows those that it would of all
        values = torch.stack([values[index * len(values) // 8] for index in range(8)])
    return thinned(values, min(values.ndim, 2), _DRAWN_SIDE**2)


def moved_map(labels: Tensor, sources: Tensor, size: tuple[int, ...], fill: float) -> Tensor:
    """Return a map, with any axes before its positions, as it lies after the inputs have moved."""
    shape = labels.shape[labels.ndim - len(sources) :]
    if tuple(shape) != size:  # labels that are coarser than the input stay so
        sources = F.interpolate(
            sources[None],
            [max(new * own // old, 1) for new, own, old in zip(sources.shape[1:], shape, size, strict=True)],
            mode="nearest-exact",
        )[0]
    places = [
        (axis.nan_to_num() * side).long().clamp(0, side - 1)
        for axis, side in zip(sources, shape, strict=True)
    ]
    return labels[(..., *places)].masked_fill(sources.isnan().any(0), fill)
