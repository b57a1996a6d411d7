"""Saliency, Grad-CAM and occlusion against Captum and against known answers."""

import numpy as np
import pytest
import torch
from captum import attr
from kit import images, network
from torch import nn
from torch.testing import assert_close

from lightning_xai import functional as F


@pytest.fixture
def net():
    return network().eval()


@pytest.fixture
def pixels():
    return images(6, size=(12, 10))[0]


def test_saliency_equals_captum(net, pixels):
    target = torch.tensor([0, 1, 2, 2, 1, 0])
    expected = attr.Saliency(net).attribute(pixels.clone().requires_grad_(), target).amax(1)
    assert_close(F.saliency(net, pixels, target, batch_size=4).values, expected)


@pytest.mark.parametrize("method", [F.saliency, F.grad_cam, F.occlusion])
def test_target_defaults_to_the_prediction(method, net, pixels):
    predicted = net(pixels).argmax(1)
    assert len(predicted.unique()) > 1
    assert_close(method(net, pixels).values, method(net, pixels, predicted).values)


@pytest.mark.parametrize("method", [F.saliency, F.grad_cam, F.occlusion])
def test_arrays_and_inference_mode_give_the_same(method, net, pixels):
    expected = method(net, pixels, 1).values
    assert_close(method(net, pixels.double().numpy(), np.ones(6)).values.float(), expected)
    with torch.inference_mode():
        assert_close(method(net, pixels.clone(), torch.ones(6, dtype=torch.long)).values, expected)


@pytest.mark.parametrize("layer", ["0", "1", "3", "4"])
def test_grad_cam_equals_captum_also_before_an_in_place_relu(layer, net, pixels):
    ours = F.grad_cam(net, pixels, 1, layer=layer).values
    net[2].inplace = net[4].inplace = False
    expected = attr.LayerGradCam(net, net[int(layer)]).attribute(pixels, 1, relu_attributions=True)
    assert expected.any()
    assert_close(ours, expected[:, 0].detach())


@pytest.mark.parametrize("variant", ["grad_cam", "hires_cam"])
def test_behind_average_pooling_it_is_cam(variant, net, pixels):
    features = net[:5](pixels)
    cam = torch.einsum("c,nchw->nhw", net[-1].weight[2], features).relu() / features[0, 0].numel()
    assert_close(F.grad_cam(net, pixels, 2, variant=variant).values, cam.detach())


def test_hires_cam_and_plus_plus_follow_their_papers(net, pixels):
    activation = net[:3](pixels).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(net[3:](activation)[:, 0].sum(), activation)
    a, g = activation.detach().double(), gradient.double()
    alpha = (g**2 / (2 * g**2 + a.sum((2, 3), keepdim=True) * g**3)).nan_to_num()
    plus_plus = ((alpha * g.relu()).sum((2, 3), keepdim=True) * a).sum(1).relu()
    assert_close(F.grad_cam(net, pixels, 0, layer="2", variant="grad_cam++").values, plus_plus.float())
    assert_close(
        F.grad_cam(net, pixels, 0, layer="2", variant="hires_cam").values, (a * g).sum(1).relu().float()
    )


def test_several_layers_keep_their_own_maps(net, pixels):
    both = F.grad_cam(net, pixels, layer=["2", "4"])
    for name in ("2", "4"):
        assert_close(both.layers[name], F.grad_cam(net, pixels, layer=name).values)
    coarse = nn.functional.interpolate(both.layers["4"][:, None], (12, 10), mode="bilinear")[:, 0]
    assert_close(both.values, (both.layers["2"] + coarse) / 2)


class Frozen(nn.Module):
    def __init__(self, net, how):
        super().__init__()
        self.backbone, self.head, self.how = net[:-1], net[-1], how
        self.backbone.requires_grad_(how != "parameters")

    def forward(self, pixels):
        with torch.set_grad_enabled(self.how != "no_grad" and torch.is_grad_enabled()):
            features = self.backbone(pixels)
        return self.head(features.detach() if self.how == "detach" else features)


@pytest.mark.parametrize("how", ["parameters", "no_grad", "detach"])
@pytest.mark.parametrize("method", [F.saliency, F.grad_cam])
def test_frozen_backbones(how, method, net, pixels):
    expected = method(net, pixels).values
    assert_close(method(Frozen(net, how), pixels).values, expected)


def test_a_flatten_head_gets_hires_cam(net, pixels):
    flat = nn.Sequential(*net[:5], nn.Flatten(), nn.Linear(8 * 6 * 5, 3))
    assert (F.faithful_variant(net, pixels), F.faithful_variant(flat, pixels)) == ("grad_cam", "hires_cam")


@pytest.mark.parametrize("method", [F.saliency, F.grad_cam, F.occlusion])
def test_one_logit_is_the_two_class_model_with_opposite_logits(method, pixels):
    one, two = network(1).eval(), network(2).eval()
    two[-1].weight.data = torch.cat([-one[-1].weight, one[-1].weight])
    two[-1].bias.data = torch.cat([-one[-1].bias, one[-1].bias])
    for target in (None, 0, 1):
        assert_close(method(one, pixels, target).values, method(two, pixels, target).values)


@pytest.mark.parametrize("seed", range(8))
def test_occlusion_equals_captum(seed, net, pixels):
    random = np.random.default_rng(seed)
    window = tuple(int(random.integers(1, side + 1)) for side in (12, 10))
    stride = tuple(int(random.integers(1, extent + 1)) for extent in window)
    baseline = [0.0, 0.4, torch.rand(1, 3, 12, 10)][seed % 3]
    expected = attr.Occlusion(net).attribute(pixels, (3, *window), (3, *stride), baseline, target=2)
    ours = F.occlusion(net, pixels, 2, window=window, stride=stride, baseline=baseline, batch_size=7)
    assert_close(ours.values, expected[:, 0], atol=1e-5, rtol=1e-4)


def test_occlusion_settings_and_their_agreement(net, pixels):
    result = F.occlusion(net, pixels, 0, window=[2, 4], baseline=["mean", "blur"])
    assert list(result.settings) == [f"{w}x{w}, baseline {b}" for w in (2, 4) for b in ("mean", "blur")]
    mean = F.occlusion(net, pixels, 0, window=2, baseline=pixels.mean((2, 3), keepdim=True)).values
    blur = F.occlusion(net, pixels, 0, window=4, baseline="blur").values
    assert_close(result.settings["2x2, baseline mean"], mean)
    assert_close(result.agreement[:, 0, 3], torch.cosine_similarity(mean.flatten(1), blur.flatten(1)))
    assert_close(result.values, torch.stack(list(result.settings.values())).mean(0))


def test_two_cues_that_stand_in_for_each_other_show_only_together():
    regions = {"left": (0, 0, 4, 2), "right": torch.arange(4).expand(4, 4) >= 2}
    drops = F.occlusion(lambda x: x.amax((1, 2, 3)), torch.ones(1, 1, 4, 4), regions=regions).regions
    assert {names: drop.item() for names, drop in drops.items()} == {
        ("left",): 0,
        ("right",): 0,
        ("left", "right"): 1,
    }


def test_a_batch_that_is_too_large_shrinks(net, pixels):
    def small_device(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return net(batch)

    for method in (F.saliency, F.occlusion):
        assert_close(method(small_device, pixels).values, method(net, pixels).values)


@pytest.mark.parametrize("method", [F.saliency, F.grad_cam, F.occlusion])
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_found(method, fails, pixels):
    net = network(dropout=0.5)
    net[1].eval()
    net(pixels).sum().backward()

    def snapshot():
        tensors = [
            *net.state_dict().values(),
            *(p.grad for p in net.parameters()),
            pixels,
            torch.get_rng_state(),
        ]
        return [t.tolist() for t in tensors], [(m.training, len(m._forward_hooks)) for m in net.modules()]

    before = snapshot()
    if fails:
        with pytest.raises(ValueError, match=r"`target` must lie in 0\.\.2"):
            method(net, pixels, 7)
    else:
        method(net, pixels)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (F.grad_cam, {"layer": "44"}, "Did you mean '4'"),
        (F.grad_cam, {"layer": "8"}, "gave no feature map"),
        (F.grad_cam, {"variant": "eigen"}, "`variant` must be one of"),
        (F.saliency, {"target": [0, 1]}, "one per sample"),
        (F.saliency, {"score": "prob"}, "`score` must be one of"),
        (F.occlusion, {"window": 13}, "`window` must fit"),
        (F.occlusion, {"window": 2, "stride": 3}, "would skip pixels"),
        (F.occlusion, {"baseline": "black"}, "`baseline` must be"),
        (F.occlusion, {"regions": {"r": (10, 0, 4, 4)}}, "inside inputs of size"),
    ],
)
def test_mistakes_are_named(method, options, message, net, pixels):
    with pytest.raises(ValueError, match=message):
        method(net, pixels, **options)
