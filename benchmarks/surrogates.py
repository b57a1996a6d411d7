"""LIME against lime."""

from functools import partial

import numpy as np
import torch
from harness import DEVICE, evaluate, loader, race
from lime.lime_image import LimeImageExplainer
from lime.lime_tabular import LimeTabularExplainer
from lime.lime_text import LimeTextExplainer
from scipy.spatial import distance
from sklearn.datasets import load_breast_cancer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from tables import census
from workloads import workload

import lightning_xai as xai
from lightning_xai import functional as F


def reviews(data):
    """Return a TF-IDF classifier of film reviews, and some that it has not seen."""
    sides = [(data / f"rt-polarity.{side}").read_text("latin-1").splitlines() for side in ("neg", "pos")]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    model.fit(sides[0][20:] + sides[1][20:], np.repeat([0, 1], [len(side) - 20 for side in sides]))
    return model, sides[0][:20] + sides[1][:20]


class Seeded:
    """Explains with another seed each time, so that two rounds show the sampling error."""

    def __init__(self, explain):
        self.explain, self.runs = explain, []

    def __call__(self):
        self.runs.append(np.concatenate(self.explain(len(self.runs))))
        return self

    @property
    def error(self):
        return (
            np.linalg.norm(self.runs[0] - self.runs[1]) / np.linalg.norm(self.runs[0] + self.runs[1]) * 2**0.5
        )


def agreement(ours, theirs):
    cosine = 1 - distance.cosine(ours.runs[0], theirs.runs[0])
    return f"cosine {cosine:.3f}; sampling error {ours.error:.1%}, peer {theirs.error:.1%}"


def peer_weights(explanation, label):
    return [weight for _, weight in sorted(explanation.local_exp[label])]


def our_weights(*arguments, **options):
    def explain(seed):
        found = F.lime(*arguments, **options, seed=seed)
        return [
            row[: len(parts)].cpu().numpy() for row, parts in zip(found.weights, found.parts, strict=True)
        ]

    return Seeded(explain)


def lime_rows_and_texts(data):
    table, (model, texts) = census(data / "adult.data.gz"), reviews(data)
    rows, masker = table.held_out[:100], xai.TabularMasker(table.background, table.names, table.categories)
    tabular = LimeTabularExplainer(
        table.background, categorical_features=list(table.categories), random_state=0
    )
    cancer, malignant = load_breast_cancer(return_X_y=True)
    linear = LogisticRegression().fit(cancer, malignant).predict_proba
    for work, peer, predict, inputs, own in [
        *(
            (
                f"{count} of 150 rows, logistic regression",
                LimeTabularExplainer(cancer[:150], random_state=0),
                linear,
                cancer[:count],
                xai.TabularMasker(cancer[:150]),
            )
            for count in (1, 50)
        ),
        ("100 Adult rows, 50x50 network", tabular, table.model.predict_proba, rows, masker),
        (
            "40 film reviews, TF-IDF",
            LimeTextExplainer(random_state=0),
            model.predict_proba,
            texts,
            xai.TextMasker(words=r"\w+"),
        ),
    ]:
        explain = partial(peer.explain_instance, num_features=99)
        theirs = Seeded(lambda _, e=explain, p=predict, x=inputs: [peer_weights(e(one, p), 1) for one in x])
        ours = {"function": our_weights(predict, inputs, own, 1)}
        race(f"LIME, {work}", "lime", {"": theirs}, ours, agreement)


def _lime_images(net, title, inputs, labels, size):
    segments = [parts.segments.cpu().numpy() for parts in xai.ImageMasker().split(inputs)]

    @torch.no_grad()
    def on_arrays(images, half):
        batch = torch.tensor(images).permute(0, 3, 1, 2).float().contiguous()
        with torch.autocast(DEVICE, torch.bfloat16, half):
            return net(batch.to(DEVICE)).float().softmax(1).cpu().numpy()

    def peer(seed, half=False):
        explain = partial(
            LimeImageExplainer(random_state=seed).explain_instance, top_labels=None, batch_size=size
        )
        return [
            peer_weights(
                explain(
                    image, partial(on_arrays, half=half), [label], segmentation_fn=lambda _, own=own: own
                ),
                label,
            )
            for image, label, own in zip(
                inputs.permute(0, 2, 3, 1).cpu().numpy(), labels.tolist(), segments, strict=True
            )
        ]

    def callback(seed):
        callbacks = xai.Recorder(probes=list(range(len(inputs)))), xai.LIME(seed=seed)
        maps = evaluate(net, loader(inputs, labels), *callbacks).arrays["lime/val/maps"]
        return [np.bincount(own.ravel(), one.ravel()) for own, one in zip(segments, maps, strict=True)]

    ours = {
        "function": our_weights(net, inputs, None, labels),
        "callback": Seeded(callback),
    }
    race(
        f"LIME, {title}",
        "lime on our superpixels, 1,000 samples",
        {f"batch {size}": Seeded(peer)},
        ours,
        agreement,
    )
    if size < 64:
        halved = {f"batch {size}, bfloat16": Seeded(partial(peer, half=True))}
        ours = {"function": our_weights(net, inputs, None, labels)}
        race(f"LIME, {title}", "lime on our superpixels, 1,000 samples", halved, ours, agreement)


def lime_images(data):
    _lime_images(*workload(data, "small CNN", 16), 64)
    _lime_images(*workload(data, "ResNet-18", 2), 4)
