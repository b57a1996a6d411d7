"""The one finder of a step's predictions, for every task.

1. `comparisons` lists every place at which the step compares outputs with labels.
2. `candidates` keeps those that suit the task. `choice` takes the strongest, and refuses a tie that matters.
3. `alignment` records their operands as they are, with each element's sample.
4. `sources` walks back only to find the differentiable function to explain.

`readings` then says what the numbers mean for the task. Boxes have no grid, so `detections` pairs them.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.model.inputs import as_tensor
from lightning_xai.step import unpaired
from lightning_xai.step.alignment import Aligned, Misaligned, align, fit
from lightning_xai.step.candidates import Candidates, is_conclusive, is_merged, network_outputs
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value, constant, derived
from lightning_xai.step.choice import (
    Group,
    grouped,
    label_names,
    several,
    signature,
    strongest,
    undoes,
)
from lightning_xai.step.comparisons import Comparison, Comparisons, Strength
from lightning_xai.step.detections import find_detections
from lightning_xai.step.found import Found
from lightning_xai.step.grids import Grid
from lightning_xai.step.provenance import Kind, Provenance
from lightning_xai.step.readings.classification import classification
from lightning_xai.step.readings.regression import regression
from lightning_xai.step.readings.segmentation import segmentation
from lightning_xai.step.recognition import (
    config_value,
    hidden_loss,
    mask_field,
    task_of,
)
from lightning_xai.step.traced import FORWARD, REMEDY, SkippedBatch, TracedStep


class Finder:
    """Reads one step.

    Attributes:
        task: The name of its task: the user's, that of the loader's earlier steps, or what this one shows.
    """

    def __init__(self, step: TracedStep) -> None:
        _assume_a_model(step)
        self.step, self.provenance = step, Provenance(step)
        self._listing = listing = Comparisons(self.provenance)
        task = step.options.task or step.known.get("task")
        self._all = [] if task == "detection" else listing.with_labels()
        if step.read_labels is None:
            self._all, task = [], task or "classification"
        if task != "detection" and not any(is_conclusive(self.provenance, own) for own in self._all):
            self._all += unpaired.stored(listing)
        if task != "detection" and not any(own.scores and own.strength >= Strength.LOSS for own in self._all):
            self._all += unpaired.outputs(listing)
        if step.returned is not None and task != "detection":
            self._all.append(listing.make(Strength.OUTPUT, None, step.returned, None))
        if task != "detection" and step.read_labels is not None:
            self._check_is_evaluated()
        self.task: str = task or task_of(self.provenance, self._all)
        if step.read_labels is not None:
            step.known["task"] = self.task

    def _check_is_evaluated(self) -> None:
        """Raise `SkippedBatch` if the step has returned early, without evaluating its batch."""
        step, nodes = self.step, self.step.trace.nodes
        if step.returned or any(own.strength >= Strength.STORED for own in self._all):
            step.known["evaluates"] = True
            return
        tested = (node.operands[0] for node in nodes if node.function in ops.BRANCHES)
        is_unused = not step.options.has_forward and not any(node.is_module for node in nodes)
        has_branched = any(own.fields and not own.learned for own in tested)
        # Any two of these three signs settle it. A branch on the batch's length leaves no trace.
        if is_unused + has_branched + ("evaluates" in step.known) > 1:
            raise SkippedBatch(step.size)

    def find(self) -> Found:
        """Return the step's predictions, or raise `ValueError` with a remedy."""
        if self.task == "detection":
            return find_detections(self.step)
        try:
            return self._find()
        except ValueError as error:
            is_compared = any(own.labels for own in self._all)
            if (
                not is_compared
                and "Recorder(threshold" not in str(error)
                and (hidden := hidden_loss(self.step))
            ):
                raise hidden from error
            raise

    def _find(self) -> Found:
        provenance, of_classes = self.provenance, self.task != "regression"
        found, rivals = Candidates(self._listing, self.task).among(self._all)
        usable = [own for own in found if own.scores and (own not in rivals or own.decision)]
        group = strongest(provenance, usable, of_classes)
        related = self._related(group, found)
        aligned = self._aligned(group, related, rivals)
        read = {"regression": regression, "segmentation": segmentation}.get(self.task, classification)
        result = read(provenance, group, related, rivals, aligned)
        labelled = next((own for own in (*group, *related, *rivals) if own.labels), None)
        labels = provenance.origin(labelled.labels) if labelled and labelled.labels else aligned.grid.value
        fields = aligned.grid.fields if labels is None or aligned.grid.parts else labels.fields
        return replace(result, label_fields=fields, unrelated=self._unrelated(fields, group))

    def _related(self, group: Group, found: Group) -> Group:
        """Return the weaker comparisons with the same labels, which may show a mask or an ignored label."""
        provenance, first = self.provenance, group[0]
        others = [
            own for own in found if own.labels and own not in group and own.strength >= Strength.MEETING
        ]
        if not others:
            return []
        if first.labels is None:
            same = [
                own for own in others if network_outputs(own.predictions) & network_outputs(first.predictions)
            ]
            return [own for own in same if own.scores]
        names = label_names(provenance, first)
        heads = [
            own
            for own in others
            if own.strength >= Strength.LOSS
            and label_names(provenance, own).isdisjoint(names)
            and own.label_fields
        ]
        if heads and self.task == "classification":
            ours = signature(provenance, first, True)
            if heads := [own for own in heads if signature(provenance, own, True) != ours]:
                raise several(provenance, [first, *(own[0] for own in grouped(provenance, heads, True))])
        return [own for own in others if label_names(provenance, own) == names]

    def _aligned(self, group: Group, related: Group, rivals: Group) -> Aligned:
        """Return the group's scores on the grid of its own labels, of a related loss's, or of the batch's."""
        provenance, first, of_classes = self.provenance, group[0], self.task != "regression"
        compared = [own for own in rivals if own.labels]
        losses = [own for own in related if own.strength >= Strength.LOSS and own.scores]
        is_stored_whole = first.strength in (Strength.STORED, Strength.DECISION) and not any(
            provenance.kind(value) in (Kind.SELECTION, Kind.MASK)
            for value in provenance.between(first.predictions)
        )
        if first.labels and not (is_stored_whole and losses) and (first in compared or not compared):
            if self.task == "classification" and not any(own.is_reported for own in group):
                # An accuracy on a few rows, such as a preview, does not hide the rows that the loss has.
                ours = signature(provenance, first, True) if losses else None
                group = group + [
                    own
                    for own in losses
                    if signature(provenance, own, True) == ours
                    and own.label_values
                    and first.label_values
                    and own.label_values.count > first.label_values.count
                ]
            return align(provenance, group, of_classes, with_classes=first in rivals)
        if compared or losses or related:
            labelled = compared or losses or related
            top = [own for own in labelled if own.strength is max(other.strength for other in labelled)]
            own_labels = align(
                provenance, grouped(provenance, top, of_classes)[0], of_classes, bool(compared)
            )
            with suppress(Misaligned):
                return replace(fit(provenance, group, own_labels, of_classes), classes=own_labels.classes)
            if compared:
                raise Misaligned(
                    f"The step changes the classes after it has decided on them. Pass {FORWARD}, as logits."
                )
        labels = self._batch_labels(first, provenance.origin(first.scores or first.predictions))
        found = fit(provenance, [self._at_full_size(own, labels.grid) for own in group], labels, of_classes)
        if found.source and not provenance.keeps_order(
            found.source.value, provenance.origin(found.source.value)
        ):
            labels = self._batch_labels(first, found.source.value)
            return replace(found, grid=labels.grid, labels=labels.labels)
        return found

    def _batch_labels(self, first: Comparison, scores: Value) -> Aligned:
        """Return the batch's labels for the rows that some scores have, which may be sorted or filtered."""
        step = self.step
        if step.read_labels is None:
            own = first.scores or first.predictions
            count = step.size if own.count % step.size == 0 and step.inputs else (own.shape or (1,))[0]
            return Aligned(Grid((count,), torch.arange(count), count), torch.empty(0), None)
        value = step.labels or (mask_field(step) if self.task == "segmentation" else None)
        if value is None or value.device is None:
            value = constant(as_tensor(step.read_labels(), "labels"))
        if step.options.picks_labels and self.task == "classification" and self._has_other_outputs(first):
            raise ValueError(f"The step compares none of the model's outputs with these `labels`. {REMEDY}")
        labels = step.content(value).reshape(value.shape or (1,))
        given = self.provenance.rows(scores)
        size, rows = len(labels), torch.arange(len(labels))
        if given is not None and given[1] == size and not torch.equal(given[0], rows):
            rows, labels = given[0], labels[given[0].to(labels.device)]
        return Aligned(Grid(tuple(labels.shape), rows, size, value), torch.empty(0), labels)

    def _has_other_outputs(self, first: Comparison) -> bool:
        trace = self.step.trace
        outputs = (value for node in trace.nodes if node.is_module for value in node.outputs)
        unused = (value for value in outputs if value.floating and value.learned and value not in trace.users)
        return first.strength >= Strength.LOSS and any(
            own.shape[:1] == (self.step.size,) and len(own.sides) <= 2 for own in unused
        )

    def _at_full_size(self, own: Comparison, grid: Grid) -> Comparison:
        """Return Hugging Face's small logits at the size at which the model's own loss compares them."""
        logits = self.provenance.origin(own.predictions)
        is_small = len(logits.shape) == 4 and len(grid.shape) == 3 and logits.shape[2:] != grid.shape[1:]
        if (
            not is_small
            or logits.node is None
            or config_value(self.step, "semantic_loss_ignore_index") is None
        ):
            return own
        self.step.content(logits)
        after = replace(logits.node, order=logits.node.order + 1)
        return self._listing.make(
            own.strength, None, derived(self.step.trace, _resized, after, logits, grid.shape[1:]), None, 1
        )

    def _unrelated(self, fields: frozenset[Value], group: Group) -> frozenset[Hashable]:
        """Return what the module has logged or updated that is no plain metric of these predictions."""
        provenance, listing, trace = self.provenance, self._listing, self.step.trace
        found: set[Hashable] = {
            call.owner
            for call in trace.metrics
            if call.target.fields and fields and fields.isdisjoint(call.target.fields | call.preds.fields)
        }
        names, are_merged = label_names(provenance, group[0]), is_merged(provenance, group[0])
        foreign = {  # the errors of another head, or of coarser classes
            own.result
            for own in self._all
            if own.label_fields and own.strength >= Strength.LOSS and own not in group
            if (names and names.isdisjoint(label_names(provenance, own)))
            or (is_merged(provenance, own) and not are_merged)
        }
        # The step's error on scaled targets, where we record the one that it takes in real units.
        others = (own for own in self._all if own.is_distance and own not in group)
        scaled = [own for own in others if undoes(provenance, group[0], own)]
        orders = {own.order for own in scaled if own.metric is None}
        found.update(own.metric.owner for own in scaled if own.metric)
        for name, value in trace.logged:
            if isinstance(value, Value) and value.learned and fields:
                behind = set(value.ancestors(lambda own: own.is_module_output))
                is_soft = self.task != "regression" and behind.isdisjoint(listing.behind)
                is_binned = any(own.function in ("ceil", "floor") for own in behind & listing.errors)
                is_scaled = any(own.node and own.node.order in orders for own in behind)
                is_other = is_soft or is_binned or is_scaled or self._is_weighted(behind, group[0])
                if is_other or behind & foreign or fields.isdisjoint(value.fields):
                    found.add(name)
        return frozenset(found)

    def _is_weighted(self, behind: set[Value], own: Comparison) -> bool:
        """Tell whether some values make a weighted mean of a comparison's errors, which ours is not."""
        sums = {value.node.operands[0].key for value in behind if value.node and value.function == "sum"}
        factors = (self.provenance.weights_in(value, own.result) for value in behind if own.result)
        return any(own.key in sums and not self.provenance.is_mask(own) for own in filter(None, factors))


def _assume_a_model(step: TracedStep) -> None:
    """Where a step uses no weights, count all that it computes from the inputs as the model's work."""
    nodes = step.trace.nodes
    if not any(value.learned for node in nodes for value in node.outputs):
        for node in nodes:
            computes = node.function not in ops.CONVERSIONS | ops.SLICINGS | ops.PERMUTATIONS
            for value in node.outputs:
                value.learned = any(own.learned for own in node.sources) or (
                    computes and step.inputs in value.fields
                )


def _resized(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(logits, size, mode="bilinear", align_corners=False)
