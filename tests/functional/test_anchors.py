from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from kit import QUARTERS, Frog, Spy, sentiment
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, scale
from sklearn.tree import DecisionTreeClassifier

import lightning_xai as xai
from lightning_xai.functional import anchors
from lightning_xai.stats.sequential import anytime_lower_bound, log_stake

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


def test_ranges_are_as_wide_as_the_model_allows():
    model = deciding(lambda x: (x[:, 0] > 1) & (x[:, 0] <= 3) & (x[:, 2] > 2))
    (anchor,) = by_logit(model, np.array([[2.0, 1, 4, 1, 1, 1]]), MASKER)
    assert anchor.conditions == ("1 < a <= 3", "c > 2")
    assert (anchor.holds(ROWS) == (model(ROWS) > 0)).all() and anchor.coverage == anchor.holds(ROWS).mean()
    assert anchor.proven and anchor.samples == anchor.holds(ROWS).sum()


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
    assert np.mean([precision(anchor) < anchor.lower_bound for anchor in found]) <= 0.1
    assert np.mean([anchor.found for anchor in found]) > 0.5


@pytest.mark.parametrize("count", [1, 4])
def test_a_few_rows_make_no_anchor(count):
    assert not by_logit(deciding(lambda x: x[:, 0] > 0), ROWS[:1], xai.TabularMasker(ROWS[:count]))[0].found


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


@pytest.mark.parametrize("rate", [0.8, 0.95])
def test_the_sequential_bound_holds_whenever_one_stops(rate):
    hits = (np.random.default_rng(0).random((300, 400)) < rate).cumsum(1)[:, 15::16]
    counts = np.arange(16, 401, 16)
    ever = [
        any(log_stake(h, n - h, rate) >= np.log(10) for h, n in zip(own, counts, strict=True)) for own in hits
    ]
    assert 0 < np.mean(ever) <= 0.1
    assert rate - 0.08 < np.median([anytime_lower_bound(h, 400 - h, 0.1) for h in hits[:50, -1]]) < rate


def small_table(seed, size):
    rows, labels = make_classification(size + 3000, 12, n_informative=5, random_state=seed)
    model = MLPClassifier((16,), max_iter=60, learning_rate_init=0.02, random_state=0).fit(
        rows[:size], labels[:size]
    )
    return model, rows[:size], rows[size:]


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("size", [200, 4000])
def test_rules_are_short_and_hold_on_rows_that_the_search_has_not_seen(size):
    model, background, others = small_table(0, size)
    found = anchors(model.predict_proba, others[:40], xai.TabularMasker(background))
    truth, seen = model.predict(others), model.predict(background)
    precisions = np.array([(truth[a.holds(others)] == a.prediction).mean() for a in found])
    assert (
        precisions[[a.found for a in found]].mean() >= 0.95
        and np.mean([len(a.conditions) for a in found]) < 3.5
    )
    assert np.mean([a.found for a in found]) > 0.85 and np.mean([a.coverage for a in found]) > 0.08
    assert all(a.lower_bound <= precision for a, precision in zip(found, precisions, strict=True))
    for anchor in found:  # the evidence is that of the real rows alone
        inside = anchor.holds(background)
        assert (anchor.samples, anchor.precision) == (
            inside.sum(),
            (seen[inside] == anchor.prediction).mean(),
        )


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_found_is_not_proven_unless_that_is_asked_for():
    model, background, others = small_table(1, 4000)
    explain = partial(anchors, model.predict_proba, others[:20], xai.TabularMasker(background))
    assert any(a.found and not a.proven and "not proven" in a.card("").lines[1] for a in explain())
    strict = [a for a in explain(prove=True) if a.found]
    assert len(strict) > 3 and all(a.proven and a.lower_bound >= 0.95 for a in strict)


@pytest.mark.parametrize("seed", range(4))
def test_no_part_is_kept_that_adds_nothing(seed):
    def model(texts):  # "lure" raises the margin most, and decides nothing
        words = [set(text.split()) for text in texts]
        return np.array(
            [1.0 + 9 * ("lure" in w) if {"x", "y"} <= w else -1 + 0.9 * ("lure" in w) for w in words]
        )

    assert by_logit(model, ["lure a b c d e f g h i j x y"], seed=seed)[0].conditions == ("x", "y")


def test_a_small_background_does_not_hide_an_anchor_that_exists():
    data = load_breast_cancer()
    rows = scale(data.data[:, 20:])
    model = LogisticRegression(C=0.1).fit(rows, data.target)
    clear = rows[np.abs(model.decision_function(rows)) > 3][:30]
    assert np.mean([a.found for a in anchors(model.predict_proba, clear, xai.TabularMasker(rows))]) > 0.9
