"""Explain what a pretrained ResNet-50 sees in a photograph, with LIME and Anchors.

    python examples/photograph.py [PHOTOGRAPH]

By default it is scikit-image's cat (Stefan van der Walt, CC0). On two CPU cores this takes a few minutes.
"""

import argparse
from pathlib import Path

import skimage
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import lightning_xai as xai

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photograph", nargs="?")
    parser.add_argument(
        "--model", default="resnet50.a1_in1k", help="a timm model, such as inception_v3.tv_in1k"
    )
    parser.add_argument("--output", type=Path, default="runs/photograph.html")
    arguments = parser.parse_args()

    model = timm.create_model(arguments.model, pretrained=True)
    image = (
        Image.open(arguments.photograph) if arguments.photograph else Image.fromarray(skimage.data.chelsea())
    )
    transform = create_transform(**resolve_model_data_config(model))
    inputs = transform(image.convert("RGB"))[None]
    imagenet = ImageNetInfo()
    names = [imagenet.index_to_description(index).partition(",")[0] for index in range(1000)]

    weights = xai.functional.lime(
        model, inputs, xai.ImageMasker(count=20, fill=0), num_samples=500, class_names=names
    )
    print(f"LIME, for {names[weights.target[0]]}: {weights.top(0, 4)}, R² {weights.fit[0]:.2f}")

    # An anchor must hold with other pictures all around it.
    others = [Image.fromarray(getattr(skimage.data, name)()) for name in ("astronaut", "coffee", "rocket")]
    masker = xai.ImageMasker(count=20, fill="others", background=torch.stack(list(map(transform, others))))
    (anchor,) = xai.functional.anchors(model, inputs, masker, class_names=names)
    print(f"{anchor}\n  precision {anchor.precision:.1%}, after {anchor.queries:,} queries")

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(
        f'<meta charset="utf-8">{weights._repr_html_()}{anchor._repr_html_()}', "utf-8"
    )
    print(f"To see the parts, open {arguments.output}")
