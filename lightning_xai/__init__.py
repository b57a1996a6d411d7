"""PyTorch Lightning callbacks that show what an accuracy number hides.

Names are imported on first use, so that reading a stored run does not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_xai import functional as functional
    from lightning_xai.callbacks import *  # noqa: F403
    from lightning_xai.functional.anchors import Anchor as Anchor
    from lightning_xai.functional.conditions import *  # noqa: F403
    from lightning_xai.maskers.image import ImageMasker as ImageMasker
    from lightning_xai.maskers.tabular import TabularMasker as TabularMasker
    from lightning_xai.maskers.text import TextMasker as TextMasker
    from lightning_xai.records.ledger import SampleMismatch as SampleMismatch
    from lightning_xai.records.report import Report as Report
    from lightning_xai.records.run import load_run as load_run

_EXPORTS = {
    "callbacks": (
        "Anchors Calibration FGSM Findings Gate GateFailed GradCAM IntegratedGradients Interventions LIME "
        "MapQuality Occlusion PairedErrors PGD Recorder Saliency ShortcutScan SliceFinder SliceMetrics "
        "SmoothGrad SuspectLabels default_callbacks evaluate"
    ),
    "functional.conditions": "Blur Brightness Contrast Cover JPEG Noise ReplaceBackground Shift",
    "functional.anchors": "Anchor",
    "maskers.image": "ImageMasker",
    "maskers.tabular": "TabularMasker",
    "maskers.text": "TextMasker",
    "records.ledger": "SampleMismatch",
    "records.report": "Report",
    "records.run": "load_run",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = [*_HOMES, "functional"]


def __getattr__(name: str) -> Any:
    if name == "functional":
        return import_module(f"{__name__}.functional")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
