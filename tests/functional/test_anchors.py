from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from kit import QUARTERS, Frog, Spy, sentiment
from scipy.optimize import brentq
from scipy.special import rel_entr
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, scale
from sklearn.tree import DecisionTreeClassifier

import lightning_xai as xai
from lightning_xai.functional import anchors
from lightning_xai.functional.anchors.bandit import kl_lower, kl_lucb, kl_upper, ranked

ROWS = np.random.default_rng(0).integers(1, 5, (4000, 6)).astype(float)
MASKER = xai.TabularMasker(ROWS, list("abcdef"), bins=dict.fromkeys("abcdef", (1, 2, 3)))


by_logit = partial(anchors, outputs="logits")


def deciding(rule):
    return lambda inputs: np.where(rule(inputs), 1.0, -1.0)


def test_the_frog():
    spy, image = Spy(Frog()), torch.ones(1, 3, 4, 4)
    (anchor,) = anchors(spy, image, xai.ImageMasker(QUARTERS, 0), outputs="probabilities")
    assert (anchor.parts, anchor.precision, anchor.coverage, anchor.free) == ((1,), 1, 0.5, 0.75)
    assert anchor.found and anchor.lower_bound >= 0.95 and spy.queries <= 17
    assert anchor.holds(torch.cat([image * (part != QUARTERS) for part in range(4)])).tolist() == [1, 0, 1, 1]
    assert anchor.examples[:, :, :2, 2:].all() and not len(anchor.counterexamples)


@pytest.mark.parametrize("fill", ["delete", "unknown"])
@pytest.mark.parametrize("seed", range(3))
def test_the_words(fill, seed):
    texts, names = ["The movie was not bad", "The movie was not good"], ["negative", "neutral", "positive"]
    found = anchors(sentiment, texts, xai.TextMasker(fill=fill), class_names=names, seed=seed)
    assert list(map(str, found)) == ["IF not AND bad THEN positive", "IF not AND good THEN negative"]
    assert found[0].holds(["bad, or not", "not badly"]).tolist() == [True, False]
    assert anchors(sentiment, ["This is a good book"], seed=seed)[0].conditions == ("good",)


def test_ranges_are_as_wide_as_the_model_allows_and_are_sampled_in_full():
    model = deciding(lambda x: (x[:, 0] > 1) & (x[:, 0] <= 3) & (x[:, 2] > 2))
    (anchor,) = by_logit(spy := Spy(model), np.array([[2.0, 1, 4, 1, 1, 1]]), MASKER)
    assert anchor.conditions == ("1 < a <= 3", "c > 2")
    assert (anchor.holds(ROWS) == (model(ROWS) > 0)).all() and anchor.coverage == anchor.holds(ROWS).mean()
    tested = next(b for b in spy.batches if len(b) == anchor.samples and anchor.holds(b).all())
    assert (set(tested[:, 0]), set(tested[:, 2]), set(tested[:, 1])) == ({2, 3}, {3, 4}, {1, 2, 3, 4})


def test_of_two_anchors_the_wider_wins():
    model = deciding(lambda x: (x[:, 0] == 4) | ((x[:, 1] > 1) & (x[:, 2] > 1)))
    assert by_logit(model, np.full((1, 6), 4.0), MASKER)[0].conditions == ("b > 1", "c > 1")


def test_a_wider_beam_finds_what_a_greedy_one_misses():
    def model(texts):  # "lure" alone is the most precise word, but leads nowhere
        words = [set(text.split()) for text in texts]
        return np.array([{"x", "y"} <= w or ("lure" in w and len(w & set("abcde")) > 1) for w in words]) - 0.5

    def share(beam):
        found = [
            by_logit(model, ["lure a b c d e x y"], beam=beam, max_length=2, seed=seed)[0]
            for seed in range(20)
        ]
        return np.mean([anchor.found and anchor.conditions == ("x", "y") for anchor in found])

    assert share(1) < 0.3 and share(6) > 0.8


@pytest.mark.parametrize("kind", ["rows", "words"])
def test_at_most_delta_of_the_anchors_fall_short(kind):
    """Many rules lie just under the threshold, so that a search which trusts its own samples is fooled."""
    random = np.random.default_rng(0)
    chance = np.array([0.9, 0.93, 0.94, 0.945, 0.948, 0.949, 1])  # by how many of the six parts are high

    def precision(anchor):
        forced = len(anchor.parts)
        return np.mean(chance[forced + np.random.default_rng(1).binomial(6 - forced, 0.5, 10_000)])

    if kind == "rows":
        inputs, masker = np.full((1, 6), 4.0), xai.TabularMasker(ROWS, bins=dict.fromkeys(range(6), (2,)))
        model = deciding(lambda x: random.random(len(x)) < chance[(x > 2).sum(1)])
    else:
        inputs, masker = ["a b c d e f"], xai.TextMasker(fill=lambda words, kept, generator: [""] * 6)
        model = deciding(lambda x: random.random(len(x)) < chance[[len(text.split()) for text in x]])
    found = [by_logit(model, inputs, masker, seed=seed)[0] for seed in range(100 if kind == "rows" else 25)]
    assert np.mean([anchor.found and precision(anchor) < 0.95 for anchor in found]) <= 0.1
    assert np.mean([anchor.found for anchor in found]) > 0.5


def test_no_condition_needed():
    (anchor,) = by_logit(deciding(lambda x: x.sum(1) < 22), ROWS[:1], MASKER)
    assert (anchor.outcome, anchor.found, anchor.coverage) == ("no condition needed", True, 1)
    assert str(anchor).startswith("No condition needed") and anchor.holds(ROWS).all()


def test_no_anchor_found_where_the_bins_are_too_coarse():
    rows = np.random.default_rng(0).random((2000, 2))
    model, row = deciding(lambda x: x[:, 0] > 0.85), np.array([[0.9, 0.5]])
    (anchor,) = by_logit(model, row, xai.TabularMasker(rows))
    assert not anchor.found and str(anchor).startswith("No anchor found. The best rule: IF x0 > 0.7")
    assert anchor.lower_bound < anchor.precision == pytest.approx(0.6, abs=0.12)
    assert (model(anchor.examples) > 0).all() and (model(anchor.counterexamples) < 0).all()
    assert anchor.holds(anchor.counterexamples).tolist() == [True] * 5
    assert (
        str(by_logit(model, row, xai.TabularMasker(rows, bins={0: [0.85]}))[0]) == "IF x0 > 0.85 THEN class 1"
    )


@pytest.mark.parametrize("budget", [10, 150, 1000])
def test_the_budget_is_kept(budget):
    spy = Spy(deciding(lambda x: x.sum(1) % 2 == 0))
    (anchor,) = by_logit(spy, ROWS[:1], MASKER, budget=budget)
    assert not anchor.found and spy.queries <= anchor.queries <= budget


def test_a_pipeline_on_a_data_frame_with_missing_values():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "job": pd.Categorical(random.choice(["a|b", "clerk", "cook"], 600)),
            "age": np.where(random.random(600) < 0.2, np.nan, random.integers(18, 70, 600)),
            "owner": random.random(600) < 0.5,
        }
    )
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    labels = (frame["job"] == "a|b") & frame["age"].isna()
    pipeline = make_pipeline(encoder, DecisionTreeClassifier(random_state=0)).fit(frame, labels)
    (anchor,) = anchors(pipeline.predict_proba, frame[labels][:1], xai.TabularMasker(frame))
    assert anchor.conditions == ("job = a|b", "age = (missing)")
    assert (anchor.holds(frame[["owner", "age", "job"]]) == labels).all()
    assert (anchor.examples.dtypes == frame.dtypes).all()


def test_the_same_seed_gives_the_same_anchors_in_any_order():
    model = deciding(lambda x: x @ np.arange(6) > 37)
    assert by_logit(model, ROWS[:4], MASKER) == by_logit(model, ROWS[3::-1], MASKER, batch_size=50)[::-1]


def test_kl_bounds_solve_their_equation():
    random = np.random.default_rng(0)
    counts = random.integers(1, 3000, 300) // random.integers(1, 200, 300) + 1
    hits = np.minimum(random.integers(0, 2 * counts), counts)
    for hit, count, low, high in zip(
        hits, counts, kl_lower(hits, counts, 2.5), kl_upper(hits, counts, 2.5), strict=True
    ):

        def excess(q, p=hit / count, count=count):
            return count * (rel_entr(p, q) + rel_entr(1 - p, 1 - q)) - 2.5

        assert low == pytest.approx(brentq(excess, 1e-300, hit / count) if hit else 0, abs=1e-3)
        assert high == pytest.approx(brentq(excess, hit / count, 1 - 1e-16) if hit < count else 1, abs=1e-3)


def test_kl_lucb_finds_the_best_arms_and_spends_least_on_the_worst():
    means, random = np.array([0.1, 0.8, 0.55, 0.9, 0.6]), np.random.default_rng(0)
    hits, counts = np.zeros(5), np.zeros(5)
    for arms in kl_lucb(hits, counts, 2, 0.01, 0.05):
        hits[arms] += random.binomial(10, means[arms])
        counts[arms] += 10
    assert set(ranked(hits, counts)[:2]) == {1, 3} and counts.argmin() == 0


def test_a_small_background_does_not_hide_an_anchor_that_exists():
    data = load_breast_cancer()
    rows = scale(data.data[:, 20:])
    model = LogisticRegression(C=0.1).fit(rows, data.target)
    clear = rows[np.abs(model.decision_function(rows)) > 3][:30]
    assert np.mean([a.found for a in anchors(model.predict_proba, clear, xai.TabularMasker(rows))]) > 0.9
