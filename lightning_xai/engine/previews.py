"""Small pictures, or the texts, of probes and of some errors, for the dashboard to show."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import collect, on_first_rank
from lightning_xai.engine.samples import Batch, Sample
from lightning_xai.engine.stages import batch_count
from lightning_xai.engine.weak_classes import WeakClasses
from lightning_xai.maskers.tabular.masker import TabularMasker
from lightning_xai.maskers.text.masker import TextMasker
from lightning_xai.records import ledger
from lightning_xai.records.columns import positions_in
from lightning_xai.records.evidence import encode_picture
from lightning_xai.records.previews import PREVIEWS
from lightning_xai.render.marks import MARKED_SIDE, Marks
from lightning_xai.render.pictures import SIDE, picture, reduced

_LONGEST_TEXT, _MOST_FEATURES, _COMPARED = 1000, 40, 2048


class Previews:
    """Those of one stage, within one call of the Trainer.

    Each sample's is made once, and its marks in each pass. Inputs that are augmented get new ones in each
    pass.
    """

    def __init__(self, per_pass: int) -> None:
        self._per_pass = per_pass
        self._made: set[str] = set()
        self._new: dict[str, Sample] = {}
        self._allowance = 0.0
        self._weak = WeakClasses(per_pass)
        self._before: pa.Table | None = None
        self._varies = False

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
            key = str(batch.ids[row].as_py())
            marked = current.has_pictures and batch.task.has_places(batch.labels)
            if (key not in self._made or marked) and _is_shown(batch.inputs[row], current):
                self._new[key] = batch.sample(row, None, to_show=True)
        if current.classifies and _is_shown(batch.inputs[0], current):
            self._weak.offer(
                batch, len(current.class_names), lambda key: key in self._made or key in self._new
            )

    def _has_changed(self, current: Pass) -> bool:
        """Tell whether a sample's inputs differ from those in the last pass."""
        before, now = self._before, current.ledger.select(["id", "fingerprint"])
        self._before = now.take(np.arange(min(len(now), _COMPARED)))
        if before is None:
            return False
        places = positions_in(ledger.column(before, "id"), ledger.column(now, "id"))
        then, again = (ledger.values(one, "fingerprint") for one in (before, now))
        return not np.allclose(then[places >= 0], again[places[places >= 0]], 1e-3, 1e-3, equal_nan=True)

    def collect(self, current: Pass) -> pa.Table:
        """Return all ranks' new previews on rank 0, with those of the probes. All ranks must call it."""
        probes = current.probes if current.trainer.is_global_zero else ()
        self._varies = self._varies or on_first_rank(current.trainer, lambda: self._has_changed(current))
        known = set() if self._varies else self._made
        new = (
            self._weak.take()
            | self._new
            | {str(one.id): one for one in probes if _is_shown(one.inputs, current)}
        )
        self._new, self._allowance = {}, 0.0
        made = set() if current.has_pictures and any(one.marks for one in new.values()) else known
        shares = collect(
            current.trainer,
            lambda: {
                key: preview(new[key].inputs, new[key].marks, current) for key in new if key not in made
            },
        )
        rows = {
            key: {"id": key, "varies": self._varies, **row}
            for own in shares
            for key, row in own.items()
            if key not in known or "marked" in row
        }
        self._made = set() if self._varies else self._made | {*new, *rows}
        return pa.Table.from_pylist(list(rows.values()), PREVIEWS)


def _is_row(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 1 and inputs.is_floating_point()


def _is_shown(inputs: Any, current: Pass) -> bool:
    masker = current.settings.masker
    return (
        current.has_pictures
        or isinstance(inputs, str)
        or _is_row(inputs)
        or (isinstance(masker, TextMasker) and masker.tokenizer is not None)
    )


def _row_text(row: Tensor, masker: Any) -> str:
    """Return a row in the masker's words and units, or else as the model reads it."""
    if isinstance(masker, TabularMasker) and masker.background is not None:
        return masker.in_words(row[None])
    names = getattr(masker, "feature_names", None)
    names = map("x{}".format, range(len(row))) if names is None else names
    values = zip(names, row[:_MOST_FEATURES].tolist(), strict=False)
    return ", ".join(f"{name} = {value:.4g}" for name, value in values) + ", …" * (len(row) > _MOST_FEATURES)


def preview(inputs: Any, marks: Marks | None, current: Pass) -> dict[str, Any]:
    """Return a sample's small picture, also with its errors marked, or its text, if it has either."""
    if not _is_shown(inputs, current):
        return {}
    if current.has_pictures:
        plain = picture(reduced(inputs), current.space, side=MARKED_SIDE if marks else SIDE)
        marked = {"marked": encode_picture(marks.errors(plain))} if marks else {}
        return {"picture": encode_picture(plain), **marked}
    masker: Any = current.settings.masker
    if _is_row(inputs):
        return {"text": _row_text(inputs, masker)[:_LONGEST_TEXT]}
    text = inputs if isinstance(inputs, str) else masker.tokenizer.decode(inputs, skip_special_tokens=True)
    return {"text": text[:_LONGEST_TEXT]}
