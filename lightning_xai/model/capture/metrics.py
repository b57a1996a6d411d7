"""Recognising a call of torchmetrics by the stack, which serves its objects and its functions alike."""

from types import FrameType
from typing import Any

_SETTINGS = ("threshold", "thresholds", "ignore_index", "n_bins", "squared", "num_labels", "box_format")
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


def read_frame(frame: FrameType) -> tuple[Any, Any, dict[str, Any], bool]:
    """Return that call's `preds`, its `target`, its settings, and whether it is for classification."""
    given = dict(frame.f_locals)
    known = getattr(given.get("self"), "__dict__", {}) | getattr(given.get("self"), "_buffers", {}) | given
    settings = {name: known[name] for name in _SETTINGS if name in known}
    settings["family"] = frame.f_globals["__name__"]
    return given["preds"], given["target"], settings, ".classification" in settings["family"]
