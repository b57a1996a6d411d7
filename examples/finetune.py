"""Fine-tune a pretrained ResNet-18 on Fashion-MNIST or on your own images, and watch what it learns.

    python examples/finetune.py                      # downloads Fashion-MNIST
    python examples/finetune.py --fashion-mnist DIR  # a folder that has its train-*.gz files
    python examples/finetune.py --images DIR         # a folder with a subfolder of images per class

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, MIT licence).
"""

import argparse
import gzip
from pathlib import Path

import lightning as L
import numpy as np
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import FashionMNIST, ImageFolder
from torchvision.transforms import v2

import lightning_xai as xai

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def fashion_mnist(folder, count, transform):
    if folder is None:
        data = FashionMNIST("runs/data", download=True)
        images, labels = data.data, data.targets
    else:
        images, labels = (
            torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=start))
            for name, start in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
        )
    colour = images.view(-1, 1, 28, 28)[:count].expand(-1, 3, -1, -1)
    return TensorDataset(transform(colour), labels[:count].long()), FashionMNIST.classes


class Classifier(L.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--fashion-mnist", type=Path)
    parser.add_argument("--count", type=int, default=1500, help="use at most so many images")
    parser.add_argument("--size", type=int, default=96, help="their side, in pixels")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--log-dir", default="runs/finetune")
    arguments = parser.parse_args()

    L.seed_everything(0)
    steps = [v2.ToImage(), v2.Resize(arguments.size), v2.CenterCrop(arguments.size)]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    if arguments.images:
        data = ImageFolder(arguments.images, transform)
        names = data.classes
    else:
        data, names = fashion_mnist(arguments.fashion_mnist, arguments.count, transform)
    order = torch.randperm(len(data))[: arguments.count].tolist()
    validation, training = Subset(data, order[: len(order) // 5]), Subset(data, order[len(order) // 5 :])

    conditions = {"blur": xai.Blur(2), "dark": xai.Brightness(0.5), "noise": xai.Noise(0.05)}
    trainer = L.Trainer(
        max_epochs=arguments.epochs,
        devices=1,
        logger=TensorBoardLogger(arguments.log_dir, "", default_hp_metric=False),
        callbacks=[
            xai.Recorder(class_names=names, normalize=(MEAN, STD), probes=10),
            xai.SliceMetrics(),
            xai.PairedErrors(),
            xai.Interventions(conditions | {"mirror": v2.RandomHorizontalFlip(1)}),
            xai.Saliency(),
            xai.GradCAM(),
            xai.Occlusion(),
            xai.FGSM(epsilons=[0.5 / 255, 2 / 255]),
        ],
    )
    trainer.fit(Classifier(len(names)), DataLoader(training, 32, shuffle=True), DataLoader(validation, 64))
    scalars = xai.load_run(trainer.log_dir).last().scalars
    for name in (
        "recorder/val/accuracy",
        "slices/val/worst_accuracy",
        "interventions/val/worst_accuracy",
        "fgsm/val/accuracy",
    ):
        print(f"{name:35}{scalars[name]:7.1%}")
    print(f"To see more:  tensorboard --logdir {arguments.log_dir}")
