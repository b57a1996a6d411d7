"""Counting a sample's pixels per class, and looking at where its errors lie."""

import math
from typing import Any

import numpy as np
import torch
from scipy.ndimage import maximum_filter, minimum_filter
from skimage.measure import label as connected
from torch import Tensor

from lightning_xai.records.ledger import NOTHING, lists
from lightning_xai.records.results.segmentation import SIZES

_BAND = 0.005  # of the diagonal, on each side of a border
_STRAY = 0.01  # of a sample: a class that it lacks counts in its own score if it is predicted on so much


def _runs(predicted: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the prediction, the label, the sample and the length of each stretch in which all stay alike."""
    own, true = predicted.numpy(), labels.numpy()
    begins = np.ones(true.shape, bool)
    np.not_equal(true[:, 1:], true[:, :-1], out=begins[:, 1:])
    begins[:, 1:] |= own[:, 1:] != own[:, :-1]
    starts = np.flatnonzero(begins)
    found = own.take(starts), true.take(starts), starts // true.shape[1], np.diff(starts, append=true.size)
    first, second, samples, lengths = map(torch.from_numpy, found)
    return first, second, samples, lengths.int()


def count_pixels(predicted: Tensor, labels: Tensor, classes: int, each: bool) -> Tensor:
    """Return (N, 3, classes): the pixels that both have, that are predicted, and that are labelled."""
    if each:
        yes, true = (predicted > 0) & (labels >= 0), labels > 0
        return torch.stack([one.reshape(len(one), classes, -1).sum(2) for one in (yes & true, yes, true)], 1)
    count, predicted, labels = len(labels), predicted.flatten(1), labels.flatten(1)
    if labels.is_cpu:  # on a device, finding the stretches would cost a wait
        predicted, labels, samples, lengths = _runs(predicted, labels)
    else:
        samples = torch.arange(count, device=labels.device)[:, None]
        lengths = labels.new_ones(1, dtype=torch.int32).expand(labels.numel())
    # One count serves all three: a pixel's bin says its label, and whether it is right.
    spare, known = 2 * classes, labels >= 0
    by_label = (2 * labels.clamp(max=classes - 1) + (labels == predicted)).where(known, spare)
    by_prediction = predicted.clamp(max=spare).where(known & (predicted >= 0), spare)
    first, second = (
        lengths.new_zeros(count * (spare + 1))
        .scatter_add_(0, (samples * (spare + 1) + bins).flatten(), lengths)
        .view(count, -1)
        for bins in (by_label, by_prediction)
    )
    return torch.stack(
        [first[:, 1:spare:2], second[:, :classes], first[:, :spare:2] + first[:, 1:spare:2]], 1
    )


def own_error(counts: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return one less each sample's mean IoU, over the classes that it has or is taken to have."""
    both, predicted, true = counts.transpose(1, 0, 2).astype(float)
    counted = (true > 0) | (predicted >= np.maximum(_STRAY * pixels[:, None], 1))
    errors = np.where(counted, 1 - both / np.maximum(predicted + true - both, 1), 0)
    return np.asarray(errors.sum(1) / np.maximum(counted.sum(1), 1))


def main_class(counts: Tensor, each: bool) -> Tensor:
    """Return the class with the most pixels. Unless `each` has its own map, class 0 is the last resort."""
    if each:
        return counts.argmax(1).where(counts.any(1), NOTHING)
    return torch.cat([torch.zeros_like(counts[:, :1]), counts[:, 1:]], 1).argmax(1)


def confusions(predicted: np.ndarray, labels: np.ndarray, classes: int, weight: float) -> dict[str, Any]:
    """Return the columns that list each sample's pairs of a true class and a wrong one."""
    wrong = (predicted != labels) & (labels >= 0) & (predicted >= 0)
    found = [
        np.unique(true[flags].astype(np.int32) * classes + own[flags], return_counts=True)
        for own, true, flags in zip(predicted, labels, wrong, strict=True)
    ]
    (pairs, pixels), sizes = map(np.concatenate, zip(*found, strict=True)), [len(one) for one, _ in found]
    columns = {
        "true": pairs // classes,
        "predicted": pairs % classes,
        "pixels": (pixels * weight).round().astype(int),
    }
    return {f"confusions/{name}": lists(values, sizes) for name, values in columns.items()}


def places(predicted: np.ndarray, labels: np.ndarray, each: bool) -> dict[str, np.ndarray]:
    """Return the columns of the errors at borders and inside, and of the objects of each size."""
    if not each:
        predicted, labels = predicted[:, None], labels[:, None]
    found = np.array(
        [sum(map(_of_a_map, *sample)) for sample in zip(predicted, labels, strict=True)], np.int32
    )
    names = {
        "borders/count": 2,
        "borders/wrong": 4,
        "regions/count": 4 + len(SIZES),
        "regions/found": 4 + 2 * len(SIZES),
    }
    return dict(zip(names, np.split(found, list(names.values()), 1), strict=False))


def _of_a_map(predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    known, wrong = labels >= 0, predicted != labels
    width = 2 * max(round(_BAND * math.hypot(*labels.shape)), 1) + 1
    border = maximum_filter(labels, width) != minimum_filter(labels, width)
    zones = known & border, known & ~border
    regions = connected(np.maximum(labels, 0)).ravel()
    areas, misses = np.bincount(regions), np.bincount(regions[wrong.ravel()], minlength=regions.max() + 1)
    sizes = np.searchsorted(list(SIZES.values()), areas[1:] / labels.size)
    return np.array(
        [
            *map(np.count_nonzero, (*zones, *(zone & wrong for zone in zones))),
            *np.bincount(sizes, minlength=len(SIZES)),
            *np.bincount(sizes[2 * misses[1:] <= areas[1:]], minlength=len(SIZES)),
        ]
    )
