"""Two digit classifiers with fine accuracy. One of them cheats, and the callbacks show which.

Each image has a coloured mark in its corner. For the first model the colour gives the label away; for the
second it is random. Both are trained alike, and the same gate fails the first and passes the second.

    python examples/shortcut.py [--log-dir runs/shortcut]
"""

import argparse
import colorsys
import logging
import sys
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import lightning_xai as xai

HUES = torch.tensor([colorsys.hsv_to_rgb(step / 10, 1, 1) for step in range(10)])
STRENGTH, TRAINING_IMAGES = 0.4, 1297


def paint_mark(images, hue, strength=STRENGTH):
    images[:, :, 1:7, 1:7] = strength * HUES.to(images)[hue][:, :, None, None]
    return images


def make_data(correlation, seed, noise=0.3, strength=STRENGTH):
    """Return training and validation sets in which the mark has the label's hue with that probability."""
    random = torch.Generator().manual_seed(seed)
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=random)
    small, labels = torch.tensor(digits.images).float()[order, None] / 16, torch.tensor(digits.target)[order]
    images = F.interpolate(small, 24, mode="bilinear")
    images = (images + noise * torch.randn(images.shape, generator=random)).clamp(0, 1)
    images = F.pad(images, (8, 0, 8, 0)).repeat(1, 3, 1, 1)
    honest = torch.rand(len(labels), generator=random) < correlation
    hue = torch.where(honest, labels, torch.randint(10, labels.shape, generator=random))
    columns = {"image": paint_mark(images, hue, strength), "label": labels, "ink": small.mean((1, 2, 3))}
    parts = slice(TRAINING_IMAGES), slice(TRAINING_IMAGES, None)
    return [StackDataset(**{name: values[part] for name, values in columns.items()}) for part in parts]


class DigitClassifier(L.LightningModule):
    """An ordinary LightningModule, which knows nothing of the callbacks."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU()),
        )
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.features(images).amax((2, 3)))

    def training_step(self, batch):
        return F.cross_entropy(self(batch["image"]), batch["label"])

    def validation_step(self, batch):
        logits = self(batch["image"])
        self.log("accuracy", (logits.argmax(1) == batch["label"]).float().mean(), batch_size=len(logits))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def swap_mark(pixels, labels):
    """Give the mark another class's hue. The digit, and so the label, stays."""
    return paint_mark(pixels, (labels + 5) % 10)


def make_callbacks():
    return [
        xai.Recorder(attributes=["ink"], regions={"mark": (0, 0, 8, 8)}, probes=40),
        xai.SliceMetrics(by=["label", {"ink": 3}], every_n_epochs=3),
        xai.PairedErrors(every_n_epochs=3),
        xai.Interventions({"swap_mark": swap_mark, "cover_mark": xai.Cover("mark"), "jpeg": xai.JPEG(75)}),
        xai.Saliency(),
        xai.GradCAM(),
        xai.Occlusion(every_n_epochs=3),
        xai.FGSM(epsilons=[2 / 255, 8 / 255], every_n_epochs=3),
        xai.Gate("interventions/val/swap_mark/accuracy_drop", max=0.1),
    ]


def train(name, correlation, log_dir, seed):
    L.seed_everything(seed, verbose=False)
    training, validation = make_data(correlation, seed)
    trainer = L.Trainer(
        max_epochs=12,
        devices=1,
        callbacks=make_callbacks(),
        logger=TensorBoardLogger(log_dir, name, default_hp_metric=False),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(DigitClassifier(), DataLoader(training, 32, shuffle=True), DataLoader(validation, 250))
        verdict = "The gate passed."
    except xai.GateFailed as failure:  # left uncaught, it ends the process with a non-zero exit code
        verdict = f"The gate FAILED: {failure.verdicts[0].reason}"
    scalars = xai.load_run(trainer.log_dir).last().scalars
    print(
        f"{name}\n"
        f"  validation accuracy     {scalars['recorder/val/accuracy']:6.1%}\n"
        f"  with the mark swapped   {scalars['interventions/val/swap_mark/accuracy']:6.1%}\n"
        f"  saliency on the mark    {scalars['saliency/val/region/mark']:6.1%}  (6% of the image)\n"
        f"  {verdict}\n",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log-dir", default="runs/shortcut")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    train("shortcut", 1.0, arguments.log_dir, arguments.seed)
    train("control", 0.0, arguments.log_dir, arguments.seed)
    print(f"To see why:  {Path(sys.executable).with_name('tensorboard')} --logdir {arguments.log_dir}")
