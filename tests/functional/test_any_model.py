"""Every function reads a model's outputs, its inputs and its layers in the same way, or refuses."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from kit import evaluate, figures, images, network
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.transforms.v2 import ToDtype

import lightning_xai as xai
from lightning_xai import functional as F

METHODS = {
    "saliency": lambda net, x, y: F.saliency(net, x).values,
    "grad_cam": lambda net, x, y: F.grad_cam(net, x).values,
    "integrated_gradients": lambda net, x, y: F.integrated_gradients(net, x, steps=3).values,
    "smooth_grad": lambda net, x, y: F.smooth_grad(net, x, num_samples=2).values,
    "occlusion": lambda net, x, y: F.occlusion(net, x).values,
    "lime": lambda net, x, y: F.lime(net, x, xai.ImageMasker("grid", 0, count=4)).values,
    "fgsm": lambda net, x, y: F.fgsm(net, x, y, 0.02).predictions,
    "pgd": lambda net, x, y: F.pgd(net, x, y, 0.02, steps=2).predictions,
    "interventions": lambda net, x, y: F.interventions(net, x, y, {"blur": xai.Blur()})["blur"].after.scores,
    "shortcut_scan": lambda net, x, y: [cue.flip_rate for cue in F.shortcut_scan(net, x, y)],
    "map_quality": lambda net, x, y: F.map_quality(net, x, methods=["saliency"])["saliency"].deletion,
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def same(found, expected, atol=1e-5):
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), atol=atol, rtol=1e-3)


@each_method
@pytest.mark.parametrize(("classes", "squash"), [(1, nn.Sigmoid()), (3, nn.Softmax(1))])
def test_probabilities_give_what_their_logits_do(method, classes, squash):
    net, batch = network(classes), images(8, classes)
    same(method(nn.Sequential(net, squash), *batch), method(net, *batch))


@each_method
def test_channels_last_give_what_channels_first_do(method):
    net, (pixels, labels) = network(), images(8, size=(8, 12))
    last = Function(lambda x, net: net(x.permute(0, 3, 1, 2)), net)
    same(method(last, pixels.movedim(1, 3), labels), method(net, pixels, labels))


def test_channels_last_in_callbacks_and_in_adversarial_inputs():
    net, (pixels, labels) = network(), images(8, size=(8, 12))
    last, turned = Function(lambda x, net: net(x.permute(0, 3, 1, 2)), net), pixels.movedim(1, 3)

    def scalars(model, inputs):
        callbacks = xai.Recorder(regions={"top": (0, 0, 4, 12)}), xai.Saliency(), xai.LIME(num_samples=20)
        return figures(
            evaluate(model, [(inputs, labels)], *callbacks, xai.Interventions({"b": xai.Blur()})).scalars
        )

    assert scalars(last, turned) == pytest.approx(scalars(net, pixels), abs=1e-5)
    same(F.fgsm(last, turned, labels).adversarial(), F.fgsm(net, pixels, labels).adversarial().movedim(2, 4))


def test_the_first_convolution_settles_a_shape_that_reads_both_ways():
    net = nn.Sequential(nn.Conv2d(22, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert F.saliency(net, torch.rand(1, 22, 30, 3)).values.shape == (1, 30, 3)


@pytest.mark.parametrize("scale", [ToDtype(torch.float32, scale=True), Function(lambda x: x / 255)])
def test_integer_images_keep_their_scale(scale):
    net, (pixels, labels) = network(), images(20)
    levels, model = (pixels * 255).to(torch.uint8), nn.Sequential(scale, net)
    same(F.saliency(model, levels).values * 255, F.saliency(net, levels / 255).values)
    same(
        F.fgsm(model, levels, labels, bounds=(0, 255)).predictions,
        F.fgsm(net, levels / 255, labels).predictions,
    )
    effect = F.interventions(model, levels, labels, {"mirror": lambda x: x.flip(3)}, bounds=(0, 255))[
        "mirror"
    ]
    assert effect.after.predictions.tolist() == net.eval()(levels.flip(3) / 255).argmax(1).tolist()


def test_default_budgets_are_shares_of_the_bounds():
    scalars = evaluate(network(), [images(8)], xai.Recorder(bounds=(0, 255)), xai.PGD(steps=1)).scalars
    assert [name for name in scalars if "epsilon=" in name] == [
        f"pgd/val/epsilon={n}/accuracy" for n in (1, 2, 4, 8)
    ]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: np.where(x[:, 0] > 0, 0.99, 0.01),
        lambda x: 200 + 30 * x[:, 0],
        lambda x: torch.as_tensor(np.where(x[:, 0] > 0, 0.99, 0.01)),
    ],
)
def test_one_column_from_outside_torch_must_be_named(model):
    rows = np.random.default_rng(0).normal(size=(200, 3))
    for function in (F.lime, F.anchors, F.occlusion):
        with pytest.raises(ValueError, match="outputs='probabilities' or outputs='logits'"):
            function(model, rows[:1], masker=xai.TabularMasker(rows))


def test_a_named_column_of_probabilities():
    rows = np.random.default_rng(0).normal(size=(200, 3))
    found = F.anchors(
        lambda x: np.where(x[:, 0] > 0, 0.9, 0.1), rows[:9], xai.TabularMasker(rows), outputs="probabilities"
    )
    assert [anchor.prediction for anchor in found] == (rows[:9, 0] > 0).tolist()


def in_inference_mode(x, body, head):
    with torch.inference_mode():
        features = body(x)
    return head(features.clone())


@pytest.mark.parametrize("name", ["saliency", "grad_cam", "fgsm"])
@pytest.mark.parametrize(
    "function",
    [in_inference_mode, lambda x, body, head: head(checkpoint(body, x, use_reentrant=True))],
)
def test_gradients_reach_through_frozen_and_checkpointed_parts(name, function):
    net, batch = network(), images(4)
    same(METHODS[name](Function(function, net[:-1], net[-1]), *batch), METHODS[name](net, *batch))
    assert torch.utils.checkpoint.CheckpointFunction.__name__ == "CheckpointFunction"


def test_a_code_among_floats_has_no_gradient_to_show():
    model = Function(lambda x, table: table(x.long()[:, 0]) + x[:, 1:], nn.Embedding(3, 2))
    with pytest.raises(ValueError, match="looks them up in an embedding"):
        F.saliency(model, torch.ones(1, 3))


def bright_spot():
    """An image with a spot at the bottom left, and a network whose map is the image."""
    image, encoder = torch.zeros(1, 1, 16, 24), nn.Conv2d(1, 1, 1, bias=False)
    image[..., 12:, :4], encoder.weight.data = 1, torch.ones(1, 1, 1, 1)
    return image, encoder


@pytest.mark.parametrize("other", [torch.rand_like(bright_spot()[0]), None])
def test_grad_cam_reads_the_call_that_has_the_image_as_it_is(other):
    image, encoder = bright_spot()
    second = (lambda x: x.flip(3)) if other is None else (lambda x: other.expand_as(x))
    model = Function(lambda x, conv: (conv(x) + conv(second(x))).mean((1, 2, 3)) + 5, encoder)
    same(F.grad_cam(model, image).values > 0, image[:, 0] > 0)


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda x: x.flip(2), "flipped"),
        (lambda x: x.mT, "turned"),
        (lambda x: x[..., 4:12, 6:18], "cropped"),
        (lambda x: x.unflatten(2, (2, 8)).movedim(2, 1).flatten(0, 1), "frames"),
    ],
)
def test_grad_cam_refuses_maps_that_do_not_lie_over_the_image(move, message):
    image, encoder = bright_spot()
    with pytest.raises(ValueError, match=message):
        F.grad_cam(Function(lambda x, conv: conv(move(x)).reshape(len(x), -1).mean(1) + 5, encoder), image)


@pytest.mark.parametrize("class_token_first", [True, False])
@pytest.mark.parametrize("samples_first", [True, False])
def test_the_place_of_each_token_is_measured(class_token_first, samples_first):
    def run(x, patches, tokens):
        parts = [x.new_zeros(len(x), 1, 1), patches(x).flatten(2).mT][:: 1 if class_token_first else -1]
        joined = torch.cat(parts, 1)
        return (tokens(joined) if samples_first else tokens(joined.transpose(0, 1)).transpose(0, 1)).sum(
            1
        ) + 5

    image, patches = bright_spot()[0], nn.Conv2d(1, 1, 4, 4, bias=False)
    patches.weight.data.fill_(1)
    found = F.grad_cam(Function(run, patches, nn.ReLU()), image, layer="parts.1", variant="hires_cam")
    same(found.values > 0, image[:, 0, ::4, ::4] > 0)


def test_a_layer_that_no_attention_follows_is_refused_with_one_that_works():
    vit = timm.create_model("vit_tiny_patch16_224", img_size=64, embed_dim=48, depth=2, num_heads=2)
    with pytest.raises(ValueError, match=r"works is 'blocks\.1\.norm1'"):
        F.grad_cam(vit, torch.rand(2, 3, 64, 64), layer="blocks.1.norm2")


@pytest.mark.parametrize(
    "when",
    [
        pd.Series(pd.date_range("2020", periods=400, freq="D")),
        pd.Series(pd.date_range("2020", periods=400, freq="D", tz="Europe/Oslo")),
        pd.Series(pd.date_range("2020", periods=400, freq="D").date),
        pd.Series(pd.to_timedelta(np.arange(400), "h")),
    ],
)
def test_dates_are_ordered(when):
    late, frame = np.arange(400) >= 300, pd.DataFrame({"when": when, "x": np.arange(400) % 7})
    (found,) = F.find_slices(~late, frame)
    assert found.name.startswith("when > ") and (found.mask == late).mean() > 0.98
    table = F.slice_metrics(late, np.ones(400, int), frame[["when"]], bins={"when": [when[299]]})
    assert table["accuracy"].to_pylist() == [0, 1]
    assert F.slice_metrics(late, late, frame["when"])["count"].to_pylist() == pytest.approx([100] * 4, abs=4)
    model = lambda rows: np.eye(2)[(rows["when"] > when[299]).to_numpy(int)]  # noqa: E731
    (rule,) = F.anchors(model, frame[-1:], xai.TabularMasker(frame, bins={"when": [when[299]]}))
    assert rule.coverage == 0.25 and rule.conditions[0].startswith(("when > 2020-10-26", "when > 12 days"))


def test_dates_as_attributes_of_a_run():
    frame = pd.DataFrame({"id": range(40), "day": pd.date_range("2024-03-01", periods=40)})
    report = evaluate(
        network(),
        [images()],
        xai.Recorder(metadata=frame),
        xai.SliceMetrics({"day": ["2024-03-10"]}),
        xai.SliceFinder(),
    )
    table = report.tables["slices/val/table"].rows.sort_by("count")
    assert table.select(["slice", "count"]).to_pylist()[0] == {"slice": "day=(-inf, 2024-03-10]", "count": 10}


def test_pandas_objects_give_what_arrays_do():
    net, rows = nn.Linear(3, 2), np.random.default_rng(0).random((30, 3))
    index, labels = np.arange(30)[::-1] + 7, np.arange(30) % 2
    frame, series = pd.DataFrame(rows, index, list("abc")).convert_dtypes(), pd.Series(labels, index, "Int64")
    for name in ("saliency", "integrated_gradients", "smooth_grad", "fgsm", "pgd"):
        same(METHODS[name](net, frame, series), METHODS[name](net, rows, labels))
    same(F.saliency(net, rows, series.astype("category")).values, F.saliency(net, rows, labels).values)
    same(
        F.lime(net, frame[:2], xai.TabularMasker(frame)).weights,
        F.lime(net, rows[:2], xai.TabularMasker(rows)).weights,
    )
    assert [cue.flip_rate for cue in F.shortcut_scan(net, frame, series)] == [
        cue.flip_rate for cue in F.shortcut_scan(net, rows, labels)
    ]
    by, names = pd.DataFrame({"site": labels}, index), pd.Series(["no", "yes"], [5, 3])
    assert F.slice_metrics(series, series, by, class_names=names) == F.slice_metrics(
        labels, labels, {"site": labels}, class_names=["no", "yes"]
    )
    assert F.calibration(frame["a"], series, by) == F.calibration(rows[:, 0], labels, {"site": labels})
    shift = {"shift": lambda x, attributes: x + attributes["site"][:, None]}
    assert (
        F.interventions(net, frame, series, shift, attributes=by)["shift"].flip_rate
        == F.interventions(net, rows, labels, shift, attributes={"site": labels})["shift"].flip_rate
    )
    texts = pd.Series(["a good book", "a bad book"], [4, 2])
    found = F.anchors(
        lambda batch: pd.DataFrame([[0.0, 1.0] if "good" in one else [1.0, 0.0] for one in batch]),
        texts,
        class_names=names,
    )
    assert str(found[0]) == "IF good THEN yes"


def test_two_classes_that_are_not_0_and_1_are_not_guessed_at():
    with pytest.raises(ValueError, match=r"labels == 2"):
        F.slice_metrics([2, 1, 1], [2, 2, 1])
