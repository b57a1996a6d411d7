import pytest
import torch
import torchattacks
from kit import Spy, column, evaluate, images, loader, network, stroke_model, strokes
from torchvision.transforms import Normalize

import lightning_xai as xai
from lightning_xai.functional import fgsm, pgd


def predicted():
    net, pixels = network().eval(), images(120)[0]
    return net, pixels, net(pixels).argmax(1)


@pytest.mark.parametrize(("norm", "epsilon"), [("inf", 0.004), ("l2", 0.04)])
def test_its_steps_are_those_of_torchattacks_and_it_breaks_no_fewer(norm, epsilon):
    (net, pixels, labels), kind = predicted(), torchattacks.PGD if norm == "inf" else torchattacks.PGDL2
    expected = kind(net, epsilon, epsilon / 4, 10, random_start=False)(pixels, labels)
    found = pgd(net, pixels, labels, epsilon, norm=norm, random_start=False)
    held = found.correct[0]
    assert 0.1 < held.float().mean() < 0.9 and (net(expected).argmax(1) == labels)[held].all()
    assert torch.isclose(found.adversarial()[0], expected, atol=1e-4)[held].float().mean() > 0.98


@pytest.mark.parametrize(("norm", "dual"), [("inf", 1), ("l2", 2)])
def test_a_linear_model_breaks_exactly_at_its_margin(norm, dual):
    model, (pixels, labels) = stroke_model("B"), strokes()
    distances = model(pixels)[:, 0].abs() / model[1].weight.norm(dual)
    epsilon = distances.quantile(0.5).item()
    assert torch.equal(
        pgd(model, pixels, labels, epsilon, norm=norm, bounds=None).correct[0], distances > epsilon
    )


@pytest.mark.parametrize(("norm", "order"), [("inf", torch.inf), ("l2", 2)])
def test_every_verdict_has_an_input_within_the_budget_and_the_bounds(norm, order):
    (net, pixels, labels), (mean, std) = (
        predicted(),
        (torch.tensor([0.1, 0.2, 0.3]), torch.tensor([2, 1, 0.5])),
    )
    inputs, epsilons = Normalize(mean, std)(pixels), [0.05, 0, 0.003]
    labels = net(inputs).argmax(1)
    found = pgd(net, inputs, labels, epsilons, norm=norm, normalize=(mean, std), restarts=2)
    for epsilon, changed, correct in zip(epsilons, found.adversarial(), found.correct, strict=True):
        restored = changed * std[:, None, None] + mean[:, None, None]
        assert (restored - pixels).flatten(1).norm(order, 1).max() <= epsilon + 1e-5
        assert restored.min() >= -1e-6 and restored.max() <= 1 + 1e-6
        assert torch.equal(net(changed).argmax(1) == labels, correct)
    assert (found.correct[0] <= found.correct[2]).all() and found.correct[1].all()


def test_never_weaker_than_fgsm_and_a_broken_sample_gets_no_more_steps():
    net, pixels, labels = predicted()
    assert (
        pgd(net, pixels, labels, 0.005, steps=1).correct <= fgsm(net, pixels, labels, 0.005).correct
    ).all()
    assert not pgd(spy := Spy(net), pixels, labels, 0.5).correct.any() and spy.queries < 3 * len(pixels)


def test_a_masked_gradient_is_not_robustness():
    net, pixels, labels = predicted()
    found = pgd(lambda x: net((x * 1e4).round() / 1e4), pixels, labels, 1e-5)
    assert found.no_gradient.all() and not found.correct.any()


def test_the_callback_equals_the_function():
    report = evaluate(
        network(), loader(batch_size=7), xai.PGD([0.002, 0.01]), xai.PGD(2.0, norm="l2", name="l2")
    )
    expected = pgd(network(), *images(), [0.002, 0.01])
    assert column(report.ledgers["val"], "pgd/epsilon=0.002/correct").tolist() == expected.correct[0].tolist()
    assert (
        report.scalars["pgd/val/accuracy"] == expected.accuracy[1] and report.scalars["l2/val/accuracy"] == 0
    )
