import io
import random

import numpy as np
import pytest
import torch
from kit import images, network
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.testing import assert_close
from torchvision.transforms import v2

import lightning_xai as xai
from lightning_xai.functional import interventions


def seen_by_the_model(condition, inputs, **options):
    batches = []

    def model(batch):
        batches.append(batch.clone())
        return batch.flatten(1)[:, :3]

    interventions(model, inputs, [0] * len(inputs), {"c": condition}, **options)
    return torch.cat(batches)[len(inputs) :]


@pytest.fixture
def pixels():
    return images(6, size=(16, 16))[0]


def test_built_in_conditions_equal_their_references(pixels):
    assert_close(seen_by_the_model(xai.Brightness(1.4), pixels), v2.functional.adjust_brightness(pixels, 1.4))
    assert_close(seen_by_the_model(xai.Contrast(1.8), pixels), v2.functional.adjust_contrast(pixels, 1.8))
    blurred = gaussian_filter(pixels.numpy(), 1, axes=(2, 3), mode="mirror", truncate=3)
    assert_close(seen_by_the_model(xai.Blur(1), pixels), torch.tensor(blurred))
    assert_close(seen_by_the_model(xai.Shift(2, -1, "wrap"), pixels), pixels.roll((2, -1), (2, 3)))
    assert_close(
        seen_by_the_model(xai.Shift(2), pixels), torch.cat([pixels[:, :, [0, 0]], pixels[:, :, :-2]], 2)
    )
    grey = torch.full_like(pixels, 0.5)
    assert (seen_by_the_model(xai.Noise(0.05), grey) - grey).std() == pytest.approx(0.05, rel=0.05)


def test_jpeg_equals_pillow(pixels):
    encoded = io.BytesIO()
    Image.fromarray((pixels[0] * 255).round().byte().permute(1, 2, 0).numpy()).save(
        encoded, "JPEG", quality=30
    )
    expected = torch.tensor(np.array(Image.open(encoded))).permute(2, 0, 1) / 255
    assert_close(seen_by_the_model(xai.JPEG(30), pixels)[0], expected, atol=3 / 255, rtol=0)


def test_regions_are_covered_or_kept(pixels):
    masks = torch.rand(6, 1, 16, 16) > 0.5
    options = {"regions": {"object": masks}, "batch_size": 4}
    assert_close(seen_by_the_model(xai.Cover("object", 1.0), pixels, **options), pixels.masked_fill(masks, 1))
    assert_close(seen_by_the_model(xai.ReplaceBackground("object"), pixels, **options), pixels * masks)


def test_conditions_work_in_pixel_units(pixels):
    normalise = v2.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
    options = {"normalize": (normalise.mean, normalise.std)}
    assert_close(seen_by_the_model(lambda x: 1 - x, normalise(pixels), **options), normalise(1 - pixels))
    assert torch.equal(seen_by_the_model(lambda x: x, normalise(pixels), **options), normalise(pixels))
    with pytest.raises(ValueError, match="normalize="):
        seen_by_the_model(xai.Blur(), normalise(pixels))


@pytest.mark.parametrize(
    "condition",
    [
        xai.Noise(),
        v2.ColorJitter(0.5),
        lambda x: x * float(np.random.rand()),
        lambda x: x * random.random(),
    ],
)
def test_random_conditions_depend_on_the_id_and_the_seed_alone(condition, pixels):
    ids = list("abcdef")
    first = seen_by_the_model(condition, pixels, ids=ids)
    assert_close(seen_by_the_model(condition, pixels.flip(0), ids=ids[::-1], batch_size=5).flip(0), first)
    assert not torch.equal(seen_by_the_model(condition, pixels, ids=ids, seed=1), first)
    assert len((first / pixels).nanmean((1, 2, 3)).unique()) == 6


def test_a_condition_may_mix_samples(pixels):
    mixed = seen_by_the_model(lambda x: x[torch.randperm(len(x))], pixels)
    assert not torch.equal(mixed, pixels)
    assert_close(mixed.sum(0), pixels.sum(0))


def test_a_condition_may_ask_for_attributes(pixels):
    def dim_the_left(pixels, attributes):
        return pixels * (attributes["gain"] * torch.tensor(attributes["camera"] == "left")).view(-1, 1, 1, 1)

    attributes = {"camera": ["left", "right"] * 3, "gain": np.arange(6) / 8}
    expected = pixels * torch.tensor([0, 0, 2 / 8, 0, 4 / 8, 0]).view(-1, 1, 1, 1)
    assert_close(seen_by_the_model(dim_the_left, pixels, attributes=attributes, batch_size=4), expected)


def test_effects_equal_a_direct_computation():
    net, (pixels, labels) = network().eval(), images(60)
    effect = interventions(net, pixels, labels, {"dark": xai.Brightness(0.9)})["dark"]
    before, after = net(pixels).softmax(1), net(pixels * 0.9).softmax(1)
    right = [side.argmax(1) == labels for side in (before, after)]
    assert effect.accuracy == pytest.approx(right[1].double().mean())
    assert 0 < effect.flip_rate == pytest.approx((before.argmax(1) != after.argmax(1)).double().mean())
    assert effect.score_change == pytest.approx((after - before)[range(60), labels].mean().item(), abs=1e-6)
    assert effect.paired.only_a == (right[0] & ~right[1]).sum()


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (lambda x, y: x, "needs an argument 'y'"),
        (xai.Blur, "a function or an object"),
        (lambda x: None, "must return the changed batch"),
        (xai.Cover("sky"), "not one of the named `regions`"),
    ],
)
def test_mistakes_are_named(condition, message, pixels):
    with pytest.raises((TypeError, ValueError), match=message):
        seen_by_the_model(condition, pixels)
