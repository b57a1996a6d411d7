"""A small U-Net learns to outline garments, and `default_callbacks()` shows where it fails.

python examples/segmentation.py [--data runs/data] [--log-dir runs/segmentation]
"""

import lightning as L
import torch
import torch.nn.functional as F
from garments import CLASSES, make_scenes, set_up
from torch import nn
from torch.utils.data import DataLoader, default_collate

import lightning_xai as xai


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
    folder, options = set_up("segmentation", __doc__.splitlines()[0])
    callbacks = [
        *xai.default_callbacks(class_names=list(CLASSES), attributes=["surface"]),
        xai.GradCAM(),
        xai.Interventions(
            {"mirrored": lambda pixels: pixels.flip(-1), "blur": xai.Blur(1.5)}, every_n_epochs=5
        ),
        xai.FGSM([2 / 255, 8 / 255], every_n_epochs=5),
    ]
    L.Trainer(max_epochs=10, callbacks=callbacks, **options).fit(
        Outliner(),
        DataLoader(make_scenes(folder, 1600, train=True), 16, shuffle=True, collate_fn=collate),
        DataLoader(make_scenes(folder, 300, train=False), 50, collate_fn=collate),
    )
