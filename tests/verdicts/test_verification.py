"""Our metrics are compared with the module's own, and a contradiction fails the gates that rely on ours."""

import copy
import math
import pickle

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from kit import trainer
from scipy.stats import hmean
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import classification as tc

import lightning_xai as xai
from lightning_xai.cli import main
from lightning_xai.step.verification.claims import family_of

GENERATOR = torch.Generator().manual_seed(0)
CLASSES = torch.multinomial(torch.tensor([5.0, 3, 2, 1, 1, 1, 1]), 203, True, generator=GENERATOR)
LOGITS = torch.randn(203, 7, generator=GENERATOR) + 1.5 * F.one_hot(CLASSES)
FLAGS = (CLASSES == 0).long()
LOGIT = torch.randn(203, 1, generator=GENERATOR) + 2 * FLAGS[:, None] - 1.5
VALUES = torch.randn(203, 2, generator=GENERATOR)
GUESSES = VALUES + torch.randn(203, 2, generator=GENERATOR) * torch.tensor([0.2, 0.7])
MASKS = torch.randint(4, (21, 3, 3), generator=GENERATOR).repeat_interleave(4, 1).repeat_interleave(4, 2)
MAPS = torch.randn(21, 4, 12, 12, generator=GENERATOR) + 2 * F.one_hot(MASKS).movedim(3, 1)


class Echo(L.LightningModule):
    """Its outputs are its inputs. `step` and `end` get the module, the outputs and the labels."""

    def __init__(self, loss, step=None, end=None, **parts):
        super().__init__()
        self.one, self.kept = nn.Parameter(torch.ones(())), []
        self.loss, self.step, self.end = loss, step, end
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, inputs):
        return inputs * self.one

    def training_step(self, batch):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        outputs = self(batch[0])
        self.log("val_loss", self.loss(outputs, batch[1]))
        self.kept.append((outputs, batch[1]))
        if self.step:
            self.step(self, outputs, batch[1])

    def on_validation_epoch_end(self):
        kept, self.kept = self.kept, []
        if self.end:
            self.end(self, *(torch.cat(side).cpu() for side in zip(*kept, strict=True)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def binary_loss(outputs, labels):
    return F.binary_cross_entropy_with_logits(outputs[:, 0], labels.float())


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), 64 if len(tensors[0]) > 64 else 8)


def verified(module, *tensors, **options):
    validating = trainer(xai.Recorder(**options), logger=False)
    (returned,) = validating.validate(module, loader(*tensors), verbose=False)
    stored = xai.load_run(".").last()
    values = [own["recorder/val/verified"] for own in (returned, stored.scalars, validating.callback_metrics)]
    assert list(map(float, values)) == pytest.approx([stored.verification.scalar] * 3, nan_ok=True)
    return stored.verification


def at_the_end(name, metric):
    return lambda module, outputs, labels: module.log(name, float(metric(outputs.numpy(), labels.numpy())))


def iou_per_image(logits, masks):
    pairs = zip(logits.argmax(1), masks, strict=True)
    return np.mean([sk.jaccard_score(true.ravel(), own.ravel(), average="macro") for own, true in pairs])


def of_pixels(score, **options):
    return lambda logits, masks: score(masks.ravel(), logits.argmax(1).ravel(), **options)


BY_HAND = {
    "val_acc": (LOGITS, CLASSES, lambda z, y: sk.accuracy_score(y, z.argmax(1))),
    "val/top1": (LOGITS, CLASSES, lambda z, y: round(100 * sk.accuracy_score(y, z.argmax(1)), 1)),
    "val_top5": (LOGITS, CLASSES, lambda z, y: sk.top_k_accuracy_score(y, z, k=5)),
    "balanced_accuracy": (LOGITS, CLASSES, lambda z, y: sk.balanced_accuracy_score(y, z.argmax(1))),
    "val_f1": (LOGITS, CLASSES, lambda z, y: sk.f1_score(y, z.argmax(1), average="weighted")),
    "score": (LOGITS, CLASSES, lambda z, y: sk.f1_score(y, z.argmax(1), average="macro")),
    "val_precision": (LOGIT, FLAGS, lambda z, y: sk.precision_score(y, z[:, 0] > 0)),
    "val_MAE": (GUESSES, VALUES, lambda z, y: sk.mean_absolute_error(y, z)),
    "val_rmse": (GUESSES, VALUES, lambda z, y: sk.root_mean_squared_error(y, z)),
    "valid_mIoU": (MAPS, MASKS, of_pixels(sk.jaccard_score, average="macro")),
    "val_iou": (MAPS, MASKS, iou_per_image),
    "val_dice": (MAPS, MASKS, of_pixels(sk.f1_score, average="macro", labels=[1, 2, 3])),
}


def loss_for(outputs, labels):
    return F.mse_loss if labels.is_floating_point() else binary_loss if outputs is LOGIT else F.cross_entropy


@pytest.mark.parametrize("name", BY_HAND)
def test_each_usual_variant_confirms_and_other_predictions_contradict(name):
    outputs, labels, metric = BY_HAND[name]
    found = verified(Echo(loss_for(outputs, labels), end=at_the_end(name, metric)), outputs, labels)
    assert (found.status, found.name) == ("confirmed", name)
    other = at_the_end(name, lambda z, y: metric(z + np.random.default_rng(0).normal(size=z.shape), y))
    found = verified(Echo(loss_for(outputs, labels), end=other), outputs, labels)
    assert found.status == ("nothing_to_compare" if name in ("val_top5", "score") else "contradicted")


def test_a_mean_over_batches_confirms():
    def step(module, outputs, labels):
        module.log("val_rmse", F.mse_loss(outputs, labels).sqrt(), batch_size=1)

    found = verified(Echo(F.mse_loss, step), GUESSES, VALUES)
    assert found.clause == "confirmed by val_rmse" and abs(found.theirs - found.ours) > 1e-3


OBJECTS = {
    "kappa": (lambda: tc.MulticlassCohenKappa(7), LOGITS, CLASSES),
    "a matrix": (lambda: tc.MulticlassConfusionMatrix(7), LOGITS, CLASSES),
    "a collection": (
        lambda: torchmetrics.MetricCollection([tc.MulticlassF1Score(7), tc.MulticlassAccuracy(7)]),
        LOGITS,
        CLASSES,
    ),
    "MAPE": (torchmetrics.MeanAbsolutePercentageError, GUESSES, VALUES),
    "masks": (lambda: tc.MulticlassJaccardIndex(4, average="weighted"), MAPS, MASKS),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_a_metric_object_is_compared_though_it_is_reset_and_never_logged(name):
    make, outputs, labels = OBJECTS[name]

    def end(change):
        return lambda module, z, y: (module.metrics["val"](change(z), y), module.metrics["val"].reset())

    def module(change):
        loss = F.smooth_l1_loss if outputs is GUESSES else F.cross_entropy
        return Echo(loss, end=end(change), metrics={"val": make()})

    assert verified(module(lambda z: z), outputs, labels).status == "confirmed"
    assert verified(module(lambda z: z.roll(1, 0)), outputs, labels).status == "contradicted"


def test_a_metric_that_is_shared_with_training_and_never_reset_is_no_contradiction():
    (shared := tc.MulticlassAccuracy(7)).update(-LOGITS, CLASSES)

    def step(module, outputs, labels):
        module.accuracy(outputs, labels)
        module.log("val_acc", module.accuracy.compute())

    found = verified(Echo(F.cross_entropy, step, accuracy=shared), LOGITS, CLASSES)
    assert found.clause == "confirmed by self.accuracy"


def test_the_modules_metrics_are_left_as_they_would_be():
    def step(module, outputs, labels):
        module.accuracy.update(outputs, labels)
        module.copies = [pickle.loads(pickle.dumps(module.accuracy)), copy.deepcopy(module.accuracy)]
        for metric in module.copies:
            metric.update(outputs, labels)

    module = Echo(F.cross_entropy, step, accuracy=tc.MulticlassAccuracy(7))
    update = module.accuracy.update
    verified(module, LOGITS, CLASSES)
    assert module.accuracy.update is update and module.accuracy.update_count == 4
    assert float(module.accuracy.compute()) == pytest.approx(
        sk.balanced_accuracy_score(CLASSES, LOGITS.argmax(1))
    )


def test_a_cross_entropy_or_a_qualified_name_is_nothing_to_compare_with():
    module = Echo(F.cross_entropy, end=lambda m, z, y: m.log_dict({"val_acc_best": 0.123, "acc/cat": 0.456}))
    found = verified(module, LOGITS, CLASSES, class_names=["cat", *"bcdefg"])
    assert math.isnan(found.scalar) and "logs nothing to compare with" in found.clause


def test_a_matching_loss_or_r2_does_not_overrule_an_error_in_other_units():
    def end(module, outputs, labels):
        module.log("val_mse", F.mse_loss(outputs, labels))
        module.log("val_r2", sk.r2_score(labels, outputs))
        module.log("val_mae", F.l1_loss(outputs * 20, labels * 20))

    found = verified(Echo(F.mse_loss, end=end), GUESSES, VALUES)
    assert found.clause == "contradicted by val_mae" and found.theirs == pytest.approx(20 * found.ours)


def late_threshold():
    return Echo(
        binary_loss, end=at_the_end("val_acc", lambda z, y: sk.accuracy_score(y, z[:, 0] > -math.log(4)))
    )


def test_a_contradiction_is_printed_after_the_first_validation_and_fails_our_gates_alone(capsys):
    class Listening(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            printed.append(capsys.readouterr().out)

    printed, data = [], loader(LOGIT, FLAGS)
    names = "recorder/val/accuracy", "slices/val/worst_accuracy", "val_acc", "recorder/val/count"
    gates = [xai.Gate(name, min=0.01) for name in names]
    with pytest.raises(xai.GateFailed):
        trainer(*xai.default_callbacks(), *gates, Listening(), max_epochs=3, logger=False).fit(
            late_threshold(), data, data
        )
    theirs, ours = (sk.accuracy_score(FLAGS, LOGIT[:, 0] > cut) for cut in (-math.log(4), 0))
    numbers = f"val_acc is {theirs:.6g}, but our accuracy is {ours:.6g}"
    assert [numbers in text for text in printed] == [False, True, False]
    assert numbers in capsys.readouterr().out  # among the findings
    assert [gate.verdict.passed for gate in gates] == [False, False, True, True]
    assert numbers in gates[1].verdict.reason and "Recorder(threshold=" in gates[1].verdict.reason
    assert main(["check", ".", "--min", "recorder/val/accuracy=0.01"]) == 1
    with pytest.raises(ValueError, match="cannot serve as a baseline"):
        gate = xai.Gate("recorder/val/accuracy", baseline=xai.load_run("."), max_drop=1)
        trainer(gate).validate(late_threshold(), data)


def test_a_closing_pass_keeps_the_contradiction_of_the_last_validation():
    gate, data = xai.Gate("recorder/val/accuracy", min=0.01), loader(LOGIT, FLAGS)
    with pytest.raises(xai.GateFailed, match=r"in epoch 0\. Either we have recorded"):
        trainer(gate, max_steps=6, max_epochs=None, check_val_every_n_epoch=None, val_check_interval=4).fit(
            late_threshold(), data, data
        )


@pytest.mark.parametrize(
    ("options", "clause"),
    [
        ({"threshold": 0.2}, "confirmed by val_acc"),
        ({"verify": False}, "not verified, because of Recorder(verify=False)"),
        ({"verify": "val_loss"}, "confirmed by val_loss"),
    ],
)
def test_each_remedy_lets_the_gate_pass_and_the_verdict_says_how(options, clause):
    gate = xai.Gate("recorder/val/accuracy", min=0.01)
    trainer(xai.Recorder(**options), gate).validate(late_threshold(), loader(LOGIT, FLAGS), verbose=False)
    assert gate.verdict.passed and clause in gate.verdict.reason


def test_a_mistyped_name_does_not_turn_the_check_off(capsys):
    assert verified(late_threshold(), LOGIT, FLAGS, verify="val_ac").is_contradicted
    assert "Did you mean 'val_acc'" in capsys.readouterr().out


def test_each_loader_has_its_own_outcome_and_a_blend_contradicts_none():
    def step(module, outputs, labels):
        module.log("val_acc", (outputs.argmax(1) == labels).float().mean())

    def outcomes(**hooks):
        data = [loader(LOGITS, CLASSES), loader(LOGITS, CLASSES.roll(1))]
        returned = trainer(xai.Recorder()).validate(Echo(F.cross_entropy, **hooks), data, verbose=False)[0]
        return [returned[f"recorder/val_{index}/verified"] for index in (0, 1)]

    assert outcomes(step=step) == [1, 1]
    assert np.isnan(outcomes(end=step)).all()
    assert outcomes(end=lambda module, z, y: module.log("val_acc", 0.987)) == [0, 0]


def test_the_labels_of_a_multilabel_model_are_verified_together():
    labels = F.one_hot(CLASSES).float()
    end = at_the_end("val_f1", lambda z, y: sk.f1_score(y, z > math.log(4), average="macro"))
    for threshold, expected in ((None, 0), (0.8, 1)):
        recorder = xai.Recorder(multilabel=True, class_names=list("abcdefg"), threshold=threshold)
        module = Echo(F.binary_cross_entropy_with_logits, end=end)
        (returned,) = trainer(recorder).validate(module, loader(LOGITS, labels), verbose=False)
        assert returned["recorder/val_a/verified"] == returned["recorder/val_g/verified"] == expected


def test_names_are_read_by_their_words():
    names = {
        "accuracy": ["val_acc", "valAcc", "val/acc@1", "Val Accuracy", "val_OverallAccuracy", "val_prec1"],
        "top_k": ["acc5", "val_top5_acc", "val/acc@5"],
        "iou": ["IoU", "val_mIoU", "valid_dataset_iou", "MulticlassJaccardIndex"],
        "map": ["val_mAP", "mAP@0.5:0.95", "mAP50-95", "MeanAveragePrecision"],
        "map_50": ["map_50", "val/mAP50", "AP50", "mAP@0.5"],
        "ranking": ["val_auroc", "BinaryAveragePrecision"],
        "loss": ["val_dice_loss", "mae_loss"],
        None: ["accumulated", "heatmap", "val_smape", "previous"],
        "mape": ["val_mape"],
    }
    assert {family: [family_of(name) for name in own] for family, own in names.items()} == {
        family: [family] * len(own) for family, own in names.items()
    }


AGREEMENTS = {
    "val_mcc": sk.matthews_corrcoef,
    "val_kappa": sk.cohen_kappa_score,
    "val_qwk": lambda true, predicted: sk.cohen_kappa_score(true, predicted, weights="quadratic"),
    "val_f2": lambda true, predicted: sk.fbeta_score(true, predicted, beta=2, average="macro"),
    "val_f1": lambda true, predicted: hmean(
        sk.precision_recall_fscore_support(true, predicted, average="macro")[:2]
    ),
}


@pytest.mark.parametrize("name", AGREEMENTS)
@pytest.mark.parametrize(("shift", "status"), [(0, "confirmed"), (1, "contradicted")])
def test_measures_of_agreement_show_a_prior_at_the_end_of_the_epoch(name, shift, status):
    def metric(logits, labels):
        return AGREEMENTS[name](labels, (logits + shift * np.linspace(0, 2, 7)).argmax(1))

    assert verified(Echo(F.cross_entropy, end=at_the_end(name, metric)), LOGITS, CLASSES).status == status


@pytest.mark.parametrize(
    ("scaled", "real", "metric"),
    [
        ("val_mae_norm", "val_mae", sk.mean_absolute_error),
        ("val_mae", "val_mae_unscaled", sk.mean_absolute_error),
        ("val_mse", "val_mape", sk.mean_absolute_percentage_error),
    ],
)
def test_an_error_on_scaled_targets_does_not_overrule_that_in_real_units(scaled, real, metric):
    def step(module, outputs, labels):
        module.log(scaled, (F.l1_loss if "mae" in scaled else F.mse_loss)(outputs, labels))

    end = at_the_end(real, lambda outputs, labels: metric(30 * labels + 200, 30 * outputs + 200))
    assert verified(Echo(F.mse_loss, step, end), GUESSES, VALUES).clause == f"contradicted by {real}"
    remedied = verified(Echo(F.mse_loss, None, end), GUESSES, VALUES, unscale=(200, 30))
    assert remedied.clause == f"confirmed by {real}"


def test_a_mask_that_is_divided_by_its_mean_still_leaves_labels_out():
    def masked_mae(outputs, labels):
        mask = (labels != 0).float()
        mask /= mask.mean()
        mask = torch.where(mask.isnan(), torch.zeros_like(mask), mask)
        errors = (outputs - labels).abs() * mask
        return torch.where(errors.isnan(), torch.zeros_like(errors), errors).mean()

    labels = VALUES.masked_fill(VALUES < -0.5, 0)
    assert verified(Echo(masked_mae), GUESSES, labels).status == "confirmed"
    true = (GUESSES - labels)[labels != 0].abs().mean()
    assert xai.load_run(".").last().scalars["recorder/val/mae"] == pytest.approx(float(true))


def dice(predicted, true):
    return (2 * (predicted * true).sum((1, 2)) / (predicted.sum((1, 2)) + true.sum((1, 2)) + 1e-9)).mean()


@pytest.mark.parametrize("regions", [[(1, 2, 3), (3,)], [(1, 2, 3), (2, 3)]])
def test_dice_scores_of_nested_regions_leave_the_classes_as_they_are(regions):
    def step(module, outputs, labels):
        classes = outputs.argmax(1)
        for first, *others in regions:
            pair = [side >= first if others else side == first for side in (classes, labels)]
            module.log(f"val_dice_{first}", dice(*pair))

    assert not verified(Echo(F.cross_entropy, step), MAPS, MASKS).is_contradicted
    true = float((MAPS.argmax(1) == MASKS).float().mean())
    assert xai.load_run(".").last().scalars["recorder/val/pixel_accuracy"] == pytest.approx(true)


def test_an_accuracy_that_is_averaged_with_another_heads_does_not_contradict():
    class TwoHeads(Echo):
        def validation_step(self, batch):
            first, second = self(batch[0]), self(batch[0][:, :2])
            hits = (first.argmax(1) == batch[1]).float() + (second.argmax(1) == batch[2]).float()
            self.log("val_acc", hits.mean() / 2)

    assert verified(TwoHeads(None), LOGITS, CLASSES, FLAGS, labels=1).status == "nothing_to_compare"


def test_an_auroc_from_scikit_learn_in_the_step_is_no_reason_to_refuse():
    def step(module, outputs, labels):
        module.log("val_auc", sk.roc_auc_score(labels.cpu().numpy(), outputs.sigmoid().cpu().numpy()))

    assert not verified(Echo(binary_loss, step), LOGIT, FLAGS).is_contradicted
    true = float(((LOGIT[:, 0] > 0) == FLAGS).float().mean())
    assert xai.load_run(".").last().scalars["recorder/val/accuracy"] == pytest.approx(true)


@pytest.mark.parametrize(("weighs", "status"), [(False, "confirmed"), (True, "nothing_to_compare")])
def test_an_error_with_a_weight_of_zero_is_left_out(weighs, status):
    class Weighted(Echo):
        def validation_step(self, batch):
            errors, weights = (self(batch[0]) - batch[1]).abs(), batch[2]
            mean = (errors * weights).sum() / weights.sum() if weighs else errors * (weights / weights.mean())
            self.log("val_mae", mean.mean())

    weights = (VALUES.roll(1, 0) + 0.5).clamp_min(0)
    assert verified(Weighted(None), GUESSES, VALUES, weights if weighs else weights.sign()).status == status
    true = (GUESSES - VALUES)[weights > 0].abs().mean()
    assert xai.load_run(".").last().scalars["recorder/val/mae"] == pytest.approx(float(true))


def test_the_scaled_error_of_a_step_that_also_takes_the_real_one_does_not_contradict():
    def step(module, outputs, labels):
        module.log("val_mae", F.l1_loss(outputs, labels))
        module.log("val_mae_usd", F.l1_loss(30 * outputs + 200, 30 * labels + 200))

    assert verified(Echo(F.mse_loss, step), GUESSES, VALUES).clause == "confirmed by val_mae_usd"


def test_a_label_that_is_left_out_at_the_end_of_the_epoch_needs_ignore_index():
    end = at_the_end("val_acc", lambda logits, labels: (logits.argmax(1) == labels)[labels > 0].mean())
    found = verified(Echo(F.cross_entropy, end=end), LOGITS, CLASSES)
    assert found.is_contradicted and "ignore_index=" in found.explanation("classification")
    assert verified(Echo(F.cross_entropy, end=end), LOGITS, CLASSES, ignore_index=0).status == "confirmed"
