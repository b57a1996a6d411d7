"""Other loggers, other file systems, and callbacks that nobody listed."""

import json
from pathlib import Path

import fsspec
import lightning as L
import pytest
import pytorch_lightning as pl
from kit import QUIET, dict_loader, events, figures, fit, images, passes
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger
from torch.utils.data import DataLoader, StackDataset

import lightning_xai as xai
from lightning_xai.engine.loggers import send_scalars


def test_an_environment_variable_attaches_callbacks(monkeypatch):
    assert not any(isinstance(one, xai.Saliency) for one in L.Trainer(**QUIET).callbacks)
    Path("xai.yaml").write_text(
        "callbacks:\n  - class_path: lightning_xai.Saliency\n    init_args: {name: mine}\n"
    )
    monkeypatch.setenv("LIGHTNING_XAI_CONFIG", "xai.yaml")
    assert "mine/val/filmstrip" in events(fit().log_dir).Tags()["images"]
    assert [one.name for one in pl.Trainer(**QUIET).callbacks if isinstance(one, xai.Saliency)] == ["mine"]
    Path("xai.yaml").write_text(
        "callbacks:\n  - class_path: lightning_xai.Saliency\n    init_args: {nmae: x}\n"
    )
    with pytest.raises(ValueError, match=r"(?s)xai\.yaml.*nmae"):
        L.Trainer(**QUIET)


def test_mlflow_gets_pictures_tables_and_scalars_that_stay_apart():
    logger, (pixels, labels) = (
        MLFlowLogger(tracking_uri="sqlite:///mlflow.db", artifact_location="artifacts"),
        images(),
    )
    data = DataLoader(
        StackDataset(image=pixels, label=labels, pet=["猫"] * 10 + ["犬"] * 20 + ["a b"] * 10), 16
    )
    fit(xai.SliceMetrics("pet"), xai.Saliency(), validation=data, logger=logger)
    stored, logged = (
        xai.load_run(f"{logger.name}/{logger.version}").last(),
        logger.experiment.get_run(logger.run_id).data.metrics,
    )
    each = sorted(
        value for name, value in stored.scalars.items() if "pet=" in name and name.endswith("accuracy")
    )
    assert sorted(value for name, value in logged.items() if "pet is" in name and "/accuracy" in name) == each
    assert logged["slices/val/pet is a b/accuracy"] == stored.scalars["slices/val/pet=a b/accuracy"]
    assert len(logger.experiment.list_artifacts(logger.run_id, "xai/saliency.val.filmstrip")) == 2
    assert "pet=猫" in max(Path("artifacts").rglob("slices.val.table/*.md")).read_text()


def test_weights_and_biases_gets_pictures_and_tables(monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logger = WandbLogger(offline=True)
    fit(xai.SliceMetrics("camera"), xai.Saliency(), validation=dict_loader(), logger=logger)
    media = Path(logger.experiment.dir, "media")
    stored = xai.load_run(f"{logger.name}/{logger.version}").last()
    logger.experiment.finish()
    assert len(list(media.glob("images/saliency/val/filmstrip*.png"))) == 2
    tables = [json.loads(file.read_text()) for file in media.glob("table/slices/val/table*")]
    assert stored.table("slices/val/table")["slice"].to_pylist() in [
        [row[0] for row in one["data"]] for one in tables
    ]


def test_a_log_directory_on_another_file_system(tmp_path):
    def run(logger):
        callbacks = xai.Recorder(keep=1), xai.Saliency(), xai.PairedErrors(), xai.Gate("val_loss", min=0)
        return passes(fit(*callbacks, max_epochs=3, logger=False, default_root_dir=logger))

    remote, local = run(f"memory://{tmp_path.name}"), run("local")
    assert figures(remote[-1].scalars) == figures(local[-1].scalars) and remote[-1].ledger().equals(
        local[-1].ledger()
    )
    assert [one.epoch for one in remote] == [0, 2] and sorted(path.name for path in tmp_path.iterdir()) == [
        "local"
    ]
    assert fsspec.filesystem("memory").exists(f"{tmp_path.name}/xai/verdict.json")
    assert passes(fit(xai.Saliency(), logger=CSVLogger(f"memory://{tmp_path.name}")))[-1].epoch == 1


def test_names_that_are_too_long_for_mlflow_stay_apart():
    logger = type("MLFlowLogger", (), {"log_metrics": lambda self, scalars, step: sent.update(scalars)})()
    sent = {}
    send_scalars(logger, {f"slices/val/{'a' * 300}{end}/accuracy": end for end in range(2)}, 0)
    assert sorted(sent.values()) == [0, 1] and max(map(len, sent)) <= 250
