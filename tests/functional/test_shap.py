import math
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import shap as peer
import torch
from kit import FROG, QUARTERS, Frog, Spy, bert, evaluate, fit, images, network, passes, tokenizer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai
from lightning_xai.functional import shap


def brute_force(worth, players):
    values = np.zeros(players)
    for order in permutations(range(players)):
        for place, player in enumerate(order):
            values[player] += worth(order[: place + 1]) - worth(order[:place])
    return values / math.factorial(players)


def tangled(rows):
    rows = np.asarray(rows, float)
    return np.tanh(rows @ np.linspace(-1, 1, rows.shape[1])) + rows[:, 0] * rows[:, 1] * (rows[:, 2] > 0)


def table(features, count, seed=0):
    rows = np.random.default_rng(seed).normal(size=(count, features))
    rows[:, ::3] = rows[:, ::3] > 0  # values that the background shares with the explained row
    return rows


def of_rows(model, rows, background, **options):
    return shap(model, rows, xai.TabularMasker(background), task="regression", **options)


def test_the_frog_equals_brute_force_on_the_scale_of_its_probabilities():
    found = shap(Frog(), torch.ones(1, 3, 4, 4), xai.ImageMasker(QUARTERS, 0))
    expected = brute_force(lambda kept: FROG[sum(8 >> part for part in kept)], 4)
    assert found.weights[0].numpy() == pytest.approx(expected) and not found.errors.any()
    assert (found.base.item(), found.score.item()) == pytest.approx((FROG[0], FROG[-1]))
    assert found.values.sum().item() == pytest.approx(FROG[-1] - FROG[0])


@pytest.mark.parametrize("features", [1, 2, 3, 9])
def test_few_features_equal_the_shap_package(features):
    rows, model = table(features, 33), lambda x: tangled(np.pad(x, ((0, 0), (0, 2)), constant_values=1))
    found, expected = of_rows(model, rows[:3], rows[3:]), peer.ExactExplainer(model, rows[3:])(rows[:3])
    assert found.weights.numpy() == pytest.approx(expected.values, abs=1e-6) and not found.errors.any()
    assert found.base.numpy() == pytest.approx(expected.base_values)


@pytest.mark.parametrize(("background", "masks"), [(1, 300), (20, 100), (600, 40)])
def test_sampled_values_add_up_and_their_errors_are_honest(background, masks):
    rows = table(13, background + 1)
    exact = of_rows(tangled, rows[:1], rows[1:], num_samples=50_000)
    runs = [of_rows(tangled, rows[:1], rows[1:], num_samples=masks, seed=seed) for seed in range(12)]
    values, errors = (torch.cat([getattr(one, name) for one in runs]) for name in ("weights", "errors"))
    assert values.sum(1).numpy() == pytest.approx(tangled(rows[:1])[0] - tangled(rows[1:]).mean(), abs=1e-6)
    assert not exact.errors.any() and 0.6 < (values - exact.weights).norm() / errors.norm() < 1.3
    assert (values.mean(0) - exact.weights).norm() < 0.7 * (values[0] - exact.weights).norm()


def test_a_linear_model_of_many_features_is_exact_and_equal_values_cost_nothing():
    rows, weights = table(90, 51), np.arange(90.0)
    found = of_rows(lambda x: x @ weights, rows[:1], rows[1:])
    assert found.weights[0].numpy() == pytest.approx(weights * (rows[0] - rows[1:].mean(0)), abs=1e-4)
    rows[:, 3:] = 1
    assert not of_rows(spy := Spy(tangled), rows[:1], rows[1:]).errors.any() and spy.queries < 8 * 51


def test_a_rare_value_in_a_large_background_is_not_missed():
    rows = np.random.default_rng(0).normal(size=(2000, 30))
    rows[:, 1] = np.arange(2000) < 10
    for seed in range(4):
        found = of_rows(lambda x: x[:, 0] + 100 * x[:, 1], rows[100:101], rows, seed=seed)
        assert found.weights[0, :3].tolist() == pytest.approx(
            [rows[100, 0] - rows[:, 0].mean(), -0.5, 0], abs=0.05
        )


def test_further_terms_beat_the_packages_regression_at_equal_cost():
    rows = table(14, 2, 1) + np.array([[0], [0.1]])
    exact = of_rows(tangled, rows[:1], rows[1:], num_samples=2**14).weights[0].numpy()
    np.random.seed(0)
    kernel = peer.KernelExplainer(tangled, rows[1:])
    theirs = [kernel.shap_values(rows[0], nsamples=600, l1_reg=False) - exact for _ in range(5)]
    ours = [
        of_rows(tangled, rows[:1], rows[1:], num_samples=600, seed=s).weights[0].numpy() - exact
        for s in range(5)
    ]
    assert np.square(ours).sum() < np.square(theirs).sum() / 2


def test_a_data_frame_with_categories_and_gaps_and_one_hot_groups():
    frame = pd.DataFrame({"job": pd.Categorical(["a|b", "cook"] * 4), "age": [np.nan, *range(7)]})
    found = of_rows(lambda x: (3.0 * (x["job"] == "a|b") + x["age"].isna()).to_numpy(), frame[:2], frame)
    assert found.weights.tolist() == [[1.5, 0.875], [-1.5, -0.125]]
    assert found.importance() == {"job": 1.5, "age": 0.5} and found.beeswarm().width == 700
    rows = np.array([[1.0, 5, 0], [0, 5, 1], [0, 8, 1]])
    masker = xai.TabularMasker(rows, one_hot={"kind": [0, 2]})
    found = shap(lambda x: x @ [3.0, 1, 0], rows[:1], masker, task="regression")
    assert found.importance() == pytest.approx({"kind": 2, "x1": 1})


@pytest.mark.parametrize("fill", ["mean", "others"])
def test_images_add_up_to_the_logit_whatever_the_batch(fill):
    net, pixels = network().eval(), images(6)[0]
    masker = xai.ImageMasker("grid", fill, count=16, background=pixels[3:])
    found = shap(net, pixels[:2], masker, 1, num_samples=300)
    assert torch.allclose(found.values.sum((1, 2)) + found.base, net(pixels[:2])[:, 1], atol=1e-4)
    alone = shap(net, pixels[1:2], masker, 1, num_samples=300, batch_size=7)
    assert torch.allclose(alone.weights[0], found.weights[1], atol=1e-4) and found.errors.all()


def test_texts_of_any_length_and_token_ids():
    words, model = tokenizer(), bert()
    texts = ["the movie was not bad", "", "good"]
    found = shap(model, texts, xai.TextMasker(words, "mask"), 0)
    logits = model(**words(texts, padding=True, return_tensors="pt")).logits[:, 0]
    assert torch.allclose(found.weights.sum(1) + found.base, logits, atol=1e-4)
    ids = words(texts[:1], return_tensors="pt").input_ids
    assert torch.allclose(
        shap(model, ids, xai.TextMasker(words, "mask"), 0).weights, found.weights[:1], atol=1e-4
    )


def test_a_model_without_a_score_for_hidden_parts_is_refused():
    with pytest.raises(ValueError, match="Choose another `fill`"):
        shap(lambda texts: torch.tensor([float(len(text.split())) or math.nan for text in texts]), ["a b"])


def test_a_model_outside_torch_keeps_its_threads():
    before, seen = torch.get_num_threads(), set()
    of_rows(lambda x: seen.add(torch.get_num_threads()) or tangled(x), table(4, 1), table(4, 9))
    assert seen == {before} == {torch.get_num_threads()}


@pytest.mark.parametrize("samples", ["probes", "all"])
def test_the_callback_follows_each_features_mean_absolute_value(samples):
    rows, linear = torch.tensor(table(3, 40), dtype=torch.float32), nn.Linear(3, 2)
    masker = xai.TabularMasker(rows, ["a/b", "$x$", "c"])
    data = DataLoader(TensorDataset(rows, torch.arange(40) % 2), 16)
    report = evaluate(
        linear, data, xai.Recorder(probes=[0, 1, 2]), xai.SHAP(masker, samples=samples, target=1)
    )
    expected = (linear.weight[1] * (rows - rows.mean(0)))[: 40 if samples == "all" else 3].abs().mean(0)
    found = [report.scalars[f"shap/val/importance/{name}"] for name in ("a%2Fb", "$x$", "c")]
    assert found == pytest.approx(expected.tolist(), abs=1e-5)
    swarm = report.figures["shap/val/beeswarm"]
    values, _, levels = np.array(swarm.points[swarm.features.index("c")]).T
    assert (np.diff(values[levels.argsort()]) * linear.weight[1, 2].item() >= 0).all()


def test_the_callback_has_drift():
    fitted = fit(xai.Recorder(probes=2), xai.SHAP(xai.ImageMasker("grid", 0, count=4)))
    assert 0 < passes(fitted)[-1].scalars["shap/val/drift"] < 1
