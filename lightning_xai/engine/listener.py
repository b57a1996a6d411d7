"""Where a pass gets its logits, and the function that reproduces them."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.model.batching import out_of_memory
from lightning_xai.model.inputs import take
from lightning_xai.model.predictor import Predictor, same_outputs
from lightning_xai.model.routes import Chain, Forward, Route, direct, user_route
from lightning_xai.model.tap import REPLAYED_ROWS, Call, Tap
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.rules import Rule
from lightning_xai.tasks.classification.scores import (
    Outputs,
    ScoreWatch,
    class_scores,
    may_be_probabilities,
)
from lightning_xai.tasks.classification.task import Classification

_REMEDY = "Pass Recorder(forward=lambda module, inputs: ...) with all that the step does to get its logits"


class Listener:
    """Takes each batch's logits from the step's output, from the user's `forward`, or from a tap."""

    def __init__(
        self,
        root: nn.Module,
        forward: Forward | None,
        outputs: Outputs | None,
        precision: Callable[[], AbstractContextManager[Any]],
        multilabel: bool,
        sharded: bool,
    ) -> None:
        self._multilabel, self._sharded = multilabel, sharded
        self.root, self.tap = root, Tap(root)
        self.given = None if forward is None else user_route(forward)
        self.route: Route | None = None
        self._outputs, self._precision = outputs, precision
        self._tap_suffices: bool | None = None
        self._validated = torch.empty(0)
        self._memo: dict[Any, Any] = {}

    def restart(self) -> None:
        """Forget what was verified, because the weights or the loader have changed."""
        self.route = self._tap_suffices = None
        self._memo = {}

    def hear(self, calls: list[Call], step_output: Any, inputs: Any, original: Any) -> Tensor:
        """Return the logits of a batch."""
        final = self.tap.final(calls, len(inputs))
        scores = self._validated = self._scores(final, calls, step_output, inputs).detach()
        if self._outputs is None:
            self._outputs = "logits"
            if may_be_probabilities(scores, self._multilabel):
                with Predictor(direct, self.root).observed(), ScoreWatch() as watch:
                    again = next(self._replays(self._routes(calls, inputs, original), calls, inputs))[1]
                self._outputs = watch.outputs(scores if again is None else again, self._multilabel, True)
        return self.task.logits(scores)

    @property
    def task(self) -> Classification:
        """How the model's outputs are read."""
        return Classification(self._outputs, Rule(multilabel=self._multilabel))

    def classifier(self, calls: list[Call], inputs: Any, original: Any) -> TaskModel:
        """Return the function that reproduces the batch just heard, with that batch's further arguments."""
        assert self._outputs is not None
        if self.route is None:
            self.route = self._verify(
                self._routes(calls, inputs, original), calls, inputs, self._validated[:REPLAYED_ROWS]
            )
        return replace(self._along(self.route, calls), task=self.task, memo=self._memo)

    def _along(self, route: Route, calls: list[Call]) -> TaskModel:
        extras = route.extras(calls) if isinstance(route, Chain) else ()
        return TaskModel(
            partial(route, self.root), self.root, self._precision, extras, task=Classification("logits")
        )

    def _scores(self, final: Call | None, calls: list[Call], step_output: Any, inputs: Any) -> Tensor:
        if isinstance(step_output, Mapping) and "logits" in step_output:
            return class_scores(step_output["logits"], len(inputs))
        tapped = None if final is None else class_scores(final.output, len(inputs))
        if tapped is not None and (self.given is None or self._tap_suffices):
            return tapped
        if self.given is None:
            seen = ", ".join(f"self.{call.path}" if call.path else "self" for call in calls) or "no module"
            raise ValueError(
                f"Cannot tell which call gave the batch's logits: the step called {seen}. "
                f"Return them from the step as {{'logits': logits}}. Or: {_REMEDY}."
            )
        model = self._along(self.given, calls)
        with model.observed():
            scores = model(take(inputs, slice(None)))
        if self._tap_suffices is None and tapped is not None and tapped.shape == scores.shape:
            self._tap_suffices = self.agree(scores, tapped, strict=True)
            if not torch.equal(self.task.predict(scores), self.task.predict(tapped)) and not self.agree(
                scores, tapped
            ):
                warnings.warn(
                    "Recorder(forward=...) predicts other classes than the model's call in the step did. Its "
                    "logits are the ones recorded, so check that it does all that the step does.",
                    stacklevel=1,
                )
        return scores

    def _routes(self, calls: list[Call], inputs: Any, original: Any) -> list[Route]:
        if self.given is not None:
            return [self.given]
        final = self.tap.final(calls, len(inputs))
        upto = next((index + 1 for index, call in enumerate(calls) if call is final), 0)
        chains = [Chain.of(calls[start:upto], inputs, original) for start in sorted({0, upto - 1}) if upto]
        return [*filter(None, chains), direct]

    def _replays(
        self, routes: list[Route], calls: list[Call], inputs: Any
    ) -> Iterator[tuple[Route, Tensor | None, Exception | None]]:
        first = slice(REPLAYED_ROWS)
        for route in routes:
            try:
                yield route, self._along(route, calls).rows(first)(take(inputs, first)), None
            except Exception as error:  # a guessed route can fail in any way; `_verify` reports it
                if route is self.given or out_of_memory(error):
                    raise
                yield route, None, error

    def _verify(self, routes: list[Route], calls: list[Call], inputs: Any, validated: Tensor) -> Route:
        gap, cause = "", None
        with Predictor(direct, self.root).observed():
            for route, scores, error in self._replays(routes, calls, inputs):
                if scores is not None and scores.shape == validated.shape:
                    if self.agree(scores, validated):
                        return route
                    gap = gap or f" (they differ by up to {float((scores - validated).abs().max()):.3g})"
                cause = cause or error
        raise ValueError(
            f"Calling the model again on the inputs does not give the logits that were validated{gap}, "
            f"so explanations would be of another function. {_REMEDY}. If the model is random or in train "
            "mode during validation, make it deterministic there."
        ) from cause

    def agree(self, scores: Tensor, validated: Tensor, strict: bool = False) -> bool:
        """Compare up to the rounding that another batch size or kernel brings."""
        with self._precision():
            halved = torch.is_autocast_enabled(scores.device.type) or torch.get_default_dtype().itemsize < 4
        rounding = 0.0 if strict else 5e-2 if halved else 1e-3 if scores.device.type == "cpu" else 1e-2
        return same_outputs(scores, validated, rounding)
