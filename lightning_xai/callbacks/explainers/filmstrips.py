"""How the probes' maps have changed: as filmstrips of a row per probe, and as a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.callbacks.explainers.history import MEASURES, MOST_ROWS, Explained, Frame, most_moved
from lightning_xai.callbacks.galleries import answer, identity_lines, prediction_thumbnail
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Sample
from lightning_xai.functional.map_measures import is_empty
from lightning_xai.records.evidence import decode_picture
from lightning_xai.records.report import Report, Sheet, Table, Thumbnail
from lightning_xai.render.heat import colour_key, overlay
from lightning_xai.render.pictures import outlined, picture

MOST_FRAMES = 5


def _seen(found: Explained, base: np.ndarray) -> np.ndarray:
    own = base if found.picture is None else decode_picture(found.picture)
    return own if own.shape == base.shape else base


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
                overlay(_seen(found, base), found.values, signed),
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


def filmstrips(
    title: str,
    whose: str,
    signed: bool,
    current: Pass,
    frames: list[Frame],
    previous: Frame | None,
    moves: Mapping[str, Mapping[str, float]],
) -> Report:
    """Return the strip of the first probes over the passes, and that of those which have moved most."""
    report = Report()
    key = colour_key(signed)
    note = f"Maps {'and probability ' * current.classifies}of {whose}; → is the prediction. {key}"
    report.figures["filmstrip"] = filmstrip(
        current, f"{title} over the epochs", note, current.probes[:MOST_ROWS], frames, signed
    )
    if previous and (drifts := most_moved(moves)):
        probes = {str(probe.id): probe for probe in current.probes}
        report.figures["moved_most"] = filmstrip(
            current,
            f"{title}: the probes that moved most",
            note,
            [probes[key] for key in drifts],
            [previous, frames[-1]],
            signed,
            drifts,
        )
    return report


def probe_table(
    title: str, whose: str, current: Pass, now: Frame, moves: Mapping[str, Mapping[str, float]]
) -> Table:
    """Return a row per probe, with how far its map has moved."""
    rows: list[dict[str, Any]] = []
    for key, probe in now.probes.items():
        row = {
            "id": probe.id,
            "label": current.label_name(probe.label),
            "prediction": answer(current, probe.prediction, probe.loss),
        }
        move = moves.get(key, {})
        figures = {name: move.get(name, math.nan) for name in MEASURES if moves}
        flags = ({"flipped": bool(move.get("flip_rate"))} if current.classifies else {}) | {
            "empty": bool(probe.figures["empty"])
        }
        strongest = {} if probe.strongest is None else {"strongest": probe.strongest}
        row |= {"explains": probe.target} if probe.target else {}
        row |= {"fit": probe.figures["fit"]} if "fit" in probe.figures else {}
        rows.append({**row, **figures, **flags, **strongest})
    rows.sort(key=lambda row: -np.nan_to_num(row.get("drift", 0), nan=-1))
    order = (
        "those that moved most since the previous pass first" if moves else "with no earlier pass to compare"
    )
    return Table(f"{title} of the probes, {order}. Maps of {whose}.", pa.Table.from_pylist(rows))
