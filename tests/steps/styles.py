"""Validation steps as people write them. Each gives its own predictions, and judges them in its own way."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics.functional as tm
from kit import QUIET
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryF1Score, BinaryRecall, MulticlassAccuracy

import lightning_xai as xai

PRIOR, NAMES = torch.tensor([1.0, 0, -1, 0]), torch.tensor([3, 1, 0, 2])


class Both(nn.Sequential):
    def forward(self, x):
        return {"aux": self[0](x), "main": self[1](x)}


class Focal(nn.Module):
    def forward(self, logits, labels):
        chance = logits.log_softmax(1).gather(1, labels[:, None])
        return -((1 - chance.exp()) ** 2 * chance).mean()


def head(width):
    layer = nn.Linear(8, width)
    layer.weight.data *= 4
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return layer


class Stepping(L.LightningModule):
    """`step(module, batch...)` is the body of the validation step."""

    def __init__(self, step):
        super().__init__()
        self.a, self.b, self.one, self.two, self.levels, self.encoder = map(head, (4, 4, 1, 2, 3, 16))
        self.both, self.squashed = Both(head(4), head(4)), nn.Sequential(head(1), nn.Sigmoid())
        self.prototypes, self.temperature = nn.Parameter(torch.randn(4, 16)), nn.Parameter(torch.tensor(2.0))
        self.accuracy, self.focal, self.criterion = MulticlassAccuracy(4), Focal(), nn.CrossEntropyLoss()
        self.binary = MetricCollection([BinaryRecall(0.2), BinaryF1Score(0.2), BinaryAUROC()])
        self.step, self.kept = step, []

    def forward(self, x):
        return self.a(x)

    def validation_step(self, batch):
        self.step(self, *batch)


def in_place(m, x):
    x = x.clone()
    x[:, 0] -= 0.5
    x[:, 1].mul_(2)
    total = torch.zeros(len(x), 4)
    for net in (m.a, m.b):
        total += net(x)
    return total


def checked(m, x):
    assert not x.isnan().any()
    return m.a(x)


def halved(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.a(x).float()


SCORES = {
    "plain": lambda m, x: m(x),
    "class priors": lambda m, x: m.a(x) - PRIOR,
    "temperature": lambda m, x: (m.a(x) / m.temperature).softmax(1),
    "cosine": lambda m, x: 10 * F.normalize(m.encoder(x)) @ F.normalize(m.prototypes).T,
    "distances": lambda m, x: -torch.cdist(m.encoder(x), m.prototypes),
    "ensemble": lambda m, x: torch.stack([net(x).softmax(1) for net in (m.a, m.b)]).mean(0),
    "flips averaged": lambda m, x: m.a(x) + m.a(x.flip(1)),
    "flips in one call": lambda m, x: m.a(torch.cat([x, x.flip(1)])).view(2, len(x), -1).mean(0),
    "halves of one call": lambda m, x: (z := m.a(torch.cat([x, 1 - x])))[: len(x)] - z[len(x) :],
    "auxiliary first": lambda m, x: m.both(x)["main"],
    "each sample scaled": lambda m, x: m.a((x - x.mean(1, True)) / x.std(1, keepdim=True)),
    "sizes read off the batch": lambda m, x: m.a(x.view(x.size(0), 2, 4).flip(1).view(x.size(0), -1)),
    "in chunks": lambda m, x: torch.cat([m.a(part) for part in x.split(5)]),
    "sample by sample": lambda m, x: torch.stack([m.a(x[row]) for row in range(len(x))]),
    "changes in place": in_place,
    "an assertion": checked,
    "masked classes": lambda m, x: m.a(x).masked_fill(PRIOR > 0, -torch.inf),
    "gated features": lambda m, x: (h := m.encoder(x)) * (h > 0) @ m.prototypes.T,
    "pooled by a maximum": lambda m, x: m.encoder(x).view(-1, 4, 4).max(2).values,
}
PREDICTIONS = {
    name: lambda m, x, scores=scores: scores(m, x).argmax(1) for name, scores in SCORES.items()
} | {
    "some classes": lambda m, x: m.a(x)[:, 2:].argmax(1),
    "some classes, renumbered": lambda m, x: m.a(x)[:, 2:].argmax(1) + 2,
    "looked up": lambda m, x: NAMES[m.a(x).argmax(-1)],
    "merged classes": lambda m, x: m.a(x).argmax(1) // 2,
    "argmin": lambda m, x: torch.cdist(m.encoder(x), m.prototypes).argmin(1),
    "max": lambda m, x: torch.max(m.a(x).data, 1)[1],
    "top of three": lambda m, x: m.a(x).topk(3).indices[:, 0],
    "last of a sort": lambda m, x: m.a(x).argsort(1)[:, -1],
    "samples in columns": lambda m, x: (m.prototypes @ m.encoder(x).T).argmax(0),
    "threshold": lambda m, x: (m.one(x).sigmoid()[:, 0] > 0.2).long(),
    "threshold of the logit": lambda m, x: (m.one(x).flatten() >= 0.7).int(),
    "threshold after a sigmoid layer": lambda m, x: (m.squashed(x)[:, 0] > 0.3).float(),
    "threshold of a softmax": lambda m, x: (m.two(x).softmax(1)[:, 1] > 0.3).long(),
    "one class against the rest": lambda m, x: (m.a(x).softmax(1)[:, 2] > 0.2).long(),
    "below a distance": lambda m, x: (m.encoder(x + 0.2).norm(dim=1) < 3.5).long(),
    "turned round": lambda m, x: torch.where(m.one(x)[:, 0].sigmoid() < 0.6, 0, 1),
    "one score above another": lambda m, x: (m.two(x)[:, 1] > m.two(x)[:, 0]).long(),
    "rounded": lambda m, x: m.one(x).sigmoid().round()[:, 0],
    "ordinal": lambda m, x: (m.levels(x).sigmoid() > 0.5).sum(1),
    "ordinal, conditional": lambda m, x: (m.levels(x).sigmoid().cumprod(1) > 0.3).sum(1),
    "ordinal, rounded": lambda m, x: (m.one(x)[:, 0] + 1).round().clamp(0, 3).long(),
    "ordinal, in buckets": lambda m, x: torch.bucketize(m.one(x)[:, 0], torch.tensor([-0.5, 0.5])),
}


def timm_accuracy(m, scores, y):
    best = scores.topk(2, 1, True, True)[1].t()
    return best.eq(y.reshape(1, -1).expand_as(best))[:1].float().mean()


# Ways to judge a score for each of four classes.
JUDGES = {
    "cross entropy": lambda m, scores, y: F.cross_entropy(scores, y),
    "a loss module": lambda m, scores, y: m.criterion(scores, y),
    "negative log likelihood": lambda m, scores, y: F.nll_loss(scores.log_softmax(-1), y),
    "a loss of one's own": lambda m, scores, y: m.focal(scores, y),
    "a metric": lambda m, scores, y: m.accuracy(scores, y),
    "a metric of classes": lambda m, scores, y: m.accuracy.update(scores.argmax(1), y),
    "a function of torchmetrics": lambda m, scores, y: tm.accuracy(
        scores.softmax(1), y, "multiclass", num_classes=4
    ),
    "compared": lambda m, scores, y: scores.argmax(1, keepdim=True).eq(y.view(-1, 1)).sum().item(),
    "top k": timm_accuracy,
    "kept for the epoch's end": lambda m, scores, y: m.kept.append(scores.argmax(1).cpu()),
    "handed to NumPy": lambda m, scores, y: (scores.argmax(1).numpy() == y.numpy()).mean(),
    "probabilities kept": lambda m, scores, y: m.kept.append(scores.softmax(1).numpy()),
}


def comparing(predict):
    return lambda m, x, y: m.log("accuracy", (predict(m, x) == y).float().mean())


def validate(module, tensors, *callbacks, batch_size=16, **options):
    """Return the scalars and the stored pass."""
    trainer = L.Trainer(callbacks=list(callbacks) or [xai.Recorder()], logger=False, **QUIET | options)
    data = tensors if isinstance(tensors, DataLoader) else DataLoader(TensorDataset(*tensors), batch_size)
    (scalars,) = trainer.validate(module, data, verbose=False)
    return scalars, xai.load_run(".").last()


def predictions(stored):
    return stored.ledger()["prediction"].to_pylist()
