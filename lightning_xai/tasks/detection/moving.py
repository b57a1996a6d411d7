"""Where a box goes when its image is flipped, shifted, turned, cropped or resized."""

import numpy as np

_MOST_FITTED = 400


def moved_box(box: np.ndarray, origins: np.ndarray) -> np.ndarray | None:
    """Return the corners of a box after a change, or None if nothing of it is left.

    Args:
        box: (x1, y1, x2, y2).
        origins: (2, height, width): the x and y that the centre of each changed pixel has come from.
    """
    inside = ((origins >= box[:2, None, None] - 0.5) & (origins <= box[2:, None, None] + 0.5)).all(0)
    if not len(places := np.argwhere(inside)[:, ::-1]):
        return None
    whole = np.concatenate([places.min(0), places.max(0) + 1]).astype(float)
    places = places[:: len(places) // _MOST_FITTED + 1]
    before = np.column_stack([origins[:, places[:, 1], places[:, 0]].T, np.ones(len(places))])
    plane, _, rank, _ = np.linalg.lstsq(before, places + 0.5, rcond=None)
    if (
        rank < 3 or np.abs(before @ plane - places - 0.5).max() > 1
    ):  # too small, or bent: whole pixels must do
        return whole
    corners = np.array([[box[x], box[y], 1] for x in (0, 2) for y in (1, 3)]) @ plane
    low, high = np.maximum(whole[:2] - 1, 0), np.minimum(whole[2:] + 1, origins.shape[:0:-1])
    return np.concatenate([corners.min(0).clip(low, high), corners.max(0).clip(low, high)])
