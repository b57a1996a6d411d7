"""From whatever a model returns to logits, and from logits to predictions and scores.

Logits have shape (N, K). K = 1 is a binary model, whose logit z stands for class 1 and -z for class 0.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.records.columns import to_numpy
from lightning_xai.records.names import check_choice

Score = Literal["logit", "probability"]
Outputs = Literal["logits", "probabilities"]
NO_PREDICTION = -1


def find_scores(output: Any, rows: int) -> Tensor | None:
    """Return the (rows, K) class scores inside a model's output, or None if they are absent or ambiguous."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    output = getattr(output, "logits", output)
    if isinstance(output, list) and len(output) == rows and _is_row(output[0]):
        output = np.array(output, dtype=float)
    if isinstance(output, Mapping | tuple | list):
        items = output.values() if isinstance(output, Mapping) else output
        found = [scores for item in items if (scores := find_scores(item, rows)) is not None]
        # (logits, features) is common, and so is (features, logits): only the first is safe to assume.
        return found[0] if found and all(found[0].shape[1] <= other.shape[1] for other in found) else None
    if isinstance(output, np.ndarray) and output.dtype.kind == "f":
        output = torch.tensor(output)
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return None
    if rows == 1 and output.ndim <= 1:  # squeeze() on a batch of one
        return output.reshape(1, -1)
    if output.ndim == 0 or len(output) != rows or any(size != 1 for size in output.shape[2:]):
        return None
    return output.reshape(rows, -1)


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
            "(in a Trainer: Recorder(forward=...))."
        )
    return widen(scores)


def as_tasks(scores: Tensor, multilabel: bool) -> Tensor:
    """Return a row per choice that the model makes: a multilabel model makes one for each label."""
    return scores.reshape(-1, 1) if multilabel else scores


def widen(values: Tensor) -> Tensor:
    """Return `values` in float32, or in float64 if they have it."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def logits_from_probabilities(probabilities: Tensor) -> Tensor:
    """Return logits whose softmax, or sigmoid for one column, gives `probabilities`."""
    tiny = torch.finfo(probabilities.dtype).tiny
    logits = probabilities.clamp_min(tiny).log()
    return logits - (1 - probabilities).clamp_min(tiny).log() if logits.shape[1] == 1 else logits


def count_classes(logits: Tensor) -> int:
    """Return how many classes the logits choose from."""
    return max(logits.shape[1], 2)


def _per_class(logits: Tensor) -> Tensor:
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def log_probabilities(logits: Tensor) -> Tensor:
    """Return (N, classes) log-probabilities."""
    return _per_class(logits).log_softmax(1)


def predict(logits: Tensor) -> Tensor:
    """Return the predicted classes. A row with NaN gets `NO_PREDICTION`, which is never right."""
    return _per_class(logits).argmax(1).masked_fill(logits.isnan().any(1), NO_PREDICTION)


def target_score(logits: Tensor, target: Tensor, score: Score) -> Tensor:
    """Return each row's logit or probability of its target class."""
    check_choice("score", score, ("logit", "probability"))
    if score == "probability":
        return log_probabilities(logits).gather(1, target[:, None])[:, 0].exp()
    if logits.shape[1] == 1:
        return logits[:, 0] * (2 * target - 1)
    return logits.gather(1, target[:, None])[:, 0]


def margin_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return logsumexp(other logits) - (true logit), whose gradient points as the cross-entropy's does."""
    logits = _per_class(logits)
    others = logits.scatter(1, labels[:, None], -torch.inf)
    return others.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]


def as_classes(values: Any, name: str) -> Tensor:
    """Return class indices, given as integers, booleans, whole floats, a column or one-hot rows."""
    array = to_numpy(values)
    if array.dtype.kind == "O":
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"`{name}` must be class indices, got {array.reshape(-1)[:1].tolist()}. "
            "Map them to indices (in a Trainer: list them in Recorder(class_names=...))."
        )
    if array.ndim == 2 and array.shape[1] > 1:
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise ValueError(
                f"`{name}` must name one class per sample, got rows that are not one-hot. For soft labels, "
                "pass their argmax. For a multilabel model, pass Recorder(multilabel=True, class_names=...)."
            )
        array = array.argmax(1)
    if array.ndim > 1 and array.size != len(array):
        raise ValueError(f"`{name}` must name one class per sample, got shape {array.shape}.")
    array = array.reshape(-1)
    if array.dtype.kind == "f" and (broken := ~np.isfinite(array) | (array != array.round())).any():
        raise ValueError(f"`{name}` must be whole class indices, got {array[broken][0]}.")
    return torch.from_numpy(array.astype(np.int64))


def check_classes(classes: Tensor, count: int, name: str) -> None:
    """Raise `ValueError` unless every index is one of `count` classes."""
    outside = classes[(classes < 0) | (classes >= count)]
    if len(outside):
        raise ValueError(
            f"`{name}` must lie in 0..{count - 1}, as there are {count} classes; got {int(outside[0])}. "
            "Number the classes from 0, in the order of the model's outputs."
        )


def per_sample_classes(values: Any, count: int, name: str) -> Tensor:
    """Return a class for each of `count` samples, from one class for all or one each."""
    classes = as_classes(values, name)
    if to_numpy(values).ndim == 0:
        return classes.repeat(count)
    if len(classes) != count:
        raise ValueError(f"`{name}` must be one class or one per sample ({count}), got {len(classes)}.")
    return classes


def resolve_target(target: Tensor | None, logits: Tensor) -> Tensor:
    """Return the classes to explain, beside the logits: `target`, or else the predictions."""
    if target is None:
        return predict(logits.detach()).clamp_min(0)
    check_classes(target, count_classes(logits), "target")
    return target.to(logits.device, copy=True)
