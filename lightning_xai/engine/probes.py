"""Picking the probes: the samples that explainers follow from pass to pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_xai.engine.samples import Batch, Reservoir, Sample
from lightning_xai.records.columns import as_ids, positions_in
from lightning_xai.records.names import check_count


@dataclass(frozen=True)
class Probes:
    """How many there are, and their ids if the user has named them."""

    count: int
    ids: pa.Array | None

    @staticmethod
    def of(probes: Any) -> "Probes":
        """Read `Recorder(probes=...)`: a count, or ids."""
        ids = as_ids(probes, "`probes`") if np.ndim(probes) else None
        check_count("probes", count := probes if ids is None else len(ids))
        return Probes(count, ids)

    def offer(self, batch: Batch, reservoirs: dict[str, Reservoir], seed: int, rehearsal: bool) -> None:
        """Keep those of a batch's samples that are probes. A rehearsal may not reach the named ones."""
        chosen = None if self.ids is None or rehearsal else positions_in(batch.ids, self.ids)
        reservoir = reservoirs.setdefault("probes", Reservoir(self.count, chosen is None, seed))
        reservoir.offer(batch, where=None if chosen is None else chosen >= 0, priority=chosen)

    def check(self, kept: Sequence[Sample], ids: pa.ChunkedArray, stage: str) -> None:
        """Raise if a pass, whose samples have `ids`, lacks one that the user has named."""
        if self.ids is None:
            return
        found = pa.array([probe.id for probe in kept], ids.type)
        if len(lacking := self.ids.filter(positions_in(self.ids, found) < 0)):
            raise ValueError(
                f"`probes` must be ids of samples, but {stage!r} has no {lacking[0].as_py()!r}. "
                f"Its ids look like {ids[0].as_py()!r}."
            )
