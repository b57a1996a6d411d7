"""A gate passes only on its own job's results about the right samples, and fails only with cause."""

import argparse
import os
import pathlib
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import fsspec
import lightning as L
import pytest
import torch
import torch.nn.functional as F
from fsspec.implementations.local import LocalFileSystem
from kit import Module, evaluate, images, loader, network, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import lightning_xai as xai
from lightning_xai.cli import main
from lightning_xai.engine import publisher
from lightning_xai.model.checkpoints import read_weights
from lightning_xai.records.files import claim_number, writing
from lightning_xai.records.spreadsheets import read_csv
from lightning_xai.render.writers import Pages


def validated(gate, data, *callbacks, module=None, **options):
    validating = trainer(*callbacks, gate, **options)
    validating.validate(module or Module(), data, verbose=False)
    return validating


@pytest.mark.parametrize("folder", ["calls", "memory://claims/calls"])
def test_jobs_that_start_together_get_different_numbers(folder, monkeypatch):
    together, exists = threading.Barrier(4), LocalFileSystem.exists

    def slow_exists(self, path):  # widens the gap between a look and a creation
        found = exists(self, path)
        time.sleep(0.001)
        return found

    def claim(_):
        together.wait()
        return claim_number(folder)

    monkeypatch.setattr(LocalFileSystem, "exists", slow_exists)
    # The memory file system cannot list a folder while another thread writes, which a real store can.
    memory, lock = type(fsspec.filesystem("memory")), threading.RLock()
    for name in ("ls", "exists", "_open", "rm_file", "mkdir", "makedirs"):

        def locked(*arguments, original=getattr(memory, name), **options):  # noqa: B008
            time.sleep(0.0002)
            with lock:
                return original(*arguments, **options)

        monkeypatch.setattr(memory, name, locked)
    with ThreadPoolExecutor(4) as pool:
        numbers = list(pool.map(claim, range(24)))
    assert len(set(numbers)) == 24


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else():
    pathlib.Path("out").mkdir()
    pathlib.Path("out/file").write_text("old")
    with pytest.raises(OSError, match="full"), writing("out/file") as file:
        file.write(b"new")
        raise OSError("The disk is full.")
    assert len(list(pathlib.Path("out").iterdir())) == 1 and pathlib.Path("out/file").read_text() == "old"


@pytest.mark.parametrize("metric", ["recorder/val/loss", "val_loss"])
def test_a_baseline_must_be_about_the_same_samples(metric):
    baseline = validated(xai.Gate(metric, min=0), loader(), xai.Recorder()).log_dir

    def run(data, **options):
        return validated(xai.Gate(metric, baseline=baseline, max_rise=100), data, xai.Recorder(), **options)

    with pytest.raises(xai.GateFailed, match="baseline has 40 samples in val, and this run has 16"):
        run(loader(), limit_val_batches=1)
    with pytest.raises(xai.GateFailed, match="baseline has other labels in val"):
        run(loader(classes=2))
    run(DataLoader(TensorDataset(*images(size=(12, 12))), 7, shuffle=True))


def test_a_wildcard_over_loaders_fails_on_one_that_gave_nothing():
    pixels, labels = images()
    unlabelled = DataLoader(TensorDataset(pixels, torch.full_like(labels, -100)), 16)
    with pytest.raises(xai.GateFailed, match="val_1 gave no labelled predictions"):
        validated(xai.Gate("recorder/val_*/accuracy", min=0), [loader(), unlabelled])
    validated(xai.Gate("recorder/val_0/accuracy", min=0), [loader(), unlabelled])


@pytest.mark.parametrize(("size", "wrong", "outcome"), [(3, 0, "within"), (3, 1, "skipped"), (8, 8, "below")])
def test_a_small_slice_counts_with_the_better_end_of_its_interval(size, wrong, outcome):
    labels = torch.arange(100) % 3
    logits = 5.0 * F.one_hot(torch.where(torch.arange(100) < wrong, (labels + 1) % 3, labels))
    sites = ["rare"] * size + ["usual"] * (100 - size)
    data = DataLoader(StackDataset(image=logits, label=labels, site=sites), 50)
    net = nn.Linear(3, 3, bias=False)
    nn.init.eye_(net.weight)
    gate = xai.Gate("slices/val/site=*/accuracy", min=0.8)
    try:
        validated(gate, data, xai.SliceMetrics(["site"]), module=Module(net))
    except xai.GateFailed:
        assert outcome == "below"
    assert gate.verdict.passed == (outcome != "below")
    assert ("too small to tell: slices/val/site=rare/accuracy" in gate.verdict.reason) == (
        outcome == "skipped"
    )


def test_a_small_slice_that_a_gate_names_is_not_skipped():
    pixels, labels = images()
    data = DataLoader(StackDataset(image=pixels, label=labels, site=["rare"] * 3 + ["usual"] * 37), 16)
    nn.init.zeros_((net := network())[-1].weight)  # it always predicts one class, so one of three is right
    gate = xai.Gate("slices/val*/site=rare/accuracy", min=0.5)
    with pytest.raises(xai.GateFailed, match=r"site=rare/accuracy is 0\.333333"):
        validated(gate, data, xai.SliceMetrics(["site"]), module=Module(net))


def test_a_small_slice_whose_metric_is_undefined_is_skipped_and_named():
    class Regressor(Module):
        def loss(self, batch):
            return F.mse_loss(self(batch["image"]), batch["label"])

    values = torch.cat([torch.ones(3), torch.linspace(-2, 2, 60)])[:, None]
    data = DataLoader(StackDataset(image=values, label=values + 0, site=["rare"] * 3 + ["usual"] * 60), 32)
    net = nn.Linear(1, 1)
    nn.init.ones_(net.weight), nn.init.constant_(net.bias, 0.1)
    gate = xai.Gate("slices/val/site=*/r2", min=0.9)
    validated(gate, data, xai.SliceMetrics(["site"]), module=Regressor(net))
    assert "too small to tell: slices/val/site=rare/r2" in gate.verdict.reason


def test_a_scalar_that_comes_only_in_some_epochs_does_not_stop_the_training():
    class Occasional(Module):
        def on_validation_epoch_end(self):
            if self.current_epoch == 2:
                self.log("val_f1", 0.75)

    gate = xai.Gate("val_f1", min=0.5)
    with pytest.warns(UserWarning, match="Nothing has logged 'val_f1' yet"):
        trainer(gate, max_epochs=3).fit(Occasional(), loader(), loader())
    assert gate.verdict.passed and gate.verdict.value == 0.75


@pytest.mark.parametrize("limit", [0, 1.1])
def test_a_job_that_is_resumed_after_its_last_epoch_gets_the_verdict_of_its_weights(limit):
    class Killed(L.Callback):
        def on_train_end(self, *_):
            raise SystemError

    def fit(*callbacks, **options):
        saver = ModelCheckpoint(".", "latest", enable_version_counter=False)
        made = trainer(*callbacks, saver, enable_checkpointing=True, logger=False)
        made.fit(Module(), loader(), loader(), **options)

    with pytest.raises(SystemError):
        fit(Killed(), xai.Gate("recorder/val/accuracy", min=limit))
    gate = xai.Gate("recorder/val/accuracy", min=limit)
    try:
        fit(gate, ckpt_path="latest.ckpt")
    except xai.GateFailed:
        assert limit
    assert gate.verdict.value == xai.load_run(".").last().scalars["recorder/val/accuracy"]
    assert gate.verdict.passed == (not limit)
    assert main(["check", ".", "--min", f"recorder/val/accuracy={limit}"]) == bool(limit)


class Creates:
    """Unpickling it would make a folder."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_weights_are_read_beside_objects_whose_code_is_not_run():
    net = network(seed=4).half()
    hyperparameters = {
        "path": pathlib.Path("data"),
        "config": OmegaConf.create({"sizes": [1, 2], "optimizer": {"lr": 0.1}}),
        "others": [argparse.Namespace(lr=1), defaultdict(list, a=[1]), {pathlib.Path("a")}, Creates(), net],
    }
    torch.save({"state_dict": net.state_dict(), "hyper_parameters": hyperparameters}, "foreign.ckpt")
    torch.testing.assert_close(read_weights("foreign.ckpt"), dict(net.state_dict()), rtol=0, atol=0)
    assert not pathlib.Path("unpickled").exists()
    found = evaluate(network(), loader(), ckpt_path="foreign.ckpt").scalars["recorder/val/loss"]
    assert found == pytest.approx(F.cross_entropy(net.float().eval()(images()[0]), images()[1]).item())
    torch.save(net, "whole.pt")
    with pytest.raises(ValueError, match="holds a pickled object"):
        read_weights("whole.pt")


def test_the_best_checkpoint_may_have_a_path_among_its_hyperparameters():
    class WithPath(Module):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()

        def on_validation_epoch_end(self):
            self.log("age", float(self.current_epoch))

    gate, saver = xai.Gate("calibration/val/ece", max=1, weights="best"), ModelCheckpoint(monitor="age")
    fitting = trainer(xai.Calibration(every_n_epochs=5), saver, gate, enable_checkpointing=True)
    fitting.fit(WithPath(pathlib.Path("data")), loader(), loader())
    best = evaluate(Module(), loader(), xai.Calibration(), ckpt_path=saver.best_model_path)
    assert gate.verdict.epoch == 0
    assert gate.verdict.value == pytest.approx(best.scalars["calibration/val/ece"])


def test_the_closing_pass_serves_a_step_that_takes_the_iterator():
    class Fetching(Module):
        def validation_step(self, dataloader_iter):
            self.log("val_loss", self.loss(next(dataloader_iter)[0]), batch_size=1)

    gate, module = xai.Gate("recorder/val/loss", min=0), Fetching()
    trainer(gate, max_steps=4, max_epochs=None).fit(module, loader(), loader())
    assert gate.verdict.value == pytest.approx(module.eval().loss(images()).item())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Only a fork copies a lock.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_until_the_pictures_are_drawn():
    lock, drawing = threading.Lock(), threading.Event()

    class Slow(Pages):
        def to_files(self, folder):
            with lock:
                drawing.set()
                time.sleep(0.2)

    thread = threading.Thread(target=publisher.show, args=([], Slow(), ".", 0))
    thread.start()
    drawing.wait()
    if (child := os.fork()) == 0:
        os._exit(int(lock.locked()))
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("last", ["", "Total,217.25,\n", ",217.25,SUM:\nAverage,72.41666,\n"])
def test_a_trailing_zero_and_rows_of_totals_leave_a_column_numeric(last):
    columns = read_csv(f"id,weight,site\n0,71.5,a\n1,80.25,b\n2,65.50,total\n{last}".encode(), "id")
    assert columns["id"].to_pylist() == ["0", "1", "2"]
    assert columns["weight"].to_pylist() == [71.5, 80.25, 65.5]
