"""Which small part of a sample decides the prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lightning_xai.functional.discovery.pasting import Candidates, WindowPaster, WordPaster, paster_for
from lightning_xai.functional.explanation import Classes
from lightning_xai.functional.perturbation.windows import Size
from lightning_xai.maskers.base import Masker
from lightning_xai.model.batching import logits_in_batches
from lightning_xai.model.inputs import kind_of
from lightning_xai.model.predictor import Model
from lightning_xai.model.speedups.half_precision import in_bfloat16
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records.columns import group_codes, to_numpy
from lightning_xai.render.notebook import Listed, figures_table
from lightning_xai.stats.intervals import rates
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.labels import per_sample_classes
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.wrapping import task_model

_CLEAN_BATCH = 32


@dataclass(frozen=True)
class Cue:
    """A window, a feature or a word, and how often the prediction follows it.

    Attributes:
        name: Says what it is.
        box: A window's (top, left, height, width); None for anything else.
        follow_rate: The share of samples that get the donor's class once they have this part of the donor.
        low: The lower end of its 95% interval.
        high: The upper end.
        flip_rate: The share whose prediction changes at all. A model that needs both a mark and the object
            follows no donor, but flips.
        count: The samples that it rests on: those that the model got right, if it got any.
        by_class: The follow rate for each class of donor.
        followers: The rows that followed.
    """

    name: str
    box: tuple[int, ...] | None
    follow_rate: float
    low: float
    high: float
    flip_rate: float
    count: int
    by_class: dict[int, float] = field(repr=False)
    followers: np.ndarray = field(repr=False, compare=False)

    def figures(self) -> dict[str, Any]:
        """Return its name and figures."""
        rate = {"follow_rate": self.follow_rate, "follow_rate_low": self.low, "follow_rate_high": self.high}
        return {"part": self.name, **rate, "flip_rate": self.flip_rate, "count": self.count}

    def _repr_html_(self) -> str:
        return _as_html([self])


def _as_html(cues: Sequence[Cue]) -> str:
    return figures_table(cues, "How often the prediction follows a part that is pasted from another class.")


def rank_cues(
    candidates: Candidates,
    labels: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    groups: np.ndarray | None,
) -> list[Cue]:
    """Return the candidates by their follow rate, from the predictions before and after pasting."""
    cues, right = [], before == labels
    settled = right if right.any() else ~right  # a sample that the model has lost already follows anything
    for index, (name, box) in enumerate(zip(candidates.names, candidates.boxes, strict=True)):
        rows = np.flatnonzero(settled & (before != candidates.classes[:, index]))
        if len(rows):
            donors = candidates.classes[rows, index]
            follows = after[rows, index] == donors
            rate = rates(follows, 0 * rows, 1, None if groups is None else groups[rows])
            by_class = {int(label): float(follows[donors == label].mean()) for label in np.unique(donors)}
            share, low, high = (float(end[0]) for end in (rate.value, rate.low, rate.high))
            flips = float(np.mean(after[rows, index] != before[rows]))
            cues.append(Cue(name, box, share, low, high, flips, len(rows), by_class, rows[follows]))
    return Listed(sorted(cues, key=lambda cue: -cue.follow_rate), _as_html)


def screen(
    paster: WindowPaster | WordPaster, model: TaskModel, inputs: Any, rows: np.ndarray, batch_size: int | None
) -> tuple[np.ndarray, bool]:
    """Return the predictions for some rows' `inputs` with each candidate, and whether they are rough."""
    faster = tuned(model, inputs, len(rows) * len(paster.candidates.names))
    slow = isinstance(paster, WindowPaster) and paster.needs_whole_passes(faster, rows, batch_size)
    rough = in_bfloat16(faster, inputs) if slow else faster
    return paster.predictions(rough, rows, batch_size), rough is not faster


def confirm(
    candidates: Candidates,
    labels: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    again: Callable[[np.ndarray], Any],
) -> None:
    """Replace columns of rough predictions by `again(columns)`, until none is left that a finding names."""
    done: set[int] = set()
    while cues := rank_cues(candidates, labels, before, after, None):
        leading = cues[0], max(cues, key=lambda cue: cue.flip_rate)
        if not (columns := sorted({candidates.names.index(cue.name) for cue in leading} - done)):
            return
        after[:, columns] = again(np.array(columns))
        done.update(columns)


def shortcut_scan(
    model: Model,
    inputs: Any,
    labels: Classes,
    window: Size | None = None,
    stride: Size | None = None,
    *,
    masker: Masker | None = None,
    peaks: bool = False,
    groups: Any = None,
    outputs: Outputs | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> list[Cue]:
    """Paste each part of a donor of another class, and rank the parts by how often the prediction follows.

    The parts are the windows of images, the features of rows, or the 64 words that go most with one class.
    It shows what decides; whether that is the object or a watermark is for you to see. Costs a forward pass
    per sample and part, by patches where that is faster.

    Args:
        model: Any callable from a batch like `inputs` to logits.
        inputs: Images, rows, strings or token ids, of at least two classes.
        labels: Their classes.
        window: The size of an image's parts: a side, or a tuple (height, width). By default a quarter of each
            side.
        stride: By default half the window.
        masker: Names the features of rows, or finds the words of texts.
        peaks: For cues that move: also paste the donor's most salient window over the sample's own.
        groups: A value per sample; samples with the same one are not independent.
        outputs: Whether `model` returns `"logits"` or `"probabilities"`. By default this is found out, except
            for a single column from outside torch.
        seed: Picks the donors.
        batch_size: Samples per call of the model; by default chosen for the device.

    Examples:
        >>> rows = np.array([[0.3, -1.0], [0.5, 1.0]])
        >>> cues = shortcut_scan(lambda x: x[:, 1], rows, [0, 1], outputs="logits")
        >>> [(cue.name, cue.follow_rate) for cue in cues]
        [('x1', 1.0), ('x0', 0.0)]
    """
    truth, wrapped = per_sample_classes(labels, len(inputs), "labels"), task_model(model, outputs=outputs)
    wrapped = masker.adapt(wrapped) if masker else wrapped
    inputs = list(inputs) if kind_of(inputs) == "texts" else inputs
    with wrapped.observed():
        if isinstance(inputs, Tensor | np.ndarray) and kind_of(inputs) != "texts":
            wrapped, inputs = wrapped.accept(inputs, keep_arrays=True)
        logits = logits_in_batches(wrapped, inputs, batch_size or _CLEAN_BATCH)
        wrapped.task.check_labels(truth, logits)
        before = to_numpy(wrapped.task.predict(logits))
        paster = paster_for(
            inputs,
            truth.numpy(),
            before == truth.numpy(),
            seed,
            masker,
            window=window,
            stride=stride,
            peaks=peaks,
        )
        after, rough = screen(paster, wrapped, inputs, rows := np.arange(len(inputs)), batch_size)
        if rough and isinstance(paster, WindowPaster):
            again = partial(paster.again, tuned(wrapped, inputs, 0), rows, batch_size=batch_size)
            confirm(paster.candidates, truth.numpy(), before, after, again)
    return rank_cues(paster.candidates, truth.numpy(), before, after, group_codes(groups, len(inputs)))
