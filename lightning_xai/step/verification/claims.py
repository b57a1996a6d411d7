"""What the module says of its own performance, and which metric each of its names stands for."""

import re
from collections.abc import Collection
from dataclasses import dataclass

# Each pattern is searched in a name's words, joined by spaces. The first one that is found decides.
_FAMILIES = {
    "loss": r"\b(loss|nll|criterion)\b",
    "map_50": r"\bm? ?ap (at )?(50|0 5)\b(?! (0 )?95)",
    "map": r"\b(m ?ap|mean average precision|ap (50|0 5) (0 )?95)\b",
    "ranking": r"\b(auroc|auc|auprc|ap|average precision|calibration|ece|hinge|curve|roc)\b",
    "top_k": r"\b(top|acc|accuracy|prec) (at )?([2-9]|10)\b|\btop ?k\b",
    "accuracy": r"\b(acc|accuracy|[abm]acc|oa|top 1|prec 1|pix ?acc)\b",
    "iou": r"\b([mfw]*iou|jaccard)\b",
    "f1": r"\b(f 1|m?dice|dsc|f ?score)\b",
    "precision": r"\b(precision|prec)\b",
    "recall": r"\b(recall|sensitivity)\b",
    "f2": r"\bf 2\b",
    "kappa": r"\b(kappa|qwk)\b",
    "mcc": r"\b(mcc|matthews)\b",
    "mape": r"\bmape\b",
    "mae": r"\b(mae|mean abs(olute)? err(or)?)\b",
    "rmse": r"\b(rmse|root mean squared? error)\b",
    "mse": r"\b(mse|mean squared? error)\b",
    "r2": r"\br 2\b",
}
OF_COUNTS = ("accuracy", "iou", "f1", "precision", "recall", "f2", "kappa", "mcc")
_STAGE_WORDS = {"val", "valid", "validation", "test", "eval", "dev", "epoch", "metrics", "avg", "mean"}
_REAL_UNITS = re.compile(r"\b(real|orig|original|denorm\w*|unnorm\w*|unscaled|rescaled|inverse)\b")
# With one of these words, a name is about other samples, other weights or another formula than ours.
_QUALIFIERS = re.compile(
    r"\b(best|max|min|worst|std|gap|diff|train|training|class|cls|classwise|group|subgroup|ema|swa|teacher|aux"
    r"|adv|robust|knn|soft|baseline|naive|random|log|relative|rel|normali[sz]ed|norm|scaled|tuned|optimal"
    r"|opt|boundary|surface|small|medium|large|per|75|percentage"
    r"|(mae|r?mse|mape) (at |h |step |horizon )?\d+)\b"
)


def words_of(name: str) -> list[str]:
    """Split a name such as `val/MulticlassF1Score` into lower-case words and numbers."""
    name = name.replace("mAP", "_map_").replace("IoU", "_iou_")
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def family_of(name: str) -> str | None:
    """Return the metric that a scalar's or a class's name stands for, if it is one that we know.

    Examples:
        >>> [family_of(name) for name in ("val/top1", "valid_mIoU", "MeanAbsoluteError", "val_acc5", "lr")]
        ['accuracy', 'iou', 'mae', 'top_k', None]
    """
    text = " ".join(words_of(name))
    return next((family for family, pattern in _FAMILIES.items() if re.search(pattern, text)), None)


def prominence(name: str) -> int:
    """Rank the name of an error: `val_mae_unscaled` comes before `val_mae`, and that before `val_mae_h1`."""
    words = words_of(name)
    if _REAL_UNITS.search(" ".join(words)):
        return 2
    return int(sum(word not in _STAGE_WORDS for word in words) == 1)


def is_qualified(name: str, class_names: Collection[str]) -> bool:
    """Tell whether a name restricts its metric, as `val_acc_best` and `val_iou_road` do."""
    text = f" {' '.join(words_of(name))} "
    named = (" ".join(words_of(class_name)) for class_name in class_names)
    return bool(_QUALIFIERS.search(text)) or any(
        f" {own} " in text for own in named if not own.isdigit() and family_of(own) is None
    )


@dataclass(frozen=True)
class LoggedScalar:
    """A value that the module has logged during a pass.

    Attributes:
        name: As it was given to `self.log`.
        value: Its value for the whole pass.
        loader: The index of the loader that it is about, or None if it was logged at the end of the epoch.
        is_mean: Whether it is a mean over the batches or a single value, and not a sum or an extreme.
        metric: The torchmetrics object that was logged, if one was.
    """

    name: str
    value: float
    loader: int | None
    is_mean: bool = True
    metric: object = None
