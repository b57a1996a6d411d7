"""The search for a row's anchor. It only counts the background's rows, which are predicted once.

A beam search adds one condition at a time. The best rule is then improved by leaving out or swapping single
conditions. The same rows choose a rule and measure it, so its bound allows for every rule that could have
been chosen.
"""

import math

import numpy as np
from scipy.special import betaincinv

from lightning_xai.functional.rules.evidence import EXAMPLES, Evidence, Goal
from lightning_xai.maskers.tabular.background import as_bits
from lightning_xai.maskers.tabular.ranges import Ranges

_BEAM, _MOST_CONDITIONS, _LEAST_HITS = 8, 12, 5
_PER_FEATURE = 0.6  # a rule about one more feature must be two thirds wider to be preferred
_LEAST_GAIN = 0.02  # in precision, for which a rule that is no anchor gets one more feature
# Of a real hit and of a real miss, since variations are a little too easy.
_VARIATION = np.array([[0.5], [0.6]])
_LUCK = 1.0  # standard errors of the misses, since the widest rule tends to be a lucky one


class Counting:
    """Finds the widest short rule under which the background's rows get a prediction.

    A tally counts the rows under a rule: the hits, which get it, and the misses; then the same for the
    variations of a small background. Among few rows some rule dodges the misses by luck, and these show it.

    Args:
        ranges: The conditions to build from.
        agree: Which of the background's first `counted` neighbours get the prediction.
        goal: What to look for.
    """

    def __init__(self, ranges: Ranges, agree: np.ndarray, goal: Goal) -> None:
        self._goal, self._part, self._neighbours = goal, ranges.part, ranges.background.counted
        real = np.arange(len(agree)) < len(ranges.background)
        kinds = [real] if real.all() else [real, ~real]
        self._sides = as_bits(np.stack([kind & side for kind in kinds for side in (agree, ~agree)]))
        self._members = ranges.members[:, : self._sides.shape[1]]
        self._best: list[int] | None = None
        self._worth = 0.0  # of the best rule
        self._nearest: tuple[float, list[int]] = (0.0, [])  # the highest estimated precision, and its rule

    def run(self) -> Evidence:
        """Return the anchor, or else the most precise rule."""
        if self._accepts(tally := self._tally([]), 0):
            self._best = []
        elif len(self._part):
            self._nearest = (_estimate(tally).item(), [])
            self._grow()
            self._improve()
        rule = self._shortened(self._nearest[1] if self._best is None else self._best)
        hits, misses = (tally := self._tally(rule))[:2, 0].tolist()
        sides = np.unpackbits(self._meeting(rule)[:2].view(np.uint8), 1, bitorder="little").view(bool)
        examples, others = (self._neighbours[np.flatnonzero(side)[:EXAMPLES]] for side in sides)
        bound = self._bound(tally, len(rule)).item()
        found = self._best is not None or bound >= self._goal.threshold
        return Evidence(sorted(rule), found, hits, hits + misses, bound, examples, others)

    def _meeting(self, rule: list[int]) -> np.ndarray:
        """Return the rows behind a rule's tally, as bits."""
        return np.asarray(self._sides & np.bitwise_and.reduce(self._members[rule]))

    def _tally(self, rule: list[int]) -> np.ndarray:
        return np.asarray(np.bitwise_count(self._meeting(rule)).sum(1, np.int32, keepdims=True))

    def _bound(self, tally: np.ndarray, conditions: int) -> np.ndarray:
        """Return Clopper and Pearson's bound. The rules of k conditions share delta / ((k + 1) (k + 2))."""
        rules = (conditions + 1) * (conditions + 2) * math.comb(len(self._part), conditions)
        others = tally[0] - 1  # the explained row may be one of the hits
        bound = betaincinv(np.maximum(others, 1), tally[1] + 1, self._goal.delta / max(rules, 1))
        return np.where(others > 0, bound, 0)

    def _accepts(self, tally: np.ndarray, conditions: int) -> np.ndarray:
        good = (_estimate(tally) >= self._goal.threshold) & (tally[0] >= _LEAST_HITS)
        good &= tally[0] >= self._goal.threshold * (tally[0] + tally[1])
        if self._goal.prove:
            good[good] = self._bound(tally[:, good], conditions) >= self._goal.threshold
        return np.asarray(good)

    def _extend(self, rules: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """Consider each rule with each further condition.

        Return their tallies, and what their lengths cost.
        """
        counts = [
            np.bitwise_count(self._meeting(rule)[:, None] & self._members).sum(2, np.int32) for rule in rules
        ]
        tally, conditions = np.concatenate(counts, 1), len(rules[0]) + 1
        used = np.zeros((len(rules), self._part[-1] + 1), bool)
        for row, rule in zip(used, rules, strict=True):
            row[self._part[rule]] = True
        lengths = (used.sum(1, keepdims=True) + ~used[:, self._part]).ravel()
        tally[::2, lengths > (self._goal.max_length or _MOST_CONDITIONS)] = 0
        cost, estimates = _PER_FEATURE**lengths, _estimate(tally) * (tally[0] > 0)
        # Of equally wide rules, the more precise one wins.
        worth = self._accepts(tally, conditions) * (_weighed(tally).sum(0) + estimates / 10) * cost
        if worth.max() > self._worth:
            self._best, self._worth = self._extension(rules, worth.argmax()), float(worth.max())
        if (nearness := estimates - _LEAST_GAIN * lengths).max() > self._nearest[0]:
            self._nearest = float(nearness.max()), self._extension(rules, nearness.argmax())
        return tally, cost

    def _extension(self, rules: list[list[int]], place: np.intp) -> list[int]:
        rule, condition = divmod(int(place), len(self._part))
        return [*rules[rule], condition]

    def _grow(self) -> None:
        beam: list[list[int]] = [[]]
        sizes, threshold = _weighed(self._tally([])).sum(0), self._goal.threshold
        for _ in range(_MOST_CONDITIONS):
            tally, cost = self._extend(beam)
            hits, misses = _weighed(tally)
            # A further condition can at best remove the misses, so no extension is worth more than this.
            ceiling = hits / threshold * cost * _PER_FEATURE
            hopeful = (ceiling > self._worth) & (hits + misses < sizes.repeat(len(self._part)))
            hopeful &= (hits + 1) / (hits + 2) >= min(self._nearest[0], threshold)
            promise = hopeful * ceiling * (hits + 1) / (misses + 1)
            # Rules of exactly equal promise are nearly always the same rows, reached in another order.
            values, places = np.unique(promise, return_index=True)
            if not len(chosen := places[values > 0][-(self._goal.beam or _BEAM) :]):
                return
            beam, sizes = [self._extension(beam, place) for place in chosen], (hits + misses)[chosen]

    def _improve(self) -> None:
        """Swap one condition of the best rule for another, for as long as that helps."""
        tried = None
        while (rule := self._best) is not tried and rule is not None and len(rule) > 1:
            self._extend([[other for other in rule if other != one] for one in rule])
            tried = rule

    def _shortened(self, rule: list[int]) -> list[int]:
        """Return a rule without the conditions that it does not need."""
        rule = list(dict.fromkeys(rule))
        own = _estimate(self._tally(rule))
        for rest in ([other for other in rule if other != one] for one in rule):
            tally = self._tally(rest)
            if _estimate(tally) >= own if self._best is None else self._accepts(tally, len(rest)):
                return self._shortened(rest)
        return rule


def _weighed(tally: np.ndarray) -> np.ndarray:
    """Return the hits and the misses, with a variation as a share of a row."""
    return np.asarray(tally[:2] + _VARIATION * tally[2:] if len(tally) > 2 else tally)


def _estimate(tally: np.ndarray) -> np.ndarray:
    """Return Laplace's estimate of a precision, which is wary of few rows, less a share for luck."""
    hits, misses = _weighed(tally)
    return np.asarray((hits + 1) / (hits + misses + _LUCK * np.sqrt(misses) + 2))
