"""The one reader of a classifier's outputs: where its scores are, and whether they are probabilities.

Logits have shape (N, K). K = 1 is a binary model, whose logit z stands for class 1 and -z for class 0.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_xai.model.inputs import widen

Outputs = Literal["logits", "probabilities"]
SOFTMAXES, SIGMOIDS = frozenset(("softmax", "special_softmax")), frozenset(("sigmoid", "special_expit"))
_LINEAR = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "matmul", "addmm", "bmm", "embedding")
_ONE_SIDED = (
    *("norm", "linalg_norm", "linalg_vector_norm", "cdist", "pairwise_distance", "mse_loss", "l1_loss"),
    *("abs", "square", "pow", "sqrt", "exp", "softplus"),
)


def find_scores(output: Any, rows: int) -> Any:
    """Return the item of a model's output that holds class scores, or None if there is none or any doubt."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    if hasattr(output, "iloc"):
        output = output.to_numpy()
    output = getattr(output, "logits", output)
    if isinstance(output, list) and len(output) == rows and _is_row(output[0]):
        output = np.array(output, dtype=float)
    if isinstance(output, Mapping | tuple | list):
        items = output.values() if isinstance(output, Mapping) else output
        found = [scores for item in items if (scores := find_scores(item, rows)) is not None]
        sizes = [np.prod(scores.shape) for scores in found]
        # (logits, features) is common, and so is (features, logits): only the first is safe to assume.
        return found[0] if found and sizes[0] == min(sizes) else None
    floats = output.is_floating_point() if isinstance(output, Tensor) else _is_float_array(output)
    if not floats or (rows == 1 and output.ndim <= 1):  # squeeze() on a batch of one
        return output if floats else None
    return output if output.shape[:1] == (rows,) and all(size == 1 for size in output.shape[2:]) else None


def _is_float_array(output: Any) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"


def _is_row(item: Any) -> bool:
    """Tell one sample's scores, in plain Python, from one of several outputs."""
    return isinstance(item, float) or (
        isinstance(item, list) and all(isinstance(x, int | float) for x in item)
    )


def class_scores(output: Any, rows: int) -> Tensor:
    """Return the (rows, K) class scores inside a model's output, in at least float32."""
    scores = find_scores(output, rows)
    if scores is None:
        got = f"{output.dtype} of shape {tuple(output.shape)}" if hasattr(output, "shape") else type(output)
        raise ValueError(
            f"The model must return float scores of shape ({rows}, classes) or ({rows},), alone, first in a "
            f"tuple or under the name 'logits'; got {got}. Wrap it in a function that returns them "
            "(in a Trainer: Recorder(forward=...)). If it is no classifier, say what it is with `task=`."
        )
    return widen(scores if isinstance(scores, Tensor) else torch.tensor(scores.copy())).reshape(rows, -1)


def logits_from_probabilities(probabilities: Tensor, each: bool = False) -> Tensor:
    """Return logits whose softmax gives `probabilities`; for one column or `each`, whose sigmoid does."""
    tiny = torch.finfo(probabilities.dtype).tiny
    logits = probabilities.clamp_min(tiny).log()
    return logits - (1 - probabilities).clamp_min(tiny).log() if each or logits.shape[1] == 1 else logits


def as_declared(scores: Tensor, outputs: Outputs) -> Outputs:
    """Return what scores are that the user has declared.

    A step may judge the log of a model's probabilities.
    """
    if outputs == "logits" or not bool(((scores < -1e-3) | (scores > 1.001)).any()):
        return outputs
    if scores.shape[1] > 1 and may_be_probabilities(scores.exp()):
        return "logits"
    raise ValueError(
        "outputs='probabilities' was given, but there are scores outside [0, 1]. Leave `outputs` out."
    )


def may_be_probabilities(scores: Tensor, each: bool = False) -> bool:
    """Tell whether all scores lie in [0, 1] and, where the columns compete, each row sums to 1."""
    fits = ((scores >= 0) & (scores <= 1)).all(1)
    if not each and scores.shape[1] > 1:
        fits &= (scores.sum(1) - 1).abs() < 0.01
    missing = scores.isnan().any(1)
    return bool((fits | missing).all() & ~missing.all())


class ScoreWatch(TorchFunctionMode):
    """Watches one call of a model for what its scores are.

    Attributes:
        left_torch: Whether a tensor became an array or a list on the way.
        is_one_sided: Whether a norm, a square or their like came after the last linear layer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.left_torch = self.is_one_sided = False
        self._last: tuple[Tensor, Tensor, bool] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if args and name in (*SOFTMAXES, *SIGMOIDS):
            self._last = (args[0], result, name in SIGMOIDS)
        self.left_torch |= name in ("numpy", "__array__", "tolist")
        is_layer = name.strip("_") in _LINEAR and any(isinstance(own, torch.nn.Parameter) for own in args)
        self.is_one_sided = name.strip("_") in _ONE_SIDED or (self.is_one_sided and not is_layer)
        return result

    def logits_behind(self, scores: Tensor, each: bool = False) -> Tensor | None:
        """Return the input of the softmax or the sigmoid that gave `scores`, or None if none did."""
        if self._last is None:
            return None
        before, after, is_sigmoid = self._last
        if is_sigmoid != (each or scores.shape[1] == 1) or after.numel() != scores.numel():
            return None
        if not torch.equal(after.reshape(scores.shape).to(scores).nan_to_num(), scores.nan_to_num()):
            return None
        return widen(before).reshape(scores.shape)

    def outputs(self, scores: Tensor, each: bool, in_torch: bool) -> Outputs:
        """Return what the scores of the watched call are.

        Args:
            scores: (N, K).
            each: Whether each column is a yes or no of its own.
            in_torch: Whether the model is known to compute with tensors, so that a sigmoid would show.

        Raises:
            ValueError: If only the user can know.
        """
        alone, in_torch = each or scores.shape[1] == 1, in_torch and not self.left_torch
        if not may_be_probabilities(scores, each):
            return "logits"
        if self.logits_behind(scores, each) is not None:
            return "probabilities"
        if alone and not in_torch:
            raise unknown_column()
        if alone:  # small logits, unless a sigmoid has run whose results were then averaged
            return "probabilities" if self._last is not None and self._is_last_step(scores) else "logits"
        return "logits" if in_torch and bool(((scores == 0) | (scores == 1)).all()) else "probabilities"

    def _is_last_step(self, scores: Tensor) -> bool:
        """Tell a sigmoid of a few scores from one inside the network, such as a gate or an activation."""
        assert self._last is not None
        _, after, is_sigmoid = self._last
        if is_sigmoid:
            return after.numel() == scores.numel()
        columns = after.reshape(len(scores), -1, 1) if after.ndim == 2 and len(after) == len(scores) else None
        return columns is not None and bool((columns == scores[:, None]).all(0).any())


def unknown_column() -> ValueError:
    """Return the refusal of a single column whose meaning nothing shows."""
    return ValueError(
        "The model gives one number per sample from outside torch, which could be a probability, a logit, a "
        "class or a quantity. Pass outputs='probabilities' or outputs='logits' (in a Trainer: to the "
        "Recorder). For classes, pass `predict_proba` and not `predict`. For a quantity, pass "
        "task='regression'."
    )
