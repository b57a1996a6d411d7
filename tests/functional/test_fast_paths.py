"""Every fast path gives what the plain one does."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as NN
import torchvision
from kit import Module, column, evaluate, images, network, trainer
from torch import nn

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.functional.perturbation import incremental
from lightning_xai.model.speedups import tuning
from lightning_xai.model.speedups.patches import Boxes, Patched, Tape
from lightning_xai.tasks.wrapping import task_model


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.5, 2)
            nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.bias, 0, 0.2)
    return model.eval()


class Branches(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(4, 4, kernel, padding=kernel // 2), nn.Conv2d(8, 4, 1)
        self.scale = nn.Parameter(torch.rand(4, 1, 1))

    def forward(self, x):
        out = self.narrow(torch.cat([self.wide(x), x], 1))
        out += 2 * x * self.scale
        return out


class Gated(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()


def random_layer(draw):
    kernel = (draw.randint(1, 4), draw.randint(1, 4))
    stride, half = (draw.randint(1, 3), draw.randint(1, 2)), tuple(draw.randint(0, k // 2) for k in kernel)
    dilation, padding = (draw.randint(1, 2), draw.randint(1, 2)), (draw.randint(0, 3), draw.randint(0, 3))
    flag = draw.random() < 0.5
    return draw.choice(
        [
            *[nn.Conv2d(4, 4, kernel, stride, padding, dilation, draw.choice([1, 2, 4]), flag)] * 4,
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
            nn.MaxPool2d(kernel, stride, half, dilation, ceil_mode=flag),
            nn.AvgPool2d(kernel, stride, half, ceil_mode=flag, count_include_pad=draw.random() < 0.5),
            nn.BatchNorm2d(4),
            draw.choice([nn.ReLU(flag), nn.SiLU(flag), nn.Hardswish(flag), nn.GELU(), nn.PReLU(4)]),
            Branches(draw.choice([3, 5])),
            draw.choice([Gated(), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2), nn.Softmax(1)]),
        ]
    )


@pytest.mark.parametrize("seed", range(150))
def test_patches_equal_whole_images_in_random_networks(seed):
    draw, shape = random.Random(seed), np.random.default_rng(seed).integers(90, 120, 2)
    net = with_statistics(nn.Sequential(*(random_layer(draw) for _ in range(3)), nn.Flatten())).double()
    image, fill, tape = torch.randn(1, 4, *shape).double(), torch.randn(1, 4, *shape).double(), Tape()
    for _ in range(2):  # the second batch reuses the unchanged maps
        low = np.array([[0, 0], shape - 1, *([draw.randrange(side) for side in shape] for _ in range(3))])
        boxes, whole = Boxes(low, np.minimum(low + draw.randint(1, 9), shape)), image.repeat(5, 1, 1, 1)
        for copy, (top, left), (bottom, right) in zip(whole, boxes.low, boxes.high, strict=True):
            copy[:, top:bottom, left:right] = fill[0, :, top:bottom, left:right]
        with torch.no_grad():
            torch.testing.assert_close(net(Patched.hiding(image, fill, boxes, tape)), net(whole))


def test_patches_stay_small_through_a_residual_network():
    net, sizes = torchvision.models.resnet18().eval(), []
    net.layer2.register_forward_hook(lambda module, args, output: sizes.append(output.patch.shape[2:]))
    image, low = torch.rand(1, 3, 224, 224), np.array([[104, 104]])
    with torch.no_grad():
        net(Patched.hiding(image, 0 * image, Boxes(low, low + 16), Tape()))
    assert max(sizes[0]) <= 15


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "mobilenet_v3_small"])
def test_incremental_occlusion_equals_the_plain_loop(name, monkeypatch):
    net, pixels = with_statistics(torchvision.models.get_model(name)), torch.rand(2, 3, 101, 96)
    options = {"window": (20, 17), "stride": 16, "baseline": "blur"}
    monkeypatch.setattr(incremental.Incremental, "is_faster", lambda *args: False)
    expected = F.occlusion(net, pixels, **options)
    monkeypatch.setattr(incremental.Incremental, "is_faster", lambda *args: True)
    found = F.occlusion(net, pixels, **options).values
    torch.testing.assert_close(found, expected.values, rtol=0, atol=1e-5 * expected.logits.abs().max())


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: NN.max_unpool2d(*NN.max_pool2d(x, 2, return_indices=True), 2),
    ],
)
def test_a_model_that_cannot_take_patches_gets_the_plain_loop(read):
    pixels = torch.rand(1, 1, 96, 96)
    found = F.occlusion(lambda x: read(x).sum((1, 2, 3)), pixels, 1, window=12, stride=12).values
    torch.testing.assert_close(
        found[:, ::12, ::12], 144 * NN.avg_pool2d(read(pixels), 12)[:, 0], atol=0.01, rtol=0
    )


class Awkward(nn.Module):
    """One convolution's output is used twice, one is itself used twice, and the head takes a view."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        self.norms, self.head = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4)), nn.Linear(192, 3)

    def forward(self, x):
        x = self.norms[0](raw := self.convs[0](x)) + raw
        x = self.norms[1](self.convs[1](self.norms[2](self.convs[1](x))))
        return self.head(self.norms[3](self.convs[2](x)).relu_().view(len(x), -1))


@pytest.mark.parametrize(("make", "layer"), [(network, "0"), (Awkward, "convs.2"), (Awkward, None)])
def test_folded_weights_change_no_result(make, layer, monkeypatch):
    net, (pixels, labels) = with_statistics(make()), images(6)

    def results():
        return [
            F.saliency(net, pixels).values,
            F.grad_cam(net, pixels, layer=layer).values,
            F.occlusion(net, pixels).values,
            F.lime(net, pixels, num_samples=30).values,
            F.pgd(net, pixels, labels, 0.01).adversarial(),
        ]

    monkeypatch.setattr(tuning, "LEAST_VALUES", np.inf)
    expected, weights = results(), [parameter.clone() for parameter in net.parameters()]
    monkeypatch.setattr(tuning, "LEAST_VALUES", 0)
    torch.testing.assert_close(results(), expected, atol=2e-5, rtol=1e-4)
    assert all(map(torch.equal, weights, net.parameters())) and all(
        p.is_contiguous() for p in net.parameters()
    )
    with (plain := task_model(net)).observed():
        assert tuning.tuned(plain, pixels, 1).faster is not plain.faster


def test_folded_weights_never_outlive_their_pass(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_VALUES", 0)
    module, run, (pixels, labels) = Module(), trainer(xai.Saliency()), images(8)
    for _ in range(2):
        module.net[1].running_var *= 4
        module.net[0].weight.data.neg_()
        run.validate(
            module, torch.utils.data.DataLoader(list(zip(pixels, labels, strict=True)), 4), verbose=False
        )
        arrays = xai.load_run(run.log_dir).last().arrays("saliency/val/")
        expected = F.saliency(module, pixels, labels).values[arrays["ids"].astype(int)]
        assert arrays["maps"] == pytest.approx(expected.numpy(), abs=1e-5)


class Bypassed(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late, self.head = nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3), nn.Linear(3, 3)

    def forward(self, x):
        early = self.early(x)
        return self.head(self.late(early).mean((2, 3)) * early.mean((2, 3)))


@pytest.mark.parametrize(("make", "first", "saves"), [(network, "0", True), (Bypassed, "early", False)])
def test_grad_cam_of_every_sample_from_validations_own_forward(make, first, saves, monkeypatch):
    net, (pixels, labels), rows, convolve = make(), images(200), [], NN.conv2d
    weight = net.get_submodule(first).weight
    monkeypatch.setattr(
        NN, "conv2d", lambda x, w, *rest: rows.append(len(x) * (w is weight)) or convolve(x, w, *rest)
    )
    recorder = xai.Recorder(regions={"top": (0, 0, 4, 8)}, probes=2)
    batches = list(zip(pixels.split(20), labels.split(20), strict=True))
    report = evaluate(net, batches, recorder, xai.GradCAM(samples="all", variant="grad_cam"))
    assert (sum(rows) < 250) == saves
    expected = F.region_share(F.grad_cam(net, pixels, labels).values, (0, 0, 4, 8), (8, 8))
    assert column(report.ledgers["val"], "grad_cam/region/top") == pytest.approx(
        expected.numpy(), abs=1e-4, nan_ok=True
    )


class Rounding(nn.Module):
    """Gives other logits under a fast path, as a model does that looks at more than the values."""

    def __init__(self, differs):
        super().__init__()
        self.body = with_statistics(
            nn.Sequential(*network()[:3], nn.Conv2d(6, 6, 3), nn.ReLU(), nn.Conv2d(6, 3, 3))
        )
        self.differs = differs

    def forward(self, x):
        features = self.body(x)
        return features.mean((2, 3)) + self.differs(features)


def test_folded_weights_that_change_the_logits_are_not_used(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_VALUES", 0)
    net, pixels = Rounding(lambda features: not features.is_contiguous()), images(4)[0]
    torch.testing.assert_close(F.saliency(net, pixels).logits, net(pixels))


@pytest.mark.parametrize("honest", [True, False])
def test_patches_are_used_unless_they_change_the_logits(honest, monkeypatch):
    patched, clock = [], iter(range(10**6))
    net = Rounding(lambda features: patched.append(type(features) is Patched) or (patched[-1] and not honest))
    monkeypatch.setattr(incremental.time, "perf_counter", lambda: next(clock) ** 3)  # patches are timed first
    pixels = torch.rand(1, 3, 96, 96)
    found = F.occlusion(net, pixels, window=12, stride=12, batch_size=8).values
    assert patched[-1] == honest
    monkeypatch.setattr(incremental, "LEAST_WINDOWS", np.inf)
    torch.testing.assert_close(
        found, F.occlusion(net, pixels, window=12, stride=12).values, atol=1e-5, rtol=0
    )
