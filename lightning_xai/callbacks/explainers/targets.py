"""What a callback's maps explain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_xai.engine.passes import Pass
from lightning_xai.functional.explanation import Target
from lightning_xai.records.names import check_count
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.task import Versus
from lightning_xai.tasks.targets import with_target

Wanted = int | str | Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class TargetChoice:
    """An explainer's `target`."""

    wanted: Wanted

    def __post_init__(self) -> None:
        if not (self.wanted is None or isinstance(self.wanted, str) or callable(self.wanted)):
            check_count("target", self.wanted, 0)

    def at(
        self, model: TaskModel, labels: Tensor, class_names: Sequence[str]
    ) -> tuple[TaskModel, Target | None]:
        """Return the model and the target with which a function explains samples of these labels."""
        if self.wanted == "contrast":
            if model.task.graded:
                raise ValueError(f"target='contrast' is for classification, and this is {model.task.name}.")
            return model, Versus(None, labels)
        if self.wanted in (None, "label"):
            return model, model.task.fixed_target(labels, None)
        model, index = with_target(model, self.wanted, class_names)
        return model, None if index is None else model.task.fixed_target(labels, index)

    def in_words(self, current: Pass) -> str:
        """Return it for a caption."""
        if callable(self.wanted):
            return "your score"
        if self.wanted is None or isinstance(self.wanted, str):
            words = {
                "prediction": "the prediction",
                "contrast": "the prediction against the label or the runner-up",
            }
            return (words | {"label": current.kind.explained if current.labelled else "the prediction"}).get(
                self.wanted or "label", f"class {self.wanted}"
            )
        return (
            f"output {self.wanted}"
            if current.task == "regression"
            else f"class {current.class_name(self.wanted)}"
        )
