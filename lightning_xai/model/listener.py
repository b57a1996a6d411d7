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
from lightning_xai.model.classifier import Classifier, take
from lightning_xai.model.outputs import Outputs, as_tasks, class_scores, logits_from_probabilities, predict
from lightning_xai.model.routes import Chain, Forward, Route, direct, user_route
from lightning_xai.model.speedups.tuning import same_logits
from lightning_xai.model.squashing import are_probabilities
from lightning_xai.model.tap import REPLAYED_ROWS, Call, Tap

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
        tasks = as_tasks(scores, self._multilabel)
        if self._outputs is None:
            with Classifier(direct, self.root).observed():
                squashed = are_probabilities(
                    tasks, lambda: self._rerun(self._routes(calls, inputs, original), calls, inputs)
                )
            self._outputs = "probabilities" if squashed else "logits"
        return (
            logits_from_probabilities(tasks).view_as(scores) if self._outputs == "probabilities" else scores
        )

    def _rerun(self, routes: list[Route], calls: list[Call], inputs: Any) -> Tensor | None:
        if self._sharded:
            raise ValueError(
                "The model's scores all lie in [0, 1], and a sharded model cannot be asked again to learn "
                "what they are. Pass Recorder(outputs='logits') or outputs='probabilities'."
            )
        scores = next(self._replays(routes, calls, inputs))[1]
        return None if scores is None else as_tasks(scores, self._multilabel)

    def classifier(self, calls: list[Call], inputs: Any, original: Any) -> Classifier:
        """Return the function that reproduces the batch just heard, with that batch's further arguments."""
        assert self._outputs is not None
        if self.route is None:
            self.route = self._verify(
                self._routes(calls, inputs, original), calls, inputs, self._validated[:REPLAYED_ROWS]
            )
        return replace(self._along(self.route, calls), outputs=self._outputs, memo=self._memo)

    def _along(self, route: Route, calls: list[Call]) -> Classifier:
        extras = route.extras(calls) if isinstance(route, Chain) else ()
        return Classifier(partial(route, self.root), self.root, precision=self._precision, extras=extras)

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
            scores = model.scores(take(inputs, slice(None)))
        if self._tap_suffices is None and tapped is not None and tapped.shape == scores.shape:
            self._tap_suffices = self.agree(scores, tapped, strict=True)
            if not torch.equal(predict(scores), predict(tapped)) and not self.agree(scores, tapped):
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
                yield route, self._along(route, calls).rows(first).scores(take(inputs, first)), None
            except Exception as error:  # a guessed route can fail in any way; `_verify` reports it
                if route is self.given or out_of_memory(error):
                    raise
                yield route, None, error

    def _verify(self, routes: list[Route], calls: list[Call], inputs: Any, validated: Tensor) -> Route:
        gap, cause = "", None
        with Classifier(direct, self.root).observed():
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
        return same_logits(scores, validated, rounding)
