"""From the batches of one loader, on all ranks, to one ledger."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from lightning_xai.engine.identity import Order, number_twins
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import gather
from lightning_xai.engine.reading import IGNORED_LABEL, Reading
from lightning_xai.engine.samples import Batch, Reservoir
from lightning_xai.engine.stages import Stage
from lightning_xai.functional.predictions import predictions
from lightning_xai.records.columns import id_keys, repeated, scramble
from lightning_xai.records.ledger import LedgerBuilder, column, stack
from lightning_xai.tasks.base import TaskModel
from lightning_xai.tasks.classification.task import count_classes

_POSITION = "/position"


@dataclass(frozen=True)
class _Share:
    """What one rank saw."""

    rows: pa.Table
    measured: dict[str, pa.Table]
    reservoirs: dict[str, Reservoir]
    faults: dict[str, str]
    class_names: list[str]
    has_pictures: bool
    has_model: bool


class Recording:
    """Fills a `Pass`.

    Attributes:
        current: The pass.
        stage: What it is about.
        faults: Why a callback was skipped in it, by the callback's name.
        seconds: What each callback has cost in it.
    """

    def __init__(self, current: Pass, stage: Stage) -> None:
        self.current, self.stage = current, stage
        self.faults: dict[str, str] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        self._order = Order(stage.loader, current.trainer.global_rank, current.trainer.world_size)
        self._rows = LedgerBuilder()
        self._measured: dict[str, LedgerBuilder] = defaultdict(LedgerBuilder)

    def record(self, reading: Reading, logits: Tensor, model: TaskModel | None) -> Batch | None:
        """Add a batch's rows, and return its real samples if it has any."""
        current, label = self.current, self.stage.column
        self._name_classes(logits)
        if label is not None:
            reading, logits = replace(reading, labels=reading.labels[:, label]), logits[:, label, None]
            model = model and replace(model, task=replace(model.task, rule=model.task.rule.for_label(label)))
        current.has_pictures, current.model = getattr(reading.inputs, "ndim", 0) >= 3, model
        positions, real = self._order.advance(len(logits))
        real &= reading.labels.numpy() != IGNORED_LABEL
        if not real.any():
            return None
        if not real.all():
            rows = np.flatnonzero(real)
            reading, logits, positions = reading.select(rows), logits[rows], positions[rows]
            model = model and model.rows(rows)
        ids = (
            self._order.ids(positions, reading.inputs, reading.labels) if reading.ids is None else reading.ids
        )
        results = predictions(logits, reading.labels)
        if metadata := current.recorder.metadata:
            reading = reading.joined(metadata.lookup(ids), current.recorder.metadata_groups)
        groups = {} if reading.groups is None else {"group": reading.groups}
        self._rows.append({"id": ids, **vars(results), **groups, **reading.attributes, _POSITION: positions})
        draws = scramble(id_keys(ids), current.recorder.seed)
        return Batch(
            reading.inputs,
            reading.labels,
            ids,
            draws,
            logits,
            results,
            reading.attributes,
            reading.regions,
            model,
            np.flatnonzero(real),
            len(real),
        )

    def add_columns(self, owner: str, columns: Mapping[str, Any]) -> None:
        """Add a callback's values for the batch just recorded."""
        if columns:
            self._measured[owner].append({f"{owner}/{name}": values for name, values in columns.items()})

    def _name_classes(self, logits: Tensor) -> None:
        given, column = self.current.recorder.reader.class_names, self.stage.column
        count = count_classes(logits) if column is None else logits.shape[1]
        if given is not None and len(given) != count:
            raise ValueError(f"`class_names` must name the model's {count} classes, got {len(given)} names.")
        if not self.current.class_names:
            names = list(given or map(str, range(count)))
            self.current.class_names = names if column is None else [f"not {names[column]}", names[column]]

    def close(self) -> bool:
        """Gather all ranks' rows and kept samples into the pass. Return whether it has any samples."""
        current = self.current
        measured = {owner: builder.build() for owner, builder in self._measured.items()}
        mine = _Share(
            self._rows.build(),
            measured,
            current.reservoirs,
            self.faults,
            current.class_names,
            current.has_pictures,
            bool(current.model),
        )
        self._rows, self._measured = LedgerBuilder(), defaultdict(LedgerBuilder)
        shares = gather(current.trainer, mine)
        current.workers = [rank for rank, share in enumerate(shares) if share.has_model]
        self.faults = {name: fault for share in shares for name, fault in share.faults.items()}
        shares = [share for share in shares if len(share.rows)]
        if not shares:
            return False
        if not self._order.sharded and _saw_the_same([column(share.rows, "id") for share in shares]):
            shares = shares[:1]
        current.class_names, current.has_pictures = shares[0].class_names, shares[0].has_pictures
        current.reservoirs = {}
        for share in shares:
            for name, reservoir in share.reservoirs.items():
                current.reservoirs.setdefault(name, reservoir).absorb(reservoir)
        current.ledger = self._join(shares)
        return True

    def _join(self, shares: list[_Share]) -> pa.Table:
        tables = [stack([share.rows for share in shares])]
        for owner in shares[0].measured.keys() - self.faults.keys():
            tables.append(stack([share.measured[owner] for share in shares]))
        tables[1:] = sorted(tables[1:], key=lambda table: table.column_names)
        ledger = pa.table({name: table[name] for table in tables for name in table.column_names})
        ledger = (ledger.sort_by(_POSITION) if len(shares) > 1 else ledger).drop_columns(_POSITION)
        ids, given = column(ledger, "id"), self.current.recorder.reader.ids is not None
        if (given or not self._order.fixed) and (twice := repeated(ids)):
            if given:
                raise ValueError(
                    f"`ids` must be unique within a pass, but {twice[0]!r} occurs more than once. If several "
                    "samples belong to one thing, pass that field as Recorder(groups=...). If an iterable "
                    "dataset has several workers, shard it over them."
                )
            ledger = ledger.set_column(0, "id", number_twins(ids))
        return ledger


def _saw_the_same(ids: list[pa.Array]) -> bool:
    """Tell whether a loader that was not sharded gave every rank all samples."""
    return len(ids) > 1 and all(other.sort().equals(ids[0].sort()) for other in ids[1:])
