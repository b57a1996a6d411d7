"""What every callback promises holds for every task, and planted faults are found in each."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import evaluate, figures, passes, trainer
from worlds import HEADLINES, NETWORKS, World, batches, data, labels_of, observers, scenes

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.cli import main
from lightning_xai.dashboard.library import Library
from lightning_xai.dashboard.questions import ask_all
from lightning_xai.dashboard.views import Views

each_task = pytest.mark.parametrize("task", HEADLINES)


def fitted(task, *callbacks, validation=None, **options):
    run = trainer(*callbacks, **options)
    run.fit(
        module := World(task), data(task, 8, seed=1), data(task, 12) if validation is None else validation
    )
    return run, module


@each_task
def test_training_is_bit_identical_and_each_name_was_promised(task):
    run, module = fitted(task, *(callbacks := observers(task)))
    assert all(map(torch.equal, module.parameters(), fitted(task)[1].parameters()))
    last = passes(run)[-1]
    assert (last.task, last.faults, set(last.callbacks)) == (task, {}, {one.name for one in callbacks})
    for callback in callbacks:
        promised = "|".join(
            re.escape(name).replace(r"\{\}", ".*") for name in [*callback.scalar_names(run), "seconds"]
        )
        logged = [name.split("/", 2)[2] for name in last.scalars if name.startswith(f"{callback.name}/")]
        assert [name for name in logged if not re.fullmatch(promised, name)] == []
    metric = HEADLINES[task]
    wanted = (
        f"recorder/val/{metric}",
        f"slices/val/worst_{metric}",
        f"fgsm/val/{metric}",
        f"interventions/val/dark/{metric}",
    )
    assert np.isfinite(
        [last.scalars[name] for name in (*wanted, "saliency/val/drift", "grad_cam/val/drift")]
    ).all()


@each_task
def test_neither_the_batch_size_nor_the_way_in_changes_a_result(task):
    expected = figures(trainer(*observers(task)).validate(World(task), data(task, 12), verbose=False)[0])
    recorder, *others = observers(task)
    recorder = xai.Recorder(attributes=["site"], probes=3, task=task)
    found = evaluate(NETWORKS[task](), data(task, 12, batch_size=5), recorder, *reversed(others))
    assert figures(found.scalars) == pytest.approx(expected, rel=2e-3, abs=2e-3, nan_ok=True)


@each_task
@pytest.mark.parametrize("kind", [xai.Calibration, xai.ShortcutScan])
def test_a_callback_without_a_meaning_says_so_before_training(task, kind):
    for recorder in (xai.Recorder(), xai.Recorder(task=task)):
        run = trainer(recorder, kind())
        with pytest.raises(ValueError, match=f"{kind.__name__} is for classification, and this is {task}"):
            run.fit(World(task), data(task), data(task))
        assert run.global_step == 0


def alarms(task, batches):
    report = evaluate(World(task), batches, *xai.default_callbacks(attributes=["site"]))
    return {name: text for name, text in report.findings.items() if "/alarm/" in name}, report


@each_task
def test_a_weak_slice_is_found_and_a_control_stays_quiet(task):
    assert alarms(task, data(task, 160, 40, fog=False))[0] == {}
    found, report = alarms(task, data(task, 160, 40))
    assert re.match(
        r"Where (site=fog|contrast <=|brightness <=).* \((3\d|40) samples",
        found["slice_finder/val/alarm/slice_0"],
    )
    assert report.scalars["slice_finder/val/worst_gap"] > 0.3


@each_task
def test_wrong_labels_are_found(task):
    images, masks, objects = scenes(160)
    wrong = list(range(3, 160, 16))
    for index in wrong:
        masks[index] = masks[index].roll(11, 0) * 0 if task == "regression" else (3 - masks[index]) % 3
        objects[index]["labels"] = 3 - objects[index]["labels"]
    found, report = alarms(task, batches(images, labels_of(task, masks, objects), 40))
    assert "suspects/val/alarm/labels" in found or task == "detection"
    assert sorted(report.tables["suspects/val/table"].rows["id"].to_pylist()) == wrong


@each_task
def test_gates_commands_and_the_tab(task, capsys):
    def validated(fog, *gates):
        callbacks = (
            xai.Recorder(ids=lambda batch: [next(names) for _ in batch[0]]),
            xai.SliceMetrics("site"),
            xai.Saliency(),
        )
        names = iter(f"image {number}" for number in range(99))
        run = trainer(*callbacks, xai.Interventions({"dark": xai.Brightness(0.4)}), *gates)
        run.validate(World(task), data(task, 48, fog=fog), verbose=False)
        return run.log_dir

    good, metric = validated(False), HEADLINES[task]
    limit = {"max_rise": 1.0} if task == "regression" else {"max_drop": 0.05}
    for name in (f"recorder/val/{metric}", f"slices/val/*/{metric}", f"slices/val/worst_{metric}"):
        validated(False, xai.Gate(name, baseline=good, alpha=0.05, **limit))
        with pytest.raises(xai.GateFailed, match="p = "):
            validated(True, xai.Gate(name, baseline=good, alpha=0.05, **limit))
    bad = validated(True)
    main(["compare", bad, good, "--output", "both.json"])
    whole, worst, *_ = json.loads(Path("both.json").read_text())["slices"]
    assert worst["slice"] == "site=fog" and whole["p_value"] < 0.05
    assert whole[f"{metric}_a"] == pytest.approx(xai.load_run(bad).last().scalars[f"recorder/val/{metric}"])
    main(["export", bad, "--output", "tables"])
    with Path("tables/ledger.csv").open(encoding="utf-8-sig") as file:
        assert sum(row["correct"] == "false" for row in csv.DictReader(file)) == 12
    assert Path("tables/ledger.boxes.csv").exists() == (task == "detection")
    main(["report", bad, "--output", "page.html"])
    assert '"error"' not in Path("page.html").read_text().partition('id="embedded"')[2].partition(
        "</script>"
    )[0].replace('"error", "what"', "")
    errors = Views(Library.under(bad)).errors(".", 1, "slices", "site=fog", 0)
    assert errors["count"] == 12 and errors["samples"][0]["picture"]
    assert len(F.suspect_labels(bad)) == 12


def test_a_gate_on_another_tasks_metric_fails():
    with pytest.raises(xai.GateFailed, match="recorder/val/accuracy"):
        fitted("regression", xai.Gate("recorder/val/accuracy", min=0))
    with pytest.raises(ValueError, match="No callback logs"):
        fitted("regression", xai.Recorder(task="regression"), xai.Gate("recorder/val/accuracy", min=0))


@each_task
def test_a_model_and_a_stored_run_serve_as_references(task):
    worse, metric = World(task), HEADLINES[task]
    worse.net.get_submodule("2" if task == "segmentation" else "body.2").bias.data[0] += 14
    conditions = {"flip": lambda pixels: pixels.flip(-1)}
    other = trainer(xai.Interventions(conditions))
    (theirs,) = other.validate(worse, data(task), verbose=False)
    callbacks = xai.PairedErrors(worse), xai.PairedErrors(other.log_dir, name="stored")
    report = evaluate(
        World(task),
        data(task),
        *callbacks,
        xai.Interventions(conditions, references={"a": worse, "b": other.log_dir}),
    )
    change = report.scalars[f"recorder/val/{metric}"] - theirs[f"recorder/val/{metric}"]
    assert abs(change) > 0.05
    assert [report.scalars[f"{one.name}/val/{metric}_change"] for one in callbacks] == pytest.approx(
        [change] * 2, rel=1e-5
    )
    matrix = report.tables["interventions/val/condition_matrix_table"].rows
    assert matrix["a"].to_pylist() == pytest.approx(matrix["b"].to_pylist())


@each_task
def test_the_tab_can_show_all_of_a_run(task):
    own = trainer(*observers(task))
    own.validate(World(task), data(task, 12), verbose=False)
    views, errors = Views(Library.under(own.log_dir)), set()

    def ask(*question):
        answer = views.answer(json.dumps(question))
        errors.update([question[0]] * ("error" in answer))
        return answer

    ask_all({".": xai.load_run(own.log_dir)}, ask)
    assert not errors
