"""Multilabel models, signals, volumes, other bands, and sizes that vary."""

import gc

import numpy as np
import pytest
import timm
import torch
from kit import Module, column, evaluate, every_observer, figures, images, network, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, default_collate
from torchvision import transforms
from torchvision.datasets import FakeData
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.render.pictures import picture

NAMES = ["cat", "dog", "bird"]


class OneOutput(nn.Module):
    def __init__(self, net, index):
        super().__init__()
        self.net, self.index = net, index

    def forward(self, inputs):
        return self.net(inputs)[:, self.index]


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
def test_each_label_of_a_multilabel_model_is_a_binary_task(ending):
    pixels, labels = images()[0], (torch.rand(40, 3) < 0.5).float()
    recorder, gate = (
        xai.Recorder(multilabel=["dog", "bird"], class_names=NAMES),
        xai.Gate("recorder/val_dog/count", 40),
    )
    others = [one for one in every_observer() if not isinstance(one, xai.Recorder | xai.SliceMetrics)]
    found = evaluate(nn.Sequential(network(), ending), [(pixels, labels)], recorder, gate, *others)
    assert list(found.ledgers) == ["val_dog", "val_bird"]
    assert (
        column(found.ledgers["val_bird"], "prediction").tolist()
        == (network().eval()(pixels)[:, 2] > 0).tolist()
    )
    binary = xai.Recorder(class_names=["not dog", "dog"])
    expected = evaluate(OneOutput(network(), 1), [(pixels, labels[:, 1])], binary, *others).scalars
    ours = {
        name.replace("val_dog", "val"): value for name, value in found.scalars.items() if "val_dog" in name
    }
    assert figures(ours) == pytest.approx(figures(expected), abs=1e-4, nan_ok=True)


def test_several_labels_without_the_setting_are_refused():
    with pytest.raises(ValueError, match=r"Recorder\(multilabel=True"):
        evaluate(network(), [(images(2)[0], torch.tensor([[1, 1, 0], [0, 0, 0]]))])


@pytest.mark.parametrize("shape", [(1, 9, 14), (7, 12, 8), (2, 50), (1, 6, 8, 10)])
def test_any_bands_and_axes(shape):
    axes = len(shape) - 1
    convolution, pool = getattr(nn, f"Conv{axes}d"), getattr(nn, f"AdaptiveAvgPool{axes}d")
    net = nn.Sequential(convolution(shape[0], 4, 3), nn.ReLU(), pool(1), nn.Flatten(), nn.Linear(4, 3))
    callbacks = [one for one in every_observer() if axes == 2 or not isinstance(one, xai.MapQuality)]
    inputs, labels = torch.rand(6, *shape), torch.arange(6) % 3
    report = evaluate(net, torch.utils.data.DataLoader(list(zip(inputs, labels, strict=True)), 4), *callbacks)
    for name in ("saliency", "grad_cam", "occlusion"):
        rows = report.arrays[f"{name}/val/ids"].astype(int)
        expected = getattr(F, name)(net, inputs, labels).values[rows]
        assert report.arrays[f"{name}/val/maps"] == pytest.approx(expected.numpy(), abs=1e-5)
        assert f"{name}/val/filmstrip" in report.figures


def test_a_signal_is_drawn_as_a_trace_and_a_volume_as_slices():
    ramp = picture(torch.linspace(0, 1, 50)[None], PixelSpace())[..., 0]
    assert (np.diff(ramp.argmax(0)[::10]) < 0).all() and (ramp > 0).mean() < 0.1
    depths = picture(torch.arange(8.0).view(1, 8, 1, 1).expand(1, 8, 4, 4) / 7, PixelSpace())[..., 0]
    assert depths[::103, ::103].ravel() / 255 * 7 == pytest.approx([1, 3, 5, 7], abs=0.1)


def test_sizes_that_vary_by_batch():
    batches = [images(3, seed=seed, size=size) for seed, size in enumerate([(8, 8), (12, 9)])]
    module, run = Module(), trainer(*every_observer())
    for _ in range(2):
        (scalars,) = run.validate(module, torch.utils.data.DataLoader(batches, None), verbose=False)
    assert scalars["saliency/val/drift"] == scalars["occlusion/val/drift"] == pytest.approx(0)
    arrays = xai.load_run(run.log_dir).last().arrays("saliency/val/")
    expected = sum(F.saliency(module, *batch).values.sum() for batch in batches)
    assert sorted(arrays["shapes"].tolist()) == [[8, 8]] * 3 + [[12, 9]] * 3
    assert arrays["maps"].sum() == pytest.approx(float(expected), rel=1e-4)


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
