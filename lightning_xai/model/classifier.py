"""The one way in which every method calls a user's model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.model.isolation import untouched
from lightning_xai.model.outputs import (
    Outputs,
    as_tasks,
    class_scores,
    log_probabilities,
    logits_from_probabilities,
    predict,
)
from lightning_xai.model.squashing import SquashWatch, are_probabilities
from lightning_xai.records.names import check_choice

Model = Callable[..., Any]


@dataclass(frozen=True)
class Classifier:
    """A function from a batch of inputs to (N, K) logits in at least float32.

    Attributes:
        call: The user's model or function.
        module: The module that holds its layers and state, where that is known.
        outputs: What `call` returns.
        precision: Makes the context to call it in, such as autocast.
        extras: Further arguments of `call` with a row per sample, such as an attention mask. One row serves
            any batch; several rows serve a batch of that many.
        column: For a multilabel model, the one output to read, as a binary model's logit.
        faster: Makes a context in which it gives the same results in less time.
        memo: What has been learned about it. It lives for one call of a function, or for one pass.
        tunable: Whether to look for a faster way at all.
    """

    call: Model
    module: nn.Module | None = None
    outputs: Outputs = "logits"
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    extras: tuple[Any, ...] = ()
    column: int | None = None
    faster: Callable[[], AbstractContextManager[Any]] = nullcontext
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    tunable: bool = True
    _observing: list[bool] = field(default_factory=list, repr=False)

    @staticmethod
    def of(model: Model, outputs: Outputs = "logits") -> "Classifier":
        """Wrap a module, a bound method or any callable."""
        if isinstance(model, Classifier):
            return model
        check_choice("outputs", outputs, ("logits", "probabilities"))
        if not callable(model):
            raise TypeError(
                f"`model` must be a module or a function, got {type(model).__name__}. "
                "For a scikit-learn estimator pass its `predict_proba`, with outputs='probabilities'."
            )
        owner = getattr(model, "__self__", model)
        return Classifier(model, owner if isinstance(owner, nn.Module) else None, outputs)

    @property
    def weight(self) -> Tensor | None:
        """A float parameter that shows the model's device and dtype."""
        parameters = () if self.module is None else self.module.parameters()
        return next((parameter for parameter in parameters if parameter.is_floating_point()), None)

    @contextmanager
    def observed(self) -> Iterator[None]:
        """The context for all calls: see `untouched`. Entering it again costs nothing."""
        with nullcontext() if self._observing else untouched(self.module):
            self._observing.append(True)
            try:
                yield
            finally:
                self._observing.pop()

    def place(self, inputs: Any) -> Tensor:
        """Return a tensor or array as a tensor on the model's device."""
        try:
            tensor = inputs.detach() if isinstance(inputs, Tensor) else torch.tensor(inputs.copy())
        except (AttributeError, TypeError, ValueError) as error:
            raise TypeError(f"`inputs` must be a numeric tensor or array, got {type(inputs)}.") from error
        if tensor.ndim < 2 or len(tensor) == 0:
            raise ValueError(
                f"`inputs` must be a batch of at least one sample, got shape {tuple(tensor.shape)}. "
                "For one sample, pass inputs[None]."
            )
        return tensor if (weight := self.weight) is None else tensor.to(weight.device)

    def scores(self, inputs: Any) -> Tensor:
        """Return what the model returns for `inputs`, unwrapped. The model may overwrite `inputs`."""
        if isinstance(inputs, Tensor) and (weight := self.weight) is not None:
            inputs = inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else inputs.dtype)
        extras = [_for_batch(extra, inputs) for extra in self.extras]
        with self.precision(), self.faster():
            return class_scores(self.call(inputs, *extras), len(inputs))

    def __call__(self, inputs: Any) -> Tensor:
        if self.outputs == "logits":
            logits = self.scores(inputs)
        else:
            with SquashWatch() as watch:
                probabilities = as_tasks(self.scores(inputs), self.column is not None)
            exact = watch.logits_behind(probabilities)
            logits = (logits_from_probabilities(probabilities) if exact is None else exact).reshape(
                len(inputs), -1
            )
        return logits if self.column is None else logits[:, self.column, None]

    def probabilities(self, inputs: Any) -> Tensor:
        """Return (N, classes) probabilities. Those that the model gives itself are taken as they are."""
        if self.outputs == "logits" or self.column is not None:
            return log_probabilities(self(inputs)).exp()
        scores = self.scores(inputs)
        return torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores

    def predictions(self, inputs: Any) -> Tensor:
        """Return the predicted classes."""
        return predict(self(inputs) if self.outputs == "logits" else self.probabilities(inputs))

    def rows(self, rows: Any) -> "Classifier":
        """Return the classifier for some rows of the batch that `extras` belong to."""
        if not self.extras or len(self.extras[0]) == 1:
            return self
        return replace(self, extras=tuple(take(extra, rows) for extra in self.extras))

    def detect_outputs(self, inputs: Any) -> "Classifier":
        """Return a classifier that gives logits even if the model returns probabilities."""

        def scores() -> Tensor:
            return as_tasks(self.rows(slice(2)).scores(take(inputs, slice(2))), self.column is not None)

        return replace(self, outputs="probabilities") if are_probabilities(scores(), scores) else self


def take(batch: Any, rows: Any) -> Any:
    """Return a copy of some rows (a slice or indices) of a tensor, an array, a DataFrame or a list."""
    if isinstance(batch, Tensor):
        return batch[rows].clone()
    if hasattr(batch, "copy") and hasattr(batch, "shape"):
        return getattr(batch, "iloc", batch)[rows].copy()
    return list(batch[rows]) if isinstance(rows, slice) else [batch[row] for row in rows]


def _for_batch(extra: Any, inputs: Any) -> Any:
    extra = take(extra, [0] * len(inputs) if len(extra) == 1 else slice(None))
    return extra.to(inputs.device) if isinstance(extra, Tensor) and isinstance(inputs, Tensor) else extra
