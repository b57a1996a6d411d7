"""What a map is to explain, as people say it: a word, a class name, two classes, or a function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_xai.records.names import suggest
from lightning_xai.tasks.base import Score, Task, TaskModel


class _OwnScore:
    """Stands in for a task, and explains a function of the model's outputs."""

    def __init__(self, model: TaskModel, function: Callable[[Tensor], Tensor]) -> None:
        self._model, self._function = model, function

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_model"].task, name) if vars(self) else object.__getattribute__(self, name)

    def target(self, given: Tensor | None, outputs: Tensor) -> Tensor:
        return torch.full((len(outputs),), -1, device=outputs.device)

    def target_name(self, target: Tensor, class_names: Sequence[str] | None) -> str:
        return "your score"

    def score(self, outputs: Tensor, target: Tensor, score: Score = "logit") -> Tensor:
        if self._model.returns_probabilities and not self._model.task.graded:
            outputs = outputs.sigmoid() if outputs.shape[1] == 1 else outputs.softmax(1)
        scores = self._function(outputs)
        if not isinstance(scores, Tensor) or scores.shape not in ((len(outputs),), (len(outputs), 1)):
            raise ValueError(
                f"A function as `target` must return a tensor with a score for each of the {len(outputs)} "
                f"rows that it is given, got {getattr(scores, 'shape', type(scores).__name__)}."
            )
        return scores.reshape(-1)


def with_target(
    model: TaskModel, target: Any, class_names: Sequence[str] | None = None
) -> tuple[TaskModel, Any]:
    """Return a model, and the user's `target` in a form that its task reads."""
    if callable(target):
        return replace(model, task=cast(Task, _OwnScore(model, target))), None
    if not isinstance(target, str):
        return model, target
    if target == "prediction":
        return model, None
    if target in ("label", "contrast"):
        remedy = "the labels themselves" if target == "label" else "Versus(predictions, labels)"
        raise ValueError(f"target={target!r} needs the labels, which only a callback has. Pass {remedy}.")
    names = list(model_names(model.module) or () if class_names is None else map(str, class_names))
    if names.count(target) != 1:
        hint = suggest(target, names) if names else "No class has a name here: pass the index."
        raise ValueError(f"`target` must name exactly one class, got {target!r}. {hint}")
    return model, names.index(target)


def model_names(module: nn.Module | None) -> list[str] | None:
    """Return the names in a Hugging Face model's `config.id2label`, unless they are its stand-ins."""
    for part in () if module is None else module.modules():
        names = getattr(vars(part).get("config"), "id2label", None)
        if isinstance(names, dict) and set(names) == set(range(len(names))) and names.get(0) != "LABEL_0":
            return [str(names[index]) for index in range(len(names))]
    return None
