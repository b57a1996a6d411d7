"""The cost of leaving the callbacks on, slice metrics against Fairlearn, and growth with size."""

import tempfile
import tracemalloc
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import pyarrow as pa
import torch
from fairlearn.metrics import MetricFrame
from harness import DEVICE, race
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn import metrics
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from workloads import workload

import lightning_xai as xai
from lightning_xai import functional as F

KEPT_POOLS = []  # Arrow's buffers must not outlive the pool that counted them


class Plain(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def validation_step(self, batch):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())


def validator(folder, *callbacks):
    options = {
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "accelerator": DEVICE,
        "devices": 1,
    }
    return L.Trainer(callbacks=list(callbacks), logger=TensorBoardLogger(folder), **options)


def overhead(data):
    """The ratio is plain validation's time over ours, so 0.91 is a cost of 10%."""
    net, _, inputs, labels = workload(data, "ResNet-18", 200)
    batches = DataLoader(
        Subset(TensorDataset(inputs.cpu(), labels.cpu()), [n % 200 for n in range(2000)]), 32
    )
    with tempfile.TemporaryDirectory() as folder:

        def run(*callbacks):
            trainer = validator(folder, *callbacks)
            return lambda: trainer.validate(Plain(net), batches, verbose=False)[0]

        def cost(ours, theirs):
            own = sum(value for name, value in ours.items() if name.endswith("/seconds"))
            accuracies = f"accuracy {ours['recorder/val/accuracy']:.3f}, plain {theirs['accuracy']:.3f}"
            return f"{accuracies}; the callbacks logged {own:.1f} s"

        ours = {
            f"callback, {samples}": run(xai.SliceMetrics(), xai.PairedErrors(), xai.GradCAM(samples=samples))
            for samples in ("probes", "all")
        }
        work = "Ledger, slices, paired errors and Grad-CAM, ResNet-18, 2,000 at 224 px"
        race(work, "plain validation", {"": run()}, ours, cost, rounds=3)


def slices(data):
    random = np.random.default_rng(0)
    for rows in (10_000, 1_000_000):
        labels, site = random.integers(2, size=rows), random.integers(100, size=rows)
        predictions = np.where(random.random(rows) < 0.8, labels, 1 - labels)
        figures = {
            name: getattr(metrics, f"{name}_score") for name in ("accuracy", "precision", "recall", "f1")
        }

        def fairlearn(labels=labels, predictions=predictions, site=site, figures=figures):
            return MetricFrame(
                metrics=figures, y_true=labels, y_pred=predictions, sensitive_features=site
            ).by_group

        def error(ours, theirs):
            gaps = ours.select(list(theirs)).to_pandas().to_numpy() - theirs.to_numpy()
            return f"error {np.abs(gaps).max():.0e}"

        ours = {"function": lambda args=(predictions, labels, {"site": site}): F.slice_metrics(*args)}
        race(f"Slice metrics, {rows:,} rows, 100 slices", "Fairlearn", {"": fairlearn}, ours, error)


def fixed_cost(data):
    net, title, inputs, labels = workload(data, "small CNN", 64)
    callbacks = [
        xai.Recorder(bounds=None),
        xai.SliceMetrics(),
        xai.PairedErrors(),
        xai.Interventions({"blur": xai.Blur()}),
    ]
    callbacks += [xai.Saliency(), xai.GradCAM(), xai.Occlusion(16, 16), xai.FGSM()]
    with tempfile.TemporaryDirectory() as folder:
        trainer, batches = (
            validator(folder, *callbacks),
            DataLoader(TensorDataset(inputs.cpu(), labels.cpu()), 64),
        )
        passes = [trainer.validate(Plain(net), batches, verbose=False)[0] for _ in range(9)][4:]
    costs = [
        f"{c.name} {1000 * np.median([p[f'{c.name}/val/seconds'] for p in passes]):.0f}" for c in callbacks
    ]
    print(f"\nMilliseconds per pass, {title}: {', '.join(costs)}.")


class Indices(Dataset):
    """Makes its batches as it goes, so that only the callbacks' memory grows with the count."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitems__(self, indices):
        return torch.randn(len(indices), 8), torch.tensor(indices) % 1000


def _grow(count, pool):
    net, batches = torch.nn.Linear(8, 1000), DataLoader(Indices(count), 1000, collate_fn=tuple)
    with tempfile.TemporaryDirectory() as folder:
        trainer = validator(folder, xai.SliceMetrics())
        (scalars,) = trainer.validate(Plain(net), batches, verbose=False)
        stored = sum(file.stat().st_size for file in Path(folder).rglob("passes/**/*.*"))
        ledger = xai.load_run(trainer.log_dir).ledger()
        tracemalloc.start()
        pa.set_memory_pool(pool)
        validator(folder, xai.Recorder()).validate(Plain(net), batches, verbose=False)
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
        tracemalloc.stop()
    print(
        f"\n{count:,} samples of 1,000 classes: Recorder {scalars['recorder/val/seconds']:.2f} s, "
        f"SliceMetrics {scalars['slices/val/seconds']:.2f} s. Bytes per sample: "
        f"{ledger.nbytes / count:.0f} in the ledger, {peak / count:.0f} at the Recorder's peak, "
        f"{stored / count:.0f} on disk."
    )


def growth(data):
    for count in (100_000, 1_000_000):
        KEPT_POOLS.append(pa.proxy_memory_pool(pa.system_memory_pool()))
        _grow(count, KEPT_POOLS[-1])
    net, _, inputs, labels = workload(data, "small CNN", 64)
    with tempfile.TemporaryDirectory() as folder:
        trainer = validator(folder, xai.SliceMetrics(), xai.PairedErrors(), xai.Saliency(), xai.GradCAM())
        batches, held = DataLoader(TensorDataset(inputs.cpu(), labels.cpu()), 64), []
        for _ in range(200):
            trainer.validate(Plain(net), batches, verbose=False)
            held.append(psutil.Process().memory_info().rss / 2**20)
    print(f"\nMemory after 20, 100 and 200 passes: {held[19]:.0f}, {held[99]:.0f} and {held[199]:.0f} MB.")
