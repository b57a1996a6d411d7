"""The result that every map method returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_xai.maskers.base import Parts
from lightning_xai.model.batching import choose_batch_size, in_batches
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.report import Card
from lightning_xai.render.heat import colour_key
from lightning_xai.render.html import to_html
from lightning_xai.render.notebook import MOST_CARDS, map_card
from lightning_xai.render.parts import class_bars, strongest, weights_card
from lightning_xai.tasks.base import Task, TaskModel
from lightning_xai.tasks.classification.task import Versus

Classes = int | Sequence[Any] | Tensor | np.ndarray  # or a task's other labels and targets
Target = Classes | str | Versus | Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Explanation:
    """A raw map per sample, on the model's device.

    Attributes:
        values: The maps, (N, height, width) for images.
        target: What each map explains: for a classifier its class, (N,), or the two of a `Versus`; -1 for a
            function.
        logits: The model's outputs for the inputs: for a classifier (N, classes) or (N, 1).
        inputs: What was explained, with its channels first, for showing the maps.
        signed: Whether a map speaks for and against its target.
    """

    values: Tensor
    target: Tensor
    logits: Tensor
    inputs: Tensor | None = field(default=None, kw_only=True, repr=False)
    signed: ClassVar[bool] = False

    def _repr_html_(self) -> str | None:
        if self.inputs is None:
            return None
        shown = zip(self.inputs[:MOST_CARDS], self.values, self.target, strict=False)
        cards = [
            map_card(f"Sample {row}{_for(target)}", inputs, values, self.signed)
            for row, (inputs, values, target) in enumerate(shown)
        ]
        return to_html(cards, colour_key(self.signed) if self.inputs.ndim > 2 else "The strongest positions.")


def _for(target: Tensor) -> str:
    plain = target.numel() <= 2 and not target.is_floating_point() and bool((target >= 0).all())
    return f", for {' and not '.join(map(str, target.view(-1).tolist()))}" * plain


@dataclass(frozen=True)
class PartsExplanation(Explanation):
    """A signed weight per part. For an image, `values` shares each weight out over the part's pixels.

    Attributes:
        weights: (N, parts), padded with zeros where a sample has fewer parts than another.
        parts: Each sample's parts, with their `names`, and for an image its `segments`.
        class_names: For showing the result.
        task: Names the targets when the result is shown.
    """

    weights: Tensor
    parts: list[Parts] = field(repr=False)
    class_names: Sequence[str] | None = field(repr=False)
    task: Task = field(repr=False)

    def top(self, row: int = 0, count: int = 10) -> list[tuple[str, float]]:
        """Return one sample's strongest parts by name, with their weights to four decimals."""
        weights = to_numpy(self.weights[row])
        return [(self.parts[row].names[i], round(float(weights[i]), 4)) for i in strongest(weights, count)]

    def card(self, row: int, title: str, space: PixelSpace | None = None) -> Card:
        """Return what is shown of one sample."""
        parts, errors = self.parts[row], self._errors(row)
        whose = self.task.target_name(self.target[row], self.class_names)
        if self.task.graded:
            score = float(self.task.score(self.logits[row, None], self.target[row, None], "probability"))
            whose = f"{'the output' if self.task.name == 'regression' else whose} ({score:.4g})"
        return weights_card(
            ", ".join([f"{title}: weights for {whose}", *self._remarks(row)]),
            parts,
            to_numpy(self.weights[row, : len(parts)]),
            None if errors is None else to_numpy(errors),
            [] if self.task.graded else class_bars(self.logits[row], self.class_names),
            space,
        )

    def _errors(self, row: int) -> Tensor | None:
        return None

    def _remarks(self, row: int) -> list[str]:
        return []

    def _repr_html_(self) -> str:
        return to_html(
            [self.card(row, f"Sample {row}") for row in range(min(len(self.parts), MOST_CARDS))],
            colour_key(True),
        )


def explain_in_batches(
    model: TaskModel,
    inputs: Tensor,
    target: Target | None,
    batch_size: int | None,
    explain: Callable[..., list[Tensor]],
    also: Sequence[Classes] = (),
) -> list[Tensor]:
    """Call `explain(model, inputs, target, *also)` batch by batch, and join the tensors that it returns."""
    targets = [None if one is None else model.task.targets(one, len(inputs)) for one in (target, *also)]
    parts = in_batches(
        lambda rows: explain(
            model.rows(rows), inputs[rows], *(one if one is None else one[rows] for one in targets)
        ),
        len(inputs),
        choose_batch_size(inputs, batch_size),
    )
    return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
