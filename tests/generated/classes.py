"""Steps that decide on classes: one per sample (classification), or one per pixel or token (segmentation)."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from generated.batches import FORMS, Batching, draw_inputs, draw_sizes
from generated.cases import Case, averaged
from generated.figures import Accuracy, Overlap
from generated.modules import BY_HAND, LATE, TORCHMETRICS, Generated, Judging, draw_loss, draw_style
from generated.rows import Rows, draw_rows

HEADS = {
    "plain": lambda scores: scores,
    "temperature": lambda scores: scores / 1.5,
    "clamped from below": lambda scores: scores.clamp(min=-20),
}
PRIOR = [2.0, 0.0, -2.0, 0.5]


def classification(recipe):
    width = 1 if recipe.pick("kind", ["multiclass", "multiclass", "binary"]) == "binary" else 4
    recipe.pick("batch", [*FORMS, "graphs"])
    batches = draw_sizes(recipe, 34)
    return build(recipe, "samples", nn.Linear(6, width), torch.randn(batches[-1][-1] + 1, 6), batches)


def segmentation(recipe):
    kind = recipe.pick("kind", ["multiclass", "multiclass", "binary", "tagging"])
    recipe.pick("batch", FORMS)
    batches = draw_sizes(recipe, 6)
    count = batches[-1][-1] + 1
    if kind == "tagging":
        net = nn.Sequential(nn.Embedding(40, 6), nn.Linear(6, 4))
        return build(recipe, "sequences", net, torch.randint(1, 40, (count, 14)), batches)
    net = nn.Conv2d(3, 1 if kind == "binary" else 4, 3, padding=1)
    return build(recipe, "images", net, torch.randn(count, 3, 12, 10), batches)


class Decision:
    """From logits to classes, with a threshold or a prior. It serves tensors and arrays alike."""

    def __init__(self, recipe, layout):
        self.binary, self.layout = recipe["kind"] == "binary", layout
        shifted = recipe["hidden"] or (recipe["style"] not in LATE and recipe.random.random() < 0.3)
        self.threshold = recipe.pick("threshold", [0.15, 0.85]) if shifted and self.binary else 0.5
        self.has_prior = recipe.pick("prior", [shifted and not self.binary])
        self.squashed = recipe.chance("probabilities", 0.7 if self.binary else 0.3)
        may_leave = recipe["style"] in TORCHMETRICS and not self.has_prior
        self.left_to_metric = may_leave and recipe.chance("the metric decides", 0.5)

    def axis(self, scores):
        return -1 if self.layout == "sequences" else 1

    def classes_second(self, scores):
        return scores.transpose(1, 2) if self.layout == "sequences" and scores.ndim == 3 else scores

    def prepare(self, scores):
        if self.binary:
            return scores.sigmoid() if self.squashed or self.left_to_metric else scores
        return scores.softmax(self.axis(scores)) if self.squashed else scores

    def decide(self, scores, y):
        is_array = isinstance(scores, np.ndarray)
        if self.left_to_metric:
            return self.classes_second(scores), y
        if self.binary:
            cut = self.threshold if self.squashed else math.log(self.threshold / (1 - self.threshold))
            return (scores > cut).astype(int) if is_array else (scores > cut).long(), y
        if self.has_prior:
            values = [math.exp(one) for one in PRIOR] if self.squashed else PRIOR
            prior = np.array(values) if is_array else torch.tensor(values, device=scores.device)
            prior = prior.reshape(-1, 1, 1) if scores.ndim == 4 else prior
            scores = scores * prior if self.squashed else scores + prior
        return scores.argmax(self.axis(scores)), y

    def true_classes(self, logits):
        if self.binary:
            return (logits.sigmoid() > self.threshold).long()
        return (logits.movedim(self.axis(logits), -1) + self.has_prior * torch.tensor(PRIOR)).argmax(-1)


def draw_figure(recipe, rows, decision):
    """Return the name under which the metric is logged, and its figure."""
    options = {"task": "multiclass", "num_classes": 2 if decision.binary else 4}
    binary = {"task": "binary", "threshold": decision.threshold if decision.left_to_metric else 0.5}
    ignoring = {"ignore_index": rows.missing} if rows.way == "ignore_index" else {}
    accuracy_options = (binary if decision.binary else options) | ignoring
    if rows.layout == "samples":
        name = recipe.pick("name", ["val_acc", "val_acc", "val/accuracy", "val_top1"])
        return name, Accuracy(rows, "accuracy", accuracy_options)
    names = ["val_acc" if rows.layout == "sequences" else "val_pixel_acc"]
    if decision.binary:
        names.append("val_iou")
    if not (decision.binary and decision.left_to_metric):
        names += ["val_miou", "val/mIoU"]
    name = recipe.pick("name", names)
    if name.endswith("acc"):
        return name, Accuracy(rows, "pixel_accuracy", accuracy_options)
    by_confusions = recipe["style"] in BY_HAND and recipe.chance("confusion matrix", 0.4)
    if name == "val_iou":
        return name, Overlap(rows, [1], binary | ignoring, by_confusions)
    return name, Overlap(rows, list(range(options["num_classes"])), options | ignoring, by_confusions)


def loss_function(name, rows, decision):
    def loss(scores, y, keep):
        options = {"reduction": "mean" if keep is None else "none"}
        if decision.binary:
            values = F.binary_cross_entropy_with_logits(scores, y.float(), **options)
            return values if keep is None else rows.mean(values, keep)
        scores = decision.classes_second(scores)
        if keep is not None and rows.mask == "labels":
            options, keep = {"ignore_index": rows.missing}, None
        if name == "negative log likelihood":
            values = F.nll_loss(scores.log_softmax(1), y, **options)
        else:
            values = F.cross_entropy(scores, y, **options)
        return values if keep is None else rows.mean(values, keep)

    return loss if name else None


def build(recipe, layout, net, x, batches):
    draw_rows(recipe, layout, ignoring=True)
    style = draw_style(recipe)
    rows = Rows(recipe, layout, recipe.pick("missing label", [255] if layout == "images" else [-100, -1]))
    batching, decision = Batching(recipe), Decision(recipe, layout)
    name, figure = draw_figure(recipe, rows, decision)
    losses = ["cross entropy"] + ["negative log likelihood"] * (not decision.binary)
    loss = loss_function(draw_loss(recipe, losses), rows, decision)
    in_percent = style not in TORCHMETRICS and recipe.chance("in percent", 0.15)
    change = HEADS[recipe.pick("head", ["plain", "plain", *HEADS])]

    def head(scores):
        return change(scores.squeeze(1) if decision.binary else scores)

    list(net.parameters())[-2].mul_(3)
    net, inputs = draw_inputs(recipe["batch"], net, x)
    logits = head(net(batching.inputs(inputs)))
    predicted = decision.true_classes(logits)
    classes = 2 if decision.binary else 4
    noise = torch.rand(len(x), *[1] * (predicted.ndim - 1)) * 0.6  # each sample is as hard as no other
    labels = predicted.where(torch.rand(predicted.shape) > noise, torch.randint_like(predicted, classes))
    fields, counted = rows.draw_fields(labels)
    module = Generated(
        recipe,
        net,
        head,
        batching,
        rows,
        Judging(name, figure, loss, decision.prepare, decision.decide, in_percent),
    )

    def value(of, ids):
        return of.numpy(predicted[ids][counted[ids]].numpy(), labels[ids][counted[ids]].numpy())

    mean_iou = Overlap(rows, list(range(classes)), {})
    ours = mean_iou if figure.scalar == "miou" else figure
    ids = [index for index in range(len(x)) if counted[index].any()]
    if layout == "samples":
        column, sample_truths = "prediction", {index: int(predicted[index]) for index in ids}
    else:
        column, sample_truths = "loss", {index: 1 - value(mean_iou, [index]) for index in ids}
    logged = averaged(recipe["pooling"], batches, lambda ids: value(figure, ids))
    return Case(
        recipe=recipe,
        module=module,
        loader=batching.loader(inputs, fields, len(batches[0])),
        logged_name=name,
        logged_truth=100 * logged if in_percent else logged,
        scalar=figure.scalar,
        truth=float(value(ours, ids)),
        column=column,
        sample_truths=sample_truths,
    )
