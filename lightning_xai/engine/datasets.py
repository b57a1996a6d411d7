"""What a dataset says of itself: the names of its classes, and how it normalises images."""

import copy
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from lightning_xai.model.compat import tree_leaves
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.tasks.targets import model_names

T = TypeVar("T")
_KEEP_VALUES = ("ToPureTensor", "Identity")
_TRANSFORMS = ("transform", "transforms")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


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


def loading_copy(dataset: Any, **further: Any) -> Any:
    """Return a copy to load from, so that the dataset's own generators and open files stay as they are."""
    copied, kind = copy.copy(dataset), type(dataset)
    if hasattr(kind, "__del__"):  # the end of the copy would close the files that it shares with the original
        copied.__class__ = type(kind.__name__, (kind,), {"__del__": lambda self: None, "__slots__": ()})
    own = getattr(dataset, "__dict__", {})
    stateful = further | {
        key: part
        for key, part in own.items()
        if key in _TRANSFORMS
        or isinstance(part, _GENERATORS)
        or any(part is other for other in further.values())
    }
    if stateful:
        vars(copied).update(copy.deepcopy(stateful, {id(dataset): copied}))
    if type(dataset) is Subset:
        copied.dataset = loading_copy(dataset.dataset)
    return copied


@contextmanager
def state_restored(function: Any) -> Iterator[None]:
    """Undo what calls of a user's function do to the generators, containers and counters that it holds."""
    inner = getattr(function, "func", function)  # of a `partial`
    cells = getattr(inner, "__closure__", None) or ()
    held = [getattr(function, "keywords", None), *getattr(function, "args", ())]
    held += [getattr(owner, "__dict__", None) for owner in (inner, getattr(inner, "__self__", None))]
    with ExitStack() as undo:
        if inspect.isroutine(inner):
            with suppress(TypeError, ValueError):  # a built-in function, or a variable that is not yet set
                variables = inspect.getclosurevars(inner)
                held += [variables.nonlocals, variables.globals]
                for cell in cells:
                    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
        for value in (*held, *(part for own in held if isinstance(own, dict) for part in own.values())):
            _restore_later(value, undo)
        yield


def _restore_later(value: Any, undo: ExitStack) -> None:
    if isinstance(value, random.Random):
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.RandomState | torch.Generator):
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, list):
        undo.callback(value.__setitem__, slice(None), value[:])
    elif isinstance(value, dict):
        undo.callback(_refill, value, dict(value))


def _refill(values: dict[Any, Any], earlier: dict[Any, Any]) -> None:
    for key in values.keys() - earlier.keys():
        del values[key]
    for key, value in earlier.items():
        if key not in values or values[key] is not value:
            values[key] = value


def changes_batches(trainer: Trainer) -> bool:
    """Tell whether the module or its data module has a hook between the loader and the step."""
    owners = trainer.lightning_module, getattr(trainer, "datamodule", None)
    hooks = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
    found = (getattr(owner, hook) for owner in owners if owner is not None for hook in hooks)
    return not all(getattr(one, "__qualname__", "").startswith("DataHooks.") for one in found)


def found_space(loader: Any, images: Any, space: PixelSpace, hooked: bool) -> PixelSpace:
    """Return `space` with the dataset's own normalisation, if that is certain.

    It is certain if the transform ends in its only `Normalize`, the loader hands on what that returns, and
    undoing it brings the batch within the bounds.

    Args:
        loader: Where the batch is from.
        images: The batch's inputs.
        space: The user's bounds. Other bounds than the default that hold the inputs are meant for them.
        hooked: Whether a hook may change batches between the loader and the step.
    """
    if not isinstance(images, Tensor) or not images.is_floating_point():
        return space
    if (hooked or space != PixelSpace()) and not space.excess(images):
        return space
    own = _agreed(getattr(loader, "dataset", None), lambda dataset: _normalisation(dataset, loader))
    if own is None or not {len(own.mean), len(own.std)} <= {1, images.shape[1]}:
        return space
    found = replace(space, mean=own.mean, std=own.std)
    return space if found.excess(images) else found


def _normalisation(dataset: Any, loader: Any) -> PixelSpace | None:
    name = "transform" if getattr(dataset, "transform", None) else "transforms"
    steps = list(_steps(getattr(dataset, name, None)))
    # The second is of `weights.transforms()`.
    kinds = [_is(step, "Normalize", "ImageClassification") for step in steps]
    if kinds != [False] * (len(steps) - 1) + [True] or not _is_applied(dataset, name, loader):
        return None
    return PixelSpace.of((steps[-1].mean, steps[-1].std), None)


def _is_applied(dataset: Any, name: str, loader: Any) -> bool:
    """Load one sample, and tell whether it has the range that the last step of the transform gave it."""
    if hasattr(dataset, "__del__"):  # the end of a copy would close the original's files
        return False
    made: list[Tensor] = []
    with suppress(Exception):  # such as a stream, which has no first sample to spare
        copied = loading_copy(dataset, **{name: getattr(dataset, name)})
        *_, last = _steps(vars(copied)[name])
        last.register_forward_hook(lambda _, __, output: made.extend(_ranges(output)))
        loaded = _ranges(loader.collate_fn([copied[0]] * 2))
        return any(torch.allclose(one, other, rtol=0.01) for one in made for other in loaded)
    return False


def _ranges(data: Any) -> list[Tensor]:
    images = (one for one in tree_leaves(data) if isinstance(one, Tensor) and one.ndim > 2)
    return [torch.stack(torch.aminmax(one.float())) for one in images if one.is_floating_point()]


def _is(step: Any, *names: str) -> bool:
    return type(step).__name__ in names and type(step).__module__.startswith(("torchvision.", "torch."))


def _steps(transform: Any) -> Iterator[Any]:
    if _is(transform, "Compose", "Sequential"):
        for step in getattr(transform, "transforms", transform):
            yield from _steps(step)
    elif not _is(transform, *_KEEP_VALUES):
        yield transform
