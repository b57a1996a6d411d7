"""The search for one sample's anchor.

Two kinds of samples are kept apart. Those of the search count for every rule that they happen to meet, and
only rank the rules. The widest rule that looks good enough is then put to a test on fresh samples, whose
number is fixed beforehand. If it fails, the search starts again with what it knows, and asks for more
evidence. The k-th test may err with probability delta / (k (k + 1)), and these sum to at most delta.
"""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy.special import ndtri

from lightning_xai.functional.anchors.bandit import exact_lower_bound, kl_lower, kl_lucb, ranked
from lightning_xai.functional.anchors.oracle import Asking, Oracle
from lightning_xai.maskers.rules import Rules

_TOLERANCE, _ROUNDS = 0.15, 4
_SCREENING_ROUNDS, _MOST_TESTS = 3, 6
_BACK_OFF = 0.6
_LARGEST_TEST = 16  # times the smallest


@dataclass(frozen=True)
class Tested:
    """A rule, and what fresh samples say of it."""

    rule: np.ndarray
    coverage: float
    neighbours: np.ndarray
    agree: np.ndarray
    lower_bound: float


@dataclass
class _Proposal:
    """A rule that looks good enough."""

    rule: np.ndarray
    coverage: float
    precision: float
    settled: bool


@dataclass
class _Arms:
    """Rules under comparison, with the samples that count for each. A settled rule needs no made-up ones."""

    rules: np.ndarray
    coverage: np.ndarray
    hits: np.ndarray
    counts: np.ndarray
    settled: np.ndarray

    def add(self, evidence: np.ndarray, agree: np.ndarray) -> None:
        """Count a sample for each rule that it meets and that demands all that its own rule did."""
        rules = self.rules[unsettled := ~self.settled]
        fits = (evidence @ np.hstack([rules, ~rules]).T.astype(np.float32) == 0).astype(np.float32)
        self.hits[unsettled] += agree.astype(np.float32) @ fits
        self.counts[unsettled] += fits.sum(0)


class Search:
    """Bottom-up beam search for the rule of highest coverage whose precision reaches the threshold.

    Args:
        rules: The conditions to build from.
        real: The prediction on each of `rules.real_samples`.
        oracle: Asks about any other neighbours.
        generator: Draws them.
    """

    def __init__(
        self,
        rules: Rules,
        real: np.ndarray,
        oracle: Oracle,
        generator: np.random.Generator,
        threshold: float,
        delta: float,
        beam: int,
        max_length: int | None,
    ) -> None:
        self._rules, self._real, self._oracle, self._generator = rules, oracle.agrees(real), oracle, generator
        self._threshold, self._delta, self._beam, self._max_length = threshold, delta, beam, max_length
        self._tests, self._spent = 0, False
        self._reserve = min(2 * self._least_test, oracle.left // 2)
        self._pool: list[tuple[np.ndarray, np.ndarray]] = []
        self._failed: set[bytes] = set()
        self._ceiling = 1.0
        self._nothing = np.zeros((1, len(rules.part)), bool)
        self._leader = (-1.0, self._nothing[0], 0.0)  # the highest lower bound, its rule and its precision
        self._proposal: _Proposal | None = None

    def run(self) -> Asking[Tested]:
        """Return the anchor, or else the most precise rule found."""
        while self._tests < _MOST_TESTS and (proposal := (yield from self._propose())):
            tested = yield from self._test(proposal.rule, proposal.precision, proposal.settled)
            if tested.lower_bound >= self._threshold or self._oracle.left < self._least_test:
                return tested
            if self._failed:  # rules this wide look better to the search than they are, so it backs off
                self._ceiling = _BACK_OFF * tested.coverage
            self._failed.add(tested.rule.tobytes())
        return (yield from self._test(self._leader[1], self._leader[2], False))

    def _propose(self) -> Asking[_Proposal | None]:
        """Grow rules for as long as any is wider than the widest good one; then try to loosen that one."""
        self._proposal, rules, self._leader = None, self._nothing, (-1.0, *self._leader[1:])
        while len((arms := self._arms(rules)).rules):
            yield from self._top_up(arms, self._rules.step // 2)
            yield from self._screen(arms)
            pooled = len(self._pool)
            if not len((arms := self._wider(arms)).rules):
                break
            for chosen in islice(
                kl_lucb(arms.hits, arms.counts, self._beam, self._delta, _TOLERANCE), _ROUNDS
            ):
                if not (yield from self._sample(arms, chosen.repeat(self._rules.step))):
                    break
            chosen = ranked(arms.hits, arms.counts)[: self._beam]
            # A sample of a rule counts for many of its extensions at once.
            yield from self._top_up(arms, 4 * self._rules.step, chosen)
            if len(self._pool) > pooled:
                yield from self._screen(arms)
            rules = self._extended(arms.rules[chosen])
        while (proposal := self._proposal) is not None:
            arms = self._arms(proposal.rule & ~self._rules.implies.T[proposal.rule])
            yield from self._top_up(arms, self._rules.step // 2)
            yield from self._screen(arms)
            if self._proposal is proposal:
                break
        return self._proposal

    def _extended(self, beam: np.ndarray) -> np.ndarray:
        rules = (beam[:, None] | self._rules.implies)[~beam]
        if self._max_length is not None and len(rules):
            rules = rules[[len(set(self._rules.part[rule])) <= self._max_length for rule in rules]]
        return np.asarray(rules[: 0 if self._spent else None])

    @property
    def _floor(self) -> float:
        return self._proposal.coverage if self._proposal else -1.0

    def _wider(self, arms: _Arms) -> _Arms:
        return _Arms(*(values[arms.coverage > self._floor] for values in vars(arms).values()))

    def _arms(self, rules: np.ndarray) -> _Arms:
        """Return the distinct rules that are wider than the proposal, with all samples so far counted."""
        rules = rules[list({rule.tobytes(): index for index, rule in enumerate(rules)}.values())]
        coverage, hits, counts = self._rules.tally(rules, self._real)
        settled = counts >= self._least_test  # the others are judged on repaired rows alone, as their test is
        arms = self._wider(_Arms(rules, coverage, hits * settled, counts * settled, settled))
        if self._pool and not arms.settled.all():
            self._pool = [(np.vstack([e for e, _ in self._pool]), np.concatenate([a for _, a in self._pool]))]
            arms.add(*self._pool[0])
        return arms

    def _sample(self, arms: _Arms, chosen: np.ndarray) -> Asking[bool]:
        """Ask about a neighbour for each entry of `chosen`. Return whether there were any to ask about."""
        rules = arms.rules[chosen[~arms.settled[chosen]]]
        if not len(rules) or self._spent:
            return False
        neighbours, met = self._rules.sample(rules, self._generator)
        if (agree := (yield from self._oracle.ask(neighbours, self._reserve))) is None:
            self._spent = True
            return False
        self._pool.append((np.hstack([~met, rules]).astype(np.float32), agree))
        arms.add(*self._pool[-1])
        return True

    def _top_up(self, arms: _Arms, count: int, chosen: np.ndarray | None = None) -> Asking[None]:
        chosen = np.arange(len(arms.rules)) if chosen is None else chosen
        yield from self._sample(arms, chosen.repeat(np.maximum(count - arms.counts[chosen], 0).astype(int)))

    def _screen(self, arms: _Arms) -> Asking[None]:
        """Look closer at the rules that may be precise enough, and propose the widest likely one."""
        threshold, more = self._threshold, max(self._rules.step, math.ceil(0.8 / (1 - self._threshold)))
        untested = arms.coverage <= self._ceiling
        if self._failed:
            untested &= np.array([rule.tobytes() not in self._failed for rule in arms.rules], bool)
        # The test of a settled rule has no more samples than the search had, so it needs a margin.
        level = np.where(arms.settled, -math.log(self._risk), 1.0 + 2 * self._tests)
        for turn in range(_SCREENING_ROUNDS + 1):
            open_ = untested & (arms.coverage > self._floor)
            if not (open_ & (arms.hits >= min(self._leader[0], threshold) * arms.counts)).any():
                return
            low = np.where(open_, kl_lower(arms.hits, arms.counts, level), -1)
            means = (arms.hits + 0.5) / (arms.counts + 0.5)
            if low.max() > self._leader[0]:
                self._leader = (low.max(), arms.rules[low.argmax()], means[low.argmax()])
            order = np.lexsort((-low, -arms.coverage))
            for index in order[low[order] >= threshold][:1]:
                self._proposal = _Proposal(
                    arms.rules[index], arms.coverage[index], means[index], arms.settled[index]
                )
            hopeful = (
                open_ & ~arms.settled & (arms.hits >= threshold * arms.counts) & (arms.coverage > self._floor)
            )
            chosen = order[hopeful[order]][: 2 * (turn < _SCREENING_ROUNDS)]
            if not (yield from self._sample(arms, chosen.repeat(more << turn))):
                return

    @property
    def _risk(self) -> float:
        return self._delta / ((self._tests + 1) * (self._tests + 2))

    @property
    def _least_test(self) -> int:
        """The size of a test that forgives one disagreement."""
        return math.ceil(1.6 * math.log(self._risk) / math.log(self._threshold))

    def _test(self, rule: np.ndarray, expected: float, settled: bool) -> Asking[Tested]:
        """Measure a rule on its real samples, or on as many as that precision needs to pass 9 times in 10."""
        threshold, least, risk = self._threshold, self._least_test, self._risk
        spread = ndtri(0.9) * math.sqrt(expected * (1 - expected)) - ndtri(risk) * math.sqrt(
            threshold * (1 - threshold)
        )
        needed = (spread / (expected - threshold)) ** 2 if expected > threshold else 0
        count = math.ceil(min(max(needed, least), _LARGEST_TEST * least))
        sizes = (_LARGEST_TEST * least, least) if settled else (count, count)
        neighbours = self._rules.fresh(rule, *sizes, self._generator)
        if (agree := (yield from self._oracle.ask(neighbours, test=True))) is None:
            agree = yield from self._oracle.ask(neighbours := neighbours[: self._oracle.left], test=True)
        assert agree is not None
        self._tests += 1
        bound = exact_lower_bound(int(agree.sum()), len(agree), risk)
        return Tested(rule, float(self._rules.tally(rule[None], self._real)[0][0]), neighbours, agree, bound)
