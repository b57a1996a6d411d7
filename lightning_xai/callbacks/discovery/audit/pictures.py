"""Pictures of what the audit has found. Training is over, so the few samples are read from their datasets."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from lightning_xai.callbacks.discovery.audit.training_set import CHANGING, TrainingSet
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.previews import preview
from lightning_xai.engine.training.listener import TrainingListener
from lightning_xai.model.batching import chunks
from lightning_xai.records.evidence import decode_picture
from lightning_xai.records.previews import PREVIEWS
from lightning_xai.records.report import Report, Sheet, Table, Thumbnail
from lightning_xai.records.run import TRAINING

_SHOWN, _COLUMNS, _PAIRS, _ERRORS, _CHECKED = 12, 6, 6, 6, 8
Line = Mapping[str, Any]


@dataclass
class PreviewLookup:
    """Finds the picture or the text of a sample by its stage and id.

    Attributes:
        others: For each stage but the training, a function from an id to that sample's inputs, or None.
        previews: Those of the training samples that have been asked for.
    """

    current: Pass
    listener: TrainingListener
    known: TrainingSet
    others: Mapping[str, Callable[[Any], Any]]
    previews: dict[Any, dict[str, Any]] = field(default_factory=dict)

    def _training_inputs(self, row: int) -> Any:
        loader, columns = self.listener.loader, self.known.samples.columns
        if columns["index"][row] < 0:
            return None
        batch = loader.collate_fn([loader.dataset[int(columns["index"][row])]])
        given, inputs = self.listener.field(batch, "labels"), self.listener.inputs(batch)
        if isinstance(given, Tensor) and given.numel() == 1 and columns["given"][row] not in (-1, int(given)):
            raise ValueError(CHANGING)
        return None if inputs is None else inputs[0]

    def check(self) -> None:
        """Raise unless some samples have the labels that training has seen under their indices."""
        for row in np.random.default_rng(0).permutation(len(self.known.samples.ids))[:_CHECKED]:
            self._read(lambda row=row: self._training_inputs(row))  # type: ignore[misc]

    def _read(self, inputs: Callable[[], Any]) -> dict[str, Any]:
        try:
            found = inputs()
        except Exception as error:  # a collate function may need a whole batch
            if str(error) == CHANGING:
                raise
            return {}
        return {} if found is None else preview(found, None, self.current)

    def of(self, stage: str, key: Any) -> dict[str, Any]:
        """Return a sample's preview, which is empty if it has none."""
        if stage != TRAINING:
            return self._read(lambda: self.others[stage](key))
        if key not in self.previews:
            row = self.known.rows_of(pa.array([key], self.known.samples.ids.type))[0]
            self.previews[key] = self._read(lambda: self._training_inputs(row))
        return self.previews[key]

    def table(self) -> pa.Table:
        """Return the previews to store."""
        return pa.Table.from_pylist(
            [{"id": str(key), **own} for key, own in self.previews.items() if own], PREVIEWS
        )

    def thumbnail(self, stage: str, key: Any, *lines: str, wrong: bool = False) -> Thumbnail:
        """Return a sample with its name and further lines."""
        own = self.of(stage, key)
        picture = decode_picture(own["picture"]) if "picture" in own else None
        return Thumbnail(picture, [f"{stage} {key}", *lines], "wrong" if wrong else "plain")


def illustrate(report: Report, leaks: list[pa.Table], lookup: PreviewLookup) -> None:
    """Add a sheet for each of the report's tables, or to each a column with the first samples' texts."""
    tables = {name: table.rows for name, table in report.tables.items()}
    for name, table in report.tables.items():
        most = 5 * _ERRORS if name == "duplicates" else lookup.current.settings.previews
        keys = table.rows["neighbour_id" if name == "neighbours" else "id"][:most].to_pylist()
        texts = [lookup.of(TRAINING, key).get("text") for key in keys]
        if any(texts):
            column = pa.array(texts + [None] * (len(table.rows) - len(texts)), pa.string())
            report.tables[name] = Table(table.caption, table.rows.append_column("text", column))
    for line in (line for table in leaks for line in table[: 5 * _ERRORS].to_pylist()):
        lookup.of(TRAINING, line["twin_id"])
    if not lookup.current.has_pictures:
        return
    suspects = [
        lookup.thumbnail(TRAINING, line["id"], f"is {line['label']}", f"→ {line['likely_label']}", wrong=True)
        for line in tables["wrong_labels"][:_SHOWN].to_pylist()
    ]
    sheets = {
        "wrong_labels": Sheet(
            "Training labels in doubt", "The most doubtful first; → is the likely label.", _grid(suspects)
        ),
        "duplicates": _pairs(
            "Copies within the training set", [tables["duplicates"]] if "duplicates" in tables else [], lookup
        ),
        "leaks": _pairs("Samples that have a twin in the training set", leaks, lookup),
    }
    if "neighbours" in tables:
        groups = groupby(tables["neighbours"][: 8 * _ERRORS].to_pylist(), itemgetter("stage", "id"))
        sheets["neighbours"] = Sheet(
            "The most confident errors, and their neighbours in the training set",
            "The model sees these as alike. They need not be the cause. Red: a label in doubt.",
            [_neighbours(list(lines), lookup) for _, lines in islice(groups, _ERRORS)],
        )
    for name, sheet in sheets.items():
        if any(one.picture is not None for row in sheet.rows for one in row):
            report.figures[name] = report.evidence[name] = sheet


def _grid(thumbnails: list[Thumbnail]) -> list[list[Thumbnail]]:
    return [thumbnails[row] for row in chunks(len(thumbnails), _COLUMNS)]


def _pairs(title: str, tables: Iterable[pa.Table], lookup: PreviewLookup) -> Sheet:
    lines = [line for table in tables for line in table[:_PAIRS].to_pylist()][:_PAIRS]
    copies = [
        lookup.thumbnail(
            line["stage"], line["id"], f"is {line['label']}", "exact" if line["exact"] else "near"
        )
        for line in lines
    ]
    twins = [
        lookup.thumbnail(TRAINING, line["twin_id"], f"is {line['twin_label']}", wrong=line["conflict"])
        for line in lines
    ]
    return Sheet(title, "Each above its twin. Red: the labels differ.", [copies, twins])


def _neighbours(lines: list[Line], lookup: PreviewLookup) -> list[Thumbnail]:
    error = lines[0]
    return [
        lookup.thumbnail(error["stage"], error["id"], f"is {error['label']}", f"→ {error['prediction']}"),
        *(
            lookup.thumbnail(
                TRAINING, one["neighbour_id"], f"is {one['neighbour_label']}", wrong=one["suspect"]
            )
            for one in lines
        ),
    ]
