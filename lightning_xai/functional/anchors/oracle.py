"""How a search asks the model: within a budget, never twice, and in one call with other searches."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import numpy as np

from lightning_xai.records.ledger import NO_PREDICTION

T = TypeVar("T")
# Yields neighbours and whether they are for a test, and is sent the model's predictions.
Asking = Generator[tuple[np.ndarray, bool], np.ndarray, T]


class Oracle:
    """Tells whether neighbours get a prediction.

    Args:
        prediction: That of the sample itself.
        tolerance: How far from it a regressor's may be, or None for a class.
        budget: How many neighbours may be asked about.
        remember: Whether neighbours repeat, so that answers are worth keeping.
        rough: Whether the search's answers come from half precision, so that no test may use them.
    """

    def __init__(
        self, prediction: float, tolerance: float | None, budget: int, remember: bool, rough: bool
    ) -> None:
        self._prediction, self._tolerance, self.left = prediction, tolerance, budget
        self._answers: dict[bytes, bool] | None = {} if remember else None
        self._tested: dict[bytes, bool] | None = {} if remember and rough else self._answers

    def agrees(self, predictions: np.ndarray) -> np.ndarray:
        """Compare predictions with the sample's. NaN logits agree with nothing."""
        if self._tolerance is not None:
            return np.asarray(np.abs(predictions - self._prediction) <= self._tolerance)
        return np.asarray((predictions == self._prediction) & (self._prediction != NO_PREDICTION))

    def ask(self, neighbours: np.ndarray, reserve: int = 0, test: bool = False) -> Asking[np.ndarray | None]:
        """Return the answers, or None if they would leave fewer than `reserve` queries."""
        answers, keys = self._tested if test else self._answers, []
        if answers is not None:
            keys = [row.tobytes() for row in neighbours]
            new = {key: index for index, key in enumerate(keys) if key not in answers}
            neighbours = neighbours[list(new.values())]
        if len(neighbours) > max(self.left - reserve, 0):
            return None
        self.left -= len(neighbours)
        agree = self.agrees((yield neighbours, test)) if len(neighbours) else np.zeros(0, bool)
        if answers is None:
            return agree
        answers.update(zip(new, agree.tolist(), strict=True))
        return np.array([answers[key] for key in keys], bool)


def run_together(searches: Sequence[Asking[T]], predict: Callable[[np.ndarray, bool], np.ndarray]) -> list[T]:
    """Run searches in step, with one call of `predict` for all that they want to know at a time."""
    results: dict[int, T] = {}
    answers: dict[int, np.ndarray | None] = dict.fromkeys(range(len(searches)))
    while answers:
        questions = {}
        for index, answer in answers.items():
            try:
                questions[index] = next(searches[index]) if answer is None else searches[index].send(answer)
            except StopIteration as end:
                results[index] = end.value
        if not questions:
            break
        asked, tests = zip(*questions.values(), strict=True)
        predictions, cuts = predict(np.concatenate(asked), any(tests)), np.cumsum(list(map(len, asked)))[:-1]
        answers = dict(zip(questions, np.split(predictions, cuts), strict=True))
    return [results[index] for index in range(len(searches))]
