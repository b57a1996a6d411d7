"""Models, data and Trainers that the tests share."""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import lightning_xai as xai
from lightning_xai.callbacks.base import Observer

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def network(classes=3, channels=3, seed=0, dropout=0.0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = nn.Sequential(
            *(nn.Conv2d(channels, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
            *(nn.Conv2d(6, 8, 3, stride=2, padding=1), nn.ReLU(inplace=True)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(8, classes)),
        )
    with torch.no_grad():  # so that predictions differ from sample to sample
        net[-1].weight *= 20
        net[-1].bias -= net.eval()(images(32, classes, channels, seed=99)[0]).mean(0)
    return net.train()


def images(count=40, classes=3, channels=3, seed=0, size=(8, 8)):
    """Noise, with a brighter band whose place is the label."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % max(classes, 2)
    pixels = torch.rand(count, channels, *size, generator=generator) * 0.7
    for label in labels.unique():
        pixels[labels == label, label % channels, 2 * label % size[0]] += 0.3
    return pixels, labels


def loader(count=40, batch_size=16, classes=3, seed=0, **options):
    return DataLoader(TensorDataset(*images(count, classes, seed=seed)), batch_size, **options)


def dict_loader(count=40, batch_size=16, classes=3, **options):
    pixels, labels = images(count, classes)
    data = StackDataset(
        image=pixels,
        label=labels,
        name=[f"{index:03d}.png" for index in range(count)],
        camera=["left" if index % 4 else "right" for index in range(count)],
        age=torch.arange(count) + 0.5,
        video=torch.arange(count) // 5,
    )
    return DataLoader(data, batch_size, **options)


class Module(L.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = network() if net is None else net

    def forward(self, inputs):
        return self.net(inputs)

    def logits(self, inputs):
        return self(inputs)

    def loss(self, batch):
        inputs, labels = (batch["image"], batch["label"]) if isinstance(batch, dict) else batch[:2]
        logits = self.logits(inputs)
        if logits.shape[1:] in ((), (1,)):
            return F.binary_cross_entropy_with_logits(logits.reshape(-1), labels.to(logits))
        return F.cross_entropy(logits, labels)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=1, sync_dist=True)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self.loss(batch), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def trainer(*callbacks, **options):
    defaults = {"max_epochs": 2, "enable_checkpointing": False, "logger": TensorBoardLogger("logs")}
    return L.Trainer(callbacks=list(callbacks), **{**QUIET, **defaults, **options})


def fit(*callbacks, module=None, validation=None, **options):
    fitted = trainer(*callbacks, **options)
    fitted.fit(
        Module() if module is None else module, loader(seed=1), loader() if validation is None else validation
    )
    return fitted


def evaluate(model, data, *callbacks, **options):
    return xai.evaluate(model, data, callbacks, **{**QUIET, **options})


OBSERVERS = [
    kind
    for name in xai.__all__
    if isinstance(kind := getattr(xai, name), type) and issubclass(kind, Observer)
]
_ARGUMENTS = {
    "IntegratedGradients": {"steps": 3},
    "SmoothGrad": {"num_samples": 2},
    "ShortcutScan": {"window": 2, "stride": 2, "count": 12, "peaks": True},
    "MapQuality": {"methods": ["saliency"]},
    "PGD": {"steps": 2, "epsilons": [0.01]},
    "Interventions": {"conditions": {"noise": xai.Noise(0.2), "dark": xai.Brightness(0.5)}},
    "LIME": {"masker": xai.ImageMasker("grid", 0, count=4)},
    "SHAP": {"masker": xai.ImageMasker("grid", 0, count=4)},
    "StrongAttack": {"epsilons": [0.1]},
    "Anchors": {"masker": xai.ImageMasker("grid", 0, count=4)},
}


def classes_for(kind):
    return 1 if kind is xai.PrecisionRecall else 3


def fit_one(callback, **options):
    classes = classes_for(type(callback))
    fitted = trainer(callback, **options)
    fitted.fit(Module(network(classes)), loader(seed=1, classes=classes), dict_loader(12, classes=classes))
    return fitted


def make(kind, **options):
    return kind(**_ARGUMENTS.get(kind.__name__, {}), **options)


def every_observer():
    """All that suit three classes."""
    return [make(kind) for kind in OBSERVERS if kind is not xai.PrecisionRecall]


def one_per_family():
    """For tests of the engine, where all callbacks would prove no more."""
    kinds = (
        xai.Recorder,
        xai.SliceMetrics,
        xai.PairedErrors,
        xai.Saliency,
        xai.GradCAM,
        xai.FGSM,
        xai.SuspectLabels,
    )
    return [make(kind) for kind in kinds]


def passes(fitted):
    return [one for one in xai.load_run(fitted.log_dir or ".").passes if one.stage != "train"]


def events(log_dir):
    return EventAccumulator(str(log_dir), {"images": 0, "tensors": 0}).Reload()


def figures(scalars):
    """Our scalars, without the timings and the comparison with the module's own."""
    return {n: value for n, value in scalars.items() if "/" in n and not n.endswith(("seconds", "verified"))}


def column(table, name):
    return np.array(table[name].to_pylist())


VERTICAL = np.zeros((8, 8))
VERTICAL[2:6, 3:5] = 1


def strokes(changed_corner=False):
    """Label 0 is a vertical stroke and label 1 a horizontal one. The corner repeats the label."""
    labels = np.arange(40) % 2
    pixels = np.where(labels[:, None, None], VERTICAL.T, VERTICAL)
    pixels[:, :2, :2] = (1 - labels if changed_corner else labels)[:, None, None]
    pixels = (pixels + np.random.default_rng(2).normal(0, 0.02, pixels.shape)).clip(0, 1)
    return torch.tensor(pixels[:, None], dtype=torch.float32), torch.tensor(labels)


def stroke_model(kind):
    """A reads the corner; B reads the shape."""
    corner = np.zeros((8, 8))
    corner[:2, :2] = 4.27510118 / 4
    weights = {"A": (corner, -2.13559589), "B": (3.21050027 * (VERTICAL.T - VERTICAL) / 4, -0.00190594)}
    linear = nn.Linear(64, 1)
    linear.weight.data = torch.tensor(weights[kind][0], dtype=torch.float32).view(1, 64)
    linear.bias.data.fill_(weights[kind][1])
    return nn.Sequential(nn.Flatten(), linear)


FROG = [0.000444, 0.001989, 0.042633, 0.033226, 0.879853, 0.958524, 0.986611, 0.988863]
FROG += [0.000794, 0.001239, 0.024486, 0.018585, 0.977022, 0.991281, 0.994823, 0.995450]
QUARTERS = torch.arange(4).view(2, 2).repeat_interleave(2, 0).repeat_interleave(2, 1)


class Frog(nn.Module):
    """The probabilities of two classes for each choice of an image's four quarters."""

    def forward(self, pixels):
        bits = (pixels[:, 0, ::2, ::2].flatten(1) > 0).long()
        frog = torch.tensor(FROG, dtype=torch.float64)[(bits * torch.tensor([8, 4, 2, 1])).sum(1)]
        return torch.stack([1 - frog, frog], 1)


def sentiment(texts):
    """Negative, neutral or positive: "good" and "bad" decide, and "not" flips either."""
    words = [text.split() for text in texts]
    moods = [(("good" in w) - ("bad" in w)) * (-1 if "not" in w else 1) for w in words]
    return np.eye(3)[np.array(moods) + 1] * 0.97 + 0.01


def tokenizer():
    """A WordPiece tokenizer in which "unwatchable" is three tokens."""
    from transformers import BertTokenizer

    tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] the movie was not good bad fine un ##watch ##able , . a book"
    return BertTokenizer({token: index for index, token in enumerate(tokens.split())})


def bert():
    import transformers

    config = transformers.BertConfig(
        vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5
    )
    return transformers.BertForSequenceClassification(config).eval()


class Spy:
    """A model that remembers what it was asked."""

    def __init__(self, model):
        self.model, self.batches = model, []

    def __call__(self, inputs):
        self.batches.append(inputs)
        return self.model(inputs)

    @property
    def queries(self):
        return sum(map(len, self.batches))
