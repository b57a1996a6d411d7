"""The plain functions refuse, or read rightly, the inputs that would otherwise give a wrong figure."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import jaccard_score
from torch import nn

from lightning_xai import functional

SITES = ["north"] * 5 + ["south"] * 6


def masks(classes):
    """Return predictions and labels, which agree less from one sample to the next."""
    labels, noise = torch.randint(classes, (2, 11, 7, 9))
    return labels.where(torch.rand(11, 7, 9) > torch.linspace(0.1, 0.9, 11).view(-1, 1, 1), noise), labels


def miou_by_site(predicted, labels):
    table = functional.slice_metrics(predicted, labels, {"site": SITES}, task="segmentation", min_count=1)
    by_count = dict(zip(table["count"].to_pylist(), table["miou"].to_pylist(), strict=True))
    return [by_count[5], by_count[6]]


def by_sklearn(predicted, labels):
    parts = [(labels[rows], predicted[rows]) for rows in (slice(5), slice(5, None))]
    return pytest.approx(
        [jaccard_score(true[true >= 0], own[true >= 0], average="macro") for true, own in parts]
    )


@pytest.mark.parametrize("side", ["labels", "predictions"])
def test_a_mask_of_0_and_255_is_refused_until_it_is_compared_with_0(side):
    plain = dict(zip(("predictions", "labels"), masks(2), strict=True))
    saved = (255 * plain[side]).to(torch.uint8)
    with pytest.raises(ValueError, match=rf"`{side}` have the value 255.*foreground.*`{side} > 0`"):
        miou_by_site(*(plain | {side: saved}).values())
    assert miou_by_site(*(plain | {side: saved > 0}).values()) == by_sklearn(*plain.values())


def test_a_border_of_255_is_refused_until_it_is_marked_as_ignored():
    predicted, labels = masks(3)
    labels[:, :, :2] = 255
    with pytest.raises(ValueError, match=r"value 255.*leave out, set those labels to -100"):
        miou_by_site(predicted, labels)
    labels[labels == 255] = -100
    assert miou_by_site(predicted, labels) == by_sklearn(predicted, labels)


@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("dtype", [torch.long, torch.bool, torch.float32])
def test_one_hot_masks_are_read_as_their_classes(axis, dtype):
    plain = masks(5)
    assert miou_by_site(*(F.one_hot(own).movedim(3, axis).to(dtype) for own in plain)) == by_sklearn(*plain)


def test_one_hot_labels_beside_flags_that_overlap_need_the_argmax_of_both():
    labels = F.one_hot(masks(3)[1]).movedim(3, 1)
    flags = (labels + torch.randn(labels.shape) > 0.5).long()
    with pytest.raises(ValueError, match=r"one-hot along axis 1, but `predictions` are not.*argmax of both"):
        miou_by_site(flags, labels)
    assert miou_by_site(flags.argmax(1), labels.argmax(1)) == by_sklearn(flags.argmax(1), labels.argmax(1))


@pytest.mark.parametrize("attack", [functional.fgsm, functional.pgd, functional.strong_attack])
def test_an_attack_refuses_a_random_model_until_its_noise_is_fixed(attack):
    x, linear, epsilon = 0.25 + torch.rand(45, 2, 3, 3) / 2, nn.Linear(18, 2), 0.02
    draws = 0.1 * torch.randn(4, 1, 2, 3, 3)

    def scores(x):
        return linear(x.flatten(1) - 0.5)

    def averaged(x):
        return torch.stack([scores(x + draw) for draw in draws]).mean(0)

    linear.bias.data -= averaged(x).mean(0).detach()
    labels = averaged(x).argmax(1)
    with pytest.raises(ValueError, match=r"other outputs when it is asked again.*fixed draws"):
        attack(lambda x: scores(x + 0.1 * torch.randn_like(x)), x, labels, epsilon)
    # A linear model's margin can fall by epsilon times the L1 norm of its weights, and no further.
    holds = averaged(x).diff(dim=1)[:, 0].abs() > epsilon * linear.weight.diff(dim=0).abs().sum()
    assert 5 < holds.sum() < 40
    assert attack(averaged, x, labels, epsilon).correct[0].tolist() == holds.tolist()
