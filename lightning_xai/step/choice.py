"""The second stage of the finder: taking the strongest comparisons, and refusing a tie that matters."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from lightning_xai.model.inputs import as_tensor
from lightning_xai.step.alignment import Aligned, align
from lightning_xai.step.capture import operations as ops
from lightning_xai.step.capture.graph import Value, leaf_key
from lightning_xai.step.comparisons import Comparison, Strength
from lightning_xai.step.grids import list_name
from lightning_xai.step.provenance import MOVES, Kind, Provenance
from lightning_xai.step.traced import FORWARD, REMEDY, NoPredictions

Group = list[Comparison]
_UNSCALINGS = {*ops.FACTORS, "add", "radd", "iadd", "exp", "expm1", "pow", "rpow", "square"}
_MAIN_OUTPUTS = ("logits", "out", "output")


def prefer(
    found: Group, wanted: Callable[[Comparison], Any], among: Callable[[Comparison], Any] = lambda own: True
) -> Group:
    """Drop the unwanted comparisons from `among`, unless none of these is wanted."""
    if not any(wanted(own) for own in found if among(own)):
        return found
    return [own for own in found if not among(own) or wanted(own)]


def label_names(provenance: Provenance, own: Comparison) -> frozenset[str]:
    """Return the names of the fields that a comparison's labels come from, without its masks and orders."""
    return frozenset(map(list_name, provenance.origin(own.labels).fields)) if own.labels else frozenset()


def with_users_labels(provenance: Provenance, found: Group) -> Group:
    """Return the comparisons that `Recorder(labels=...)` picks, or else all of them with its labels."""
    step, given = provenance.step, provenance.step.labels
    assert step.read_labels is not None

    def has_the_numbers(own: Comparison) -> bool:
        assert own.labels is not None and step.read_labels is not None
        ours, theirs = as_tensor(step.read_labels()).squeeze(), step.content(own.labels).squeeze()
        return ours.shape == theirs.shape and bool((ours.to(theirs.device) == theirs).all())

    def passes_through(own: Comparison) -> bool:
        assert own.labels is not None and given is not None
        plain = next(value for value in provenance.chain(given) if provenance.kind(value) is not Kind.LAYOUT)
        fields = provenance.origin(own.labels).fields if plain.is_field else own.labels.fields
        return plain.fields <= fields and any(value.key == plain.key for value in own.labels.ancestors())

    labelled = [own for own in found if own.labels]
    for test in (passes_through, has_the_numbers) if given else (has_the_numbers,):
        if picked := list(filter(test, labelled)):
            return picked + [own for own in found if not own.labels and (given is None or given.is_field)]
    related = [own for own in found if given and given.fields & own.label_fields]
    return [own.without_labels() for own in related or found]


def _keeps_the_winner(value: Value) -> bool:
    """Tell whether a call leaves the same class the largest, as a softmax or a temperature does."""
    assert value.node is not None
    if value.function in ops.FACTORS and len(value.node.leaves) == 2:
        factor = value.node.leaves[1]
        if isinstance(factor, Value):
            return factor.count == 1 and not factor.fields and bool(factor.content > 0)
        return isinstance(factor, int | float) and factor > 0
    return value.function in ("exp", "log")


def signature(provenance: Provenance, own: Comparison, of_classes: bool) -> Hashable:
    """Return something that is equal for the same predictions, whichever samples or positions were taken."""
    value = own.scores or own.predictions
    width = None if own.axis is None else value.shape[own.axis]
    while link := provenance.link(value):
        if link.kind is Kind.NARROWING and width is not None and width not in link.sources[0].shape[1:]:
            return value.key  # one of several heads in one output
        is_squash = of_classes and (value.function in ops.SQUASHES or (width and _keeps_the_winner(value)))
        if not (link.kind in (*MOVES, Kind.MASK) or is_squash):
            break
        value = link.sources[0]
    known: dict[Value, Hashable] = {}
    for earlier in sorted(value.ancestors(), key=lambda own: own.node.order if own.node else -1):
        node, link = earlier.node, provenance.link(earlier)
        if node is None:
            known[earlier] = list_name(earlier) if earlier.is_field else earlier.key
        elif link and link.kind in (*MOVES, Kind.MASK):
            known[earlier] = known[link.sources[0]]
        else:
            leaves = (known[leaf] if isinstance(leaf, Value) else leaf_key(leaf) for leaf in node.leaves)
            known[earlier] = hash((node.name, earlier.index, *leaves))
    return known[value]


def grouped(provenance: Provenance, found: Group, of_classes: bool) -> list[Group]:
    """Group comparisons that are of the same predictions and the same labels."""
    if len(found) == 1:
        return [found]
    signatures: dict[Any, Hashable] = {}
    groups: dict[Any, Group] = {}
    for own in found:
        if (key := ((own.scores or own.predictions).key, own.axis)) not in signatures:
            signatures[key] = signature(provenance, own, of_classes)
        scale = provenance.changes(own.labels) if own.labels and not of_classes else None
        groups.setdefault((signatures[key], label_names(provenance, own), scale), []).append(own)
    return list(groups.values())


def strongest(provenance: Provenance, found: Group, of_classes: bool) -> Group:
    """Return the comparisons that are about the step's predictions, or raise `ValueError` with a remedy."""
    step = provenance.step
    top = [own for own in found if own.strength is max(own.strength for own in found)]
    top = prefer(top, lambda own: own.labels and own.labels.fields, lambda own: own.labels)
    if top and top[0].strength is Strength.MEETING and step.labels:
        top = prefer(
            top, lambda own: step.labels in provenance.origin(own.labels).fields if own.labels else False
        )
    groups = grouped(provenance, top, of_classes) if top else []
    tests = _TESTS_OF_CLASSES if of_classes else _TESTS_OF_DISTANCES
    for test in tests if len(groups) > 1 and len({label_names(provenance, own) for own in top}) == 1 else ():
        groups = [own for own in groups if test(provenance, own[0], [other[0] for other in groups])] or groups
    if len(groups) == 1 or (groups and top[0].labels and _are_equal(provenance, groups, of_classes)):
        return groups[0]
    if not groups or top[0].strength <= Strength.STORED:
        called = dict.fromkeys(f"self.{node.name}".rstrip(".") for node in step.trace.nodes if node.is_module)
        raise NoPredictions(
            "Cannot tell which tensor holds the predictions: the step called "
            f"{', '.join(called) or 'no module'}, and has no loss, metric, argmax or threshold that settles "
            f"it. {REMEDY}"
        )
    raise several(provenance, [group[0] for group in groups])


def several(provenance: Provenance, heads: Sequence[Comparison]) -> ValueError:
    """Return the refusal of a step that has several sets of predictions."""
    lines = []
    for own in heads:
        behind = (own.scores or own.predictions).ancestors(lambda value: value.is_module_output)
        outputs = (value for value in behind if value.node and value.is_module_output)
        modules = {
            f"self.{v.node.name}".rstrip(".") + f"[{v.name}]" * bool(v.name) for v in outputs if v.node
        }
        names = " and ".join(map(repr, sorted(label_names(provenance, own))))
        lines.append(
            " and ".join(sorted(modules) or ["its own"]) + f" against the batch's {names}" * bool(names)
        )
    remedy = "Pick one with Recorder(labels=...): an index, a key or a function of the batch."
    if len({label_names(provenance, own) for own in heads}) == 1:
        remedy = f"If their labels differ: {remedy} Otherwise pass {FORWARD}."
    return ValueError(f"The step compares {len(heads)} heads with labels: {'; '.join(lines)}. {remedy}")


def _are_equal(provenance: Provenance, groups: Sequence[Group], of_classes: bool) -> bool:
    """Tell whether a tie does not matter, as where a step calls its model twice in different ways."""

    def numbers(aligned: Aligned) -> list[torch.Tensor]:
        return [own.float() for own in (aligned.scores, aligned.labels, aligned.labelled) if own is not None]

    try:
        first, *others = (numbers(align(provenance, group, of_classes)) for group in groups)
    except ValueError:
        return False
    return all(
        [own.shape for own in other] == [own.shape for own in first]
        and all(torch.allclose(a, b, 1e-5, 1e-6, equal_nan=True) for a, b in zip(first, other, strict=True))
        for other in others
    )


# Each test keeps the groups, all against the same field of labels, whose first comparison passes it.
def _is_the_main_output(provenance: Provenance, own: Comparison, rivals: Group) -> bool:
    return own.strength <= Strength.LOSS and provenance.origin(own.predictions).name in _MAIN_OUTPUTS


def _is_the_largest(provenance: Provenance, own: Comparison, rivals: Group) -> bool:
    """Deep supervision compares smaller versions of a map beside the one at full size."""
    sizes = [provenance.origin(other.predictions).shape[-1:] for other in (own, *rivals)]
    return len(provenance.origin(own.predictions).sides) > 2 and sizes[0] == max(sizes)


def _has_plain_labels(provenance: Provenance, own: Comparison, rivals: Group) -> bool:
    return (
        own.labels is not None
        and provenance.origin(own.labels).is_field
        and not provenance.changes(own.labels)
    )


def _is_the_latest(provenance: Provenance, own: Comparison, rivals: Group) -> bool:
    keys = {value.key for value in own.predictions.ancestors()}
    return all(_unmoved(provenance, other.predictions).key in keys for other in rivals)


def _is_not_rescaled_later(provenance: Provenance, own: Comparison, rivals: Group) -> bool:
    return not any(other is not own and undoes(provenance, other, own) for other in rivals)


def _unmoved(provenance: Provenance, value: Value) -> Value:
    return next(
        own
        for own in [*provenance.chain(value)[:-1], provenance.origin(value)]
        if provenance.kind(own) not in (*MOVES, Kind.MASK)
    )


def _is_absolute(provenance: Provenance, own: Comparison) -> bool:
    after = provenance.step.descendants(own.result) if own.result else ()
    return own.function == "l1_loss" or any(value.function in ("abs", "absolute") for value in after)


def undoes(provenance: Provenance, later: Comparison, earlier: Comparison) -> bool:
    """Tell whether a step has unscaled both sides of a distance, or has summed them to counts."""
    if later.labels is None or earlier.labels is None:
        return False
    calls = []
    for value, start in ((later.predictions, earlier.predictions), (later.labels, earlier.labels)):
        key = _unmoved(provenance, start).key
        if (
            (end := provenance.origin(value)).function == "sum"
            and len(end.sides) <= 1
            and end.key != provenance.origin(start).key
        ):
            calls.append([end.node] * any(own.key == key for own in end.ancestors()))
        elif key in {own.key for own in provenance.chain(value)}:
            steps = provenance.between(value, _unmoved(provenance, start))
            calls.append(
                [
                    own.node
                    for own in steps
                    if own.function in _UNSCALINGS and provenance.kind(own) is Kind.CHANGE
                ]
            )
    if len(calls) < 2 or not all(calls):
        return False
    if any(node and node.function not in (*ops.FACTORS, "sum") for node in calls[0]):
        return True
    # A factor alone may also weigh a loss. Then the units are those in which the step takes its own MAE.
    if (absolute := _is_absolute(provenance, later)) != _is_absolute(provenance, earlier):
        return absolute
    return not any(own.fields and not own.learned for node in calls[0] if node for own in node.sources)


_TESTS_OF_CLASSES = (_is_the_main_output, _is_the_largest)
_TESTS_OF_DISTANCES = (
    _is_not_rescaled_later,
    _has_plain_labels,
    _is_the_latest,
    _is_the_main_output,
    _is_the_largest,
)
