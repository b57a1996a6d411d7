"""The names of torch's functions in a trace, by what they do to the elements of a tensor."""

from lightning_xai.tasks.classification.scores import SIGMOIDS, SOFTMAXES


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These give Python the content of a tensor, and we cannot see what becomes of it.
BRANCHES = _names("bool equal allclose is_nonzero contains")
EXITS = BRANCHES | _names("item float_ int_ index tolist numpy array dlpack")
# These give the same elements in the same order, in another type or shape.
CONVERSIONS = _names(
    "to type type_as float double half bfloat16 long int short byte char bool_ cpu cuda detach clone data "
    "contiguous view view_as reshape reshape_as squeeze unsqueeze flatten unflatten ravel as_tensor "
    "as_subclass atleast_1d"
)
PERMUTATIONS = _names("permute transpose t T mT movedim moveaxis swapaxes")
# These take some elements, or repeat them.
SLICINGS = _names(
    "getitem index_select masked_select select narrow chunk split tensor_split unbind gather take_along_dim "
    "pack_padded_sequence expand expand_as broadcast_to repeat repeat_interleave"
)
JOINS = _names("cat concat concatenate stack hstack vstack")
LOG_SOFTMAXES = _names("log_softmax special_log_softmax")
ALL_SOFTMAXES, ALL_SIGMOIDS = SOFTMAXES | LOG_SOFTMAXES, SIGMOIDS | {"log_sigmoid"}
SQUASHES = ALL_SOFTMAXES | ALL_SIGMOIDS
PRODUCTS = _names("mul rmul imul multiply and rand iand logical_and bitwise_and")
FACTORS = _names("mul rmul imul multiply div truediv itruediv divide true_divide")
DIFFERENCES = _names("sub rsub subtract isub")
LOGARITHMS = _names("log log1p log2 log10")
EQUALITIES = _names("eq ne not_equal isclose")
ABOVE, BELOW = _names("gt ge greater greater_equal"), _names("lt le less less_equal")
NEGATIONS = _names("invert logical_not bitwise_not")
REPLACEMENTS = _names("where masked_fill setitem")
# These turn a difference into a distance.
MAGNITUDES = _names("abs absolute square pow ipow norm linalg_norm linalg_vector_norm")
# Each element of the result depends on the same element of the operands alone.
POINTWISE = _names(
    "add radd iadd neg negative rtruediv rdiv floordiv floor_divide mod remainder abs absolute square pow "
    "ipow rpow sqrt reciprocal exp expm1 exp2 clamp clip clamp_min clamp_max maximum minimum relu softplus "
    "tanh nan_to_num round floor ceil sign logit or ror ior logical_or bitwise_or xor logical_xor isnan "
    "isfinite"
).union(
    PRODUCTS, FACTORS, DIFFERENCES, LOGARITHMS, EQUALITIES, ABOVE, BELOW, NEGATIONS, REPLACEMENTS, SQUASHES
)
CLASS_LOSSES = _names("cross_entropy nll_loss multi_margin_loss")
BINARY_LOSSES = _names("binary_cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss")
DISTANCES = _names("mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss")
# The calls whose operands may be a step's predictions.
READERS = _names("argmax max round").union(
    SQUASHES, CLASS_LOSSES, BINARY_LOSSES, DISTANCES, DIFFERENCES, ABOVE
)
