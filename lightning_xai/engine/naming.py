"""Class names that the user has not given, but that the model or the dataset has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import ConcatDataset, Subset

from lightning_xai.tasks.targets import model_names


def found_names(root: nn.Module, loader: Any, count: int) -> list[str] | None:
    """Return the names of a model's `id2label`, or else of its dataset's `classes`, if there are `count`."""
    both = model_names(root), _of_dataset(getattr(loader, "dataset", None))
    return next((names for names in both if names and len(names) == count), None)


def _of_dataset(dataset: Any) -> list[str] | None:
    if type(dataset) is Subset:
        return _of_dataset(dataset.dataset)
    if type(dataset) is ConcatDataset:
        first, *others = map(_of_dataset, dataset.datasets)
        return first if all(names == first for names in others) else None
    names = getattr(dataset, "classes", None)
    # A transform of the targets can number the classes anew, and the names would then be those of others.
    if not isinstance(names, Sequence | np.ndarray) or getattr(dataset, "target_transform", None) is not None:
        return None
    return list(map(str, names)) if all(isinstance(name, str) for name in names) else None
