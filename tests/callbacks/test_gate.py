import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from kit import Module, evaluate, events, fit, loader, network, trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_xai as xai


class Scripted(Module):
    """Logs `score` as the list says, epoch by epoch; None logs nothing."""

    def __init__(self, scores=(0,), sanity=0.0):
        super().__init__()
        self.scores, self.sanity = scores, sanity

    def on_validation_epoch_end(self):
        epoch = min(self.current_epoch, len(self.scores) - 1)
        score = self.sanity if self.trainer.sanity_checking else self.scores[epoch]
        if score is not None:
            self.log("score", score)


def run(scores, *gates, **options):
    """Return the Trainer, and the failure or None."""
    fitting = trainer(*gates, **{"max_epochs": len(scores), **options})
    try:
        fitting.fit(Scripted(scores), loader(), loader())
    except xai.GateFailed as failure:
        assert verdict(fitting)["passed"] is False
        return fitting, failure
    assert verdict(fitting)["passed"] is True
    return fitting, None


def verdict(fitted):
    return json.loads(Path(fitted.log_dir, "xai", "verdict.json").read_text())


@pytest.mark.parametrize(
    ("scores", "limits", "reason"),
    [
        ([0.1, 0.6], {"min": 0.5}, None),
        ([0.6, 0.1], {"min": 0.5}, "score is 0.1, below min=0.5"),
        ([0.9], {"min": 0.9}, None),
        ([0.1], {"max": 0.1}, None),
        ([0.89999], {"min": 0.9}, "0.89999, below"),
        ([0.7], {"min": 0.1, "max": 0.5}, "above max=0.5"),
        ([0.6, math.nan], {"min": 0.5}, "is nan"),
        ([math.inf], {"min": 0.5}, "is inf"),
        ([0.6, None], {"min": 0.5}, "stale"),
        ([0.6, 0.6], {"min": 0.5}, None),
        ([0.6, 0.6], {"min": 0.5, "after_epoch": 5}, "never judged"),
        ([None, 0.6], {"min": 0.5, "after_epoch": 1}, None),
    ],
)
def test_the_last_validation_is_judged(scores, limits, reason):
    _, failure = run(scores, xai.Gate("score", **limits))
    assert failure is None if reason is None else reason in str(failure)


@pytest.mark.parametrize(
    ("scores", "options", "epochs", "fails"),
    [
        ([0, 0, 1, 1], {"patience": 2}, 2, True),
        ([0, 1, 0, 1], {"patience": 2}, 4, False),
        ([0, 0, 0, 0, 0, 1], {"patience": 2, "after_epoch": 2}, 4, True),
        ([1, 1, 1], {"patience": 1}, 3, False),  # the sanity check's 0 does not count
        ([1, 0, 1], {"patience": 0}, 2, True),
    ],
)
def test_patience_stops_early_whatever_min_epochs_says(scores, options, epochs, fails):
    fitted, failure = run(scores, xai.Gate("score", min=0.5, **options), min_epochs=len(scores))
    assert (fitted.current_epoch, failure is not None, fitted.min_epochs) == (epochs, fails, len(scores))


def test_everything_is_written_before_every_broken_gate_is_named():
    gates = xai.Gate("score", 0.5, patience=1), xai.Gate("recorder/val/count", max=3), xai.Gate("val_loss", 0)
    saver = ModelCheckpoint("weights")
    fitted, failure = run([0.25, 1], *gates, saver, enable_checkpointing=True)
    assert "2 of 3" in str(failure) and "recorder/val/count is 40, above max=3" in str(failure)
    assert [(gate["passed"], gate["value"]) for gate in verdict(fitted)["gates"]][:2] == [
        (False, 0.25),
        (False, 40),
    ]
    assert Path(saver.best_model_path).name == "epoch=0-step=3.ckpt" and Path(saver.best_model_path).exists()
    logged = events(fitted.log_dir)
    assert logged.Scalars("score")[0].value == 0.25
    assert b"FAILED" in logged.Tensors("gate/val/verdict/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.parametrize(
    "options", [{"limit_val_batches": 0}, {"max_steps": 1}, {"check_val_every_n_epoch": 5}]
)
def test_a_run_without_validation_fails(options):
    assert "never judged" in str(run([1, 1], xai.Gate("score", min=0), **options)[1])


@pytest.mark.parametrize(
    ("metric", "hint"),
    [
        ("fgsm/val/acuracy", "Did you mean 'fgsm/val/accuracy'"),
        ("fgms/val/accuracy", "Did you mean 'fgsm/val/accuracy'"),
        ("fgsm/valid/accuracy", "Did you mean 'fgsm/val/accuracy'"),
        ("fgsm/val_1/accuracy", "Did you mean 'fgsm/val/accuracy'"),
        ("slices/val/worst_accuracy", "No callback in this Trainer"),
    ],
)
def test_a_mistyped_name_of_ours_fails_before_training(metric, hint):
    fitting = trainer(xai.FGSM(), xai.Gate(metric, min=0))
    with pytest.raises(xai.GateFailed, match=hint):
        fitting.fit(Module(), loader(), loader())
    assert fitting.global_step == 0


@pytest.mark.parametrize(
    ("metric", "hint"),
    [("val_los", "'val_loss'"), ("slices/val/label=7/accuracy", "'slices/val/label=2/accuracy'")],
)
def test_other_mistyped_names_fail_after_the_first_validation(metric, hint):
    fitted, failure = run([1] * 9, xai.SliceMetrics(), xai.Gate(metric, min=0))
    assert f"Did you mean {hint}" in str(failure)
    assert fitted.global_step <= 4


@pytest.mark.parametrize(("score", "passes"), [(0.8, True), (0.7, True), (0.69, False), (0.9, False)])
def test_limits_on_the_change_from_a_baseline(score, passes):
    baseline, _ = run([0.1, 0.75], xai.Recorder(), xai.Gate("score", min=0))
    _, failure = run([score], xai.Gate("score", baseline=baseline.log_dir, max_drop=0.05, max_rise=0.1))
    assert failure is None if passes else "against 0.75 in the baseline" in str(failure)


def test_a_baseline_without_the_scalar_fails_at_once():
    gate = xai.Gate("fgsm/val/accuracy", baseline=fit(xai.Recorder()).log_dir, max_drop=0.1)
    with pytest.raises(ValueError, match="has no scalar 'fgsm/val/accuracy'"):
        fit(xai.FGSM(), gate)


def test_a_scalar_of_the_training_loop():
    class Logging(Module):
        def on_train_epoch_end(self):
            self.log("epochs_done", self.current_epoch + 1.0)

    assert verdict(fit(xai.Gate("epochs_done", min=2), module=Logging()))["gates"][0]["value"] == 2
    with pytest.raises(xai.GateFailed, match="epochs_done is 2, above"):
        fit(xai.Gate("epochs_done", max=1), module=Logging())


@pytest.mark.parametrize("metric", ["recorder/test/count", "test_loss"])
def test_a_gate_on_the_test_waits_for_it(metric):
    module = Module()
    fitted = fit(xai.Gate(metric, max=0), xai.Gate("recorder/val/count", min=1), module=module)
    assert verdict(fitted)["passed"] is False and verdict(fitted)["finished"] is False
    with pytest.raises(xai.GateFailed, match=f"1 of 2 gates failed:\n  {metric} is"):
        fitted.test(module, loader(), verbose=False)


def test_validate_and_evaluate_judge_too():
    with pytest.raises(xai.GateFailed, match="below min=41"):
        trainer(xai.Gate("recorder/val/count", min=41)).validate(Module(), loader(), verbose=False)
    with pytest.raises(xai.GateFailed, match="below min=41"):
        evaluate(network(), loader(), xai.Gate("recorder/val/count", min=41))
    with pytest.raises(xai.GateFailed, match="never judged"):
        evaluate(network(), loader(), xai.Gate("recorder/test/count", min=0))


def test_a_gate_that_is_used_again_forgets_its_verdict():
    gate = xai.Gate("score", min=0.5)
    assert run([1], gate)[1] is None
    assert "never judged" in str(run([1], gate, limit_val_batches=0)[1])


def test_a_crash_leaves_a_verdict_that_has_not_passed():
    class Crashing(Module):
        def training_step(self, batch, batch_idx):
            raise KeyError

    fit(xai.Gate("val_loss", min=0), logger=False)
    with pytest.raises(KeyError):
        fit(xai.Gate("val_loss", min=0), logger=False, module=Crashing())
    assert json.loads(Path("xai/verdict.json").read_text())["passed"] is False


def test_the_process_exits_non_zero():
    script = f"import sys; sys.path[:0] = [{str(Path(__file__).parents[1])!r}]\nfrom kit import *\n"
    script += "fit(xai.Gate('recorder/val/accuracy', min=1))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "GateFailed: 1 of 1 gates failed" in done.stderr


@pytest.mark.parametrize(
    "limits", [{}, {"min": math.nan}, {"min": 2, "max": 1}, {"max_drop": 0.1}, {"min": "0.5"}]
)
def test_limits_that_cannot_judge_are_refused(limits):
    with pytest.raises(ValueError, match=r"min|baseline"):
        xai.Gate("score", **limits)
