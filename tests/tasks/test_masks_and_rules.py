"""Steps that leave positions out, unscale, or decide by hand. Each returns its own figure."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from kit import evaluate
from test_steps_of_tasks import Stepping, check
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from worlds import Detector, World, data, scenes

import lightning_xai as xai

IMAGES, MASKS, OBJECTS = scenes(6)
GENERATOR = torch.Generator().manual_seed(0)
ROWS, VALUES = torch.randn(6, 4, generator=GENERATOR), 5 + torch.randn(6, 3, generator=GENERATOR)
KNOWN, VALID = torch.rand(6, 3, generator=GENERATOR) < 0.7, torch.rand(MASKS.shape, generator=GENERATOR) < 0.7
FLIP = {"flip": lambda pixels: pixels.flip(-1)}


def plainly(step, batch, metric, **parts):
    return check(step, batch, metric, xai.Recorder(), **parts)


@pytest.mark.parametrize(
    "total",
    [
        lambda p, y, m: ((p - y).abs() * m.float()).sum(),
        lambda p, y, m: ((p - y).abs() * (y != 0)).sum(),
        lambda p, y, m: F.l1_loss(p * m, y * m, reduction="sum"),
        lambda p, y, m: torch.where(m, (p - y).abs(), 0).sum(),
        lambda p, y, m: torch.where(~m, 0, (p - y).abs()).sum(),
        lambda p, y, m: (p - y).abs().where(m, 0).sum(),
        lambda p, y, m: (p - y).abs().masked_fill(y == 0, 0).sum(),
        lambda p, y, m: F.l1_loss(p, y, reduction="none")[m].sum(),
    ],
)
def test_values_that_a_step_masks(total):
    def step(parts, rows, values, known):
        return total(parts.net(rows), values, known) / known.sum()

    check(step, (ROWS, VALUES * KNOWN, KNOWN), "mae", net=nn.Linear(4, 3))


def test_a_mask_on_the_predictions_alone_or_on_one_of_two_figures_hides_nothing():
    def gated(parts, rows, values, known):
        return F.l1_loss(parts.net(rows) * known, values)

    def both(parts, rows, values, known):
        errors = (parts.net(rows) - values).abs()
        errors[known].mean()
        return errors.mean()

    for step in (gated, both):
        plainly(step, (ROWS, VALUES, KNOWN), "mae", net=nn.Linear(4, 3))


@pytest.mark.parametrize("undo", [lambda v: v * 4 + 20, torch.exp, torch.expm1, lambda v: 10 ** (v / 9)])
def test_errors_are_in_the_units_to_which_the_step_returns(undo):
    def step(parts, rows, values):
        F.mse_loss(predicted := parts.net(rows), values)
        parts.r2(predicted, values)
        return F.l1_loss(undo(predicted), undo(values))

    plainly(step, (ROWS, VALUES / 5), "mae", net=nn.Linear(4, 3), r2=torchmetrics.R2Score())


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss])
def test_a_weighted_loss_leaves_the_units_alone(loss):
    def step(parts, rows, values, weights):
        own = F.l1_loss(predicted := parts.net(rows), values)
        loss(predicted * weights, values * weights)
        return own

    plainly(step, (ROWS, VALUES, ROWS[:, :3].abs()), "mae", net=nn.Linear(4, 3))


def test_depths_that_are_picked_and_compared_as_logarithms():
    def step(parts, rows, values):
        predicted, known = parts.net(rows).exp(), values > 0
        (predicted[known].log() - values[known].log()).var()
        with torch._C.DisableTorchFunction():
            return (predicted - values)[known].abs().mean()

    check(step, (ROWS, VALUES * KNOWN), "mae", net=nn.Linear(4, 3))


def test_an_output_that_is_changed_before_a_loss_of_the_users_own_is_not_guessed():
    def step(parts, rows, values):
        return (parts.net(rows).exp() / values).mean()

    with pytest.raises(ValueError, match="forward="):
        plainly(step, (ROWS, VALUES), "mae", net=nn.Linear(4, 3))


def test_a_regressor_that_also_counts_its_signs():
    def step(parts, rows, values):
        ((predicted := parts.net(rows)[:, 0]) > 0).eq(values > 0).float().mean()
        return F.l1_loss(predicted, values)

    check(step, (ROWS, VALUES[:, 0] - 5), "mae", net=nn.Linear(4, 1))


def _confusions(logits, labels, valid):
    matrix = torch.bincount(3 * labels[labels < 3] + logits.argmax(1)[labels < 3], minlength=9)
    return matrix[::4].sum() / matrix.sum()


def _weighted(logits, labels, valid):
    (F.cross_entropy(logits, labels * valid, reduction="none") * valid).sum()
    return ((logits.argmax(1) == labels) & valid).sum() / valid.sum()


def _class_by_class(logits, labels, valid):
    for one in range(3):
        kept = labels != 255
        F.binary_cross_entropy_with_logits(logits[:, one][kept], (labels == one).float()[kept])
    with torch._C.DisableTorchFunction():
        return (logits.argmax(1) == labels)[valid].float().mean()


@pytest.mark.parametrize(
    "accuracy",
    [
        lambda z, y, m: (z.argmax(1)[y != 255] == y[y != 255]).float().mean(),
        lambda z, y, m: (z.argmax(1) == y)[m].float().mean(),
        _confusions,
        _weighted,
        _class_by_class,
    ],
)
def test_pixels_that_a_step_masks(accuracy):
    def step(parts, images, masks, valid):
        return accuracy(parts.net(images), masks, valid)

    check(step, (IMAGES, MASKS.where(VALID, 255), VALID), "pixel_accuracy", net=nn.Conv2d(3, 3, 1))


@pytest.mark.parametrize("ignored", [0, 2])
def test_an_ignored_class_is_left_out_of_the_mean(ignored):
    def step(parts, images, masks):
        return parts.iou(parts.net(images) - parts.net(images).mean((2, 3), True), masks)

    iou = torchmetrics.classification.MulticlassJaccardIndex(3, ignore_index=ignored)
    check(step, (IMAGES, MASKS), "miou", net=nn.Conv2d(3, 3, 1), iou=iou)


def test_rules_of_the_steps_own():
    def per_class(parts, images, masks):
        said = parts.net(images).sigmoid() > torch.tensor([0.3, 0.5, 0.7]).view(1, 3, 1, 1)
        return (said == masks).float().mean()

    def adaptive(parts, images, masks):
        F.binary_cross_entropy_with_logits(logits := parts.net(images), masks)
        return ((logits > logits.mean()) == masks).float().mean()

    def unsure_is_background(parts, images, masks):
        F.cross_entropy(logits := parts.net(images), masks)
        said, sure = logits.argmax(1), logits.softmax(1).amax(1)
        said[sure < sure.median()] = 0
        return (said == masks).float().mean()

    net, each = nn.Conv2d(3, 3, 1), F.one_hot(MASKS).movedim(3, 1).float()
    net.bias.data = torch.tensor([-0.6, 0.3, 0.5])
    check(per_class, (IMAGES, each), "pixel_accuracy", net=net)
    plainly(adaptive, (IMAGES, each), "pixel_accuracy", net=net)
    plainly(unsure_is_background, (IMAGES, MASKS), "pixel_accuracy", net=net)


def test_deep_supervision_is_judged_at_full_size():
    def step(parts, images, masks):
        F.cross_entropy(logits := parts.net(images), masks)
        F.cross_entropy(F.avg_pool2d(logits, 2), masks[:, ::2, ::2])
        with torch._C.DisableTorchFunction():
            return (logits.argmax(1) == masks).float().mean()

    check(step, (IMAGES, MASKS), "pixel_accuracy", net=nn.Conv2d(3, 3, 1))


def test_labels_that_the_step_has_moved_cannot_follow_a_flip():
    def cropped(parts, images, masks):
        return (parts.net(images[..., :8, :8]).argmax(1) == masks[:, :8, :8]).float().mean()

    def doubled(parts, images, objects):
        found = parts.net(F.interpolate(images, scale_factor=2))
        return MeanAveragePrecision()(found, [one | {"boxes": 2 * one["boxes"]} for one in objects])["map_50"]

    for step, labels, metric, net in (
        (cropped, MASKS, "pixel_accuracy", nn.Conv2d(3, 3, 1)),
        (doubled, OBJECTS, "map_50", Detector()),
    ):
        check(step, (IMAGES, labels), metric, net=net)
        with pytest.raises(ValueError, match="the labels cannot follow"):
            evaluate(Stepping(step, net=net), [(IMAGES, labels)], xai.Interventions(FLIP))


def test_a_detectors_metric_that_gets_an_image_at_a_time():
    def step(parts, images, objects):
        for pair in zip(parts.net(images), objects, strict=True):
            parts.map.update(*([one] for one in pair))
        return parts.map.compute()["map_50"]

    check(step, (IMAGES, OBJECTS), "map_50", net=Detector(), map=MeanAveragePrecision())


def test_classes_that_are_renumbered_for_later_are_not_guessed():
    def step(parts, images, objects):
        return parts.net(images), [one["labels"] + 1 for one in objects]

    with pytest.raises(ValueError, match="renumbers"):
        evaluate(Stepping(step, net=Detector()), [(IMAGES, OBJECTS)], xai.Recorder())


def test_a_detector_that_finds_nothing_has_empty_maps():
    def detector(images):
        return [
            {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0), "scores": torch.zeros(0)} for _ in images
        ]

    assert not xai.functional.saliency(detector, IMAGES, task="detection").values.any()


def test_gates_that_would_mean_something_else_do_not_pass():
    with pytest.raises(ValueError, match="max_rise"):
        xai.Gate("slices/val/worst_mae", max_drop=0.1, baseline="runs/old")
    with pytest.raises(xai.GateFailed, match="largest=1/miou"):  # whole images, and not that class's IoU
        gate = xai.Gate("slices/val/label=1/miou", min=0)
        evaluate(World("segmentation"), data("segmentation"), xai.SliceMetrics(), gate)
