"""Two real runs with awkward names, for the tests of the tab and the commands."""

import torch
from kit import Module, images, loader, network, trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, StackDataset

import lightning_xai as xai

HOSTILE = "<img src=x onerror=document.title='hacked'></script>"
CLASSES = [HOSTILE, "=1+1", "猫"]


def make_run(folder, name, seed=0, epochs=3):
    torch.manual_seed(seed)
    pixels, labels = images(90)
    site = ["left" if index % 3 else "@right" for index in range(90)]
    data = StackDataset(image=pixels, label=labels, site=site, name=[f"{index:03d}" for index in range(90)])
    callbacks = [
        xai.Recorder(ids="name", class_names=CLASSES, regions={"top": (0, 0, 4, 8)}, probes=6),
        xai.SliceMetrics(["label", "site"]),
        xai.Interventions({"dark": xai.Brightness(0.5), "a/b": xai.Blur()}),
        xai.Saliency(),
        xai.Anchors(xai.ImageMasker("grid", 0, count=4)),
        xai.FGSM([1 / 255]),
        xai.Gate("recorder/val/count", min=90),
    ]
    run = trainer(*callbacks, max_epochs=epochs, logger=TensorBoardLogger(folder, "", version=name))
    run.fit(Module(network(seed=seed)), loader(seed=1), DataLoader(data, 32))
    return xai.load_run(run.log_dir)
