"""The scores of a step that calls the model, and has no loss, metric or decision that we know."""

from lightning_xai.model.capture.graph import Trace, Value
from lightning_xai.model.capture.layouts import ALL_SOFTMAXES, SIGMOIDS, SOFTMAXES
from lightning_xai.model.capture.rows import unconverted
from lightning_xai.tasks.classification.hints import REMEDY, Hints, NothingJudged
from lightning_xai.tasks.classification.scores import find_scores
from lightning_xai.tasks.classification.tracks import Scores, is_network_output, track


def _outputs(trace: Trace, predicted: set[Value]) -> list[Value]:
    """Return what the step's modules have returned as scores, unless a later network has read it."""
    networks = [
        node for node in trace.nodes if node.is_module and any(one in predicted for one in node.outputs)
    ]
    read = {
        one for node in networks for operand in node.operands for one in operand.ancestors(is_network_output)
    }
    return [value for node in networks if not read & set(node.outputs) for value in node.outputs]


def only_output(trace: Trace, predicted: set[Value], hints: Hints) -> Scores:
    """Return the scores of a step that has no loss or decision that we know: all must point to one tensor."""
    outputs = _outputs(trace, predicted)
    calls = list(dict.fromkeys(value.node for value in outputs if value.node))
    count = hints.count or next((value.shape[0] for value in outputs if value.shape), 1)

    def scores_of(value: Value) -> Scores:
        return track(value, value.count // count)

    def is_last(value: Value) -> bool:
        per_sample = (
            value.floating and value.content is not None and find_scores(value.content, count) is not None
        )
        return (
            per_sample and value in predicted and bool(set(value.ancestors(is_network_output)) & set(outputs))
        )

    squashes = [node for node in trace.nodes if node.function in (*ALL_SOFTMAXES, *SIGMOIDS)]
    squashed = [one for node in squashes if is_last(one := node.operands[0])]
    found = {scores.value.key: scores for scores in map(scores_of, squashed)}
    if not found and len(calls) == 1:
        named = {value.name: value for value in outputs}
        content = find_scores({name: value.content for name, value in named.items()}, count)
        own = next((value for value in outputs if content is not None and value.content is content), None)
        if own is not None and not _is_reworked(own, trace, hints.labels):
            found = {own.key: scores_of(own)}
    if len(found) != 1:
        seen = ", ".join(f"self.{node.name}".rstrip(".") for node in calls) or "no module"
        raise NothingJudged(
            f"Cannot tell which tensor holds the batch's predictions: the step called {seen}, and has no "
            f"loss, metric, argmax or threshold that settles it. {REMEDY}"
        )
    return next(iter(found.values()))


def _is_reworked(output: Value, trace: Trace, labels: Value | None) -> bool:
    """Tell whether a step has made other scores of an output, and kept them or met the labels with them."""
    reworked: dict[Value, bool] = {output: False}  # and whether another tensor has had a part in it
    for node in trace.nodes:
        if not (own := [one for one in node.sources if one in reworked]):
            continue
        mixed = any(reworked[one] for one in own)
        if labels is not None and any(labels in one.fields - output.fields for one in node.sources):
            if mixed:
                return True
            continue
        for value in (value for value in node.outputs if value.floating and value.sides == output.sides):
            reworked[value] = mixed or len(own) < len(node.sources)
            same = unconverted(value) is output or node.function in ("exp", *SOFTMAXES, *SIGMOIDS)
            if value.alive() is not None and not same:
                return True
    return False
