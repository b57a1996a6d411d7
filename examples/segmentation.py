"""A small U-Net learns to outline garments, and `default_callbacks()` shows where it fails.

python examples/segmentation.py [--data runs/data] [--log-dir runs/segmentation]
"""

import lightning as L
import torch
import torch.nn.functional as F
from garments import CLASSES, fit
from torch import nn
from torch.utils.data import default_collate


def block(before, after, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU())


class Outliner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.fine = block(3, 16, 2)
        self.coarse = nn.Sequential(block(16, 32, 2), block(32, 48, 2), block(48, 48), block(48, 48))
        self.head = nn.Sequential(nn.Conv2d(64, 24, 1), nn.ReLU(), nn.Conv2d(24, len(CLASSES), 3, padding=1))

    def forward(self, images):
        fine = self.fine(images)
        coarse = F.interpolate(self.coarse(fine), fine.shape[2:], mode="bilinear")
        return F.interpolate(self.head(torch.cat([fine, coarse], 1)), images.shape[2:], mode="bilinear")

    def training_step(self, batch):
        return F.cross_entropy(self(batch["image"]), batch["mask"])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=len(batch["mask"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def collate(scenes):
    return default_collate([{name: one[name] for name in ("image", "mask", "surface")} for one in scenes])


if __name__ == "__main__":
    fit(Outliner, collate, "segmentation", __doc__.splitlines()[0])
