"""The weights in a checkpoint."""

import os

import torch
from fsspec.core import url_to_fs
from torch import Tensor, nn

from lightning_xai.model.compat import uncompiled_name


def read_weights(source: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Return the state dict of a Lightning checkpoint, or one that was saved alone. Nothing is unpickled."""
    system, path = url_to_fs(os.fspath(source))
    if not system.exists(path):
        raise FileNotFoundError(
            f"There is no checkpoint {str(source)!r}. Pass a file, such as `best_model_path`."
        )
    with system.open(path) as file:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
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
