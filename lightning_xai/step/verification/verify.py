"""Deciding whether the module's own metrics confirm our predictions or contradict them."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_xai.records import ledger
from lightning_xai.records.results.tasks import results_of
from lightning_xai.records.verification import Verification
from lightning_xai.step.verification.claims import (
    OF_COUNTS,
    LoggedScalar,
    family_of,
    is_qualified,
    prominence,
)
from lightning_xai.step.verification.variants import Variants
from lightning_xai.step.verification.watch import UpdatedMetric

_OTHER = "other"  # the family of a torchmetrics class that we do not compute ourselves, such as specificity
_OF_CLASSES = (*OF_COUNTS, _OTHER)
_MAPS = ("map_50", "map")
# The families that can contradict us, in tiers. Only the first tier of which the module has a metric counts,
# and each of its groups needs a match. An MSE is often the loss on scaled targets, and R² ignores the scale.
_DECISIVE: dict[str, list[list[tuple[str, ...]]]] = {
    "regression": [[("mae",), ("rmse",)], [("mse",), ("mape",)], [("r2", _OTHER)]],
    "detection": [[_MAPS]],
}
# What a scalar may be whose name says nothing.
_UNNAMED = {"regression": ("mae", "rmse", "mse", "r2"), "detection": ()}
_TITLES = {
    "iou": "IoU",
    "f1": "F1 (Dice)",
    "mae": "MAE",
    "rmse": "RMSE",
    "mse": "MSE",
    "r2": "R²",
    "mape": "MAPE",
    "mcc": "MCC",
    "f2": "F2",
    "map": "mAP",
    "map_50": "mAP@0.5",
}
# The rounding of float32: that of one share, and what each batch adds to a running mean.
_SHARE_ROUNDING, _ROUNDING_PER_BATCH = 2e-6, 1e-7
_ERROR_ROUNDING = 5e-4  # relative; labels far from zero lose digits when they are unscaled
_FOR_VARIANTS = 0.2
_HALF_ROUNDING = 1e-2  # relative; bfloat16 has 8 bits
_MAP_ROUNDING = 0.02  # libraries interpolate the precision-recall curve in slightly different ways


@dataclass(frozen=True)
class _Outcome:
    """One of the module's metrics beside ours. A `binding` one contradicts us unless another matches."""

    name: str
    family: str
    matches: bool
    binding: bool
    theirs: float | None
    ours: float | None

    def verification(self) -> Verification:
        theirs, ours = (x if x is not None and math.isfinite(x) else None for x in (self.theirs, self.ours))
        title = "value of it" if self.family == _OTHER else _TITLES.get(self.family, self.family)
        return Verification("confirmed" if self.matches else "contradicted", self.name, title, theirs, ours)

    def is_within(self, tolerance: float) -> bool:
        return self.theirs is not None and self.ours is not None and abs(self.theirs - self.ours) <= tolerance


@dataclass(frozen=True)
class Verifier:
    """Compares the metrics of one loader.

    Attributes:
        variants: Our predictions.
        class_names: A scalar whose name has one of these is about that class alone.
        half_precision: Whether the step ran in 16 bits.
    """

    variants: Variants
    class_names: Collection[str]
    half_precision: bool

    def verify(self, scalars: Sequence[LoggedScalar], metrics: Sequence[UpdatedMetric]) -> Verification:
        """Return the outcome. Metric objects are computed only where the scalars leave it open."""
        outcomes = list(filter(None, map(self._of_scalar, scalars)))
        if any(family_of_metric(metric) in _MAPS for metric in metrics):
            # With the wide tolerance of mAP, a rare variant could match by chance. The object is exact.
            outcomes = [
                replace(own, matches=own.matches and own.is_within(_MAP_ROUNDING)) for own in outcomes
            ]
        logged_as = {id(scalar.metric): scalar.name for scalar in scalars}
        tiers = _DECISIVE.get(self.variants.task, [[_OF_CLASSES]])
        for metric in metrics:
            settled = [own for own in outcomes if own.matches and own.family in sum(tiers[0], ())]
            if settled and (len(tiers[0]) == 1 or family_of_metric(metric) in {o.family for o in settled}):
                continue
            outcomes += filter(None, [self._of_metric(metric, logged_as.get(id(metric.metric), metric.name))])
        for tier in tiers:
            groups = [[own for own in outcomes if own.family in families] for families in tier]
            for group in groups:
                if (differing := self._contradiction(group)) is not None:
                    return differing.verification()
            if matching := [own for group in groups for own in group if own.matches and own.binding]:
                return matching[0].verification()
        matching = [own for own in outcomes if own.matches]
        return matching[0].verification() if matching else Verification("nothing_to_compare")

    def _contradiction(self, group: Sequence[_Outcome]) -> _Outcome | None:
        """Return a binding metric that differs from ours, unless a match outweighs it."""
        differing = [own for own in group if own.binding and not own.matches]
        families = {own.family for own in differing}
        # A recall of exactly 0 or 1 can match by chance.
        matching = [
            own for own in group if own.matches and (own.theirs not in (0, 1) or families <= {own.family})
        ]
        if self.variants.task == "regression":  # an error on scaled targets says nothing of the real one
            best = max((prominence(own.name) for own in matching), default=-1)
            return next((own for own in differing if prominence(own.name) > best), None)
        return None if matching else next(iter(differing), None)

    def verify_named(self, scalar: LoggedScalar) -> Verification:
        """Return the outcome for the one scalar that the user has chosen."""
        families = [*(_UNNAMED.get(self.variants.task, (*_OF_CLASSES, "top_k", "loss")) or _MAPS)]
        families = [named] if (named := family_of(scalar.name)) in families and named != "loss" else families
        family = next((own for own in families if self._is_a_variant(scalar.value, own, True)), None)
        shown = family or families[0]
        outcome = _Outcome(scalar.name, shown, bool(family), True, scalar.value, self.variants.usual(shown))
        return outcome.verification()

    def _of_scalar(self, scalar: LoggedScalar) -> _Outcome | None:
        family, value = family_of(scalar.name), scalar.value
        if not math.isfinite(value) or (family in _MAPS and value < 0):  # torchmetrics' undefined mAP is -1
            return None
        if family not in (None, "loss"):
            if math.isnan(ours := self.variants.usual(family)):
                return None
            binding = scalar.is_mean and not is_qualified(scalar.name, self.class_names)
            matches = self._is_a_variant(value, family, True)
            if family == "mape" and not matches:  # libraries differ widely in how they treat labels near 0
                ratios = np.outer((1, 100), self.variants.all(family)) / max(value, 1e-12)
                binding &= not ((ratios > 0.5) & (ratios < 2)).any()
            percent = 100 if family in (*_OF_CLASSES, *_MAPS) and value > 1 else 1
            return _Outcome(scalar.name, family, matches, binding, value, percent * ours)
        if value.is_integer() or (family == "loss" and self.variants.task != "regression"):
            return None  # a count could match by chance, and a cross-entropy says nothing of the decision
        for own in _UNNAMED.get(self.variants.task, ("accuracy", "iou", "f1")):
            if self._is_a_variant(value, own, False):
                return _Outcome(scalar.name, family or own, True, False, value, value)
        return None

    def _is_a_variant(self, value: float, family: str, is_named: bool) -> bool:
        """Tell whether a value is a variant of a metric. With a telling name, it may also be rounded."""
        is_share = family not in ("mae", "rmse", "mse", "mape", "loss")
        tolerance = _ROUNDING_PER_BATCH * len(self.variants.batches)
        tolerance += _SHARE_ROUNDING if is_share and family != "r2" else _ERROR_ROUNDING
        if is_named and (self.half_precision or family in _MAPS):
            tolerance = _MAP_ROUNDING if family in _MAPS else _HALF_ROUNDING
        for scale in (1, 100) if (is_share and value > 1) or family == "mape" else (1,):
            slack = tolerance * (scale if is_share else abs(value)) + 1e-12
            rounded = [
                0.5 * 10.0**-digits for digits in range(1 + (scale == 1), 5) if _has_digits(value, digits)
            ]
            if abs(scale * self.variants.usual(family) - value) <= slack + sum(rounded[:is_named]):
                return True
            # With so many variants, the full tolerance of an error would let one match by chance.
            slack *= 1 if is_share or self.half_precision else _FOR_VARIANTS
            if (np.abs(scale * self.variants.all(family) - value) <= slack).any():
                return True
        return False

    def _of_metric(self, updated: UpdatedMetric, name: str) -> _Outcome | None:
        family = family_of_metric(updated)
        with warnings.catch_warnings(), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            try:
                theirs = updated.result()
            except Exception:  # a metric's own code can fail in any way, and then it says nothing
                return None
            if family == "map" and isinstance(theirs, Mapping):
                return self._of_detection_metric(updated, name, theirs)
            results = list(self._fed_copies(updated, family))
        number = _as_number(theirs)
        tolerance = _HALF_ROUNDING if self.half_precision else _ERROR_ROUNDING
        matches = any(_are_close(theirs, ours, tolerance) for ours in results)
        ours = _as_number(results[0]) if results else self.variants.usual(family)
        if not matches and number is not None and not math.isnan(self.variants.usual(family)):
            matches = self._is_a_variant(number, family, not results)
        elif not results:
            return None
        is_loss = "loss" in (family, family_of(name))
        known = family != _OTHER or type(updated.metric).__module__.startswith("torchmetrics.")
        binding = known and not is_qualified(name, self.class_names)
        return _Outcome(name, "loss" if is_loss else family, matches, binding, number, ours)

    def _of_detection_metric(
        self, updated: UpdatedMetric, name: str, result: Mapping[str, Tensor]
    ) -> _Outcome | None:
        family = next((own for own in _MAPS if float(result.get(own, -1)) >= 0), None)
        if family is None:
            return None
        theirs, ours = float(result[family]), self.variants.usual(family)
        matches = abs(theirs - ours) <= _MAP_ROUNDING
        for rows in (
            self.variants.populations if "segm" not in getattr(updated.metric, "iou_type", ()) else ()
        ):
            if not matches:  # the metric has other overlaps than ours, or one rank's share of the images
                (metric := updated.fresh_copy()).box_format = "xyxy"  # type: ignore[assignment]
                metric.update(*_stored_boxes(self.variants.ledgers[0].take(rows)))
                matches = abs(float(metric.compute()[family]) - theirs) <= _ERROR_ROUNDING
        return _Outcome(name, family, matches, not is_qualified(name, ()), theirs, ours)

    def _fed_copies(self, updated: UpdatedMetric, family: str) -> Iterator[Any]:
        """Yield the results of fresh copies that were given our predictions, where the ledger has them."""
        for predictions, labels in _stored_pairs(self.variants, family):
            for rows in self.variants.populations:
                known = ~labels[rows].isnan()
                pair = [side[rows] if known.all() else side[rows][known] for side in (predictions, labels)]
                try:
                    (metric := updated.fresh_copy()).update(*pair)
                    yield metric.compute()
                except Exception:  # it takes its arguments in another form
                    break


def family_of_metric(updated: UpdatedMetric) -> str:
    """Return the family of a torchmetrics object, by its class and its settings."""
    metric = updated.metric
    if (getattr(metric, "top_k", None) or 1) > 1:
        return "top_k"
    if hasattr(metric, "thresholds"):
        return "ranking"
    family = family_of(type(metric).__name__) or _OTHER
    return "rmse" if family == "mse" and not getattr(metric, "squared", True) else family


def _stored_pairs(variants: Variants, family: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield our predictions and labels in the forms that a metric may take. Masks and maps are not stored."""
    first = variants.ledgers[0]
    if variants.task == "regression" and "map/count" not in first.column_names:
        labels, predictions = map(torch.tensor, results_of(first).pairs)  # type: ignore[attr-defined]
        yield predictions.squeeze(1), labels.squeeze(1)
        yield from [(predictions, labels)] * (labels.shape[1] == 1)
    elif ledger.task(first) == ledger.CLASSIFICATION and family != "top_k":
        predictions, labels, confidence = (
            torch.tensor(np.column_stack([ledger.values(rows, name) for rows in variants.ledgers])).squeeze(1)
            for name in ("prediction", "label", "confidence")
        )
        if family != "ranking":
            yield predictions.clamp_min(0), labels
        elif labels.max() <= 1 and predictions.max() <= 1:
            yield confidence.where(predictions == 1, 1 - confidence), labels


def _stored_boxes(rows: pa.Table) -> Iterator[list[dict[str, Tensor]]]:
    """Yield a ledger's detections and then its objects, as torchmetrics takes them."""
    for group, key, name in (("boxes", "scores", "score"), ("objects", "iscrowd", "crowd")):
        columns = (rows[f"{group}/{own}"].to_pylist() for own in ("x1", "y1", "x2", "y2", "class", name))
        yield [
            {
                "boxes": torch.tensor(corners).T,
                "labels": torch.tensor(classes).long(),
                key: 1 * torch.tensor(more),
            }
            for *corners, classes, more in zip(*columns, strict=True)
        ]


def _has_digits(value: float, digits: int) -> bool:
    return bool(np.float32(round(value, digits)) == np.float32(value))


def _as_number(result: Any) -> float | None:
    """Return a metric's result as one number: for a value per class or per output, their mean."""
    is_values = isinstance(result, Tensor) and result.is_floating_point() and result.ndim <= 1
    return float(result.nanmean()) if is_values else None


def _are_close(theirs: Any, ours: Any, tolerance: float) -> bool:
    return (
        isinstance(theirs, Tensor)
        and isinstance(ours, Tensor)
        and theirs.numel() == ours.numel()
        and not theirs.isnan().all()
        and torch.allclose(
            theirs.double().flatten(), ours.double().flatten(), tolerance, 1e-9, equal_nan=True
        )
    )
