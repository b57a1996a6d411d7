"""The callbacks. This is the only package that knows Lightning."""

from lightning_xai.callbacks.anchors import Anchors
from lightning_xai.callbacks.averaged_gradients import IntegratedGradients, SmoothGrad
from lightning_xai.callbacks.calibration import Calibration
from lightning_xai.callbacks.defaults import Findings, default_callbacks
from lightning_xai.callbacks.evaluate import evaluate
from lightning_xai.callbacks.fgsm import FGSM
from lightning_xai.callbacks.gate import Gate
from lightning_xai.callbacks.grad_cam import GradCAM
from lightning_xai.callbacks.interventions import Interventions
from lightning_xai.callbacks.lime import LIME
from lightning_xai.callbacks.map_quality import MapQuality
from lightning_xai.callbacks.occlusion import Occlusion
from lightning_xai.callbacks.paired_errors import PairedErrors
from lightning_xai.callbacks.pgd import PGD
from lightning_xai.callbacks.recorder import Recorder
from lightning_xai.callbacks.saliency import Saliency
from lightning_xai.callbacks.shortcut_scan import ShortcutScan
from lightning_xai.callbacks.slice_finder import SliceFinder
from lightning_xai.callbacks.slice_metrics import SliceMetrics
from lightning_xai.callbacks.suspect_labels import SuspectLabels
from lightning_xai.callbacks.verdicts import GateFailed

__all__ = [
    "FGSM",
    "LIME",
    "PGD",
    "Anchors",
    "Calibration",
    "Findings",
    "Gate",
    "GateFailed",
    "GradCAM",
    "IntegratedGradients",
    "Interventions",
    "MapQuality",
    "Occlusion",
    "PairedErrors",
    "Recorder",
    "Saliency",
    "ShortcutScan",
    "SliceFinder",
    "SliceMetrics",
    "SmoothGrad",
    "SuspectLabels",
    "default_callbacks",
    "evaluate",
]
