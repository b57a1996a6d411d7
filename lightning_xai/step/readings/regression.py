"""What aligned scores and labels mean for a regressor."""

import math
from dataclasses import replace

from torch import Tensor

from lightning_xai.step.alignment import Aligned
from lightning_xai.step.choice import Group
from lightning_xai.step.found import Found
from lightning_xai.step.provenance import Provenance
from lightning_xai.step.readings.shared import (
    found_of,
    is_displaced,
    without_ones,
)
from lightning_xai.tasks.regression.task import Regression


def regression(
    provenance: Provenance, group: Group, related: Group, rivals: Group, aligned: Aligned
) -> Found:
    """Return a regressor's predictions, with NaN for each label that the step leaves out."""
    step = provenance.step
    task = Regression(displaced=is_displaced(step, aligned))
    found = found_of(provenance, group, aligned, task, _as_outputs)
    assert aligned.labels is not None
    labels = found.task.labels(aligned.labels, len(aligned.labels), "labels")
    if aligned.labelled is not None:
        labels = labels.masked_fill(~aligned.labelled.view(labels.shape), math.nan)
    if step.options.ignore_index is not None:
        labels = labels.masked_fill(labels == step.options.ignore_index, math.nan)
    return replace(found, labels=labels)


def _as_outputs(values: Tensor) -> Tensor:
    values = without_ones(values, 1)
    return values[:, None] if values.ndim == 1 else values
