"""The function that has given a step's predictions, for the callbacks that call the model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_xai.model.capture.graph import BRANCHES, EXITS, Node, Trace, Value
from lightning_xai.model.capture.path import LeftThePath, Path
from lightning_xai.model.capture.replay import Replay, Route, first_faithful
from lightning_xai.model.forward import Forward, call_forward
from lightning_xai.model.inputs import Layout, kind_of, take
from lightning_xai.model.predictor import Predictor
from lightning_xai.tasks.base import Task, TaskModel
from lightning_xai.tasks.classification.hints import FORWARD
from lightning_xai.tasks.classification.scores import class_scores

_REMEMBERED_ROUTES = 16


def forward_route(forward: Forward, root: nn.Module, inputs: Any) -> Tensor:
    """The route along the user's `forward`."""
    return class_scores(call_forward(forward, root, inputs), len(inputs))


def _refusal(error: ValueError) -> ValueError:
    return ValueError(
        f"Cannot ask the model about other inputs, because {error}. Pass {FORWARD}, as a function of each "
        "sample alone. The callbacks that only read predictions need nothing."
    )


@dataclass(frozen=True)
class _Checked:
    """A route that has been checked, and that names the remedy where later inputs leave its path."""

    route: Route

    def __call__(self, root: nn.Module, *arguments: Any) -> Tensor:
        try:
            return self.route(root, *arguments)
        except LeftThePath as error:
            raise _refusal(error) from error


def _direct_route(root: nn.Module, inputs: Any) -> Tensor:
    return class_scores(root(inputs), len(inputs))


@dataclass(frozen=True)
class ScoresPath:
    """How a step has come from its inputs to its scores.

    Attributes:
        value: Those scores in the trace.
        arrange: Gives their tensor a row per sample.
        count: How many rows that has.
        start: The inputs in the trace, or None if the scores are not computed from them in torch.
        extras: The other fields on the way that have a row per sample.
        shared: Those that have not.
        exits: The calls on the way at which Python has read something of the inputs.
        size: How many rows the batch has.
    """

    value: Value
    arrange: Callable[[Any], Tensor]
    count: int
    start: Value | None
    extras: Sequence[Value]
    shared: Sequence[Value]
    exits: Sequence[Node]
    size: int

    @staticmethod
    def of(
        trace: Trace,
        scores: Value,
        arrange: Callable[[Any], Tensor],
        count: int,
        decisions: Sequence[float],
        inputs: Value | None,
        label_fields: frozenset[Value],
        size: int,
    ) -> "ScoresPath":
        """Read it off a trace. `decisions` are the places in it at which the step has decided on them."""
        key = inputs and inputs.key
        start = next((value for value in scores.ancestors() if value.key == key), None)
        made = -1 if scores.node is None else scores.node.order
        decided = max([made, *decisions[:1]])
        # A branch can choose among scores that are there already. A number must come before them to be in
        # them.
        exits = [
            node
            for node in trace.nodes
            if node.function in EXITS
            and start
            and node.order < (decided if node.function in BRANCHES else made)
            if any(
                start.fields <= one.fields and one.fields & label_fields <= scores.fields
                for one in node.operands
            )
        ]
        ends = [scores, *(operand for node in exits for operand in node.operands)]
        reached = {value for end in ends for value in end.ancestors(lambda value: value is start)}
        fields = [value for value in trace.fields if value in reached and value is not start]
        extras = [value for value in fields if value.shape[:1] == (size,)]
        return ScoresPath(
            scores,
            arrange,
            count,
            start,
            extras,
            [value for value in fields if value not in extras],
            exits,
            size,
        )

    @property
    def key(self) -> int:
        """Equal for steps that compute the same function of a sample."""
        exits = [(node.operands[0].key, repr(node.result)) for node in self.exits]
        return hash(
            (self.value.key, self.start and self.start.key, *exits, *(id(one.content) for one in self.shared))
        )

    def replay(self, root: nn.Module) -> Replay:
        """Return the route along it."""
        assert self.start is not None
        arguments = [self.start, *self.extras]
        return Replay(
            Path(self.value, arguments, root, self.exits),
            [value.device for value in arguments],
            self.arrange,
            self.count,
        )


class StepModels:
    """Makes these functions, and checks each once in a pass."""

    def __init__(
        self, root: nn.Module, forward: Forward | None, precision: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._root, self._forward = root, forward
        self.base = Predictor(_direct_route, root, precision)
        self._routes: dict[int, Route] = {}

    def model(
        self,
        scores_path: ScoresPath | None,
        inputs: Any,
        layout: Layout,
        rows: Any,
        scores: Tensor,
        task: Task,
    ) -> TaskModel:
        """Return the function for some `rows` of a batch, which have these `inputs` and `scores`."""
        along = (
            scores_path
            if self._forward is None and scores_path is not None and scores_path.start is not None
            else None
        )
        extras = tuple(take(value.content, rows) for value in along.extras) if along else ()
        base, key = replace(self.base, extras=extras, layout=layout), along.key if along else 0
        return self.checked(key, partial(self._route, along, base, inputs, scores), base, task)

    def checked(self, key: int, find: Callable[[], Route], base: Predictor, task: Task) -> TaskModel:
        """Return the function along a route. `find` checks it once, and raises a clause that says why not."""
        if key not in self._routes:
            try:
                route = find()
            except ValueError as error:
                raise _refusal(error) from error
            self._routes = dict([*self._routes.items(), (key, route)][-_REMEMBERED_ROUTES:])
        shared: dict[str, Any] = vars(base) | {"call": partial(_Checked(self._routes[key]), self._root)}
        return TaskModel(**shared, task=task)

    def _route(self, scores_path: ScoresPath | None, base: Predictor, inputs: Any, scores: Tensor) -> Route:
        if kind_of(inputs) == "other":
            raise ValueError("its inputs are neither one tensor with a row per sample nor a list of texts")
        if self._forward is not None:
            return first_faithful([partial(forward_route, self._forward)], base, inputs, scores)
        if scores_path is None:
            try:
                return first_faithful([_direct_route], base, inputs, scores)
            except ValueError as error:
                raise ValueError("the step's way from the inputs to the logits leaves torch") from error
        replay = scores_path.replay(self._root)
        links = [value.name for value in scores_path.shared if value.shape and not value.floating]
        if links or (replay.path.picks_rows and replay.size != scores_path.size):
            by = f", through {' and '.join(map(repr, links))}" if links else ""
            raise ValueError(f"a sample's prediction depends on the other samples of its batch{by}")
        return first_faithful(replay.variants(), base, inputs, scores, replay.path.half_precision)
