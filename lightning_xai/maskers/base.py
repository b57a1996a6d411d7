"""What a perturbation method knows of any kind of data: parts, masks over them, and neighbours.

In a mask, True means that the part is kept. A neighbour is a row of integers from which a masker can build an
input. All its randomness is already in that row, so inputs can be built in chunks of any size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from lightning_xai.maskers.rules import Rules
from lightning_xai.model.batching import joined
from lightning_xai.model.predictor import P
from lightning_xai.stats.threads import one_torch_thread

_KERNEL_WIDTH = 0.25
_OCCLUSION_DRAWS = 32


@dataclass(frozen=True)
class Masks:
    """Masks with LIME's weight of each, and whether they were drawn two by two."""

    kept: np.ndarray
    weights: np.ndarray
    paired: bool = False


class Parts(ABC):
    """The parts of one sample.

    Attributes:
        names: What to call each part.
        random: Whether one mask can give different inputs.
        shared: Whether the samples of one batch have mostly the same neighbours.
        batch_size: How many inputs to build at a time, unless the user says.
        num_samples: LIME's default number of neighbours.
        budget: Anchors' default number of model queries.
        fills: Over how many different fills of the hidden parts SHAP takes its mean.
        fills_per_mask: How many of these one of its `num_samples` stands for.
    """

    names: list[str]
    random = shared = False
    batch_size: int
    num_samples: int
    budget: int
    fills = fills_per_mask = 1

    def __len__(self) -> int:
        return len(self.names)

    @property
    def features(self) -> list[str]:
        """What the parts have in common with those of other samples: words, or the names of columns."""
        return self.names

    @property
    def levels(self) -> np.ndarray:
        """The share of the background below each part's value; NaN where values have no order."""
        return np.full(len(self), np.nan)

    @abstractmethod
    def build(self, neighbours: np.ndarray) -> Any:
        """Return the inputs, as a batch of the kind that the user passed."""

    @abstractmethod
    def rules(self) -> Rules:
        """Return the conditions from which Anchors builds its rules."""

    def masks(self, count: int, width: float | None, generator: np.random.Generator) -> Masks:
        """Draw LIME's masks. Each comes with its opposite, which cancels much of what parts do in pairs."""
        half = generator.random(((count + 1) // 2, len(self))) < 0.5
        masks = np.stack([half, ~half], 1).reshape(-1, len(self))[:count]
        return Masks(masks, self.closeness(masks, width), paired=True)

    def chances(self, masks: np.ndarray) -> np.ndarray:
        """Return the probability of each of these masks in LIME's neighbourhood."""
        return np.full(len(masks), 0.5 ** len(self))

    def closeness(self, masks: np.ndarray, width: float | None) -> np.ndarray:
        """Return LIME's weight of each mask: a Gaussian of its cosine distance from the whole sample."""
        distance = 1 - np.sqrt(masks.mean(1))
        return np.exp(-0.5 * (distance / (width or _KERNEL_WIDTH)) ** 2)

    def draw(self, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return a neighbour for each mask: the mask, and a number that decides any random fill."""
        seeds = generator.integers(2**31, size=len(masks)) if self.random else np.zeros(len(masks))
        return self.filled(masks, seeds)

    def filled(self, masks: np.ndarray, fills: np.ndarray) -> np.ndarray:
        """Return neighbours that have the sample's own kept parts, and the others from one of the `fills`."""
        return np.column_stack([masks, fills]).astype(np.int32)

    def changes(self) -> np.ndarray:
        """Return (fills, parts): where hiding a part may change the sample."""
        return np.ones((self.fills, len(self)), bool)

    def occlusions(self, generator: np.random.Generator) -> np.ndarray:
        """Return equally many neighbours for each part in turn, in which it alone is hidden."""
        return self.draw(
            ~np.eye(len(self), dtype=bool).repeat(_OCCLUSION_DRAWS if self.random else 1, 0), generator
        )

    def spread(self, weights: Tensor) -> Tensor:
        """Return the map of a weight per part."""
        return weights

    def pool(self, values: np.ndarray) -> np.ndarray:
        """Return each part's largest value, from a value per column or token of the input."""
        return values

    def bind(self, model: P, neighbours: np.ndarray) -> tuple[P, Any]:
        """Return the inputs of a few neighbours, and the model to give them to."""
        return model, self.build(neighbours)

    def score(
        self, model: P, neighbours: np.ndarray, ask: Callable[[P, Any], Tensor], batch_size: int | None
    ) -> np.ndarray:
        """Return `ask(model, inputs)` for each neighbour, with one batch of inputs in memory at a time."""
        size = batch_size or self.batch_size
        with ExitStack() as stack:
            if model.module is None and model.faster is nullcontext:  # it may well compute in NumPy
                model = replace(model, faster=stack.enter_context(one_torch_thread()))
            answers = joined(lambda rows: ask(*self.bind(model, neighbours[rows])), len(neighbours), size)
        return answers.cpu().numpy()


class Masker(ABC):
    """Names the parts of samples of one kind, and says what takes the place of a hidden part."""

    @abstractmethod
    def split(self, inputs: Any) -> list[Parts]:
        """Return the parts of each sample of a batch."""

    @property
    def lacks_background(self) -> int:
        """How many samples of the data it still needs as its background."""
        return 0

    def with_background(self, background: Any) -> "Masker":
        """Return a copy that has its background."""
        return self

    def adapt(self, model: P) -> P:
        """Return the model as a function of what this masker builds."""
        return model
