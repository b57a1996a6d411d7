"""Small pictures, or the texts, of probes and of some errors, for the dashboard to show."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import collect
from lightning_xai.engine.samples import Batch
from lightning_xai.engine.stages import batch_count
from lightning_xai.maskers.text.masker import TextMasker
from lightning_xai.records.evidence import encode_picture
from lightning_xai.records.run import PREVIEWS
from lightning_xai.render.marks import MARKED_SIDE, Marks
from lightning_xai.render.pictures import SIDE, picture, reduced

_LONGEST_TEXT = 1000


class Previews:
    """Those of one stage, within one call of the Trainer.

    Each sample's is made once, and its marks in each pass.
    """

    def __init__(self, per_pass: int) -> None:
        self._per_pass = per_pass
        self._made: set[str] = set()
        self._new: dict[str, Any] = {}
        self._allowance = 0.0

    def offer(self, batch: Batch, current: Pass, loader: int, parts: int) -> None:
        """Take the share of the errors that is due to one of a batch's `parts`: seeded, or the worst."""
        batches = batch_count(current.trainer, loader)
        share = self._per_pass / current.trainer.world_size
        self._allowance += share / parts / (batches if math.isfinite(batches) else 16)
        wrong = np.flatnonzero(batch.wrong)
        known = zip(wrong.tolist(), batch.ids.take(wrong).to_pylist(), strict=True)
        batch.shown.update(row for row, key in known if str(key) in self._made)
        for row in wrong[np.argsort((batch.draws if batch.severity is None else batch.severity)[wrong])]:
            if len(self._new) >= min(self._allowance, share):
                break
            key, marked = (
                str(batch.ids[row].as_py()),
                current.has_pictures and batch.task.has_places(batch.labels),
            )
            if (key not in self._made or marked) and _is_shown(batch.inputs[row], current):
                self._new[key] = batch.sample(row, None, to_show=True)

    def collect(self, current: Pass) -> pa.Table:
        """Return all ranks' new previews on rank 0, with those of the probes. All ranks must call it."""
        probes = current.probes if current.trainer.is_global_zero else ()
        new = self._new | {str(one.id): one for one in probes if _is_shown(one.inputs, current)}
        self._new, self._allowance = {}, 0.0
        made = set() if current.has_pictures and any(one.marks for one in new.values()) else self._made
        shares = collect(
            current.trainer,
            lambda: {
                key: preview(new[key].inputs, new[key].marks, current) for key in new if key not in made
            },
        )
        rows = {
            key: {"id": key, **row}
            for own in shares
            for key, row in own.items()
            if key not in self._made or "marked" in row
        }
        self._made.update(new, rows)
        return pa.Table.from_pylist(list(rows.values()), PREVIEWS)


def _is_shown(inputs: Any, current: Pass) -> bool:
    masker = current.settings.masker
    return (
        current.has_pictures
        or isinstance(inputs, str)
        or (isinstance(masker, TextMasker) and masker.tokenizer is not None)
    )


def preview(inputs: Any, marks: Marks | None, current: Pass) -> dict[str, Any]:
    """Return a sample's small picture, also with its errors marked, or its text, if it has either."""
    if not _is_shown(inputs, current):
        return {}
    if current.has_pictures:
        plain = picture(reduced(inputs), current.space, side=MARKED_SIDE if marks else SIDE)
        marked = {"marked": encode_picture(marks.errors(plain))} if marks else {}
        return {"picture": encode_picture(plain), **marked}
    masker: Any = current.settings.masker
    text = inputs if isinstance(inputs, str) else masker.tokenizer.decode(inputs, skip_special_tokens=True)
    return {"text": text[:_LONGEST_TEXT]}
