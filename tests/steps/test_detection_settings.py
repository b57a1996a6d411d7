"""A detector is scored with its own metric's settings, on the boxes and images that the step gives it."""

import lightning as L
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import encode
from styles import validate
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision

import lightning_xai as xai

SIDE = 96


def painted(boxes, hollow=None):
    """Return a mask for each box. A hollow one is only the outline, which has the same box around it."""
    masks = torch.zeros(len(boxes), SIDE, SIDE, dtype=torch.bool)
    for index, (left, top, right, bottom) in enumerate(boxes.long().tolist()):
        masks[index, top:bottom, left:right] = True
        if hollow is not None and hollow[index]:
            masks[index, top + 1 : bottom - 1, left + 1 : right - 1] = False
    return masks


def scene(count, classes=3, masks=False):
    """Return detections and objects. Some detections are shifted or have another class, and two are false."""
    cells = torch.randperm(144)[: count + 2]
    corners = torch.stack([cells % 12, cells // 12], 1) * 8.0
    boxes, labels = torch.cat([corners, corners + 7], 1), torch.randint(1, classes + 1, (count + 2,))
    shifted = boxes + torch.randint(2, (count + 2, 1)) * torch.tensor([1.0, 0, 1, 0])
    named = labels.where(torch.rand(count + 2) < 0.7, labels % classes + 1)
    found = {"boxes": shifted, "labels": named, "scores": 0.05 + 0.9 * torch.rand(count + 2)}
    true = {"boxes": boxes[:count], "labels": labels[:count]}
    if masks:
        found["masks"], true["masks"] = painted(shifted, torch.rand(count + 2) < 0.4), painted(true["boxes"])
    return found, true


class Lookup(nn.Module):
    """It returns the prepared detections of the scene whose number fills the image."""

    def __init__(self, found):
        super().__init__()
        self.found, self.gain = found, nn.Parameter(torch.ones(()))

    def forward(self, images):
        chosen = [self.found[round(100 * float(image.mean()))] for image in images]
        moved = [{key: value.to(self.gain.device, copy=True) for key, value in own.items()} for own in chosen]
        return [own | {"scores": own["scores"] * self.gain} for own in moved]


class Detector(L.LightningModule):
    def __init__(self, found, select, **settings):
        super().__init__()
        self.net, self.select, self.metric = Lookup(found), select, MeanAveragePrecision(**settings)
        self.metric.warn_on_many_detections = False

    def validation_step(self, batch):
        if pairs := self.select(list(zip(self.net(batch[0]), batch[1], strict=True))):
            self.metric.update(*map(list, zip(*pairs, strict=True)))


def recorded(scenes, select=list, **settings):
    samples = [(torch.full((3, SIDE, SIDE), index / 100), true) for index, (_, true) in enumerate(scenes)]
    data = DataLoader(samples, 3, collate_fn=lambda items: tuple(map(list, zip(*items, strict=True))))
    module = Detector([found for found, _ in scenes], select, **settings)
    scalars, stored = validate(module, data, xai.Recorder())
    assert scalars["recorder/val/verified"] != 0
    return [scalars["recorder/val/map"], scalars["recorder/val/map_50"]], stored.ledger()


def as_coco(images):
    entries = []
    for number, image in enumerate(images):
        for index, (left, top, right, bottom) in enumerate(image["boxes"].tolist()):
            entry = {"id": len(entries) + 1, "image_id": number, "iscrowd": 0, "area": 49}
            entry |= {
                "category_id": int(image["labels"][index]),
                "bbox": [left, top, right - left, bottom - top],
            }
            if "scores" in image:
                entry["score"] = float(image["scores"][index])
            if "masks" in image:
                entry["segmentation"] = encode(np.asfortranarray(image["masks"][index].byte().numpy()))
            entries.append(entry)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number, "height": SIDE, "width": SIDE} for number in range(len(images))],
        "categories": [{"id": label} for label in (1, 2, 3)],
        "annotations": entries,
    }
    coco.createIndex()
    return coco


def by_pycocotools(scenes, kind="bbox", most=100, by_class=True):
    """Return the mAP over all overlaps and at an overlap of 0.5."""
    found, true = map(as_coco, zip(*scenes, strict=True))
    evaluation = COCOeval(true, found, kind)
    evaluation.params.maxDets, evaluation.params.useCats = [most], by_class
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0]
    return [own[own >= 0].mean() for own in (precision, precision[0])]


def assert_follows(ours, expected, otherwise):
    """Check the figures, and that a reader which ignored the setting would have got others."""
    assert ours == pytest.approx(expected, abs=1e-6)
    assert abs(expected[1] - otherwise[1]) > 0.02


@pytest.mark.parametrize(("objects", "limits"), [(9, [1, 2, 4]), (130, [1, 100, 300])])
def test_the_largest_limit_on_detections_applies(objects, limits):
    scenes = [scene(objects - index, classes=1) for index in range(4)]
    ours = recorded(scenes, max_detection_thresholds=limits)[0]
    assert_follows(ours, by_pycocotools(scenes, most=limits[-1]), by_pycocotools(scenes))


def test_a_micro_average_disregards_the_classes():
    scenes = [scene(count) for count in (5, 2, 7, 4, 6)]
    ours, ledger = recorded(scenes, average="micro")
    assert_follows(ours, by_pycocotools(scenes, by_class=False), by_pycocotools(scenes))
    hits = [int((found["scores"][:-2] >= 0.5).sum()) for found, _ in scenes]
    assert ledger["counts/found"].to_pylist() == hits


def test_a_metric_of_masks_is_answered_with_the_overlaps_of_masks():
    scenes = [scene(count, masks=True) for count in (6, 3, 5, 7)]
    ours = recorded(scenes, iou_type="segm")[0]
    assert_follows(ours, by_pycocotools(scenes, "segm"), by_pycocotools(scenes))


def test_detections_below_the_steps_cut_do_not_count():
    def confident(pairs):
        return [
            ({key: own[found["scores"] > 0.62] for key, own in found.items()}, true) for found, true in pairs
        ]

    scenes = [scene(count) for count in (8, 5, 9, 6, 7)]
    ours, ledger = recorded(scenes, confident)
    assert_follows(ours, by_pycocotools(confident(scenes)), by_pycocotools(scenes))
    kept = np.add(ledger["counts/found"].to_numpy(), ledger["counts/false"].to_numpy())
    assert kept.tolist() == [len(found["scores"]) for found, _ in confident(scenes)]


@pytest.mark.parametrize(
    "counts",
    [(3, 0, 2, 0, 4, 1, 2), (0, 0, 0, 1, 2, 0, 1), (3, 4, 0, 0, 0, 0, 2)],
    ids=["scattered", "the first batch", "a later batch"],
)
def test_empty_images_that_the_step_leaves_out_do_not_count(counts):
    def with_objects(pairs):
        return [(found, true) for found, true in pairs if true["labels"].numel()]

    scenes = [scene(count) for count in counts]
    ours, ledger = recorded(scenes, with_objects)
    assert_follows(ours, by_pycocotools(with_objects(scenes)), by_pycocotools(scenes))
    assert ledger["id"].to_pylist() == np.flatnonzero(counts).tolist()
    objects = np.add(ledger["counts/found"].to_numpy(), ledger["counts/missed"].to_numpy())
    assert objects.tolist() == [count for count in counts if count]


def test_empty_images_that_the_step_keeps_count_with_their_false_detections():
    scenes = [scene(count) for count in (3, 0, 2, 0, 0, 0, 2)]
    ours, ledger = recorded(scenes)
    assert ours == pytest.approx(by_pycocotools(scenes), abs=1e-6)
    false = [int((found["scores"] >= 0.5).sum()) for found, _ in scenes[3:6]]
    assert ledger["counts/false"].to_pylist()[3:6] == false
