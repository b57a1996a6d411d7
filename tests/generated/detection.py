"""Steps that give a detector's boxes or masks to MeanAveragePrecision."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision

from generated import boxes
from generated.batches import draw_sizes
from generated.cases import Case, averaged

SIZE, CELL = 48, 16


def masks_of(corners):
    """Fill the left half of each box, so that masks overlap otherwise than boxes do."""
    left, top, right, bottom = corners.T[..., None, None]
    steps = torch.arange(SIZE, device=corners.device)
    inside_rows = (steps[:, None] >= top) & (steps[:, None] < bottom)
    return inside_rows & (steps >= left) & (steps < (left + right) / 2)


def subset(objects, keep):
    return {key: values[keep] for key, values in objects.items()}


class Detector(nn.Module):
    """Proposes an object of class 1 or 2 in each cell of a grid."""

    def __init__(self, with_masks):
        super().__init__()
        self.cells, self.with_masks = nn.Conv2d(3, 5, CELL, CELL), with_masks
        self.cells.weight.data *= 3
        steps = torch.arange(CELL / 2, SIZE, CELL)
        self.register_buffer("centres", torch.cartesian_prod(steps, steps).flip(1))

    def forward(self, images):
        images = images if isinstance(images, torch.Tensor) else torch.stack(list(images))
        return [self.decode(cells) for cells in self.cells(images).flatten(2).transpose(1, 2)]

    def decode(self, cells):
        reach, scores = 5 + 3 * cells[:, :2].sigmoid(), cells[:, 2].sigmoid()
        corners = torch.cat([self.centres - reach, self.centres + reach], 1)
        found = {"boxes": corners, "scores": scores, "labels": cells[:, 3:].argmax(1) + 1}
        if self.with_masks:
            found["masks"] = masks_of(corners)
        return subset(found, scores > 0.15)


def draw_objects(found, empty):
    """Most of what the detector finds is there, a little displaced, and sometimes of the other class."""
    there = torch.rand(len(found["scores"])) < 0.4 + 0.5 * found["scores"]
    there[0] = True
    true = subset({key: found[key] for key in ("boxes", "labels")}, there & (not empty))
    shifts = 1.5 * torch.randn(len(true["boxes"]), 2).clamp(-2, 2)
    true["boxes"] = (true["boxes"] + shifts.repeat(1, 2)).clamp(0, SIZE)
    true["labels"] = true["labels"].where(torch.rand(len(shifts)) > 0.15, 3 - true["labels"])
    if "masks" in found:
        true["masks"] = masks_of(true["boxes"])
    return true


def collate(form, samples):
    images, targets = zip(*samples, strict=True)
    if form == "tuples":
        return images, targets
    if form == "stacked images":
        return torch.stack(images), list(targets)
    if form == "dict":
        return {"images": list(images), "targets": list(targets)}
    return {"image": torch.stack(images)} | {key: [one[key] for one in targets] for key in targets[0]}


def read(form, batch):
    if form == "dict":
        return batch["images"], batch["targets"]
    if form == "dict of lists":
        keys = [key for key in batch if key != "image"]
        return batch["image"], [{key: batch[key][row] for key in keys} for row in range(len(batch["image"]))]
    return batch


class Detecting(L.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.net, self.kept = recipe, Detector(recipe["iou_type"] == "segm"), []
        self.metric = MeanAveragePrecision(
            iou_type=recipe["iou_type"],
            average=recipe["average"],
            max_detection_thresholds=[1, 2, recipe["most detections"]],
        )
        self.metric.warn_on_many_detections = False

    def forward(self, images):
        return self.net(images)

    def cut(self, pairs):
        lowest = self.recipe["score cut"]
        if not lowest:
            return pairs
        return [(subset(found, found["scores"] > lowest), true) for found, true in pairs]

    def validation_step(self, batch):
        images, targets = read(self.recipe["batch"], batch)
        pairs = list(zip(self(images), targets, strict=True))
        if not self.recipe["hidden"]:
            pairs = self.cut(pairs)
        if self.recipe["empty images"] == "left out":
            pairs = [(found, true) for found, true in pairs if len(true["boxes"])]
        if self.recipe["sorted"]:
            pairs.sort(key=lambda pair: -len(pair[1]["boxes"]))
        if self.recipe["style"] == "stored for a metric":
            self.kept += pairs
        elif self.recipe["style"] == "updated in a loop":
            for found, true in pairs:
                self.metric.update([found], [true])
        elif self.recipe["style"] == "updated":
            self.metric.update(*sides(pairs))
        else:
            self.log(self.recipe["name"], self.metric(*sides(pairs))["map_50"], batch_size=len(images))

    def on_validation_epoch_end(self):
        if self.kept:
            self.metric.update(*sides(self.cut(self.kept) if self.recipe["hidden"] else self.kept))
        if self.recipe["pooling"] == "pooled":
            self.log(self.recipe["name"], self.metric.compute()["map_50"])
        self.metric.reset()
        self.kept.clear()


def sides(pairs):
    return [found for found, _ in pairs], [true for _, true in pairs]


def draw_pieces(recipe):
    recipe.pick("batch", ["tuples", "tuples", "stacked images", "dict", "dict of lists"])
    styles = ["updated"] * 4 + ["updated in a loop", "logged per batch", "stored for a metric"]
    style = recipe.pick("style", ["stored for a metric"] if recipe["hidden"] else styles)
    recipe.pick("pooling", ["weighted mean over batches" if style == "logged per batch" else "pooled"])
    # A step that only stores its boxes shows none of the metric's settings, so it keeps the usual ones.
    usual = style == "stored for a metric"
    recipe.pick("iou_type", ["bbox"] if usual else ["bbox"] * 9 + ["segm"])
    recipe.pick("average", ["macro"] if usual else ["macro"] * 4 + ["micro"])
    recipe.pick("most detections", [100] if usual else [100, 100, 100, 3, 300])
    recipe.pick("score cut", [0.7] if recipe["hidden"] else [None] if usual else [None, None, 0.4, 0.6])
    empties = ["none", "kept"] if usual else ["none", "kept", "left out"]
    if recipe["iou_type"] == "segm":
        empties.remove("kept")  # torchmetrics itself drops an image without masks, unlike COCO
    recipe.pick("empty images", empties)
    recipe.chance("sorted", 0.1)
    recipe.pick("name", ["val_map_50", "val_map_50", "val/mAP50"])


def detection(recipe):
    draw_pieces(recipe)
    batches = draw_sizes(recipe, 4)
    module, images = Detecting(recipe), torch.randn(batches[-1][-1] + 1, 3, SIZE, SIZE)
    detections, has_empty = module(images), recipe["empty images"] != "none"
    targets = [draw_objects(found, has_empty and row % 4 == 1) for row, found in enumerate(detections)]
    results, labels = {}, {}
    for index, (found, true) in enumerate(zip(detections, targets, strict=True)):
        if recipe["empty images"] == "left out" and not len(true["labels"]):
            continue
        found = subset(found, found["scores"] > (recipe["score cut"] or 0))
        if recipe["average"] == "micro":
            found, true = (one | {"labels": torch.zeros_like(one["labels"])} for one in (found, true))
        results[index] = boxes.matches(found, true, recipe["iou_type"], recipe["most detections"])
        labels[index] = true["labels"].tolist()

    def value(ids):
        return boxes.mean_average_precision(
            [result for index in ids for result in results.get(index, [])],
            [label for index in ids for label in labels.get(index, [])],
        )

    samples = list(zip(images, targets, strict=True))
    return Case(
        recipe=recipe,
        module=module,
        loader=DataLoader(samples, len(batches[0]), collate_fn=lambda some: collate(recipe["batch"], some)),
        logged_name=recipe["name"],
        logged_truth=averaged(recipe["pooling"], batches, value),
        scalar="map_50",
        truth=averaged("pooled", batches, value),
        column="loss",
        sample_truths={index: 1 - boxes.f1(results[index], len(labels[index])) for index in results},
    )
