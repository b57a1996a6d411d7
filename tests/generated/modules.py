"""The module around the pieces of a step: when, and with what, it computes the metric that it logs."""

from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import numpy as np
import torch

from generated.rows import ONE_BY_ONE, WEIGHING

BY_HAND = ["by hand", "by hand", "counts by hand"]
TORCHMETRICS = ["metric logged", "metric computed", "metric function"]
LATE = ["NumPy in the step", "stored for torch", "stored for NumPy", "stored for a metric"]


def draw_style(recipe):
    """Pick how the metric is computed. In the `LATE` styles, `Judging.decide` runs out of our sight."""
    if recipe["rows"] in WEIGHING:
        styles = BY_HAND
    elif recipe["rows"] == "ignore_index":
        styles = TORCHMETRICS
    else:
        styles = LATE if recipe["hidden"] else 2 * (BY_HAND + TORCHMETRICS) + LATE
    style = recipe.pick("style", styles)
    poolings = ["pooled"]
    if style in ("by hand", "metric function", "NumPy in the step"):
        poolings = ["weighted mean over batches", "weighted mean over batches", "mean over batches"]
        if recipe["rows"] in ONE_BY_ONE:
            poolings.append("mean over samples")
    recipe.pick("pooling", poolings)
    return style


def draw_loss(recipe, options):
    """A step that compares nothing in torch nearly always has a loss."""
    needed = recipe["style"] in LATE and recipe["rows"] != "whole"
    has_loss = needed or recipe.random.random() < (0.8 if recipe["style"] in LATE else 0.5)
    return recipe.pick("loss", options if has_loss else [None])


@dataclass
class Judging:
    """What a task does with the pieces that `Rows` has picked."""

    name: str
    figure: object
    loss: Callable | None  # of scores, labels and a mask
    prepare: Callable  # from scores to scores, always in the step
    decide: Callable  # from scores and labels to the metric's operands, as tensors or arrays
    in_percent: bool = False


def joined(pairs):
    if len(pairs) == 1:
        return pairs[0]
    join = np.concatenate if isinstance(pairs[0][0], np.ndarray) else torch.cat
    return tuple(join(side) for side in zip(*pairs, strict=True))


class Generated(L.LightningModule):
    def __init__(self, recipe, net, head, batching, rows, judging):
        super().__init__()
        self.style, self.pooling = recipe["style"], recipe["pooling"]
        self.net, self.head, self.batching, self.rows, self.judging = net, head, batching, rows, judging
        self.figure, self.kept = judging.figure, []
        if self.style in ("metric logged", "metric computed", "stored for a metric"):
            self.metric = self.figure.metric()

    def forward(self, x):
        return self.head(self.net(x))

    def validation_step(self, batch):
        x, y, others = self.batching.read(batch, self.rows.field_names)
        pieces = self.rows.pieces(*self.rows.predict(self, x, y, others))
        if self.judging.loss:
            loss = sum(self.judging.loss(*piece) for piece in pieces) / len(pieces)
            self.log("val_loss", loss, batch_size=len(y))
        pairs = [(self.judging.prepare(scores), true) for scores, true, _ in pieces]
        if self.style in ("NumPy in the step", "stored for NumPy"):
            pairs = [(scores.cpu().numpy(), true.cpu().numpy()) for scores, true in pairs]
        if self.style.startswith("stored"):
            self.kept += pairs
        else:
            self.judge([self.judging.decide(*pair) for pair in pairs], pieces[0][2], len(y))

    def judge(self, pairs, keep, size):
        if self.style == "counts by hand":
            self.kept += [self.figure.counts(*pair, keep) for pair in pairs]
        elif self.style == "metric logged":
            self.metric(*(side.contiguous() for side in joined(pairs)))
            self.log(self.judging.name, self.metric, batch_size=size)
        elif self.style == "metric computed":
            for predicted, true in pairs:
                self.metric.update(predicted.contiguous(), true.contiguous())
        elif self.pooling == "mean over samples":
            self.report(sum(self.value(*pair, keep) for pair in pairs) / len(pairs), batch_size=size)
        elif self.pooling == "mean over batches":
            self.kept.append(self.value(*joined(pairs), keep))
        else:
            self.report(self.value(*joined(pairs), keep), batch_size=size)

    def value(self, predicted, y, keep=None):
        if "NumPy" in self.style:
            return float(self.figure.numpy(predicted, y))
        if self.style == "metric function":
            return self.figure.function(predicted, y)
        if self.style == "stored for a metric":
            return self.metric(predicted, y)
        return self.figure.value(*self.figure.counts(predicted, y, keep))

    def report(self, value, **options):
        self.log(self.judging.name, 100 * value if self.judging.in_percent else value, **options)

    def on_validation_epoch_end(self):
        if self.style == "counts by hand":
            self.report(self.figure.value(*(sum(counts) for counts in zip(*self.kept, strict=True))))
        elif self.style == "metric computed":
            self.report(self.metric.compute())
            self.metric.reset()
        elif self.style.startswith("stored"):
            predicted, y = self.judging.decide(*joined(self.kept))
            self.report(self.value(predicted.flatten(), y.flatten()))
        elif self.pooling == "mean over batches":
            self.report(sum(self.kept) / len(self.kept))
        self.kept.clear()
