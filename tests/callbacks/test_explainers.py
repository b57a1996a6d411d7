"""The explainers and FGSM in a Trainer."""

import math

import numpy as np
import pytest
from kit import Module, column, evaluate, fit, images, loader, network, passes, trainer
from scipy.spatial.distance import cosine
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import lightning_xai as xai
from lightning_xai import functional as F

METHODS = [
    (xai.Saliency, F.saliency, {}),
    (xai.Saliency, F.saliency, {"score": "probability"}),
    (xai.GradCAM, F.grad_cam, {}),
    (xai.GradCAM, F.grad_cam, {"layer": ["1", "3"], "variant": "grad_cam++"}),
    (xai.Occlusion, F.occlusion, {}),
    (xai.Occlusion, F.occlusion, {"window": [2, 4], "baseline": ["mean", "blur"]}),
]


@pytest.mark.parametrize(("kind", "function", "options"), METHODS)
def test_maps_and_region_shares_equal_the_functions(kind, function, options):
    pixels, labels = images()
    masks = pixels[:, 0] > 0.4
    data = DataLoader(StackDataset(image=pixels, label=labels, object=masks), 16)
    recorder = xai.Recorder(regions={"top": (0, 0, 3, 8), "object": "object"}, probes=9)
    report = evaluate(network(), data, recorder, kind(**options, name="few"), kind(**options, samples="all"))
    maps, rows = (
        function(network(), pixels, labels, **options).values,
        report.arrays["few/val/ids"].astype(int),
    )
    assert np.bincount(labels[rows]).tolist() == [3, 3, 3]
    assert report.arrays["few/val/maps"] == pytest.approx(maps[rows].numpy(), abs=1e-5)
    for name, region in {"top": (0, 0, 3, 8), "object": masks}.items():
        shares = F.region_share(maps, region, (8, 8)).numpy()
        assert report.scalars[f"few/val/region/{name}"] == pytest.approx(np.nanmean(shares[rows]), abs=1e-4)
        whole = report.scalars[f"{kind.default_name}/val/region/{name}"]
        assert whole == pytest.approx(np.nanmean(shares), abs=1e-4)
        by_class = report.tables[f"{kind.default_name}/val/regions"].rows[f"in {name}"].to_pylist()[1:]
        expected = [np.nanmean(shares[labels == label]) for label in range(3)]
        assert by_class == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_drift_is_against_the_previous_and_the_pinned_pass():
    stored = passes(fit(xai.Saliency(pinned=1), max_epochs=4))
    arrays = [one.arrays("saliency/val/") for one in stored]
    assert all(np.array_equal(one["ids"], arrays[0]["ids"]) for one in arrays)

    def distances(a, b):
        return [
            cosine(*pair) for pair in zip(*(arrays[i]["maps"].reshape(32, -1) for i in (a, b)), strict=True)
        ]

    assert "saliency/val/drift" not in stored[0].scalars
    assert "saliency/val/drift_pinned" not in stored[1].scalars
    assert stored[3].scalars["saliency/val/drift"] == pytest.approx(np.mean(distances(2, 3)), abs=1e-6)
    assert stored[3].scalars["saliency/val/drift_pinned"] == pytest.approx(np.mean(distances(1, 3)), abs=1e-6)
    flips = np.mean(arrays[2]["predictions"] != arrays[3]["predictions"])
    assert stored[3].scalars["saliency/val/flip_rate"] == flips
    assert (
        stored[3].table("saliency/val/probes")["id"][0].as_py()
        == arrays[0]["ids"][np.argmax(distances(2, 3))]
    )


def test_empty_maps_are_counted_apart():
    validating, module = trainer(xai.Recorder(regions={"top": (0, 0, 2, 8)}), xai.Saliency()), Module()
    validating.validate(module, loader(), verbose=False)
    module.net[-1].weight.data[0] = 0
    (scalars,) = validating.validate(module, loader(), verbose=False)
    assert scalars["saliency/val/empty_rate"] == np.mean(
        passes(validating)[1].arrays()["saliency/val/labels"] == 0
    )
    assert scalars["saliency/val/drift"] == pytest.approx(0, abs=1e-9)
    module.net[-1].weight.data[:] = 0
    (scalars,) = validating.validate(module, loader(), verbose=False)
    assert math.isnan(scalars["saliency/val/drift"]) and math.isnan(scalars["saliency/val/region/top"])


def test_grad_cam_picks_a_variant_that_suits_the_head_and_says_so():
    flat = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, 3))
    for net, variant, caption in ((flat, "hires_cam", "HiResCAM"), (network(), "grad_cam", "Grad-CAM")):
        report = evaluate(net, loader(), xai.GradCAM())
        rows = report.arrays["grad_cam/val/ids"].astype(int)
        expected = F.grad_cam(net, *(part[rows] for part in images()), variant=variant).values
        assert report.arrays["grad_cam/val/maps"] == pytest.approx(expected.numpy(), abs=1e-6)
        assert report.figures["grad_cam/val/filmstrip"].title.startswith(caption)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (xai.GradCAM("net.33"), "Did you mean 'net.3'"),
        (xai.Occlusion(9), "must fit"),
        (xai.Saliency(target=3), "0..2"),
    ],
)
def test_mistakes_show_in_the_sanity_check(callback, message):
    fitting = trainer(callback)
    with pytest.raises(ValueError, match=message):
        fitting.fit(Module(), loader(), loader())
    assert fitting.global_step == 0


def normalised():
    pixels, labels = images()
    return DataLoader(TensorDataset((pixels - 0.5) / 0.2, labels), 16)


def test_fgsm_refuses_normalised_inputs_that_explainers_draw():
    with pytest.raises(ValueError, match="normalize="):
        evaluate(network(), normalised(), xai.FGSM())
    shown = (
        evaluate(network(), normalised(), xai.GradCAM()).figures["grad_cam/val/filmstrip"].rows[0][1].picture
    )
    assert (shown.min(), shown.max()) == (0, 255)


def test_fgsm_per_slice_and_its_stored_examples():
    net, epsilons, normalize = network().eval(), [0.0, 0.002, 0.02], (0.5, 0.2)
    validating = trainer(xai.Recorder(normalize=normalize, seed=5), xai.FGSM(epsilons))
    (scalars,) = validating.validate(Module(net), normalised(), verbose=False)
    inputs, labels = normalised().dataset.tensors
    attack, (stored,) = F.fgsm(net, inputs, labels, epsilons, normalize=normalize), passes(validating)
    assert (
        scalars["fgsm/val/epsilon=0/accuracy"]
        == scalars["recorder/val/accuracy"]
        > scalars["fgsm/val/accuracy"]
    )
    assert column(stored.ledger(), "fgsm/epsilon=0.002/correct").tolist() == attack.correct[1].tolist()
    assert scalars["fgsm/val/label=1/accuracy"] == pytest.approx(
        attack.correct[2, labels == 1].double().mean()
    )
    arrays = stored.arrays("fgsm/val/")
    assert arrays["seed"] == 5
    for index, row in enumerate(arrays["ids"]):
        assert np.array_equal(arrays[f"adversarial/{index}"], attack.adversarial([row])[:, 0])


def test_a_model_without_gradients_cannot_pass_a_robustness_gate():
    class Rounding(Module):
        def forward(self, inputs):
            return self.net((inputs * 255).round() / 255)

    with pytest.warns(match="no gradient"), pytest.raises(xai.GateFailed, match="accuracy is 0, below"):
        evaluate(Rounding(), loader(), xai.FGSM(), xai.Gate("fgsm/val/accuracy", min=0.01))


def test_grad_cam_of_all_samples_runs_the_early_layers_for_no_probe_and_no_batch_again():
    module, rows = Module(), []
    run = trainer(xai.GradCAM(samples="all"))
    run.validate(module, loader(), verbose=False)
    module.net[0].register_forward_pre_hook(
        lambda layer, args: rows.append(len(args[0]) * ("forward" not in vars(layer)))
    )
    run.validate(module, loader(), verbose=False)
    expected = evaluate(network(), loader(), xai.GradCAM()).arrays["grad_cam/val/maps"]
    assert passes(run)[-1].arrays()["grad_cam/val/maps"] == pytest.approx(expected, abs=1e-6)
    assert sum(rows) < 40 + 16
