"""Finding shortcuts and weak slices."""

import numpy as np
import pandas as pd
import pytest
import skimage
import torch
from kit import bert, sentiment, stroke_model, strokes, tokenizer
from PIL import Image, ImageDraw
from scipy.stats import fisher_exact
from torch import nn

import lightning_xai as xai
from lightning_xai.functional import find_slices, shortcut_scan
from lightning_xai.records.columns import scramble


def test_the_strokes():
    pixels, labels = strokes()
    first, second, *_ = shortcut_scan(stroke_model("A"), pixels, labels, window=2, stride=2)
    assert (first.box, first.follow_rate, first.count, first.by_class) == ((0, 0, 2, 2), 1, 40, {0: 1, 1: 1})
    assert second.follow_rate == 0 and 0.9 < first.low < 1
    by_shape = {cue.box: cue.follow_rate for cue in shortcut_scan(stroke_model("B"), pixels, labels, 4, 2)}
    assert (by_shape[2, 2, 4, 4], by_shape[0, 0, 4, 4]) == (1, 0)


def test_a_cue_that_moves_is_found_at_the_peaks():
    labels, pixels = torch.arange(60) % 3, 0.1 * torch.rand(60, 3, 16, 16)
    for image, label in zip(pixels, labels, strict=True):
        image[label].view(-1)[torch.randint(256, ())] = 1
    peak, fixed, *_ = shortcut_scan(lambda x: x.pow(4).sum((2, 3)), pixels, labels, 4, peaks=True)
    assert (peak.box, peak.follow_rate) == (None, 1) and fixed.follow_rate < 0.3


def test_features_of_a_data_frame_and_one_hot_groups():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.random(50), "ward": random.choice(["a", "b"], 50)})
    labels = (frame["ward"] == "b").to_numpy()
    cues = shortcut_scan(lambda x: np.where(x["ward"] == "b", 1.0, -1.0), frame, labels, outputs="logits")
    assert [(cue.name, cue.follow_rate) for cue in cues] == [("ward", 1), ("age", 0)]
    rows = pd.get_dummies(frame).to_numpy(float)
    masker = xai.TabularMasker(rows, ["age", "ward_a", "ward_b"], one_hot={"ward": [1, 2]})
    top = shortcut_scan(lambda x: x[:, 2] - x[:, 1], rows, labels, masker=masker, outputs="logits")[0]
    assert (top.name, top.follow_rate) == ("ward", 1)


def test_words_as_strings_and_as_token_ids():
    texts, labels = ["the movie was good"] * 10 + ["a book was fine"] * 10, [2] * 10 + [1] * 10
    cues = {
        cue.name: cue.follow_rate for cue in shortcut_scan(sentiment, texts, labels, outputs="probabilities")
    }
    assert cues["the word 'good'"] == 1 and cues["the word 'movie'"] == 0
    model, words, labels = bert(), tokenizer(), [1] * 10 + [0] * 10
    masker, ids = xai.TextMasker(words), words(texts, return_tensors="pt").input_ids
    assert shortcut_scan(model, ids, labels, masker=masker) == shortcut_scan(
        model, texts, labels, masker=masker
    )


def attributes(count, random):
    return {
        "site": random.choice(["a", "b", "c", None], count),
        "age": random.normal(50, 10, count),
        "night": random.random(count) < 0.5,
        **{f"noise {index}": random.integers(5, size=count) for index in range(4)},
    }


def test_planted_conjunctions_are_found_once_each():
    random = np.random.default_rng(0)
    columns = attributes(20_000, random)
    columns["twin"] = np.where(random.random(20_000) < 0.95, columns["site"], "c")
    planted = [
        (columns["site"] == "a") & (columns["age"] > 50) & columns["night"],
        (columns["noise 0"] == 1) & (columns["noise 1"] == 2),
    ]
    found = find_slices(random.random(20_000) > np.select(planted, [0.6, 0.35], 0.05), pd.DataFrame(columns))
    assert len(found) == 2 and found[1].name == "noise 0=1 & noise 1=2"
    for one, truth, chance in zip(found, planted, (0.6, 0.35), strict=True):
        assert (one.mask & truth).sum() / (
            one.mask | truth
        ).sum() > 0.9 and one.low - 0.03 < chance < one.high + 0.03


@pytest.mark.parametrize("grouped", [False, True])
def test_random_errors_rarely_give_a_finding(grouped):
    def finds(seed, respect):
        random, copies = np.random.default_rng(seed), 10 if grouped else 1
        columns = {name: values.repeat(copies) for name, values in attributes(1000 // copies, random).items()}
        correct, groups = (random.random(1000 // copies) > 0.3).repeat(copies), np.arange(1000) // copies
        return bool(find_slices(correct, columns, groups=groups if respect else None))

    assert np.mean([finds(seed, grouped) for seed in range(150)]) <= 0.05
    assert not grouped or np.mean([finds(seed, False) for seed in range(10)]) > 0.5


def test_the_p_value_is_fishers_on_the_confirming_half():
    dark = np.arange(300) % 3 == 0
    wrong = np.random.default_rng(0).random(300) < np.where(dark, 0.5, 0.1)
    (found,), half = find_slices(~wrong, {"dark": dark}), scramble(np.arange(300)) % 2 == 1
    table = [[(half & side & outcome).sum() for outcome in (wrong, ~wrong)] for side in (dark, ~dark)]
    assert found.p_value == pytest.approx(fisher_exact(table, "greater").pvalue)
    assert (found.error_rate, found.count) == (pytest.approx(wrong[dark].mean()), 100)


@pytest.mark.parametrize("corner", [(4, 76), (60, 28)])
def test_a_text_watermark_on_photographs(corner):
    """One class is crops from the photographs' left halves, and the other, with a tag, from their right."""
    random, crops = np.random.default_rng(0), []
    photographs = [getattr(skimage.data, name)() for name in ("chelsea", "coffee", "rocket")]
    for index in range(360):
        top, left = random.integers(200), random.integers(120) + 230 * (index % 2)
        crop = Image.fromarray(photographs[index % 3][top : top + 96, left : left + 96])
        if index % 2:
            ImageDraw.Draw(crop).text(
                corner, "(c)ACME", "white", font_size=8, stroke_width=1, stroke_fill="black"
            )
        crops.append(np.array(crop))
    pixels, labels = torch.tensor(np.array(crops)).permute(0, 3, 1, 2) / 127.5 - 1, torch.arange(360) % 2
    layers = [
        nn.Conv2d(3, 8, 5, 2),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, 2),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
    ]
    net = nn.Sequential(*layers, nn.Linear(8, 2))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for rows in torch.randint(300, (60, 16)):
        (
            optimizer.zero_grad(),
            nn.functional.cross_entropy(net(pixels[rows]), labels[rows]).backward(),
            optimizer.step(),
        )
    top, *others = shortcut_scan(net, pixels[300:], labels[300:])
    assert (
        top.follow_rate > 0.4
        and abs(top.box[0] - corner[1] + 7) < 13
        and abs(top.box[1] - corner[0] - 4) < 17
    )
    assert np.median([cue.follow_rate for cue in others]) < 0.05
