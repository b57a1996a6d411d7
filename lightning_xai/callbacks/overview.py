"""What the Recorder shows where errors have degrees: the worst samples, and a few over the epochs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_xai.callbacks.galleries import GALLERY_SIZE, answer, gallery, identity_lines
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.records.report import Report, Sheet, Thumbnail
from lightning_xai.render.marks import KEYS
from lightning_xai.render.pictures import picture

_FOLLOWED = 4


def offer(name: str, batch: Batch, current: Pass, galleries: bool) -> None:
    """Keep the samples that `report` shows."""
    if current.has_pictures and batch.task.has_places(batch.labels):
        current.reservoir(f"{name}/followed", _FOLLOWED, stratified=True, use="show").offer(batch)
    if galleries:
        current.reservoir(f"{name}/worst", GALLERY_SIZE, use="show").offer(batch, batch.wrong, batch.severity)
        current.reservoir(f"{name}/random", GALLERY_SIZE, use="show").offer(batch)


def report(
    name: str, current: Pass, earlier: Callable[[], Sequence[tuple[int, Mapping[str, Any]]]]
) -> Report:
    """Return the galleries and the filmstrip. `earlier` gives the epoch and the arrays of some passes."""
    found = Report()
    for key, title, rule in (
        ("worst", "The worst samples", "The largest error first."),
        ("random", "Random samples", ""),
    ):
        if f"{name}/{key}" in current.reservoirs:
            found.include(gallery(current, current.kept(f"{name}/{key}"), key, title, rule))
    if samples := [one for one in current.kept(f"{name}/followed") if one.marks]:
        rows, frames = [], [*earlier(), (current.epoch, found.arrays)]
        for sample in samples:
            assert sample.marks is not None
            base, key = picture(sample.inputs, current.space), f"errors/{sample.id}"
            found.arrays[key] = sample.marks.errors(base)
            found.arrays[f"{key}/caption"] = np.array(answer(current, sample.prediction, sample.loss))
            strip = [
                Thumbnail(own.get(key), [str(own.get(f"{key}/caption", "not followed"))]) for _, own in frames
            ]
            rows.append([Thumbnail(sample.marks.labels(base), identity_lines(current, sample)), *strip])
        headings = ["label", *(f"epoch {epoch}" for epoch, _ in frames)]
        found.figures["filmstrip"] = Sheet("Errors over the epochs", KEYS[current.task], rows, headings)
    found.keep_figures()
    return found
