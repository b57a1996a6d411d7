"""Every method as a function: data in, one frozen result out. None of them alters the model."""

from lightning_xai.functional.attacks.audit import smallest_epsilon
from lightning_xai.functional.attacks.base import Attack, Audit
from lightning_xai.functional.attacks.fgsm import fgsm
from lightning_xai.functional.attacks.pgd import pgd
from lightning_xai.functional.attacks.strong import strong_attack
from lightning_xai.functional.discovery.find_slices import FoundSlice, find_slices
from lightning_xai.functional.discovery.shortcut_scan import Cue, shortcut_scan
from lightning_xai.functional.explanation import Explanation, PartsExplanation
from lightning_xai.functional.gradients.averaged import (
    IntegratedExplanation,
    integrated_gradients,
    smooth_grad,
)
from lightning_xai.functional.gradients.grad_cam import CamExplanation, faithful_variant, grad_cam
from lightning_xai.functional.gradients.saliency import saliency
from lightning_xai.functional.map_measures import Drift, drift, region_share
from lightning_xai.functional.perturbation.interventions import Effect, interventions
from lightning_xai.functional.perturbation.lime import LimeExplanation, lime
from lightning_xai.functional.perturbation.occlusion import OcclusionExplanation, occlusion
from lightning_xai.functional.perturbation.shap import ShapExplanation, shap
from lightning_xai.functional.prediction import predictions
from lightning_xai.functional.quality import Quality, map_quality
from lightning_xai.functional.rules.anchor import Anchor, anchors
from lightning_xai.functional.slices.calibration import calibration
from lightning_xai.functional.slices.metrics import slice_metrics, worst_slice
from lightning_xai.functional.slices.precision_recall import precision_recall
from lightning_xai.records.duplicates import find_duplicates
from lightning_xai.records.judge import Limits, judge
from lightning_xai.records.pairing import PairedTable, paired_errors
from lightning_xai.records.suspects import suspect_labels
from lightning_xai.tasks.base import Predictions
from lightning_xai.tasks.classification.task import Versus

__all__ = [
    "Anchor",
    "Attack",
    "Audit",
    "CamExplanation",
    "Cue",
    "Drift",
    "Effect",
    "Explanation",
    "FoundSlice",
    "IntegratedExplanation",
    "LimeExplanation",
    "Limits",
    "OcclusionExplanation",
    "PairedTable",
    "PartsExplanation",
    "Predictions",
    "Quality",
    "ShapExplanation",
    "Versus",
    "anchors",
    "calibration",
    "drift",
    "faithful_variant",
    "fgsm",
    "find_duplicates",
    "find_slices",
    "grad_cam",
    "integrated_gradients",
    "interventions",
    "judge",
    "lime",
    "map_quality",
    "occlusion",
    "paired_errors",
    "pgd",
    "precision_recall",
    "predictions",
    "region_share",
    "saliency",
    "shap",
    "shortcut_scan",
    "slice_metrics",
    "smallest_epsilon",
    "smooth_grad",
    "strong_attack",
    "suspect_labels",
    "worst_slice",
]
