"""The cost of leaving the callbacks on, slice metrics against Fairlearn, and growth with size."""

import json
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import pyarrow as pa
import torch
from fairlearn.metrics import MetricFrame
from harness import DEVICE, figure, race, record, timed
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn import metrics
from sliceline import Slicefinder
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from workloads import workload

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.dashboard.library import Library
from lightning_xai.dashboard.views import Views

KEPT_POOLS = []  # Arrow's buffers must not outlive the pool that counted them


class Plain(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def validation_step(self, batch):
        self.log("accuracy", float((self.net(batch[0]).argmax(1) == batch[1]).float().mean()))


def validator(folder, *callbacks):
    options = {
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "accelerator": DEVICE,
        "devices": 1,
    }
    return L.Trainer(callbacks=list(callbacks), logger=TensorBoardLogger(folder), **options)


class InSteps:
    """Adds up the time of the module's own steps."""

    def __init__(self, module):
        self.seconds, step = 0.0, module.validation_step

        def timed_step(batch):
            start = time.perf_counter()
            step(batch)
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            self.seconds += time.perf_counter() - start

        module.validation_step = timed_step


def whole_runs(title, module, batches, callbacks, turns=(0, 1, 1, 0, 1, 0, 0, 1)):
    """Record the mean time of validations without and with callbacks, in balanced order, after a warm-up."""
    clock, seconds = InSteps(module), ([], [])
    with tempfile.TemporaryDirectory() as folder:
        trainers = validator(folder), validator(folder, *callbacks)
        for trainer in trainers:
            trainer.validate(module, batches, verbose=False)
        for side in turns:
            clock.seconds = 0
            whole = timed(partial(trainers[side].validate, module, batches, verbose=False)).seconds
            seconds[side].append((whole, whole - clock.seconds))
    (plain, before), (ours, outside) = (np.mean(side, 0) for side in seconds)
    record(
        "overhead",
        work=title,
        plain=f"{plain:.3g}",
        ours=f"{ours:.3g}",
        added=f"{ours / plain - 1:+.1%}",
        outside=f"{(outside - before) / plain:+.1%}",
    )


def _overhead(data, count, **options):
    net, _, inputs, labels = workload(data, "ResNet-18", 192)
    batches = DataLoader(
        Subset(TensorDataset(inputs.cpu(), labels.cpu()), [n % 192 for n in range(count)]), 32
    )
    title = f"Ledger, slices, paired errors and Grad-CAM of all, ResNet-18, {count:,} at 224 px"
    whole_runs(
        title,
        Plain(net),
        batches,
        [xai.SliceMetrics(), xai.PairedErrors(), xai.GradCAM(samples="all")],
        **options,
    )


def overhead(data):
    _overhead(data, 2000, turns=(0, 1, 1, 0))


def small_sets(data):
    _overhead(data, 384)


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
        f"{type(c).__name__} {1000 * np.median([p[f'{c.name}/val/seconds'] for p in passes]):.0f}"
        for c in callbacks
    ]
    figure(f"milliseconds per pass, {title}", ", ".join(costs))


class Indices(Dataset):
    """Makes its batches as it goes, so that only the callbacks' memory grows with the count."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitems__(self, indices):
        return torch.randn(len(indices), 8), torch.tensor(indices) % 1000


def _serving(log_dir):
    views, here = Views(Library.under(log_dir)), [".", 1]
    questions = [
        ["slices", *here, "slices"],
        ["errors", *here, "slices", "label=7", 0],
        ["errors", *here, "", None, 9],
    ]
    questions += [["paired", *here, *here], ["cell", *here, *here, "both_wrong", 0]]
    answers = [timed(lambda q=question: views.answer(json.dumps(q))) for question in questions]
    assert not any("error" in answer.result for answer in answers)
    return max(answer.seconds for answer in answers)


def _grow(count, pool):
    net, batches = torch.nn.Linear(8, 1000), DataLoader(Indices(count), 1000, collate_fn=tuple)
    with tempfile.TemporaryDirectory() as folder:
        trainer = validator(folder, xai.SliceMetrics())
        (scalars,) = trainer.validate(Plain(net), batches, verbose=False)
        stored = sum(file.stat().st_size for file in Path(folder).rglob("passes/**/*.*"))
        ledger = xai.load_run(trainer.log_dir).ledger()
        serving = _serving(trainer.log_dir)
        tracemalloc.start()
        pa.set_memory_pool(pool)
        validator(folder, xai.Recorder()).validate(Plain(net), batches, verbose=False)
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
        tracemalloc.stop()
    figure(
        f"{count:,} samples of 1,000 classes",
        f"Recorder {scalars['recorder/val/seconds']:.2f} s, "
        f"SliceMetrics {scalars['slices/val/seconds']:.2f} s, the XAI tab's slowest view {serving:.2f} s",
    )
    figure(
        f"bytes per sample, of {count:,}",
        f"{ledger.nbytes / count:.0f} in the ledger, {peak / count:.0f} at the Recorder's peak, "
        f"{stored / count:.0f} on disk",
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
    figure("memory after 20, 100 and 200 passes", f"{held[19]:.0f}, {held[99]:.0f} and {held[199]:.0f} MB")


def _planted(count):
    random = np.random.default_rng(0)
    columns = random.integers(5, size=(count, 20))
    planted = (columns[:, 3] == 1) & (columns[:, 7] == 2) & (columns[:, 11] == 0)
    return columns, planted, random.random(count) < np.where(planted, 0.6, 0.05)


def _overlap(mask, planted):
    return f"{(mask & planted).sum() / (mask | planted).sum():.2f}"


def finder(data):
    """The peer gets few rows, because it needs over 20 GB for 20,000."""
    columns, planted, wrong = _planted(5000)

    def ours():
        return F.find_slices(~wrong, dict(enumerate(columns.T)))[0].mask

    def peer():
        search = Slicefinder(0.95, k=1, max_l=3, min_sup=10, verbose=False)
        return search.fit(columns, wrong * 1.0).transform(columns)[:, 0] > 0

    def overlaps(mine, theirs):
        return f"overlap with the planted slice {_overlap(mine, planted)}, peer {_overlap(theirs, planted)}"

    race("Slice search, 5,000 rows, 20 attributes", "sliceline", {"": peer}, {"function": ours}, overlaps, 1)
    columns, planted, wrong = _planted(1_000_000)
    large = timed(ours)
    figure(
        "slice search in 1,000,000 rows of 20 attributes",
        f"{large.seconds:.1f} s, overlap with the planted slice {_overlap(large.result, planted)}",
    )
