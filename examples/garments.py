"""Scenes for the examples of segmentation and detection: Fashion-MNIST's garments on photographed surfaces.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (2017), under the MIT licence. The surfaces are scikit-image's.
"""

import argparse
import logging
import warnings

import lightning as L
import skimage
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from torchvision.datasets import FashionMNIST

import lightning_xai as xai

SIDE = 64
CLASSES = {"background": None, "T-shirt": 0, "shirt": 6, "trousers": 1, "sneaker": 7, "bag": 8}


def make_scenes(folder, count, train):
    """Return a dict per scene. Training never sees bricks."""
    garments, random = FashionMNIST(folder, train, download=True), torch.Generator().manual_seed(int(train))
    surfaces = ["grass", "gravel"] if train else ["grass", "gravel", "grass", "gravel", "brick"]
    photographs = {name: torch.tensor(getattr(skimage.data, name)()) / 255 for name in surfaces}
    pools = [garments.data[garments.targets == kind] for kind in list(CLASSES.values())[1:]]

    def below(end):
        return int(torch.randint(end, (), generator=random))

    scenes = []
    for index in range(count):
        surface, top, left = surfaces[index % len(surfaces)], below(448), below(448)
        image = photographs[surface][top : top + SIDE, left : left + SIDE] * (
            0.9 if surface == "brick" else 0.35
        )
        mask, boxes, labels = torch.zeros(SIDE, SIDE, dtype=torch.long), [], []
        for corner in torch.randperm(4, generator=random)[: 1 + below(3)].tolist():
            label, size = 1 + below(len(pools)), (10, 18, 24, 30)[below(4)]
            garment = F.interpolate(pools[label - 1][below(1000)][None, None] / 255, size, mode="area")[0, 0]
            top, left = (32 * half + below(33 - size) for half in divmod(corner, 2))
            place, inside = (slice(top, top + size), slice(left, left + size)), garment > 0.08
            image[place], mask[place] = image[place].where(~inside, 0.4 + 0.6 * garment), label * inside
            rows, columns = inside.nonzero().T
            boxes.append(
                [left + columns.min(), top + rows.min(), left + columns.max() + 1, top + rows.max() + 1]
            )
            labels.append(label)
        objects = {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}
        scenes.append(
            {"image": image[None].expand(3, -1, -1), "mask": mask, "objects": objects, "surface": surface}
        )
    return scenes


def fit(make_module, collate, name, description):
    """Train a module on the scenes. The same callbacks serve either task."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", default="runs/data", help="where Fashion-MNIST is, or is downloaded to")
    parser.add_argument("--log-dir", default=f"runs/{name}")
    arguments = parser.parse_args()
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    L.seed_everything(0, verbose=False)
    logger = TensorBoardLogger(arguments.log_dir, "", default_hp_metric=False)
    callbacks = [
        *xai.default_callbacks(class_names=list(CLASSES), attributes=["surface"]),
        xai.GradCAM(),
        xai.Interventions(
            {"mirrored": lambda pixels: pixels.flip(-1), "blur": xai.Blur(1.5)}, every_n_epochs=5
        ),
        xai.FGSM([2 / 255, 8 / 255], every_n_epochs=5),
    ]
    quiet = {"enable_model_summary": False, "enable_progress_bar": False}
    L.Trainer(max_epochs=10, callbacks=callbacks, logger=logger, devices=1, **quiet).fit(
        make_module(),
        DataLoader(make_scenes(arguments.data, 1600, train=True), 16, shuffle=True, collate_fn=collate),
        DataLoader(make_scenes(arguments.data, 300, train=False), 50, collate_fn=collate),
    )
