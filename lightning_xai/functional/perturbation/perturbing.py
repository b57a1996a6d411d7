"""Applying a user's condition: in pixel units, with what it asks for, and with the same draws every time."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from lightning_xai.functional.perturbation.geometry import find_sources
from lightning_xai.model.devices import moved
from lightning_xai.model.inputs import kind_of
from lightning_xai.model.isolation import RandomState, reseed
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.columns import hash_text, id_keys, scramble
from lightning_xai.tasks.base import Task

Condition = Callable[..., Any]
_OFFERED = ("labels", "attributes", "regions", "ids", "bounds")


@dataclass(frozen=True)
class ConditionBatch:
    """A batch, with all that a condition may ask for."""

    inputs: Tensor
    labels: Tensor
    ids: pa.Array
    attributes: Mapping[str, pa.Array] = field(default_factory=dict)
    regions: Mapping[str, Tensor] = field(default_factory=dict)


def requests(name: str, condition: Condition) -> list[str]:
    """Return what a condition asks for beside the pixels, by the names of its parameters."""
    if not callable(condition) or isinstance(condition, type):
        raise TypeError(
            f"Condition {name!r} must be a function or an object such as Blur(1.0), got {condition!r}."
        )
    try:
        signature = inspect.signature(condition.forward if isinstance(condition, nn.Module) else condition)
    except ValueError:  # built into torch
        return []
    further = list(signature.parameters.values())[1:]
    for parameter in further:
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not variadic and parameter.name not in _OFFERED:
            raise TypeError(
                f"Condition {name!r} needs an argument {parameter.name!r}. After the pixels, a condition can "
                f"ask for {', '.join(_OFFERED)}, by naming a parameter so."
            )
    return [parameter.name for parameter in further if parameter.name in _OFFERED]


def perturb(name: str, condition: Condition, samples: ConditionBatch, space: PixelSpace, seed: int) -> Tensor:
    """Return the changed inputs. Call it inside `private_randomness`.

    A condition that draws random numbers is applied to each sample alone, seeded by its id, so that neither
    the batch size nor the order matters. One that mixes the samples of a batch needs them together.
    """
    asked, condition = requests(name, condition), _beside(condition, samples.inputs)
    seeds = scramble(id_keys(samples.ids), hash_text(f"{seed}/{name}")).tolist()
    numeric = kind_of(samples.inputs) != "integers"
    pixels = space.to_pixels(samples.inputs) if numeric else samples.inputs

    def apply(rows: slice) -> Tensor:
        arguments = {request: _answer(request, samples, space, rows) for request in asked}
        changed = condition(pixels[rows].clone(), **arguments)
        if not isinstance(changed, Tensor | np.ndarray) or changed.shape[:1] != pixels[rows].shape[:1]:
            got = f"shape {tuple(changed.shape)}" if hasattr(changed, "shape") else type(changed).__name__
            raise ValueError(
                f"Condition {name!r} must return the changed batch, as a tensor with a row per sample; for "
                f"shape {tuple(pixels[rows].shape)} it returned {got}."
            )
        return (changed if isinstance(changed, Tensor) else torch.tensor(changed.copy())).to(pixels)

    def alone(row: int) -> Tensor:
        reseed(seeds[row])
        return apply(slice(row, row + 1))

    reseed(seeds[0])
    state = RandomState()
    changed = apply(slice(None))
    if len(seeds) > 1 and state.was_used():
        apart = torch.cat([alone(row) for row in range(len(seeds))])
        mixes = apart.shape == pixels.shape and torch.allclose(apart, pixels, atol=1e-6)
        changed = changed if mixes and not _is_torchvision(condition) else apart
    if not numeric:
        return changed
    restored = space.to_inputs(changed)
    if not samples.inputs.is_floating_point():  # the model was validated on integers, and may rely on them
        kind = samples.inputs.dtype
        limits = (0, 1) if kind == torch.bool else (torch.iinfo(kind).min, torch.iinfo(kind).max)
        return restored.round().clamp(*limits).to(kind)
    # Undoing and redoing the normalisation rounds; what the condition left alone stays exactly as it was.
    return (
        torch.where(changed == pixels, samples.inputs, restored)
        if changed.shape == pixels.shape
        else restored
    )


def moved_labels(
    name: str, condition: Condition, samples: ConditionBatch, space: PixelSpace, seed: int, task: Task
) -> Tensor:
    """Return the labels of the changed inputs: masks and boxes go where their pixels go."""
    inputs = samples.inputs
    if (
        not task.has_places(samples.labels)
        or kind_of(inputs) not in ("images", "signals")
        or getattr(condition, "keeps_places", False)
    ):
        return samples.labels
    low, span = (space.low, space.high - space.low) if math.isfinite(space.high - space.low) else (0, 1)

    def change(pattern: Tensor) -> Tensor:
        grey = space.to_inputs((low + span * pattern).expand(inputs.shape))
        return (
            space.to_pixels(perturb(name, condition, replace(samples, inputs=grey), space, seed)).mean(1)
            - low
        ) / span

    moves = find_sources(name, change, inputs[0, 0])
    if task.displaced and any(sources is not None for sources in moves):
        raise ValueError(
            f"Condition {name!r} moves the pixels, and the labels cannot follow: they are cropped, or the "
            "step moves them. Give labels that cover the whole input as the batch has it, or leave the "
            "condition out."
        )
    found = zip(samples.labels.to(inputs.device), moves, strict=True)
    return torch.stack(
        [own if sources is None else task.moved(own, sources, inputs.shape[2:]) for own, sources in found]
    )


def _beside(condition: Condition, inputs: Tensor) -> Condition:
    """Return a condition with its weights on the device and in the type of the inputs.

    The user's object stays where it is.
    """
    own = (*condition.parameters(), *condition.buffers()) if isinstance(condition, nn.Module) else ()
    kind = inputs.dtype if inputs.is_floating_point() else torch.float32
    away = any(one.device != inputs.device or (one.is_floating_point() and one.dtype != kind) for one in own)
    return copy.deepcopy(condition).to(inputs.device, kind) if away else condition  # type: ignore[attr-defined]


def _is_torchvision(condition: Condition) -> bool:
    return type(condition).__module__.startswith("torchvision")


def _answer(request: str, samples: ConditionBatch, space: PixelSpace, rows: slice) -> Any:
    device = samples.inputs.device
    if request == "labels":
        return samples.labels[rows].to(device, copy=True)
    if request == "ids":
        return samples.ids[rows].to_pylist()
    if request == "regions":
        return {name: mask[rows].to(device, copy=True) for name, mask in samples.regions.items()}
    if request == "attributes":
        arrays = {name: np.array(column[rows]) for name, column in samples.attributes.items()}
        return {
            name: a if a.dtype == object else moved(torch.tensor(a), device) for name, a in arrays.items()
        }
    return space.low, space.high
