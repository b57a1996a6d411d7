"""Loaders, schedules, monitors, other callbacks, and resuming."""

import json
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from kit import (
    QUIET,
    Module,
    evaluate,
    events,
    every_observer,
    figures,
    fit,
    images,
    loader,
    network,
    one_per_family,
    passes,
    trainer,
)
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai


def approximately(scalars):
    return pytest.approx(figures(scalars), abs=1e-6, nan_ok=True)


@pytest.mark.parametrize(
    ("shape", "stage"), [(list, "val_1"), (lambda both: dict(zip("ab", both, strict=True)), "val_b")]
)
def test_each_loader_has_its_own_stage(shape, stage):
    both = fit(*one_per_family(), validation=shape([loader(), loader(25, seed=2)]))
    ours = xai.load_run(both.log_dir).last(stage).scalars
    alone = passes(fit(*one_per_family(), validation=loader(25, seed=2)))[-1].scalars
    renamed = {name.replace(stage, "val"): value for name, value in ours.items() if stage in name}
    assert figures(renamed) == approximately(alone)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"val_check_interval": 1, "max_epochs": 1}, [40] * 3),
        ({"limit_val_batches": 2}, [32] * 2),
        ({"fast_dev_run": True}, [16]),
        ({"check_val_every_n_epoch": 2, "max_epochs": 4}, [40] * 2),
        ({"check_val_every_n_epoch": None, "val_check_interval": 2}, [40] * 3),
    ],
)
def test_every_validation_is_a_pass(options, counts):
    fitted = fit(*one_per_family(), **options)
    stored = passes(fitted)
    assert [one.scalars["recorder/val/count"] for one in stored] == counts
    assert ["saliency/val/drift" in one.scalars for one in stored] == [False] + [True] * (len(counts) - 1)


def test_validating_twice_shows_no_change():
    run, module = trainer(*one_per_family()), Module()
    run.validate(module, loader(), verbose=False)
    (scalars,) = run.validate(module, loader(), verbose=False)
    drifts = [value for name, value in scalars.items() if name.endswith("/drift")]
    assert len(drifts) == 2 and drifts == pytest.approx([0] * len(drifts), abs=1e-9)
    assert scalars["paired/val/only_current"] == scalars["paired/val/only_reference"] == 0


def test_monitors_see_our_scalars_and_the_best_checkpoint_is_tested():
    name = "recorder/val/loss"
    checkpoint, module = ModelCheckpoint(monitor=name, mode="max"), Module()
    stopping = EarlyStopping(name, mode="max", patience=2)
    fitted = fit(
        checkpoint, stopping, *one_per_family(), module=module, max_epochs=30, enable_checkpointing=True
    )
    losses = [one.scalars[name] for one in passes(fitted)]
    assert float(checkpoint.best_model_score) == max(losses) and len(losses) == losses.index(max(losses)) + 3
    (tested,) = fitted.test(module, loader(), ckpt_path="best", verbose=False)
    assert tested["recorder/test/loss"] == pytest.approx(max(losses))


def test_thousands_of_slices_reach_monitors_and_tensorboard():
    rows = DataLoader(TensorDataset(*images(400), torch.arange(400)), 200)
    name = "slices/val/own=399/accuracy"
    recorder, checkpoint = xai.Recorder(attributes={"own": 2}), ModelCheckpoint(monitor=name)
    fitted = fit(recorder, xai.SliceMetrics("own"), checkpoint, validation=rows, enable_checkpointing=True)
    values, logged = [one.scalars[name] for one in passes(fitted)], events(fitted.log_dir)
    assert float(checkpoint.best_model_score) == min(values)
    assert [(e.step, e.value) for e in logged.Scalars(name)] == [
        (e.step, value) for e, value in zip(logged.Scalars("val_loss"), values, strict=True)
    ]


@pytest.mark.skipif(not hasattr(L.pytorch.callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
@pytest.mark.parametrize("order", [1, -1])
def test_the_averaged_weights_that_were_validated_are_explained(order):
    averaging, module = L.pytorch.callbacks.WeightAveraging(), Module()
    fitted = fit(*[averaging, *one_per_family()][::order], module=module)
    expected = evaluate(module.net, loader(), *one_per_family())  # training ends on the average
    arrays = passes(fitted)[-1].arrays()
    for name in ("saliency/val/maps", "grad_cam/val/maps"):
        assert arrays[name] == pytest.approx(expected.arrays[name], abs=1e-6)


def test_resuming_continues_drift_pairs_and_patience():
    def run(epochs, checkpoint=None):
        gate, saver = xai.Gate("recorder/val/accuracy", min=1.1, patience=4), ModelCheckpoint()
        callbacks = [*every_observer(), xai.PairedErrors("best", name="best"), gate, saver]
        fitting = trainer(*callbacks, max_epochs=epochs, enable_checkpointing=True)
        with pytest.raises(xai.GateFailed):
            fitting.fit(Module(), loader(seed=1), loader(), ckpt_path=checkpoint)
        return passes(fitting), saver.best_model_path

    whole, (first, checkpoint) = run(9)[0], run(2)
    resumed = first + run(9, checkpoint)[0]
    assert [one.epoch for one in resumed] == [one.epoch for one in whole] == [0, 1, 2, 3]
    for ours, expected in zip(resumed, whole, strict=True):
        assert figures(ours.scalars) == approximately(expected.scalars)
    states = torch.load(checkpoint, weights_only=True)["callbacks"]
    ours = {key: state for key, state in states.items() if "lightning_xai" in key}
    assert len(json.dumps(ours, default=lambda content: "." * len(content))) < 16_000


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_progress_bars_change_nothing(bar):
    shown = fit(xai.Occlusion(), bar(), enable_progress_bar=True)
    assert figures(passes(shown)[-1].scalars) == approximately(passes(fit(xai.Occlusion()))[-1].scalars)


def test_the_pytorch_lightning_package():
    methods = {name: value for name, value in vars(Module).items() if not name.startswith("__")}
    other = type("Other", (pl.LightningModule,), methods)()
    other.net = network()
    callbacks = [*one_per_family(), xai.Gate("recorder/val/count", min=40)]
    fitted = pl.Trainer(
        callbacks=callbacks, max_epochs=2, logger=pl.loggers.TensorBoardLogger("other"), **QUIET
    )
    fitted.fit(other, loader(seed=1), loader())
    assert figures(passes(fitted)[-1].scalars) == approximately(passes(fit(*one_per_family()))[-1].scalars)
    assert "saliency/val/filmstrip" in events(fitted.log_dir).Tags()["images"]
    assert (
        evaluate(other, loader()).scalars["recorder/val/loss"]
        == passes(fitted)[-1].scalars["recorder/val/loss"]
    )


def test_a_run_that_is_killed_while_writing_keeps_its_earlier_passes():
    script = """
import os, kit, numpy, lightning_xai as xai
save, calls = numpy.savez, []
def dying(file, **arrays):
    if calls.append(1) or len(calls) == 3:
        file.write(b"PK"), file.flush(), os._exit(9)
    save(file, **arrays)
numpy.savez = dying
kit.fit(xai.Saliency(), max_epochs=5, logger=False, default_root_dir=%r)
"""
    killed = subprocess.run([sys.executable, "-c", script % str(Path.cwd())], cwd=Path(__file__).parents[1])
    stored = xai.load_run(".").passes
    assert killed.returncode == 9 and [len(one.ledger()) for one in stored] == [40, 40]
    assert stored[-1].arrays()["saliency/val/maps"].shape == (32, 8, 8)
    fit(xai.Saliency(), max_epochs=1, logger=False)
    assert [one.epoch for one in xai.load_run(".").passes] == [0, 1, 0]
