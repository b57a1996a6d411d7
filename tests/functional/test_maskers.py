"""Each masker alone, and with occlusion and saliency."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
import skimage
import tokenizers
import torch
import transformers
from captum.attr import LayerGradientXActivation
from kit import QUARTERS, Spy, bert, sentiment, tokenizer
from sklearn.datasets import load_digits

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.maskers.text.tokens import token_ends


def built(masker, inputs, *masks):
    (parts,) = masker.split(inputs)
    return parts.build(parts.draw(np.array(masks, bool), np.random.default_rng(0)))


@pytest.mark.parametrize("method", ["slic", "quickshift", "grid"])
def test_small_grey_and_large_colour_images_get_useful_parts(method):
    digit = skimage.transform.resize(load_digits().images[3], (28, 28))
    noise = np.random.default_rng(0).random((3, 32, 32))
    for image in (digit, skimage.data.chelsea()[::9, ::14], skimage.data.chelsea()[:224, :224], noise):
        if image is not noise or method != "quickshift":
            sizes = xai.ImageMasker(method).split(image[None])[0].segments.flatten().bincount()
            assert 5 <= len(sizes) <= 100 and sizes.max() < 0.6 * sizes.sum()


def test_image_fills():
    image, others, hidden = torch.rand(1, 3, 4, 4), torch.rand(5, 3, 4, 4), [1, 0, 1, 1]
    means = image[..., :2, 2:].mean((2, 3), keepdim=True)
    for fill, expected in [(0.5, 0.5), ((0, 1, 2), torch.arange(3.0).view(3, 1, 1)), ("mean", means)]:
        found = built(xai.ImageMasker(10 * QUARTERS + 3, fill), image, hidden)
        torch.testing.assert_close(found, torch.where(QUARTERS == 1, expected, image))
    borrowed = built(xai.ImageMasker(QUARTERS, "others", background=others), image, *[hidden] * 50)
    assert set(borrowed[:, 0, 0, 3].tolist()) == set(others[:, 0, 0, 3].tolist())


def test_a_photograph_keeps_its_layout_and_type():
    photograph = skimage.data.chelsea()[None, :8, :8]
    (found,) = built(xai.ImageMasker(np.arange(64).reshape(8, 8) // 32), photograph, [1, 0])
    assert found.dtype == np.uint8 and (found[:4] == photograph[0, :4]).all()
    assert (found[4:] == photograph[0, 4:].mean((0, 1)).round()).all()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Phim này không hay, không!", ["Phim", "này", "không", "hay"]),
        (decomposed := unicodedata.normalize("NFD", "Tiếng Việt rất đẹp"), decomposed.split()),
        ("यह फ़िल्म अच्छी है।", ["यह", "फ़िल्म", "अच्छी", "है"]),
        ("don't <b>go</b> 👍", ["don't", "b", "go", "👍"]),
        ("电影OK很好", ["电", "影", "OK", "很", "好"]),
    ],
)
def test_words_stay_whole(text, words):
    assert xai.TextMasker().split([text])[0].names == words
    assert built(xai.TextMasker(), [text], [1] * len(words)) == [text]


@pytest.mark.parametrize(
    ("masker", "mask", "expected"),
    [
        (xai.TextMasker(), [0, 1], ",  good."),
        (xai.TextMasker(fill="unknown", repeats="apart"), [1, 0, 1], "so, UNK good."),
        (
            xai.TextMasker(fill=lambda words, kept, generator: [w.upper() for w in words]),
            [1, 0],
            "so, so GOOD.",
        ),
        (xai.TextMasker(words=lambda text: ["so, so", "good"]), [0, 1], " good."),
    ],
)
def test_text_fills(masker, mask, expected):
    assert built(masker, pd.Series(["so, so good."]), mask) == [expected]


@pytest.mark.parametrize(
    ("fill", "expected"),
    [
        ("delete", "[CLS] a , book . [SEP] [PAD] [PAD] [PAD] [PAD]"),
        ("mask", "[CLS] a , [MASK] [MASK] [MASK] book . [SEP] [PAD]"),
        (lambda words, kept, generator: ["not bad"] * 3, "[CLS] a , not bad book . [SEP] [PAD] [PAD]"),
    ],
)
def test_token_ids_are_hidden_by_whole_words(fill, expected):
    words = tokenizer()
    ids = words(["A, unwatchable book."], padding="max_length", max_length=10, return_tensors="pt").input_ids
    masker = xai.TextMasker(words, fill)
    assert masker.split(ids)[0].names == ["a", "unwatchable", "book"]
    assert words.convert_ids_to_tokens(built(masker, ids, [1, 0, 1])[0]) == expected.split()


def test_byte_level_tokens_and_a_pair_of_sentences():
    try:
        words = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    except OSError as error:
        pytest.skip(f"cannot download the tokenizer: {error}")
    masker, ids = xai.TextMasker(words), words("Tiếng Việt", "unwatchable", return_tensors="pt").input_ids
    assert masker.split(ids)[0].names == ["Tiếng", "Việt", "unwatchable"]
    assert words.decode(built(masker, ids, [0, 1, 0])[0], skip_special_tokens=True) == " Việt"
    ids = tokenizer()("the movie", "was good", return_tensors="pt").input_ids
    assert xai.TextMasker(tokenizer()).split(ids)[0].names == ["the", "movie", "was", "good"]


def test_a_hugging_face_model_gives_the_same_for_strings_and_padded_ids():
    model, words, texts = bert(), tokenizer(), ["not good", "the movie was unwatchable, not bad"]
    ids, masker = words(texts, padding=True, return_tensors="pt").input_ids, xai.TextMasker(words)
    for method in (F.lime, F.occlusion):
        found = method(model, ids, masker=masker, target=1).weights
        torch.testing.assert_close(
            found, method(model, texts, masker=masker, target=1).weights, atol=1e-4, rtol=0
        )
    whole, without_not = (
        model(**words(text, return_tensors="pt")).logits[0, 1] for text in ("not good", "good")
    )
    assert found[0, 0].item() == pytest.approx((whole - without_not).item(), abs=1e-4)


def test_saliency_of_tokens_equals_captum():
    model, ids = bert(), torch.randint(5, 19, (3, 3))
    layer = LayerGradientXActivation(
        lambda x: model(x).logits, model.get_input_embeddings(), multiply_by_inputs=False
    )
    torch.testing.assert_close(F.saliency(model, ids, 1).values, layer.attribute(ids, 1).abs().amax(2))


def test_occlusion_of_words_and_of_columns():
    found = F.occlusion(sentiment, ["a good book"], outputs="probabilities", score="probability")
    assert found.values[0].tolist() == pytest.approx([0, 0.97, 0])
    rows, weights = torch.randn(100, 3), torch.tensor([2.0, 0, -1])
    found = F.occlusion(lambda x: x @ weights, rows[:2], 1, masker=xai.TabularMasker(rows))
    torch.testing.assert_close(found.values, (rows[:2] - rows.mean(0)) * weights)


def test_awkward_columns_reach_the_model_with_their_own_values():
    random = np.random.default_rng(0)
    rare = random.random(400) < 0.1
    columns = [np.full(400, 5.0), rare * random.integers(1, 9, 400), 2.0 - rare, np.where(rare, np.nan, 1.5)]
    rows = np.column_stack([*columns, np.eye(3)[random.integers(3, size=400)]])
    names = ["constant", "gain", "mostly_two", "holes", "pet_cat", "pet_dog", "pet_fish"]
    masker, spy = xai.TabularMasker(rows, names, one_hot={"pet": names[4:]}), Spy(lambda x: x[:, 1] - x[:, 5])
    found = F.lime(spy, np.array([[5, 3, 1, np.nan, 0, 1, 0]]), masker, outputs="logits")
    assert found.parts[0].names == [
        "constant <= 5",
        "gain > 0",
        "mostly_two <= 1",
        "holes = (missing)",
        "pet = dog",
    ]
    asked = np.concatenate(spy.batches)
    assert all(
        np.array_equal(np.unique(a), np.unique(b), equal_nan=True)
        for a, b in zip(asked.T, rows.T, strict=True)
    )
    assert (
        (asked[:, 4:].sum(1) == 1).all()
        and found.weights[0, 0] == 0
        and found.weights[0, 4] < 0 < found.weights[0, 1]
    )


def test_rules_are_in_the_users_units_and_names():
    raw = np.column_stack([np.arange(400) % 40 + 18, np.arange(400) % 3])
    mean, std = raw.mean(0), raw.std(0)
    rows = torch.tensor((raw - mean) / std, dtype=torch.float32)
    masker = xai.TabularMasker(
        rows, ["age", "job"], {"job": ["cook", "clerk", "vet"]}, bins={"age": [37]}, normalize=(mean, std)
    )
    truth = (raw[:, 0] <= 37) & (raw[:, 1] == 1)
    model = lambda x: torch.where((x[:, 0] < 0) & (x[:, 1].abs() < 0.5), 1.0, -1.0)  # noqa: E731
    (anchor,) = F.anchors(model, rows[19:20], masker)
    assert anchor.conditions == ("age <= 37", "job = clerk") and (anchor.holds(rows) == truth).all()


def test_a_category_that_the_background_lacks():
    frame = pd.DataFrame({"city": ["Oslo", "Huế"] * 20, "size": range(40)})
    new = pd.DataFrame({"city": ["Lima", "Rome", "Oslo"], "size": [1, 1, 1]})
    (anchor,) = F.anchors(
        lambda x: np.where(x["city"] == "Lima", 1.0, -1.0),
        new[:1],
        xai.TabularMasker(frame),
        outputs="logits",
    )
    assert str(anchor) == "No anchor found." and anchor.precision == 0  # no real row is like it


def test_tokens_find_their_words_in_a_long_text():
    words = tokenizer()
    ids = torch.tensor(words("the unwatchable movie, " * 100 + "bad")["input_ids"])
    (parts,) = xai.TextMasker(words, "mask").split(ids[None])
    hidden = parts.build(parts.draw(np.array([[name != "unwatchable" for name in parts.names]]), None))[0]
    assert torch.equal(hidden != ids, torch.isin(ids, torch.tensor(words("unwatchable")["input_ids"][1:-1])))


@pytest.mark.parametrize("kind", ["BertWordPiece", "ByteLevelBPE", "SentencePieceBPE"])
@pytest.mark.parametrize("rare", [[], ["naïve", "猫", "🙂"]])
def test_tokens_end_where_the_text_decoded_so_far_does(kind, rare):
    words = ["a", "film", "unwatchable", "don't", ",", ".", " ", "\n", "re-run", "42"]
    tokenizer = getattr(tokenizers, f"{kind}Tokenizer")()
    tokenizer.train_from_iterator(words * 2, vocab_size=30, show_progress=False)
    decode, random = tokenizer.decoder.decode, np.random.default_rng(0)
    for count in (0, 1, 2, 10, 200):
        tokens = tokenizer.encode(" ".join(random.choice(words + rare, count))).tokens
        expected = [len(decode(tokens[: stop + 1]).rstrip()) for stop in range(len(tokens))]
        assert token_ends(tokens, decode) == expected
