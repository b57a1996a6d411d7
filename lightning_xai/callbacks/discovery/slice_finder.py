"""The SliceFinder callback."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_xai.callbacks.base import Observer
from lightning_xai.callbacks.discovery.pinning import pin
from lightning_xai.callbacks.galleries import GALLERY_SIZE, gallery
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.discovery.find_slices import FoundSlice, check_options, find_slices
from lightning_xai.functional.discovery.properties import (
    PROPERTIES,
    SKETCH_WIDTH,
    clusters,
    input_properties,
    sketch,
)
from lightning_xai.model.compat import is_compiled
from lightning_xai.records import ledger
from lightning_xai.records.report import ALARM, Report, Table
from lightning_xai.stats.paired import mean_and_error

_KEPT_ERRORS, _CLUSTERS_SHOWN, _ALARMING_GAP, _ALARMING_RISE = 96, 2, 0.05, 0.5
_SCHEMA = pa.schema(
    {"slice": pa.string(), "count": pa.int64()}
    | dict.fromkeys(("error_rate", "error_rate_low", "error_rate_high", "elsewhere", "p_value"), pa.float64())
    | {"pin": pa.string()}
)


@dataclass
class _Embeddings:
    layer: nn.Linear | None = None
    captured: list[Tensor] = field(default_factory=list)  # what it has read in this step


def _good(current: Pass) -> np.ndarray:
    """Return which samples are right, or, where errors have degrees, are not among the worst fifth."""
    if current.classifies:
        return ledger.correct(current.ledger)
    errors = np.nan_to_num(ledger.values(current.ledger, "loss"), nan=np.inf)
    cut = np.quantile(errors, 0.8, method="lower")
    return np.asarray(errors <= cut if (errors > cut).any() else (errors < cut) | (errors == errors.min()))


def _of_classes(one: FoundSlice, current: Pass) -> tuple[float, bool, str]:
    """Return a slice's gap, whether that is an alarm, and its figures in words."""
    clause = f"{one.error_rate:.0%} are wrong ({one.low:.0%} to {one.high:.0%}), against {one.elsewhere:.0%}"
    return one.error_rate - one.elsewhere, one.low > one.elsewhere + _ALARMING_GAP, clause


def _taken_for(one: FoundSlice, current: Pass) -> str:
    """Return a sentence on the class that most of a slice's errors get, if there is one to tell apart."""
    if not current.classifies or len(current.class_names) < 3:
        return ""
    wrong = one.mask & ~ledger.correct(current.ledger)
    classes, counts = np.unique(ledger.values(current.ledger, "prediction")[wrong], return_counts=True)
    share = counts.max() / counts.sum()
    return (
        f" Of these errors, {share:.0%} are taken for {current.class_name(classes[counts.argmax()])}."
        * bool(share > 0.4)
    )


def _of_degrees(one: FoundSlice, current: Pass) -> tuple[float, bool, str]:
    """Return the gap, the alarm and the words for a slice of a task whose errors have a size.

    The gap is that of the samples' own errors, which does not depend on the classes they have.
    """
    results = current.results()
    metric, errors = results.headline, results.values("loss")
    found = results.estimates(one.mask.astype(int))[metric.name]
    groups = None if results.groups is None else results.groups[one.mask]
    usual, (inside, error, _) = float(errors[~one.mask].mean()), mean_and_error(errors[one.mask], groups)
    alarming = not inside - 2 * error <= usual + (
        _ALARMING_GAP if metric.sign > 0 else _ALARMING_RISE * usual
    )
    value, low, high, rest = map(metric.text, (found.value[1], found.low[1], found.high[1], found.value[0]))
    return inside - usual, alarming, f"{metric.title} is {value} ({low} to {high}), against {rest}"


class SliceFinder(Observer):
    """Searches the attributes, the label and cheap properties of the inputs for slices with more errors.

    Args:
        max_conditions: The most conditions in a slice.
        min_count: The fewest rows of the searched half in a slice.
        max_slices: The most slices to report.
        alpha: The chance that a pass with random errors has any finding.
        embedding: Also search clusters of what the model's last linear layer reads. They have their own
            table, and are not counted: near a class boundary there are always more errors.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "SliceFinder", "slice_finder"

    def __init__(
        self,
        *,
        max_conditions: int = 3,
        min_count: int = 10,
        max_slices: int = 5,
        alpha: float = 0.05,
        embedding: bool = True,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_epochs, name)
        check_options(max_conditions, min_count, max_slices, alpha)
        self.embedding = embedding
        self.options: dict[str, Any] = {
            "max_conditions": max_conditions,
            "min_count": min_count,
            "max_slices": max_slices,
            "alpha": alpha,
        }

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return ["count", "worst_gap"]

    def prepare(self, current: Pass) -> None:
        root = current.root
        layers = [module for module in root.modules() if isinstance(module, nn.Linear)]
        if (
            self.embedding
            and layers
            and not is_compiled(root)
            and not isinstance(root, torch.jit.ScriptModule)
        ):
            current.state(self.name, _Embeddings).layer = layers[-1]

    def listen(self, current: Pass) -> AbstractContextManager[Any]:
        state = current.state(self.name, _Embeddings)
        if state.layer is None:
            return nullcontext()
        state.captured.clear()
        return state.layer.register_forward_pre_hook(
            lambda module, args: state.captured.extend(sketch(x.detach()) for x in args[:1] if x.ndim > 1)
        )

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        current.reservoir(f"{self.name}/errors", _KEPT_ERRORS, use="show").offer(
            batch, batch.wrong, batch.severity
        )
        columns = input_properties(batch.inputs, current.space, current.settings.padding)
        state = current.state(self.name, _Embeddings)
        if (layer := state.layer) is not None:
            captured = state.captured
            width = min(layer.in_features, SKETCH_WIDTH)
            whole = len(captured) == 1 and len(captured[0]) == batch.size and captured[0].shape[1] == width
            blank = torch.zeros(len(batch.ids), width)
            in_order = np.array_equal(batch.rows, np.arange(batch.size))
            embedding: Tensor = captured[0][slice(None) if in_order else batch.rows] if whole else blank
            columns["embedding"] = embedding
        return columns

    def derive(self, current: Pass) -> Mapping[str, Any]:
        if f"{self.name}/embedding" not in current.ledger.column_names:
            return {}
        points = ledger.values(current.ledger, f"{self.name}/embedding")
        return {
            "embedding": None,
            "cluster": clusters(points, current.settings.seed) if points.any() else None,
        }

    def report(self, current: Pass) -> Report:
        prefix, rows = f"{self.name}/", current.ledger
        attributes = {
            name.removeprefix(prefix): rows[name] for name in rows.column_names if name.startswith(prefix)
        }
        cluster = attributes.pop("cluster", None)
        own = ledger.own_columns(rows)
        given = {name: rows[name] for name in rows.column_names if name not in own and "/" not in name}
        # Of two conditions that pick the same rows, the first is named.
        attributes = given | attributes | given
        if pa.types.is_integer(rows["label"].type):  # the ends of a quantity always err more than its middle
            classes, codes = np.unique(ledger.values(rows, "label"), return_inverse=True)
            attributes["label"] = pa.array(
                map(current.class_name, classes), pa.string(), size=len(classes)
            ).take(codes)
        found = self._find(attributes, current)
        named = {name: values for name, values in attributes.items() if name != "label"}
        sliced = replace(
            current,
            ledger=pa.table({name: rows[name] for name in own} | named, metadata=rows.schema.metadata),
        )
        pins = [pin(one, sliced, current.results(), f"weak_{number}") for number, one in enumerate(found, 1)]
        judged = [(_of_classes if current.classifies else _of_degrees)(one, current) for one in found]
        report = Report(
            {"count": float(len(found)), "worst_gap": max((gap for gap, _, _ in judged), default=0.0)}
        )
        for index, (one, (_, alarming, clause)) in enumerate(zip(found, judged, strict=True)):
            sentence = (
                f"Where {one.name} ({one.count:,} samples), {clause} elsewhere.{_taken_for(one, current)}"
            )
            report.findings[f"{ALARM * alarming}slice_{index}"] = (
                sentence + f" To follow it, add {pins[index]}." * bool(pins[index])
            )
        self._add(report, "slices", found, current, pins)
        if cluster is not None:
            self._add(
                report, "clusters", self._find({"cluster": cluster.cast(pa.string())}, current), current
            )
        return report

    def _find(self, attributes: Mapping[str, Any], current: Pass) -> list[FoundSlice]:
        """Search in the order of the ids, so that the halves do not depend on the loader's."""
        order = np.asarray(pc.sort_indices(current.ledger["id"]), np.int64)
        groups, back = ledger.groups(current.ledger), np.argsort(order)
        ordered = {name: values.take(order) for name, values in attributes.items()}
        if not attributes:
            return []
        found = find_slices(
            _good(current)[order],
            ordered,
            groups=None if groups is None else groups.take(order),
            vague=PROPERTIES,
            classes=ordered.get("label"),
            seed=current.settings.seed,
            **self.options,
        )
        return [replace(one, mask=one.mask[back]) for one in found]

    def _add(
        self, report: Report, name: str, found: list[FoundSlice], current: Pass, pins: Sequence[str] = ()
    ) -> None:
        rows = [one.figures() | {"pin": line} for one, line in zip_longest(found, pins)]
        caption = f"The {name} with more errors: found on half of the samples, and confirmed on the others."
        caption += " An error is a sample among the worst fifth." * (not current.classifies)
        report.tables[name] = Table(caption, pa.Table.from_pylist(rows, _SCHEMA))
        errors = current.kept(f"{self.name}/errors")
        for number, one in enumerate(found if name == "slices" else found[:_CLUSTERS_SHOWN], 1):
            places = current.places(errors)
            inside = [sample for sample, place in zip(errors, places, strict=True) if one.mask[place]][
                :GALLERY_SIZE
            ]
            shown = gallery(
                current,
                inside,
                f"{name}_{number}",
                f"Errors where {one.name}",
                "Drawn at random." if current.classifies else "The worst first.",
            )
            shown.keep_figures()
            report.include(shown)
