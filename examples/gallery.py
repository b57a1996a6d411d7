"""Draw the README's picture: what a pretrained ResNet-50 looks at in photographs, and how little fools it.

    python examples/gallery.py [PHOTOGRAPH ...]

By default they are scikit-image's astronaut (NASA, public domain) and espresso (Rachel Michetti, CC0).
"""

import argparse
from pathlib import Path

import skimage
import timm
import torch
from matplotlib.figure import Figure
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import lightning_xai as xai
from lightning_xai.functional import grad_cam, lime, pgd

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photographs", nargs="*")
    parser.add_argument("--output", type=Path, default="runs/gallery.png")
    arguments = parser.parse_args()

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    config = resolve_model_data_config(model)
    own = map(Image.fromarray, (skimage.data.astronaut(), skimage.data.coffee()))
    images = map(Image.open, arguments.photographs) if arguments.photographs else own
    inputs = torch.stack([create_transform(**config)(image.convert("RGB")) for image in images])
    normalize = config["mean"], config["std"]

    heat = grad_cam(model, inputs)
    parts = lime(model, inputs, xai.ImageMasker(count=30, fill=0), num_samples=500)
    attacked = pgd(model, inputs, heat.target, 1 / 255, normalize=normalize).adversarial()[0]

    def pixels(image):
        return (image.permute(1, 2, 0) * torch.tensor(config["std"]) + torch.tensor(config["mean"])).clip(
            0, 1
        )

    @torch.no_grad()
    def answer(image):
        confidence, index = model(image[None])[0].softmax(0).max(0)
        return f"{ImageNetInfo().index_to_description(int(index)).partition(',')[0]}, {confidence:.0%}"

    figure = Figure((10, 2.75 * len(inputs) + 0.3), layout="constrained")
    for row, axes in enumerate(figure.subplots(len(inputs), 4, squeeze=False)):
        photograph = pixels(inputs[row])
        strongest = torch.isin(torch.as_tensor(parts.parts[row].segments), parts.weights[row].topk(5).indices)
        shown = photograph, photograph, photograph * (0.2 + 0.8 * strongest[..., None]), pixels(attacked[row])
        titles = "The model's answer", "Grad-CAM", "LIME's five strongest parts", "PGD, by 1 level of 255"
        for axis, image, title in zip(axes, shown, titles, strict=True):
            axis.imshow(image)
            axis.set(xticks=[], yticks=[], title=title * (row == 0))
        axes[1].imshow(
            heat.values[row],
            "inferno",
            alpha=0.6,
            interpolation="bicubic",
            extent=axes[0].images[0].get_extent(),
        )
        axes[0].set_xlabel(answer(inputs[row]), size=13)
        axes[3].set_xlabel(answer(attacked[row]), size=13, color="firebrick", weight="bold")

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output)
    print(f"Open {arguments.output}")
