"""From the batches of one loader, on all ranks, to one ledger."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pyarrow as pa
from torch import Tensor

from lightning_xai.engine.datasets import found_names
from lightning_xai.engine.faults import Fault, PassStatus
from lightning_xai.engine.identity import Order, number_twins
from lightning_xai.engine.observer import BaseObserver, observers_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import collect, on_first_rank
from lightning_xai.engine.samples import Batch, Reservoir, stack_inputs
from lightning_xai.engine.stages import Stage, batch_count
from lightning_xai.engine.step import Step
from lightning_xai.engine.subsets import Subset, spread
from lightning_xai.functional.discovery.properties import input_properties
from lightning_xai.model.devices import HostTransfer
from lightning_xai.model.fingerprints import sample_fingerprints
from lightning_xai.records.columns import id_keys, positions_in, repeated, scramble
from lightning_xai.records.ledger import NAMED, SAMPLES, TASK_COLUMNS, LedgerBuilder, column, stack
from lightning_xai.records.results.tasks import with_task
from lightning_xai.step.verification.variants import BatchRows
from lightning_xai.tasks.base import TaskModel

_POSITION, _DRAW = "/position", "/draw"
_MOST_MODELS = 64


@dataclass(frozen=True)
class _Share:
    """What one rank saw."""

    rows: pa.Table
    measured: dict[str, pa.Table]
    reservoirs: dict[str, Reservoir]
    faults: dict[str, Fault]
    task: str
    class_names: list[str]
    has_pictures: bool
    other_inputs: tuple[str, ...]
    judged: bool
    labelled: bool
    batches: list[BatchRows]


class Recording:
    """Fills a `Pass`.

    Attributes:
        current: The pass as it stands.
        stage: What it is about.
        status: How each callback has fared in it.
        judged: Whether a step has done more with its scores than to compute them.
        batches: The samples of each batch. Once the pass is closed, rank 0 has those of all ranks.
        refusal: Why its steps show no predictions, if they do not.
    """

    def __init__(self, current: Pass, stage: Stage, loader_name: str) -> None:
        self._loader_name = loader_name
        self.current, self.stage = current, stage
        self.status = PassStatus()
        self.judged = False
        self.refusal: ValueError | None = None
        self.batches: list[BatchRows] = []
        self._batches = 0
        has_ids = current.settings.reader.ids is not None
        self._order = Order(stage.loader, current.trainer.global_rank, current.trainer.world_size, has_ids)
        self._rows = LedgerBuilder()
        self._subsets: dict[str, Subset] = {}
        self._measured: dict[str, LedgerBuilder] = defaultdict(LedgerBuilder)

    def record(self, step: Step, model: TaskModel | None, transfer: HostTransfer) -> list[Batch]:
        """Add a batch's rows, and return its real samples.

        For a model, images of one size are a batch each.
        """
        names = self._class_names(step)
        step = step.for_all_labels() if self.stage.column is None else step.for_label(self.stage.column)
        self.current = replace(
            self.current,
            task=step.task.name,
            labelled=step.has_labels,
            class_names=names,
            has_pictures=step.reading.has_pictures and (self.current.has_pictures or not self._batches),
            other_inputs=step.other_inputs,
        )
        self.judged |= step.judged
        positions, real = self._order.advance(step.rows, step.size)
        seen = self._order.originals(positions)
        self.batches.append(BatchRows(self.current.trainer.global_rank, seen, step.size, step.label_ranks))
        rows, inputs = np.flatnonzero(real & step.labelled), step.reading.inputs
        if not len(rows):
            return []
        if model is None or not isinstance(inputs, list) or not isinstance(inputs[0], Tensor):
            if len(rows) < len(real):
                step, positions, model = step.select(rows), positions[rows], model and model.rows(rows)
            return [self._add(step, positions, model, transfer)]
        batches = []
        for alike in (np.array(list(own)) for _, own in groupby(rows, lambda row: inputs[row].shape)):
            part = step.select(alike)
            part = replace(part, reading=replace(part.reading, inputs=stack_inputs(part.reading.inputs)))
            batches.append(self._add(part, positions[alike], model.rows(alike), transfer))
        return batches

    def skip(self, size: int = 0) -> None:
        """Go past a batch that is empty, or that the step has left out."""
        self._order.skip(size)

    def _add(
        self, step: Step, positions: np.ndarray, model: TaskModel | None, transfer: HostTransfer
    ) -> Batch:
        self._batches += 1
        reading, settings, key = step.reading, self.current.settings, hash((step.key, step.task))
        if model is not None:
            model = replace(model, task=step.task)
            self._keep(key, model)
        results = step.results or step.task.columns(step.logits, reading.labels, step.predicted)
        ids = (
            self._order.ids(positions, reading.inputs, results.label) if reading.ids is None else reading.ids
        )
        if settings.metadata:
            reading = reading.joined(settings.metadata.lookup(ids), settings.metadata_groups)
        for name in reading.attributes.keys() & set(TASK_COLUMNS if step.task.graded else ()):
            raise ValueError(
                f"An attribute must not be called {name!r}, as a column of the ledger is. Rename it."
            )
        groups = {} if reading.groups is None else {"group": reading.groups}
        known = {"id": ids, **results.columns(), "fingerprint": sample_fingerprints(reading.inputs)}
        if lacking := settings.reader.properties - reading.attributes.keys():
            computed = input_properties(reading.inputs, settings.space, settings.padding)
            known |= {name: values for name, values in computed.items() if name in lacking}
        self._rows.append({**known, **groups, **reading.attributes, _POSITION: positions})
        return Batch(
            reading.inputs,
            reading.labels,
            ids,
            scramble(id_keys(ids), settings.seed),
            step.logits,
            results,
            reading.attributes,
            reading.regions,
            model,
            step.rows,
            positions,
            step.size,
            (self.current.trainer.global_rank, key, self._batches),
            transfer,
            step.task,
            step.predicted,
        )

    def _keep(self, key: int, model: TaskModel) -> None:
        """Keep a batch's function for its samples, and drop those of which no sample is left."""
        models = self.current.models
        if len(models) >= _MOST_MODELS and key not in models:
            used = {one.model for reservoir in self.current.reservoirs.values() for one in reservoir.samples}
            for unused in models.keys() - used:
                del models[unused]
        models.setdefault(key, replace(model, extras=()))

    def measure(self, observer: BaseObserver, batch: Batch) -> None:
        """Add a callback's values for a batch just recorded, or for those of its samples that it is about."""
        owner, places = observer.name, {}
        if observer.subset is not None and not self.current.rehearsal:
            if owner not in self._subsets:
                limit = batch_count(self.current.trainer, self.stage.index)
                self._subsets[owner] = Subset(observer.subset, self._order.expected(limit, len(batch.ids)))
            if not len(rows := self._subsets[owner].choose(batch.draws)):
                return
            batch = batch.select(rows)
            places = {_POSITION: batch.positions, _DRAW: batch.draws}
        if columns := observer.measure(batch, self.current):
            self._measured[owner].append(
                {f"{owner}/{name}": values for name, values in columns.items()} | places
            )

    def _class_names(self, step: Step) -> list[str]:
        given, column = self.current.settings.reader.class_names, self.stage.column
        count = (
            step.task.count_classes(step.logits)
            if column is None or step.task.graded
            else step.logits.shape[1]
        )
        if given is not None and count and len(given) != count:
            raise ValueError(f"`class_names` must name the model's {count} classes, got {len(given)} names.")
        if given is not None and column is not None:
            return [f"not {given[column]}", given[column]]
        known = self.current.class_names  # episodes can differ in their number of classes
        if len(known) >= max(count, 1):
            return known
        named = given or (
            step.task.name != "regression" and found_names(self.current.root, self.stage.loader, count)
        )
        return list(named or map(str, range(count)))

    def _share(self) -> _Share:
        current, rows, measured = self.current, self._rows, self._measured
        self._rows, self._measured = LedgerBuilder(), defaultdict(LedgerBuilder)
        return _Share(
            rows.build(),
            {owner: builder.build() for owner, builder in measured.items()},
            {name: reservoir.bare() for name, reservoir in current.reservoirs.items()},
            self.status.faults,
            current.task,
            current.class_names,
            current.has_pictures,
            current.other_inputs,
            self.judged,
            current.labelled,
            self.batches,
        )

    def close(self, recorder: str) -> bool:
        """Gather all ranks' rows and kept samples into the pass. Return whether it is whole and not empty."""
        current = self.current
        shares = collect(current.trainer, self._share)
        self.status.faults, whole = on_first_rank(current.trainer, lambda: self._merge(shares, recorder))
        if whole is None:
            return False
        self.judged = whole.judged
        self.current = replace(
            current,
            task=whole.task,
            labelled=whole.labelled,
            class_names=whole.class_names,
            has_pictures=whole.has_pictures,
            other_inputs=whole.other_inputs,
            reservoirs=_with_samples(whole.reservoirs, current),
            ledger=whole.rows,
        )
        return True

    def _merge(self, shares: list[_Share], recorder: str) -> tuple[dict[str, Fault], _Share | None]:
        faults = self.status.faults = {
            name: fault for share in shares for name, fault in share.faults.items()
        }
        shares = [share for share in shares if len(share.rows)]
        if not shares or recorder in faults:
            return faults, None
        if not self._order.sharded and _saw_the_same([column(share.rows, "id") for share in shares]):
            shares = shares[:1]
        reservoirs: dict[str, Reservoir] = {}
        for name, reservoir in (item for share in shares for item in share.reservoirs.items()):
            reservoirs.setdefault(name, reservoir).absorb(reservoir)
        names = max((share.class_names for share in shares), key=len)
        judged = any(one.judged for one in shares)
        return faults, replace(
            shares[0],
            rows=self._join(shares),
            measured={},
            batches=[],
            reservoirs=reservoirs,
            class_names=names,
            has_pictures=all(share.has_pictures for share in shares),
            judged=judged,
        )

    def _join(self, shares: list[_Share]) -> pa.Table:
        tables = [stack([share.rows for share in shares])]
        for owner in {name for share in shares for name in share.measured} - self.status.faults.keys():
            own = stack([share.measured[owner] for share in shares if owner in share.measured])
            if _DRAW in own.column_names:
                size = next(one.subset for one in observers_of(self.current.trainer) if one.name == owner)
                own = own.sort_by([(_DRAW, "ascending"), (_POSITION, "ascending")])[:size]
                rows = positions_in(column(own, _POSITION), column(tables[0], _POSITION))
                own = spread(own.drop_columns([_POSITION, _DRAW]), rows, len(tables[0]))
            tables.append(own)
        tables[1:] = sorted(tables[1:], key=lambda table: table.column_names)
        ledger = pa.table({name: table[name] for table in tables for name in table.column_names})
        ledger = ledger.sort_by(_POSITION) if len(shares) > 1 else ledger
        self.batches = _in_ledger([batch for share in shares for batch in share.batches], ledger)
        ledger = ledger.drop_columns(_POSITION)
        ids, given = column(ledger, "id"), self.current.settings.reader.ids is not None
        if (given or not self._order.fixed) and (twice := repeated(ids)):
            if given:
                raise ValueError(
                    f"`ids` must be unique within a pass, but {twice[0]!r} occurs more than once. If several "
                    "samples belong to one thing, pass that field as Recorder(groups=...). If an iterable "
                    "dataset has several workers, shard it over them."
                )
            ledger = ledger.set_column(0, "id", number_twins(ids))
        # Ids that count from 0 or 1 are positions, which two different sets of samples share.
        counted = (
            pa.types.is_integer(ids.type) and np.ptp(np.asarray(ids)) < len(ids) and np.min(ids) in (0, 1)
        )
        ledger = ledger.replace_schema_metadata(
            {SAMPLES: self._loader_name, NAMED: "yes" * (given and not counted)}
        )
        return with_task(ledger, shares[0].task, self.current.settings.tolerance)


def _in_ledger(batches: list[BatchRows], ledger: pa.Table) -> list[BatchRows]:
    """Return batches with the ledger's rows in place of positions, without the samples that it lacks."""
    rows = positions_in(
        pa.array(np.concatenate([batch.rows for batch in batches])), column(ledger, _POSITION)
    )
    ends = np.cumsum([len(batch.rows) for batch in batches])[:-1]
    return [
        replace(
            batch,
            rows=own[own >= 0],
            label_ranks=None if batch.label_ranks is None else batch.label_ranks[own >= 0],
        )
        for batch, own in zip(batches, np.split(rows, ends), strict=True)
    ]


def _with_samples(winners: dict[str, Reservoir], current: Pass) -> dict[str, Reservoir]:
    """Fill in the winners: each rank its own, rank 0 all, and every rank those that it needs to work on."""
    mine = {name: own.among(winners[name]) for name, own in current.reservoirs.items() if name in winners}
    first = current.trainer.is_global_zero
    for share in (mine, *collect(current.trainer, lambda: {} if first else mine)):
        for name, reservoir in share.items():
            winners[name].fill(reservoir)
    current.reservoirs.clear()
    shared = {name: reservoir for name, reservoir in winners.items() if reservoir.use == "everywhere"}
    return winners | (on_first_rank(current.trainer, lambda: shared) if shared else {})


def _saw_the_same(ids: list[pa.Array]) -> bool:
    """Tell whether a loader that was not sharded gave every rank all samples."""
    return len(ids) > 1 and all(other.sort().equals(ids[0].sort()) for other in ids[1:])
