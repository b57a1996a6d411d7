"""What is stored and shown of the maps of the errors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from skimage.transform import resize_local_mean

from lightning_xai.callbacks.explainers.history import Explained, Frame
from lightning_xai.callbacks.galleries import answer, identity_lines, prediction_thumbnail
from lightning_xai.callbacks.probing import SHOWN_CARDS
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Sample
from lightning_xai.records.report import Deck, Report, Sheet, Table, Thumbnail
from lightning_xai.render.heat import colour_key, overlay
from lightning_xai.render.pictures import picture

SHOWN_ERRORS = 6
_MOST_POSITIONS, _SIDE = 128**2, 64


def small(one: Explained) -> Explained:
    """Return an error's explanation with a large map reduced, since there can be a thousand."""
    if one.values.size <= _MOST_POSITIONS or one.values.ndim < 2:
        return replace(one, values=one.values.copy())
    step = -(-max(one.values.shape) // _SIDE)
    return replace(one, values=resize_local_mean(one.values, [-(-side // step) for side in one.values.shape]))


def error_report(
    current: Pass, title: str, whose: str, signed: bool, errors: Sequence[Explained], shown: Sequence[Sample]
) -> Report:
    """Return the errors' maps as arrays, and a few as pictures or cards. `whose` says what they explain."""
    if not errors:
        return Report(arrays={"errors/ids": np.zeros(0, int), "errors/maps": np.zeros(0, np.float32)})
    frame, report = Frame(current.epoch, {str(one.id): one for one in errors}), Report()
    report.arrays = {f"errors/{name}": values for name, values in frame.arrays().items()}
    rows = [
        {
            "id": one.id,
            "label": current.label_name(one.label),
            "prediction": answer(current, one.prediction, one.loss),
        }
        | ({"explains": one.target} if one.target else {})
        | ({} if one.strongest is None else {"strongest": one.strongest})
        for one in errors
    ]
    report.tables["errors"] = Table(f"The errors that have a map of {whose}.", pa.Table.from_pylist(rows))
    heading, note = f"{title} of the errors, epoch {current.epoch}", f"Maps of {whose}. {colour_key(signed)}"
    if cards := {
        f"errors/cards/{one.id}": one.card for one in errors if one.card and not current.has_pictures
    }:
        report.evidence |= cards
        report.figures["errors"] = Deck(heading, f"Weights for {whose}.", list(cards.values())[:SHOWN_CARDS])
    if shown := [sample for sample in shown if str(sample.id) in frame.probes]:
        plain = [picture(sample.inputs, current.space) for sample in shown]
        maps = [
            overlay(base, frame.probes[str(one.id)].values, signed)
            for base, one in zip(plain, shown, strict=True)
        ]
        report.figures["errors"] = report.evidence["errors"] = Sheet(
            heading,
            note,
            [
                [
                    Thumbnail(base, identity_lines(current, one))
                    for base, one in zip(plain, shown, strict=True)
                ],
                [
                    prediction_thumbnail(current, heat, one.label, one.prediction, one.confidence, one.loss)
                    for heat, one in zip(maps, shown, strict=True)
                ],
            ],
        )
    return report
