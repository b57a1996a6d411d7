"""The first step of every method that works through a masker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.explanation import Target
from lightning_xai.maskers.base import Masker, Parts
from lightning_xai.maskers.image.masker import ImageMasker
from lightning_xai.maskers.tabular.masker import TabularMasker
from lightning_xai.maskers.text.masker import TextMasker
from lightning_xai.model.batching import logits_in_batches
from lightning_xai.model.inputs import kind_of
from lightning_xai.model.predictor import Model
from lightning_xai.model.speedups.half_precision import in_bfloat16
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records.names import check_count
from lightning_xai.tasks.base import TaskModel, TaskName
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.targets import with_target
from lightning_xai.tasks.wrapping import task_model

_USUAL_QUERIES = 1000
MOST_PARTS = 2000
MOST_QUERIES = 10_000_000
_LEAST_ROUGH, _CHECKED, _MOST_ROUNDING = 200, 14, 0.15


def default_masker(inputs: Any) -> Masker:
    """Return the masker for a kind of data."""
    if kind_of(inputs) == "texts":
        return TextMasker()
    if kind_of(inputs) in ("images", "signals"):
        return ImageMasker()
    if kind_of(inputs) == "integers":
        raise ValueError(
            "Rows of integers can be token ids or a table. Pass masker=TextMasker(tokenizer) or "
            "masker=TabularMasker(...); in a Trainer, to the Recorder."
        )
    return TabularMasker()


def check_queries(argument: str, value: int | None, least: int) -> None:
    """Raise `ValueError` unless `value` is None or a sensible number of model queries per sample."""
    if value is not None:
        check_count(argument, value, least)
        if value > MOST_QUERIES:
            raise ValueError(f"`{argument}` is {value:,} per sample, and the limit is {MOST_QUERIES:,}.")


@dataclass(frozen=True)
class Masked:
    """A batch cut into parts, with what the model says of it unchanged."""

    model: TaskModel
    inputs: Any
    parts: list[Parts]
    logits: Tensor
    target: Tensor

    def __iter__(self) -> Iterator[tuple[int, Parts, TaskModel]]:
        return ((row, parts, self.model.rows([row])) for row, parts in enumerate(self.parts))

    @cached_property
    def rough(self) -> TaskModel:
        """The model in half precision where that is faster, and else the model."""
        return in_bfloat16(self.model, self.inputs)

    def roughly(
        self, score: Callable[[TaskModel, np.ndarray], np.ndarray], row: int, neighbours: np.ndarray
    ) -> np.ndarray:
        """Score a sample's neighbours: in half precision, if that rounds by little of their spread."""
        own = self.model.rows([row])
        if len(neighbours) < _LEAST_ROUGH or self.rough is self.model:
            return score(own, neighbours)
        rough, checked = self.rough.rows([row]), neighbours[:: len(neighbours) // _CHECKED][:_CHECKED]
        expected = score(own, checked)
        rounding = np.sqrt(np.square(score(rough, checked) - expected).mean(0))
        return score(rough if (rounding <= _MOST_ROUNDING * expected.std(0)).all() else own, neighbours)

    def stack(self, rows: list[np.ndarray]) -> Tensor:
        """Return a value per part of each sample as (N, most parts), padded with zeros."""
        width = max(1, *map(len, rows))
        return torch.from_numpy(np.stack([np.pad(row, (0, width - len(row))) for row in rows])).to(
            self.logits
        )

    def maps(self, weights: Tensor) -> Tensor:
        """Return the maps of stacked weights: per pixel for images, and otherwise the weights themselves."""
        maps = [parts.spread(row[: len(parts)]) for parts, row in zip(self.parts, weights, strict=True)]
        return torch.stack(maps) if maps[0].ndim > 1 else weights


@contextmanager
def masked(
    model: Model,
    inputs: Any,
    masker: Masker | None,
    target: Target | None,
    task: TaskName,
    outputs: Outputs | None,
    batch_size: int | None,
    class_names: Sequence[str] | None = None,
) -> Iterator[Masked]:
    """Cut a batch into parts and ask the model about it, inside the context that leaves the model alone."""
    if isinstance(inputs, str) or not hasattr(inputs, "__len__") or not len(inputs):
        raise ValueError("`inputs` must be a batch of at least one sample. For one text, pass [text].")
    if not isinstance(masker, Masker | None):
        raise TypeError(
            f"`masker` must be an ImageMasker(), TextMasker() or TabularMasker(...), got {masker!r}."
        )
    check_count("batch_size", 1 if batch_size is None else batch_size)
    masker = masker or default_masker(inputs)
    wrapped, target = with_target(masker.adapt(task_model(model, task, outputs)), target, class_names)
    with wrapped.observed():
        if kind_of(inputs) == "texts":
            inputs = [str(text) for text in inputs]
        elif isinstance(inputs, Tensor) or (isinstance(inputs, np.ndarray) and wrapped.module is not None):
            inputs = wrapped.place(inputs)
        elif isinstance(inputs, list | tuple):
            inputs = torch.stack(list(inputs)) if isinstance(inputs[0], Tensor) else np.array(inputs)
        parts = masker.split(inputs)
        if (most := max(map(len, parts))) > MOST_PARTS:
            raise ValueError(
                f"A sample has {most:,} parts, and the limit is {MOST_PARTS:,}. Make coarser ones."
            )
        size = batch_size or parts[0].batch_size
        logits = logits_in_batches(wrapped, inputs, size)
        given = None if target is None else wrapped.task.targets(target, len(inputs))
        yield Masked(
            tuned(wrapped, inputs, _USUAL_QUERIES * len(inputs)),
            inputs,
            parts,
            logits,
            wrapped.task.target(given, logits),
        )
