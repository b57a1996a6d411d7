"""The conditions that an anchor can be made of. A rule is a list of the conditions that it demands."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np


class Rules(ABC):
    """The conditions that one sample meets.

    Attributes:
        part: The part that each condition is about.
    """

    part: np.ndarray

    @abstractmethod
    def coverage(self, rule: list[int]) -> float:
        """Return the share of all neighbours that meet a rule."""

    @abstractmethod
    def describe(self, rule: list[int]) -> list[str]:
        """Return a rule in words, with one entry per part."""

    @abstractmethod
    def holds(self, rule: list[int], inputs: Any) -> np.ndarray:
        """Tell which samples of a batch meet a rule."""


class KeptParts(Rules):
    """Each condition keeps one part. The other parts are each kept with probability 1/2."""

    def __init__(self, names: list[str], found_in: Callable[[list[int], Any], np.ndarray]) -> None:
        self._names, self._found_in, self.part = names, found_in, np.arange(len(names))

    def coverage(self, rule: list[int]) -> float:
        return 0.5 ** len(rule)

    def describe(self, rule: list[int]) -> list[str]:
        return [self._names[index] for index in rule]

    def holds(self, rule: list[int], inputs: Any) -> np.ndarray:
        return self._found_in(rule, inputs)
