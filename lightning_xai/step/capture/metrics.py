"""Recognising a call of torchmetrics by the stack, which serves its objects and its functions alike."""

from types import FrameType
from typing import Any

_SETTINGS = (
    *("threshold", "thresholds", "ignore_index", "n_bins", "squared"),
    *("box_format", "iou_type", "average", "max_detection_thresholds"),
)
_PASSED_THROUGH = ("torch.", "torchmetrics", "contextlib")


def metric_frame(frame: FrameType | None) -> FrameType | None:
    """Return the outermost call of torchmetrics with `preds` and `target` that a torch function runs in."""
    found = None
    while frame is not None and (module := frame.f_globals.get("__name__", "")).startswith(_PASSED_THROUGH):
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        if "preds" in names and "target" in names and module.startswith("torchmetrics"):
            found = frame
        frame = frame.f_back
    return found


def read_frame(frame: FrameType) -> tuple[Any, Any, dict[str, Any], str, int]:
    """Return that call's `preds` and `target`, its settings, its module, and the `id` of its object."""
    given = dict(frame.f_locals)
    owner, pair = given.get("self"), (given["preds"], given["target"])
    known = getattr(owner, "__dict__", {}) | getattr(owner, "_buffers", {}) | given
    outer: FrameType | None = frame
    while outer is not None and outer.f_globals.get("__name__", "").startswith(_PASSED_THROUGH):
        if (
            outer.f_globals["__name__"].endswith(".bootstrapping")
            and len(outer.f_locals.get("args", ())) == 2
        ):
            pair = outer.f_locals["args"]  # and not one of its resamples
        outer = outer.f_back
    settings = {name: known[name] for name in _SETTINGS if name in known}
    return *pair, settings, frame.f_globals["__name__"], 0 if owner is None else id(owner)
