"""The ways in which a step turns scores into a class, as one rule that can be applied again."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.model.devices import constant


def logit(probability: float) -> float:
    """Return the logit at which a sigmoid reaches a probability."""
    if not 0 < probability < 1:
        return math.copysign(math.inf, probability - 0.5)
    return math.log(probability / (1 - probability))


def prior_offsets(prior: tuple[float, ...], width: int, competing: bool) -> tuple[float, ...]:
    """Return what to add to each of `width` logits to multiply the classes' probabilities by `prior`."""
    if len(prior) != max(width, 2) or not competing:
        need = f"a weight for each of the {max(width, 2)} classes" if competing else "classes that compete"
        raise ValueError(
            f"`prior` needs {need}, got {len(prior)} weights. For a yes or no, pass `threshold`."
        )
    return (math.log(prior[1] / prior[0]),) if width == 1 else tuple(map(math.log, prior))


def with_offsets(logits: Tensor, offsets: tuple[float, ...]) -> Tensor:
    """Return (N, classes, *positions) logits with a number added to each class's."""
    if not offsets:
        return logits
    return logits + constant(offsets, logits.dtype, logits.device).view(-1, *[1] * (logits.ndim - 2))


@dataclass(frozen=True)
class Rule:
    """By default the class is that of the largest logit, and for a single logit whether it is above 0.

    Attributes:
        versus_rest: Read only this class, against all others, as a binary model.
        sign: -1 if the smallest score wins, or if being below the cut means yes.
        cuts: The logit above which a binary model says yes: one for all columns, or one for each.
        multilabel: Whether each column is a label of its own.
        column: Which of these to read, as a binary model.
        ordinal: Whether column k says that the class is above k. The class is the number that say so.
        classes_of: The class that each column stands for, if not its own index.
        width: With `classes_of`, how many classes there are.
    """

    versus_rest: int | None = None
    sign: int = 1
    cuts: tuple[float, ...] = (0.0,)
    multilabel: bool = False
    column: int | None = None
    ordinal: bool = False
    classes_of: tuple[int, ...] | None = None
    width: int = 0

    @property
    def each(self) -> bool:
        """Whether the columns of the scores do not compete, so that each has its own sigmoid."""
        return self.multilabel or self.ordinal

    def for_label(self, column: int) -> "Rule":
        """Return the rule for one label of a multilabel model."""
        return replace(self, column=column, cuts=(self.cuts[column % len(self.cuts)],))

    def logits(self, scores: Tensor) -> Tensor:
        """Return a logit per class, or a binary model's one, from the logits that the model gave."""
        if self.versus_rest is not None:
            others = scores.index_fill(1, scores.new_tensor([self.versus_rest], dtype=torch.long), -math.inf)
            scores = scores[:, self.versus_rest, None] - others.logsumexp(1, keepdim=True)
        scores = scores if self.sign > 0 else -scores
        if self.column is not None:
            return scores[:, self.column, None]
        if self.ordinal:
            scores = _between_levels(scores)
        if self.classes_of is None:
            return scores
        index = scores.new_tensor(self.classes_of, dtype=torch.long).expand_as(scores)
        return scores.new_full((len(scores), self.width), -math.inf).scatter_reduce(1, index, scores, "amax")

    def classes(self, logits: Tensor) -> Tensor:
        """Return the class of each row of what `logits` gave."""
        if logits.shape[1] == 1:
            return (logits[:, 0] > self.cuts[0]).long()
        return logits.argmax(1) if self._by_largest else (self._levels(logits) > 0).sum(1)

    def lead(self, logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
        """Return a smooth number that passes 0 where each row's class goes from its label towards a rival."""
        if logits.shape[1] > 1 and self._by_largest:
            return (logits.gather(1, rivals[:, None]) - logits.gather(1, labels[:, None]))[:, 0]
        levels = logits - self.cuts[0] if logits.shape[1] == 1 else self._levels(logits)
        down = rivals < labels
        return levels.gather(1, (labels - down.long())[:, None])[:, 0] * (1 - 2 * down.long())

    @property
    def _by_largest(self) -> bool:
        return not self.ordinal and self.cuts == (0.0,)

    def _levels(self, logits: Tensor) -> Tensor:
        """Return by how much the log-odds that the class is above each level pass the cut."""
        below, above = logits.logcumsumexp(1)[:, :-1], logits.flip(1).logcumsumexp(1).flip(1)[:, 1:]
        return above - below - self.cuts[0]


def plain_rule(
    width: int,
    multilabel: bool,
    threshold: tuple[float, ...] | None,
    versus_rest: int | None = None,
    is_raw: bool = False,
) -> Rule:
    """Return the rule for scores that no step has decided on. A raw score's threshold is in its own units."""
    versus_rest = None if (width, versus_rest) == (2, 1) else versus_rest
    if threshold is not None and width > 2 and not multilabel and versus_rest is None:
        raise ValueError(
            f"`threshold` is for binary, ordinal and multilabel models, but this one has {width} classes."
        )
    if threshold is not None and not is_raw and not all(0 < cut < 1 for cut in threshold):
        raise ValueError(
            "`threshold` must be a probability between 0 and 1, since the model gives logits or "
            f"probabilities; got {threshold[0] if len(threshold) == 1 else list(threshold)}."
        )
    cuts = threshold if threshold and is_raw else tuple(map(logit, threshold or (0.5,)))
    return Rule(versus_rest, cuts=cuts, multilabel=multilabel)


def _between_levels(levels: Tensor) -> Tensor:
    """Return log P(class = k), the difference of two sigmoids, from the logits of P(class > k)."""
    ordered = levels.sort(1, descending=True).values
    gaps = (ordered[:, :-1] - ordered[:, 1:]).clamp_min(1e-12)
    inner = F.pad(torch.log(-torch.expm1(-gaps)), (1, 1))
    return F.pad(F.logsigmoid(ordered), (1, 0)) + F.pad(F.logsigmoid(-ordered), (0, 1)) + inner
