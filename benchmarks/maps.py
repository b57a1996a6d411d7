"""Gradient maps and occlusion against Captum."""

import torch
from captum import attr
from harness import by_batch_size, evaluate, largest_error, loader, race
from workloads import workload

import lightning_xai as xai
from lightning_xai import functional as F


def interfaces(function, callback, net, inputs, labels, **options):
    """The callback's time includes a Trainer, the validation itself, drawing and writing."""

    def through_callback():
        recorder = xai.Recorder(probes=list(range(len(inputs))))
        report = evaluate(net, loader(inputs, labels), recorder, callback(**options))
        return report.arrays[f"{callback.default_name}/val/maps"]

    return {"function": lambda: function(net, inputs, labels, **options).values, "callback": through_callback}


def in_parts(explain, inputs, labels):
    return lambda size: torch.cat(
        [explain(*part).detach() for part in zip(inputs.split(size), labels.split(size), strict=True)]
    )


def captum_saliency(net, inputs, labels):
    return in_parts(
        lambda x, y: attr.Saliency(net).attribute(x.clone().requires_grad_(), y).amax(1), inputs, labels
    )


def captum_grad_cam(net, inputs, labels):
    method = attr.LayerGradCam(net, net.get_submodule(*F.grad_cam(net, inputs[:1]).layers))
    return in_parts(lambda x, y: method.attribute(x, y, relu_attributions=True)[:, 0], inputs, labels)


def _gradient(method, function, callback, peer, sizes, net, title, inputs, labels):
    explain, box = peer(net, inputs, labels), (0, 0, inputs.shape[2] // 2, inputs.shape[3])
    ours = {"function": lambda: function(net, inputs, labels).values}
    race(f"{method}, {title}", "Captum", by_batch_size(explain, sizes), ours, largest_error)

    def validate_and_explain(size):
        evaluate(net, loader(inputs, labels))
        return F.region_share(explain(size), box, inputs.shape[2:]).nan_to_num()

    def through_callback():
        recorder = xai.Recorder(regions={"top": box}, probes=4)
        ledger = evaluate(net, loader(inputs, labels), recorder, callback(samples="all")).ledgers["val"]
        return torch.tensor(ledger[f"{callback.default_name}/region/top"].to_pylist()).nan_to_num()

    peers = by_batch_size(validate_and_explain, sizes[:1])
    race(f"{method}, {title}", "validation and Captum", peers, {"callback": through_callback}, largest_error)


def gradients(data):
    for name, count, sizes in [("small CNN", 2000, (64, 256)), ("ResNet-18", 128, (4, 16))]:
        _gradient("Saliency", F.saliency, xai.Saliency, captum_saliency, sizes, *workload(data, name, count))
        _gradient("Grad-CAM", F.grad_cam, xai.GradCAM, captum_grad_cam, sizes, *workload(data, name, count))


def _averaged(net, title, inputs, labels, sizes):
    def integrated(size):
        method = attr.IntegratedGradients(net)
        return in_parts(
            lambda x, y: method.attribute(x, target=y, internal_batch_size=size).sum(1), inputs, labels
        )(max(size // 50, 1))

    def smooth(size):
        method, options = attr.NoiseTunnel(attr.Saliency(net)), {"nt_samples": 25, "stdevs": 0.5}
        return in_parts(
            lambda x, y: method.attribute(x, nt_samples_batch_size=size, target=y, **options).amax(1),
            inputs,
            labels,
        )(max(size // 25, 1))

    def with_other_noise(ours, theirs):
        again = F.smooth_grad(net, inputs, labels, std=0.5, seed=1).values
        return f"{largest_error(ours, theirs)}; between two seeds of ours, {largest_error(ours, again)}"

    ours = interfaces(F.integrated_gradients, xai.IntegratedGradients, net, inputs, labels)
    race(f"Integrated gradients, {title}", "Captum", by_batch_size(integrated, sizes), ours, largest_error)
    ours = interfaces(F.smooth_grad, xai.SmoothGrad, net, inputs, labels, std=0.5)
    race(f"SmoothGrad, {title}", "Captum", by_batch_size(smooth, sizes), ours, with_other_noise)


def averaged_gradients(data):
    _averaged(*workload(data, "small CNN", 64), (50, 200))
    _averaged(*workload(data, "ResNet-18", 2), (5, 13))


def _occlusion(data, name, count, window, stride, sizes):
    net, title, inputs, labels = workload(data, name, count)

    def captum(size):
        def explain(x, y):
            shape, steps = (3, window, window), (3, stride, stride)
            return attr.Occlusion(net).attribute(x, shape, steps, target=y, perturbations_per_eval=size)[:, 0]

        return in_parts(explain, inputs, labels)(1)

    ours = interfaces(F.occlusion, xai.Occlusion, net, inputs, labels, window=window, stride=stride)
    ours = ours if name in ("small CNN", "ResNet-18") else {"function": ours["function"]}
    race(
        f"Occlusion by {window} px every {stride}, {title}",
        "Captum",
        by_batch_size(captum, sizes),
        ours,
        largest_error,
    )


def occlusion(data):
    _occlusion(data, "small CNN", 128, 4, 4, (16, 64))
    _occlusion(data, "ResNet-18", 1, 16, 8, (4, 8))
    _occlusion(data, "ResNet-18", 4, 16, 16, (4, 8))
    _occlusion(data, "ResNet-50", 2, 16, 16, (4, 8))


def occlusion_elsewhere(data):
    for name in ("VGG-11", "DenseNet-121", "Inception v3", "EfficientNet-B0", "ViT-Tiny"):
        _occlusion(data, name, 1, 16, 16, (4, 16))
