"""Anchors: a rule under which the prediction almost never changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.perturbation.masking import Masked, check_queries, masked
from lightning_xai.functional.rules.counting import Counting
from lightning_xai.functional.rules.evidence import Evidence, Goal
from lightning_xai.functional.rules.sampling import Sampling
from lightning_xai.maskers.base import Masker, Parts
from lightning_xai.maskers.rules import Rules
from lightning_xai.maskers.tabular.rows import RowParts
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.records.ledger import NO_PREDICTION
from lightning_xai.records.names import check_choice
from lightning_xai.records.report import Card
from lightning_xai.render.html import to_html
from lightning_xai.render.notebook import MOST_CARDS, Listed
from lightning_xai.render.parts import anchor_card
from lightning_xai.tasks.base import Task, TaskModel, TaskName
from lightning_xai.tasks.classification.scores import Outputs

AnchorStatus = Literal["found", "no condition needed", "no anchor found"]
LEAST_BUDGET = 10
_OWN_QUERIES = 3  # kept back from the budget, for the sample itself and for checking a faster way


@dataclass(frozen=True)
class Anchor:
    """One sample's rule. Where no anchor was found, it is the most precise rule that was.

    Attributes:
        outcome: `"found"`, `"no condition needed"` or `"no anchor found"`.
        proven: Whether `lower_bound` reaches the threshold too. A rule that is found is only estimated to.
        conditions: The rule in words, with an entry per part that it is about.
        parts: The indices of those parts.
        prediction: The class or the value that the model gave to the sample.
        class_name: It in words.
        precision: The share of the `samples` that got that prediction too.
        lower_bound: The true precision is at least this, with probability 1 - delta. It allows for the
            search.
        coverage: For rows, the share of the background that meets the whole rule. For images and texts, the
            share of random masks that do, which is 1/2 to the power of the rule's length.
        free: The share of the sample's parts that the rule leaves free.
        samples: How many inputs under the rule `precision` rests on: real rows of the background, or fresh
            neighbours of an image or a text.
        queries: How many inputs the model was asked about.
    """

    outcome: AnchorStatus
    proven: bool
    conditions: tuple[str, ...]
    parts: tuple[int, ...]
    prediction: float
    class_name: str
    precision: float
    lower_bound: float
    coverage: float
    free: float
    samples: int
    queries: int
    _of: Parts = field(repr=False, compare=False)
    _rules: Rules = field(repr=False, compare=False)
    _evidence: Evidence = field(repr=False, compare=False)

    @property
    def found(self) -> bool:
        """Whether the precision is estimated to reach the threshold, with or without conditions."""
        return self.outcome != "no anchor found"

    @property
    def examples(self) -> Any:
        """A few inputs that meet the rule and get the prediction, as a batch like the user's."""
        return self._of.build(self._evidence.examples)

    @property
    def counterexamples(self) -> Any:
        """A few inputs that meet the rule and get another prediction. There may be none."""
        return self._of.build(self._evidence.counterexamples)

    def holds(self, inputs: Any) -> np.ndarray:
        """Tell which samples of a batch meet the rule: by their values, their words, or the same pixels."""
        return self._rules.holds(self._evidence.rule, inputs)

    def __str__(self) -> str:
        rule = f"IF {' AND '.join(self.conditions)} THEN {self.class_name}"
        if self.outcome == "no anchor found":
            return f"No anchor found. The best rule: {rule}" if self.conditions else "No anchor found."
        return rule if self.conditions else f"No condition needed: almost always {self.class_name}"

    def card(self, title: str, space: PixelSpace | None = None) -> Card:
        """Return what is shown of it."""
        figures = (
            f"precision {self.precision:.3f} on {self.samples:,} "
            f"{'rows' if isinstance(self._of, RowParts) else 'samples'} "
            f"({'proven' if self.proven else 'not proven'}: at least {self.lower_bound:.3f}), coverage "
            f"{self.coverage:.3g}"
        )
        shown = [self._evidence.examples[:1], self._evidence.counterexamples[:1]]
        return anchor_card(title, self._of, self.parts, [str(self), figures], shown, space)

    def _repr_html_(self) -> str:
        return _as_html([self])


def _as_html(found: Sequence[Anchor]) -> str:
    cards = [one.card(f"Sample {row}" * (len(found) > 1)) for row, one in enumerate(found[:MOST_CARDS])]
    return to_html(cards, "While a rule is met, the prediction holds, whatever the rest is.")


def anchors(
    model: Model,
    inputs: Any,
    masker: Masker | None = None,
    *,
    threshold: float = 0.95,
    delta: float = 0.1,
    beam: int | None = None,
    budget: int | None = None,
    max_length: int | None = None,
    prove: bool = False,
    tolerance: float | None = None,
    class_names: Sequence[str] | None = None,
    outputs: Outputs | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> list[Anchor]:
    """Find for each sample a short, wide rule under which its prediction holds (Ribeiro et al., 2018).

    Args:
        model: Any callable from a batch like `inputs` to logits or probabilities.
        inputs: Images, strings, token ids or rows.
        masker: Names the parts. By default that of the kind of data; tables need theirs.
        threshold: The precision that an anchor must reach.
        delta: The chance that the true precision is below an anchor's `lower_bound`.
        beam: How many rules of each length are extended: by default 1, and for rows 8.
        budget: The most inputs to ask the model about per sample: by default 5,000 for an image, 20,000 for
            a text and 100,000 for a row. The rows of one call share theirs, which are the background's.
        max_length: The most parts that a rule may be about.
        prove: Accept only proven rules of a row, which takes a background of thousands and gives narrower
            ones. Those of images and texts are always proven.
        tolerance: For regression, which needs it: how far the first output may move and still count as the
            same.
        class_names: For printing the rule.
        outputs: Whether `model` returns `"logits"` or `"probabilities"`. By default this is found out, except
            for a single column from outside torch.
        seed: Every sample's neighbours are drawn from it afresh, so neither batch size nor order matters.
        task: `"classification"` or `"regression"`.
        batch_size: Inputs per call of the model.

    Examples:
        >>> model = lambda texts: np.array([[0.0, 1.0] if "good" in text else [1.0, 0.0] for text in texts])
        >>> print(anchors(model, ["This is a good book"], class_names=["bad", "fine"])[0])
        IF good THEN fine
    """
    goal = Goal(threshold, delta, beam, max_length, prove)
    check_queries("budget", budget, LEAST_BUDGET)
    with masked(model, inputs, masker, None, task, outputs, batch_size) as batch:
        check_choice("task", batch.model.task.name, ("classification", "regression"))
        if batch.model.task.graded != (tolerance is not None and tolerance >= 0):
            raise ValueError(
                "Regression needs a `tolerance` of at least 0, in the output's units, and a class none."
            )
        searches = _Searches(
            batch, goal, tolerance, (budget or batch.parts[0].budget) - _OWN_QUERIES, batch_size
        )
        found = searches.counted() if isinstance(batch.parts[0], RowParts) else searches.sampled(seed)
        results = [
            _anchor(parts, *own, threshold, prediction, _name(prediction, tolerance, class_names))
            for parts, own, prediction in zip(batch.parts, found, searches.predictions, strict=True)
        ]
    return Listed(results, _as_html)


class _Searches:
    """Gives each sample's search the model's answers. Both kinds yield its rules, evidence and queries."""

    def __init__(
        self, batch: Masked, goal: Goal, tolerance: float | None, budget: int, batch_size: int | None
    ) -> None:
        self._batch, self._goal, self._tolerance = batch, goal, tolerance
        self._budget, self._batch_size = budget, batch_size
        self.predictions = _answers(batch.model.task, batch.logits).tolist()

    def _agree(self, answers: np.ndarray, row: int) -> np.ndarray:
        """Compare predictions with a sample's. NaN logits agree with nothing."""
        own = self.predictions[row]
        if self._tolerance is not None:
            return np.asarray(np.abs(answers - own) <= self._tolerance)
        return np.asarray((answers == own) & (own != NO_PREDICTION))

    def counted(self) -> Iterator[tuple[Rules, Evidence, int]]:
        """Search among the background's rows, which are predicted once unless the model reads more."""
        answers = None
        for row, parts, model in self._batch:
            assert isinstance(parts, RowParts)
            if answers is None or model.extras:
                rows = parts.background.counted[: self._budget]
                answers = parts.score(
                    model, rows, lambda own, x: _answers(own.task, own(x)), self._batch_size
                )
            ranges = parts.rules()
            yield ranges, Counting(ranges, self._agree(answers, row), self._goal).run(), len(answers)

    def sampled(self, seed: int) -> Iterator[tuple[Rules, Evidence, int]]:
        """Search among each sample's own neighbours."""
        rough = self._batch.rough is not self._batch.model
        for row, parts in enumerate(self._batch.parts):
            search = Sampling(parts, partial(self._ask, row), rough, self._budget, seed, self._goal)
            yield parts.rules(), search.run(), self._budget - search.left

    def _ask(self, row: int, neighbours: np.ndarray, test: bool) -> tuple[np.ndarray, np.ndarray]:
        batch = self._batch

        def ask(model: TaskModel, inputs: Any) -> Tensor:
            answers = _answers(model.task, outputs := model(inputs))
            if model.task.graded:
                return torch.stack([answers, -(answers - self.predictions[row]).abs()], 1)
            own = batch.target[row].expand(len(outputs))
            margins = -model.task.rival_lead(outputs, own, model.task.rivals(outputs, own, 1)[:, 0])
            return torch.stack([answers.to(margins), margins], 1)

        model = (batch.model if test else batch.rough).rows([row])
        answers, margins = batch.parts[row].score(model, neighbours, ask, self._batch_size).T
        return self._agree(answers, row), margins


def _answers(task: Task, outputs: Tensor) -> Tensor:
    return task.score(outputs, task.target(None, outputs)) if task.graded else task.predict(outputs)


def _name(prediction: float, tolerance: float | None, class_names: Sequence[str] | None) -> str:
    if tolerance is not None:
        return f"{prediction:.4g} ± {tolerance:.3g}"
    if prediction == NO_PREDICTION:
        return "NaN"
    return f"class {prediction}" if class_names is None else str(list(class_names)[int(prediction)])


def _anchor(
    parts: Parts,
    rules: Rules,
    evidence: Evidence,
    queries: int,
    threshold: float,
    prediction: float,
    name: str,
) -> Anchor:
    about = tuple(np.unique(rules.part[evidence.rule]).tolist())
    return Anchor(
        outcome="no anchor found" if not evidence.found else "found" if about else "no condition needed",
        proven=evidence.lower_bound >= threshold,
        conditions=tuple(rules.describe(evidence.rule)),
        parts=about,
        prediction=prediction,
        class_name=name,
        precision=evidence.hits / max(evidence.count, 1),
        lower_bound=evidence.lower_bound,
        coverage=rules.coverage(evidence.rule),
        free=1 - len(about) / max(len(parts), 1),
        samples=evidence.count,
        queries=queries + _OWN_QUERIES,
        _of=parts,
        _rules=rules,
        _evidence=evidence,
    )
