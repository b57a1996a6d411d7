"""Maps on real architectures, with no arguments."""

import pytest
import timm
import torch
import torchvision
import transformers
from captum import attr
from kit import Module, evaluate, images
from pretrained import TABBY, cat_on_a_wall, load, photograph

import lightning_xai as xai
from lightning_xai import functional as F


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "resnet18.a1_in1k",
        "efficientnet_b0.ra_in1k",
        "convnext_tiny.fb_in1k",
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "swin_tiny_patch4_window7_224.ms_in1k",
    ],
)
def test_the_default_grad_cam_finds_the_cat(name):
    (model, normalize), (pixels, masks) = load(name), cat_on_a_wall()
    batch = {"image": normalize(pixels), "label": torch.tensor([TABBY] * 2), "cat": masks}
    report = evaluate(model, [batch], xai.Recorder(regions={"cat": "cat"}), xai.GradCAM(samples="all"))
    assert min(report.ledgers["val"]["grad_cam/region/cat"].to_pylist()) > 0.5  # in a quarter of the picture


@pytest.mark.slow
def test_maps_of_photographs_equal_captum():
    model, normalize = load("resnet18.a1_in1k")
    inputs = normalize(torch.cat([photograph("chelsea"), photograph("coffee")]))
    target = model(inputs).argmax(1)
    assert target[0] in range(281, 286) and target[1] in (967, 968)  # a cat; an espresso or a cup
    expected = attr.Saliency(model).attribute(inputs.clone().requires_grad_(), target).amax(1)
    assert (F.saliency(model, inputs).values - expected).norm() < 0.01 * expected.norm()
    expected = attr.LayerGradCam(model, model.layer4).attribute(inputs, target, relu_attributions=True)
    torch.testing.assert_close(F.grad_cam(model, inputs).values, expected[:, 0], atol=1e-4, rtol=1e-3)
    expected = attr.Occlusion(model).attribute(inputs, (3, 56, 56), (3, 56, 56), target=target)
    found = F.occlusion(model, inputs, window=56, stride=56).values
    torch.testing.assert_close(found, expected[:, 0], atol=1e-3, rtol=1e-3)


def hugging_face(name, **options):
    return getattr(transformers, f"{name}ForImageClassification")(
        getattr(transformers, f"{name}Config")(**options)
    )


TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": (64, 96)}
ARCHITECTURES = {
    "features": lambda: torchvision.models.efficientnet_b0(),
    "features ": lambda: torchvision.models.vgg11(),
    "permute": lambda: torchvision.models.swin_v2_t(),
    "norm_pre": lambda: timm.create_model("convnext_atto"),
    "blocks.1.norm1": lambda: timm.create_model(
        "vit_tiny_patch16_224", img_size=(64, 96), patch_size=32, reg_tokens=4, depth=2
    ),
    "resnet.encoder.stages.3": lambda: hugging_face("ResNet", depths=[1] * 4),
    "convnext.encoder.stages.3": lambda: hugging_face("ConvNext", depths=[1] * 4),
    "swin.layernorm": lambda: hugging_face("Swin", depths=[1] * 4, window_size=2, image_size=(64, 96)),
    "1.layernorm_before": lambda: hugging_face("DeiT", patch_size=32, **TINY),
}


@pytest.mark.parametrize("layer", ARCHITECTURES)
def test_the_last_feature_map_is_found_with_its_grid(layer):
    ((name, values),) = F.grad_cam(ARCHITECTURES[layer](), torch.rand(2, 3, 64, 96)).layers.items()
    assert name.endswith(layer.strip()) and values.shape == (2, 2, 3)


def test_a_hugging_face_step_that_passes_the_whole_batch():
    class Wrapped(Module):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.net(**batch).loss, batch_size=1)

    model, (pixels, labels) = hugging_face("ViT", num_labels=3, **TINY), images(5, size=(64, 96))
    report = evaluate(Wrapped(model), [{"pixel_values": pixels, "labels": labels}], xai.GradCAM(), xai.FGSM())
    assert report.scalars["recorder/val/loss"] == pytest.approx(report.scalars["loss"])
    maps = report.arrays["grad_cam/val/maps"]
    assert maps.sum() == pytest.approx(float(F.grad_cam(model, pixels, labels).values.sum()), rel=1e-3)
