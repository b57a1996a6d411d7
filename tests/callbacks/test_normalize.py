"""Reading `normalize` from the transform of a dataset."""

import gc

import numpy as np
import pytest
import timm
import torch
from kit import Module, evaluate, network
from torch.utils.data import DataLoader, Dataset, Subset, default_collate
from torchvision import transforms
from torchvision.datasets import FakeData
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import lightning_xai as xai

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRANSFORMS = {
    "plain": transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)]),
    "v2": v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD), v2.ToPureTensor()]
    ),
    "timm": timm.data.create_transform(8),
    "weights": ResNet18_Weights.DEFAULT.transforms(crop_size=8, resize_size=8),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_normalize_is_read_from_the_transform(name):
    data = DataLoader(Subset(FakeData(30, (3, 8, 8), 3, TRANSFORMS[name]), range(24)), 8)
    found, expected = (
        evaluate(network(), data, xai.Recorder(normalize=given), xai.FGSM([0.01], examples=1)).arrays
        for given in (None, (MEAN, STD))
    )
    assert found["fgsm/val/adversarial/0"] == pytest.approx(expected["fgsm/val/adversarial/0"], abs=1e-5)


@pytest.mark.parametrize("where", ["transform", "collate"])
def test_normalize_is_not_guessed_where_more_is_done_to_the_pixels(where):
    def halved(pixels):
        return pixels / 2

    def doubled(samples):
        pixels, labels = default_collate(samples)
        return 2 * pixels, labels

    transform = transforms.Compose([TRANSFORMS["plain"], *[halved] * (where == "transform")])
    data = DataLoader(
        FakeData(8, (3, 8, 8), 3, transform), 8, collate_fn=doubled if where == "collate" else None
    )
    with pytest.raises(ValueError, match="normalize="):
        evaluate(network(), data, xai.FGSM())


class Photos(Dataset):
    """Has one transform, and may apply another."""

    def __init__(self, transform, applied=None, darkest=0):
        self.transform, self.applied, self.random = transform, applied, np.random.default_rng(0)
        self.pixels = self.random.integers(darkest, 256, (8, 8, 8, 3), np.uint8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.last = self.random.random()
        return (self.applied or self.transform)(self.pixels[index]), index % 3


HALVES = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])


def pixels_seen(data, model=None, **options):
    seen = []
    condition = xai.Interventions({"same": lambda pixels: seen.append(pixels) or pixels})
    evaluate(model or network(), DataLoader(data, 8), xai.Recorder(**options), condition)
    return (255 * seen[-1].permute(0, 2, 3, 1)).numpy()


def test_a_transform_that_is_not_applied_is_not_believed():
    with pytest.raises(ValueError, match="normalize="):
        pixels_seen(Photos(TRANSFORMS["plain"], applied=HALVES))


def test_a_transform_may_be_a_property():
    class Guarded(Photos):
        transform = property(lambda self: self.own, lambda self, value: setattr(self, "own", value))

    assert pixels_seen(data := Guarded(HALVES)) == pytest.approx(data.pixels, abs=0.01)


def test_a_dataset_that_closes_its_files_is_not_copied():
    class Closing(Photos):
        def __del__(self):
            self.pixels[:] = 0

    data = Closing(HALVES)
    evaluate(network(), DataLoader(data, 8))
    gc.collect()
    assert data.pixels.any()


def test_bright_images_are_normalised_although_they_lie_within_the_bounds():
    data = Photos(HALVES, darkest=128)
    assert pixels_seen(data) == pytest.approx(data.pixels, abs=0.01)


def test_a_hook_may_undo_the_normalisation():
    class Undoing(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] / 2 + 0.5, batch[1]

    assert pixels_seen(data := Photos(HALVES), Undoing()) == pytest.approx(data.pixels, abs=0.01)


@pytest.mark.parametrize("given", [{"bounds": None}, {"bounds": (-1, 1)}, {"normalize": (0, 1)}])
def test_the_users_own_units_stand(given):
    data = Photos(HALVES, darkest=128)
    assert pixels_seen(data, **given) == pytest.approx(2.0 * data.pixels - 255, abs=0.01)


def test_reading_the_normalisation_leaves_the_dataset_as_it_would_be():
    read, given = Photos(HALVES), Photos(HALVES)
    pixels_seen(read), pixels_seen(given, normalize=(0.5, 0.5))
    assert read.last == given.last and read.random.random() == given.random.random()
    assert not HALVES.transforms[-1]._forward_hooks
