"""TrainingAudit against cleanlab, its share of a training, and the search for copies."""

import tempfile
import time
from contextlib import redirect_stdout

import lightning as L
import numpy as np
import pyarrow as pa
import torch
from cleanlab.filter import find_label_issues
from harness import DEVICE, figure, loader, record, timed
from noisy import SIMILAR, Classifier, corrupted, data_sets
from robust import garments, network
from sklearn.model_selection import KFold
from torch.utils.data import DataLoader, TensorDataset
from workloads import model

import lightning_xai as xai
from lightning_xai.functional.discovery.duplicates import Duplicates
from lightning_xai.functional.discovery.signatures import signatures
from lightning_xai.model.fingerprints import sample_hashes
from lightning_xai.records.sightings import SampleSignatures


def _fit(net, inputs, labels, epochs, folder, *callbacks):
    torch.manual_seed(1)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = L.Trainer(
        callbacks=list(callbacks),
        max_epochs=epochs,
        logger=False,
        default_root_dir=folder,
        accelerator=DEVICE,
        **quiet,
    )
    validation = loader(inputs[: len(inputs) // 6].flip(-1), labels[: len(inputs) // 6], 256)
    trainer.fit(Classifier(net), DataLoader(TensorDataset(inputs, labels), 64, shuffle=True), validation)
    return net.cpu().eval()


def _ours(data, labels):
    with tempfile.TemporaryDirectory() as folder:
        _fit(data.network(), data.inputs, labels, data.epochs, folder, xai.TrainingAudit(every_n_epochs=99))
        alarm = any(
            "alarm" in name and "wrong_labels" in name for name in xai.load_run(folder).last("train").findings
        )
        return set(xai.functional.suspect_labels(folder, "train")["id"].to_pylist()), alarm


def _cleanlab(data, labels):
    chances = torch.zeros(len(labels), int(labels.max()) + 1)
    for some, others in KFold(3, shuffle=True, random_state=0).split(labels):
        net = _fit(data.network(), data.inputs[some], labels[some], data.epochs // 2, None)
        chances[others] = net(data.inputs[others]).softmax(1).detach()
    return set(np.flatnonzero(find_label_issues(labels.numpy(), chances.numpy(), n_jobs=1)).tolist())


def wrong_labels(folder):
    for data in data_sets(folder, 30_000):
        for share, similar in ((0, False), (0.02, False), (0.1, False), (0.3, False), (0.2, True)):
            if similar and data.name not in SIMILAR:
                continue
            labels = corrupted(data, share, similar, seed=7)
            wrong = set((labels != data.labels).nonzero()[:, 0].tolist())
            (ours, alarm), theirs = _ours(data, labels), _cleanlab(data, labels)
            scores = [
                f"{2 * len(one & wrong) / (len(one) + len(wrong)):.2f}" if wrong else ""
                for one in (ours, theirs)
            ]
            flagged = " / ".join(f"{len(one) / len(labels):.1%}" for one in (ours, theirs))
            record(
                "labels",
                data=data.name,
                planted=f"{share:.0%}{' of similar classes' * similar}",
                f1=scores[0],
                peer_f1=scores[1],
                flagged=flagged,
                alarm="yes" if alarm else "no",
            )


class _Stopwatch:
    """Adds up the time inside callbacks' hooks. Two whole runs differ by more than that."""

    def __init__(self, callbacks):
        self.seconds = 0.0
        for callback in callbacks:
            for name in vars(L.Callback):
                if name.startswith("on_") or name in ("setup", "teardown"):
                    setattr(callback, name, self._timed(getattr(callback, name)))

    def _timed(self, hook):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = hook(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result

        return call


def audit_cost(_):
    images, labels = (one[:12_000].cpu() for one in garments(True, list(range(10))))
    coloured = torch.nn.functional.pad(images, (2,) * 4).expand(-1, 3, -1, -1).contiguous()
    for name, make, inputs in (
        ("small CNN", lambda: model("small CNN"), coloured),
        ("two-layer CNN", lambda: network("CNN", 10), images),
    ):
        for what, callbacks in (
            ("TrainingAudit", [xai.Recorder(every_n_epochs=5), xai.TrainingAudit(every_n_epochs=5)]),
            ("default_callbacks()", xai.default_callbacks()),
        ):
            watch = _Stopwatch(callbacks[what == "TrainingAudit" :])
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
                start = time.perf_counter()
                _fit(make().train(), inputs, labels, 10, folder, *callbacks)
                whole = time.perf_counter() - start
                name_of = "training_audit/val/seconds"
                own = watch.seconds + (what == "TrainingAudit") * sum(
                    one.scalars.get(name_of, 0) for one in xai.load_run(folder).passes
                )
            figure(
                f"time in the hooks of `{what}`, 10 epochs of the {name} on 12,000 + 2,000 images",
                f"{own / whole:.1%} of {whole:.0f} s",
            )


def copies(_):
    """A million images, each a blend of three garments. Two thousand are noisy copies of others."""
    pool, random, parts = garments(True, list(range(10)))[0].cpu(), torch.Generator().manual_seed(0), []
    for _ in range(100):
        blends = pool[torch.randint(len(pool), (3, 10_000), generator=random)].mean(0)
        blends[-20:] = (blends[:20] + 0.02 * torch.randn(blends[:20].shape, generator=random)).clamp(0, 1)
        parts.append((signatures(blends, "pictures", None).half(), sample_hashes(blends)))
    known = SampleSignatures(
        pa.array(range(10**6)), *(torch.cat(one).numpy() for one in zip(*parts, strict=True))
    )
    found = timed(lambda: Duplicates(known, False).within)
    planted = int((found.result.rows - found.result.twins == 9980).sum())
    figure(
        "search for 2,000 noisy copies among 1,000,000 images",
        f"{planted / 2000:.1%} of them and {len(found.result.rows) - planted} other pairs, "
        f"in {found.seconds:.0f} s and {found.megabytes:.0f} MB",
    )
