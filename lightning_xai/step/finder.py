"""The one finder of a step's predictions, for every task.

1. `comparisons` lists every place at which the step compares outputs with labels.
2. `choice` takes the strongest, and refuses a tie that matters.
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
from lightning_xai.step import readings, unpaired
from lightning_xai.step.alignment import Aligned, Misaligned, align, fit
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value, constant, derived
from lightning_xai.step.choice import (
    Group,
    grouped,
    label_names,
    prefer,
    several,
    signature,
    strongest,
    with_users_labels,
)
from lightning_xai.step.comparisons import Comparison, Comparisons, Strength
from lightning_xai.step.detections import find_detections
from lightning_xai.step.found import Found
from lightning_xai.step.grids import Grid
from lightning_xai.step.provenance import Kind, Provenance
from lightning_xai.step.recognition import (
    config_value,
    hidden_loss,
    is_dense,
    mask_field,
    reconstructs,
    task_of,
)
from lightning_xai.step.rules import decided
from lightning_xai.step.traced import FORWARD, REMEDY, TracedStep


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
        if task != "detection" and not any(self._is_conclusive(own) for own in self._all):
            self._all += unpaired.stored(listing)
        if task != "detection" and not any(own.scores and own.strength >= Strength.LOSS for own in self._all):
            self._all += unpaired.outputs(listing)
        if step.returned is not None and task != "detection":
            self._all.append(listing.make(Strength.OUTPUT, None, step.returned, None))
        self.task: str = task or task_of(self.provenance, self._all)
        if step.read_labels is not None:
            step.known["task"] = self.task

    def _is_conclusive(self, own: Comparison) -> bool:
        """Tell whether a comparison is a metric, and not one of merged classes, as in `(grades >= 2)`."""
        is_coarser = own.classes and own.label_values and self.provenance.changes(own.label_values)
        return own.strength is Strength.METRIC and not (
            is_coarser and own.decision and not self._is_moved(own)
        )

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
        step, provenance, of_classes = self.step, self.provenance, self.task != "regression"
        found = self._of_classes() if of_classes else self._of_distances()
        if step.options.picks_labels:
            found = with_users_labels(provenance, found)
        rivals = [own for own in found if own.decides and not self._has_a_rule(own)]
        if step.returned is not None:
            found, others = self._of_returned(found)
            rivals = others if others is not None else []
        usable = [own for own in found if own.scores and (own not in rivals or own.decision)]
        group = strongest(provenance, usable, of_classes)
        related = self._related(group, found)
        aligned = self._aligned(group, related, rivals)
        read = {"regression": readings.regression, "segmentation": readings.segmentation}
        result = read.get(self.task, readings.classification)(provenance, group, related, rivals, aligned)
        labelled = next((own for own in (*group, *related, *rivals) if own.labels), None)
        labels = provenance.origin(labelled.labels) if labelled and labelled.labels else aligned.grid.value
        fields = aligned.grid.fields if labels is None or aligned.grid.parts else labels.fields
        return replace(result, label_fields=fields, unrelated=self._unrelated(fields))

    def _of_distances(self) -> Group:
        """Return the comparisons that a regressor's predictions may be in."""
        provenance = self.provenance
        usable = [own for own in self._all if not own.decides and not reconstructs(provenance, own)]
        usable = usable or [own for own in self._all if not own.decides]
        distances = [
            self._listing.in_label_units(own)
            for own in usable
            if own.is_distance or (own.function in ops.BINARY_LOSSES and own.labels)
        ]
        kept = [own for own in usable if own.strength is Strength.STORED and own.axis is None]
        if distances:
            # Predictions that are unscaled or clamped and then stored come before the loss.
            bases = {value.key for own in distances for value in provenance.chain(own.predictions)}
            compared = {signature(provenance, own, False) for own in distances} if kept else set()
            strength = max(own.strength for own in distances)
            later = [
                replace(own, strength=max(strength, Strength.LOSS))
                for own in kept
                if provenance.origin(own.predictions).key in bases
                or provenance.origin(own.predictions).function == "sum"
                if strength < Strength.LOSS or signature(provenance, own, False) not in compared
            ]
            return distances + later
        outputs = [own for own in usable if own.strength is Strength.OUTPUT]
        scalars = (
            value
            for node in self.step.trace.nodes
            for value in node.outputs
            if not node.is_module and value.learned and value.count == 1
        )
        read = {
            field
            for node in self.step.trace.nodes
            if node.is_module
            for own in node.operands
            for field in own.fields
        }
        if not kept and self.step.returned is None and any(value.fields - read for value in scalars):
            raise ValueError(
                "The step's loss is no distance between the model's outputs and the labels, so these may be "
                f"risks or parameters, and not predictions of the labels. Compute an error in the step, or pass {FORWARD}."
            )
        return kept + outputs

    def _of_classes(self) -> Group:
        """Return the comparisons that the predictions of a classifier or a segmenter may be in."""
        provenance, step, dense = self.provenance, self.step, self.task == "segmentation"
        found = [own for own in self._all if not reconstructs(provenance, own) or not own.labels.floating]  # type: ignore[union-attr]
        if len({label_names(provenance, own) for own in found if own.labels}) > 1:
            found = prefer(found, lambda own: is_dense(provenance, own) == dense, lambda own: own.labels)
        found = [
            replace(own, strength=min(own.strength, Strength.MEETING)) if own.is_distance else own
            for own in found
        ]
        losses = [own for own in found if own.strength is Strength.LOSS]
        last_kept = {own.decision or own: own for own in found if own.strength is Strength.DECISION}
        found = [
            own
            for own in found
            if own.strength is not Strength.DECISION or dense or own in last_kept.values()
        ]
        found = [
            own
            for own in found
            if own.strength is not Strength.DECISION or self._is_a_prediction(own, losses)
        ]
        found = prefer(
            found,
            lambda own: not own.decision or own.decision.thresholds is None,
            lambda own: own.strength is Strength.DECISION,
        )
        if losses and any(
            own.strength is Strength.DECISION and own.decision and self._is_moved(own) for own in found
        ):
            found = [own for own in found if own.strength is not Strength.METRIC or self._is_conclusive(own)]
        if dense or sum(own.decides for own in found) < 2:
            return found
        rules = {own: decided(provenance, own) for own in found if own.decides}
        is_multilabel = step.options.multilabel
        found = prefer(
            found, lambda own: rules[own].rule.multilabel == is_multilabel, lambda own: rules.get(own)
        )  # type: ignore[union-attr]
        # The second best of a ranking, or classes that were merged, say nothing beside the plain ones.
        return prefer(
            found, lambda own: rules[own], lambda own: own in rules and own.decision and self._is_moved(own)
        )

    def _is_moved(self, own: Comparison) -> bool:
        assert own.classes is not None and own.decision is not None
        return self.provenance.only_moves(own.classes, own.decision.result)

    def _is_a_prediction(self, own: Comparison, losses: Group) -> bool:
        """Tell whether classes that the step has kept are predictions, and not a flag or another model's."""
        step, kept = self.step, own.classes or own.predictions
        if own.decision and own.axis is not None and own.scores and own.scores.shape[own.axis] < 2:
            return False
        related = [loss for loss in losses if _outputs(loss.predictions) & _outputs(kept)]
        if losses and not related:
            return False
        competes = any(
            loss.function in ops.CLASS_LOSSES
            and loss.axis is not None
            and loss.predictions.shape[loss.axis] > 2
            for loss in related
        )
        if own.decision is None or (own.decision.thresholds is not None and competes):
            return not kept.boolean and (own.decision is None or bool(step.content(kept).max() > 1))
        return (
            own.labels is not None
            or self.task == "segmentation"
            or kept.shape[0] == step.size
            or step.size == 1
        )

    def _has_a_rule(self, own: Comparison) -> bool:
        if self.task == "classification":
            return decided(self.provenance, own) is not None
        decision = own.decision
        if decision is None:
            return own.scores is not None
        return (
            decision.sign > 0 and decision.thresholds != () and not decision.implied and self._is_moved(own)
        )

    def _of_returned(self, found: Group) -> tuple[Group, Group | None]:
        """Return the comparisons of the returned logits. If none decides on them, also the step's decisions."""
        provenance, returned = (
            self.provenance,
            self._listing.make(Strength.OUTPUT, None, self.step.returned, None),
        )  # type: ignore[arg-type]
        if self.task == "regression":
            own = [c for c in found if c.labels and returned.predictions in c.predictions.ancestors()]
            return own or [returned], None

        def is_of_returned(other: Comparison) -> bool:
            like = replace(
                returned,
                axis=None if other.axis is None else min(other.axis, len(returned.predictions.shape) - 1),
            )
            return other.scores is not None and signature(provenance, other, True) == signature(
                provenance, like, True
            )

        own = [other for other in found if other.labels or other.decides]
        own = list(filter(is_of_returned, own))
        if any(other.decides for other in own):
            return own, [other for other in own if other.decides and not self._has_a_rule(other)]
        return own or [returned], [other for other in found if other.decides]

    def _related(self, group: Group, found: Group) -> Group:
        """Return the weaker comparisons with the same labels, which may show a mask or an ignored label."""
        provenance, first = self.provenance, group[0]
        others = [
            own for own in found if own.labels and own not in group and own.strength >= Strength.MEETING
        ]
        if not others:
            return []
        if first.labels is None:
            same = [own for own in others if _outputs(own.predictions) & _outputs(first.predictions)]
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
        labels = self._batch_labels(first)
        return fit(provenance, [self._at_full_size(own, labels.grid) for own in group], labels, of_classes)

    def _batch_labels(self, first: Comparison) -> Aligned:
        step, scores = self.step, first.scores or first.predictions
        if step.read_labels is None:
            count = step.size if scores.count % step.size == 0 and step.inputs else (scores.shape or (1,))[0]
            return Aligned(Grid((count,), torch.arange(count), count), torch.empty(0), None)
        value = step.labels or (mask_field(step) if self.task == "segmentation" else None)
        if value is None or value.device is None:
            value = constant(as_tensor(step.read_labels(), "labels"))
        if step.options.picks_labels and self.task == "classification" and self._has_other_outputs(first):
            raise ValueError(f"The step compares none of the model's outputs with these `labels`. {REMEDY}")
        shape = value.shape or (1,)
        return Aligned(
            Grid(shape, torch.arange(shape[0]), shape[0], value),
            torch.empty(0),
            step.content(value).reshape(shape),
        )

    def _has_other_outputs(self, first: Comparison) -> bool:
        trace = self.step.trace
        outputs = (value for node in trace.nodes if node.is_module for value in node.outputs)
        unused = (value for value in outputs if value.floating and value.learned and value not in trace.users)
        return first.strength >= Strength.LOSS and any(
            own.shape[:1] == (self.step.size,) and len(own.sides) <= 2 for own in unused
        )

    def _at_full_size(self, own: Comparison, grid: Grid) -> Comparison:
        """Return Hugging Face's small logits at the size at which the loss inside the model has compared them."""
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

    def _unrelated(self, fields: frozenset[Value]) -> frozenset[Hashable]:
        """Return what the module has logged or updated about other labels, or from undecided scores."""
        found: set[Hashable] = {
            c.owner
            for c in self.step.trace.metrics
            if c.target.fields and fields and fields.isdisjoint(c.target.fields | c.preds.fields)
        }
        for name, value in self.step.trace.logged:
            if isinstance(value, Value) and value.learned and fields:
                is_soft = (
                    self.task != "regression"
                    and value not in self._listing.behind
                    and not any(
                        own in self._listing.behind
                        for own in value.ancestors(lambda own: own.is_module_output)
                    )
                )
                found.update([name] * (is_soft or fields.isdisjoint(value.fields)))
        return frozenset(found)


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


def _outputs(value: Value) -> set[int]:
    """Return the keys of the last outputs of networks that a value is computed from."""
    return {own.key for own in value.ancestors(lambda own: own.is_module_output) if own.is_module_output}


def _resized(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(logits, size, mode="bilinear", align_corners=False)
