"""Maps, attacks and conditions on each task, against Captum and against known answers."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2 as T
from captum import attr
from kit import evaluate
from torch import nn
from worlds import HEADLINES, NETWORKS, World, data, labels_of, scenes

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.functional.perturbation.perturbing import ConditionBatch, moved_labels
from lightning_xai.model.isolation import private_randomness
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.tasks.wrapping import task_named

each_task = pytest.mark.parametrize("task", HEADLINES)


def by_hand(task, net, mask, objects):
    """Return the target of the green square, and the same scalar as a function."""
    if task == "regression":
        return 0, lambda images: net(images)[:, 0]
    if task == "segmentation":
        return torch.where(mask == 1, 1, -1)[None], lambda images: (net(images)[:, 1] * (mask == 1)).sum(
            (1, 2)
        )
    box = objects["boxes"][objects["labels"] == 1][0]
    return torch.cat([box, torch.ones(1)]), lambda images: torch.stack(
        [one["scores"][0] for one in net(images)]
    )


@each_task
def test_maps_equal_captums_and_find_the_object(task):
    net, (images, masks, objects) = NETWORKS[task]().eval(), scenes(1)
    target, scalar = by_hand(task, net, masks[0], objects[0])
    layer = net.get_submodule("1" if task == "segmentation" else "body.1")
    options = {"target": target, "task": task}
    pairs = [
        (
            F.saliency(net, images, **options),
            attr.Saliency(scalar).attribute(images.clone().requires_grad_()).amax(1),
        ),
        (
            F.occlusion(net, images, window=2, stride=2, **options),
            attr.Occlusion(scalar).attribute(images, (3, 2, 2), (3, 2, 2))[:, 0],
        ),
    ]
    if task != "detection":  # on the way from black, the object is not there to be found
        pairs += [
            (
                F.integrated_gradients(net, images, **options),
                attr.IntegratedGradients(scalar).attribute(images).sum(1),
            )
        ]
    if task == "segmentation":
        pairs += [
            (
                F.grad_cam(net, images, **options),
                attr.LayerGradientXActivation(scalar, layer).attribute(images).sum(1).relu(),
            )
        ]
    for ours, theirs in pairs:
        torch.testing.assert_close(
            ours.values, theirs.detach().float(), atol=2e-4 * float(theirs.abs().max()), rtol=1e-3
        )
    grid = xai.ImageMasker("grid", 0, count=16)
    for found in (
        pairs[1][0],
        F.lime(net, images, grid, num_samples=200, **options),
        F.grad_cam(net, images, variant="hires_cam", **options),
    ):
        near = nn.functional.max_pool2d((masks == 1).float(), 9, 1, 4)[0]
        assert near.flatten()[found.values[0].argmax()] == 1


def test_grad_cam_of_several_targets_equals_that_of_each():
    net, images = NETWORKS["segmentation"](), scenes(3)[0]
    together = F.grad_cam(net, images, 0, also=[1, 2], task="segmentation")
    each = torch.stack([F.grad_cam(net, images, label, task="segmentation").values for label in range(3)], 1)
    torch.testing.assert_close(torch.cat([together.values[:, None], together.also], 1), each)


def test_a_negative_output_does_not_flip_the_sign():
    rows = np.random.default_rng(0).normal(size=(500, 3))
    price = lambda table: -200 + 30 * table[:, 0] - 10 * table[:, 1]  # noqa: E731
    row, masker = np.array([[2.0, 2, 0]]), xai.TabularMasker(rows)
    weights = F.lime(price, row, masker, task="regression").weights[0]
    assert weights.tolist() == pytest.approx([50, -17, 0], abs=4)
    (anchor,) = F.anchors(
        lambda table: 50.0 * (table[:, 0] > 0) + table[:, 1], row, masker, task="regression", tolerance=10
    )
    assert anchor.found and anchor.parts == (0,) and str(anchor).endswith("THEN 52 ± 10")
    with pytest.raises(ValueError, match="needs a `tolerance`"):
        F.anchors(price, row, masker, task="regression")


@pytest.mark.parametrize("attack", [F.fgsm, F.pgd])
def test_an_attack_pushes_a_regressor_both_ways(attack):
    rows, labels = torch.full((2, 2), 0.5), torch.tensor([1.0, 1.05])
    found = attack(lambda x: x.sum(1), rows, labels, [0, 0.1], task="regression")
    assert found.metrics["mae"].tolist() == pytest.approx([0.025, 0.225], abs=1e-6)
    # Upwards, where it errs already, the bound leaves no room.
    found = attack(lambda x: x.sum(1), torch.ones(1, 2), torch.tensor([1.99]), 0.1, task="regression")
    assert found.predictions.item() == pytest.approx(1.8) and found.adversarial().sum() == pytest.approx(1.8)


@each_task
def test_attacks_do_more_than_noise_and_stay_in_their_budget(task):
    net, (images, masks, objects), metric = NETWORKS[task](), scenes(8), HEADLINES[task]
    labels, sign = labels_of(task, masks, objects), -1 if task == "regression" else 1
    one, many = (attack(net, images, labels, [0, 0.4], task=task) for attack in (F.fgsm, F.pgd))
    noise = {"noise": lambda pixels: (pixels + 0.1 * torch.randn_like(pixels).sign()).clamp(0, 1)}
    by_chance = F.interventions(net, images, labels, noise, task=task)["noise"].value
    assert sign * many.metrics[metric][1] <= sign * one.metrics[metric][1] + 0.02 < sign * by_chance - 0.1
    assert (many.adversarial()[1] - images).abs().max() <= 0.4 + 1e-6
    with torch.no_grad():
        again = F.predictions(net(many.adversarial()[1]), labels, task=task).loss
    assert again == pytest.approx(many.columns[1]["loss"], abs=1e-4)


def test_a_model_without_gradients_gets_no_robust_figure():
    class Rounded(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = NETWORKS["segmentation"]()

        def forward(self, images):
            return self.net(images.round())

    with pytest.warns(RuntimeWarning, match="no gradient"):
        report = evaluate(World("segmentation", Rounded()), data("segmentation"), xai.FGSM(0.01))
    assert np.isnan(report.scalars["fgsm/val/miou"])


MOVES = {
    "flip": lambda pixels: pixels.flip(-1),
    "turned and darker": lambda pixels: 0.9 * pixels.rot90(1, (2, 3)),
    "shift": xai.Shift(1, -1),
    "random flips": T.RandomVerticalFlip(),
    "cropped": lambda pixels: pixels[..., 1:, :-1],
    "enlarged": T.Resize(48, T.InterpolationMode.NEAREST),
}


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_masks_and_boxes_follow_their_pixels(task):
    images, masks, objects = scenes(8)
    effects = F.interventions(NETWORKS[task](), images, labels_of(task, masks, objects), MOVES, task=task)
    assert {name: effect.value for name, effect in effects.items()} == pytest.approx(
        dict.fromkeys(MOVES, 1.0)
    )


def moved(condition, labels, task):
    import pyarrow

    batch = ConditionBatch(scenes(2)[0], labels, pyarrow.array([0, 1]))
    with private_randomness():
        return moved_labels("it", condition, batch, PixelSpace(), 0, task_named(task))


@pytest.mark.parametrize(
    "condition",
    [
        T.GaussianBlur(9, 3),
        T.ColorJitter(0.5, 0.5),
        T.GaussianNoise(),
        T.RandomErasing(1),
        T.RandomInvert(1),
        torch.sqrt,
        torch.zeros_like,
    ],
)
def test_what_moves_nothing_leaves_the_labels(condition):
    masks = scenes(2)[1].int()
    assert torch.equal(moved(condition, masks, "segmentation"), masks)


def test_boxes_move_as_torchvision_moves_them():
    from torchvision.tv_tensors import BoundingBoxes

    boxes = torch.tensor([[6.3, 7.5, 15.2, 13.1]])
    labels = task_named("detection").labels([{"boxes": boxes, "labels": torch.ones(1)}] * 2, 2, "labels")
    for change in (
        T.RandomHorizontalFlip(1),
        T.RandomRotation((20, 20), T.InterpolationMode.BILINEAR),
        T.Pad(3),
    ):
        expected = change(BoundingBoxes(boxes, format="XYXY", canvas_size=(24, 24)))[0]
        assert moved(change, labels, "detection")[0, 0, :4].tolist() == pytest.approx(
            expected.tolist(), abs=0.3
        )


def test_a_move_that_cannot_be_measured_is_refused():
    with pytest.raises(ValueError, match="Make one condition of its geometry"):
        moved(lambda pixels: pixels.flip(-1, -2) ** 6, scenes(2)[1], "segmentation")
