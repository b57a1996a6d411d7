"""However the step calls the model, we record and explain the function that it validated."""

from collections import namedtuple

import pytest
import torch
from kit import Module, column, images, loader, network, passes, trainer
from torch import nn

import lightning_xai as xai
from lightning_xai import functional as F

MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.25]).view(3, 1, 1)
Output = namedtuple("Output", "loss logits")


def plain(net, x):
    return net(x)


def normalised(net, x):
    return net((x - MEAN) / STD)


def flip_average(net, x):
    return (net(x) + net(x.flip(3))) / 2


def styled(logits, forward=None, returns=False):
    class Styled(Module):
        def validation_step(self, batch, batch_idx):
            scores = logits(self, batch[0])
            return {"logits": scores} if returns else None

    if forward:
        Styled.forward = forward
    return Styled()


def check(module, function, *callbacks, layers=True):
    """The ledger, the maps and the attack are those of `function`."""
    validating = trainer(
        *callbacks, xai.Saliency(), *[xai.GradCAM(variant="grad_cam")] * layers, xai.FGSM(0.02)
    )
    (scalars,) = validating.validate(module, loader(), verbose=False)
    (stored,), net, (pixels, labels) = passes(validating), network().eval(), images()
    expected = function(net, pixels).detach()
    assert stored.ledger()["prediction"].to_pylist() == expected.argmax(1).tolist()
    assert column(stored.ledger(), "confidence") == pytest.approx(expected.softmax(1).amax(1), abs=1e-5)
    rows = stored.arrays()["saliency/val/ids"].astype(int)
    maps = F.saliency(lambda x: function(net, x), pixels[rows], labels[rows]).values
    assert stored.arrays()["saliency/val/maps"] == pytest.approx(maps.numpy(), abs=1e-4)
    attack = F.fgsm(lambda x: function(net, x), pixels, labels, 0.02)
    assert scalars["fgsm/val/accuracy"] == attack.accuracy.item()


STEPS = {
    "self(x)": (lambda self, x: self(x), None, plain),
    "self.forward(x)": (lambda self, x: self.forward(x), None, plain),
    "self.net(x) without forward": (lambda self, x: self.net(x), nn.Module.forward, plain),
    "self.net.forward(x)": (lambda self, x: self.net.forward(x), None, plain),
    "keyword": (lambda self, x: self(inputs=x), None, plain),
    "normalises in the step": (lambda self, x: self((x - MEAN) / STD), None, normalised),
    "normalises in place in the step": (lambda self, x: self(x.sub_(MEAN).div_(STD)), None, normalised),
    "normalises in place in forward": (
        lambda self, x: self(x),
        lambda self, x: self.net(x.sub_(MEAN).div_(STD)),
        normalised,
    ),
    "changes the logits afterwards": (lambda self, x: self(x).zero_(), None, plain),
    "tuple": (lambda self, x: self(x), lambda self, x: (self.net(x), x.flatten(1)), plain),
    "dict": (lambda self, x: self(x), lambda self, x: {"logits": self.net(x), "aux": x[:, 0, 0]}, plain),
    ".logits": (lambda self, x: self(x), lambda self, x: Output(None, self.net(x)), plain),
    "softmax": (lambda self, x: self(x), lambda self, x: self.net(x).softmax(1), plain),
    "log_softmax": (
        lambda self, x: self(x),
        lambda self, x: self.net(x).log_softmax(1),
        lambda net, x: net(x).log_softmax(1),
    ),
    "no_grad": (lambda self, x: self(x), torch.no_grad()(lambda self, x: self.net(x)), plain),
    "a constant argument": (
        lambda self, x: self(x, scale=2.0),
        lambda self, x, scale=1.0: self.net(x) * scale,
        lambda net, x: net(x) * 2,
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_step_styles_need_no_setting(name):
    step, forward, function = STEPS[name]
    check(styled(step, forward), function)


def test_backbone_and_head_called_in_turn():
    module = styled(lambda self, x: self.head(self.backbone(x)), nn.Module.forward)
    module.backbone, module.head = module.net[:-1], module.net[-1]
    del module.net
    check(module, plain)


@pytest.mark.parametrize(
    "step",
    [
        flip_average,
        lambda self, x: self(torch.cat([x, x.flip(3)])).unflatten(0, (2, -1)).mean(0),
    ],
)
def test_a_step_that_calls_the_model_twice_and_judges_nothing_needs_a_hint(step):
    with pytest.raises(ValueError, match=r"Recorder\(forward="):
        trainer(xai.Recorder()).validate(styled(step), loader())
    check(styled(step, returns=True), flip_average, layers=step is flip_average)
    check(styled(step), flip_average, xai.Recorder(forward=flip_average))
    check(styled(step, returns=True), flip_average, xai.Recorder(forward=flip_average))


def test_logits_that_the_step_returns_come_first():
    validating = trainer(xai.Recorder())
    validating.validate(styled(lambda self, x: -self(x), returns=True), loader(), verbose=False)
    expected = network().eval()(images()[0]).argmin(1)
    assert passes(validating)[0].ledger()["prediction"].to_pylist() == expected.tolist()


def test_a_step_that_takes_the_iterator():
    class Fetching(Module):
        def validation_step(self, dataloader_iter):
            batch, _, _ = next(dataloader_iter)
            self(batch[0])

    with pytest.warns(match="dataloader_iter"):
        check(Fetching(), plain)


def test_a_random_forward_is_refused():
    module = styled(lambda self, x: self(x), lambda self, x: self.net(x + torch.randn_like(x)))
    with pytest.raises(ValueError, match="make it deterministic"):
        trainer(xai.FGSM()).validate(module, loader())


@pytest.mark.parametrize("squash", [lambda z: z, lambda z: z[:, 0], torch.sigmoid, torch.squeeze])
def test_single_output(squash):
    net, (pixels, labels) = network(1).eval(), images(33, 1)
    module = styled(lambda self, x: self(x), lambda self, x: squash(self.net(x)))
    module.net, validating = net, trainer(xai.FGSM(0.02))
    (scalars,) = validating.validate(module, loader(33, classes=1), verbose=False)
    ledger, logits = passes(validating)[0].ledger(), net(pixels)[:, 0].detach()
    assert ledger["prediction"].to_pylist() == (logits > 0).long().tolist()
    assert column(ledger, "confidence") == pytest.approx(logits.abs().sigmoid(), abs=1e-5)
    assert scalars["fgsm/val/accuracy"] == pytest.approx(F.fgsm(net, pixels, labels, 0.02).accuracy.item())
