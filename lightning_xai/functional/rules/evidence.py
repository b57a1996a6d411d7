"""What a search for an anchor is asked for, and what it comes back with."""

from dataclasses import dataclass

import numpy as np

from lightning_xai.records.names import check_count

EXAMPLES = 5


@dataclass(frozen=True)
class Goal:
    """The arguments of `anchors` that say which rule to look for."""

    threshold: float
    delta: float
    beam: int | None
    max_length: int | None
    prove: bool

    def __post_init__(self) -> None:
        for name, value, usual in (("threshold", self.threshold, 0.95), ("delta", self.delta, 0.1)):
            if not 0 < value < 1:
                raise ValueError(f"`{name}` must lie between 0 and 1, such as {usual}; got {value!r}.")
        for name, count in (("beam", self.beam), ("max_length", self.max_length)):
            check_count(name, 1 if count is None else count)


@dataclass(frozen=True)
class Evidence:
    """A rule, and what the neighbours that meet it say.

    Attributes:
        rule: Its conditions, in ascending order.
        found: Whether the search has accepted it.
        hits: How many neighbours got the sample's prediction.
        count: How many there were.
        lower_bound: On the true precision, at the goal's `delta`.
        examples: A few neighbours that got the prediction.
        counterexamples: A few that did not.
    """

    rule: list[int]
    found: bool
    hits: int
    count: int
    lower_bound: float
    examples: np.ndarray
    counterexamples: np.ndarray
