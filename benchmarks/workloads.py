"""Models and images."""

from functools import cache

import skimage
import timm
import torch
import torchvision
from harness import DEVICE
from PIL import Image
from torch import nn
from torchvision.transforms import v2

NORMALIZE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PRETRAINED = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "Inception v3": "inception_v3.tv_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ViT-Tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
UNTRAINED = {"VGG-11": "vgg11_bn", "DenseNet-121": "densenet121"}


@cache
def model(name):
    torch.manual_seed(0)
    if name in PRETRAINED:
        return timm.create_model(PRETRAINED[name], pretrained=True).eval().to(DEVICE)
    if name in UNTRAINED:
        return torchvision.models.get_model(UNTRAINED[name]).eval().to(DEVICE)
    widths = [(3, 32, 1), (32, 64, 2), (64, 64, 2)]
    blocks = [(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b, stride in widths]
    features = nn.Sequential(*(layer for block in blocks for layer in block))
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval().to(DEVICE)


def photographs(data, count, side):
    """Return pixels in [0, 1]: seeded crops of the folder's photographs, or else of scikit-image's."""
    files = sorted((data / "photos").glob("*.JPEG")) if data else []
    images = [Image.open(file).convert("RGB") for file in files]
    images = images or [
        Image.fromarray(getattr(skimage.data, name)()) for name in ("chelsea", "coffee", "rocket")
    ]
    torch.manual_seed(0)
    crop = v2.Compose([v2.RandomResizedCrop(side, (0.7, 1)), v2.PILToTensor()])
    return torch.stack([crop(images[index % len(images)]) for index in range(count)]).to(DEVICE) / 255


def workload(data, name, count):
    """Return a model, its name with the size, normalised inputs, and its predictions on them as labels."""
    side = 32 if name == "small CNN" else 224
    inputs = v2.Normalize(*NORMALIZE)(photographs(data, count, side))
    with torch.no_grad():
        labels = torch.cat([model(name)(part).argmax(1) for part in inputs.split(8 if side > 32 else 256)])
    return model(name), f"{name}, {count:,} at {side} px", inputs, labels
