"""FGSM and PGD against torchattacks, each with the evaluation of its adversarial inputs."""

import torch
import torchattacks
from harness import by_batch_size, evaluate, loader, race
from maps import captum_grad_cam, captum_saliency, in_parts
from workloads import NORMALIZE, workload

import lightning_xai as xai
from lightning_xai import functional as F

FOUR = [1 / 255, 2 / 255, 4 / 255, 8 / 255]


def peer_accuracies(make, net, inputs, labels, epsilons):
    def accuracy(epsilon, size):
        attack = make(net, epsilon)
        attack.set_normalization_used(*NORMALIZE)

        def holds(x, y):
            adversarial = attack(x, y)
            with torch.no_grad():
                return net(adversarial).argmax(1) == y

        return float(in_parts(holds, inputs, labels)(size).float().mean())

    return lambda size: [accuracy(epsilon, size) for epsilon in epsilons]


def accuracies(ours, theirs):
    mine, peers = (" ".join(f"{value:.3f}" for value in side) for side in (ours, theirs))
    return f"accuracy {mine}, peer {peers}"


def from_report(report, name, epsilons):
    return [report.scalars[f"{name}/val/epsilon={epsilon:.4g}/accuracy"] for epsilon in epsilons]


def _attack(data, work, function, callback, make, name, count, epsilons, sizes):
    net, title, inputs, labels = workload(data, name, count)

    def through_callback():
        report = evaluate(
            net, loader(inputs, labels), xai.Recorder(normalize=NORMALIZE, probes=1), callback(epsilons)
        )
        return from_report(report, callback.default_name, epsilons)

    attack = peer_accuracies(make, net, inputs, labels, epsilons)

    def validate_and_attack(size):
        evaluate(net, loader(inputs, labels))
        return attack(size)

    ours = {"function": lambda: function(net, inputs, labels, epsilons, normalize=NORMALIZE).accuracy}
    race(f"{work}, {title}", "torchattacks", by_batch_size(attack, sizes), ours, accuracies)
    peer = by_batch_size(validate_and_attack, sizes[:1])
    race(f"{work}, {title}", "validation and torchattacks", peer, {"callback": through_callback}, accuracies)


def fgsm(data):
    for name, count, sizes in [
        ("small CNN", 1000, (64, 256)),
        ("ResNet-18", 64, (4, 8)),
        ("ViT-Tiny", 16, (4, 16)),
    ]:
        _attack(data, "FGSM at 4 epsilons", F.fgsm, xai.FGSM, torchattacks.FGSM, name, count, FOUR, sizes)


def pgd(data):
    def make(net, epsilon):
        return torchattacks.PGD(net, epsilon, epsilon / 4, 10)

    for name, count, levels, sizes in [
        ("small CNN", 500, 2, (64, 256)),
        ("ResNet-18", 16, 8, (4, 8)),
        ("ResNet-18", 16, 0.25, (4, 8)),
    ]:
        _attack(data, f"PGD-10 at {levels}/255", F.pgd, xai.PGD, make, name, count, [levels / 255], sizes)


def three_together(data):
    net, title, inputs, labels = workload(data, "ResNet-18", 64)
    saliency, grad_cam = captum_saliency(net, inputs, labels), captum_grad_cam(net, inputs, labels)
    for epsilons in (FOUR, FOUR[-1:]):

        def apart(size, epsilons=epsilons):
            with torch.no_grad():
                in_parts(lambda x, y: net(x), inputs, labels)(size)
            saliency(size), grad_cam(size)
            return peer_accuracies(torchattacks.FGSM, net, inputs, labels, epsilons)(size)

        def together(epsilons=epsilons):
            explainers = xai.Saliency(samples="all"), xai.GradCAM(samples="all")
            recorder = xai.Recorder(normalize=NORMALIZE, probes=1)
            report = evaluate(net, loader(inputs, labels, 8), recorder, *explainers, xai.FGSM(epsilons))
            return from_report(report, "fgsm", epsilons)

        work = f"Validation, saliency, Grad-CAM and FGSM at {len(epsilons)}, {title}"
        race(
            work, "Captum and torchattacks", by_batch_size(apart, (4, 8)), {"callback": together}, accuracies
        )
