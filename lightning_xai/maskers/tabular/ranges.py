"""The conditions on a table's row: equalities and one-sided ranges.

A rule is judged on the background rows that meet it. One half of them serves the search, and the other the
test. Where too few meet it, other rows are repaired: each feature that breaks the rule takes the value of a
random row that keeps it.
"""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import compress
from operator import and_
from typing import Any

import numpy as np

from lightning_xai.maskers.rules import Rules
from lightning_xai.maskers.tabular.background import Background, as_bits
from lightning_xai.records.columns import as_texts

_MOST_SEARCHED_ROWS = 16_384


class Ranges(Rules):
    """Coverage is the share of the background that meets the whole rule.

    Args:
        background: The typical rows.
        codes: The explained row's bin or category of each feature.
        texts: Its values, as text.
        own: The number by which a neighbour refers to that row.
    """

    beam, step = 8, 32

    def __init__(
        self, background: Background, codes: np.ndarray, texts: Sequence[str | None], own: int
    ) -> None:
        self._background, self._codes, self._texts, self._own = background, codes, texts, own
        self._half, spans = len(background) // 2, []
        for index, (feature, code) in enumerate(zip(background.features, codes.tolist(), strict=True)):
            last = feature.missing - 1
            if feature.edges is None or code > last:
                reach = [(code, code)]
            else:
                reach = [
                    *((0, high) for high in range(code, last)),
                    *((low, last) for low in range(1, code + 1)),
                ]
            everything = (0, len(background))
            spans += [(index, *span) for span in reach if background.span(index, *span) != everything]
        self.part, self._low, self._high = np.array(spans, int).reshape(-1, 3).T
        self._start, self._stop = np.array([background.span(*span) for span in spans], int).reshape(-1, 2).T
        self._members = [background.members(*span) for span in spans]
        same = self.part[:, None] == self.part
        self.implies = same & (self._low[:, None] >= self._low) & (self._high[:, None] <= self._high)
        self._tighter = self.implies - np.eye(len(spans), dtype=np.float32)

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(self.part, return_index=True)

    def real_samples(self, most: int) -> np.ndarray:
        rows = np.arange(min(self._half, most, _MOST_SEARCHED_ROWS))
        return np.broadcast_to(rows[:, None], (len(rows), len(self._codes)))

    def tally(self, rules: np.ndarray, agree: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # What all the rules demand is looked up once, and of each rule only its tightest further conditions.
        shared = rules.all(0)
        members, rows = self._members, (1 << len(self._background)) - 1
        meeting = [reduce(and_, compress(members, np.atleast_1d(shared)), rows)] * len(rules)
        own = rules & ~shared & ~(rules.astype(np.float32) @ self._tighter).astype(bool)
        for rule, condition in zip(*(index.tolist() for index in own.nonzero()), strict=True):
            meeting[rule] &= members[condition]
        counts = [
            np.array([(rows & some).bit_count() for rows in meeting], float)
            for some in (rows, as_bits(agree), (1 << len(agree)) - 1)
        ]
        return counts[0] / len(self._background), counts[1], counts[2]

    def fresh(self, rule: np.ndarray, count: int, least: int, generator: np.random.Generator) -> np.ndarray:
        codes = self._background.codes[self._half :, self.part[rule]]
        meets = ((codes >= self._low[rule]) & (codes <= self._high[rule])).all(1)
        real = generator.permutation(np.flatnonzero(meets))[:count]
        others = np.resize(generator.permutation(len(codes)), max(least - len(real), 0))
        rows = self._half + np.concatenate([real, others])
        return self._repair(rows, rule[None].repeat(len(rows), 0), generator)[0]

    def sample(self, rules: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self._repair(generator.integers(max(self._half, 1), size=len(rules)), rules, generator)

    def _repair(
        self, rows: np.ndarray, rules: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        background = self._background
        neighbours, codes = rows[:, None].repeat(len(self._codes), 1), background.codes[rows]
        found = codes[:, self.part]
        broken = rules & ((found < self._low) | (found > self._high))
        if broken.any():
            features, firsts = self._blocks
            sample, block = np.nonzero(np.logical_or.reduceat(broken, firsts, 1))
            start = np.maximum.reduceat(rules * self._start, firsts, 1)[sample, block]
            stop = np.minimum.reduceat(np.where(rules, self._stop, len(background)), firsts, 1)[sample, block]
            feature = features[block]
            donors = background.at(
                feature, start + (generator.random(len(start)) * (stop - start)).astype(int)
            )
            neighbours[sample, feature] = np.where(stop > start, donors, self._own)
            codes[sample, feature] = np.where(
                stop > start, background.codes[donors, feature], self._codes[feature]
            )
            found = codes[:, self.part]
        return neighbours, (found >= self._low) & (found <= self._high)

    def _spans(self, rule: np.ndarray) -> dict[int, tuple[int, int]]:
        chosen = {int(part): rule & (self.part == part) for part in self.part[rule]}
        return {part: (int(self._low[own].max()), int(self._high[own].min())) for part, own in chosen.items()}

    def describe(self, rule: np.ndarray) -> list[str]:
        features, texts = self._background.features, self._texts
        return [features[part].describe(*span, texts[part]) for part, span in self._spans(rule).items()]

    def holds(self, rule: np.ndarray, inputs: Any) -> np.ndarray:
        table = self._background.align(inputs)
        inside = np.ones(len(table), bool)
        for index, (low, high) in self._spans(rule).items():
            feature = self._background.features[index]
            codes = feature.codes(values := feature.read(table))
            inside &= (codes >= low) & (codes <= high)
            if low < 0:  # of the categories that the background lacks, only the row's own
                inside &= np.array(as_texts(values), object) == self._texts[index]
        return inside
