"""Faster convolutions on a CPU: weights in channels-last order, with the batch norm behind them folded in.

The model itself is not touched. While it runs, calls of `conv2d` are handed other weights.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from lightning_xai.model.compat import tree_leaves, version

_NORM_ARGUMENTS = ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


class ConvolutionSurvey(TorchFunctionMode):
    """Watches one forward pass for convolutions whose output goes to a batch norm and nowhere else."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}  # output, weight, bias
        self._norms: dict[int, dict[str, Any]] = {}
        self._uses: Counter[int] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # not just a look at the shape
            self._uses.update(
                map(id, filter(lambda leaf: id(leaf) in self._calls, tree_leaves((args, kwargs))))
            )
        if func is F.conv2d and len(args) > 2 and type(args[1]) is nn.Parameter:
            self._calls[id(result)] = (result, *args[1:3])
        elif func is F.batch_norm and id(args[0]) in self._calls:
            self._norms[id(args[0])] = dict(zip(_NORM_ARGUMENTS, args[1:], strict=False)) | kwargs
        return result

    def folding(self) -> "Folding | None":
        """Return the weights to use, or None if the model is not convolutional."""
        times = Counter(id(weight) for _, weight, _ in self._calls.values())
        weights: dict[int, tuple[Tensor, int, Tensor, Tensor | None]] = {}
        for key, (_, weight, bias) in self._calls.items():
            norm, new = self._norms.get(key), (weight, bias)
            folds = norm is not None and not norm["training"] and self._uses[key] == times[id(weight)] == 1
            if norm is not None and folds:
                statistics = (norm[name] for name in ("running_mean", "running_var", "eps", "weight", "bias"))
                new = fuse_conv_bn_weights(weight, bias, *statistics)
            faster = nn.Parameter(new[0].detach().contiguous(memory_format=torch.channels_last), False)
            weights[id(weight)] = (
                weight,
                version(weight),
                faster,
                new[1].detach() if folds and new[1] is not None else None,
            )
        return Folding(weights) if len(weights) > 1 else None


class Folding:
    """By the identity of a weight: it, its version, its replacement, and the bias if a norm is folded in."""

    def __init__(self, weights: dict[int, tuple[Tensor, int, Tensor, Tensor | None]]) -> None:
        self._weights = weights

    def is_current(self) -> bool:
        """Tell whether no weight has been changed since."""
        return all(version(weight) == seen for weight, seen, _, _ in self._weights.values())

    def __call__(self) -> TorchFunctionMode:
        """Return the context in which the model runs with these weights."""
        return _Folded(self._weights)


class _Folded(TorchFunctionMode):
    def __init__(self, weights: dict[int, Any]) -> None:
        super().__init__()
        self._weights, self._normed = weights, set[int]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and len(args) > 2 and id(args[1]) in self._weights:
            *_, weight, bias = self._weights[id(args[1])]
            result = func(args[0], weight, args[2] if bias is None else bias, *args[3:], **kwargs)
            if bias is not None:
                self._normed.add(id(result))
            return result
        if func is F.batch_norm and id(args[0]) in self._normed:
            self._normed.remove(id(args[0]))
            return args[0]
        if func is Tensor.view and args[0].ndim == 4 and not args[0].is_contiguous():
            func = Tensor.reshape  # as in `x.view(len(x), -1)`, which channels-last order does not allow
        return func(*args, **kwargs)
