"""Narrowing a step's comparisons to those that may hold the predictions of its task."""

from dataclasses import replace

from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value
from lightning_xai.step.choice import Group, label_names, prefer, signature, with_users_labels
from lightning_xai.step.comparisons import Comparison, Comparisons, Strength
from lightning_xai.step.provenance import Provenance
from lightning_xai.step.recognition import is_dense, reconstructs
from lightning_xai.step.rules import decided
from lightning_xai.step.traced import FORWARD


class Candidates:
    """Filters the comparisons of one step for one task."""

    def __init__(self, listing: Comparisons, task: str) -> None:
        self._listing, self._task = listing, task
        self._provenance, self._step = listing.provenance, listing.step

    def among(self, found: Group) -> tuple[Group, Group]:
        """Return the candidates, and the rivals: the step's decisions to check our rule against."""
        found = self._of_distances(found) if self._task == "regression" else self._of_classes(found)
        if self._step.options.picks_labels:
            found = with_users_labels(self._provenance, found)
        if self._step.returned is not None:
            return self._of_returned(found, self._step.returned)
        return found, self._without_a_rule(found)

    def _of_distances(self, found: Group) -> Group:
        """Return the comparisons that a regressor's predictions may be in."""
        provenance = self._provenance
        usable = [own for own in found if not own.decides]
        usable = prefer(usable, lambda own: not reconstructs(provenance, own))
        distances = [
            self._listing.in_label_units(own)
            for own in usable
            if own.is_distance or (own.function in ops.BINARY_LOSSES and own.labels)
        ]
        kept = [own for own in usable if own.strength is Strength.STORED and own.axis is None]
        if not distances:
            if not kept and self._step.returned is None:
                self._refuse_other_losses()
            return kept + [own for own in usable if own.strength is Strength.OUTPUT]
        # Predictions that are unscaled, clamped or summed and then stored come before those of the loss.
        bases = {value.key for own in distances for value in provenance.chain(own.predictions)}
        compared = {signature(provenance, own, False) for own in distances} if kept else set()
        strength = max(own.strength for own in distances)
        for own in kept:
            origin = provenance.origin(own.predictions)
            is_new = strength < Strength.LOSS or signature(provenance, own, False) not in compared
            if is_new and (origin.key in bases or origin.function == "sum"):
                distances.append(replace(own, strength=max(strength, Strength.LOSS)))
        return distances

    def _refuse_other_losses(self) -> None:
        """Refuse a step that makes a scalar of the outputs and of fields that the model never read."""
        nodes = self._step.trace.nodes
        read = {field for node in nodes if node.is_module for own in node.operands for field in own.fields}
        values = (value for node in nodes if not node.is_module for value in node.outputs)
        if any(value.learned and value.count == 1 and value.fields - read for value in values):
            raise ValueError(
                "The step's loss is no distance between the model's outputs and the labels, so these may be "
                "risks or parameters, and not predictions of the labels. Compute an error in the step, or "
                f"pass {FORWARD}."
            )

    def _of_classes(self, found: Group) -> Group:
        """Return the comparisons that the predictions of a classifier or a segmenter may be in."""
        provenance, dense = self._provenance, self._task == "segmentation"
        found = [
            own for own in found if not (reconstructs(provenance, own) and own.labels and own.labels.floating)
        ]
        if len({label_names(provenance, own) for own in found if own.labels}) > 1:
            found = prefer(found, lambda own: is_dense(provenance, own) == dense, lambda own: own.labels)
        found = [
            replace(own, strength=min(own.strength, Strength.MEETING)) if own.is_distance else own
            for own in found
        ]
        losses = [own for own in found if own.strength is Strength.LOSS]
        kept = self._kept_predictions([own for own in found if own.strength is Strength.DECISION], losses)
        found = [own for own in found if own.strength is not Strength.DECISION or own in kept]
        if losses and any(_is_plain(provenance, own) for own in kept):
            found = [
                own for own in found if own.strength is not Strength.METRIC or is_conclusive(provenance, own)
            ]
        if sum(own.decides for own in found) < 2:
            return found
        if dense:
            return self._without_regions(found)
        rules = {own: decided(provenance, own) for own in found if own.decides}
        fits = {
            own: how.rule.multilabel == self._step.options.multilabel for own, how in rules.items() if how
        }
        found = prefer(found, fits.get, lambda own: own in fits)
        # The second best of a ranking, or classes that were merged, say nothing beside the plain ones.
        return prefer(found, rules.get, lambda own: own in rules and _is_plain(provenance, own))

    def _without_regions(self, found: Group) -> Group:
        """Where a step evaluates several unions of its classes, such as tumour regions, take the classes."""
        provenance = self._provenance
        merged = [own for own in found if is_merged(provenance, own)]
        forms = [own.label_values for own in found if own.label_values and own.strength >= Strength.LOSS]
        ways = {provenance.changes(own.labels) for own in found if own.labels and own.decides}
        if not merged or len(ways) < 2 or not (labels := provenance.common(forms)):
            return found
        decisions = {own.decision for own in merged if own.decision}
        plain = [
            self._listing.make(Strength.METRIC, None, own.result, labels[0], decided=True)
            for own in decisions
            if own.result.count == labels[0].count
        ]
        others = [own for own in found if own not in merged]
        return (
            others + plain * (not any(is_conclusive(provenance, own) for own in others)) if plain else found
        )

    def _kept_predictions(self, kept: Group, losses: Group) -> Group:
        """Return the kept classes that are predictions. An argmax comes before a threshold."""
        if self._task != "segmentation":
            kept = list({own.decision or own: own for own in kept}.values())  # the last form of each
        kept = [own for own in kept if self._is_a_prediction(own, losses)]
        return prefer(kept, lambda own: not own.decision or own.decision.thresholds is None)

    def _is_a_prediction(self, own: Comparison, losses: Group) -> bool:
        """Tell whether classes that the step has kept are predictions, and not a flag or another model's."""
        step, kept = self._step, own.classes or own.predictions
        if own.decision and own.axis is not None and own.scores and own.scores.shape[own.axis] < 2:
            return False
        related = [loss for loss in losses if network_outputs(loss.predictions) & network_outputs(kept)]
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
        return own.labels is not None or self._task == "segmentation" or step.size in (kept.shape[0], 1)

    def _without_a_rule(self, found: Group) -> Group:
        """Return the decisions that no argmax or threshold of their scores describes."""

        def has_a_rule(own: Comparison) -> bool:
            if self._task == "classification":
                return decided(self._provenance, own) is not None
            if (decision := own.decision) is None:
                return own.scores is not None
            is_usual = decision.sign > 0 and decision.thresholds != () and not decision.implied
            return is_usual and _is_plain(self._provenance, own)

        return [own for own in found if own.decides and not has_a_rule(own)]

    def _of_returned(self, found: Group, logits: Value) -> tuple[Group, Group]:
        """Return the comparisons of the logits that the step has returned, and their rivals."""
        provenance, returned = self._provenance, self._listing.make(Strength.OUTPUT, None, logits, None)
        if self._task == "regression":
            later = [own for own in found if own.labels and logits in own.predictions.ancestors()]
            return later or [returned], []

        def is_of_returned(own: Comparison) -> bool:
            like = replace(returned, axis=None if own.axis is None else min(own.axis, len(logits.shape) - 1))
            return bool(own.scores) and signature(provenance, own, True) == signature(provenance, like, True)

        same = [own for own in found if (own.labels or own.decides) and is_of_returned(own)]
        if any(own.decides for own in same):
            return same, self._without_a_rule(same)
        return same or [returned], [own for own in found if own.decides]


def is_conclusive(provenance: Provenance, own: Comparison) -> bool:
    """Tell whether a comparison is a metric of the classes themselves."""
    return own.strength is Strength.METRIC and not is_merged(provenance, own)


def is_merged(provenance: Provenance, own: Comparison) -> bool:
    """Tell whether a comparison is of coarser classes than the step has decided on, as in `grades >= 2`."""
    is_coarser = own.classes and own.label_values and provenance.changes(own.label_values)
    return bool(is_coarser and own.decision and not _is_plain(provenance, own))


def network_outputs(value: Value) -> set[int]:
    """Return the keys of the last outputs of networks that a value is computed from."""
    return {own.key for own in value.ancestors(lambda own: own.is_module_output) if own.is_module_output}


def _is_plain(provenance: Provenance, own: Comparison) -> bool:
    """Tell whether a comparison's classes are those of its decision, merely moved or selected."""
    if own.classes is None or own.decision is None:
        return False
    return provenance.only_moves(own.classes, own.decision.result)
