"""Bringing a regressor's outputs and labels back to their real units, for `Recorder(unscale=...)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.model.devices import constant
from lightning_xai.records.columns import to_numpy

Unscale = Callable[[Tensor], Any]


@dataclass(frozen=True)
class _Affine:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, values: Tensor) -> Tensor:
        mean, std = (constant(own, values.dtype, values.device) for own in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, values.shape[-1]}:
            raise ValueError(
                f"`unscale` must have one mean and std, or one for each of the {values.shape[-1]} outputs; "
                f"got {len(mean)} and {len(std)}."
            )
        return values * std + mean


def unscaler(given: Any) -> Unscale | None:
    """Return a function of tensors, from a function, a (mean, std) pair or a fitted scaler."""
    if given is None or (callable(given) and not hasattr(given, "inverse_transform")):
        return given  # type: ignore[no-any-return]
    if hasattr(given, "inverse_transform"):
        probes = np.outer([0, 1, -0.5], np.ones(getattr(given, "n_features_in_", 1)))
        mean, at_one, at_half = to_numpy(given.inverse_transform(probes))
        if not np.allclose(at_half, mean - 0.5 * (at_one - mean)):
            return _ThroughNumPy(given.inverse_transform)
        given = mean, at_one - mean
    try:
        mean, std = (tuple(to_numpy(side).astype(float).ravel().tolist()) for side in given)
    except (TypeError, ValueError):
        raise TypeError(
            f"`unscale` must be a (mean, std) pair, a fitted scaler or a function of a tensor, got {given!r}."
        ) from None
    if not np.isfinite([*mean, *std]).all() or 0 in std:
        raise ValueError(
            f"`unscale` needs a finite mean and a finite std other than 0, got {mean} and {std}."
        )
    return _Affine(mean, std)


@dataclass(frozen=True)
class _ThroughNumPy:
    """A scaler that is no straight line, such as a quantile transform. It has no gradient."""

    function: Callable[[np.ndarray], Any]

    def __call__(self, values: Tensor) -> Any:
        return self.function(to_numpy(values).reshape(-1, values.shape[-1]))


def unscaled(values: Tensor, unscale: Unscale | None) -> Tensor:
    """Return (samples, outputs) values in their real units."""
    if unscale is None:
        return values
    result = torch.as_tensor(unscale(values.clone()))
    if result.numel() != values.numel():
        raise ValueError(
            f"`unscale` must keep the shape {tuple(values.shape)} of its argument, got {tuple(result.shape)}."
        )
    return result.to(values).reshape(values.shape)
