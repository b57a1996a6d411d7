"""A small world for each task: data with a planted weak slice, and a model that is right by construction.

An object is a bright square in one channel, which is its class. At the site "fog" the images are dim.
"""

import lightning as L
import torch
import torch.nn.functional as F
from kit import OBSERVERS, make
from torch import nn
from torch.utils.data import DataLoader

import lightning_xai as xai

SIDE = 24


def scenes(count=48, seed=0, fog=False, side=SIDE):
    """Return images, their masks, and their boxes. Each has two squares, on either half."""
    generator = torch.Generator().manual_seed(seed)
    images = 0.2 * torch.rand(count, 3, side, side, generator=generator)
    masks, objects = torch.zeros(count, side, side, dtype=torch.long), []
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        boxes, classes = [], [1 + index % 2, 2 - index % 2]
        for half, label in enumerate(classes):
            size, down, across = (
                int(torch.randint(*ends, (), generator=generator)) for ends in ((5, 9), (1, side - 9), (1, 3))
            )
            across += half * side // 2
            image[label, down : down + size, across : across + size] += (
                0.15 if fog and index % 4 == 0 else 0.7
            )
            mask[down : down + size, across : across + size] = label
            boxes.append([across, down, across + size, down + size])
        objects.append({"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(classes)})
    return images, masks, objects


def sites(count):
    return ["fog" if index % 4 == 0 else "sun" for index in range(count)]


def segmenter():
    net = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 3, 1))
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.copy_(0.002 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))
        net[0].weight[[1, 2], [1, 2], 1, 1] = 1
        net[2].weight[[1, 2], [1, 2]] = 30
        net[2].bias[0] = 13
    return net


class Regressor(nn.Module):
    """Gives the area of the green square, less 50, so that most answers are negative."""

    def __init__(self):
        super().__init__()
        self.body = segmenter()

    def forward(self, images):
        return self.body(images).softmax(1)[:, 1].sum((1, 2))[:, None] - 50


class Detector(nn.Module):
    """Returns torchvision's dicts: a box around the pixels of each class, scored by how sure these are."""

    def __init__(self):
        super().__init__()
        self.body = segmenter()

    def forward(self, images, targets=None):
        found = []
        each = self.body(images) if torch.is_tensor(images) else [self.body(one[None])[0] for one in images]
        for logits in each:
            margins = (logits[1:] - logits[0]) / 4
            inside = margins.detach() > 0
            spans = [
                (flags.float().argmax(1), flags.shape[1] - flags.flip(1).float().argmax(1))
                for flags in (inside.any(1), inside.any(2))
            ]
            boxes = torch.stack([spans[0][0], spans[1][0], spans[0][1], spans[1][1]], 1).float()
            scores = ((margins * inside).sum((1, 2)) / inside.sum((1, 2)).clamp_min(1)).sigmoid()
            scores = scores * inside.flatten(1).any(1)
            found.append(
                {"boxes": boxes, "labels": torch.arange(1, 3, device=logits.device), "scores": scores}
            )
        return found


NETWORKS = {"regression": Regressor, "segmentation": segmenter, "detection": Detector}
HEADLINES = {"regression": "mae", "segmentation": "miou", "detection": "map_50"}


def labels_of(task, masks, objects):
    return {"regression": (masks == 1).sum((1, 2)) - 50.0, "segmentation": masks, "detection": objects}[task]


def _collate(samples):
    images, labels, places = zip(*samples, strict=True)
    return (
        torch.stack(images),
        list(labels) if isinstance(labels[0], dict) else torch.stack(labels),
        {"site": list(places)},
    )


def batches(images, labels, batch_size=8, **options):
    return DataLoader(
        list(zip(images, labels, sites(len(images)), strict=True)), batch_size, collate_fn=_collate, **options
    )


def data(task, count=24, batch_size=8, seed=0, fog=True, **options):
    images, masks, objects = scenes(count, seed, fog)
    return batches(images, labels_of(task, masks, objects), batch_size, **options)


def observers(task):
    own = [
        make(kind)
        for kind in OBSERVERS
        if kind not in (xai.Recorder, xai.SliceMetrics) and task in (kind.tasks or [task])
    ]
    return [xai.Recorder(attributes=["site"], probes=3), xai.SliceMetrics(min_count=2), *own]


class World(L.LightningModule):
    def __init__(self, task, net=None):
        super().__init__()
        self.task, self.net = task, NETWORKS[task]() if net is None else net

    def forward(self, images):
        return self.net(images)

    def loss(self, batch):
        outputs = self(batch[0])
        if self.task == "detection":
            return -sum(one["scores"].sum() for one in outputs)
        return (
            F.mse_loss(outputs[:, 0], batch[1])
            if self.task == "regression"
            else F.cross_entropy(outputs, batch[1])
        )

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=1, sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)
