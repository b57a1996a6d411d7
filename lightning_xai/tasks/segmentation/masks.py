"""Masks as people have them, where no logits show how many classes there are."""

import torch
from torch import Tensor

from lightning_xai.records.ledger import IGNORED_LABEL

_WHITE = 255  # the foreground of a mask that was saved as an image, and also the usual label to ignore


def plain_masks(predicted: Tensor, labels: Tensor, classes_are_known: bool) -> tuple[Tensor, Tensor]:
    """Return two batches of masks of one shape as class indices.

    Raises:
        ValueError: If a 255 could be a foreground or a label to ignore, or only the labels are one-hot.
    """
    if (axis := _one_hot_axis(labels)) is not None:
        if _one_hot_axis(predicted) != axis:
            raise ValueError(
                f"`labels` are one-hot along axis {axis}, but `predictions` are not. Pass the argmax of both."
            )
        return predicted.argmax(axis).int(), labels.argmax(axis).int()
    for name, masks in () if classes_are_known else (("labels", labels), ("predictions", predicted)):
        if int(masks.max()) == _WHITE and not any(
            ((own > 127) & (own < _WHITE)).any() for own in (labels, predicted)
        ):
            raise ValueError(
                f"`{name}` have the value {_WHITE}. If that is the foreground of a saved mask, pass "
                f"`{name} > 0`. If it marks positions to leave out, set those labels to {IGNORED_LABEL}."
            )
    return predicted, labels


def _one_hot_axis(masks: Tensor) -> int | None:
    """Return the axis of classes, second or last, along which every position has exactly one flag set."""
    if masks.ndim < 4 or tuple(map(int, torch.aminmax(masks))) != (0, 1):
        return None
    return next((axis for axis in (1, masks.ndim - 1) if bool((masks.sum(axis) == 1).all())), None)
