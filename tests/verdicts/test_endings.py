"""However `fit` ends, its final weights are judged or the gate says why, and `check` agrees."""

import copy
import errno
import io
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from signs import ACCURACY, Signs, check, data, failure, make, rows, verdict
from torchmetrics.classification import MulticlassAccuracy

import lightning_xai as xai
from lightning_xai.records import files

SPARSE = "slices/val/worst_accuracy"
ENDINGS = {
    "max_epochs": lambda: ([], {"max_epochs": 3}),
    "an epoch without validation": lambda: ([], {"max_epochs": 3, "check_val_every_n_epoch": 2}),
    "max_steps": lambda: ([], {"max_epochs": 9, "max_steps": 5}),
    "early stopping": lambda: ([EarlyStopping("val_loss", min_delta=9, patience=2)], {"max_epochs": 9}),
}


@pytest.mark.parametrize("wrong", [(), (2,)])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_final_weights_are_judged(ending, wrong):
    others, options = ENDINGS[ending]()
    gate = xai.Gate(SPARSE, min=1)
    why = failure(make(xai.SliceMetrics(every_n_epochs=5), gate, *others, **options), Signs(wrong))
    assert (bool(why), gate.verdict.value, gate.verdict.epoch) == (bool(wrong), 1 - len(wrong), 2)
    assert check("--min", f"{SPARSE}=1") == len(wrong) == 1 - verdict()["passed"]
    assert (
        gate.verdict.weights == xai.load_run("run").last().weights
        and gate.verdict.weights[:8] in gate.verdict.reason
    )


def test_a_closing_pass_and_the_validation_that_it_completes_are_one_pass():
    def last(every):
        callbacks = (
            xai.Recorder(bounds=None),
            xai.FGSM(0.5),
            xai.Saliency(every_n_epochs=every),
            xai.Occlusion(),
        )
        failure(
            make(
                *callbacks,
                EarlyStopping("val_loss", min_delta=9, patience=2),
                folder=str(every),
                max_epochs=9,
            )
        )
        run = xai.load_run(str(every))
        stored, arrays = run.last(), run.last().arrays()
        maps = [arrays[f"{name}/val/maps"].tolist() for name in ("saliency", "occlusion")]
        figures = [stored.scalars[name] for name in ("val_loss", "fgsm/val/accuracy", "occlusion/val/drift")]
        rows = stored.ledger().to_pydict(), stored.table("fgsm/val/by_epsilon").to_pydict()
        return (
            [one.epoch for one in run.passes],
            stored.callbacks,
            stored.findings,
            set(stored.evidence()),
            maps,
            figures,
            rows,
        )

    assert last(every=5) == last(every=1)


def test_the_users_scalar_of_earlier_weights_does_not_pass():
    why = failure(make(xai.Gate("val_loss", max=9), max_epochs=3, check_val_every_n_epoch=2))
    assert "other weights, those of step 4" in why and check("--max", "val_loss=9") == 1


def test_weights_that_change_after_training_do_not_pass():
    class Swapping(Signs):
        def on_train_end(self):
            self.net.weight.data.neg_()

    assert "changed after training" in failure(make(xai.Gate(ACCURACY, min=1)), Swapping())


def test_no_closing_pass_stands_in_for_hooks_that_prepare_the_validation():
    class Prototypes(Signs):
        def on_validation_start(self):
            self.prototypes = self.net.weight.detach().clone()

        def validation_step(self, batch):
            self.log("right", ((batch[0] @ self.prototypes.T).argmax(1) == batch[1]).float().mean())

    trainer = make(xai.Gate(ACCURACY, min=1), max_epochs=3, check_val_every_n_epoch=2)
    assert "never judged" in failure(trainer, Prototypes(wrong=[2]))


def test_nobody_notices_the_closing_pass():
    hooks = []

    class Collecting(Signs):
        def __init__(self):
            super().__init__(lr=0.1)
            self.accuracy, self.kept, self.steps = MulticlassAccuracy(2), {"rows": []}, 0

        def validation_step(self, batch):
            super().validation_step(batch)
            self.accuracy.update(self.net(batch[0]), batch[1])
            self.kept["rows"].append(torch.rand(()).item())
            self.steps += 1

        def on_validation_epoch_end(self):
            hooks.append("module")

    def traces(*ours):
        torch.manual_seed(0)
        hooks.clear()
        listener = LambdaCallback(on_validation_batch_end=lambda *args: hooks.append("callback"))
        trainer, module = make(*ours, listener, max_epochs=3, check_val_every_n_epoch=2), Collecting()
        failure(trainer, module)
        state = [
            module.net.weight,
            module.accuracy.tp,
            torch.get_rng_state(),
            trainer.callback_metrics["val_loss"],
        ]
        progress = trainer.fit_loop.state_dict()
        return (
            [one.tolist() for one in state],
            module.kept,
            module.steps,
            module.training,
            copy.copy(hooks),
            progress,
        )

    assert traces(*xai.default_callbacks()) == traces()
    assert [stored.epoch for stored in xai.load_run("run").passes if stored.stage == "val"] == [1, 2]


@pytest.mark.parametrize("metric", [SPARSE, ACCURACY, "val_loss"])
@pytest.mark.parametrize("options", [{}, {"save_weights_only": True, "filename": "best"}])
def test_the_best_checkpoint_is_judged_and_the_module_keeps_its_weights(metric, options):
    limit = {"max": 0.5} if metric == "val_loss" else {"min": 1}
    best, last = (xai.Gate(metric, weights=weights, **limit) for weights in ("best", "last"))
    saver = ModelCheckpoint(monitor="val_loss", **options)
    trainer = make(
        xai.Recorder(keep=1),
        xai.SliceMetrics(every_n_epochs=9),
        best,
        last,
        ModelCheckpoint(),
        saver,
        max_epochs=5,
    )
    module = Signs(wrong=[0, 2, 3, 4])
    assert "1 of 2" in failure(trainer, module)
    assert (best.verdict.passed, best.verdict.epoch, last.verdict.epoch) == (True, 1, 4)
    assert module.net.weight[1, 0] == -8 and xai.load_run("run").last().epoch == 4
    flag = [f"--{name}={metric}={value}" for name, value in limit.items()]
    assert (check(*flag, "--weights", "best"), check(*flag)) == (0, 1)
    with pytest.raises(xai.GateFailed, match="1 of 2"):
        trainer.validate(module, data(), verbose=False)
    assert best.verdict.passed


def test_the_last_checkpoint_is_not_the_best():
    with pytest.raises(ValueError, match="monitor="):
        failure(make(xai.Gate(ACCURACY, min=1, weights="best"), ModelCheckpoint()))


def test_the_closing_pass_has_the_flags_that_hooks_set_for_a_validation():
    class Switching(Signs):
        turned = False

        def on_validation_start(self):
            self.turned, self.count = True, torch.tensor(0.0)

        def on_validation_end(self):
            self.turned = False

        def validation_step(self, batch):
            self.logits = self.net(-batch[0] if self.turned else batch[0])
            self.count += (self.logits.argmax(1) == batch[1]).sum()

    assert "is 0, below" in failure(make(xai.Gate(ACCURACY, min=1), max_steps=3), Switching())


def test_resuming_a_run_that_has_ended_keeps_its_verdict():
    for checkpoint in (None, "run/checkpoints/epoch=1-step=4.ckpt"):
        assert not failure(make(xai.Gate(ACCURACY, min=1), ModelCheckpoint()), ckpt_path=checkpoint)
    assert verdict()["passed"] and check("--min", f"{ACCURACY}=1") == 0


def test_a_test_does_not_clear_a_gate_that_the_fit_has_failed():
    module = Signs(wrong=[1])
    assert failure(make(xai.Gate(ACCURACY, min=1)), module)
    make(xai.Gate("recorder/test/count", min=1)).test(module, data(), verbose=False)
    assert [gate["passed"] for gate in verdict()["gates"]] == [True, False] and not verdict()["passed"]


def test_the_best_checkpoint_from_before_a_resume_is_judged():
    def trainer(epochs):
        savers = ModelCheckpoint(monitor="val_loss"), ModelCheckpoint(filename="latest")
        gates = xai.Gate("val_loss", max=0.5, weights="best"), xai.Gate(ACCURACY, min=1, weights="best")
        return make(*gates, *savers, max_epochs=epochs)

    assert not failure(trainer(2), Signs(wrong=[1, 2]))
    assert not failure(trainer(3), Signs(wrong=[1, 2]), ckpt_path="run/checkpoints/latest.ckpt")
    assert [gate["epoch"] for gate in verdict()["gates"]] == [0, 0]


def test_an_interrupted_run_is_judged_only_on_request():
    def terminate(trainer, module):
        if trainer.current_epoch == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        failure(make(xai.Gate(ACCURACY, min=1), LambdaCallback(on_train_epoch_start=terminate), max_epochs=3))
    assert (check("--min", f"{ACCURACY}=1"), check("--min", f"{ACCURACY}=1", "--unfinished")) == (1, 0)


def test_the_tuner_neither_fails_nor_passes_a_gate():
    trainer, module = make(xai.Gate(ACCURACY, min=1), *xai.default_callbacks()), Signs()
    Tuner(trainer).lr_find(module, data(), data(), num_training=15, update_attr=False)
    assert not verdict()["passed"]
    assert not failure(trainer, module) and verdict()["passed"]


def with_metadata(ids):
    return xai.Recorder(metadata={"id": ids, "site": ["a"] * len(ids)})


@pytest.mark.parametrize(
    ("callbacks", "metric", "cause"),
    [
        (lambda: [with_metadata(range(99))], ACCURACY, "no row for the sample 99"),
        (lambda: [xai.Recorder(ids=lambda batch: batch[2] % 99)], ACCURACY, "must be unique"),
        (lambda: [xai.FGSM()], "fgsm/val/accuracy", "1.01"),
    ],
)
def test_bad_data_after_the_sanity_check_costs_the_gate_and_no_training(callbacks, metric, cause):
    inputs, labels = rows(100)
    inputs = inputs.sigmoid()
    inputs[-1] = 1.01
    trainer = make(*callbacks(), xai.Gate(metric, min=0), saver := ModelCheckpoint())
    with pytest.warns(RuntimeWarning, match=cause):
        assert cause in failure(trainer, validation=data(inputs, labels, torch.arange(100)))
    assert Path(saver.best_model_path).name == "epoch=1-step=4.ckpt" and check("--min", f"{metric}=0") == 1


def test_a_full_disk_costs_the_gate_and_no_training(monkeypatch):
    def full(url):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = LambdaCallback(on_train_epoch_start=lambda *args: monkeypatch.setattr(files, "writing", full))
    with pytest.warns(RuntimeWarning, match="No space left"):
        why = failure(trainer := make(xai.Gate(ACCURACY, min=0), xai.Gate("val_loss", max=9), fill))
    assert "2 of 2" in why and trainer.current_epoch == 2 and check("--max", "val_loss=9") == 1


def test_a_failed_upload_costs_nothing(monkeypatch):
    monkeypatch.setattr("lightning_xai.engine.publisher.send_pages", lambda *args: 1 / 0)
    with pytest.warns(RuntimeWarning, match="could not be shown"):
        assert not failure(make(xai.Gate(ACCURACY, min=1), logger=CSVLogger("run")))


def test_names_that_a_disk_or_a_console_cannot_take(monkeypatch, tmp_path):
    names = ["очень длинное название класса " * 4, "Łódź"]
    files_of = lambda batch: [f"caf\udce9-{int(number)}.png" for number in batch[2]]  # noqa: E731
    callbacks = xai.default_callbacks(ids=files_of, class_names=names)
    monkeypatch.setattr("sys.stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    inputs, labels = rows()
    failure(make(*callbacks, max_epochs=1), validation=data(inputs.abs(), labels, torch.arange(64)))
    console.flush()
    assert rb"\u0141" in console.buffer.getvalue()
    assert xai.load_run("run").ledger()["id"][0].as_py() == r"caf\udce9-0.png"
