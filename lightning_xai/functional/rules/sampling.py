"""The search for the anchor of an image or a text, which pays for every neighbour with a call of the model.

A neighbour's margin, how clearly it gets the prediction, says far more than whether it does. So a linear fit
of the margins tells which part to keep next. A rule that looks precise enough loses the parts that it does
not need, and is then tested on fresh neighbours until it is proven or unlikely to be. The k-th test may err
with probability delta / (k (k + 1)), and these sum to at most delta.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import lsqr
from scipy.special import betainc

from lightning_xai.functional.rules.evidence import EXAMPLES, Evidence, Goal
from lightning_xai.maskers.base import Parts
from lightning_xai.stats.sequential import anytime_lower_bound, log_stake
from lightning_xai.stats.shapley import all_coalitions
from lightning_xai.stats.threads import one_blas_thread

# From neighbours, and whether they are for a test, to whether each gets the prediction and by which margin.
Ask = Callable[[np.ndarray, bool], tuple[np.ndarray, np.ndarray]]
Rule = tuple[int, ...]

_STEP, _FIT = 16, 80  # neighbours at a time, and per rule for the fit
_FADING = 0.4  # the weight in that fit of a neighbour that lacks one of the rule's parts
# A rule just above the threshold would take a long test, so its misses should be at most this share of those
# that are allowed. Each failed test lowers the share.
_ROOM, _WARINESS, _LEAST_ROOM = 0.65, 0.55, 0.15
_SCREEN, _LONGEST_TEST = 2, 50  # in misses that would be expected
_SCREEN_HOPE, _TEST_HOPE = 0.25, 0.15  # the least chance of having that room, at which a rule is kept
_MOST_ENUMERATED = 7  # free parts


class _Spent(Exception):
    """The budget does not allow a further question."""


class Sampling:
    """Finds a short rule whose precision is proven to reach the threshold.

    Args:
        parts: Those of the sample.
        ask: Calls the model.
        rough: Whether it answers the search in half precision, so that no test may use those answers.
        budget: How many neighbours may be asked about.
        seed: Draws them.
        goal: What to look for.

    Attributes:
        left: What is left of the budget.
    """

    def __init__(self, parts: Parts, ask: Ask, rough: bool, budget: int, seed: int, goal: Goal) -> None:
        self._parts, self._model, self._goal, self.left = parts, ask, goal, budget
        self._generator = np.random.default_rng(seed)
        self._unit = 1 / (1 - goal.threshold)  # neighbours per allowed miss
        self._reserve = min(math.ceil(5 * self._unit), budget // 2)  # for measuring the last rule
        # All rules are screened on the same draws, so a rule and its extension share half their neighbours.
        self._draws = self._fresh((), max(math.ceil(_SCREEN * self._unit / _LEAST_ROOM), _FIT, len(parts)))
        self._answers: dict[bytes, tuple[bool, float]] = {}
        self._exact = {} if rough else self._answers
        self._masks, self._margins = np.zeros((0, len(parts)), bool), np.zeros(0)
        self._tested: dict[Rule, Evidence] = {}
        self._hard = self._draws[:0], 0  # the misses of the last test, and among how many they were

    def run(self) -> Evidence:
        """Return the anchor, or else the rule at which the search had to stop."""
        beam: list[Rule] = [()]
        longest = min(self._goal.max_length or len(self._parts), len(self._parts))
        try:
            while True:
                for rule in beam:
                    if self._screen(rule) and (evidence := self._prove(rule)):
                        return evidence
                if len(beam[0]) == longest:
                    break
                beam = self._extended(beam)
        except _Spent:
            pass
        self._reserve = 0
        return self._tested.get(beam[0]) or self._test(beam[0], last=True)

    def _fresh(self, rule: Rule, count: int) -> np.ndarray:
        masks = self._generator.random((count, len(self._parts))) < 0.5
        return _keeping(self._parts.draw(masks, self._generator), rule)

    def _ask(self, neighbours: np.ndarray, test: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return which neighbours get the prediction, and their margins. None is asked about twice."""
        known, keys = self._exact if test else self._answers, [row.tobytes() for row in neighbours]
        if new := {key: index for index, key in enumerate(keys) if key not in known}:
            if len(new) > self.left - self._reserve:
                raise _Spent
            self.left -= len(new)
            agree, margins = self._model(asked := neighbours[list(new.values())], test)
            known.update(zip(new, zip(agree.tolist(), margins.tolist(), strict=True), strict=True))
            self._masks = np.vstack([self._masks, asked[:, :-1].astype(bool)])
            self._margins = np.append(self._margins, margins)
        answers = np.array([known[key] for key in keys]).reshape(-1, 2)
        return answers[:, 0].astype(bool), answers[:, 1]

    def _hopeful(self, agree: np.ndarray, room: float, least: float) -> bool:
        """Tell whether a rule's misses are within `room` of those allowed, with a chance of `least`."""
        hits = int(agree.sum())
        return bool(betainc(len(agree) - hits + 0.5, hits + 0.5, room / self._unit) >= least)

    def _screen(self, rule: Rule) -> bool:
        """Tell whether a rule is worth a test, from as few neighbours as show that it is not."""
        room = max(_ROOM * _WARINESS ** len(self._tested), _LEAST_ROOM)
        count, (hard, among) = math.ceil(_SCREEN * self._unit / room), self._hard
        if (~self._ask(_keeping(hard, rule))[0]).sum() > room * among / self._unit:
            return False
        return all(
            self._hopeful(
                self._ask(_keeping(self._draws[:stop], rule))[0], room, _SCREEN_HOPE * (stop / count) ** 2
            )
            for stop in (*range(_STEP, count, _STEP), count)
        )

    def _extended(self, beam: list[Rule]) -> list[Rule]:
        """Return the rules with one more part under which the margin promises to be highest."""
        count = _FIT if beam[0] else max(_FIT, len(self._parts))
        for rule in beam:
            self._ask(_keeping(self._draws[:count], rule))
        finite = self._margins[np.isfinite(self._margins)]
        low, high = finite.min(initial=0), finite.max(initial=0)
        margins = np.nan_to_num(self._margins, nan=low).clip(low, high)
        promise: dict[Rule, float] = {}
        for rule in beam:
            near = (weights := (_FADING / len(beam)) ** (~self._masks[:, rule]).sum(1)) > 1e-3
            level, gains = _fit(self._masks[near], margins[near], weights[near], rule)
            for part in np.setdiff1d(np.arange(len(gains)), rule).tolist():
                longer = tuple(sorted((*rule, part)))
                promise[longer] = max(promise.get(longer, -math.inf), level + gains[part] / 2)
        return sorted(promise, key=promise.__getitem__, reverse=True)[: self._goal.beam or 1]

    def _prove(self, rule: Rule) -> Evidence | None:
        """Return the evidence of a rule or of a part of it, the shortest that passes its test."""
        while not self._ruled_out(rule):
            short = rule
            for part in rule:
                rest = tuple(other for other in short if other != part)
                short = rest if not self._ruled_out(rest) and self._screen(rest) else short
            if (evidence := self._tested.setdefault(short, self._test(short))).found:
                return evidence
            if not self._screen(rule):
                break
        return None

    def _ruled_out(self, rule: Rule) -> bool:
        """Tell whether a rule, or one with further parts, has failed its test."""
        return any(set(rule) <= set(failed) for failed in self._tested)

    def _test(self, rule: Rule, last: bool = False) -> Evidence:
        """Measure a rule: on all its neighbours if they are few, and else on fresh ones."""
        threshold, free = self._goal.threshold, np.setdiff1d(np.arange(len(self._parts)), rule)
        if not self._parts.random and len(free) <= _MOST_ENUMERATED and 2 ** len(free) <= self.left:
            masks = np.ones((2 ** len(free), len(self._parts)), bool)
            masks[:, free] = all_coalitions(len(free))
            neighbours = self._parts.draw(masks, self._generator)
            agree = self._ask(neighbours, True)[0]
            bound, found = float(agree.mean()), bool(agree.mean() >= threshold)
        else:
            risk = self._goal.delta / ((len(self._tested) + 1) * (len(self._tested) + 2))
            neighbours, agree = self._sample(rule, risk, last)
            hits = int(agree.sum())
            bound = anytime_lower_bound(hits, len(agree) - hits, risk)
            found = bound >= threshold
        self._hard = neighbours[~agree], len(agree)
        examples, others = neighbours[agree][:EXAMPLES], neighbours[~agree][:EXAMPLES]
        return Evidence(list(rule), found, int(agree.sum()), len(agree), bound, examples, others)

    def _sample(self, rule: Rule, risk: float, last: bool) -> tuple[np.ndarray, np.ndarray]:
        """Ask about fresh neighbours of a rule until they prove it, or make that unlikely."""
        neighbours, agree = self._fresh(rule, 0), np.zeros(0, bool)
        while (hits := int(agree.sum())) < _LONGEST_TEST * self._unit:
            if log_stake(hits, len(agree) - hits, self._goal.threshold) >= -math.log(risk):
                break
            if len(agree) >= (self._unit * 5 if last else 1) and not self._hopeful(agree, _ROOM, _TEST_HOPE):
                break
            if last and not self.left:
                break
            more = self._fresh(rule, min(_STEP, self.left) if last else _STEP)
            neighbours, agree = np.vstack([neighbours, more]), np.append(agree, self._ask(more, True)[0])
        return neighbours, agree


def _keeping(neighbours: np.ndarray, rule: Rule) -> np.ndarray:
    neighbours = neighbours.copy()
    neighbours[:, rule] = 1
    return neighbours


def _fit(masks: np.ndarray, margins: np.ndarray, weights: np.ndarray, rule: Rule) -> tuple[float, np.ndarray]:
    """Return a ridge regression's mean margin under a rule, and what keeping each part adds to it."""
    centre, mean = np.average(masks, 0, weights), np.average(margins, 0, weights)
    scaled = (masks - centre) * np.sqrt(weights)[:, None]
    with one_blas_thread():
        gains = lsqr(scaled, np.sqrt(weights) * (margins - mean), damp=1)[0]
    typical = np.where(np.isin(np.arange(len(centre)), rule), 1, 0.5)
    return float(mean + (typical - centre) @ gains), gains
