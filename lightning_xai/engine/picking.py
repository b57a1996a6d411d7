"""Which of a batch's fields are a step's inputs and labels: as the user says, or else as the step shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.engine.reading import BatchReader, Columns
from lightning_xai.model.capture.graph import Trace, Value
from lightning_xai.model.capture.rows import batch_rows
from lightning_xai.records.columns import check_length, to_numpy
from lightning_xai.records.ledger import IGNORED_LABEL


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


@dataclass(frozen=True)
class Labels:
    """The labels of a head's predictions.

    Attributes:
        classes: A row per prediction.
        fields: Those of the batch that they come from.
        rows: The batch's row behind each prediction, or None where that is unknown.
        size: How many rows the batch has.
    """

    classes: Tensor
    fields: frozenset[Value]
    rows: np.ndarray | None
    size: int


def labels_of(
    value: Value | None, content: Any, picked: Picked, reader: BatchReader, count: int, batch: Any
) -> Labels:
    """Return the labels that the step has judged against, whose `content` is given, or else the batch's."""
    if value is not None and value.content is not None:
        origin = batch_rows(value)
        if origin is None and any(len(one.sides) > 1 and one.shape[0] != count for one in value.fields):
            raise ValueError(
                f"The step judges {count} labels of a batch of {next(iter(value.fields)).shape[0]}: a class "
                "for each pixel or token, and not for each sample. Pass Recorder(task='segmentation')."
            )
        size = picked.count or count if origin is None else origin[1]
        rows = origin[0].numpy() if origin is not None else np.arange(count) if size == count else None
        numbers = to_numpy(content)
        numbers = numbers.reshape(count, -1) if count and numbers.size % count == 0 else numbers
        if numbers.shape[1:] == (1,) and not reader.multilabel:
            numbers = numbers[:, 0]
        smoothed = numbers.dtype.kind == "f" and (numbers % 1 > 0).any() and picked.value in value.fields
        if not (smoothed and picked.count == count):
            check_length("The step's labels", len(numbers), count)
            return Labels(reader.classes(numbers), value.fields, rows, size)
    classes = reader.classes(reader.field(batch, "labels") if picked.content is None else picked.content)
    check_length("`labels`", len(classes), count)
    return Labels(classes, picked.value.fields if picked.value else frozenset(), np.arange(count), count)


def without_ignored(classes: Tensor, ignore_index: int | None, signed: bool) -> Tensor:
    """Return labels in which the ignored ones are `IGNORED_LABEL`; with `signed`, -1 is class 0."""
    classes = classes if ignore_index is None else classes.masked_fill(classes == ignore_index, IGNORED_LABEL)
    return classes.masked_fill(classes == -1, 0) if signed else classes
