"""Whether a map, a robustness figure or a confidence can be trusted."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from captum import attr
from kit import VERTICAL, evaluate, images, network, stroke_model, strokes
from torch import nn
from torchmetrics.functional.classification import multiclass_calibration_error

import lightning_xai as xai
from lightning_xai import functional as F


def test_integrated_gradients_equal_captum():
    net, (pixels, labels) = network().eval(), images(5)
    expected, delta = attr.IntegratedGradients(net).attribute(
        pixels, 0.2, labels, n_steps=20, return_convergence_delta=True
    )
    found = F.integrated_gradients(net, pixels, labels, baseline=0.2, steps=20, batch_size=7)
    torch.testing.assert_close(found.values, expected.sum(1).float(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(found.completeness_error, delta.float(), atol=1e-4, rtol=0)


def test_smooth_grad_equals_captum_within_sampling_error():
    net, (pixels, labels) = network().eval(), images(2)
    tunnel = attr.NoiseTunnel(attr.Saliency(net))
    expected = tunnel.attribute(pixels.requires_grad_(), nt_samples=3000, stdevs=0.3, target=labels).amax(1)
    found = F.smooth_grad(net, pixels, labels, num_samples=3000, std=0.3).values
    assert (
        (found - expected).norm()
        < 0.03 * expected.norm()
        < (F.saliency(net, pixels, labels).values - expected).norm() / 5
    )


def test_a_map_of_the_image_and_not_the_model_is_exposed():
    def bright(model, inputs, target):
        return replace(F.saliency(model, inputs, target), values=inputs[:, 0])

    (pixels, labels), model = strokes(), stroke_model("A")
    pixels, methods = pixels[labels == 1], {"bright": bright, "saliency": F.saliency}
    found = F.map_quality(model, pixels, 1, methods=methods, mask=(0, 0, 2, 2), baseline=0.0)
    assert list(found) == ["saliency", "bright"] and (found["saliency"].pointing == 1).all()
    assert (found["bright"].randomised == 1).all() and found["saliency"].randomised.abs().max() < 0.5
    whole, without = model(pixels).sigmoid().detach(), torch.tensor(-2.13559589).sigmoid()
    torch.testing.assert_close(found["saliency"].deletion, torch.cat([whole, without.expand(20, 8)], 1))
    torch.testing.assert_close(
        found["saliency"].insertion, torch.cat([without.expand(20, 1), whole.expand(20, 8)], 1)
    )
    assert found["saliency"].deletion_gain.min() > 0.1
    stroke = torch.tensor(VERTICAL.T)
    assert F.map_quality(model, pixels, 1, methods=["saliency"], mask=stroke)["saliency"].pointing.max() == 0


class Masked(nn.Module):
    """Predicts as its network does, with a gradient that is of no use."""

    def __init__(self, kind):
        super().__init__()
        self.net, self.kind = network(), kind

    def forward(self, pixels):
        if self.kind == "reversed":
            return self.net(2 * pixels.detach() - pixels)
        scale = 1e-6 if self.kind == "faint" else 1
        return self.net(
            pixels.detach() + scale * (pixels - pixels.detach()) * (1e4 * pixels.detach()).sin().sign()
        )


@pytest.mark.parametrize("callback", [xai.FGSM, xai.PGD])
@pytest.mark.parametrize("kind", ["reversed", "scrambled", "faint"])
def test_a_masked_gradient_cannot_pass_a_gate(kind, callback):
    pixels = images(60)[0]
    labels, name = network().eval()(pixels).argmax(1), f"{callback.default_name}/val"
    honest = evaluate(network(), [(pixels, labels)], callback(0.01)).scalars
    assert honest[f"{name}/misleading_rate"] == 0
    fooled = evaluate(Masked(kind), [(pixels, labels)], callback(0.01, audit_queries=None)).scalars
    assert fooled[f"{name}/accuracy"] > 0.8 > 0.6 > honest[f"{name}/accuracy"]
    with pytest.warns(RuntimeWarning, match="misleading gradients"), pytest.raises(xai.GateFailed):
        evaluate(Masked(kind), [(pixels, labels)], callback(0.01), xai.Gate(f"{name}/accuracy", min=0.6))


def test_the_search_without_gradients_breaks_what_a_masked_attack_leaves():
    pixels = images(60)[0]
    labels = network().eval()(pixels).argmax(1)
    found = F.fgsm(Masked("reversed"), pixels, labels, 0.02, audit_queries=200)
    assert found.audit.broken.float().mean() > 0.3 and not found.correct[0][found.audit.broken].any()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_an_honest_model_keeps_its_figure(precision):
    pixels = images(60)[0]
    data = [(pixels, network().eval()(pixels).argmax(1))]
    found = evaluate(
        network(),
        data,
        xai.FGSM(2 / 255),
        xai.FGSM(2 / 255, audit_queries=None, name="plain"),
        precision=precision,
    )
    assert found.scalars["fgsm/val/accuracy"] == pytest.approx(found.scalars["plain/val/accuracy"], abs=0.02)
    assert found.scalars["fgsm/val/misleading_rate"] < 0.3 and found.scalars["plain/val/accuracy"] > 0.2


@pytest.mark.parametrize(("norm", "dual"), [("inf", 1), ("l2", 2)])
def test_the_smallest_epsilon_of_a_linear_model_is_its_margin(norm, dual):
    model, (pixels, labels) = stroke_model("B"), strokes()
    ratio = F.smallest_epsilon(model, pixels, labels, norm=norm, bounds=None) / (
        model(pixels)[:, 0].abs() / model[1].weight.norm(dual)
    )
    assert ratio.min() >= 1 and ratio.max() < 1.04
    assert not F.smallest_epsilon(model, pixels, 1 - labels).any()
    assert F.smallest_epsilon(lambda x: x.mean((1, 2, 3)) + 5, pixels, 1).isinf().all()


def test_calibration_per_slice_equals_torchmetrics():
    pixels, labels = images(300)
    probabilities, site = network().eval()(pixels).softmax(1).detach(), np.arange(300) % 2
    batch = {"image": pixels, "label": labels, "site": torch.tensor(site)}
    found = evaluate(network(), [batch], xai.Calibration("site")).scalars
    for name, rows in {"ece": site >= 0, "site=1/ece": site == 1}.items():
        expected = multiclass_calibration_error(probabilities[rows], labels[rows], 3)
        assert found[f"calibration/val/{name}"] == pytest.approx(expected.item(), abs=1e-5)
    assert found["calibration/val/worst_ece"] == max(found[f"calibration/val/site={n}/ece"] for n in (0, 1))


def test_a_gradient_that_points_out_of_the_bounds_is_honest():
    black = torch.zeros(2, 1, 8, 8)
    black[1, 0, 0, 0] = 0.5
    found = F.fgsm(lambda x: x.sum((1, 2, 3)) + 1, black, 1, 0.1, audit_queries=10)
    assert found.correct.all() and not found.audit.misleading.any()
