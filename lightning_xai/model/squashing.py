"""Models that end in a softmax or a sigmoid: recognising them, and reading the logits behind it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_xai.model.outputs import widen

_SQUASHES = {"softmax": False, "special_softmax": False, "sigmoid": True, "special_expit": True}


class SquashWatch(TorchFunctionMode):
    """Remembers the last softmax or sigmoid that ran inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, Tensor, bool] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (name := getattr(func, "__name__", "")) in _SQUASHES:
            self._last = (args[0], result, _SQUASHES[name])
        return result

    def logits_behind(self, scores: Tensor) -> Tensor | None:
        """Return the logits of which `scores` are the softmax or the single sigmoid, or None."""
        if self._last is None:
            return None
        before, after, is_sigmoid = self._last
        if is_sigmoid != (scores.shape[1] == 1) or after.numel() != scores.numel():
            return None
        if not torch.equal(after.reshape(scores.shape).to(scores), scores):
            return None
        return widen(before).reshape(scores.shape)


def may_be_probabilities(scores: Tensor) -> bool:
    """Tell whether all scores lie in [0, 1] and, with several columns, each row sums to 1."""
    if not bool(((scores >= 0) & (scores <= 1)).all()):
        return False
    return scores.shape[1] == 1 or bool(((scores.sum(1) - 1).abs() < 0.01).all())


def are_probabilities(scores: Tensor, rerun: Callable[[], Tensor | None]) -> bool:
    """Tell whether a model's scores are probabilities.

    Args:
        scores: The scores of a batch.
        rerun: Runs the model again. One column in [0, 1] may be small logits, so only this can settle it.
    """
    if not may_be_probabilities(scores):
        return False
    if scores.shape[1] > 1 and not bool(((scores == 0) | (scores == 1)).all()):
        return True
    with SquashWatch() as watch:
        again = rerun()
    return again is not None and watch.logits_behind(again) is not None
