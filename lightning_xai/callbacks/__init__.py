"""The callbacks. This is the only package that knows Lightning."""

from lightning_xai.callbacks.anchors import Anchors
from lightning_xai.callbacks.evaluate import evaluate
from lightning_xai.callbacks.fgsm import FGSM
from lightning_xai.callbacks.gate import Gate
from lightning_xai.callbacks.grad_cam import GradCAM
from lightning_xai.callbacks.interventions import Interventions
from lightning_xai.callbacks.lime import LIME
from lightning_xai.callbacks.occlusion import Occlusion
from lightning_xai.callbacks.paired_errors import PairedErrors
from lightning_xai.callbacks.pgd import PGD
from lightning_xai.callbacks.recorder import Recorder
from lightning_xai.callbacks.saliency import Saliency
from lightning_xai.callbacks.slice_metrics import SliceMetrics
from lightning_xai.callbacks.verdicts import GateFailed

__all__ = [
    "FGSM",
    "LIME",
    "PGD",
    "Anchors",
    "Gate",
    "GateFailed",
    "GradCAM",
    "Interventions",
    "Occlusion",
    "PairedErrors",
    "Recorder",
    "Saliency",
    "SliceMetrics",
    "evaluate",
]
