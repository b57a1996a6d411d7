"""Runs that are resumed, moved, copied, damaged, or share a folder."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from kit import Module, evaluate, images, loader, network
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from signs import ACCURACY, Signs, check, data, failure, make, verdict
from torch.utils.data import DataLoader, Dataset, TensorDataset

import lightning_xai as xai
from lightning_xai.dashboard.library import Library
from lightning_xai.records.files import xai_folder

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format_1"


def keeping(folder, epochs, **options):
    callbacks = xai.Recorder(keep=2), xai.PairedErrors(), ModelCheckpoint(save_last=True)
    return make(*callbacks, folder=folder, max_epochs=epochs, **options)


def epochs(folder):
    return [stored.epoch for stored in xai.load_run(folder).passes]


def test_a_resume_into_a_new_version_compares_with_the_old_and_spares_it():
    failure(keeping("run", 3, logger=CSVLogger("run", "")))
    shutil.move("run", "moved")
    resumed = keeping("moved", 4, logger=CSVLogger("moved", ""))
    failure(resumed, Signs(wrong=[3]), ckpt_path="moved/version_0/checkpoints/last.ckpt")
    assert resumed.callback_metrics["paired/val/accuracy_change"] == -1
    assert (epochs("moved/version_0"), epochs("moved/version_1")) == ([1, 2], [3])


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_keep_deletes_only_in_the_folder_of_the_run(transfer):
    failure(keeping("run", 3))
    transfer("run", "other")
    if transfer is shutil.move:
        failure(make(xai.Recorder(), max_epochs=3), Signs(wrong=[0, 1, 2]))
    before = epochs("run")
    failure(resumed := keeping("other", 5), ckpt_path="other/checkpoints/last.ckpt")
    assert (epochs("run"), epochs("other")) == (before, [3, 4])
    assert resumed.callback_metrics["paired/val/accuracy_change"] == 0


def test_a_pass_that_has_taken_anothers_place_is_neither_used_nor_deleted():
    failure(keeping("run", 3))
    shutil.move("run/checkpoints/last.ckpt", "last.ckpt")
    shutil.rmtree("run")
    failure(make(xai.Recorder(), max_epochs=3), Signs(wrong=[0, 1, 2]))
    with pytest.warns(RuntimeWarning, match="cannot compare with epoch 2"):
        failure(keeping("run", 6), ckpt_path="last.ckpt")
    assert epochs("run") == [0, 1, 2, 4, 5]


def test_runs_in_one_folder_stay_apart():
    failure(make(xai.Gate(ACCURACY, min=1)))
    failure(make(xai.Recorder(), max_epochs=1), Signs(wrong=[0]))
    runs = Library(lambda: {"run": xai_folder("run")}).runs()
    assert {name: len(run.passes) for name, run in runs.items()} == {"run": 1, "run (earlier run 1)": 2}
    assert not verdict()["passed"] and check("--min", f"{ACCURACY}=1") == 1


def test_two_jobs_at_once_in_one_folder_pass_nothing_for_each_other():
    def other_job(trainer, module):
        if trainer.current_epoch == 1:
            assert failure(make(xai.Gate(ACCURACY, min=1)), Signs(wrong=[1]))

    assert not failure(make(xai.Gate(ACCURACY, min=1), LambdaCallback(on_train_epoch_start=other_job)))
    assert not verdict()["passed"] and check("--min", f"{ACCURACY}=0") == 1


@pytest.mark.parametrize(
    "hook", ["prepare_data", "setup", "configure_optimizers", "on_train_end", "teardown"]
)
def test_a_rerun_that_crashes_anywhere_takes_the_old_verdict_away(hook):
    failure(make(xai.Gate(ACCURACY, min=1)))
    assert verdict()["passed"] and check("--min", f"{ACCURACY}=1") == 0
    crashing = type("Crashing", (Signs,), {hook: lambda *args, **kwargs: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        failure(make(xai.Recorder()), crashing())
    assert not verdict()["passed"] and check("--min", f"{ACCURACY}=1") == 1


def test_a_test_joins_the_run_of_its_weights_and_no_other():
    gates = "--min", f"{ACCURACY}=1", "--min", "recorder/test/accuracy=1"
    failure(make(xai.Recorder()), module := Signs())
    make(xai.Recorder()).test(module, data(), verbose=False)
    assert check(*gates) == 0
    module.net.weight.data *= 2
    make(xai.Recorder()).test(module, data(), verbose=False)
    assert check(*gates) == 1


@pytest.mark.parametrize("name", ["pass.json", "ledger.parquet", "arrays.npz"])
def test_a_damaged_file_costs_one_comparison_and_is_named(name):
    def damage(trainer, module):
        if trainer.current_epoch == 1:
            Path("run/xai/passes/000001", name).write_bytes(b"")

    callbacks = xai.Saliency(pinned=1), xai.SuspectLabels(), LambdaCallback(on_train_epoch_start=damage)
    with pytest.warns(RuntimeWarning, match="000001") as caught:
        assert not failure(make(*callbacks, xai.Gate("saliency/val/drift", max=1), max_epochs=3))
    assert not [one for one in caught if "skipped" in str(one.message)]
    library = Library(lambda: {"run": xai_folder("run")})
    assert library.runs()["run"].last().epoch == 2 and len(library.problems()) == (name == "pass.json")


def test_a_remote_path_keeps_its_host_and_its_brackets():
    assert xai_folder("hdfs://namenode:8020/logs/") == "hdfs://namenode:8020/logs/xai"
    try:
        assert not failure(make(xai.Recorder(keep=1), xai.Gate(ACCURACY, min=1), folder="memory://lr[0.1]"))
        assert (
            epochs("memory://lr[0.1]") == [1]
            and check("--min", f"{ACCURACY}=1", folder="memory://lr[0.1]") == 0
        )
    finally:
        fsspec.filesystem("memory").store.clear()


class Augmented(Dataset):
    def __init__(self, pixels, labels):
        self.pixels, self.labels = pixels, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.pixels[index].flip(-1) if torch.rand(()) < 0.5 else self.pixels[index]
        return (image.roll(int(torch.randint(3, ())), -1) + 0.05 * torch.randn_like(image)).clamp(
            0, 1
        ), self.labels[index]


def test_pairing_refuses_another_fold_and_takes_augmented_samples():
    model, first, second = network(), images(60), images(60, seed=1)
    evaluate(model, DataLoader(Augmented(*first), 16), logger=False, default_root_dir="fold")
    paired = evaluate(model, DataLoader(Augmented(*first), 20), xai.PairedErrors("fold"), logger=False)
    assert sum(paired.scalars[f"paired/val/{cell}"] for cell in ("both_right", "only_reference")) == np.sum(
        np.equal(*(xai.load_run("fold").ledger()[name] for name in ("label", "prediction")))
    )
    with pytest.raises(ValueError, match="same position and label there but other inputs"):
        evaluate(model, DataLoader(TensorDataset(*second), 16), xai.PairedErrors("fold"), logger=False)


def test_a_run_of_format_1_opens_whole_and_is_judged():
    run = xai.load_run(FORMAT_1)
    last = run.last()
    assert [stored.epoch for stored in run.passes] == [0, 1] and last.signed == ["occlusion"]
    right = np.equal(*(last.ledger()[name] for name in ("label", "prediction")))
    assert last.scalars[ACCURACY] == right.mean() and last.evidence() and len(last.previews()) == 2
    assert all(last.table(name).num_columns for name in last.tables)
    assert [check("--min", f"recorder/val/count={least}", folder=str(FORMAT_1)) for least in (40, 41)] == [
        0,
        1,
    ]


def test_a_checkpoint_of_format_1_resumes_with_its_history():
    shutil.copytree(FORMAT_1, "run")
    callbacks = [
        xai.Recorder(probes=2, previews=0, keep=2),
        xai.SliceMetrics(),
        xai.PairedErrors(),
        xai.SuspectLabels(),
    ]
    callbacks += [xai.Occlusion(), xai.Gate("recorder/val/count", min=40, patience=3), ModelCheckpoint()]
    make(*callbacks, max_epochs=3).fit(
        Module(), loader(seed=1), loader(), ckpt_path="run/checkpoints/last.ckpt"
    )
    last = xai.load_run("run").last()
    assert set(last.ledger()["suspects/passes"].to_pylist()) == {3}
    assert {"occlusion/val/drift", "paired/val/p_value"} <= set(last.scalars) and verdict()["passed"]


def test_a_run_of_format_2_opens_whole_and_its_checkpoint_resumes():
    shutil.copytree(FORMAT_1.with_name("format_2"), "run")
    run = xai.load_run("run")
    assert [(stored.stage, stored.epoch) for stored in run.passes] == [("val", 0), ("train", 1), ("val", 1)]
    last = run.last()
    right = np.equal(*(last.ledger()[name] for name in ("label", "prediction")))
    assert last.scalars[ACCURACY] == right.mean() and last.findings and last.verification is None
    assert all(stored.table(name).num_columns for stored in run.passes for name in stored.tables)
    assert [check("--min", f"recorder/val/count={least}") for least in (40, 41)] == [0, 1]
    callbacks = [xai.Recorder(probes=2, previews=0), xai.SuspectLabels(), xai.Occlusion(), ModelCheckpoint()]
    make(*callbacks, max_epochs=3).fit(
        Module(), loader(seed=1), loader(), ckpt_path="run/checkpoints/last.ckpt"
    )
    last = xai.load_run("run").last()
    assert set(last.ledger()["suspects/passes"].to_pylist()) == {3} and "occlusion/val/drift" in last.scalars
