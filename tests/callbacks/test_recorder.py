import json
import logging
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from kit import Module, column, dict_loader, evaluate, events, fit, images, loader, network, passes, trainer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import lightning_xai as xai


def test_ledger_holds_what_the_model_said():
    net, (pixels, labels) = network().eval(), images()
    recorder = xai.Recorder(ids="name", groups="video", attributes=["camera", "age"])
    validating = trainer(recorder)
    validating.validate(Module(net), dict_loader(), verbose=False)
    ledger, logits = xai.load_run(validating.log_dir).ledger(), net(pixels).detach()
    assert ledger["id"].to_pylist() == [f"{index:03d}.png" for index in range(40)]
    assert ledger["label"].to_pylist() == labels.tolist()
    assert ledger["prediction"].to_pylist() == logits.argmax(1).tolist()
    assert column(ledger, "confidence") == pytest.approx(logits.softmax(1).amax(1).numpy(), abs=1e-5)
    assert column(ledger, "loss") == pytest.approx(
        F.cross_entropy(logits, labels, reduction="none"), abs=1e-5
    )
    assert ledger["camera"].to_pylist()[:2] == ["right", "left"]
    assert (ledger["age"][7].as_py(), ledger["group"][7].as_py()) == (7.5, 1)
    assert (
        validating.callback_metrics["recorder/val/accuracy"] == (logits.argmax(1) == labels).double().mean()
    )


def test_reading_callbacks_cause_no_second_forward():
    net, seen = network(), []
    net[0].register_forward_hook(lambda module, args, output: seen.append(len(output)))
    trainer(xai.SliceMetrics(), xai.PairedErrors()).validate(Module(net), loader(), verbose=False)
    assert seen == [16, 16, 8]


def test_pass_is_parquet_with_a_format_version():
    (stored, _) = passes(fit(xai.Recorder()))
    assert (
        pq.read_schema(f"{stored.location}/ledger.parquet").metadata[b"lightning_xai.format_version"] == b"3"
    )
    assert json.loads(Path(stored.location, "pass.json").read_text())["format_version"] == 3
    assert (stored.stage, stored.epoch, stored.class_names) == ("val", 0, ["0", "1", "2"])
    assert stored.scalars["val_loss"] > 0


def test_galleries_follow_their_rules():
    def shown(seed, batch_size):
        report = evaluate(network(), loader(90, batch_size), xai.Recorder(seed=seed))
        ids = {
            name.rpartition("/")[2]: [
                int(thumbnail.lines[0].split()[1]) for row in sheet.rows for thumbnail in row
            ]
            for name, sheet in report.figures.items()
        }
        return ids, report.ledgers["val"]

    ids, ledger = shown(0, 16)
    wrong = np.flatnonzero(column(ledger, "label") != column(ledger, "prediction"))
    assert ids["confident_errors"] == wrong[np.argsort(-column(ledger, "confidence")[wrong])][:12].tolist()
    assert len(ids["random_wrong"]) == 12 and set(ids["random_wrong"]) <= set(wrong)
    assert len(ids["random_right"]) == 12 and not set(ids["random_right"]) & set(wrong)
    assert shown(0, 7)[0] == ids
    assert shown(1, 16)[0]["random_wrong"] != ids["random_wrong"]


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"val_check_interval": 1}])
def test_everything_lands_on_the_step_of_the_users_scalars(options):
    logged = events(fit(xai.SliceMetrics(), **options).log_dir)
    steps = [event.step for event in logged.Scalars("val_loss")]
    assert [event.step for event in logged.Scalars("recorder/val/accuracy")] == steps
    assert [event.step for event in logged.Images("slices/val/confusion")] == steps
    assert [event.step for event in logged.Tensors("slices/val/table/text_summary")] == steps


@pytest.mark.parametrize("logger", [False, "csv"])
def test_without_tensorboard_pages_go_to_files_and_one_line_says_where(logger, caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        fitted = fit(xai.SliceMetrics(), logger=logger and CSVLogger("logs"))
        logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    (line,) = {
        id(record): record.message for record in caplog.records if "pictures" in record.message
    }.values()
    pages = Path(line.rpartition(" ")[2], "000002", "pages")
    assert pages.is_relative_to(Path(fitted.log_dir).resolve())
    assert (pages / "slices.val.confusion.png").read_bytes().startswith(b"\x89PNG")
    assert "Worst slice: label=" in (pages / "slices.val.table.md").read_text()


class Stream(IterableDataset):
    def __iter__(self):
        pixels, labels = images()
        return ((pixels[index], labels[index]) for index in torch.randperm(40))


@pytest.mark.parametrize("data", [lambda: loader(shuffle=True), lambda: DataLoader(Stream(), 16)])
def test_samples_keep_their_id_where_the_order_changes(data):
    validating, module = trainer(xai.PairedErrors(), xai.Saliency()), Module()
    for _ in range(2):
        (scalars,) = validating.validate(module, data(), verbose=False)
    first, second = (stored.ledger() for stored in passes(validating))
    assert first["id"] != second["id"]
    assert column(first.sort_by("id"), "loss") == pytest.approx(
        column(second.sort_by("id"), "loss"), abs=1e-5
    )
    assert scalars["paired/val/only_current"] == scalars["paired/val/only_reference"] == 0
    assert scalars["saliency/val/drift"] == pytest.approx(0, abs=1e-6)


def test_other_samples_in_each_pass_are_never_paired():
    with pytest.warns(RuntimeWarning, match=r"SampleMismatch.*Recorder\(ids="):
        fitted = fit(xai.PairedErrors(), validation=loader(shuffle=True), limit_val_batches=1)
    assert "paired/val/p_value" not in fitted.callback_metrics


def test_another_dataset_of_the_same_size_is_never_paired():
    validating, module = trainer(xai.PairedErrors()), Module()
    validating.validate(module, loader(), verbose=False)
    with pytest.raises(xai.SampleMismatch, match="do not match"):
        validating.validate(
            module, DataLoader(Subset(loader().dataset, range(39, -1, -1)), 16), verbose=False
        )


def test_a_sampler_that_lists_indices_gives_them_as_ids():
    assert evaluate(network(), loader(sampler=[7, 3, 30])).ledgers["val"]["id"].to_pylist() == [7, 3, 30]


@pytest.mark.parametrize(
    "recode",
    [
        lambda labels: F.one_hot(labels).float(),
        lambda labels: labels.float(),
        lambda labels: labels[:, None].to(torch.uint8),
        lambda labels: labels.numpy(),
        lambda labels: [["cat", "dog", "eel"][label] for label in labels],
    ],
)
def test_labels_as_people_have_them(recode):
    recorder = xai.Recorder(labels=lambda batch: recode(batch[1]), class_names=["cat", "dog", "eel"])
    assert (
        evaluate(network(), loader(), recorder).ledgers["val"] == evaluate(network(), loader()).ledgers["val"]
    )


def test_ignored_labels_are_left_out():
    pixels, labels = images()
    labels[:18] = -100  # all of the first batch, and some of the second
    report = evaluate(network(), DataLoader(TensorDataset(pixels, labels), 16), xai.FGSM())
    whole = evaluate(network(), loader(), xai.FGSM())
    assert report.ledgers["val"].drop_columns(["loss", "confidence"]) == whole.ledgers["val"][
        18:
    ].drop_columns(["loss", "confidence"])


def test_nan_logits_are_never_right():
    pixels, labels = images()
    pixels[labels == 0] = torch.nan  # argmax would call these class 0
    report = evaluate(network(), DataLoader(TensorDataset(pixels, labels), 16), xai.SliceMetrics())
    assert report.scalars["recorder/val/nan_rate"] == 14 / 40
    assert report.scalars["slices/val/label=0/accuracy"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "imgae"}, "Did you mean 'image'"),
        ({"attributes": ["camra"]}, "Did you mean 'camera'"),
        ({"ids": "video"}, r"unique.*groups="),
        ({"class_names": ["a", "b"]}, "3 classes, got 2"),
        ({"regions": {"big": (0, 0, 9, 9)}}, r"inside inputs of size \(8, 8\)"),
        ({"labels": "age"}, "whole class indices"),
    ],
)
def test_mistakes_show_in_the_sanity_check(options, message):
    fitting = trainer(xai.Recorder(**options))
    with pytest.raises(ValueError, match=message):
        fitting.fit(Module(), dict_loader(), dict_loader())
    assert fitting.global_step == 0


def test_load_run_points_to_the_run_below():
    fitted = fit(xai.Recorder())
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*version_0"):
        xai.load_run("logs")
    assert xai.load_run(fitted.log_dir).ledger(epoch=0) == passes(fitted)[0].ledger()
