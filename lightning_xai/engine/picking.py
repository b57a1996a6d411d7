"""Which of a batch's fields are a step's inputs and labels: as the user says, or else as the step shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.engine.reading import BatchReader, Columns
from lightning_xai.records.columns import check_length, to_numpy
from lightning_xai.records.ledger import IGNORED_LABEL
from lightning_xai.step.capture.graph import Trace, Value
from lightning_xai.step.found import Found


@dataclass(frozen=True)
class Picked:
    """What a selector gave before the step: a copy, and its value in the trace if it is one tensor."""

    content: Any
    value: Value | None

    @staticmethod
    def of(data: Any, trace: Trace) -> "Picked":
        """Copy it, unless the trace has."""
        value = trace.find(data)
        if value is not None and value.is_field:
            return Picked(value.content, value)
        if isinstance(data, list | tuple) and data and all(isinstance(item, Tensor) for item in data):
            return Picked([Picked.of(item, trace).content for item in data], None)
        copy = (
            data.detach().clone()
            if isinstance(data, Tensor)
            else data.copy()
            if isinstance(data, np.ndarray)
            else data
        )
        return Picked(copy, value)

    @property
    def count(self) -> int | None:
        """Its length, if it has one."""
        sized = isinstance(self.content, list | tuple) or getattr(self.content, "ndim", 0) > 0
        return len(self.content) if sized else None


@dataclass(frozen=True)
class BatchCopy:
    """What was taken from a batch before the step."""

    batch: Any
    columns: Columns
    inputs: Picked
    labels: Picked


def inputs_of(
    scores: Value | None, picked: Picked, given: bool, label_fields: frozenset[Value], size: int
) -> Picked:
    """Return the user's choice, or the usual inputs if the model reads them, or the largest it reads."""
    read = scores.fields - label_fields if scores else frozenset()
    is_list = isinstance(picked.content, list) and len(picked.content) == size
    if is_list and isinstance(picked.content[0], Tensor):  # images of several sizes, or several inputs
        is_list = not all(one.shape[:1] == (size,) for one in picked.content)
    if given or not read or picked.value in read or (is_list and picked.value is None):
        return picked
    per_sample = [value for value in read if value.shape[:1] == (size,)]
    largest = max(
        sorted(per_sample or read, key=lambda one: one.name), key=lambda one: (one.floating, one.count)
    )
    return Picked(largest.content, largest)


def other_inputs(
    extras: Sequence[Value], label_fields: frozenset[Value], reader: BatchReader
) -> tuple[str, ...]:
    """Return the names of the further fields that a model reads, but for those that only name the samples."""
    return tuple(
        one.name
        for one in extras
        if one not in label_fields and one.name not in (str(reader.ids), str(reader.groups))
    )


def per_sample(inputs: Any, size: int) -> Any:
    """Return inputs as a tensor or a list with an entry per sample. Those of a graph, say, become None."""
    if Picked(inputs, None).count != size:
        return [None] * size
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
        return torch.tensor(inputs)
    if isinstance(inputs, Tensor):
        return inputs
    return [item if isinstance(item, str | Tensor) else None for item in inputs]


def class_labels(found: Found, labels: Any, labelled: Tensor | None, reader: BatchReader) -> Tensor:
    """Return a classifier's labels as class indices, with `IGNORED_LABEL` for those that are left out."""
    numbers, count = to_numpy(labels), len(found.scores)
    check_length("`labels`", len(numbers), count)
    if numbers.dtype.kind in "biuf":
        numbers = numbers.reshape(count, -1)
        numbers = numbers if reader.multilabel or numbers.shape[1] > 1 else numbers[:, 0]
    if labelled is not None and labelled.numel() == numbers.size:
        labelled = labelled.reshape(numbers.shape)
        if numbers.ndim > 1 and not reader.multilabel:  # one-hot rows
            labelled = labelled.any(1)
            numbers = np.where(labelled[:, None], numbers, np.arange(numbers.shape[1]) == 0)
        else:
            numbers = np.where(labelled, numbers, 0)
    classes = reader.classes(numbers)
    if found.ignored is not None:
        classes = classes.masked_fill(classes == found.ignored, IGNORED_LABEL)
    classes = classes.masked_fill(classes == -1, 0) if found.signed else classes
    return classes if labelled is None else classes.masked_fill(~labelled, IGNORED_LABEL)
