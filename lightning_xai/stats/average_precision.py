"""COCO's average precision from matched detections, for all classes and all folds in one sweep."""

import numpy as np

_RECALLS = np.linspace(0, 1, 101)


def average_precision(
    classes: np.ndarray, hits: np.ndarray, folds: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """Return each class's AP without each fold, and then with all: (folds + 1, classes).

    It is NaN for a class without objects.

    Args:
        classes: Those of the detections, which are sorted by class and then by falling score.
        hits: Whether each has found an object.
        folds: The fold of each.
        objects: (folds, classes): how many true objects each fold has.
    """
    width, wanted = len(objects) + 1, objects.sum(0) - np.pad(objects, ((0, 1), (0, 0)))
    places = np.flatnonzero(hits)  # precision peaks at a hit, so the other places need no look
    own, starts = classes[places], np.searchsorted(classes, np.arange(objects.shape[1]))
    marks = np.unique(np.concatenate([places + 1, starts]))
    span = np.searchsorted(marks, np.arange(len(hits)), "right")

    def so_far(flags: np.ndarray) -> np.ndarray:
        """Count the flagged detections of each hit's class up to it, without each fold."""
        counts = np.bincount(span[flags] * width + folds[flags], minlength=(len(marks) + 1) * width)
        running = counts.reshape(-1, width).cumsum(0)
        running = running[np.searchsorted(marks, places + 1)] - running[np.searchsorted(marks, starts[own])]
        return np.asarray(running.sum(1, keepdims=True) - running)

    found, first = so_far(hits), np.diff(own, prepend=-1) > 0
    offsets = 2.0 * own[:, None]  # keep one class's best precision from reaching into the one before
    precision = found / np.maximum(found + so_far(~hits), 1) - offsets
    best = np.maximum.accumulate(precision[::-1])[::-1] + offsets
    reached = np.searchsorted(_RECALLS, found / np.maximum(wanted.T[own], 1), "right")
    gains = best * (reached - np.where(first[:, None], 0, np.roll(reached, 1, 0))) / len(_RECALLS)
    total = np.zeros(wanted.shape)
    if len(places):
        total[:, own[first]] = np.add.reduceat(gains, np.flatnonzero(first)).T
    return np.where(wanted > 0, total.clip(0, 1), np.nan)
