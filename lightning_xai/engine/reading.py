"""Reading a user's batch."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_xai.maskers.regions import region_mask
from lightning_xai.model.devices import HostTransfer
from lightning_xai.model.inputs import kind_of, map_shape, take
from lightning_xai.model.structure import named_data
from lightning_xai.records.columns import as_column, as_ids, check_length, to_numpy
from lightning_xai.records.ledger import CORE_COLUMNS
from lightning_xai.records.names import suggest
from lightning_xai.tasks.classification.labels import as_classes

Selector = int | str | Callable[[Any], Any]
_USUAL_KEYS = {
    "inputs": (
        "image",
        "images",
        "img",
        "pixel_values",
        "input_ids",
        "input",
        "inputs",
        "x",
        "features",
        "text",
    ),
    "labels": ("label", "labels", "target", "targets", "y"),
}


@dataclass(frozen=True)
class Columns:
    """What a batch held beside its inputs and labels, before the step could change it."""

    ids: Any
    groups: Any
    attributes: dict[str, Any]
    regions: dict[str, Any]

    def read(self) -> "Columns":
        """Return it with Arrow columns in place of tensors."""
        ids = None if self.ids is None else as_ids(self.ids, "`ids`")
        if ids is not None and ids.null_count:
            raise ValueError("`ids` must name every sample, but one is None or NaN.")
        groups = None if self.groups is None else as_column(self.groups, "`groups`")
        attributes = {name: as_column(own, f"Attribute {name!r}") for name, own in self.attributes.items()}
        return Columns(ids, groups, attributes, self.regions)


@dataclass(frozen=True)
class Reading:
    """Some samples of a batch. Inputs are a tensor with its channels first, or else a list."""

    inputs: Any
    labels: Tensor
    ids: pa.Array | None
    groups: pa.Array | None
    attributes: dict[str, pa.Array]
    regions: dict[str, Tensor]

    @staticmethod
    def of(inputs: Any, labels: Tensor, columns: Columns, rows: np.ndarray | None) -> "Reading":
        """Put them together.

        Args:
            inputs: Those of the whole batch.
            labels: Those of the samples.
            columns: Those of the whole batch.
            rows: Where the samples stand in the batch. None says that they are all of it, in order.
        """
        named = {"`ids`": columns.ids, "`groups`": columns.groups}
        for name, column in (named | {f"Attribute {n!r}": c for n, c in columns.attributes.items()}).items():
            if column is not None:
                check_length(name, len(column), len(inputs))
        if columns.regions and not isinstance(inputs, Tensor):
            raise ValueError("`regions` need inputs that are one tensor. Point Recorder(inputs=...) at one.")
        masks = {n: region_mask(r, len(inputs), map_shape(inputs), n) for n, r in columns.regions.items()}
        if rows is None:
            return Reading(inputs, labels, columns.ids, columns.groups, columns.attributes, masks)
        whole = Reading(
            inputs, torch.zeros(len(inputs)), columns.ids, columns.groups, columns.attributes, masks
        )
        return replace(whole.select(rows), labels=labels)

    @property
    def has_pictures(self) -> bool:
        """Whether the samples can be drawn."""
        first = self.inputs[0] if isinstance(self.inputs, list) and self.inputs else None
        return kind_of(first[None] if isinstance(first, Tensor) else self.inputs) in ("images", "signals")

    def select(self, rows: np.ndarray) -> "Reading":
        """Return some of the rows."""
        return replace(
            self,
            inputs=take(self.inputs, rows),
            labels=self.labels[rows],
            ids=None if self.ids is None else self.ids.take(rows),
            groups=None if self.groups is None else self.groups.take(rows),
            attributes={name: values.take(rows) for name, values in self.attributes.items()},
            regions={name: mask[rows] for name, mask in self.regions.items()},
        )

    def joined(self, columns: Mapping[str, pa.Array], groups: str | None) -> "Reading":
        """Return it with further attributes, of which one may be the groups."""
        return replace(
            self,
            attributes={**columns, **self.attributes},
            groups=self.groups if groups is None else columns[groups],
        )


def named_fields(batch: Any) -> dict[Any, Any]:
    """Return a batch's fields by name, with those of dicts inside it, as in `(x, y, meta)`."""
    if isinstance(batch, Tensor | np.ndarray | str):
        return {}
    own = dict(batch) if isinstance(batch, Mapping) else getattr(batch, "_asdict", dict)()
    own = own or dict(getattr(batch, "__dict__", {}))
    inner = own.values() or (batch if isinstance(batch, tuple | list) else ())
    return {key: value for part in inner if isinstance(part, Mapping) for key, value in part.items()} | own


def pick(batch: Any, selector: Selector, argument: str) -> Any:
    """Return one field of a batch."""
    if callable(selector):
        return selector(batch)
    if isinstance(selector, int) and isinstance(batch, tuple | list):
        if not -len(batch) <= selector < len(batch):
            raise ValueError(f"`{argument}` asks for item {selector}, but the batch has {len(batch)} items.")
        return batch[selector]
    fields = named_fields(batch)
    if selector in fields:
        return fields[selector]
    if isinstance(selector, str) and selector in (nested := dict(named_data(batch))):  # such as "0.future"
        return nested[selector]
    hint = suggest(selector, fields) if fields else "It has no named fields: pass an index or a function."
    raise ValueError(f"`{argument}` asks for {selector!r}, which the batch does not have. {hint}")


def only_field(batch: Any) -> Any:
    """Return the inputs of a batch that holds nothing else: a tensor or texts, alone or in a list.

    Else None.
    """
    listed = isinstance(batch, tuple | list)
    if isinstance(batch, Tensor | np.ndarray) or (listed and all(isinstance(one, str) for one in batch)):
        return batch
    return only_field(batch[0]) if listed and len(batch) == 1 else None


def _usual(batch: Any, argument: str) -> Selector:
    position = list(_USUAL_KEYS).index(argument)
    if isinstance(batch, tuple | list) and len(batch) > 1 and not isinstance(batch[position], Mapping):
        return position
    fields = named_fields(batch)
    found = [key for key in _USUAL_KEYS[argument] if key in fields]
    found = [key for key in found if isinstance(fields[key], Tensor)] or found
    if len(found) != 1:
        held = f"has the fields {list(fields)}" if fields else f"is a {type(batch).__name__}"
        raise ValueError(
            f"Cannot tell where the {argument} are: the batch {held}. "
            f"Pass Recorder({argument}=...) with an index, a key or a function of the batch."
        )
    return found[0]


def name_attributes(attributes: Sequence[int | str] | Mapping[str, Selector] | str) -> dict[str, Selector]:
    """Return the selector of each attribute, by the name of its ledger column."""
    listed = [attributes] if isinstance(attributes, str) else attributes
    named: dict[str, Any] = dict(listed) if isinstance(listed, Mapping) else {str(key): key for key in listed}
    for name, selector in named.items():
        if name in CORE_COLUMNS:
            raise ValueError(
                f"An attribute must not be called {name!r}, as a column of the ledger is. "
                f"Rename it: attributes={{'my_{name}': {selector!r}}}."
            )
    return named


@dataclass(frozen=True)
class BatchReader:
    """The Recorder's settings for reading batches.

    `properties` are attributes that are computed from the inputs, unless the batch has such a field.
    """

    inputs: Selector | None
    labels: Selector | None
    ids: Selector | None
    groups: Selector | None
    attributes: Mapping[str, Selector]
    regions: Mapping[str, Any]
    class_names: Sequence[str] | None
    multilabel: Mapping[str, int]
    properties: frozenset[str] = frozenset()

    def field(self, batch: Any, argument: str) -> Any:
        """Return the batch's `inputs` or `labels`, as it holds them."""
        selector = getattr(self, argument)
        if selector is None and argument == "inputs" and (alone := only_field(batch)) is not None:
            return alone
        return pick(batch, _usual(batch, argument) if selector is None else selector, argument)

    def usual_field(self, batch: Any, argument: str) -> Any:
        """Return the same, or None if the user has not said where they are and the batch leaves doubt."""
        if getattr(self, argument) is not None:
            return self.field(batch, argument)
        try:
            return self.field(batch, argument)
        except ValueError:
            return None

    def lacks_labels(self, batch: Any, known: Collection[str]) -> bool:
        """Tell whether a batch has no field that could be the labels. The model reads the `known` ones."""
        if self.labels is not None or only_field(batch) is not None:
            return self.labels is None
        fields: dict[Any, Any] = dict(named_fields(batch))
        if type(batch) in (tuple, list):
            fields |= {place: one for place, one in enumerate(batch) if not isinstance(one, Mapping)}
        inputs = self.usual_field(batch, "inputs")
        used = {*known} - {*_USUAL_KEYS["labels"]} | {self.ids, self.groups, *self.attributes.values()}
        return inputs is not None and all(own is inputs or name in used for name, own in fields.items())

    def columns(self, batch: Any, transfer: HostTransfer) -> Columns:
        """Copy the ids, groups, attributes and regions out of a batch.

        They are there after the next fetch.
        """

        def column(selector: Selector | None, argument: str) -> Any:
            values = None if selector is None else pick(batch, selector, argument)
            return transfer.later(values) if isinstance(values, Tensor) else copy.copy(values)

        regions = {
            name: copy.deepcopy(pick(batch, region, "regions"))
            if isinstance(region, int | str) or callable(region)
            else region
            for name, region in self.regions.items()
        }
        own = {
            **self.attributes,
            **{name: name for name in sorted(self.properties) if name in named_fields(batch)},
        }
        attributes = {name: column(selector, "attributes") for name, selector in own.items()}
        return Columns(column(self.ids, "ids"), column(self.groups, "groups"), attributes, regions)

    def classes(self, labels: Any) -> Tensor:
        """Return labels as class indices, or for a multilabel model as a column of 0 and 1 per label."""
        values = to_numpy(labels)
        if self.multilabel and self.class_names is not None:
            if values.shape[1:] != (len(self.class_names),):
                raise ValueError(
                    f"With `multilabel`, `labels` must have a 0 or 1 for each of the {len(self.class_names)} "
                    f"`class_names`, got shape {values.shape}."
                )
            return as_classes(values.reshape(-1), "labels").view(values.shape)
        if self.class_names is not None and values.size and isinstance(values.flat[0], str):
            index = {name: number for number, name in enumerate(self.class_names)}
            for name in set(values.tolist()) - set(index):
                raise ValueError(f"Label {name!r} is not among `class_names`. {suggest(name, index)}")
            values = np.array([index[name] for name in values.tolist()])
        return as_classes(values, "labels")
