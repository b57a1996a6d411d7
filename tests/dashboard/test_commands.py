import csv
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from kit import Module, column, evaluate, fit, loader, network, trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from runs import CLASSES
from statsmodels.stats.contingency_tables import mcnemar

import lightning_xai as xai
from lightning_xai.cli import main
from lightning_xai.dashboard.folders import Folders
from lightning_xai.dashboard.library import Library
from lightning_xai.dashboard.views import Views

pytestmark = pytest.mark.xdist_group("dashboard")


def test_compare(logs, capsys):
    runs = [str(logs / name) for name in ("first", "second")]
    passes = [xai.load_run(run).last() for run in runs]
    a, b = (column(one.ledger(), "label") == column(one.ledger(), "prediction") for one in passes)
    assert main(["compare", *runs, "-o", "both.json"]) == 0
    found, table = (
        json.loads(Path("both.json").read_text()),
        [[(x & y).sum() for y in (b, ~b)] for x in (a, ~a)],
    )
    assert list(found["paired"].values()) == pytest.approx([*table[0], *table[1], mcnemar(table).pvalue])
    (left,) = [row for row in found["slices"] if row["slice"] == "site=left"]
    assert [left["accuracy_a"], left["accuracy_b"]] == [
        one.scalars["slices/val/site=left/accuracy"] for one in passes
    ]
    (dark,) = [row for row in found["conditions"] if row["condition"] == "dark"]
    assert dark["accuracy_b"] == passes[1].scalars["interventions/val/dark/accuracy"]
    assert main(["compare", *runs]) == 0 and f"{left['difference']:.3f}" in capsys.readouterr().out
    assert main(["compare", *runs, "--format", "markdown"]) == 0 and "<img" not in capsys.readouterr().out


def test_runs_of_other_samples_are_not_compared(logs, capsys):
    evaluate(network(), loader(), logger=TensorBoardLogger("other", "", version=""))
    assert main(["compare", str(logs / "first"), "other"]) == 2 and "do not match" in capsys.readouterr().err


def test_check_writes_junit_and_markdown(logs):
    run, name = str(logs / "first"), "slices/val/site=left/accuracy"
    value = xai.load_run(run).last().scalars[name]
    assert main(["check", run, "--min", f"{name}={value}", "--max", f"{name}={value}"]) == 0
    files = ["--junit", "junit.xml", "--summary", "summary.md"]
    assert main(["check", run, "--min", f"{name}={value + 1e-9}", "--max", "val_loss=99", *files]) == 1
    suite = ElementTree.parse("junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert (
        "below min" in suite.find("testcase/failure").get("message")
        and "1 of 2" in Path("summary.md").read_text()
    )
    assert main(["check", run, "--min", "typo=1", *files]) == 2 and not Path("junit.xml").exists()


def test_check_against_a_baseline_and_from_yaml(logs):
    first, second = (str(logs / name) for name in ("first", "second"))
    losses = [xai.load_run(run).last().scalars["recorder/val/loss"] for run in (first, second)]
    for slack, code in ((1e-6, 0), (-1e-6, 1)):
        rise = losses[1] - losses[0] + slack
        Path("gates.yaml").write_text(
            f"\ufeffgates:\r\n  - metric: recorder/val/loss\r\n    max_rise: {rise}\r\n    min: 1e-3\r\n"
        )
        assert main(["check", second, "--config", "gates.yaml", "--baseline", first]) == code
    assert main(["check", first, "--config", str(Path(__file__).parents[2] / "callbacks/gate.yaml")]) == 0


def test_a_stale_or_undefined_value_fails(capsys):
    fitted = fit(xai.Saliency(), xai.SliceMetrics(min_count=99))
    assert main(["check", fitted.log_dir, "--min", "slices/val/worst_accuracy=0"]) == 1
    evaluate(Module(), loader(), logger=fitted.logger)
    assert (
        main(["check", fitted.log_dir, "--max", "saliency/val/drift=9"]) == 1
        and "stale" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "no gate to check"),
        (None, ["--min", "recorder/val/acuracy=0"], "Did you mean 'recorder/val/accuracy'"),
        (None, ["--min", "val_loss"], "SCALAR=LIMIT"),
        (None, ["--min", "val_loss=nan"], "finite"),
        (None, ["--max-drop", "val_loss=1"], "needs --baseline"),
        ("gates:\n  - {metric: val_loss, min: 0, mxa: 1}", [], "unknown key 'mxa'"),
        ("gates:\n  - metric: val_loss\n    max: 0\n    metric: recorder/val/loss", [], "given twice"),
        ("gates:\n  - {metric: val_loss, min: 40%}", [], "must be a number"),
        ("gates:\n\t- x", [], "not valid YAML"),
        ("gates:\n  - metric: val_loss\n    min: 0\n    max:", [], "no value for 'max'"),
        ("gates: []", [], "has no gates"),
    ],
)
def test_a_check_that_cannot_judge_is_an_error(logs, capsys, content, flags, message):
    Path("gates.yaml").write_text(content or "")
    assert main(["check", str(logs / "first"), *flags, *(["--config", "gates.yaml"] if content else [])]) == 2
    assert message in capsys.readouterr().err


def test_export_is_whole_and_runs_no_formula(logs):
    assert main(["export", str(logs / "first"), "--epoch", "1"]) == 0
    ledger = xai.load_run(logs / "first").ledger(epoch=1)
    with Path("export/ledger.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ledger["id"].to_pylist()
    assert [row["label_name"] for row in rows[:3]] == [CLASSES[0], "'=1+1", "猫"] and rows[0][
        "site"
    ] == "'@right"
    assert [float(row["loss"]) for row in rows] == pytest.approx(ledger["loss"].to_pylist())
    assert "'=1+1" in Path("export/slices.val.classes.csv").read_text()


def test_reading_a_run_imports_no_torch(logs):
    script = f"""
import sys, lightning_xai.attach, lightning_xai.dashboard.plugin
assert lightning_xai.attach.callbacks() == [] and "pyarrow" not in sys.modules
from lightning_xai.cli import main
run = {str(logs / "second")!r}
for command in (["report"], ["export"], ["compare", run], ["check", "--min=val_loss=0"]):
    assert main([*command, run]) == 0
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_poll_does_not_search_the_log_directory_again(logs, monkeypatch):
    folders, listed = Folders(str(logs)), []
    assert sorted(folders()) == ["first", "second"]
    monkeypatch.setattr(LocalFileSystem, "ls", lambda *args, **options: listed.append(args))
    assert sorted(folders()) == ["first", "second"] and not listed


def test_all_runs_name_the_worst_stage_a_crash_and_a_verdict_that_is_gone(tmp_path):
    def run(name, *callbacks):
        return trainer(*callbacks, logger=TensorBoardLogger("runs", "", version=name))

    def crash(own, _):
        if own.current_epoch:
            raise KeyError("mine")

    scalars = run("two", xai.Recorder()).validate(Module(), [loader(seed=2), loader(7)], verbose=False)
    with pytest.raises(xai.GateFailed):
        run("again", xai.Gate("recorder/val/accuracy", min=2)).fit(Module(), loader(), loader())
    run("again", xai.Recorder()).fit(Module(), loader(), loader())
    with pytest.raises(KeyError):
        run("crash", xai.Recorder(), LambdaCallback(on_train_epoch_start=crash)).fit(
            Module(), loader(), loader()
        )
    lines = {line["name"]: line for line in Views(Library.under("runs")).glance()["lines"]}
    assert [lines[name]["verdict"] for name in ("again", "again (earlier run 1)", "crash")] == [
        "No gates",
        "Not kept",
        "Crashed",
    ]
    lowest = min(value for one in scalars for name, value in one.items() if "/accuracy" in name)
    assert lines["two"]["headline"]["value"] == pytest.approx(lowest)


def test_each_confusion_among_the_findings_leads_to_its_own_cell():
    labels = torch.arange(600) % 3
    predictions = labels.clone()
    predictions[:240:3], predictions[2:200:3] = 1, 0
    evaluate(
        torch.nn.Identity(),
        [(torch.eye(3)[predictions], labels)],
        logger=TensorBoardLogger("runs", "", version=""),
    )
    found = Views(Library.under("runs")).summary(".", 1)["findings"]
    assert [one["confusion"] for one in found if "taken for" in one["sentence"]] == ["0,1", "2,0"]
