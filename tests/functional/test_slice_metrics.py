import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint
from torchmetrics import classification as tm

from lightning_xai.functional import slice_metrics, worst_slice


def rows(*args, **options):
    return {row["slice"]: row for row in slice_metrics(*args, **options).to_pylist()}


def sample(seed, classes, count=150):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    predictions = np.where(random.random(count) < 0.6, labels, random.integers(classes, size=count))
    return predictions, labels, random.choice(list("abcde"), count, p=[0.5, 0.3, 0.15, 0.03, 0.02])


def same(value, expected):
    return value is None if np.isnan(expected) else value == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("grouped", [False, True])
def test_figures_equal_scikit_learn(seed, classes, grouped):
    predictions, labels, camera = sample(seed, classes)
    groups = np.arange(150) // 4 if grouped else None
    for name, row in rows(predictions, labels, {"camera": camera}, groups=groups).items():
        true, predicted = labels[camera == name[-1]], predictions[camera == name[-1]]
        assert (row["count"], row["accuracy"]) == (
            len(true),
            pytest.approx(sk.accuracy_score(true, predicted)),
        )
        average = "binary" if classes == 2 else "macro"
        overall = sk.precision_recall_fscore_support(true, predicted, average=average, zero_division=np.nan)
        assert all(map(same, (row["precision"], row["recall"], row["f1"]), overall))
        each = sk.precision_recall_fscore_support(true, predicted, zero_division=np.nan)
        for entry, *expected in zip(row["classes"], *each, strict=True):
            assert all(
                map(same, (entry["precision"], entry["recall"], entry["f1"], entry["count"]), expected)
            )
            assert entry["share"] == pytest.approx(expected[-1] / len(true))


def test_the_default_slices_are_the_classes():
    predictions, labels, _ = sample(0, 3)
    table = slice_metrics(predictions, labels, class_names=["cat", "dog", "cat"])
    assert table["slice"].to_pylist() == ["label=cat (0)", "label=dog", "label=cat (2)"]
    precision, recall, f1, count = sk.precision_recall_fscore_support(labels, predictions)
    for name, expected in {
        "precision": precision,
        "recall": recall,
        "accuracy": recall,
        "f1": f1,
        "count": count,
    }.items():
        assert table[name].to_pylist() == pytest.approx(expected)


def test_intervals_are_wilsons():
    predictions, labels, camera = sample(1, 2)
    for name, row in rows(predictions, labels, {"camera": camera}, confidence=0.9).items():
        right = (predictions == labels)[camera == name[-1]]
        expected = proportion_confint(right.sum(), len(right), 0.1, "wilson")
        assert (row["accuracy_low"], row["accuracy_high"]) == pytest.approx(expected)


def test_copies_of_a_frame_do_not_narrow_an_interval():
    predictions, labels, _ = sample(2, 3, 60)
    (once,) = rows(predictions, labels, {"all": [0] * 60}).values()
    repeated = predictions.repeat(100), labels.repeat(100), {"all": [0] * 6000}
    (naive,), (grouped,) = (
        rows(*repeated).values(),
        rows(*repeated, groups=np.arange(60).repeat(100)).values(),
    )
    assert grouped["groups"] == 60

    def widths(row):
        ends = [(row, name) for name in ("accuracy", "precision", "recall", "f1")]
        ends += [(row["classes"][0], name) for name in ("share", "precision", "recall", "f1")]
        return np.array([part[f"{name}_high"] - part[f"{name}_low"] for part, name in ends])

    assert (widths(naive) < widths(once) / 8).all()
    assert widths(grouped) == pytest.approx(widths(once), rel=0.15)


@pytest.mark.parametrize("grouped", [False, True])
def test_intervals_cover_the_truth(grouped):
    """Each of 600 slices is a trial. In truth accuracy and all three macro figures are 0.7."""
    random = np.random.default_rng(0)
    groups = np.arange(600 * 15).repeat(12)
    chance = random.beta(1.4, 0.6, 600 * 15)[groups] if grouped else 0.7
    labels = random.integers(3, size=len(groups))
    wrong = (labels + random.integers(1, 3, len(groups))) % 3
    predictions = np.where(random.random(len(groups)) < chance, labels, wrong)
    table = slice_metrics(predictions, labels, {"trial": groups // 15}, groups=groups if grouped else None)
    for name in ("accuracy", "precision", "recall", "f1"):
        covered = (np.array(table[f"{name}_low"]) <= 0.7) & (np.array(table[f"{name}_high"]) >= 0.7)
        assert 0.92 < covered.mean() < 0.99, name


def test_one_group_says_nothing():
    (row,) = rows([1, 1, 0, 1], [1, 1, 1, 1], {"all": [0] * 4}, groups=["v"] * 4).values()
    assert (row["accuracy_low"], row["accuracy"], row["accuracy_high"]) == (0, 0.75, 1)


def test_bins_crossings_and_missing_values():
    age, camera = np.float32([0.1, 0.2, 7, np.nan, 9]), ["a", None, "a", "a", "(missing)"]
    by = {"age": age, ("camera", "old"): (camera, age > 5)}
    table = slice_metrics([1, 0, 1, 1, 0], [1] * 5, by, bins={"age": [0.1, 7]})
    assert dict(zip(table["key"].to_pylist(), table["accuracy"].to_pylist(), strict=True)) == {
        "age=(-inf, 0.1]": 1,
        "age=(0.1, 7]": 0.5,
        "age=(7, inf]": 0,
        "age=(missing)": 1,
        "camera=%28missing)&old=True": 0,
        "camera=a&old=False": 1,
        "camera=a&old=True": 1,
        "camera=(missing)&old=False": 0,
    }


def test_measurements_get_quartiles():
    table = slice_metrics([0] * 100, [0] * 100, {"x": np.arange(100) + 0.25})
    assert table["count"].to_pylist() == [25] * 4


def test_a_small_slice_is_the_worst_only_beyond_doubt():
    table = slice_metrics([0] + [1] * 12 + [0] * 8, [1] * 21, {"site": ["rare"] + ["common"] * 20})
    assert table["small"].to_pylist() == [False, True]
    assert worst_slice(table)["slice"] == "site=common"
    assert worst_slice(table.slice(1)) is None


@pytest.mark.parametrize(
    "values",
    [
        np.array([1, 2, 1, 2]),
        torch.tensor([[1.0], [2.0], [1.0], [2.0]]),
        torch.tensor([1, 2, 1, 2], dtype=torch.bfloat16),
        ["1", "2", "1", "2"],
        [1, "2", np.int64(1), torch.tensor(2)],
        pd.Series([1, 2, 1, 2], index=[9, 8, 7, 6], dtype="category"),
        pd.Series([1, 2, 1, 2], dtype="Int64"),
    ],
)
def test_any_container_gives_the_same_slices(values):
    found = rows(["cat", "dog", "cat", "cat"], pd.Series(["cat", "dog", "cat", "dog"]), {"x": values})
    assert {name: row["accuracy"] for name, row in found.items()} == {"x=1": 1, "x=2": 0.5}


def test_any_torchmetrics_metric_and_undefined_is_not_zero():
    random = np.random.default_rng(0)
    labels, site = np.r_[random.integers(2, size=80), np.ones(20, int)], ["mixed"] * 80 + ["positive"] * 20
    scores = np.r_[(0.3 * labels[:80] + 0.7 * random.random(80)), np.full(20, 0.1)]
    metrics = {
        "auroc": tm.BinaryAUROC(),
        "ppv": tm.BinaryPrecision(),
        "tnr": tm.BinarySpecificity(),
        "tpr": tm.BinaryRecall(),
    }
    found = rows(scores > 0.5, labels, {"site": site}, metrics=metrics, probabilities=scores, resamples=50)
    mixed, positive = found.values()
    assert mixed["auroc"] == pytest.approx(sk.roc_auc_score(labels[:80], scores[:80]))
    assert 0.05 < mixed["auroc"] - mixed["auroc_low"] < 0.2
    assert [positive[name] for name in ("auroc", "ppv", "precision", "tnr", "tpr")] == [None] * 4 + [0]
    assert metrics["auroc"].update_count == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": {"x": [1, 2]}}, "a value for each of the 3 samples"),
        ({"by": {"age": [1, 2, 3]}, "bins": {"ag": 2}}, "Did you mean 'age'"),
        ({"by": {"x": [1, 2, 3]}, "bins": {"x": [2, 1]}}, "increasing edges"),
        ({"by": {"x": ["a", "b", "c"]}, "bins": {"x": 2}}, "must hold numbers"),
        ({"class_names": ["only"]}, "give each a name"),
        ({"metrics": [tm.BinaryAUROC()], "probabilities": [-2.0, 1, 3]}, "Apply a softmax"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        slice_metrics([0, 1, 1], [0, 1, 0], **options)
