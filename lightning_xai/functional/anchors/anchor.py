"""Anchors: a rule under which the prediction almost never changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor

from lightning_xai.functional.anchors.oracle import Oracle, run_together
from lightning_xai.functional.anchors.search import Search, Tested
from lightning_xai.functional.perturbation.masking import Masked, check_queries, masked
from lightning_xai.maskers.base import Masker, Parts
from lightning_xai.maskers.rules import Rules
from lightning_xai.maskers.tabular.rows import RowParts
from lightning_xai.model.batching import chunks
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.model.predictor import Model
from lightning_xai.records.ledger import NO_PREDICTION
from lightning_xai.records.names import check_choice, check_count
from lightning_xai.records.report import Card
from lightning_xai.render.html import to_html
from lightning_xai.render.parts import anchor_card
from lightning_xai.tasks.base import Task, TaskName
from lightning_xai.tasks.classification.scores import Outputs

AnchorStatus = Literal["found", "no condition needed", "no anchor found"]
_EXAMPLES, _LEAST_BUDGET, _ROWS_TOGETHER = 5, 10, 64
_OWN_QUERIES = 3  # kept back from the budget, for the sample itself and for checking a faster way


@dataclass(frozen=True)
class Anchor:
    """One sample's rule. Where no anchor was found, it is the most precise rule that was.

    Attributes:
        outcome: `"found"`, `"no condition needed"` or `"no anchor found"`.
        conditions: The rule in words, with an entry per part that it is about.
        parts: The indices of those parts.
        prediction: The class or the value that the model gave to the sample.
        class_name: It in words.
        precision: The share of fresh samples under the rule that got that prediction too.
        lower_bound: The true precision is at least this, with probability 1 - delta.
        coverage: For rows, the share of the background that meets the whole rule. For images and texts, the
            share of random masks that do, which is 1/2 to the power of the rule's length.
        free: The share of the sample's parts that the rule leaves free.
        samples: How many fresh samples `precision` rests on.
        queries: How many inputs the model was asked about.
    """

    outcome: AnchorStatus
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
    _tested: Tested = field(repr=False, compare=False)

    @property
    def found(self) -> bool:
        """Whether the precision was shown to reach the threshold, with or without conditions."""
        return self.outcome != "no anchor found"

    @property
    def examples(self) -> Any:
        """A few inputs that meet the rule and get the prediction, as a batch like the user's."""
        return self._of.build(self._tested.neighbours[self._tested.agree][:_EXAMPLES])

    @property
    def counterexamples(self) -> Any:
        """A few inputs that meet the rule and get another prediction. There may be none."""
        return self._of.build(self._tested.neighbours[~self._tested.agree][:_EXAMPLES])

    def holds(self, inputs: Any) -> np.ndarray:
        """Tell which samples of a batch meet the rule: by their values, their words, or the same pixels."""
        return self._rules.holds(self._tested.rule, inputs)

    def __str__(self) -> str:
        rule = f"IF {' AND '.join(self.conditions)} THEN {self.class_name}"
        if self.outcome == "no anchor found":
            return f"No anchor found. The best rule: {rule}" if self.conditions else "No anchor found."
        return rule if self.conditions else f"No condition needed: almost always {self.class_name}"

    def card(self, title: str, space: PixelSpace | None = None) -> Card:
        """Return what is shown of it."""
        figures = (
            f"precision {self.precision:.3f} (at least {self.lower_bound:.3f}), coverage {self.coverage:.3g}"
        )
        tested = self._tested
        shown = [tested.neighbours[tested.agree][:1], tested.neighbours[~tested.agree][:1]]
        return anchor_card(title, self._of, self.parts, [str(self), figures], shown, space)

    def _repr_html_(self) -> str:
        return to_html([self.card("")])


def check_options(
    threshold: float, delta: float, beam: int | None, budget: int | None, max_length: int | None
) -> None:
    """Raise `ValueError` for an option that `anchors` cannot work with."""
    for name, value, usual in (("threshold", threshold, 0.95), ("delta", delta, 0.1)):
        if not 0 < value < 1:
            raise ValueError(f"`{name}` must lie between 0 and 1, such as {usual}; got {value!r}.")
    check_queries("budget", budget, _LEAST_BUDGET)
    for name, count in (("beam", beam), ("max_length", max_length)):
        check_count(name, 1 if count is None else count)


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
    tolerance: float | None = None,
    class_names: Sequence[str] | None = None,
    outputs: Outputs | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> list[Anchor]:
    """Find each sample's widest rule with P(precision >= threshold) >= 1 - delta (Ribeiro et al., 2018).

    Args:
        model: As in `lime`.
        inputs: As in `lime`.
        masker: As in `lime`.
        threshold: The precision that an anchor must reach.
        delta: The chance that an anchor that is reported as found falls short of it.
        beam: How many rules of each length are extended: by default 2, and for rows 8.
        budget: The most inputs to ask the model about per sample: by default 5,000 for an image, 20,000 for
            a text and 100,000 for a row.
        max_length: The most parts that a rule may be about.
        tolerance: For regression, which needs it: how far the first output may move and still count as the
            same.
        class_names: For printing the rule.
        outputs: As in `lime`.
        seed: As in `lime`.
        task: `"classification"` or `"regression"`.
        batch_size: As in `lime`.

    Example:
        >>> model = lambda texts: np.array([[0.0, 1.0] if "good" in text else [1.0, 0.0] for text in texts])
        >>> print(anchors(model, ["This is a good book"], class_names=["bad", "fine"])[0])
        IF good THEN fine
    """
    check_options(threshold, delta, beam, budget, max_length)
    results: list[Anchor] = []
    with masked(model, inputs, masker, None, task, outputs, batch_size) as batch:
        check_choice("task", batch.model.task.name, ("classification", "regression"))
        if batch.model.task.graded != (tolerance is not None and tolerance >= 0):
            raise ValueError(
                "Regression needs a `tolerance` of at least 0, in the output's units, and a class none."
            )
        predictions = _answers(batch.model.task, batch.logits).tolist()
        # Rows share their background, so one call of the model can serve the searches of many.
        together = _ROWS_TOGETHER if isinstance(batch.parts[0], RowParts) and not batch.model.extras else 1
        real, allowed = None, budget or batch.parts[0].budget
        for rows in chunks(len(predictions), together):
            group = batch.parts[rows]
            ask = partial(_predictions, batch, rows.start, batch_size)
            rules = [parts.rules() for parts in group]
            if real is None or together == 1:
                known = rules[0].real_samples(allowed // 4)
                real = ask(known, True) if len(known) else np.zeros(0, int)
            left = allowed - len(real) - _OWN_QUERIES
            oracles = [
                Oracle(prediction, tolerance, left, not group[0].random, batch.rough is not batch.model)
                for prediction in predictions[rows]
            ]
            searches = [
                Search(
                    one,
                    real,
                    oracle,
                    np.random.default_rng(seed),
                    threshold,
                    delta,
                    beam or one.beam,
                    max_length,
                )
                for one, oracle in zip(rules, oracles, strict=True)
            ]
            for index, tested in enumerate(run_together([search.run() for search in searches], ask)):
                prediction, queries = predictions[rows.start + index], allowed - oracles[index].left
                results.append(
                    _anchor(
                        group[index],
                        rules[index],
                        tested,
                        threshold,
                        prediction,
                        _name(prediction, tolerance, class_names),
                        queries,
                    )
                )
    return results


def _answers(task: Task, outputs: Tensor) -> Tensor:
    return task.score(outputs, task.target(None, outputs)) if task.graded else task.predict(outputs)


def _name(prediction: float, tolerance: float | None, class_names: Sequence[str] | None) -> str:
    if tolerance is not None:
        return f"{prediction:.4g} ± {tolerance:.3g}"
    if prediction == NO_PREDICTION:
        return "NaN"
    return f"class {prediction}" if class_names is None else str(list(class_names)[int(prediction)])


def _predictions(
    batch: Masked, row: int, batch_size: int | None, neighbours: np.ndarray, test: bool
) -> np.ndarray:
    model = (batch.model if test else batch.rough).rows([row])
    return batch.parts[row].score(
        model, neighbours, lambda own, inputs: _answers(own.task, own(inputs)), batch_size
    )


def _anchor(
    parts: Parts,
    rules: Rules,
    tested: Tested,
    threshold: float,
    prediction: float,
    name: str,
    queries: int,
) -> Anchor:
    about = tuple(np.unique(rules.part[tested.rule]).tolist())
    return Anchor(
        outcome="no anchor found"
        if tested.lower_bound < threshold
        else "found"
        if about
        else "no condition needed",
        conditions=tuple(rules.describe(tested.rule)),
        parts=about,
        prediction=prediction,
        class_name=name,
        precision=float(tested.agree.mean()),
        lower_bound=tested.lower_bound,
        coverage=tested.coverage,
        free=1 - len(about) / max(len(parts), 1),
        samples=len(tested.agree),
        queries=queries,
        _of=parts,
        _rules=rules,
        _tested=tested,
    )
