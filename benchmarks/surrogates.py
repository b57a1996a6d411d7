"""LIME against lime, and Anchors against anchor-exp."""

import re
from functools import partial

import numpy as np
import torch
from anchor.anchor_base import AnchorBaseBeam
from anchor.anchor_tabular import AnchorTabularExplainer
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


def peer_rule_holds(conditions, table, rows):
    holds = np.ones(len(rows), bool)
    for condition in conditions:
        low, name, relation, value = re.fullmatch(r"(?:(\S+) < )?(\S+) (=|<=|>) (.+)", condition).groups()
        column = rows[:, index := table.names.index(name)]
        if relation == "=":
            holds &= column == table.categories[index].index(value)
        else:
            holds &= (column > float(value)) == (relation == ">")
            holds &= column > float(low or "-inf")
    return holds


def anchors_rows(data):
    table = census(data / "adult.data.gz")
    rows, others = table.held_out[:200], table.held_out[200:]
    said, truth = table.model.predict(rows), table.model.predict(others)
    peer = AnchorTabularExplainer(["no", "yes"], table.names, table.background, table.categories)

    def quality(masks):
        precision = np.mean(
            [(truth[mask] == one).mean() for mask, one in zip(masks, said, strict=True) if mask.any()]
        )
        return f"precision {precision:.3f}, coverage {np.mean(masks):.3f}"

    def held_out(ours, theirs):
        mine, found = [anchor.holds(others) for anchor in ours], np.array([anchor.found for anchor in ours])
        proven = np.mean([mask.mean() * one for mask, one in zip(mine, found, strict=True)])
        peers = quality([peer_rule_holds(conditions, table, others) for conditions in theirs])
        proof = f"{proven:.3f} from the {found.mean():.0%} proven"
        return f"held out: {quality(mine)} ({proof}); peer {peers}"

    def masker():
        return xai.TabularMasker(table.background, table.names, table.categories)

    np.random.seed(0)
    theirs = {"": lambda: [peer.explain_instance(row, table.model.predict).names() for row in rows]}
    ours = {"function": lambda: F.anchors(table.model.predict_proba, rows, masker())}
    race("Anchors, 200 Adult rows, 50x50 network", "anchor-exp", theirs, ours, held_out, rounds=1)


def _anchors_queries(work, predict, samples, masker, size, **options):
    @torch.no_grad()
    def classes(batch):
        scores = [
            torch.as_tensor(predict(batch[start : start + size])) for start in range(0, len(batch), size)
        ]
        return torch.cat(scores).argmax(1).cpu().numpy()

    def peer(parts, said):
        random, queries = np.random.default_rng(0), []

        def sample(present, count, compute_labels=True):
            masks = random.random((count, len(parts))) < 0.5
            masks[:, list(present)] = True
            queries.append(count * compute_labels)
            labels = classes(parts.build(parts.draw(masks, random))) == said if compute_labels else []
            return masks.astype(int), masks.astype(int), np.array(labels, int)

        found = AnchorBaseBeam.anchor_beam(
            sample, delta=0.1, epsilon=0.15, desired_confidence=0.95, **options
        )
        return sum(queries), len(found["feature"])

    def effort(ours, theirs):
        mine, peers = np.mean([(a.queries, len(a.parts), a.found) for a in ours], 0), np.mean(theirs, 0)
        queries = f"{mine[0]:.0f} queries against {peers[0]:.0f} ({peers[0] / mine[0]:.1f}x fewer)"
        return f"{queries}; length {mine[1]:.1f} against {peers[1]:.1f}; {mine[2]:.0%} proven"

    theirs = {"": lambda: list(map(peer, masker.split(samples), classes(samples)))}
    ours = {"function": lambda: F.anchors(predict, samples, masker)}
    race(f"Anchors, {work}", "anchor-exp's search", theirs, ours, effort, rounds=1)


def anchors_queries(data):
    """The peer's search runs on our parts, with the options that its own explainers give it."""
    (model, texts), unknown = reviews(data), xai.TextMasker(fill="unknown")
    options = {"batch_size": 10, "stop_on_first": True}
    _anchors_queries("40 film reviews, TF-IDF", model.predict_proba, texts, unknown, 1000, **options)
    net, title, inputs, _ = workload(data, "ResNet-18", 2)
    _anchors_queries(
        f"{title} in 16 parts", net, inputs, xai.ImageMasker("grid", count=16), 4, batch_size=100
    )
