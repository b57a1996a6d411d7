"""Pasting parts of donors into samples of other classes, and seeing whose class the model names."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.functional.gradients.saliency import saliency
from lightning_xai.functional.perturbation.masking import default_masker
from lightning_xai.functional.perturbation.window_scores import Replacer
from lightning_xai.functional.perturbation.windows import Size, Windows
from lightning_xai.maskers.base import Masker
from lightning_xai.maskers.tabular.rows import RowParts
from lightning_xai.maskers.text.masker import TextMasker, TextParts
from lightning_xai.model.batching import choose_batch_size, logits_in_batches
from lightning_xai.model.inputs import kind_of, take
from lightning_xai.records.columns import to_numpy
from lightning_xai.tasks.base import TaskModel

PEAK = "each sample's own peak"
_MOST_WORDS, _LEAST_TEXTS, _LEAST_SCREENED = 64, 3, 25


@dataclass(frozen=True)
class Candidates:
    """What gets pasted.

    Attributes:
        names: What to call each.
        boxes: Where each lies, as (top, left, height, width), if it has one place.
        classes: (samples, candidates): the class of the donor that each sample gets it from.
    """

    names: list[str]
    boxes: list[tuple[int, ...] | None]
    classes: np.ndarray


def pick_donors(labels: np.ndarray, right: np.ndarray, seed: int) -> np.ndarray:
    """Return for each sample a random one of another class: one that the model gets right, if any."""
    if len(np.unique(labels)) < 2:
        raise ValueError("A donor must be of another class, but all the samples have one label.")
    generator, donors = np.random.default_rng(seed), np.empty(len(labels), int)
    for label in np.unique(labels):
        own = labels == label
        donors[own] = generator.choice(
            np.flatnonzero(~own & right if (~own & right).any() else ~own), own.sum()
        )
    return donors


class WindowPaster:
    """Pastes each window of an image or a signal, or each feature of a row, at its own place."""

    def __init__(
        self,
        inputs: Any,
        labels: np.ndarray,
        right: np.ndarray,
        seed: int,
        window: Size | None,
        stride: Size | None,
        masker: Masker | None,
        peaks: bool,
    ) -> None:
        self.donors, self._inputs = pick_donors(labels, right, seed), inputs
        inputs = self._rows(slice(1))
        self._windows, self._peaks = None, peaks and inputs.ndim == 4
        boxes: list[tuple[int, ...] | None]
        if inputs.ndim == 2 and window is None:
            parts = masker.split(take(inputs, slice(1)))[0] if masker else None
            names = [
                str(name) for name in getattr(inputs, "columns", [f"x{n}" for n in range(inputs.shape[1])])
            ]
            self._owners = np.arange(inputs.shape[1])
            if isinstance(parts, RowParts):
                names, self._owners = [one.name for one in parts.background.features], parts.background.owners
            boxes = [None] * len(names)
        else:
            self._layout = window, stride
            self._windows = Windows.over(torch.as_tensor(inputs[:1]), window, stride)
            low, high = self._windows.boxes()
            boxes = list(map(tuple, np.hstack([low, high - low]).tolist()))
            size = "x".join(map(str, self._windows.size))
            names = [f"the {size} window at {', '.join(map(str, corner))}" for corner in low.tolist()]
        names, boxes = [*names, *[PEAK] * self._peaks], [*boxes, *[None] * self._peaks]
        self.candidates = Candidates(names, boxes, labels[self.donors, None].repeat(len(names), 1))

    def needs_whole_passes(self, model: TaskModel, rows: np.ndarray, batch_size: int | None) -> bool:
        """Tell whether each of many windows costs a whole forward pass, as in a transformer."""
        if self._windows is None or self._peaks or len(self._windows) < _LEAST_SCREENED:
            return False
        replacer, donors, windows = self._replacer(model, rows, batch_size)
        return replacer.patches(donors, windows) is None

    def _replacer(
        self, model: TaskModel, rows: np.ndarray, batch_size: int | None
    ) -> tuple[Replacer, Tensor, Windows]:
        inputs, donors = model.place(self._rows(rows)), model.place(self._rows(self.donors[rows]))
        replacer = Replacer(model, inputs, lambda sample, logits: model.task.predict(logits), batch_size)
        return replacer, donors, Windows.over(inputs, *self._layout)

    def _rows(self, rows: Any) -> Any:
        """The inputs may be a list of samples, so that no second copy of all of them is needed."""
        found = take(self._inputs, rows)
        return torch.stack(found) if isinstance(found, list) else found

    def predictions(self, model: TaskModel, rows: np.ndarray, batch_size: int | None) -> np.ndarray:
        """Return the (rows, candidates) predictions. `model` has the extras of those rows."""
        inputs, donors = self._rows(rows), self._rows(self.donors[rows])
        if hasattr(inputs, "iloc"):
            groups = [inputs.columns[self._owners == owner] for owner in range(self._owners.max() + 1)]
            pasted = (inputs.assign(**{name: donors[name].array for name in group}) for group in groups)
            return np.column_stack([model.predictions(frame) for frame in pasted])
        inputs, donors = model.place(inputs), model.place(donors)
        replacer = Replacer(model, inputs, lambda sample, logits: model.task.predict(logits), batch_size)
        if self._windows is None:
            owners = torch.as_tensor(self._owners, device=inputs.device)
            return to_numpy(
                replacer.masks(donors, int(owners.max()) + 1, lambda sample, index: owners != index[:, None])
            )
        predicted = replacer.windows(donors, Windows.over(inputs, *self._layout))
        if self._peaks:
            moved = logits_in_batches(
                model, self.at_peaks(model, inputs, donors), choose_batch_size(inputs, batch_size)
            )
            predicted = torch.column_stack([predicted, model.task.predict(moved)])
        return to_numpy(predicted)

    def again(
        self, model: TaskModel, rows: np.ndarray, columns: np.ndarray, batch_size: int | None
    ) -> np.ndarray:
        """Return those predictions for some of the windows."""
        replacer, donors, windows = self._replacer(model, rows, batch_size)
        chosen = torch.tensor(columns, device=donors.device)
        return to_numpy(
            replacer.masks(donors, len(chosen), lambda sample, index: windows.kept(chosen[index]))
        )

    def at_peaks(self, model: TaskModel, inputs: Tensor, donors: Tensor) -> Tensor:
        """Return images with the most salient window of each replaced by its donor's most salient one."""
        assert self._windows is not None
        (height, width), pasted = self._windows.size, inputs.clone()

        def peaks(images: Tensor) -> list[tuple[slice, ...]]:
            mass = F.avg_pool2d(saliency(model, images).values.square()[:, None], (height, width), 1)
            corners = (divmod(index, mass.shape[3]) for index in mass.flatten(1).argmax(1).tolist())
            return [
                (slice(None), slice(top, top + height), slice(left, left + width)) for top, left in corners
            ]

        for image, donor, here, there in zip(pasted, donors, peaks(inputs), peaks(donors), strict=True):
            image[here] = donor[there]
        return pasted


class WordPaster:
    """Puts each of the words that go most with one class in the place of a random word of a text."""

    def __init__(self, inputs: Any, labels: np.ndarray, seed: int, masker: TextMasker) -> None:
        self._parts, self._seed = [one for one in masker.split(inputs) if isinstance(one, TextParts)], seed
        shares, found = np.bincount(labels) / len(labels), defaultdict(list)
        for parts, label in zip(self._parts, labels, strict=True):
            for word in dict.fromkeys(parts.names):
                found[word].append(label)
        excess = {
            word: (np.bincount(own, minlength=len(shares)) - len(own) * shares) / math.sqrt(len(own))
            for word, own in found.items()
            if len(own) >= _LEAST_TEXTS
        }
        self._words = sorted(excess, key=lambda word: -excess[word].max())[:_MOST_WORDS]
        classes = np.array([excess[word].argmax() for word in self._words], int)
        names = [f"the word {word!r}" for word in self._words]
        self.candidates = Candidates(names, [None] * len(names), np.tile(classes, (len(labels), 1)))

    def predictions(self, model: TaskModel, rows: np.ndarray, batch_size: int | None) -> np.ndarray:
        """Return the (rows, candidates) predictions; -1 for a text that has no word to give up."""
        predicted = np.full((len(rows), len(self._words)), -1)
        for place, row in enumerate(rows.tolist()):
            if len(parts := self._parts[row]) and self._words:
                masks = np.arange(len(parts)) != np.random.default_rng([self._seed, row]).integers(
                    len(parts), size=(len(self._words), 1)
                )
                neighbours = np.column_stack([masks, np.arange(len(masks))])
                predicted[place] = parts.replacing(self._words).score(
                    model.rows([place]), neighbours, TaskModel.predictions, batch_size
                )
        return predicted


def paster_for(
    inputs: Any, labels: np.ndarray, right: np.ndarray, seed: int, masker: Masker | None, **windows: Any
) -> WindowPaster | WordPaster:
    """Return what pastes parts of this kind of data. `windows` are the options of a `WindowPaster`."""
    if masker is None and kind_of(inputs) in ("texts", "integers") and windows["window"] is None:
        masker = default_masker(inputs)
    if isinstance(masker, TextMasker):
        return WordPaster(inputs, labels, seed, masker)
    return WindowPaster(inputs, labels, right, seed, masker=masker, **windows)
