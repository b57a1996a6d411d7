"""Class labels, as people have them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.records.columns import to_numpy


def as_classes(values: Any, name: str) -> Tensor:
    """Return class indices, given as integers, booleans, whole floats, a column or one-hot rows."""
    array = to_numpy(values)
    if array.dtype.kind == "O":
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"`{name}` must be class indices, got {array.reshape(-1)[:1].tolist()}. "
            "Map them to indices (in a Trainer: list them in Recorder(class_names=...))."
        )
    if array.ndim == 2 and array.shape[1] > 1:
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise ValueError(
                f"`{name}` must name one class per sample, got rows that are not one-hot. For soft labels, "
                "pass their argmax. For a multilabel model, pass Recorder(multilabel=True, class_names=...)."
            )
        array = array.argmax(1)
    if array.ndim > 1 and array.size != len(array):
        raise ValueError(f"`{name}` must name one class per sample, got shape {array.shape}.")
    array = array.reshape(-1)
    if array.dtype.kind == "f" and (broken := ~np.isfinite(array) | (array != array.round())).any():
        raise ValueError(
            f"`{name}` must be whole class indices, got {array[broken][0]}. If that label marks samples to "
            "leave out, pass Recorder(ignore_index=...). For quantities, pass task='regression'."
        )
    return torch.from_numpy(array.astype(np.int64))


def check_classes(classes: Tensor, count: int, name: str) -> None:
    """Raise `ValueError` unless every index is one of `count` classes."""
    outside = classes[(classes < 0) | (classes >= count)]
    if len(outside):
        raise ValueError(
            f"`{name}` must lie in 0..{count - 1}, as there are {count} classes; got {int(outside[0])}. "
            "Number the classes from 0, in the order of the model's outputs. For quantities, pass "
            "task='regression'."
        )


def per_sample_classes(values: Any, count: int, name: str) -> Tensor:
    """Return a class for each of `count` samples, from one class for all or one each."""
    classes = as_classes(values, name)
    if to_numpy(values).ndim == 0:
        return classes.repeat(count)
    if len(classes) != count:
        raise ValueError(f"`{name}` must be one class or one per sample ({count}), got {len(classes)}.")
    return classes
