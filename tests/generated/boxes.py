"""The true figures of a detector, at an IoU of 0.5, as COCO defines them."""

import numpy as np
from torchvision.ops import box_iou


def overlaps(found, true, iou_type):
    if iou_type == "bbox":
        return box_iou(found["boxes"], true["boxes"]).numpy()
    ours, theirs = found["masks"].flatten(1)[:, None], true["masks"].flatten(1)[None]
    return ((ours & theirs).sum(2) / (ours | theirs).sum(2)).numpy()


def matches(found, true, iou_type, limit):
    """Return (class, score, whether it hits an object) for the best `limit` detections of each class."""
    ious, labels = overlaps(found, true, iou_type), found["labels"].tolist()
    free, results = np.ones(len(true["labels"]), bool), []
    for row in found["scores"].argsort(descending=True).tolist():
        if sum(label == labels[row] for label, _, _ in results) == limit:
            continue
        candidates = ious[row] * free * (true["labels"].numpy() == labels[row])
        hit = bool((candidates >= 0.5).any())
        if hit:
            free[candidates.argmax()] = False
        results.append((labels[row], float(found["scores"][row]), hit))
    return results


def mean_average_precision(results, true_labels):
    precisions = []
    for label in set(true_labels):
        ranked = sorted((one for one in results if one[0] == label), key=lambda one: -one[1])
        hits = np.cumsum([hit for _, _, hit in ranked])
        recall, precision = hits / true_labels.count(label), hits / np.arange(1, len(hits) + 1)
        precisions += [precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)]
    return np.mean(precisions)


def f1(results, object_count):
    """An image with nothing in it and nothing found is right."""
    hits = [hit for _, score, hit in results if score >= 0.5]
    return 2 * sum(hits) / (len(hits) + object_count) if hits or object_count else 1.0
