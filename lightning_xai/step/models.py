"""The function that has given a step's predictions, for the callbacks that call the model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_xai.model.forward import Forward, call_forward
from lightning_xai.model.inputs import Layout, kind_of, take
from lightning_xai.model.predictor import DETERMINISTIC, Predictor
from lightning_xai.step.capture.graph import Node, Value
from lightning_xai.step.capture.operations import BRANCHES, EXITS
from lightning_xai.step.capture.path import LeftThePath, Path
from lightning_xai.step.capture.replay import Replay, Route, first_faithful
from lightning_xai.step.detector_calls import DetectorCall, route_of
from lightning_xai.step.found import Found, Function
from lightning_xai.step.traced import FORWARD, TracedStep
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.scores import class_scores
from lightning_xai.tasks.detection.boxes import SCORE

_REMEMBERED_ROUTES = 16
_COMPARED_BOXES = 3  # the best of each image; rounding can reorder the weaker ones


@dataclass(frozen=True)
class Recipe:
    """How to ask the model about other inputs than the step did.

    Attributes:
        inputs: The batch's inputs as it held them.
        key: Equal for steps that compute the same function of a sample.
        extras: The further fields that the function reads, each with a row per sample.
        route: Given the model and the samples, returns a route that gives the recorded scores. It raises
            `ValueError`, with a clause that says why, if there is none.
    """

    inputs: Any
    key: int
    route: Callable[[Predictor, Any], Route]
    extras: Sequence[Value] = ()


def recipe_of(step: TracedStep, found: Found, inputs: Any, start: Value | None, scores: Tensor) -> Recipe:
    """Return the recipe along the step's own calls. `start` are its inputs in the trace."""
    if found.obstacle or found.function is None:
        return Recipe(inputs, hash(found.obstacle), partial(_refuse, found.obstacle))
    if isinstance(call := found.function, DetectorCall):
        route, images, extras = route_of(call.node, step, call.least_score)
        inputs = [image.content for image in images] if route.apart else images[0].content
        return Recipe(
            inputs, hash((call.node.name, call.least_score)), partial(_same_boxes, route, scores), extras
        )
    return _along_the_trace(step, found, found.function, inputs, start, scores)


def recipe_of_forward(forward: Forward, inputs: Any, scores: Tensor | None) -> Recipe:
    """Return the recipe along the user's `forward`. A classifier's must give its recorded `scores` again."""

    def route(base: Predictor, samples: Any) -> Route:
        if kind_of(samples) == "other" and not isinstance(samples[0], Tensor):
            return _refuse(_NO_ROWS)
        if scores is None:
            return partial(call_forward, forward)
        return first_faithful([partial(_forward_route, forward)], base, samples, scores)

    return Recipe(inputs, 0, route)


_NO_ROWS = "its inputs are neither one tensor with a row per sample nor a list of texts"


def _refuse(why: str, *_: Any) -> Route:
    raise ValueError(why)


def _forward_route(forward: Forward, root: nn.Module, inputs: Any) -> Tensor:
    return class_scores(call_forward(forward, root, inputs), len(inputs))


def _direct_route(root: nn.Module, inputs: Any) -> Tensor:
    return class_scores(root(inputs), len(inputs))


def _same_boxes(route: Route, recorded: Tensor, base: Predictor, samples: Any) -> Route:
    with base.observed():
        again = replace(base, call=partial(route, base.module))(take(samples, slice(None)))
    best = (boxes[:, :_COMPARED_BOXES, SCORE].clamp_min(0) for boxes in (again, recorded))
    return route if base.agree(*best) else _refuse("calling the detector again gives other boxes")


def _along_the_trace(
    step: TracedStep, found: Found, function: Function, inputs: Any, start: Value | None, scores: Tensor
) -> Recipe:
    result = function.value
    start = next((value for value in result.ancestors() if start and value.key == start.key), None)
    exits = _exits(step, function, start, found.label_fields) if start else []
    ends = [result, *(operand for node in exits for operand in node.operands)]

    def reached(given: Sequence[Value | None]) -> list[Value]:
        values = {value for end in ends for value in end.ancestors(given.__contains__)}
        return [field for field in step.trace.fields if field in values and field not in given]

    # Where the step sorts or filters its batch first, the function starts at the rows that it has taken.
    selected = dict(function.selected) if start in function.selected else {}
    if any(field.shape[:1] == (found.size,) for field in reached(list(selected.values()))):
        selected = {}
    fields = [field for field in step.trace.fields if field in selected] + reached(
        [*selected.values()] if selected else [start]
    )
    extras = [field for field in fields if field.shape[:1] == (found.size,) and field is not start]
    shared = [field for field in fields if field not in extras and field is not start]
    asked = ((node.operands[0].key, repr(node.result)) for node in exits)
    key = hash((function.key, start and start.key, *asked, *(id(field.content) for field in shared)))

    def route(base: Predictor, samples: Any) -> Route:
        if kind_of(samples) == "other":
            return _refuse(_NO_ROWS)
        if start is None:
            try:
                return first_faithful([_direct_route], base, samples, scores)
            except ValueError as error:
                raise ValueError("the step's way from the inputs to the predictions leaves torch") from error
        arguments = [selected.get(field, field) for field in (start, *extras)]
        path = Path(result, arguments, step.root, exits)
        replay = Replay(path, [value.device for value in arguments], function.arrange, len(scores))
        links = [field.name for field in shared if field.shape and not field.floating]
        if links or (path.picks_rows and replay.size != found.size):
            through = f", through {' and '.join(map(repr, links))}" if links else ""
            return _refuse(f"a sample's prediction depends on the other samples of its batch{through}")
        return first_faithful(replay.variants(), base, samples, scores, path.half_precision)

    return Recipe(inputs, key, route, extras if start else ())


def _exits(step: TracedStep, function: Function, start: Value, label_fields: frozenset[Value]) -> list[Node]:
    """Return the calls at which Python has read something of the inputs that may have gone into the scores.

    A branch can choose among scores that are there already. A number must come before them to be in them.
    """
    scores = function.value
    made = -1 if scores.node is None else scores.node.order
    return [
        node
        for node in step.trace.nodes
        if node.function in EXITS
        and node.order < (max(made, function.decided_at) if node.function in BRANCHES else made)
        if any(
            start.fields <= own.fields and own.fields & label_fields <= scores.fields for own in node.operands
        )
    ]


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


class StepModels:
    """Makes a model of each recipe, and checks its route once in a pass."""

    def __init__(self, root: nn.Module, precision: Callable[[], AbstractContextManager[Any]]) -> None:
        # Each route is checked for randomness when it is made.
        self.base = Predictor(_direct_route, root, precision, memo={DETERMINISTIC: True})
        self._root = root
        self._routes: dict[int, Route] = {}

    def model(self, recipe: Recipe, found: Found, samples: Any, layout: Layout, rows: Any) -> TaskModel:
        """Return the function for some `rows` of a batch, whose inputs are `samples`."""
        extras = tuple(take(field.content, rows) for field in recipe.extras)
        base = replace(self.base, extras=extras, layout=layout)
        if recipe.key not in self._routes:
            try:
                route = recipe.route(base, samples)
            except ValueError as error:
                raise _refusal(error) from error
            self._routes = dict([*self._routes.items(), (recipe.key, route)][-_REMEMBERED_ROUTES:])
        call = partial(_Checked(self._routes[recipe.key]), self._root)
        return TaskModel(**vars(replace(base, call=call)), task=found.task)
