"""Three faults are planted in real digits, and `default_callbacks()` names them. A clean run has none.

A watermark in the corner gives the class away. One validation image in six comes from a dark camera, which
training never saw. And 3% of the labels are wrong.

    python examples/findings.py [--log-dir runs/findings]
"""

import argparse
import logging
import warnings

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from shortcut import DigitClassifier, make_data
from torch.utils.data import DataLoader

import lightning_xai as xai


def plant(data, dark_share, random):
    """Darken some images, and give 3% of all another label. Return which those are."""
    images, labels = data.datasets["image"], data.datasets["label"]
    images[torch.rand(len(labels), generator=random) < dark_share] *= 0.1
    wrong = torch.randperm(len(labels), generator=random)[: round(0.03 * len(labels))]
    labels[wrong] = (labels[wrong] + torch.randint(1, 10, wrong.shape, generator=random)) % 10
    return set(wrong.tolist())


def train(name, faulty, log_dir, seed):
    L.seed_everything(seed, verbose=False)
    training, validation = make_data(correlation=float(faulty), seed=seed, noise=0.1, strength=1)
    random = torch.Generator().manual_seed(seed)
    planted = plant(validation, 1 / 6, random) if faulty else set()
    trainer = L.Trainer(
        max_epochs=15,
        devices=1,
        callbacks=xai.default_callbacks(),
        logger=TensorBoardLogger(log_dir, name, default_hp_metric=False),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    print(f"\n{name}")
    trainer.fit(DigitClassifier(), DataLoader(training, 32, shuffle=True), DataLoader(validation, 250))
    if planted:
        suspects = set(xai.functional.suspect_labels(trainer.log_dir)["id"].to_pylist())
        print(
            f"  Its {len(suspects)} suspects hold {len(planted & suspects)} of {len(planted)} wrong labels."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log-dir", default="runs/findings")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    train("faulty", True, arguments.log_dir, arguments.seed)
    train("clean", False, arguments.log_dir, arguments.seed)
