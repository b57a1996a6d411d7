"""What differs on an accelerator. These need `--device`."""

import copy
import sys

import numpy as np
import pytest
import torch
from kit import Module, evaluate, every_observer, fit, images, loader, network, trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import lightning_xai as xai
import lightning_xai.functional as F

MAPS = {
    "saliency": F.saliency,
    "occlusion": F.occlusion,
    "blurred occlusion": lambda *args: F.occlusion(*args, baseline="blur"),
    "integrated gradients": lambda *args: F.integrated_gradients(*args, steps=4),
    "LIME": lambda model, x, y: F.lime(model, x, xai.ImageMasker("grid", 0, count=4), target=y),
}


@pytest.mark.parametrize("name", [*MAPS, "Grad-CAM"])
def test_maps_equal_those_on_the_cpu_also_from_float64_arrays(device, name):
    method, (pixels, labels) = MAPS.get(name, F.grad_cam), images(6)
    found = method(network().to(device), pixels.double().numpy(), labels).values
    assert found.device.type == device.type
    assert found.cpu().numpy() == pytest.approx(method(network(), pixels, labels).values.numpy(), abs=1e-3)


@pytest.mark.parametrize("name", [*MAPS, "FGSM", "PGD", "conditions", "shortcuts"])
def test_a_function_may_move_its_inputs_to_the_device(device, name):
    others = {
        "FGSM": lambda *args: F.fgsm(*args, audit_queries=2).correct,
        "PGD": lambda *args: F.pgd(*args, steps=3).correct,
        "conditions": lambda *args: F.interventions(*args, {"dark": xai.Brightness()})["dark"].after.scores,
        "shortcuts": lambda *args: [cue.follow_rate for cue in F.shortcut_scan(*args)],
    }
    method = others.get(name) or (lambda *args: MAPS[name](*args).values)
    there, here, data = network().eval().to(device), network().eval(), images(6)
    found = np.array(method(lambda x: there(x.to(device)), *data), float)
    assert found == pytest.approx(np.array(method(here, *data), float), abs=1e-3)


def test_pgd_and_drift_equal_those_on_the_cpu(device):
    pixels = images(32)[0]
    labels = network().eval()(pixels).argmax(1)
    there, here = (F.pgd(network().to(where), pixels, labels, [0.003, 0.01]) for where in (device, "cpu"))
    assert torch.equal(there.correct.cpu(), here.correct) and 0 < here.accuracy[0] < 1
    maps = (pixels[:, 0] * 9).round(), pixels[:, 1]
    moved = F.drift(*(one.to(device) for one in maps))
    for name, expected in vars(F.drift(*maps)).items():
        assert getattr(moved, name).numpy() == pytest.approx(expected.numpy(), abs=1e-5)


def test_the_devices_generator_ends_as_without_us(device):
    def state(*callbacks):
        torch.manual_seed(1)
        fit(*callbacks, module=Module(network(dropout=0.3)))
        return torch.get_device_module(device).get_rng_state()

    assert torch.equal(state(*every_observer()), state())


def test_a_condition_with_weights_follows_the_data_and_stays_where_it_is(device):
    (pixels, labels), tint = images(6), nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sigmoid())
    there, here = (
        F.interventions(network().to(where), pixels, labels, {"tint": tint}) for where in (device, "cpu")
    )
    assert (
        there["tint"].after.scores == pytest.approx(here["tint"].after.scores, abs=1e-3)
        and tint[0].weight.is_cpu
    )


def test_determinism_does_not_forbid_a_backward_that_training_never_runs(device):
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(32, 3))
    expected = F.saliency(model, images(4)[0]).values
    torch.use_deterministic_algorithms(True)
    try:
        found = F.saliency(model.to(device), images(4)[0]).values
        assert torch.get_deterministic_debug_mode() == 2
    finally:
        torch.use_deterministic_algorithms(False)
    assert found.cpu().numpy() == pytest.approx(expected.numpy(), abs=1e-5)


def test_lengths_for_packing_stay_on_the_host(device):
    class Packing(Module):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch | {name: batch[name].to(device) for name in ("x", "y")}

        def validation_step(self, batch):
            nn.functional.cross_entropy(self.net(batch["x"], batch["lengths"]), batch["y"])

    class Summing(nn.Linear):
        def forward(self, x, lengths):
            assert lengths.is_cpu  # as `pack_padded_sequence` demands
            return super().forward((x * (torch.arange(5) < lengths[:, None]).to(x)[..., None]).sum(1))

    data = StackDataset(x=torch.rand(8, 5, 2), lengths=torch.arange(8) % 5 + 1, y=torch.arange(8) % 2)
    arrays = evaluate(Packing(Summing(2, 2)), DataLoader(data, 4), xai.Saliency()).arrays
    steps = arrays["saliency/val/maps"].any(2).sum(1)
    assert steps.tolist() == (arrays["saliency/val/ids"].astype(int) % 5 + 1).tolist()


def test_float16_has_a_map_of_a_small_probability(device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    model[1].bias.data = torch.tensor([0.0, -14])
    pixels = images(4)[0]
    expected = F.saliency(model, pixels, 1, score="probability").values
    found = F.saliency(copy.deepcopy(model).to(device).half(), pixels, 1, score="probability").values
    assert (found.cpu() / expected).numpy() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_gives_nearly_the_maps_of_full_precision(device, precision):
    maps = [
        evaluate(network(), loader(), xai.Saliency(), precision=one).arrays["saliency/val/maps"]
        for one in (precision, "32-true")
    ]
    assert F.drift(*maps).distance.median() < 0.02


@pytest.mark.parametrize(
    ("callbacks", "most"),
    [
        (lambda: [xai.Recorder(ids="name", groups="video")], 1),
        (
            lambda: (
                [one for one in xai.default_callbacks() if not isinstance(one, xai.Saliency)]
                + [xai.Saliency()]
            ),
            1,
        ),
        (xai.default_callbacks, 6),  # while it explains errors
        (lambda: [xai.FGSM()], 4),
        (lambda: [xai.PGD([0.001])], 15),
    ],
)
def test_waits_of_the_host_per_batch(device, callbacks, most):
    if (simulator := sys.modules.get("simulator")) is None:
        pytest.skip("only the simulator counts")
    pixels, counts = images(160)[0], []
    labels = network().eval()(pixels).argmax(1).where(torch.arange(160) % 8 > 0, 0)
    data = StackDataset(image=pixels, label=labels, name=torch.arange(160), video=torch.arange(160) // 4)
    counter = LambdaCallback(on_validation_batch_end=lambda *args: counts.append(simulator.waits.total()))
    trainer(*callbacks(), counter).validate(Module(), DataLoader(data, 32), verbose=False)
    assert 0 < np.diff(counts[1:]).max() <= most  # the first batch sets the pass up
