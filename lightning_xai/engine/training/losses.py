"""What a training step has given to its loss, read from the autograd graph before the backward pass.

The graph holds the scores and the labels anyway, so the step need not be watched, and runs at full speed.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.model.compat import saved_for_backward as saved
from lightning_xai.records.ledger import IGNORED_LABEL

MIXED = -(2**20)  # stands for the label of a sample that has shares of several
_MOST_NODES = 500
_SOFTMAXES = ("LogSoftmaxBackward0", "SoftmaxBackward0")
_LAYERS = (
    "AddmmBackward0",
    "MmBackward0",
    "ConvolutionBackward0",
    "AccumulateGrad",
    "CompiledFunctionBackward",
)
_PASSING = (
    "Log",
    "Softmax",
    "Sigmoid",
    "ToCopy",
    "View",
    "Squeeze",
    "Reshape",
    "Clone",
    "Alias",
    "Clamp",
    "T",
)


@dataclass(frozen=True)
class Judged:
    """One loss of a classifier.

    Attributes:
        logits: (N, classes), up to a constant per row.
        labels: (N,): classes, `IGNORED_LABEL` or `MIXED`.
        source: The node of the graph that made the scores.
        hard: Whether the loss takes class indices, and not a distribution as in distillation.
    """

    logits: Tensor
    labels: Tensor
    source: Any = None
    hard: bool = True

    @property
    def embedding(self) -> Tensor | None:
        """What the last linear layer has read, if one made the scores and is being trained."""
        name = {"AddmmBackward0": "mat1", "MmBackward0": "self"}.get(_name(self.source))
        found = name and saved(self.source, name)
        return found.detach() if isinstance(found, Tensor) and len(found) == len(self.logits) else None

    @property
    def weight(self) -> Tensor | None:
        """The weight of that layer."""
        return getattr(_behind(self.source.next_functions[-1][0]), "variable", None) if self.source else None


def judged_by(loss: Tensor, count: int) -> Iterator[Judged]:
    """Yield the losses within a loss that judge `count` samples, the outermost first."""
    waiting, seen = deque([loss.grad_fn] if loss.grad_fn else []), set[Any]()
    while waiting and len(seen) < _MOST_NODES:
        node = waiting.popleft()
        if (found := _read(node, count)) is not None:
            yield found
        elif _name(node) not in _LAYERS and _name(node) not in _SOFTMAXES:
            waiting += (new := [one for one, _ in node.next_functions if one is not None and one not in seen])
            seen.update(new)


def of_scores(logits: Tensor, labels: Tensor, source: Any = None) -> Judged | None:
    """Return the record of (N, classes) or (N,) logits, with class indices or shares as labels."""
    logits, labels, count = logits.detach(), labels.detach(), len(logits)
    if logits.numel() == count == labels.numel():
        shares = labels.reshape(count).float()
        # Smoothing leaves two values, the same for all samples.
        plain = ((shares - 0.5).abs() - (shares - 0.5).abs().max()).abs() < 1e-3
        return Judged(
            F.pad(logits.reshape(count, 1), (1, 0)), (shares > 0.5).long().where(plain, MIXED), source
        )
    if logits.ndim == 2 and labels.numel() == count:
        return Judged(logits.clone(), labels.reshape(count).to(torch.long, copy=True), source)
    if logits.ndim == 2 and labels.shape == logits.shape:
        (largest, second), classes = (top := labels.float().topk(2)).values.unbind(1), top.indices[:, 0]
        rest = labels.amin(1)
        plain = (second - rest < 1e-3) & (largest > second)
        if labels.shape[1] == 2:
            plain &= (largest - largest.max()).abs() < 1e-3
        return Judged(logits.clone(), classes.where(plain, MIXED), source, hard=False)
    return None


def _name(node: Any) -> str:
    return type(node).__name__


def _behind(node: Any) -> Any:
    """Return the node before any squashing, casting and reshaping."""
    while (
        _name(node).removesuffix("Backward0").removesuffix("Backward1").replace("LogSoftmax", "Log")
        in _PASSING
    ):
        node = node.next_functions[0][0]
    return node


def _read(node: Any, count: int) -> Judged | None:
    name = _name(node)
    first = next((one for one, _ in node.next_functions if one is not None), None)
    scores = labels = None
    if name in ("NllLossBackward0", "MultiMarginLossBackward0"):
        scores, labels = saved(node, "self"), saved(node, "target")
        if (
            labels is not None
            and 0 <= (ignored := saved(node, "ignore_index") if "Nll" in name else -1) < 2**31
        ):
            labels = labels.masked_fill(labels == ignored, IGNORED_LABEL)
    elif name.startswith("BinaryCrossEntropy"):
        scores, labels = saved(node, "self"), saved(node, "target")
        if scores is None or scores.numel() != count:  # each of many labels is a task of its own
            return None
        scores = scores if "WithLogits" in name else scores.detach().logit(1e-7)
    elif _name(first) in _SOFTMAXES and name in ("GatherBackward0", "IndexBackward0", "MulBackward0"):
        scores = saved(first, "result")
        scores = scores if scores is None or "Log" in _name(first) else scores.detach().clamp_min(1e-30).log()
        if name != "MulBackward0":
            labels = saved(node, "index") if name == "GatherBackward0" else saved(node, "indices")[-1]
        elif sum(one is not None for one, _ in node.next_functions) == 1:
            labels = saved(node, "other" if node.next_functions[0][0] is first else "self")
    if scores is None or labels is None or scores.shape[:1] != (count,):
        return None
    return of_scores(scores, labels, _behind(first))
