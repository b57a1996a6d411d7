"""What is known of a step's predictions before its trace is read, and the remedies where that fails."""

from dataclasses import dataclass
from typing import Any

from lightning_xai.model.capture.graph import Value
from lightning_xai.tasks.classification.tracks import Scores

FORWARD = "Recorder(forward=lambda module, inputs: ...) with all that the step does to get its logits"
REMEDY = f"Return the logits from the step as {{'logits': logits}}, or pass {FORWARD}."


class NothingJudged(ValueError):
    """A step shows no predictions, as one that only collects features."""


@dataclass(frozen=True)
class Hints:
    """What the user and the batch say of the predictions to look for.

    Attributes:
        inputs: The batch's inputs, if it is clear which they are.
        labels: Likewise its labels.
        given_labels: These as the user's `labels=` has picked them, or None if there is no such argument.
        count: The batch's number of samples, or None.
        returned: The logits that the step has returned.
        multilabel: Whether the model is a multilabel one.
        has_threshold: Whether the user has given the threshold.
    """

    inputs: Value | None
    labels: Value | None
    given_labels: Any
    count: int | None
    returned: Scores | None
    multilabel: bool
    has_threshold: bool
