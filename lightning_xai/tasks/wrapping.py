"""From a user's model, and the name of a task, to what the methods call."""

from torch import nn

from lightning_xai.model.predictor import Model
from lightning_xai.records.names import check_choice
from lightning_xai.tasks.base import Task, TaskModel, TaskName
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.task import Classification
from lightning_xai.tasks.detection.task import Detection
from lightning_xai.tasks.regression.task import Regression
from lightning_xai.tasks.segmentation.task import Segmentation

TASKS = ("classification", "regression", "segmentation", "detection")


def task_named(name: str, outputs: Outputs | None = None) -> Task:
    """Return a task for a model of which nothing else is known."""
    check_choice("task", name, TASKS)
    if outputs is not None:
        check_choice("outputs", outputs, ("logits", "probabilities"))
    return dict(
        zip(TASKS, (Classification(outputs), Regression(), Segmentation(outputs), Detection()), strict=True)
    )[name]


def task_model(model: Model, task: TaskName = "classification", outputs: Outputs | None = None) -> TaskModel:
    """Wrap a module, a bound method or any callable."""
    if isinstance(model, TaskModel):
        return model
    if not callable(model):
        raise TypeError(
            f"`model` must be a module or a function, got {type(model).__name__}. "
            "For a scikit-learn estimator pass its `predict_proba`, or for a regressor its `predict`."
        )
    owner = getattr(model, "__self__", model)
    return TaskModel(model, owner if isinstance(owner, nn.Module) else None, task=task_named(task, outputs))
