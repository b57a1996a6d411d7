"""SliceMetrics, PairedErrors and Interventions in a Trainer."""

import numpy as np
import pytest
import torch
from kit import Module, column, dict_loader, evaluate, fit, images, loader, network, passes, trainer
from sklearn import metrics
from statsmodels.stats.contingency_tables import mcnemar
from torchmetrics.classification import MulticlassAUROC
from torchvision.transforms import v2

import lightning_xai as xai
from lightning_xai import functional as F

CELLS = ("both_right", "only_current", "only_reference", "both_wrong")


def right(ledger):
    return column(ledger, "label") == column(ledger, "prediction")


def cells(a, b):
    return [int(flags.sum()) for flags in (a & b, a & ~b, ~a & b, ~a & ~b)]


def logged_cells(scalars):
    return [scalars[f"paired/val/{cell}"] for cell in CELLS]


def test_every_kind_of_slice_equals_scikit_learn():
    by = ["camera", {"age": [20]}, ("camera", "label"), {"easy": lambda rows: rows["loss"] < 1.1}]
    callback = xai.SliceMetrics(by, metrics={"auroc": MulticlassAUROC(3)}, resamples=5)
    report = evaluate(network(), dict_loader(90), callback)
    ledger = report.ledgers["val"]
    labels, predictions, left = column(ledger, "label"), column(ledger, "prediction"), np.arange(90) % 4 > 0
    for key, rows in {
        "camera=left": left,
        "age=(20, inf]": np.arange(90) >= 20,
        "camera=right&label=1": ~left & (labels == 1),
        "easy=True": column(ledger, "loss") < 1.1,
    }.items():
        assert report.scalars[f"slices/val/{key}/accuracy"] == pytest.approx(right(ledger)[rows].mean())
    expected = metrics.f1_score(labels[left], predictions[left], average="macro")
    assert report.scalars["slices/val/camera=left/f1"] == pytest.approx(expected)
    scores = network().eval()(images(90)[0]).softmax(1).detach()
    expected = metrics.roc_auc_score(labels[left], scores[left], multi_class="ovr")
    assert report.scalars["slices/val/camera=left/auroc"] == pytest.approx(expected)
    assert report.figures["slices/val/confusion"].shades == pytest.approx(
        metrics.confusion_matrix(labels, predictions, normalize="true")
    )


def test_a_small_slice_is_shown_but_is_never_the_worst():
    by = {"few_errors": lambda rows: (errors := rows["label"] != rows["prediction"]) & (errors.cumsum() <= 3)}
    report = evaluate(network(), loader(), xai.SliceMetrics(by))
    usual, small = report.tables["slices/val/table"].rows.to_pylist()
    assert (small["count"], small["small"], small["accuracy"]) == (3, True, 0)
    assert report.scalars["slices/val/worst_accuracy"] == usual["accuracy"] > 0
    assert (
        report.scalars["slices/val/worst_gap"] == report.scalars["recorder/val/accuracy"] - usual["accuracy"]
    )


def test_groups_reach_the_intervals():
    report = evaluate(network(), dict_loader(), xai.Recorder(groups="video"), xai.SliceMetrics("camera"))
    ledger = report.ledgers["val"]
    expected = F.slice_metrics(
        ledger["prediction"], ledger["label"], {"camera": ledger["camera"]}, groups=np.arange(40) // 5
    )
    shown = report.tables["slices/val/table"].rows.sort_by("slice")
    assert shown.select(["groups", "accuracy_low"]) == expected.select(["groups", "accuracy_low"])


@pytest.mark.parametrize("reference", ["previous", "best"])
def test_paired_with_an_earlier_pass(reference):
    validating, history = trainer(xai.PairedErrors(reference)), []
    for seed in range(5):
        (scalars,) = validating.validate(Module(network(seed=seed)), loader(), verbose=False)
        now = right(passes(validating)[-1].ledger())
        if history:
            expected = cells(now, history[-1] if reference == "previous" else max(history, key=sum))
            assert logged_cells(scalars) == expected
            assert scalars["paired/val/p_value"] == pytest.approx(
                mcnemar(np.reshape(expected, (2, 2))).pvalue
            )
        history.append(now)
    assert np.argmax(np.sum(history[:-1], 1)) != 3  # so the best pass was not always the previous one


@pytest.fixture(params=["model", "module", "checkpoint", "state_dict", "log_dir", "run"])
def other(request):
    """Another model in each form that a reference can take."""
    module = Module(network(seed=3))
    earlier = trainer(xai.Interventions({"dark": xai.Brightness(0.7)}))
    earlier.validate(module, loader(), verbose=False)
    earlier.save_checkpoint("other.ckpt")
    torch.save(module.state_dict(), "other.pt")
    stored = {"log_dir": earlier.log_dir, "run": xai.load_run(earlier.log_dir)}
    forms = {"model": module.net, "module": module, "checkpoint": "other.ckpt", "state_dict": "other.pt"}
    return (forms | stored)[request.param]


def test_paired_with_another_model(other):
    validating = trainer(xai.PairedErrors(other))
    (scalars,) = validating.validate(Module(), loader(batch_size=9), verbose=False)
    (stored,), (pixels, labels) = passes(validating), images()
    now, then = right(stored.ledger()), (network(seed=3).eval()(pixels).argmax(1) == labels).numpy()
    assert logged_cells(scalars) == cells(now, then)
    assert np.array_equal(column(stored.ledger(), "paired/cell") == "only_reference", then & ~now)
    rows = {row["slice"]: row for row in stored.table("paired/val/table").to_pylist()}
    assert [rows["label=1"][cell] for cell in CELLS] == cells(now[labels == 1], then[labels == 1])
    first = stored.table("paired/val/ids").to_pylist()[0]
    assert first["ids"] == ", ".join(map(str, np.flatnonzero(~now & ~then)))


def test_condition_matrix_with_another_model(other):
    conditions = {"dark": xai.Brightness(0.7)}
    fitted = fit(xai.Interventions(conditions, references={"other": other}), max_epochs=1)
    effect = F.interventions(network(seed=3), *images(), conditions)["dark"]
    matrix = passes(fitted)[0].table("interventions/val/condition_matrix_table")
    assert matrix["other"].to_pylist() == pytest.approx(
        [effect.accuracy + effect.accuracy_drop, effect.accuracy]
    )


def test_a_stored_run_of_other_samples_is_an_error():
    earlier = fit(xai.Recorder(), validation=loader(30))
    with pytest.raises(xai.SampleMismatch, match="10 of 40 ids are only here"):
        evaluate(network(), loader(), xai.PairedErrors(earlier.log_dir))


def test_a_reference_that_is_not_there_fails_at_once():
    with pytest.raises(FileNotFoundError, match="no such checkpoint or run"):
        fit(xai.PairedErrors("previos"))


def test_random_conditions_are_alike_in_every_pass_and_equal_the_function():
    conditions = {"jitter": v2.ColorJitter(0.8, 0.8), "noise": xai.Noise(0.3)}
    validating, module = trainer(xai.Interventions(conditions)), Module()
    for batch_size in (16, 7):
        validating.validate(module, loader(batch_size=batch_size), verbose=False)
    effects = F.interventions(network(), *images(), conditions)
    for stored in passes(validating):
        for name, effect in effects.items():
            scores = column(stored.ledger(), f"interventions/{name}/score")
            assert scores == pytest.approx(effect.after.scores, abs=1e-5)


def test_conditions_get_pixels_and_what_they_ask_for():
    seen = []

    def condition(pixels, labels, attributes):
        seen.append((pixels, labels, attributes["camera"]))
        return pixels

    recorder = xai.Recorder(
        lambda batch: (batch["image"] - 0.5) / 0.25, attributes=["camera"], normalize=(0.5, 0.25)
    )
    report = evaluate(network(), dict_loader(batch_size=40), recorder, xai.Interventions({"same": condition}))
    ((pixels, labels, cameras),) = seen
    torch.testing.assert_close((pixels, labels), images())
    assert list(cameras[:2]) == ["right", "left"]
    assert report.scalars["interventions/val/same/flip_rate"] == 0


def test_the_view_by_epoch_has_each_passs_accuracy():
    recorder = xai.Recorder()
    stored = passes(fit(recorder, xai.Interventions({"noise": xai.Noise(0.3)}), max_epochs=3))
    matrix = recorder.last_report.figures["interventions/val/condition_matrix_by_epoch"]
    assert matrix.shades[1].tolist() == [one.scalars["interventions/val/noise/accuracy"] for one in stored]
