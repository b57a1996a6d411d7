"""The conditions that an anchor can be made of. A rule is a boolean row: which conditions it demands."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np


class Rules(ABC):
    """The conditions that one sample meets.

    Attributes:
        part: The part that each condition is about.
        implies: (conditions, conditions): whether the first implies the second, as each does itself.
        beam: Anchors' default beam width.
        step: How many samples a rule is given at a time.
    """

    part: np.ndarray
    implies: np.ndarray
    beam: int
    step: int

    @abstractmethod
    def sample(self, rules: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a neighbour from all that each rule allows, and the conditions that it meets."""

    def real_samples(self, most: int) -> np.ndarray:
        """Return the neighbours that are real data for the search, the same for every sample explained."""
        return np.zeros((0, 0), int)

    @abstractmethod
    def tally(self, rules: np.ndarray, agree: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each rule's coverage, how many real samples meet it and `agree`, and how many meet it."""

    def fresh(self, rule: np.ndarray, count: int, least: int, generator: np.random.Generator) -> np.ndarray:
        """Return from `least` to `count` neighbours of a rule, of which the search has seen none."""
        return self.sample(rule[None].repeat(count, 0), generator)[0]

    @abstractmethod
    def describe(self, rule: np.ndarray) -> list[str]:
        """Return a rule in words, with one entry per part."""

    @abstractmethod
    def holds(self, rule: np.ndarray, inputs: Any) -> np.ndarray:
        """Tell which samples of a batch meet a rule."""


class KeptParts(Rules):
    """Each condition keeps one part. The other parts are each kept with probability 1/2."""

    beam, step = 2, 16

    def __init__(
        self,
        names: list[str],
        draw: Callable[[np.ndarray, np.random.Generator], np.ndarray],
        found_in: Callable[[list[int], Any], np.ndarray],
    ) -> None:
        self._names, self._draw, self._found_in = names, draw, found_in
        self.part, self.implies = np.arange(len(names)), np.eye(len(names), dtype=bool)

    def sample(self, rules: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        masks = rules | (generator.random(rules.shape) < 0.5)
        return self._draw(masks, generator), masks

    def tally(self, rules: np.ndarray, agree: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return 0.5 ** rules.sum(1), np.zeros(len(rules)), np.zeros(len(rules))

    def describe(self, rule: np.ndarray) -> list[str]:
        return [self._names[index] for index in np.flatnonzero(rule)]

    def holds(self, rule: np.ndarray, inputs: Any) -> np.ndarray:
        return self._found_in(np.flatnonzero(rule).tolist(), inputs)
