"""SHAP against the shap package's model-agnostic explainers, at equal error.

Both sides estimate the same values. The error is the distance between the results of two seeds, which for an
estimate without bias is 1.41 times that from the truth. The peer's best explainer is the one of the least
time x error², and we get the fewest masks of a ladder with which our error is no larger than its.
"""

import numpy as np
import shap
import torch
from harness import race, timed
from sklearn.datasets import load_breast_cancer
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale
from surrogates import Seeded, reviews
from tables import census
from workloads import workload

import lightning_xai as xai
from lightning_xai import functional as F


def _peers(games, masks):
    """`games` has each sample's function, background and row."""

    def kernel(seed):
        np.random.seed(seed)
        options = {"nsamples": masks, "l1_reg": False, "silent": True}
        return [
            shap.KernelExplainer(f, background).shap_values(row, **options) for f, background, row in games
        ]

    def permutation(seed):
        return [
            shap.PermutationExplainer(f, background, seed=seed)(
                row[None], max_evals=masks, silent=True
            ).values[0]
            for f, background, row in games
        ]

    return {"KernelExplainer": Seeded(kernel), "PermutationExplainer": Seeded(permutation)}


def _at_equal_error(work, games, masks, ladder, *arguments):
    peers = _peers(games, masks)
    seconds = {name: min(timed(peer).seconds, timed(peer).seconds) for name, peer in peers.items()}
    best = min(peers, key=lambda name: seconds[name] * peers[name].error ** 2)

    def ours(count):
        def explain(seed):
            found = F.shap(*arguments, num_samples=count, seed=seed)
            return [
                row[: len(parts)].cpu().numpy() for row, parts in zip(found.weights, found.parts, strict=True)
            ]

        return Seeded(explain)

    count, mine = next(
        ((n, one) for n in ladder if (one := ours(n))()().error <= peers[best].error),
        (masks, ours(masks)()()),
    )

    def agreement(ours, theirs):
        apart = np.linalg.norm(ours.runs[0] - theirs.runs[0]) / np.linalg.norm(theirs.runs[0])
        return (
            f"error {ours.error:.2%} at {count} masks, peer {theirs.error:.2%} at {masks}; {apart:.1%} apart"
        )

    race(f"SHAP, {work}", "shap", {best: peers[best]}, {"function": mine}, agreement, rounds=1)


def _on_parts(score, parts, size):
    """Return a game over our parts, in which 1 keeps a part."""

    @torch.no_grad()
    def game(masks):
        batches = np.array_split(masks.astype(bool), -(-len(masks) // size))
        return np.concatenate([score(parts.build(parts.filled(one, np.zeros(len(one))))) for one in batches])

    return game, np.zeros((1, len(parts))), np.ones(len(parts))


def shap_rows_and_texts(data):
    table, (model, texts) = census(data / "adult.data.gz"), reviews(data)
    cancer, malignant = load_breast_cancer(return_X_y=True)
    network = MLPClassifier((50, 50), random_state=0).fit(cancer := scale(cancer), malignant)
    for work, predict, background, rows in [
        ("20 Adult rows", table.model.predict_proba, table.background[:100], table.held_out[:20]),
        ("20 rows of 30 features", network.predict_proba, cancer[:100], cancer[100:120]),
    ]:
        games = [(lambda x, predict=predict: predict(x)[:, 1], background, row) for row in rows]
        ladder = (60, 100, 140, 200, 300, 500)
        _at_equal_error(
            f"{work}, background of 100", games, 1000, ladder, predict, rows, xai.TabularMasker(background), 1
        )
    texts = [text for text in texts if len(xai.TextMasker().split([text])[0]) > 12]
    games = [
        _on_parts(lambda x: model.predict_proba(x)[:, 1], one, 1000) for one in xai.TextMasker().split(texts)
    ]
    _at_equal_error(
        f"{len(texts)} film reviews, TF-IDF",
        games,
        1000,
        (200, 250, 300, 350, 400, 500),
        model.predict_proba,
        texts,
        None,
        1,
    )


def shap_images(data):
    for name, count, size in (("small CNN", 8, 64), ("ResNet-18", 1, 4)):
        net, title, inputs, labels = workload(data, name, count)
        games = [
            _on_parts(lambda x, net=net, label=label: net(x)[:, label].cpu().numpy(), parts, size)
            for parts, label in zip(xai.ImageMasker().split(inputs), labels, strict=True)
        ]
        _at_equal_error(title, games, 1000, (250, 350, 500, 700), net, inputs, None, labels)
