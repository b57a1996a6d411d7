"""Steps of regression, segmentation and detection in many styles are followed, and other tasks are named."""

import logging

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import torchvision
import transformers
from kit import evaluate, trainer
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from worlds import Detector, scenes

import lightning_xai as xai

IMAGES, MASKS, OBJECTS = scenes(6)
SAME = {"same": lambda pixels: pixels + 0}


class Stepping(L.LightningModule):
    def __init__(self, step, **parts):
        super().__init__()
        self.step, self.parts = step, nn.ModuleDict(parts)

    def validation_step(self, batch, batch_idx):
        self.said = self.step(self.parts, *batch)

    def training_step(self, batch, batch_idx):
        return sum(weight.sum() for weight in self.parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def check(step, batch, metric, *callbacks, **parts):
    """Validate a step that returns its own figure, and ask the model again through what was followed."""
    module, again = (
        Stepping(step, **parts),
        callbacks or [xai.Recorder(bounds=None), xai.Interventions(SAME, batch_size=4)],
    )
    slack = 0.011 if metric == "map_50" else 1e-5  # torchmetrics rounds COCO's levels of recall to float32
    scalars = evaluate(module, [batch], *again).scalars
    assert scalars[f"recorder/val/{metric}"] == pytest.approx(float(module.said), abs=slack)
    if not callbacks:
        metric = "miou" if metric == "pixel_accuracy" else metric
        assert scalars[f"interventions/val/same/{metric}"] == pytest.approx(
            scalars[f"recorder/val/{metric}"], abs=1e-3
        )
    return scalars


def mae(predicted, true):
    with torch._C.DisableTorchFunction():  # so that the step's own lines are all that there is to follow
        return (predicted.flatten() - true.flatten()).abs().nanmean()


def miou(predicted, true, ignored=-100):
    with torch._C.DisableTorchFunction():
        kept = true.flatten() != ignored
        predicted, true = predicted.flatten().long()[kept], true.flatten().long()[kept]
        pairs = [
            (predicted == label, true == label) for label in {*predicted.tolist(), *true.tolist()} - {ignored}
        ]
        return sum((a & b).sum() / (a | b).sum() for a, b in pairs) / len(pairs)


def losing(loss, figure):
    """Return a step that takes a loss of the network's outputs, and then gives the expected figure."""

    def step(parts, inputs, labels):
        loss(outputs := parts.net(inputs), labels, parts)
        with torch._C.DisableTorchFunction():
            return figure(outputs, labels)

    return step


ROWS, VALUES = torch.randn(6, 4), torch.tensor([74.0, 3, 12, 0, 1, 40])
REGRESSIONS = {
    "squeezed": (lambda o, y, _: F.mse_loss(o.squeeze(), y), mae),
    "labels in a column": (lambda o, y, _: F.l1_loss(o, y[:, None]), mae),
    "by hand": (lambda o, y, _: ((o[:, 0] - y) ** 2).mean().sqrt(), mae),
    "the other way round": (lambda o, y, _: (y - o.view(-1)).abs().mean(), mae),
    "a module": (lambda o, y, _: nn.HuberLoss()(o.flatten(), y), mae),
    "a metric in the labels' units": (
        lambda o, y, p: (F.mse_loss(o[:, 0], (y - 20) / 9), p.mae(o[:, 0] * 9 + 20, y)),
        lambda o, y: mae(o * 9 + 20, y),
    ),
    "counts": (lambda o, y, _: F.poisson_nll_loss(o[:, 0], y), lambda o, y: mae(o.exp(), y)),
    "a likelihood": (lambda o, y, _: torch.distributions.Normal(o[:, 0], 1.0).log_prob(y).mean(), mae),
    "some are missing": (
        lambda o, y, _: F.mse_loss(o[:, 0][y > 0], y[y > 0]),
        lambda o, y: mae(o[y > 0], y[y > 0]),
    ),
    "a mask on the errors": (
        lambda o, y, _: (F.l1_loss(o[:, 0], y, reduction="none") * (y > 5).float()).sum(),
        lambda o, y: mae(o[y > 5], y[y > 5]),
    ),
    "a share within a tolerance": (lambda o, y, _: ((o[:, 0] - y).abs() < 5).float().mean(), mae),
}


@pytest.mark.parametrize("style", REGRESSIONS)
def test_regression(style):
    check(
        losing(*REGRESSIONS[style]),
        (ROWS, VALUES),
        "mae",
        net=nn.Linear(4, 1),
        mae=torchmetrics.MeanAbsoluteError(),
    )


def test_several_outputs_horizons_and_maps():
    columns = losing(lambda o, y, _: F.mse_loss(o[:, 0], y[:, 0]) + F.mse_loss(o[:, 1], y[:, 1]), mae)
    assert "recorder/val/output=1/mae" in check(
        columns, (ROWS, torch.randn(6, 2)), "mae", net=nn.Linear(4, 2)
    )

    def forecast(parts, series):
        F.mse_loss(future := parts.net(series[:, :8]), series[:, 8:])
        with torch._C.DisableTorchFunction():
            return mae(future, series[:, 8:])

    check(forecast, (torch.randn(6, 11),), "mae", net=nn.Linear(8, 3))
    depth = torch.rand(6, 24, 24).where(MASKS != 1, torch.nan)
    dense = losing(lambda o, y, _: F.l1_loss(o[:, 0][~y.isnan()], y[~y.isnan()]), mae)
    check(dense, (IMAGES, depth), "mae", net=nn.Conv2d(3, 1, 1))


def dice(logits, labels, ignored=None):
    scores, labels = logits.log_softmax(1).exp().view(6, 3, -1), labels.view(6, -1)
    kept = labels != ignored if ignored else labels >= 0
    true = F.one_hot(labels * kept, 3).permute(0, 2, 1) * kept[:, None]
    return (scores * kept[:, None] * true).sum() / (scores + true).sum()


def by_argmax(ignored=-100):
    return lambda o, y: miou(o.argmax(1), y, ignored)


def larger(logits):
    return F.interpolate(logits[..., ::2, ::2], (24, 24), mode="bilinear")


VOID = MASKS.where(torch.rand(MASKS.shape) < 0.9, 255)
MULTICLASS = {
    "cross-entropy": (lambda o, y, _: F.cross_entropy(o, y), by_argmax(), MASKS),
    "an ignored label": (lambda o, y, _: nn.CrossEntropyLoss(ignore_index=255)(o, y), by_argmax(255), VOID),
    "an ignored class": (lambda o, y, p: p.iou(o, y), by_argmax(0), MASKS),
    "a channel of floats": (
        lambda o, y, _: F.cross_entropy(o, y.squeeze(1).long()),
        by_argmax(),
        MASKS[:, None].float(),
    ),
    "flattened": (
        lambda o, y, _: F.nll_loss(o.log_softmax(1).permute(0, 2, 3, 1).reshape(-1, 3), y.view(-1)),
        by_argmax(),
        MASKS,
    ),
    "picked": (
        lambda o, y, _: F.cross_entropy(o.movedim(1, -1)[y != 255], y[y != 255]),
        by_argmax(255),
        VOID,
    ),
    "Dice by hand": (lambda o, y, _: dice(o, y), by_argmax(), MASKS),
    "Dice with a mask": (lambda o, y, _: dice(o, y, 255), by_argmax(255), VOID),
    "one-hot": (
        lambda o, y, _: F.cross_entropy(o, y),
        lambda o, y: miou(o.argmax(1), y.argmax(1)),
        F.one_hot(MASKS).movedim(-1, 1).float(),
    ),
    "numbered from 1": (
        lambda o, y, _: F.cross_entropy(o, y - 1),
        lambda o, y: miou(o.argmax(1), y - 1),
        MASKS + 1,
    ),
    "resized": (
        lambda o, y, _: larger(o).argmax(1).eq(y).float().mean(),
        lambda o, y: miou(larger(o).argmax(1), y),
        MASKS,
    ),
    "a side loss": (
        lambda o, y, _: (F.cross_entropy(larger(o), y), (o.argmax(1) == y).sum()),
        by_argmax(),
        MASKS,
    ),
    "image by image": (
        lambda o, y, _: [(a.argmax(0).numpy() == b.numpy()).mean() for a, b in zip(o, y, strict=True)],
        by_argmax(),
        MASKS,
    ),
}


def multiclass_net():
    net = nn.Conv2d(3, 3, 3, padding=1)
    net.weight.data *= 10
    return net


@pytest.mark.parametrize("style", MULTICLASS)
def test_multiclass_segmentation(style):
    *step, labels = MULTICLASS[style]
    iou = torchmetrics.JaccardIndex("multiclass", num_classes=3, ignore_index=0)
    check(losing(*step), (IMAGES, labels), "miou", net=multiclass_net(), iou=iou)


BINARY = {
    "logits": (lambda o, y, _: F.binary_cross_entropy_with_logits(o[:, 0], y.float()), 0.0),
    "a threshold": (lambda o, y, _: ((o.sigmoid()[:, 0] > 0.6) & (y > 0)).sum(), 0.405465),
    "one on the logits": (lambda o, y, _: ((o.squeeze(1) > -0.2).long() == y).sum(), -0.2),
    "a metric's": (lambda o, y, p: p.iou(o.sigmoid().squeeze(1), y), -0.847298),
}


@pytest.mark.parametrize("style", BINARY)
def test_binary_segmentation(style):
    (loss, cut), net = BINARY[style], nn.Conv2d(3, 1, 1)
    net.weight.data, net.bias.data = torch.tensor([3.0, 2, -4]).view(1, 3, 1, 1), torch.tensor([-0.1])
    step = losing(loss, lambda o, y: miou(o > cut, y))
    check(
        step,
        (IMAGES, (MASKS == 1).long()),
        "miou",
        net=net,
        iou=torchmetrics.JaccardIndex("binary", threshold=0.3),
    )


def test_probabilities_several_labels_volumes_and_tokens():
    flags, squashed = (
        (MASKS == 1)[:, None].float(),
        nn.Sequential(multiclass_net(), nn.Conv2d(3, 1, 1), nn.Sigmoid()),
    )
    check(
        losing(lambda o, y, _: F.binary_cross_entropy(o, y), lambda o, y: miou(o > 0.5, y)),
        (IMAGES, flags),
        "miou",
        net=squashed,
    )
    several = torch.stack([MASKS > 0, MASKS == 1, MASKS == 2], 1).float()
    each = losing(
        lambda o, y, _: F.binary_cross_entropy_with_logits(o, y),
        lambda o, y: (((o > 0) & (y > 0)).sum((0, 2, 3)) / ((o > 0) | (y > 0)).sum((0, 2, 3))).mean(),
    )
    check(each, (IMAGES, several), "miou", net=multiclass_net())
    volumes = torch.randn(6, 1, 4, 5, 6), torch.randint(3, (6, 4, 5, 6))
    check(losing(*MULTICLASS["cross-entropy"][:2]), volumes, "miou", net=nn.Conv3d(1, 3, 1))
    ids, tags = torch.randint(30, (6, 5)), torch.randint(5, (6, 5)).index_fill(1, torch.tensor([0]), -100)
    tagging = losing(
        lambda o, y, _: F.cross_entropy(o.view(-1, 5), y.view(-1)), lambda o, y: miou(o.argmax(2), y)
    )
    check(tagging, (ids, tags), "miou", net=nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 5)))


def test_windows_that_the_step_stitches():
    def step(parts, images, masks):
        logits = torch.zeros(len(images), 3, 24, 24)
        for top in (0, 8):
            logits[:, :, top : top + 16] += parts.net(images[:, :, top : top + 16])
        F.cross_entropy(logits, masks)
        with torch._C.DisableTorchFunction():
            return miou(logits.argmax(1), masks)

    check(step, (IMAGES, MASKS), "miou", net=multiclass_net())


def test_classes_that_the_step_changes_are_recorded_and_not_asked_again():
    def step(parts, images, masks):
        classes = parts.net(images).argmax(1)
        return parts.iou(classes.where(classes != 2, 1), masks)

    parts = {"net": multiclass_net(), "iou": torchmetrics.JaccardIndex("multiclass", num_classes=3)}
    check(step, (IMAGES, MASKS), "miou", xai.Recorder(), **parts)
    with pytest.raises(ValueError, match="changes the classes"):
        check(step, (IMAGES, MASKS), "miou", xai.FGSM(), **parts)


def test_segformer_with_its_loss_inside():
    sizes = {
        "num_encoder_blocks": 1,
        "depths": [1],
        "sr_ratios": [1],
        "hidden_sizes": [8],
        "patch_sizes": [7],
        "strides": [4],
    }
    config = transformers.SegformerConfig(
        **sizes, num_attention_heads=[1], mlp_ratios=[1], decoder_hidden_size=8, num_labels=3
    )

    def step(parts, images, masks):
        logits = parts.net(pixel_values=images, labels=masks).logits
        with torch._C.DisableTorchFunction():
            return miou(F.interpolate(logits, (24, 24), mode="bilinear").argmax(1), masks, 255)

    check(step, (IMAGES, VOID), "miou", net=transformers.SegformerForSemanticSegmentation(config))


def judged(change=lambda one: one):
    def step(parts, images, objects):
        return parts.map([change(one) for one in parts.net([image * 1.0 for image in images])], objects)[
            "map_50"
        ]

    return step


def test_images_of_several_sizes_and_empty_ones():
    images, objects = (
        [*IMAGES[:3], *scenes(2, 1, True, 32)[0], IMAGES[4] * 0],
        [*OBJECTS[:3], *scenes(2, 1, True, 32)[2]],
    )
    objects += [{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}]
    parts = {"net": Detector(), "map": MeanAveragePrecision()}
    assert check(judged(), (images, objects), "map_50", **parts)["recorder/val/f1"] == pytest.approx(8 / 9)
    found = check(judged(), (images, objects), "map_50", *xai.default_callbacks(), xai.FGSM(0.4), **parts)
    assert found["saliency/val/empty_rate"] == pytest.approx(1 / 3) and found["fgsm/val/map_50"] < 0.2
    sure = judged(lambda one: {name: values[one["scores"] > 0.7] for name, values in one.items()})
    check(sure, (images, objects), "map_50", **parts)
    grown = judged(lambda one: one | {"boxes": one["boxes"] + torch.tensor([0, 0, 3, 3])})
    assert check(grown, (images, objects), "map_50", xai.Recorder(), **parts)["recorder/val/map_50"] < 0.7
    with pytest.raises(ValueError, match="changes the detector's boxes"):
        check(grown, (images, objects), "map_50", xai.Saliency(), **parts)


def test_torchvisions_detector_after_its_losses():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1))
    backbone.out_channels, detection = 16, torchvision.models.detection
    anchors, pool = (
        detection.rpn.AnchorGenerator(((8,),), ((1.0,),)),
        torchvision.ops.MultiScaleRoIAlign(["0"], 2, 1),
    )
    net = detection.FasterRCNN(backbone, 3, 24, 24, rpn_anchor_generator=anchors, box_roi_pool=pool)

    def step(parts, images, objects):
        parts.net.train()(images, objects)
        return parts.map(parts.net.eval().forward(images), objects)["map_50"]

    parts = {"net": net, "map": MeanAveragePrecision()}
    assert check(step, (list(IMAGES), OBJECTS), "map_50", **parts)["recorder/val/map_50"] > 0
    maps = xai.functional.grad_cam(net, IMAGES[:1], task="detection")
    assert list(maps.layers) == ["backbone"] and maps.values.any()


def test_images_that_share_one_target():
    def step(parts, images, objects):
        return MeanAveragePrecision()(parts.net(images), objects)["map_50"]

    def unjudged(parts, images, objects):
        with torch._C.DisableTorchFunction():
            return step(parts, images, objects)

    empty = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}
    check(unjudged, (IMAGES, [*OBJECTS[:-2], empty, empty]), "map_50", net=Detector())


def test_tensors_that_are_wrapped_and_unwrapped_on_the_way():
    class Tagged(torch.Tensor):
        pass

    def step(parts, images, masks):
        logits = parts.net(images.as_subclass(Tagged).as_subclass(torch.Tensor)).as_subclass(Tagged)
        return (logits.argmax(1) == masks).float().mean().as_subclass(torch.Tensor)

    check(step, (IMAGES, MASKS), "pixel_accuracy", xai.Saliency(), net=nn.Conv2d(3, 3, 1))


def test_forward_is_the_remedy_for_quantiles():
    def step(parts, rows, values):
        quantiles = parts.net(rows)
        sum((values - quantiles[:, index]).abs().mean() for index in range(3))
        with torch._C.DisableTorchFunction():
            return mae(quantiles[:, 1], values)

    with pytest.raises(ValueError, match="forward="):
        check(step, (ROWS, VALUES), "mae", net=nn.Linear(4, 3))
    recorder = xai.Recorder(forward=lambda module, rows: module.parts.net(rows)[:, 1])
    check(step, (ROWS, VALUES), "mae", recorder, xai.Saliency(), net=nn.Linear(4, 3))


def _language(parts, ids, labels):
    F.cross_entropy(parts.words(ids)[:, :-1].reshape(-1, 60), ids[:, 1:].reshape(-1))


def _diffusion(parts, rows, labels):
    noise = torch.randn_like(rows)
    F.mse_loss(parts.net(rows + noise), noise)


def _contrast(parts, rows, labels):
    F.cross_entropy(parts.net(rows) @ parts.net(labels).T, torch.arange(6))


UNSUPPORTED = {
    "autoencoder": (
        lambda parts, rows, labels: F.mse_loss(parts.net(rows), rows),
        (ROWS, torch.arange(6) % 2),
    ),
    "language model": (_language, (torch.randint(60, (6, 5)), torch.arange(6) % 2)),
    "diffusion": (_diffusion, (ROWS, torch.arange(6) % 2)),
    "GAN": (lambda parts, rows, labels: parts.net(torch.randn(6, 4)), (ROWS, torch.arange(6) % 2)),
    "self-supervised": (_contrast, (ROWS, ROWS + 0.1)),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_task_is_named_and_the_defaults_stand_aside(name, caplog):
    step, batch = UNSUPPORTED[name]
    module = Stepping(step, net=nn.Linear(4, 4), words=nn.Sequential(nn.Embedding(60, 4), nn.Linear(4, 60)))
    batches = DataLoader([batch], None)
    with pytest.raises(ValueError, match=name):
        trainer(xai.Recorder()).fit(module, batches, batches)
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        (run := trainer(*xai.default_callbacks(), max_epochs=6)).fit(module, batches, batches)
    assert run.global_step == 6 and caplog.text.count(name) == 1
