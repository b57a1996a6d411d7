"""The conditions on a table's row: equalities and one-sided ranges."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_xai.maskers.rules import Rules
from lightning_xai.maskers.tabular.background import Background


class Ranges(Rules):
    """Those that some of the background's rows meet, but not all.

    Args:
        background: The typical rows.
        codes: The explained row's bin or category of each feature.
        texts: Its values, as text.

    Attributes:
        background: As given.
        members: For each condition, which of the background's `counted` neighbours meet it, as bits.
    """

    def __init__(self, background: Background, codes: np.ndarray, texts: Sequence[str | None]) -> None:
        self.background, self._texts = background, texts
        own = [background.conditions(feature, code) for feature, code in enumerate(codes.tolist())]
        self.part, self._low, self._high = np.concatenate([spans for spans, _ in own]).T
        self.members = np.concatenate([members for _, members in own])

    def coverage(self, rule: list[int]) -> float:
        meeting = np.bitwise_and.reduce(self.members[rule]).view(np.uint8)
        return float(np.unpackbits(meeting, count=len(self.background), bitorder="little").mean())

    def _spans(self, rule: list[int]) -> dict[int, tuple[int, int]]:
        chosen = {int(part): [one for one in rule if self.part[one] == part] for part in self.part[rule]}
        return {part: (int(self._low[own].max()), int(self._high[own].min())) for part, own in chosen.items()}

    def describe(self, rule: list[int]) -> list[str]:
        features, texts = self.background.features, self._texts
        return [features[part].describe(*span, texts[part]) for part, span in self._spans(rule).items()]

    def holds(self, rule: list[int], inputs: Any) -> np.ndarray:
        table = self.background.align(inputs)
        inside = np.ones(len(table), bool)
        for index, (low, high) in self._spans(rule).items():
            feature = self.background.features[index]
            codes = feature.codes(feature.read(table))
            inside &= (codes >= low) & (codes <= high)
        return inside
