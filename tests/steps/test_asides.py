"""What a step does on the side does not stand for its predictions, and what it only keeps is not lost."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics.functional as tm
from sklearn.metrics import accuracy_score
from styles import Stepping, predictions, validate
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.wrappers import BootStrapper

import lightning_xai as xai

X = torch.rand(48, 8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(48) % 4
ASIDES = {
    "a preview": lambda m, z, y: (F.cross_entropy(z, y), z[:4].argmax(1) == y[:4]),
    "a preview and an accuracy": lambda m, z, y: (z.argmax(1) == y, z[:4].argmax(1) == y[:4]),
    "a bootstrap": lambda m, z, y: BootStrapper(MulticlassAccuracy(4), 2).update(z, y),
    "a loop over samples": lambda m, z, y: sum(float(a == b) for a, b in zip(z.argmax(1), y, strict=True)),
    "the second best": lambda m, z, y: (z.argmax(1) == y, z.topk(2).indices[:, 1] == y),
    "an F1 without class 0": lambda m, z, y: (
        z.argmax(1) == y,
        tm.f1_score(z, y, "multiclass", num_classes=4, ignore_index=0),
    ),
    "coarser classes": lambda m, z, y: (
        F.cross_entropy(z, y),
        m.kept.append(p := z.argmax(1)),
        (p >= 2) == (y >= 2),
    ),
    "one column's AUROC": lambda m, z, y: (F.cross_entropy(z, y), tm.auroc(z[:, 1], y % 2, "binary")),
    "rows stored as arrays": lambda m, z, y: (
        F.cross_entropy(z, y),
        m.kept.extend(z.numpy()),
        m.kept.extend(y.numpy()),
    ),
}


@pytest.mark.parametrize("name", ASIDES)
def test_all_rows_have_the_plain_prediction(name):
    module = Stepping(lambda m, x, y: ASIDES[name](m, m.a(x), y))
    stored = validate(module, (X, Y))[1]
    assert predictions(stored) == module.a(X).argmax(1).tolist()
    assert stored.ledger()["label"].to_pylist() == Y.tolist()


def test_an_accuracy_per_group_covers_all_rows():
    module = Stepping(lambda m, x, y, g: [m.a(x).argmax(1)[g == k] == y[g == k] for k in (0, 1)])
    assert predictions(validate(module, (X, Y, Y // 2))[1]) == module.a(X).argmax(1).tolist()


def test_a_metric_with_the_labels_first_keeps_its_threshold():
    module = Stepping(lambda m, x, y: tm.accuracy(y, (m.one(x)[:, 0].sigmoid() > 0.2).long(), "binary"))
    assert predictions(validate(module, (X, Y % 2))[1]) == (module.one(X)[:, 0].sigmoid() > 0.2).tolist()


def abstain(m, x, y):
    confidence, best = m.a(x).softmax(1).max(1)
    m.kept.append(torch.where(confidence > 0.6, best, 3))


def stored_and_used(m, x, y):
    m.kept.append((p := m.one(x)[:, 0].sigmoid().numpy(), labels := y.numpy()))
    m.log("share", float(accuracy_score(labels % 2, p > 0.2)))


UNFOLLOWED = [
    abstain,
    stored_and_used,
    lambda m, x, y: (
        F.cross_entropy(z := m.a(x), y),
        m.kept.append((z.softmax(1) @ torch.arange(4.0)).round().long()),
    ),
    lambda m, x, y: m.kept.append([1 if p > 0.2 else 0 for p in m.one(x)[:, 0].sigmoid()]),
]


@pytest.mark.parametrize("step", UNFOLLOWED)
def test_a_decision_that_we_cannot_follow_is_refused_though_it_meets_no_labels(step):
    with pytest.raises(ValueError, match=r"an abstention|out of torch"):
        validate(Stepping(step), (X, Y))


def test_forward_comes_before_returned_logits_that_the_step_does_not_decide_on():
    class Returning(Stepping):
        def validation_step(self, batch):
            return {"logits": (z := self.a(batch[0])), "right": (z + self.b(batch[0])).argmax(1) == batch[1]}

    recorder, module = xai.Recorder(forward=lambda m, x: m.a(x) + m.b(x)), Returning(None)
    assert (
        predictions(validate(module, (X, Y), recorder)[1]) == (module.a(X) + module.b(X)).argmax(1).tolist()
    )


def test_gradients_pass_changes_in_place_and_a_size_that_is_the_batchs_by_chance():
    def logits(m, x, in_place=True):
        features = m.encoder(x)
        length = features.norm(dim=1, keepdim=True)
        return (features.div_(length) if in_place else features / length) @ m.table(torch.arange(4)).T

    module = Stepping(lambda m, x, y: logits(m, x).argmax(1) == y)
    module.table = torch.nn.Embedding(4, 16)
    arrays = validate(module, (X[:4], Y[:4]), xai.Saliency(target=1))[1].arrays("saliency/val/")
    inputs = X[arrays["ids"].astype(int)].requires_grad_()
    (expected,) = torch.autograd.grad(logits(module, inputs, False)[:, 1].sum(), inputs)
    assert arrays["maps"] == pytest.approx(expected.abs().numpy(), abs=1e-5)
