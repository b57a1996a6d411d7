"""One traced step, with what the batch and the user say about it, and the errors of reading it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_xai.model.inputs import as_tensor
from lightning_xai.step.capture.graph import Trace, Value
from lightning_xai.step.capture.operations import BRANCHES, EXITS
from lightning_xai.step.capture.path import Path
from lightning_xai.tasks.classification.scores import Outputs

FORWARD = "Recorder(forward=lambda module, inputs: ...) with all that the step does to get its predictions"
REMEDY = f"Return them from the step as {{'logits': ...}}, or pass {FORWARD}."


class NoPredictions(ValueError):
    """A step shows no predictions, as one that only collects features."""


class SkippedBatch(Exception):
    """A step has looked at its batch and left it out, as one does where no sample has a label."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size


class UnsupportedTask(ValueError):
    """A step is not about predictions of the batch's labels, as that of a generative model is not."""


@dataclass(frozen=True)
class Options:
    """The Recorder's arguments that say how to read a step. `Recorder` documents each."""

    task: str | None = None
    outputs: Outputs | None = None
    threshold: tuple[float, ...] | None = None
    ignore_index: int | None = None
    multilabel: bool = False
    class_count: int = 0
    picks_labels: bool = False
    has_forward: bool = False


@dataclass(frozen=True)
class TracedStep:
    """All that the finder works from.

    Attributes:
        root: The user's module.
        size: The batch's number of samples, as far as it shows before the labels are known.
        inputs: The batch's inputs, if a selector or a usual name shows which they are.
        labels: Likewise its labels.
        read_labels: Returns the batch's labels in any form, or raises to say that it is unclear where they
            are. It is None for samples without labels.
        returned: The value that the step has returned under the name `logits`.
        rerun: Returns a context in which the model may be called again, or is None for a sharded model.
        known: What earlier batches of this loader have shown, so that no check runs twice.
    """

    trace: Trace
    root: nn.Module
    options: Options
    size: int
    inputs: Value | None
    labels: Value | None
    read_labels: Callable[[], Any] | None
    returned: Value | None
    rerun: Callable[[], Any] | None
    known: dict[Any, Any]

    def content(self, value: Value) -> Tensor:
        """Return a value's tensor. One that was too large to keep is computed again from those that were."""
        if not value.is_at_hand:
            sources = [own for own in value.ancestors(lambda own: own.is_at_hand) if own.is_at_hand]
            value.kept = self.replay(value, {source: source.tensor for source in sources})
        tensor = value.tensor
        return as_tensor(tensor.as_subclass(Tensor) if isinstance(tensor, Tensor) else tensor)

    def replay(self, value: Value, given: dict[Value, Any]) -> Any:
        """Compute a value again from the given contents of earlier ones, which are left unchanged."""
        copies = [own.clone() if isinstance(own, Tensor) else own for own in given.values()]
        return Path(value, list(given), self.root).run(self.root, copies)

    def descendants(self, value: Value) -> Iterator[Value]:
        """Yield a value and all that is computed from it outside modules."""
        seen, waiting = {value}, [value]
        while waiting:
            yield (current := waiting.pop())
            for node in self.trace.users.get(current, ()):
                waiting += (new := [] if node.is_module else [own for own in node.outputs if own not in seen])
                seen.update(new)

    def outlives(self, value: Value) -> bool:
        """Tell whether the step has stored or returned a value, or has taken its content out of torch."""
        if any(user.function in EXITS - BRANCHES for user in self.trace.users.get(value, ())):
            return True
        if value.is_field:
            return value in self.trace.stored
        return (tensor := value.alive()) is not None and self.trace.find(tensor) is value
