"""Pretrained models and real photographs. A test that needs a model skips where the hub is out of reach."""

import pytest
import skimage
import timm
import torch
import torch.nn.functional as F
from torchvision.transforms import Normalize

TABBY = 281


def load(name):
    """Return a timm model, and the function that normalises pixels for it."""
    try:
        model = timm.create_model(name, pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    return model, Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def photograph(name, side=224):
    pixels = torch.tensor(
        skimage.color.gray2rgb(image) if (image := getattr(skimage.data, name)()).ndim == 2 else image
    )
    return F.interpolate(pixels.permute(2, 0, 1)[None] / 255, (side, side), mode="area")


def cat_on_a_wall():
    """Return two pictures with the cat in another quarter each, and the masks of those quarters."""
    pixels, masks = photograph("brick").repeat(2, 1, 1, 1), torch.zeros(2, 224, 224, dtype=torch.bool)
    masks[0, :112, 112:] = masks[1, 112:, :112] = True
    return torch.where(masks[:, None], photograph("chelsea", 112).repeat(1, 1, 2, 2), pixels), masks
