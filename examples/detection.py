"""A small FCOS of torchvision learns to find garments, and `default_callbacks()` shows what its errors cost.

python examples/detection.py [--data runs/data] [--log-dir runs/detection]
"""

import lightning as L
import torch
from garments import CLASSES, SIDE, fit
from segmentation import block
from torch import nn
from torchvision.models.detection import fcos
from torchvision.models.detection.anchor_utils import AnchorGenerator


class Finder(L.LightningModule):
    def __init__(self):
        super().__init__()
        backbone = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 64, 2), block(64, 64))
        backbone.out_channels, anchors = 64, AnchorGenerator(((8,),), ((1.0,),))
        head = fcos.FCOSHead(64, 1, len(CLASSES), num_convs=1)
        self.detector = fcos.FCOS(backbone, len(CLASSES), SIDE, SIDE, anchor_generator=anchors, head=head)

    def training_step(self, batch):
        return sum(self.detector(batch["images"], batch["objects"]).values())

    def validation_step(self, batch):
        return self.detector(batch["images"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-3)


def collate(scenes):
    names = {"images": "image", "objects": "objects", "surface": "surface"}
    return {name: [one[key] for one in scenes] for name, key in names.items()}


if __name__ == "__main__":
    fit(Finder, collate, "detection", __doc__.splitlines()[0])
