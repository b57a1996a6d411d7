"""What a ledger shows of a model that has learned little: collapse, chance level, and neglected classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes
from lightning_xai.stats.intervals import rate, rates

_LEAST_SAMPLES, _COLLAPSED, _IMBALANCED, _LISTED = 20, 0.99, 2.0, 3


@dataclass(frozen=True)
class Diagnosis:
    """Sentences by their name, and the samples whose errors these explain."""

    findings: dict[str, str]
    explained: np.ndarray


def diagnose(rows: pa.Table, class_names: Sequence[str]) -> Diagnosis:
    """Name collapse, chance level or imbalance, the first that applies."""
    labels = ledger.values(rows, "label")
    predictions = ledger.values(rows, "prediction")
    right = ledger.correct(rows)
    counts = np.bincount(labels, minlength=len(class_names))
    groups = group_codes(ledger.groups(rows), len(rows))
    times_predicted = np.bincount(predictions[predictions >= 0], minlength=len(counts))
    if len(rows) < _LEAST_SAMPLES or np.count_nonzero(counts) < 2:
        return Diagnosis({}, np.zeros(len(rows), bool))
    favourite, largest = int(times_predicted.argmax()), int(counts.argmax())
    others = labels != favourite
    if times_predicted[favourite] >= _COLLAPSED * len(rows) and right[others].mean() < 0.1:
        sentence = (
            f"The model has collapsed: it says {class_names[favourite]} for "
            f"{times_predicted[favourite] / len(rows):.1%} of the samples, and "
            f"{counts[favourite] / len(rows):.1%} are that."
        )
        return Diagnosis({"collapse": sentence}, np.ones(len(rows), bool))
    chance, (accuracy, low, _) = float(counts @ times_predicted) / len(rows) ** 2, rate(right, groups)
    balanced = np.mean(np.bincount(labels, right)[np.flatnonzero(counts)] / counts[counts > 0])
    classes = np.count_nonzero(counts)
    if low <= chance and balanced < 1 / classes + 0.15 * (1 - 1 / classes):
        sentence = (
            f"The model is no better than chance: {accuracy:.1%} right, against {chance:.1%} by guessing."
        )
        return Diagnosis({"chance": sentence}, np.ones(len(rows), bool))
    recall = rates(right, labels, len(counts), groups)
    # Wrong labels leave a class's share of the predictions as it is. Leaning towards a large class does not.
    shortfall = (counts - times_predicted) / np.sqrt(np.maximum(np.bincount(labels, ~right, len(counts)), 1))
    rare = (counts > 0) & (counts * _IMBALANCED <= counts[largest]) & (shortfall > ndtri(1 - 0.025 / classes))
    worst = [
        int(one) for one in np.argsort(recall.value) if rare[one] and recall.high[one] < recall.value[largest]
    ]
    if not worst:
        return Diagnosis({}, np.zeros(len(rows), bool))
    listed = "; ".join(
        f"{class_names[one]} is {counts[one] / len(rows):.1%} of the samples, and {recall.value[one]:.0%} of "
        "it is found"
        for one in worst[:_LISTED]
    )
    most = f"{recall.value[largest]:.0%} of {class_names[largest]}"
    sentence = f"The classes are imbalanced: {listed}, against {most}."
    return Diagnosis({"imbalance": sentence}, np.isin(labels, worst) & (counts[predictions] > counts[labels]))
