"""Small pictures, or the texts, of probes and of some errors, for the dashboard to show."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import gather
from lightning_xai.engine.samples import Batch
from lightning_xai.maskers.text.masker import TextMasker
from lightning_xai.records.evidence import encode_picture
from lightning_xai.records.run import PREVIEWS
from lightning_xai.render.pictures import picture

_LONGEST_TEXT = 1000


class Previews:
    """Those of one stage, within one call of the Trainer. Each sample's is made once."""

    def __init__(self, per_pass: int) -> None:
        self._per_pass = per_pass
        self._made: set[str] = set()
        self._new: list[dict[str, Any]] = []
        self._allowance = 0.0

    def offer(self, batch: Batch, current: Pass, loader: int) -> None:
        """Take a batch's share of the errors, seeded."""
        counts = (
            current.trainer.num_test_batches if current.trainer.testing else current.trainer.num_val_batches
        )
        batches = float(counts[loader] if isinstance(counts, list) else counts)
        share = self._per_pass / current.trainer.world_size
        self._allowance += share / (batches if math.isfinite(batches) else 16)
        wrong = np.flatnonzero(batch.wrong)
        for row in wrong[np.argsort(batch.draws[wrong])]:
            if len(self._new) >= min(self._allowance, share):
                break
            self._add(str(batch.ids[row].as_py()), batch.inputs[row], current)

    def collect(self, current: Pass) -> pa.Table:
        """Return all ranks' new previews, with those of the probes. All ranks must call it."""
        for probe in current.probes if current.trainer.is_global_zero else ():
            self._add(str(probe.id), probe.inputs, current)
        rows = [row for own in gather(current.trainer, self._new) for row in own]
        self._new, self._allowance = [], 0.0
        self._made.update(row["id"] for row in rows)
        return pa.Table.from_pylist(rows, PREVIEWS)

    def _add(self, key: str, inputs: Any, current: Pass) -> None:
        if key in self._made:
            return
        self._made.add(key)
        masker = current.settings.masker
        if current.has_pictures:
            self._new.append({"id": key, "picture": encode_picture(picture(inputs, current.space))})
        elif isinstance(inputs, str):
            self._new.append({"id": key, "text": inputs[:_LONGEST_TEXT]})
        elif isinstance(masker, TextMasker) and masker.tokenizer is not None:
            text = masker.tokenizer.decode(inputs, skip_special_tokens=True)
            self._new.append({"id": key, "text": text[:_LONGEST_TEXT]})
