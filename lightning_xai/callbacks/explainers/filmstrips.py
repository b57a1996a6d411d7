"""Filmstrips: a row per probe; the input, and then its map in successive passes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lightning_xai.callbacks.explainers.history import Frame
from lightning_xai.callbacks.galleries import identity_lines, prediction_thumbnail
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Sample
from lightning_xai.functional.drift import is_empty
from lightning_xai.records.report import Sheet, Thumbnail
from lightning_xai.render.heat import overlay
from lightning_xai.render.pictures import outlined, picture

MOST_FRAMES = 5


def filmstrip(
    current: Pass,
    title: str,
    note: str,
    probes: Sequence[Sample],
    frames: Sequence[Frame],
    signed: bool,
    drifts: Mapping[str, float] | None = None,
) -> Sheet:
    """Return the sheet. Named regions are outlined on the input."""
    rows = []
    for probe in probes:
        base = picture(probe.inputs, current.space)
        moved = [] if drifts is None else [f"drift {drifts[str(probe.id)]:.3f}"]
        row = [
            Thumbnail(None, [*identity_lines(current, probe), *moved]),
            Thumbnail(outlined(probe.marks.labels(base) if probe.marks else base, probe.regions.values())),
        ]
        for frame in frames:
            found = frame.find(str(probe.id), probe.label)
            if found is None:
                row.append(Thumbnail(None, ["not a probe"]))
                continue
            thumbnail = prediction_thumbnail(
                current,
                overlay(base, found.values, signed),
                found.label,
                found.prediction,
                found.score,
                found.loss,
            )
            empty = bool(is_empty(found.values[None]))
            row.append(replace(thumbnail, badge=f"{thumbnail.badge} empty") if empty else thumbnail)
        rows.append(row)
    if regions := current.settings.reader.regions:
        note += f" Outlined: {', '.join(regions)}."
    return Sheet(title, note, rows, ["", "input", *(f"epoch {frame.epoch}" for frame in frames)])
