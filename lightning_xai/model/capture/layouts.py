"""Going back from a tensor that a loss or a decision has read, past all that only arranges its values."""

from lightning_xai.model.capture.graph import CONVERSIONS, Node, Value
from lightning_xai.model.capture.rows import selects_nothing

SOFTMAXES, LOG_SOFTMAXES = ("softmax", "special_softmax"), ("log_softmax", "special_log_softmax")
SIGMOIDS = ("sigmoid", "special_expit")
ALL_SOFTMAXES, ALL_SIGMOIDS = (*SOFTMAXES, *LOG_SOFTMAXES), (*SIGMOIDS, "log_sigmoid")
PERMUTATIONS = ("permute", "transpose", "t", "T", "mT", "movedim", "moveaxis", "swapaxes")
CLASS_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss")
BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss")
DIFFERENCES = ("sub", "rsub", "subtract", "isub")
COMPARISONS = ("gt", "ge", "greater", "greater_equal", "round")
# The calls whose operands may be a step's predictions.
READERS = frozenset(
    (
        *ALL_SOFTMAXES,
        *ALL_SIGMOIDS,
        *CLASS_LOSSES,
        *BINARY_LOSSES,
        *DISTANCES,
        *DIFFERENCES,
        *COMPARISONS,
        "argmax",
        "max",
    )
)


def mask_of(node: Node) -> Value | None:
    """Return the mask by which a call picks values, as in `logits[labels >= 0]`."""
    if node.function not in ("getitem", "masked_select") or len(node.operands) != 2:
        return None
    mask = node.operands[1]
    return mask if mask.boolean and node.operands[0].shape[: len(mask.shape)] == mask.shape else None


def _is_one_sample(node: Node) -> bool:
    if node.function == "unbind":
        return not node.argument(1, "dim")
    index = node.argument(1) if node.function == "getitem" else None
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    return type(first) is int and all(
        part is Ellipsis or part is None or part == slice(None) for part in rest
    )


def arrangements(value: Value) -> list[Value]:
    """Return a value, and then those of which it is an arrangement, a squashing or a selection."""
    chain = [value]
    while (node := chain[-1].node) is not None and node.operands and not node.is_module:
        name, source = node.function, node.operands[0]
        squashed = source.node is not None and source.node.function in (*ALL_SOFTMAXES, *ALL_SIGMOIDS)
        if not (
            name in (*CONVERSIONS, *PERMUTATIONS, *ALL_SOFTMAXES, *ALL_SIGMOIDS, "as_subclass", "one_hot")
            or (name in ("exp", "log", "clamp") and squashed)
            or selects_nothing(chain[-1])
            or mask_of(node) is not None
            or _is_one_sample(node)
        ):
            break
        chain.append(source)
    return chain
