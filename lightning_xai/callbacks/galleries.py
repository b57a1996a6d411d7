"""Kept samples as captioned thumbnails and as tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Sample
from lightning_xai.model.batching import chunks
from lightning_xai.records.report import Report, Sheet, Table, Thumbnail
from lightning_xai.render.pictures import picture

GALLERY_SIZE = 12
_COLUMNS = 6


def prediction_thumbnail(
    current: Pass, shown: np.ndarray, label: int, prediction: int, confidence: float | None = None
) -> Thumbnail:
    """Return a picture with a prediction under it, coloured by whether that is right."""
    tone: Any = "right" if prediction == label else "wrong"
    badge = "" if confidence is None else f"{confidence:.2f}"
    return Thumbnail(shown, [f"→ {current.class_name(prediction)}"], tone, badge)


def identity_lines(current: Pass, sample: Sample) -> list[str]:
    """Return the caption that says which sample this is."""
    return [f"id {sample.id}", f"is {current.class_name(sample.label)}"]


def gallery(current: Pass, samples: Sequence[Sample], name: str, title: str, rule: str) -> Report:
    """Return samples as pictures, or as a table where they are texts or rows."""
    if not current.has_pictures:
        columns = {
            "id": [str(sample.id) for sample in samples],
            "label": [current.class_name(sample.label) for sample in samples],
            "prediction": [current.class_name(sample.prediction) for sample in samples],
            "confidence": [sample.confidence for sample in samples],
        }
        if samples and isinstance(samples[0].inputs, str):
            columns["text"] = [sample.inputs for sample in samples]
        return Report(tables={name: Table(f"{title}. {rule}", pa.table(columns))})
    thumbnails = []
    for sample in samples:
        thumbnail = prediction_thumbnail(
            current, picture(sample.inputs, current.space), sample.label, sample.prediction, sample.confidence
        )
        thumbnails.append(replace(thumbnail, lines=[*identity_lines(current, sample), *thumbnail.lines]))
    rows = [thumbnails[row] for row in chunks(len(thumbnails), _COLUMNS)]
    return Report(
        figures={name: Sheet(f"{title}, epoch {current.epoch}", rule if rows else "There are none.", rows)}
    )
