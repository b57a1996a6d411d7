"""Keeping errors of the weakest classes, which are known only when a pass ends."""

from collections.abc import Callable

import numpy as np

from lightning_xai.engine.samples import Batch, Sample

_FEW_CLASSES, _CANDIDATES, _MOST_VALUES = 20, 5, 2**26


class WeakClasses:
    """With many classes, a random share of the errors has hardly any of one class.

    So this holds the errors of the classes that look worst so far, and drops those that turn out better.

    Args:
        count: How many previews a pass makes. This adds half as many.
    """

    def __init__(self, count: int) -> None:
        self._count, self._held = count, list[Sample]()
        self._tallies = np.zeros((2, 0))  # errors and samples, by class

    def _rates(self) -> np.ndarray:
        return np.asarray(self._tallies[0] / (self._tallies[1] + 1))

    def offer(self, batch: Batch, classes: int, has_preview: Callable[[str], bool]) -> None:
        """Count a batch, and keep those of its errors that may be wanted."""
        if classes <= _FEW_CLASSES or not self._count:
            return
        labels, wrong = batch.results.label, np.flatnonzero(batch.wrong)
        self._tallies = self._tallies if self._tallies.shape[1] == classes else np.zeros((2, classes))
        self._tallies += [np.bincount(one, minlength=classes) for one in (labels[wrong], labels)]
        rows = [row for row in wrong if not has_preview(str(batch.ids[row].as_py()))]
        size = self._held[0].inputs.numel() if self._held and hasattr(self._held[0].inputs, "numel") else 1
        room, held = min(_CANDIDATES * self._count, _MOST_VALUES // size), self._held
        rates = self._rates()[[*(one.label for one in held), *labels[rows]]]
        self._held = [
            held[place] if place < len(held) else batch.sample(rows[place - len(held)], None, to_show=True)
            for place in np.argsort(-rates, kind="stable")[:room]
        ]

    def take(self) -> dict[str, Sample]:
        """End a pass, and return the errors of its weakest classes by id."""
        held, self._held = self._held, []
        self._tallies /= 2  # the last pass says much about the next
        return {str(one.id): one for one in held[: self._count // 2]}
