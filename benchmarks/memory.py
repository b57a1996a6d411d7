"""What `default_callbacks()` adds to the peak memory of two validations of a tiny model, on large inputs."""

import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from harness import figure, timed
from processes import in_own_process
from records import validator
from torch import nn
from torch.utils.data import DataLoader, Dataset
from transformers import BertTokenizer

import lightning_xai as xai

# The shape of a sample, their number, the batch size, and the number of classes or labels.
INPUTS = {
    "rows of 5,000 features": ((5000,), 512, 64, 4),
    "texts of 5,120 tokens": ((5120,), 256, 16, 4),
    "images of 1024 px": ((3, 1024, 1024), 80, 4, 4),
    "volumes of 128 cubed": ((1, 128, 128, 128), 80, 4, 4),
    "20,000 classes": ((32,), 40_000, 256, 20_000),
    "500 labels": ((32,), 2000, 128, 500),
}


class Noise(Dataset):
    def __init__(self, name):
        self.name, (self.shape, self.count, _, self.classes) = name, INPUTS[name]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        values = torch.rand(self.shape, generator=(generator := torch.Generator().manual_seed(index)))
        if "labels" in self.name:
            return values, (torch.rand(self.classes, generator=generator) < 0.1).float()
        return (1000 * values).long() if "tokens" in self.name else values, index % self.classes


class Tiny(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        shape, *_, classes = INPUTS[name]
        self.first, self.last = (
            nn.Identity(),
            nn.Linear(4 if len(shape) > 1 or "tokens" in name else shape[0], classes),
        )
        if len(shape) > 1:
            self.first = (nn.Conv2d if len(shape) == 3 else nn.Conv3d)(shape[0], 4, 16, 16)
        elif "tokens" in name:
            self.first = nn.Embedding(1000, 4)

    def validation_step(self, batch):
        inputs, labels = batch
        features = self.first(inputs)
        if features.ndim > 2:
            features = features.flatten(2).mean(2) if inputs.is_floating_point() else features.mean(1)
        (F.binary_cross_entropy_with_logits if labels.ndim > 1 else F.cross_entropy)(
            self.last(features), labels
        )


def _measure(name):
    options = {"multilabel": True, "class_names": range(500)} if "labels" in name else {}
    if "tokens" in name:
        words = [*["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], *(f"w{index}" for index in range(995))]
        options = {"masker": xai.TextMasker(BertTokenizer({word: n for n, word in enumerate(words)}))}
    module, batches = Tiny(name), DataLoader(Noise(name), INPUTS[name][2])
    with tempfile.TemporaryDirectory() as folder:
        trainers = validator(folder), *[validator(folder, *xai.default_callbacks(**options)[:-1])] * 2
        plain, *ours = (
            timed(lambda own=own: own.validate(module, batches, verbose=False)) for own in trainers
        )
    added = max(one.megabytes for one in ours) - plain.megabytes
    return f"{added:+.0f} MB, and {ours[-1].seconds:.1f} s against {plain.seconds:.1f} s"


def memory(data):
    for name in INPUTS:
        figure(f"`default_callbacks()` on a tiny model, {name}", in_own_process(_measure, name))
