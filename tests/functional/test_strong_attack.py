import numpy as np
import pytest
import torch
from kit import Module, Spy, column, evaluate, images, network, trainer
from statsmodels.stats.proportion import proportion_confint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai
from lightning_xai.functional import fgsm, pgd, strong_attack
from lightning_xai.tasks.classification.rules import Rule


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize(("norm", "dual"), [("inf", 1), ("l2", 2)])
def test_a_linear_model_breaks_exactly_at_its_nearest_boundary(classes, norm, dual):
    torch.manual_seed(0)
    model, inputs = nn.Linear(30, classes).requires_grad_(False), torch.randn(300, 30)
    model.weight *= torch.linspace(0.2, 3, classes)[:, None]  # so that the runner-up is often not the nearest
    top, labels = model(inputs).max(1)
    slopes = (model.weight[labels, None] - model.weight).norm(dual, 2)
    distances = ((top[:, None] - model(inputs)) / slopes).nan_to_num(torch.inf).amin(1)
    epsilon = distances.quantile(0.5).item()
    found = strong_attack(model, inputs, labels, epsilon, norm=norm, bounds=None)
    assert torch.equal(found.correct[0], distances > epsilon)
    assert torch.equal(model(found.adversarial()[0]).argmax(1) == labels, found.correct[0])
    assert (found.adversarial()[0] - inputs).norm({1: torch.inf, 2: 2}[dual], 1).max() <= epsilon + 1e-5
    assert (
        classes == 2 or pgd(model, inputs, labels, epsilon, norm=norm, bounds=None).accuracy > found.accuracy
    )


def test_it_is_never_weaker_than_pgd_and_no_batch_changes_a_verdict():
    net, pixels = network(5).eval(), images(60, 5)[0]
    labels, epsilons = net(pixels).argmax(1), [0.006, 0, 0.003]
    found = strong_attack(net, pixels, labels, epsilons)
    assert (found.correct <= pgd(net, pixels, labels, epsilons).correct).all() and 0 < found.accuracy[2] < 1
    assert torch.equal(strong_attack(net, pixels[40:], labels[40:], epsilons).correct, found.correct[:, 40:])
    strong_attack(spy := Spy(net), pixels, labels, 1e-5)
    assert spy.queries < 60 * len(pixels)  # samples that are far from breaking get no long search


def test_the_audit_is_on():
    net, pixels = network().eval(), images()[0]

    def misleading(x):
        return net(x).detach() + 1e-4 * (net(x) - net(x).detach())

    found = strong_attack(misleading, pixels, net(pixels).argmax(1), 0.001)
    assert found.audit.misleading.any() and not found.correct.any()


@pytest.mark.parametrize(("rule", "width"), [(Rule(), 4), (Rule(cuts=(1.0,)), 1), (Rule(ordinal=True), 3)])
def test_a_rival_leads_exactly_where_the_prediction_is_wrong(rule, width):
    logits = rule.logits(2 * torch.randn(200, width, generator=torch.Generator().manual_seed(0)))
    classes = max(logits.shape[1], 2)
    labels = torch.arange(200) % classes
    leads = torch.stack([rule.lead(logits, labels, (labels + step) % classes) for step in range(1, classes)])
    assert torch.equal(leads.amax(0) > 0, rule.classes(logits) != labels)


@pytest.mark.parametrize("attack", [fgsm, pgd, strong_attack])
def test_a_function_on_a_subset(attack):
    net, pixels = network().eval(), images(60)[0]
    whole, part = (attack(net, pixels, net(pixels).argmax(1), 0.004, subset=size) for size in (None, 20))
    assert len(set(part.rows)) == 20 and torch.equal(part.correct, whole.correct[:, part.rows])
    assert part.interval[0].tolist() == pytest.approx(
        proportion_confint(part.correct.sum().item(), 20, method="wilson")
    )


@pytest.mark.parametrize("kind", [xai.FGSM, xai.StrongAttack])
def test_a_callback_attacks_the_same_subset_in_any_batches_and_spares_the_rest(kind):
    net, pixels = network().eval(), images(400)[0]
    data, name = TensorDataset(pixels, net(pixels).argmax(1)), kind.default_name
    expected = getattr(xai.functional, name)(net, *data.tensors, 0.004, subset=30)
    for size in (7, 400):
        report = evaluate(net, DataLoader(data, size), kind(0.004, subset=30))
        flags = column(report.ledgers["val"], f"{name}/epsilon=0.004/correct")
        assert np.flatnonzero(flags != None).tolist() == expected.rows.tolist()  # noqa: E711
        figures = [report.scalars[f"{name}/val/accuracy{end}"] for end in ("", "_low", "_high")]
        assert figures == pytest.approx([expected.accuracy.item(), *expected.interval[0].tolist()])
        assert sum(report.tables[f"{name}/val/by_slice"].rows["count"].to_pylist()) == 30


def test_a_gate_tests_a_subset_against_its_baseline_and_refuses_another_subset():
    def run(epsilon, subset, *gate):
        fitted = trainer(xai.FGSM(epsilon, subset=subset), *gate)
        net, pixels = network().eval(), images(200)[0]
        fitted.validate(
            Module(net), DataLoader(TensorDataset(pixels, net(pixels).argmax(1)), 32), verbose=False
        )
        return fitted.log_dir

    baseline = run(0.001, 80)
    run(0.001, 80, xai.Gate("fgsm/val/accuracy", baseline=baseline, max_drop=0, alpha=0.05))
    for epsilon, subset, why in ((0.02, 80, "p "), (0.001, 50, "same `subset`")):
        with pytest.raises(xai.GateFailed, match=why):
            run(epsilon, subset, xai.Gate("fgsm/val/accuracy", baseline=baseline, max_drop=0, alpha=0.05))


@pytest.mark.parametrize("metric", ["label=*/accuracy", "worst_accuracy"])
def test_no_gate_passes_on_a_slice_that_the_subset_has_left_out(metric):
    net, pixels = network().eval(), images(400)[0]
    right = net(pixels).argmax(1)
    kept = (right != 2).nonzero()[:, 0]
    labels = right[kept].index_fill(0, torch.arange(10), 2)  # a rare class, and all of it is wrong
    data = DataLoader(TensorDataset(pixels[kept], labels), 64)
    with pytest.raises(xai.GateFailed):
        evaluate(net, data, xai.FGSM(1e-6, subset=24), xai.Gate(f"fgsm/val/{metric}", min=0.3))


def test_a_subset_is_whole_where_most_labels_are_ignored():
    pixels, labels = images(400)
    data = DataLoader(TensorDataset(pixels, labels.where(torch.arange(400) % 5 == 0, -100)), 32)
    assert evaluate(network(), data, xai.FGSM(0.01, subset=40)).scalars["fgsm/val/subset"] == 40


def test_the_longer_rounds_find_a_narrow_weakness_inside_the_budget():
    """Every sample is within reach of the wrong region. The first ascents find 12%, and one round 60%."""
    inputs = 0.5 + 0.16 * (torch.rand(40, 16, generator=torch.Generator().manual_seed(0)) - 0.5)

    def model(values):
        margin = (values - 0.5).abs().mean(1) - 0.02
        return torch.stack([margin, 0 * margin], 1)

    found = strong_attack(model, inputs, [0] * 40, 0.1, audit_queries=None)
    assert found.accuracy[0] <= 0.25
    assert torch.equal(model(found.adversarial()[0]).argmax(1) == 0, found.correct[0])
