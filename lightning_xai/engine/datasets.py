"""What a dataset says of itself: the names of its classes, and how it normalises images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from lightning_xai.model.pixels import PixelSpace
from lightning_xai.tasks.targets import model_names

T = TypeVar("T")
_KEEP_VALUES = ("ToPureTensor", "Identity")


def _agreed(dataset: Any, read: Callable[[Any], T | None]) -> T | None:
    """Return what all the datasets within one say, if they say the same."""
    if type(dataset) is Subset:
        return _agreed(dataset.dataset, read)
    if type(dataset) is ConcatDataset:
        first, *others = (_agreed(one, read) for one in dataset.datasets)
        return first if all(one == first for one in others) else None
    return read(dataset)


def found_names(root: nn.Module, loader: Any, count: int) -> list[str] | None:
    """Return the names of a model's `id2label`, or else of its dataset's `classes`, if there are `count`."""
    both = model_names(root), _agreed(getattr(loader, "dataset", None), _classes)
    return next((names for names in both if names and len(names) == count), None)


def _classes(dataset: Any) -> list[str] | None:
    names = getattr(dataset, "classes", None)
    # A transform of the targets can number the classes anew, and the names would then be those of others.
    if not isinstance(names, Sequence | np.ndarray) or getattr(dataset, "target_transform", None) is not None:
        return None
    return list(map(str, names)) if all(isinstance(name, str) for name in names) else None


def found_space(loader: Any, images: Any, space: PixelSpace) -> PixelSpace:
    """Return `space` with the dataset's own normalisation, if the user gave none and it is certain.

    It is certain if the transform ends in its only `Normalize`, and undoing that brings a batch that lies
    outside the bounds within them.
    """
    own = _agreed(getattr(loader, "dataset", None), _normalisation)
    if own is None or (space.mean, space.std) != ((0,), (1,)) or not isinstance(images, Tensor):
        return space
    found = replace(space, mean=own.mean, std=own.std)
    fits = images.is_floating_point() and {len(own.mean), len(own.std)} <= {1, images.shape[1]}
    return found if fits and space.excess(images) and not found.excess(images) else space


def _normalisation(dataset: Any) -> PixelSpace | None:
    steps = list(_steps(getattr(dataset, "transform", None) or getattr(dataset, "transforms", None)))
    # The second is of `weights.transforms()`.
    kinds = [_is(step, "Normalize", "ImageClassification") for step in steps]
    if kinds != [False] * (len(steps) - 1) + [True]:
        return None
    return PixelSpace.of((steps[-1].mean, steps[-1].std), None)


def _is(step: Any, *names: str) -> bool:
    return type(step).__name__ in names and type(step).__module__.startswith(("torchvision.", "torch."))


def _steps(transform: Any) -> Iterator[Any]:
    if _is(transform, "Compose", "Sequential"):
        for step in getattr(transform, "transforms", transform):
            yield from _steps(step)
    elif not _is(transform, *_KEEP_VALUES):
        yield transform
