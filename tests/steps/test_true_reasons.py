"""A step without usable predictions is refused for its true reason, and each remedy that is named works."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from kit import column
from styles import predictions, validate
from torch import nn

import lightning_xai as xai

COUNT = 37


class Parts(L.LightningModule):
    """`step(module, *batch)` is the validation step, and the keywords are the submodules."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            self.add_module(name, part)

    def validation_step(self, batch):
        return self.step(self, *batch)


def refusal(module, data, **options):
    with pytest.raises(ValueError) as caught:
        validate(module, data, xai.Recorder(**options))
    return str(caught.value)


def share(flags):
    return pytest.approx(float(flags.double().mean()))


class MarginHead(nn.Linear):
    """It gives scaled cosines, and makes that of the true class smaller if it is given the labels."""

    def __init__(self, kind):
        super().__init__(7, 6, bias=False)
        self.kind = kind

    def forward(self, features, labels=None):
        cosines = F.linear(F.normalize(features), F.normalize(self.weight))
        if labels is None:
            return 12 * cosines
        margins = 0.4 * F.one_hot(labels, 6)
        return 12 * (torch.cos(cosines.acos() + margins) if self.kind == "ArcFace" else cosines - margins)


@pytest.mark.parametrize("kind", ["ArcFace", "CosFace"])
def test_scores_that_are_computed_from_the_labels(kind):
    x, parts = torch.randn(COUNT, 9), {"trunk": nn.Linear(9, 7), "head": MarginHead(kind)}
    nearest = parts["head"](parts["trunk"](x)).argmax(1)
    y = nearest.where(torch.arange(COUNT) % 4 > 0, (nearest + 1) % 6)
    assert not parts["head"](parts["trunk"](x), y).argmax(1).equal(nearest)

    def loss_alone(module, x, y):
        module.log("val_loss", F.cross_entropy(module.head(module.trunk(x), y), y))

    def with_accuracy(module, x, y):
        features = module.trunk(x)
        module.log("val_loss", F.cross_entropy(module.head(features, y), y))
        module.log("val_acc", (module.head(features).argmax(1) == y).float().mean())

    message = refusal(Parts(loss_alone, **parts), (x, y))
    assert "computes its scores from the labels" in message
    assert "accuracy without the labels" in message and "Recorder(forward=" in message
    for step, forward in ((with_accuracy, None), (loss_alone, lambda m, x: m.head(m.trunk(x)))):
        scalars, stored = validate(Parts(step, **parts), (x, y), xai.Recorder(forward=forward))
        assert predictions(stored) == nearest.tolist()
        assert scalars["recorder/val/accuracy"] == share(nearest == y)


def partial_likelihood_by_sorting(risks, days, died):
    order = (-days).argsort()
    return ((risks[order].exp().cumsum(0).log() - risks[order]) * died[order]).mean()


def partial_likelihood_by_pairs(risks, days, died):
    at_risk = (days[None] >= days[:, None]).float()
    return (((at_risk * risks.exp()).sum(1).log() - risks) * died).mean()


@pytest.mark.parametrize("loss", [partial_likelihood_by_sorting, partial_likelihood_by_pairs])
def test_a_cox_risk_is_not_compared_with_the_survival_time(loss):
    x, days, died = torch.randn(COUNT, 6), 20 + 700 * torch.rand(COUNT), (torch.rand(COUNT) < 0.7).float()
    net = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1), nn.Flatten(0))

    def loss_alone(module, x, days, died):
        module.log("val_loss", loss(module.net(x), days, died))

    def with_error(module, x, days, died):
        risks = module.net(x)
        module.log("val_loss", loss(risks, days, died))
        module.log("val_mae", F.l1_loss(300 * (-risks).exp(), days))

    message = refusal(Parts(loss_alone, net=net), (x, days, died))
    assert "no distance between the model's outputs and the labels" in message and "risks" in message
    assert "Compute an error in the step" in message and "Recorder(forward=" in message
    errors = (300 * (-net(x)).exp() - days).abs().detach()
    for step, forward in ((with_error, None), (loss_alone, lambda m, x: 300 * (-m.net(x)).exp())):
        scalars, stored = validate(Parts(step, net=net), (x, days, died), xai.Recorder(forward=forward))
        assert column(stored.ledger(), "loss") == pytest.approx(errors.numpy(), abs=1e-3)
        assert scalars["recorder/val/mae"] == pytest.approx(float(errors.mean()), rel=1e-5)


class DistanceToCentre(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.full((5,), 0.3))

    def forward(self, x):
        return (x - self.centre).square().sum(1)


def anomalies():
    """Return a module, its data and its scores, which range from below 0.5 to above 10."""
    y = (torch.arange(COUNT) % 3 == 0).long()
    x = 0.3 + torch.randn(COUNT, 5) * (0.3 + 1.2 * y[:, None])
    module = Parts(lambda m, x, y: {"anomaly": m.net(x)}, net=DistanceToCentre())
    return module, (x, y), (x - 0.3).square().sum(1)


def test_an_anomaly_score_needs_a_threshold():
    message = refusal(*anomalies()[:2])
    assert "neither a logit nor a probability" in message and "no threshold" in message
    assert "Recorder(threshold=" in message and "Recorder(outputs='logits')" in message


@pytest.mark.parametrize(
    ("options", "cut"), [({"threshold": 0.4}, 0.4), ({"threshold": 7.5}, 7.5), ({"outputs": "logits"}, 0)]
)
def test_the_threshold_of_an_anomaly_score_is_on_its_own_scale(options, cut):
    module, data, scores = anomalies()
    scalars, stored = validate(module, data, xai.Recorder(**options))
    assert predictions(stored) == (scores > cut).long().tolist()
    assert scalars["recorder/val/accuracy"] == share((scores > cut) == data[1])


class HeadWithLoss(nn.Linear):
    def scores(self, features):
        return F.linear(features, self.weight, self.bias)

    def forward(self, features, labels):
        return F.cross_entropy(self.scores(features), labels, label_smoothing=0.1)


def test_a_loss_inside_a_submodule_is_named_and_not_called_self_supervised():
    x, y = 4 * torch.randn(COUNT, 9), torch.randint(5, (COUNT,))
    parts = {"trunk": nn.Linear(9, 7), "output": HeadWithLoss(7, 5)}
    expected = parts["output"].scores(parts["trunk"](x)).argmax(1)

    def loss_alone(module, x, y):
        module.log("val_loss", module.output(module.trunk(x), y))

    def with_accuracy(module, x, y):
        features = module.trunk(x)
        module.log("val_loss", module.output(features, y))
        module.log("val_acc", (module.output.scores(features).argmax(1) == y).float().mean())

    message = refusal(Parts(loss_alone, **parts), (x, y))
    assert "loss is computed inside self.output" in message and "self-supervised" not in message
    assert "Compute a metric" in message and "`labels=` and Recorder(forward=" in message
    named = {"labels": 1, "forward": lambda m, x: m.output.scores(m.trunk(x))}
    for step, options in ((with_accuracy, {}), (loss_alone, named)):
        scalars, stored = validate(Parts(step, **parts), (x, y), xai.Recorder(**options))
        assert predictions(stored) == expected.tolist()
        assert scalars["recorder/val/accuracy"] == share(expected == y)
