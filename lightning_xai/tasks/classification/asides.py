"""Judgements that a step makes on the side, such as of a preview, and that must not stand for its own."""

from dataclasses import replace

from lightning_xai.model.capture.graph import Value
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.tasks.classification.judgements import Evidence, Judgement
from lightning_xai.tasks.classification.tracks import track


def without_asides(found: list[Judgement]) -> list[Judgement]:
    """Widen a preview or a resample to all rows, and drop what only looks at a part of another judgement."""
    wholes = {one.scores.value.key for one in found if one.scores and one.evidence > Evidence.DISTANCE}
    compared = any(one.scores and one.evidence is Evidence.COMPARISON for one in found)
    return [
        _of_all_rows(one, wholes)
        for one in found
        if not (one.rearranged and compared) and not _is_a_column(one, wholes)
    ]


def _is_a_column(one: Judgement, wholes: set[int]) -> bool:
    """Tell whether it decides nothing, and is of one column of judged scores, as an AUROC is."""
    if one.scores is None or one.evidence > Evidence.LOSS or one.scores.width != 1:
        return False
    node = one.scores.value.node
    return (
        node is not None
        and node.function == "getitem"
        and track(node.operands[0], 2).value.key in wholes - {one.scores.value.key}
        and node.operands[0].shape[0] == one.scores.count
    )


def _picked_from(value: Value) -> tuple[Value, object] | None:
    """Return what rows were picked from without a look at the batch, and a slice or the indices' key."""
    node = unconverted(value).node
    if node is None or node.function not in ("getitem", "index_select"):
        return None
    index = node.argument(1) if node.function == "getitem" else node.argument(2, "index")
    if isinstance(index, slice):
        return node.operands[0], index
    blind = isinstance(index, Value) and len(index.shape) == 1 and not index.fields and not index.learned
    return (
        (node.operands[0], index.key)
        if blind and (node.function == "getitem" or node.argument(1, "dim") == 0)
        else None
    )


def _of_all_rows(one: Judgement, wholes: set[int]) -> Judgement:
    if one.scores is None or one.labels is None or one.scores.transposed:
        return one
    own, labels = _picked_from(one.scores.value), _picked_from(one.labels)
    if own is None or labels is None or own[1] != labels[1] or own[0].content is None:
        return one
    scores = replace(one.scores, value=own[0]) if one.scores.squash else track(own[0], one.scores.width)
    if isinstance(own[1], slice) and scores.value.key not in wholes:  # such as a graph's seed nodes
        return one
    return replace(
        one, scores=scores, labels=labels[0], classes=None, in_range=one.in_range and not scores.squash
    )
