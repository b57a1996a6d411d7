import pytest
import torch
import torchattacks
from kit import images, network
from torch import nn
from torch.testing import assert_close

from lightning_xai import functional as F

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
EPSILONS = [0.002, 0.01, 0.05]


@pytest.fixture
def case():
    net, pixels = network().eval(), images(60)[0]
    pixels[:, :, 0], pixels[:, :, -1] = 0, 1  # so that clipping matters
    net[-1].bias.data -= net(pixels).mean(0).detach()
    return net, pixels, net(pixels).argmax(1)


@pytest.mark.parametrize("normalised", [False, True])
def test_equals_torchattacks(case, normalised):
    net, pixels, labels = case
    inputs = (
        (pixels - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
        if normalised
        else pixels
    )
    labels = net(inputs).argmax(1)
    ours = F.fgsm(net, inputs, labels, EPSILONS, normalize=(MEAN, STD) if normalised else None, batch_size=16)
    for index, epsilon in enumerate(EPSILONS):
        peer = torchattacks.FGSM(net, epsilon)
        if normalised:
            peer.set_normalization_used(MEAN, STD)
        expected = peer(inputs, labels)
        assert_close(ours.adversarial()[index], expected)
        assert torch.equal(ours.correct[index], net(expected).argmax(1) == labels)
    assert ours.accuracy[0] > ours.accuracy[-1]


def test_epsilon_zero_is_clean_accuracy(case):
    net, pixels, _ = case
    labels = images(60)[1]
    assert torch.equal(F.fgsm(net, pixels, labels, [0]).correct[0], net(pixels).argmax(1) == labels)


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("squashed", [False, True])
def test_a_confident_model_is_no_more_robust(classes, squashed):
    net, pixels = network(classes).eval(), images(60, classes)[0]
    labels = (net(pixels)[:, 0] > 0).long() if classes == 1 else net(pixels).argmax(1)
    plain = F.fgsm(net, pixels, labels, EPSILONS)
    for parameter in net[-1].parameters():
        parameter.data *= 2**20
    if squashed:
        net.append(nn.Sigmoid() if classes == 1 else nn.Softmax(1))
    confident = F.fgsm(net, pixels, labels, EPSILONS)
    assert torch.equal(confident.correct, plain.correct)
    assert plain.accuracy[-1] < 0.5 and not confident.no_gradient.any()


def test_a_masked_gradient_is_not_robustness(case):
    net, pixels, labels = case
    attack = F.fgsm(lambda x: net((x * 2**20).round() / 2**20), pixels, labels, [0, 0.01])
    assert attack.no_gradient.all() and attack.accuracy.tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_adversarial_inputs_keep_the_budget_and_the_bounds(seed, case):
    net, pixels, labels = case
    torch.manual_seed(seed)
    mean, std, epsilon = torch.rand(3, 1, 1) * 100, torch.rand(3, 1, 1) * 50 + 10, float(torch.rand(()) * 30)
    attack = F.fgsm(net, (pixels * 255 - mean) / std, labels, epsilon, bounds=(0, 255), normalize=(mean, std))
    changed = attack.adversarial()[0] * std + mean
    assert (changed - pixels * 255).abs().max() == pytest.approx(epsilon, abs=1e-3)
    assert changed.min() > -1e-3 and changed.max() < 255 + 1e-3


def test_mistakes_are_named(case):
    net, pixels, labels = case
    with pytest.raises(ValueError, match=r"normalize=\(mean, std\)"):
        F.fgsm(net, pixels * 2 - 1, labels)
    with pytest.raises(ValueError, match="Did you mean 8 / 255"):
        F.fgsm(net, pixels, labels, [8])
    with pytest.raises(ValueError, match="at least 0"):
        F.fgsm(net, pixels, labels, [-0.1])
    with pytest.raises(ValueError, match="would round to nothing"):
        F.fgsm(net.bfloat16(), pixels, labels, [0.001])
