import re

import numpy as np
import pytest
import skimage
import torch
from kit import QUARTERS, Frog, Spy, images, network, sentiment
from lime.lime_base import LimeBase
from lime.lime_image import LimeImageExplainer
from lime.lime_tabular import LimeTabularExplainer
from lime.lime_text import LimeTextExplainer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import lightning_xai as xai
from lightning_xai.functional import lime
from lightning_xai.functional.perturbation.surrogate import Surrogate
from lightning_xai.maskers.base import Masks


def test_the_frog():
    spy, masker = Spy(Frog()), xai.ImageMasker(QUARTERS, 0)
    found = lime(spy, torch.ones(1, 3, 4, 4), masker, outputs="probabilities", also=[0])
    assert found.weights[0].tolist() == pytest.approx([0.011219, 0.970050, 0.023417, 0.006283], abs=2e-6)
    assert found.intercept.item() == pytest.approx(-0.010873, abs=2e-6)
    assert spy.queries == 16 and not found.errors.any()
    torch.testing.assert_close(found.also[0].weights, -found.weights)
    assert found.values[0, :2, 2:].sum() == pytest.approx(found.weights[0, 1].item())
    for selection in ("forward", "highest_weights", "lasso"):
        one = lime(Frog(), torch.ones(1, 3, 4, 4), masker, num_features=1, selection=selection)
        assert one.weights[0].nonzero().tolist() == [[1]]


def test_not_has_opposite_signs():
    found = lime(sentiment, ["The movie was not bad", "The movie was not good"], target=2)
    assert found.parts[0].names[3] == "not" and found.weights[0, 3] > 0.2 > -0.2 > found.weights[1, 3]


def test_enumeration_is_what_sampling_converges_to():
    text = ["The movie was not bad"]
    sampled = xai.TextMasker(fill=lambda words, kept, generator: [""] * len(words))  # a function is sampled
    expected = lime(sentiment, text, sampled, num_samples=40_000)
    assert (lime(sentiment, text).weights - expected.weights).abs().le(4 * expected.errors).all()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("ours", "theirs"), [("forward", "forward_selection"), ("highest_weights",) * 2, ("lasso", "lasso_path")]
)
def test_on_the_same_neighbours_the_fit_is_the_reference_packages(ours, theirs, seed):
    random = np.random.default_rng(seed)
    masks = np.vstack([np.ones(9, bool), random.random((200, 9)) < random.uniform(0.2, 0.8, 9)])
    scores = np.tanh(masks @ random.normal(size=9) / 2) + masks[:, 0] * masks[:, 1]
    closeness = random.random(201)
    reference = LimeBase(lambda weights: weights)
    intercept, weights, r2, _ = reference.explain_instance_with_data(
        masks * 1.0, scores[:, None], closeness, 0, 4, theirs
    )
    fit = Surrogate(Masks(masks, closeness), exact=False).fit(scores, 4, ours)
    assert {part: fit.weights[part] for part in np.flatnonzero(fit.weights)} == pytest.approx(dict(weights))
    assert (fit.intercept, fit.r2) == pytest.approx((intercept, r2))


def assert_agrees(found, reference, slack=0.0):
    """The reference's own error, which it does not report, is a little larger than ours."""
    expected = torch.tensor([weight for _, weight in sorted(reference)])
    assert expected.abs().max() > 8 * found.errors.max()
    assert ((found.weights[0] - expected).abs() <= 6 * found.errors[0] + slack).all()


def test_a_photograph_agrees_with_the_reference_package():
    photograph, net = skimage.data.chelsea()[::6, ::6] / 255, network().eval().double()

    def model(batch):
        return net(torch.tensor(batch).permute(0, 3, 1, 2)).softmax(1).detach().numpy()

    found = lime(model, photograph[None], xai.ImageMasker(20, fill=0), 0)
    segments = found.parts[0].segments.numpy()
    reference = LimeImageExplainer(random_state=0).explain_instance(
        photograph, model, [0], 0, None, batch_size=100, segmentation_fn=lambda image: segments
    )
    assert_agrees(found, reference.local_exp[0])


def test_iris_agrees_with_the_reference_package():
    iris = load_iris()
    forest = RandomForestClassifier(30, random_state=0).fit(iris.data, iris.target)
    found = lime(forest.predict_proba, iris.data[[120]], xai.TabularMasker(iris.data, iris.feature_names))
    explainer = LimeTabularExplainer(iris.data, feature_names=iris.feature_names, random_state=0)
    reference = explainer.explain_instance(iris.data[120], forest.predict_proba, labels=[2])
    # Within a bin it draws from a truncated normal, and we from the background's own values.
    assert_agrees(found, reference.local_exp[2], slack=0.03)
    assert found.top(0, 1)[0][0] == re.sub(r"0$", "", reference.as_list(2)[0][0])


def test_reviews_agree_with_the_reference_package():
    random = np.random.default_rng(0)
    words = [
        ["dull", "tired", "flat"],
        ["warm", "witty", "moving"],
        ["the", "plot", "and", "its", "cast", "are", "a", "bit", "of", "film"],
    ]
    reviews = [" ".join([*random.choice(words[n % 2], 2), *random.choice(words[2], 8)]) for n in range(200)]
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(reviews, np.arange(200) % 2)
    review = "the plot is a bit dull , but the warm and witty cast make a moving film of it"
    reference = LimeTextExplainer(random_state=0).explain_instance(
        review, pipeline.predict_proba, num_features=99
    )
    assert_agrees(lime(pipeline.predict_proba, [review], target=1), reference.local_exp[1])


@pytest.mark.parametrize("kind", ["rows", "image", "text"])
def test_standard_errors_are_the_spread_over_seeds(kind):
    rows, slopes = np.random.default_rng(0).normal(size=(500, 5)), np.linspace(-1, 2, 12)
    model, inputs, masker = {
        "rows": (lambda x: x[:, 0] * x[:, 1] + x[:, 2], rows[:1], xai.TabularMasker(rows)),
        "image": (
            lambda x: x[:, 0] @ slopes - 4,
            np.ones((1, 1, 12)),
            xai.ImageMasker(np.arange(12)[None], 0),
        ),
        "text": (
            lambda x: np.array([len(text.split()) - 7.0 for text in x]),
            [" ".join("abcdefghijkl")],
            None,
        ),
    }[kind]
    runs = [lime(model, inputs, masker, num_samples=300, outputs="logits", seed=seed) for seed in range(150)]
    spread = torch.cat([run.weights for run in runs]).std(0)
    assert torch.cat([run.errors for run in runs]).mean(0).tolist() == pytest.approx(spread.tolist(), rel=0.2)


@pytest.mark.parametrize("fill", ["mean", "others"])
def test_neither_batch_size_nor_order_matters_and_batches_stay_small(fill):
    pixels, spy = images(3, size=(16, 16))[0], Spy(network().eval())
    masker = xai.ImageMasker("grid", fill, count=16, background=pixels)
    together = lime(network(), pixels, masker, num_samples=200)
    apart = lime(spy, pixels.flip(0), masker, num_samples=200, batch_size=7)
    torch.testing.assert_close(apart.weights.flip(0), together.weights)
    assert max(map(len, spy.batches)) == 7
    assert not torch.allclose(
        lime(network(), pixels, masker, num_samples=200, seed=1).weights, together.weights
    )


def test_texts_of_any_length_and_a_model_that_never_changes():
    found = lime(lambda texts: [[0.2, 0.8]] * len(texts), ["", "!", "one", "two words"])
    assert found.weights.tolist() == [[0, 0]] * 4 and found.fit.isnan().all()
    assert found.intercept.tolist() == pytest.approx([0.8] * 4)


def test_the_notebook_view_keeps_text_as_text():
    page = lime(
        sentiment, ["<img src=x> not good & bad"], class_names=["<b>", "b", "c"], target=0
    )._repr_html_()
    assert "<img" not in page and "&lt;b&gt;" in page and ">not</span>" in page


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("one text", {}, r"pass \[text\]"),
        (np.ones((2, 3)), {}, r"TabularMasker\(background\)"),
        (torch.ones(2, 3, dtype=torch.long), {}, "token ids or a table"),
        (["a"], {"num_samples": 10**9}, "limit is 10,000,000"),
        (["a"], {"selection": "best"}, "one of 'auto'"),
        (["a"], {"target": 3}, r"0\.\.2"),
        ([" ".join(map(str, range(3000)))], {}, "3,000 parts"),
    ],
)
def test_mistakes_are_named(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        lime(sentiment, inputs, **options)
