"""Kept samples as captioned thumbnails and as tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch, Sample
from lightning_xai.model.batching import chunks
from lightning_xai.records import ledger
from lightning_xai.records.report import Report, Sheet, Table, Thumbnail
from lightning_xai.render.marks import KEYS, MARKED_SIDE, Marks, class_colours
from lightning_xai.render.pictures import picture

GALLERY_SIZE = 12
_COLUMNS, _MARKED, _MOST_COLOURS = 6, 6, 20


def answer(current: Pass, prediction: float, loss: float) -> str:
    """Return in a word or two what the model has made of a sample."""
    return current.kind.caption(prediction, loss, current.class_names)


def prediction_thumbnail(
    current: Pass,
    shown: np.ndarray,
    label: float,
    prediction: float,
    confidence: float | None = None,
    loss: float = math.nan,
) -> Thumbnail:
    """Return a picture with a prediction under it, coloured by whether that is right."""
    right = prediction == label if current.classifies else loss <= ledger.tolerance(current.ledger)
    badge = "" if confidence is None or not current.classifies else f"{confidence:.2f}"
    tone: Any = "plain" if not current.labelled else "right" if right else "wrong"
    return Thumbnail(shown, [f"→ {answer(current, prediction, loss)}"], tone, badge)


@dataclass(frozen=True)
class View:
    """A sample as the model has seen it once, perhaps changed, with what the model has made of it."""

    inputs: Tensor
    prediction: Any
    loss: float
    marks: Marks | None

    @staticmethod
    def of(
        batch: Batch, row: int, inputs: Tensor, labels: Tensor, predicted: Tensor, columns: Mapping[str, Any]
    ) -> "View":
        """Keep one row of a changed batch, given its own `inputs` and the whole batch's other values."""
        loss = float(columns["loss"][row]) if batch.task.graded else math.nan
        marks = batch.marks(labels[row], predicted[row], inputs) if batch.task.graded else None
        return View(batch.transfer.later(inputs), columns["prediction"][row].item(), loss, marks)

    def thumbnail(self, current: Pass, sample: Sample) -> Thumbnail:
        """Return it with its errors marked, on the scale of the unchanged sample."""
        shown = picture(self.inputs, current.space, sample.inputs)
        shown = self.marks.errors(shown) if self.marks else shown
        return prediction_thumbnail(current, shown, sample.label, self.prediction, loss=self.loss)


def unchanged(sample: Sample) -> View:
    """Return a sample as validation has seen it."""
    return View(sample.inputs, sample.prediction, sample.loss, sample.marks)


def identity_lines(current: Pass, sample: Sample) -> list[str]:
    """Return the caption that says which sample this is."""
    label = f"{'has' if current.kind.own_score else 'is'} {current.class_name(sample.label)}"
    return [f"id {sample.id}", *[label] * current.labelled]


def gallery(current: Pass, samples: Sequence[Sample], name: str, title: str, rule: str) -> Report:
    """Return samples as pictures, or as a table where they are texts or rows."""
    if not current.has_pictures:
        return Report(tables={name: Table(f"{title}. {rule}", _listing(current, samples))})
    title = f"{title}, epoch {current.epoch}"
    if samples and samples[0].marks:
        return Report(figures={name: _marked_sheet(current, samples[:_MARKED], title, rule)})
    thumbnails = []
    for sample in samples:
        shown = picture(sample.inputs, current.space)
        thumbnail = prediction_thumbnail(
            current, shown, sample.label, sample.prediction, sample.confidence, sample.loss
        )
        thumbnails.append(replace(thumbnail, lines=[*identity_lines(current, sample), *thumbnail.lines]))
    rows = [thumbnails[row] for row in chunks(len(thumbnails), _COLUMNS)]
    return Report(figures={name: Sheet(title, rule if rows else "There are none.", rows)})


def _listing(current: Pass, samples: Sequence[Sample]) -> pa.Table:
    columns = {
        "id": [sample.id for sample in samples],
        "label": [current.label_name(sample.label) for sample in samples],
        "prediction": [answer(current, sample.prediction, sample.loss) for sample in samples],
        "confidence" if current.classifies else "error": [
            s.confidence if current.classifies else s.loss for s in samples
        ],
    }
    if samples and isinstance(samples[0].inputs, str):
        columns["text"] = [sample.inputs for sample in samples]
    if samples and samples[0].marks and samples[0].marks.true.ndim == 1:
        columns["errors"] = [_wrong_tokens(current, sample) for sample in samples]
    return pa.table(columns)


def _wrong_tokens(current: Pass, sample: Sample) -> str:
    assert sample.marks is not None
    true, predicted = sample.marks.true.tolist(), sample.marks.predicted.tolist()
    tokenizer = getattr(current.settings.masker, "tokenizer", None)
    words = tokenizer.convert_ids_to_tokens(sample.inputs.tolist()) if tokenizer else range(len(true))
    wrong = [(word, a, b) for word, a, b in zip(words, true, predicted, strict=False) if a >= 0 and a != b]
    return "; ".join(
        f"{word}: {current.class_name(a)} → {current.class_name(b)}" for word, a, b in wrong[:_MARKED]
    )


def _marked_sheet(current: Pass, samples: Sequence[Sample], title: str, rule: str) -> Sheet:
    """Return each sample beside its labels, predictions and errors, and a key of the colours."""
    rows, classes = [], set[int]()
    for sample in samples:
        assert sample.marks is not None
        base, marks = picture(sample.inputs, current.space, side=MARKED_SIDE), sample.marks
        errors = prediction_thumbnail(
            current, marks.errors(base), sample.label, sample.prediction, loss=sample.loss
        )
        rows.append(
            [
                Thumbnail(base, [f"id {sample.id}"]),
                Thumbnail(marks.labels(base)),
                Thumbnail(marks.predictions(base)),
                errors,
            ]
        )
        classes |= marks.classes()
    shift = int(samples[0].marks.each) if samples[0].marks else 0
    key = [
        Thumbnail(
            np.full((10, 40, 3), class_colours(np.array(one)), np.uint8), [current.class_name(one - shift)]
        )
        for one in sorted(classes)[:_MOST_COLOURS]
    ]
    rows += [key[part] for part in chunks(len(key), 4)]
    return Sheet(title, f"{rule} {KEYS[current.task]}", rows, ["input", "label", "prediction", "errors"])
