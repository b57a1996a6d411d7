"""The weights in a checkpoint."""

import os
import pickle
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor, nn

from lightning_xai.model.compat import uncompiled_name

_TENSOR_BUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class _Ignored(dict[Any, Any]):
    """Takes the place of any class or function in a pickle, and discards what it is given."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __call__(self, *arguments: object) -> "_Ignored":
        return self

    __setstate__ = append = extend = add = __call__


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and imports nothing that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return getattr(torch._utils, name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Ignored


_TENSORS_ONLY = SimpleNamespace(
    __name__="pickle",
    Unpickler=_TensorUnpickler,
    load=lambda file, **options: _TensorUnpickler(file, **options).load(),
)


def read_checkpoint(source: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a checkpoint's tensors and plain data, with a placeholder for each object. No code is run."""
    system, path = url_to_fs(os.fspath(source))
    if not system.exists(path):
        raise FileNotFoundError(
            f"There is no checkpoint {str(source)!r}. Pass a file, such as `best_model_path`."
        )
    with system.open(path) as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # it also holds objects, such as a Path among its hyperparameters
            file.seek(0)
            checkpoint = torch.load(file, "cpu", pickle_module=_TENSORS_ONLY, weights_only=False)
    if isinstance(checkpoint, _Ignored) or isinstance(checkpoint.get("state_dict"), _Ignored):
        raise ValueError(
            f"{str(source)!r} holds a pickled object, whose code we do not run. Save its `state_dict()`."
        )
    return dict(checkpoint)


def read_weights(source: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Return the state dict of a Lightning checkpoint, or one that was saved alone."""
    checkpoint = read_checkpoint(source)
    return dict(checkpoint.get("state_dict", checkpoint))


def fitted_weights(weights: dict[str, Tensor], model: nn.Module, title: str, how: str) -> dict[str, Tensor]:
    """Match weights to a model, which may be a bare network that was saved inside a LightningModule."""
    own, weights = model.state_dict(), {uncompiled_name(name): value for name, value in weights.items()}
    plain = {name: uncompiled_name(name) for name, value in own.items() if isinstance(value, Tensor)}
    prefixes = ["", *sorted({f"{name.partition('.')[0]}." for name in weights})]
    fitting = [
        prefix
        for prefix in prefixes
        if all(getattr(weights.get(prefix + plain[name]), "shape", None) == own[name].shape for name in plain)
    ]
    if not fitting or (len(fitting) > 1 and fitting[0]):
        raise ValueError(
            f"{title[0].upper()}{title[1:]} does not hold exactly one set of weights that fits this model. "
            f"Load it into its own class, and pass that model {how}."
        )
    with torch.inference_mode(False):
        return {name: weights[fitting[0] + plain[name]].to(own[name], copy=True) for name in plain}
