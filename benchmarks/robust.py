"""StrongAttack against AutoAttack, on models that were trained against an attack on Fashion-MNIST."""

import logging
from pathlib import Path

import torch
import torch.nn.functional as nnf
from harness import DEVICE, evaluate, loader, race
from pyautoattack import AutoAttack
from timm.models import VisionTransformer
from torch import nn
from torchvision.datasets import FashionMNIST

import lightning_xai as xai
from lightning_xai import functional as F

FOLDER = Path.home() / ".cache" / "fashion-mnist"
logging.getLogger("auto-attack").setLevel(logging.ERROR)


def garments(train, classes):
    data = FashionMNIST(FOLDER, train, download=True)
    chosen = torch.isin(data.targets, torch.tensor(classes))
    labels = torch.searchsorted(torch.tensor(classes), data.targets[chosen])
    return (data.data[chosen, None] / 255).to(DEVICE), labels.to(DEVICE)


def network(kind, classes):
    if kind == "transformer":
        return VisionTransformer(28, 7, 1, classes, embed_dim=32, depth=2, num_heads=2, mlp_ratio=2)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 49, 64), nn.ReLU(), nn.Linear(64, classes)),
    )


def hardened(kind, classes, norm, epsilon, seed=0, steps=700):
    """Train on two steps of PGD."""
    torch.manual_seed(seed)
    net, (images, labels) = network(kind, len(classes)).to(DEVICE), garments(True, classes)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)

    def within(change, budget):
        return change.clamp(-budget, budget) if norm == "inf" else change.renorm(2, 0, budget)

    for step in range(steps):
        rows, budget = torch.randint(len(images), (64,)), epsilon * min(3 * (step + 1) / steps, 1)
        clean, true = images[rows], labels[rows]
        changed = clean + within(budget * (2 * torch.rand_like(clean) - 1), budget / 2)
        for _ in range(2):
            (gradient,) = torch.autograd.grad(nnf.cross_entropy(net(changed.requires_grad_()), true), changed)
            changed = (
                clean + within(changed.detach() - clean + within(1e9 * gradient, 0.7 * budget), budget)
            ).clamp(0, 1)
        optimizer.zero_grad()
        nnf.cross_entropy(net(changed), true).backward()
        optimizer.step()
        schedule.step()
    return net.eval().requires_grad_(False)


def auto_attack(net, images, labels, norm, epsilon):
    """Return which samples hold. Its targeted loss needs four classes, so two get its other attacks."""
    options = {} if labels.max() > 2 else {"version": "custom", "attacks": ["apgd-ce", "fab", "square"]}
    attack = AutoAttack(
        net, norm={"inf": "Linf", "l2": "L2"}[norm], eps=epsilon, seed=0, device=DEVICE, **options
    )
    attack.apgd.n_restarts = attack.fab.n_restarts = 1
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = int(labels.max())
    return attack.run_standard_evaluation(images, labels, batch_size=100)[1] == labels


def _against_auto_attack(kind, classes, norm, epsilon, count=200):
    net = hardened(kind, classes, norm, epsilon)
    images, labels = (one[:count] for one in garments(False, classes))

    def callback():
        report = evaluate(
            net, loader(images, labels, count), xai.Recorder(probes=1), xai.StrongAttack(epsilon, norm=norm)
        )
        return report.scalars["strong_attack/val/accuracy"]

    weaker = float(F.pgd(net, images, labels, epsilon, norm=norm).accuracy)
    race(
        f"StrongAttack at {epsilon} in {norm}, {kind} of {len(classes)} classes, {count} images",
        "AutoAttack",
        {"": lambda: float(auto_attack(net, images, labels, norm, epsilon).float().mean())},
        {
            "function": lambda: float(F.strong_attack(net, images, labels, epsilon, norm=norm).accuracy),
            "callback": callback,
        },
        lambda ours, theirs: f"accuracy {ours:.1%}, peer {theirs:.1%}, PGD-10 {weaker:.1%}",
        rounds=1,
    )


def strong_attack(data):
    for kind in ("CNN", "transformer"):
        _against_auto_attack(kind, list(range(10)), "inf", 0.1)
        _against_auto_attack(kind, [2, 4], "inf", 0.05)
    _against_auto_attack("CNN", list(range(10)), "l2", 1.5)
    _against_auto_attack("transformer", [5, 7], "l2", 1.0)
