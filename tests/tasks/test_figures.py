"""The figures of each task equal those of scikit-learn, torchmetrics and pycocotools, and intervals cover."""

import numpy as np
import pytest
import torch
import torchmetrics.functional.classification as TM
from kit import evaluate
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import stats
from sklearn import metrics
from torch import nn

import lightning_xai as xai
from lightning_xai import functional as F
from lightning_xai.records.results.tasks import results_from
from lightning_xai.tasks.detection.boxes import detections
from lightning_xai.tasks.detection.task import Detection


def results(predictions, labels, task):
    return results_from(task, F.predictions(predictions, labels, task=task).columns())


@pytest.mark.parametrize("shape", [(), (1,), (3,), (4, 2), (1, 9, 10)])
def test_regression(shape):
    random = np.random.default_rng(0)
    labels = 1e4 + random.normal(size=(60, *shape)) * np.arange(1, 1 + np.prod(shape)).reshape(shape) ** 0.5
    predictions, site = labels + random.normal(0.2, 0.7, labels.shape), random.integers(3, size=60)
    table = F.slice_metrics(predictions, labels, {"site": site}, task="regression")
    for value, row in enumerate(table.to_pylist()):
        true, found = (
            one[site == value].reshape(-1, 1 if len(shape) == 3 else int(np.prod(shape)))
            for one in (labels, predictions)
        )
        expected = {
            "mae": metrics.mean_absolute_error(true, found),
            "rmse": metrics.mean_squared_error(true, found) ** 0.5,
            "r2": metrics.r2_score(true, found),
            "bias": (found - true).mean(),
            "spread": (found - true).std(),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert F.worst_slice(table)["mae"] == max(table["mae"].to_pylist())


def test_the_paired_test_of_real_values_is_the_t_test():
    labels, first, second = np.random.default_rng(0).normal(size=(3, 300))
    a, b = results(first, labels, "regression"), results(1.2 * second, labels, "regression")
    assert a.pair(b, np.arange(300)).p_value == pytest.approx(
        stats.ttest_rel(abs(first - labels), abs(1.2 * second - labels)).pvalue
    )


def test_a_prediction_of_nan_leaves_no_figure_to_pass_a_gate():
    rows, labels = torch.randn(40, 1), torch.randn(40)
    rows[3] = torch.nan
    callbacks = xai.Recorder(task="regression"), xai.SliceMetrics()
    scalars = evaluate(nn.Linear(1, 1), [(rows, labels)], *callbacks).scalars
    assert np.isnan(
        [scalars[f"{name}"] for name in ("recorder/val/mae", "recorder/val/r2", "slices/val/worst_mae")]
    ).all()
    assert scalars["recorder/val/nan_rate"] == 1 / 40


@pytest.mark.parametrize("shape", [(30,), (9, 11), (4, 5, 6)])
def test_segmentation(shape):
    labels, site = torch.randint(4, (20, *shape)), np.arange(20) % 2
    predictions = labels.where(torch.rand(labels.shape) < 0.6, torch.randint(5, labels.shape))
    labels[torch.rand(labels.shape) < 0.1] = -100
    table = F.slice_metrics(
        predictions, labels, {"site": site}, task="segmentation", class_names=list("abcdef")
    )
    for value, row in enumerate(table.to_pylist()):
        pair = predictions[site == value], labels[site == value]
        expected = {
            "miou": TM.multiclass_jaccard_index(*pair, 6, ignore_index=-100),
            "dice": TM.multiclass_f1_score(*pair, 6, ignore_index=-100),
            "pixel_accuracy": TM.multiclass_accuracy(*pair, 6, "micro", ignore_index=-100),
        }
        assert {name: row[name] for name in expected} == pytest.approx(
            {n: float(v) for n, v in expected.items()}
        )


def test_borders_objects_and_confusions():
    labels = torch.zeros(6, 40, 40, dtype=torch.long)
    labels[:, 5:25, 5:25], labels[:, 30:33, 30:33] = 1, 2
    predicted = labels.clone()
    predicted[:, 5, 5:25], predicted[:3, 30:33, 30:33] = 0, 1
    report = results(
        nn.functional.one_hot(predicted).movedim(-1, 1).float(), labels, "segmentation"
    ).describe("abc")
    assert report.scalars["small_object_recall"] == 0.5 and report.scalars["large_object_recall"] == 1
    assert report.scalars["inside_error_rate"] == pytest.approx(3 / (6 * (1600 - (22**2 - 18**2) - 24)))
    assert report.tables["confusions"].rows.to_pylist() == [
        {"true": "b", "predicted": "a", "count": 120, "share_of_the_class": 0.05},
        {"true": "c", "predicted": "b", "count": 27, "share_of_the_class": 0.5},
    ]


def crowded(seed, count=25):
    """Return detections with ties, duplicates, crowds, empty images and over 100 of a class."""
    random, found, true = np.random.default_rng(seed), [], []
    for index in range(count):
        corners = random.uniform(0, 150, (random.integers(6), 2))
        boxes, classes = (
            np.hstack([corners, corners + random.uniform(8, 120, corners.shape)]),
            random.integers(4, size=len(corners)),
        )
        true.append({"boxes": boxes, "labels": classes, "iscrowd": random.random(len(boxes)) < 0.15})
        picks = (
            random.integers(len(boxes), size=400 if index == 3 else random.integers(9)) if len(boxes) else []
        )
        own = np.vstack([boxes[picks] + random.normal(0, 3, (len(picks), 4)), [10, 10, 60, 60]])
        own[:, 2:] = np.maximum(own[:, 2:], own[:, :2] + 1)
        named = np.where(
            random.random(len(own)) < 0.8, np.append(classes[picks], 0), random.integers(5, size=len(own))
        )
        found.append({"boxes": own, "labels": named, "scores": random.random(len(own)).round(1)})
    return [
        [{name: torch.tensor(values) for name, values in one.items()} for one in side]
        for side in (found, true)
    ]


def by_pycocotools(found, true):
    def listed(images):
        return [
            {
                "image_id": image,
                "category_id": int(own["labels"][n]),
                "bbox": [x, y, right - x, low - y],
                "area": (right - x) * (low - y),
            }
            | ({"score": float(own["scores"][n])} if "scores" in own else {"iscrowd": int(own["iscrowd"][n])})
            for image, own in enumerate(images)
            for n, (x, y, right, low) in enumerate(own["boxes"].tolist())
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(true))],
        "categories": [{"id": label} for label in range(5)],
        "annotations": [one | {"id": number} for number, one in enumerate(listed(true), 1)],
    }
    truth.createIndex()
    judge = COCOeval(truth, truth.loadRes(listed(found)), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    return {"map": judge.stats[0], "map_50": judge.stats[1]}


@pytest.mark.parametrize("seed", range(8))
def test_detection(seed):
    (found, true), site = crowded(seed), np.arange(25) % 2
    table = F.slice_metrics(found, true, {"all": [1] * 25, "site": site}, task="detection")
    for rows, row in zip(
        (np.arange(25), np.flatnonzero(site == 0), np.flatnonzero(site)), table.to_pylist(), strict=True
    ):
        expected = by_pycocotools([found[n] for n in rows], [true[n] for n in rows])
        assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_leaving_an_image_out_equals_matching_without_it():
    found, true = crowded(0)
    each = results(found, true, "detection").without(np.arange(25), np.arange(25), 25)["map"]
    for index in (0, 3, 24):
        rest = ([one for n, one in enumerate(side) if n != index] for side in (found, true))
        assert each[index] == pytest.approx(by_pycocotools(*rest)["map"])


def test_each_kind_of_error_and_its_cost():
    true = [
        {
            "boxes": torch.tensor([[0, 0, 10, 10.0]]) + 20 * torch.arange(5)[:, None],
            "labels": torch.tensor([0, 0, 0, 0, 1]),
        }
    ]
    boxes = {
        "background": [200, 200, 210, 210], "found": [0, 0, 10, 10], "duplicate": [0, 0, 10, 9],
        "localisation": [20, 20, 30, 24], "class": [80, 80, 90, 90], "both": [80, 80, 90, 83],
    }  # fmt: skip
    found = [
        {
            "boxes": torch.tensor(list(boxes.values())),
            "labels": torch.zeros(6),
            "scores": torch.linspace(0.9, 0.6, 6),
        }
    ]
    columns = Detection().columns(detections(found, true), Detection().labels(true, 1, "labels")).columns()
    assert columns["boxes/match"].to_pylist() == [[4, 0, 3, 1, 2, 5]]
    scalars = results_from("detection", columns).describe(["a", "b"]).scalars
    # Class 0 has one of four objects, at a precision of 1/2. Class 1 has none of one.
    assert scalars["map_50"] == pytest.approx(26 / 101 / 2 / 2)
    gains = {
        "background": 13 / 101,
        "localisation": 12.5 / 101,
        "class": 1,
        "missed": 12.5 / 101,
        "duplicate": 0,
        "both": 0,
    }
    assert {name: 2 * scalars[f"error={name}/cost"] for name in gains} == pytest.approx(gains)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("task", ["regression", "segmentation"])
def test_intervals_cover_over_samples_and_groups_and_not_pixels(task, grouped):
    random, slices, size = np.random.default_rng(0), 300, 40
    groups = np.arange(slices * size) // (4 if grouped else 1)
    levels = random.exponential(size=groups.max() + 1)[groups]
    labels = random.integers(2, size=(len(groups), 50))
    predictions = (
        labels + levels[:, None]
        if task == "regression"
        else labels ^ (random.random(labels.shape) < levels[:, None] / 6)
    )
    by = {"all": groups * 0, "part": np.arange(len(groups)) // size}
    whole, *parts = F.slice_metrics(
        predictions, labels, by, groups=groups if grouped else None, task=task
    ).to_pylist()
    name = "mae" if task == "regression" else "miou"
    assert 0.9 < np.mean([row[f"{name}_low"] <= whole[name] <= row[f"{name}_high"] for row in parts]) < 0.99


def test_many_labels_share_one_stage_and_one_table():
    net, rows = nn.Linear(8, 30), torch.randn(200, 8)
    labels = (net(rows) + 0.3 * torch.randn(200, 30) > 0.3).float()
    names = [f"label {number}" for number in range(30)]
    report = evaluate(
        net,
        [(rows, labels)],
        *xai.default_callbacks(multilabel=True, class_names=names, bounds=None),
        xai.FGSM(0.1),
    )
    expected = metrics.f1_score(labels, net(rows) > 0, average=None)
    assert list(report.ledgers) == ["val"] and report.scalars["recorder/val/f1"] == pytest.approx(
        expected.mean()
    )
    table = report.tables["recorder/val/by_label"].rows.to_pydict()
    assert dict(zip(table["label"], table["f1"], strict=True)) == pytest.approx(
        dict(zip(names, expected, strict=True))
    )
    assert report.scalars["fgsm/val/f1_drop"] > 0 and report.scalars["saliency/val/empty_rate"] == 0


def test_each_of_many_labels_is_a_slice_with_an_interval_of_its_own_size():
    labels = (torch.rand(300, 30) < 0.3).float()
    labels[:, 1:3], labels[:3, 1] = 0, 1
    logits, names = 10 * labels - 5, [f"l{number}" for number in range(30)]
    logits[:, 0], logits[:, 2] = -5, 5
    recorder = xai.Recorder(multilabel=True, class_names=names)
    report = evaluate(nn.PReLU(init=1.0), [(logits, labels)], recorder, xai.SliceMetrics())
    assert report.scalars["slices/val/label=l0/f1"] == report.scalars["slices/val/worst_f1"] == 0
    rare = next(
        row for row in report.tables["recorder/val/by_label"].rows.to_pylist() if row["label"] == "l1"
    )
    assert rare["recall"] == 1 and rare["recall_low"] < 0.44  # Wilson's, for 3 of 3
    assert report.findings["recorder/val/alarm/worst"].startswith("The lowest F1: l0 (0.0%), l2 (0.0%)")
