"""Errors get maps and names, found slices can be pinned, and thresholds are swept."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as nnf
from captum.attr import Saliency
from kit import Module, column, evaluate, fit, images, loader, make, network, passes, trainer
from sklearn.metrics import average_precision_score, precision_recall_curve
from torch import nn
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset

import lightning_xai as xai
import lightning_xai.functional as F

NAMES = ["shirt", "T-shirt", "coat"]
PIXELS, LABELS = images()


def gradients(score):
    model = network().eval()
    return (
        Saliency(lambda pixels: score(model(pixels)))
        .attribute(PIXELS.clone().requires_grad_())
        .amax(1)
        .numpy()
    )


def of(logits, classes):
    return logits.gather(1, classes[:, None])[:, 0]


@pytest.mark.parametrize(
    ("target", "score"),
    [
        ("prediction", lambda logits: logits.amax(1)),
        ("contrast", lambda logits: logits.amax(1) - of(logits, LABELS)),
        ("T-shirt", lambda logits: logits[:, 1]),
        (lambda logits: logits[:, :2].logsumexp(1),) * 2,
    ],
)
def test_each_error_has_the_map_of_its_target(target, score):
    callbacks = xai.Recorder(class_names=NAMES, probes=3), xai.Saliency(samples="errors", target=target)
    report = evaluate(network(), loader(), *callbacks)
    ids, wrong = report.arrays["saliency/val/errors/ids"], network().eval()(PIXELS).argmax(1) != LABELS
    assert sorted(ids) == wrong.nonzero()[:, 0].tolist()
    assert report.arrays["saliency/val/errors/maps"] == pytest.approx(gradients(score)[ids], abs=2e-3)


@pytest.mark.parametrize(
    "kind", [xai.GradCAM, xai.Occlusion, xai.LIME, xai.SHAP, xai.IntegratedGradients, xai.SmoothGrad]
)
def test_every_explainer_takes_errors_and_a_contrast(kind):

    report = evaluate(
        network(), loader(12), xai.Recorder(probes=2), make(kind, samples="errors", target="contrast")
    )
    rows = report.ledgers["val"]
    wrong = column(rows, "id")[column(rows, "label") != column(rows, "prediction")]
    assert sorted(report.arrays[f"{kind.default_name}/val/errors/ids"]) == wrong.tolist()


def test_a_contrast_of_occlusion_is_the_difference_of_two():
    model, one, other = network().eval(), LABELS, (LABELS + 1) % 3
    found = [F.occlusion(model, PIXELS, target).values for target in (F.Versus(one, other), one, other)]
    torch.testing.assert_close(found[0], found[1] - found[2], atol=1e-4, rtol=0)


def test_an_unknown_name_is_refused_with_the_nearest():
    with pytest.raises(ValueError, match="T-shirt"):
        evaluate(network(), loader(), xai.Recorder(class_names=NAMES), xai.Saliency(target="Tshirt"))


def test_under_the_defaults_every_error_with_a_picture_has_a_map():
    stored = passes(fit(*xai.default_callbacks(), validation=loader(300)))[-1]
    rows = stored.ledger()
    wrong = column(rows, "id")[column(rows, "label") != column(rows, "prediction")]
    assert len(wrong) > 100 and set(stored.arrays("saliency/val/errors/")["ids"]) == set(wrong)


class Named(TensorDataset):
    classes = tuple(NAMES)


@pytest.mark.parametrize("source", ["dataset", "model"])
def test_confusions_are_ranked_and_named(source):
    labels = torch.arange(600) % 3
    predictions, model = labels.clone(), nn.Identity()
    predictions[:126:3], predictions[2:15:3] = 1, 0
    data = (Named if source == "dataset" else TensorDataset)(nnf.one_hot(predictions).float(), labels)
    model.config = type("Config", (), {"id2label": dict(enumerate(NAMES))})() if source == "model" else None
    report = evaluate(model, DataLoader(Subset(data, range(600)), 100))
    assert any("shirt is taken for T-shirt in 21% of 200" in text for text in report.findings.values())
    assert column(report.tables["recorder/val/confusions"].rows, "count").tolist() == [42, 5]


@pytest.mark.parametrize("all_wrong", [False, True])
def test_the_line_of_a_finding_pins_its_slice(all_wrong):
    random = torch.Generator().manual_seed(0)
    age, labels = torch.rand(2000, generator=random) * 80, torch.arange(2000) % 2
    site = ["north" if n % 3 else "St. Mary's/east" for n in range(2000)]
    wrong = ((age > 50) | all_wrong) & (torch.arange(2000) % 3 == 0)
    data = DataLoader(StackDataset(x=nnf.one_hot(labels ^ wrong).float(), y=labels, age=age, site=site), 500)

    def run(*callbacks):
        return evaluate(nn.Identity(), data, xai.Recorder(attributes=["age", "site"]), *callbacks)

    found = run(xai.SliceFinder())
    first = found.tables["slice_finder/val/slices"].rows.to_pylist()[0]
    assert any(first["pin"] in text for text in found.findings.values())
    if all_wrong:  # and so no gate could fail
        assert first["error_rate"] == 1 and isinstance(eval(first["pin"], {"xai": xai}), xai.SliceMetrics)
        return
    slices, gate = eval(first["pin"], {"xai": xai})
    assert run(slices, gate).scalars[gate.metric] == pytest.approx(1 - first["error_rate"])


def test_slices_by_a_property_of_the_input():
    pixels = torch.cat([PIXELS, nnf.avg_pool2d(PIXELS, 3, 1, 1, count_include_pad=False)])
    report = evaluate(network(), [(pixels, LABELS.repeat(2))], xai.SliceMetrics("sharpness"))
    rows, table = report.ledgers["val"], report.tables["slices/val/table"].rows
    assert column(table, "count").tolist() == [20] * 4
    assert column(rows, "sharpness")[:40].mean() > column(rows, "sharpness")[40:].max()


def best_recall(labels, scores, precision):
    precisions, recalls, _ = precision_recall_curve(labels, scores)
    return recalls[precisions >= precision].max()


@pytest.mark.parametrize("seed", range(5))
def test_precision_and_recall_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    labels, site = random.integers(2, size=400), random.choice(["a", "b"], 400)
    scores = (2 * labels - 1 + random.normal(size=400) * (1 + (site == "b"))).round(1)
    data = DataLoader(
        StackDataset(x=torch.tensor(scores[:, None]).float(), y=torch.tensor(labels), site=site.tolist()), 64
    )
    found = evaluate(nn.Identity(), data, xai.PrecisionRecall(0.85, by="site")).scalars
    table = F.precision_recall(scores, labels, {"site": site}, precision=0.85).to_pylist()
    for row, own in zip(table, (site != "", site == "a", site == "b"), strict=True):
        prefix = re.sub("/+", "/", f"precision_recall/val/{row['key']}/")
        expected = (
            best_recall(labels[own], scores[own], 0.85),
            average_precision_score(labels[own], scores[own]),
        )
        assert (row["recall_at_precision"], row["average_precision"]) == pytest.approx(expected)
        assert (found[prefix + "recall_at_precision"], found[prefix + "average_precision"]) == pytest.approx(
            expected
        )


@pytest.mark.parametrize("count", [3, 25])
def test_precision_and_recall_of_each_label_leave_out_the_ignored(count):
    class Multilabel(Module):
        def validation_step(self, batch):
            return {"logits": self(batch[0])}

    torch.manual_seed(0)
    labels = torch.randint(2, (200, count))
    logits = 2.0 * labels + torch.randn(200, count)
    labels[:50, 1] = -1
    recorder = xai.Recorder(multilabel=True, class_names=[f"l{n}" for n in range(count)], ignore_index=-1)
    (found,) = trainer(recorder, xai.PrecisionRecall()).validate(
        Multilabel(nn.Identity()), DataLoader(TensorDataset(logits, labels), 64), verbose=False
    )
    name = "val_l1" if count == 3 else "val/label=l1"
    assert found[f"precision_recall/{name}/average_precision"] == pytest.approx(
        average_precision_score(labels[50:, 1], logits[50:, 1])
    )
