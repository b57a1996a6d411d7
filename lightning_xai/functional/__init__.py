"""Every method as a function: data in, one frozen result out. None of them alters the model."""

from lightning_xai.functional.anchors import Anchor, anchors
from lightning_xai.functional.attack import Attack
from lightning_xai.functional.drift import Drift, drift, region_share
from lightning_xai.functional.explanation import Explanation, PartsExplanation
from lightning_xai.functional.fgsm import fgsm
from lightning_xai.functional.grad_cam import CamExplanation, faithful_variant, grad_cam
from lightning_xai.functional.interventions import Effect, interventions
from lightning_xai.functional.judge import Limits, judge
from lightning_xai.functional.lime import LimeExplanation, lime
from lightning_xai.functional.occlusion import OcclusionExplanation, occlusion
from lightning_xai.functional.paired_errors import PairedTable, paired_errors
from lightning_xai.functional.pgd import pgd
from lightning_xai.functional.predictions import Predictions, predictions
from lightning_xai.functional.saliency import saliency
from lightning_xai.functional.slice_metrics import slice_metrics, worst_slice

__all__ = [
    "Anchor",
    "Attack",
    "CamExplanation",
    "Drift",
    "Effect",
    "Explanation",
    "LimeExplanation",
    "Limits",
    "OcclusionExplanation",
    "PairedTable",
    "PartsExplanation",
    "Predictions",
    "anchors",
    "drift",
    "faithful_variant",
    "fgsm",
    "grad_cam",
    "interventions",
    "judge",
    "lime",
    "occlusion",
    "paired_errors",
    "pgd",
    "predictions",
    "region_share",
    "saliency",
    "slice_metrics",
    "worst_slice",
]
