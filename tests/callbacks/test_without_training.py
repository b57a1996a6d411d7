"""Checkpoints, samples without labels, `predict`, and notebooks."""

import copy
import re

import pytest
import torch
from kit import Module, column, evaluate, fit, images, loader, network, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import lightning_xai as xai
import lightning_xai.functional as F
from lightning_xai.cli import main

PIXELS, LABELS = images()


@pytest.mark.parametrize("whole", [True, False])
def test_evaluate_takes_a_checkpoint_and_gives_the_weights_back(whole):
    fitted = fit(saver := ModelCheckpoint(), xai.Recorder(), enable_checkpointing=True)
    fresh = Module(network(seed=5))
    before = copy.deepcopy(fresh.state_dict())
    report = evaluate(fresh if whole else fresh.net, loader(), ckpt_path=saver.best_model_path)
    assert report.scalars["recorder/val/loss"] == pytest.approx(
        fitted.callback_metrics["recorder/val/loss"].item()
    )
    assert all(torch.equal(value, before[name]) for name, value in fresh.state_dict().items())


UNLABELLED = {
    "tensors": PIXELS,
    "tuples": TensorDataset(PIXELS),
    "dicts": StackDataset(image=PIXELS),
}


def check_unlabelled(rows, arrays, scalars, stage):
    model = network().eval()
    predicted = model(PIXELS).argmax(1)
    assert column(rows, "prediction").tolist() == predicted.tolist() and rows["label"].null_count == 40
    expected = F.saliency(model, PIXELS).values[arrays[f"saliency/{stage}/ids"]]
    assert arrays[f"saliency/{stage}/maps"] == pytest.approx(expected.numpy(), abs=1e-4)
    flips = (model(PIXELS.flip(2)).argmax(1) != predicted).float().mean().item()
    assert 0 < flips == pytest.approx(scalars[f"interventions/{stage}/flip/flip_rate"])
    assert not [name for name in scalars if "accuracy" in name or "loss" in name]


def callbacks():
    return xai.Saliency(), xai.Interventions({"flip": lambda pixels: pixels.flip(2)})


@pytest.mark.parametrize(("name", "wrap"), [*((name, False) for name in UNLABELLED), ("tensors", True)])
def test_samples_without_labels_get_predictions_maps_and_flip_rates(name, wrap):
    class Unpacking(Module):
        def validation_step(self, batch):
            _, _ = batch

    report = evaluate(Unpacking() if wrap else network(), DataLoader(UNLABELLED[name], 16), *callbacks())
    check_unlabelled(report.ledgers["val"], report.arrays, report.scalars, "val")


@pytest.mark.parametrize(
    "step", [lambda m, x: m(x), lambda m, x: m(x).softmax(1), lambda m, x: m(x).argmax(1)]
)
def test_predict_is_recorded_and_returns_what_it_would(step):
    class Predicting(Module):
        def predict_step(self, batch):
            return step(self, batch[0])

    own = trainer(xai.Recorder(task="classification"), *callbacks(), xai.SliceMetrics(), xai.FGSM())
    assert torch.equal(*(torch.cat(one.predict(Predicting(), loader())) for one in (own, trainer())))
    stored = xai.load_run(own.log_dir).last("predict")
    arrays = {f"saliency/predict/{name}": one for name, one in stored.arrays("saliency/predict/").items()}
    check_unlabelled(stored.ledger(), arrays, stored.scalars, "predict")
    assert main(["report", own.log_dir]) == main(["export", own.log_dir]) == 0


def test_no_classes_are_made_up_for_numbers_that_may_be_quantities():
    own = trainer(*xai.default_callbacks())
    assert len(own.predict(Module(), DataLoader(PIXELS, 16))) == 3
    with pytest.raises(FileNotFoundError):
        xai.load_run(own.log_dir)


def test_a_prediction_changes_no_verdict():
    fitted = fit(*xai.default_callbacks(), xai.Gate("recorder/val/accuracy", min=0))
    fitted.predict(fitted.lightning_module, DataLoader(PIXELS, 16))
    assert len(xai.load_run(fitted.log_dir).ledger("predict")) == 40
    assert main(["check", fitted.log_dir, "--min", "recorder/val/accuracy=0"]) == 0
    assert main(["compare", fitted.log_dir, fitted.log_dir]) == 0


def test_no_accuracy_is_made_up_without_labels():
    with pytest.raises(ValueError, match="labels"):
        evaluate(network(), DataLoader(PIXELS, 16), xai.SliceMetrics())
    with pytest.raises(xai.GateFailed):
        evaluate(network(), DataLoader(PIXELS, 16), xai.Gate("recorder/val/accuracy", min=0))


def test_results_draw_themselves():
    model, few, masker = network().eval(), PIXELS[:2], xai.ImageMasker("grid", 0, count=4)
    pictured = [
        *(
            method(model, few)
            for method in (F.saliency, F.grad_cam, F.occlusion, F.integrated_gradients, F.smooth_grad)
        ),
        *(method(model, few, masker=masker) for method in (F.lime, F.shap, F.anchors)),
        evaluate(model, loader(), xai.Saliency()),
    ]
    assert all("<img" in one._repr_html_() for one in pictured)
    attack = F.fgsm(model, PIXELS, LABELS, [0.01])
    assert re.search(f"{attack.accuracy[0]:.3g}|{attack.accuracy[0]:.1%}", attack._repr_html_())
    for one in (
        F.paired_errors([1, 0], [1, 1]),
        F.drift(few[:, 0], few[:, 1]),
        F.map_quality(model, few, methods=["saliency"]),
    ):
        assert "<table" in one._repr_html_()


def test_a_run_lists_its_findings_and_tables_as_text():
    page = xai.load_run(
        fit(xai.Recorder(class_names=["<b>", "x", "y"]), xai.SliceMetrics()).log_dir
    )._repr_html_()
    assert "Accuracy is" in page and "slices/val/table" in page and "&lt;b&gt;" in page
