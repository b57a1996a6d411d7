"""Regression, segmentation and detection: what the ledger costs, and slices and Grad-CAM against peers."""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from harness import DEVICE, by_batch_size, figure, race, timed
from pytorch_grad_cam import HiResCAM
from records import validator, whole_runs
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassJaccardIndex
from torchmetrics.wrappers import BootStrapper
from torchvision import models
from torchvision.ops import box_convert
from transformers import DetrForObjectDetection
from workloads import photographs

import lightning_xai as xai


class Step(L.LightningModule):
    def __init__(self, net, step):
        super().__init__()
        self.net, self.step = net, step

    def validation_step(self, batch):
        self.step(self.net, *batch[:2])


def blocky_masks(count, side, classes):
    coarse = torch.randint(classes, (count, 1, 8, 8), generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse.float(), side)[:, 0].long()


def batched(size, inputs, labels):
    sites = {"site": [f"site {index % 4}" for index in range(size)]}
    return DataLoader(
        [(inputs[at : at + size], labels[at : at + size], sites) for at in range(0, len(inputs), size)], None
    )


def segmenter():
    """Its weights are random, which costs the same.

    Its batch norms have seen data, as a trained one's have.
    """
    net = models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    for part in net.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = None
    with torch.no_grad():
        net(torch.rand(4, 3, 96, 96))
    return net.eval()


def overhead_of_tasks(data):
    images = photographs(data, 64, 256).cpu()
    box = {
        "boxes": torch.tensor([[20.0, 30, 120, 200], [100, 100, 250, 250]]),
        "labels": torch.tensor([1, 2]),
    }
    works = {
        "regression, ResNet-50, 192 at 256 px": (
            models.resnet50(num_classes=1),
            lambda net, x, y: F.mse_loss(net(x)[:, 0], y),
            batched(16, images.repeat(3, 1, 1, 1), torch.rand(192)),
        ),
        "segmentation, DeepLabV3, 21 classes, 48 at 256 px": (
            segmenter(),
            lambda net, x, y: F.cross_entropy(net(x)["out"], y),
            batched(8, images[:48], blocky_masks(48, 256, 21)),
        ),
        "detection, Faster R-CNN, 64 at 256 px": (
            models.detection.fasterrcnn_resnet50_fpn(
                weights_backbone=None, min_size=256, box_score_thresh=0, rpn_post_nms_top_n_test=300
            ),
            lambda net, x, y: net(x),
            batched(4, list(images), [box] * 64),
        ),
    }
    for title, (net, step, batches) in works.items():
        callbacks = [xai.SliceMetrics("site", min_count=2)]
        whole_runs(f"Ledger and slices, {title}", Step(net.eval(), step), batches, callbacks, (0, 1, 1, 0))


def _slices(count, side, classes, sites):
    labels, site = blocky_masks(count, side, classes), np.arange(count) % sites
    predictions = labels.roll(side // 40, 1)

    def peer(size, resamples=0):
        values = []
        for one in range(sites):
            metric = MulticlassJaccardIndex(classes, validate_args=False)
            metrics = [metric, BootStrapper(metric, resamples)] if resamples else [metric]
            for rows, own in product(torch.from_numpy(np.flatnonzero(site == one)).split(size), metrics):
                own.update(predictions[rows], labels[rows])
            value, *_ = (own.compute() for own in metrics)
            values.append(float(value))
        return values

    def error(ours, theirs):
        rows = sorted(ours.to_pylist(), key=lambda row: int(row["slice"].partition("=")[2]))
        return f"error {np.abs([row['miou'] for row in rows] - np.array(theirs)).max():.0e}"

    by = {"site": site.astype(str)}
    ours = {"function": lambda: xai.functional.slice_metrics(predictions, labels, by, task="segmentation")}
    title = f"{sites} slices, {count} masks of {side} px, {classes} classes"
    race(f"Mean IoU, {title}", "torchmetrics, no intervals", by_batch_size(peer, (2, 16)), ours, error, 3)
    resampling = by_batch_size(partial(peer, resamples=50), (16,))
    race(f"Intervals of mean IoU, {title}", "torchmetrics, 50 resamples", resampling, ours, error)


def segmentation_slices(data):
    _slices(200, 128, 5, 4)
    _slices(500, 256, 21, 20)


class Scores(nn.Module):
    """The peer takes only a model that returns one tensor."""

    def __init__(self, net, name):
        super().__init__()
        self.net, self.name = net, name

    def forward(self, images):
        return self.net(images)[self.name]


def _all_targets(title, net, name, task, image, targets, scalars):
    def ours():
        return xai.functional.grad_cam(net, image, targets[0], also=targets[1:], task=task)

    layer = net.get_submodule(*ours().layers)

    def theirs(size):
        parts = (scalars[at : at + size] for at in range(0, len(scalars), size))
        with HiResCAM(Scores(net, name), [layer]) as peer:
            return np.concatenate([peer(image.expand(len(part), -1, -1, -1), part) for part in parts])

    def agreement(ours, theirs):
        maps = torch.cat([ours.values, ours.also[0]])[:, None].cpu()
        maps = F.interpolate(maps, theirs.shape[1:], mode="bilinear").flatten(1)
        pairs = zip(maps, theirs.reshape(len(maps), -1), strict=True)
        return f"correlation {min(np.corrcoef(*pair)[0, 1] for pair in pairs if pair[0].any()):.3f}"

    race(title, "pytorch-grad-cam", by_batch_size(theirs, (1, 4)), {"function": ours}, agreement)


def all_targets(data):
    image, net = photographs(data, 1, 256).to(DEVICE), segmenter().to(DEVICE)
    with torch.no_grad():
        predicted = net(image)["out"][0].argmax(0)
    classes = predicted.flatten().bincount().argsort(descending=True)[:6].tolist()
    scalars = [lambda logits, one=one: logits[one][predicted == one].mean() for one in classes]
    title = "HiResCAM of 6 classes, DeepLabV3 at 256 px"
    _all_targets(title, net, "out", "segmentation", image, classes, scalars)

    net = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval().to(DEVICE)
    pictures = photographs(data, 4, 256)
    image = (torch.cat([torch.cat([*pair], 2) for pair in pictures.split(2)], 1)[None] - 0.45) / 0.225
    with torch.no_grad():
        output = net(image)
    scores, classes = output.logits[0].softmax(1)[:, :-1].max(1)
    boxes, best = box_convert(output.pred_boxes[0], "cxcywh", "xyxy") * 512, scores.topk(4).indices.tolist()
    objects = [torch.cat([boxes[one], classes[one, None]])[None] for one in best]
    scalars = [lambda logits, one=one: logits[one].softmax(0)[classes[one]] for one in best]
    _all_targets("HiResCAM of 4 objects, DETR at 512 px", net, "logits", "detection", image, objects, scalars)


def growth_of_masks(data):
    module = Step(nn.Conv2d(3, 4, 1), lambda net, x, y: F.cross_entropy(net(x), y))
    for count, side in ((200, 256), (2000, 256), (200, 1024)):
        batch = torch.rand(4, 3, side, side), blocky_masks(4, side, 4)
        with tempfile.TemporaryDirectory() as folder:
            trainer, batches = validator(folder, xai.SliceMetrics()), DataLoader([batch] * (count // 4), None)
            peak = timed(lambda run=trainer, own=batches: run.validate(module, own, verbose=False)).megabytes
            stored = sum(path.stat().st_size for path in Path(folder).rglob("*")) / 2**20
        figure(
            f"Recorder and SliceMetrics on {count:,} masks of {side} px",
            f"{peak:.0f} MB at the peak, {stored:.1f} MB on disk",
        )
