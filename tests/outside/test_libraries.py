"""Unedited modules for molecules, forecasts, tree crowns and anomalies give their own metric, verified.

These libraries have an environment of their own: see `run`.
"""

import inspect
import random
import re
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import pytorch_forecasting as forecasting
import torch
from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.metrics import AnomalibMetric, Evaluator
from anomalib.models import Padim
from chemprop import data as chem_data
from chemprop import models as chem_models
from chemprop import nn as chem_nn
from deepforest.main import deepforest
from kit import QUIET
from PIL import Image
from torch import nn
from torchmetrics.classification import BinaryAccuracy
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.transforms.functional import to_pil_image, to_tensor
from worlds import scenes

import lightning_xai as xai

BRIEF = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, **QUIET}


def seeded(fit, callbacks):
    random.seed(0)
    torch.manual_seed(0)
    return fit(callbacks)


def logged_alone(fit):
    """Return what the module logs without our callbacks. `fit` takes callbacks and returns its Trainer."""
    return {name: float(value) for name, value in seeded(fit, []).callback_metrics.items()}


def watched(fit, alone):
    """Return our scalars. The module must log the same as it did alone."""
    trainer = seeded(fit, xai.default_callbacks(probes=2))
    logged = {name: float(trainer.callback_metrics[name]) for name in alone}
    assert logged == pytest.approx(alone, rel=1e-5, nan_ok=True)
    return xai.load_run(trainer.log_dir).last().scalars


def molecules(targets, missing):
    """Return chains of carbon with some end, and targets far from a mean of 0 and a spread of 1."""
    pairs = [(length, end) for length in range(1, 11) for end in ("", "O", "N", "Cl", "C(=O)O", "c1ccccc1")]
    values = np.array(
        [[100 + 14 * length + 9 * len(end), 0.3 * length - 40, len(end)] for length, end in pairs]
    )
    values = values[:, :targets]
    if missing:
        values[np.random.default_rng(0).random(values.shape) < 0.25] = np.nan
        values[3] = np.nan  # a validation molecule without any label
    return ["C" * length + end for length, end in pairs], values


@pytest.mark.parametrize("missing", [False, True], ids=["complete", "missing"])
@pytest.mark.parametrize("targets", [1, 3], ids=["single", "multi"])
def test_chemprop(targets, missing):
    smiles, values = molecules(targets, missing)
    held_out = np.arange(len(smiles)) % 3 == 0

    def fit(callbacks):
        train, val = (
            chem_data.MoleculeDataset(
                [chem_data.MoleculeDatapoint.from_smi(smiles[n], values[n]) for n in np.flatnonzero(rows)]
            )
            for rows in (~held_out, held_out)
        )
        scaler = train.normalize_targets()
        val.normalize_targets(scaler)
        unscale = chem_nn.UnscaleTransform.from_standard_scaler(scaler)
        module = chem_models.MPNN(
            chem_nn.BondMessagePassing(d_h=16),
            chem_nn.MeanAggregation(),
            chem_nn.RegressionFFN(targets, input_dim=16, hidden_dim=16, output_transform=unscale),
            batch_norm=True,
            metrics=[chem_nn.metrics.RMSE(), chem_nn.metrics.MAE()],
        )
        trainer = L.Trainer(callbacks=callbacks, **BRIEF | {"max_epochs": 3})
        trainer.fit(
            module,
            chem_data.build_dataloader(train, 8, shuffle=False),
            chem_data.build_dataloader(val, 8, shuffle=False),
        )
        return trainer

    logged = logged_alone(fit)
    ours = watched(fit, logged)
    assert [ours["recorder/val/mae"], ours["recorder/val/rmse"]] == pytest.approx(
        [logged["val/mae"], logged["val/rmse"]], rel=1e-4
    )
    assert ours["recorder/val/count"] == np.isfinite(values[held_out]).any(1).sum()
    assert ours["recorder/val/verified"] == 1


def windows(**options):
    """Return windows of 8 steps and the next 4 over three shops' sales: for training, and for validation."""
    time, shop = np.tile(np.arange(40), 3), np.repeat(np.arange(3), 40)
    sales = 50 * (1 + shop) + 10 * np.sin(time / 2 + shop) + np.random.default_rng(0).normal(size=120)
    frame = pd.DataFrame({"time": time, "shop": shop.astype(str), "sales": sales})
    train = forecasting.TimeSeriesDataSet(
        frame[frame["time"] < 30],
        time_idx="time",
        target="sales",
        group_ids=["shop"],
        max_encoder_length=8,
        max_prediction_length=4,
        time_varying_unknown_reals=["sales"],
        **options,
    )
    return train, forecasting.TimeSeriesDataSet.from_dataset(
        train, frame, min_prediction_idx=30, stop_randomization=True
    )


def check_forecaster(make, train, val):
    def fit(callbacks):
        trainer = L.Trainer(callbacks=callbacks, **BRIEF)
        trainer.fit(make(), train.to_dataloader(True, 16), val.to_dataloader(False, 8))
        return trainer

    logged = logged_alone(fit)
    ours = watched(fit, logged)
    assert ours["recorder/val/mae"] == pytest.approx(logged["val_MAE"], rel=1e-4)
    assert ours["recorder/val/count"] == len(val) == 21
    assert ours["recorder/val/verified"] == 1


def test_temporal_fusion_transformer():
    train, val = windows(
        static_categoricals=["shop"],
        time_varying_known_reals=["time"],
        target_normalizer=forecasting.GroupNormalizer(groups=["shop"], transformation="softplus"),
        add_relative_time_idx=True,
        add_target_scales=True,
    )
    check_forecaster(
        lambda: forecasting.TemporalFusionTransformer.from_dataset(
            train,
            hidden_size=8,
            attention_head_size=1,
            hidden_continuous_size=4,
            loss=forecasting.QuantileLoss(),
        ),
        train,
        val,
    )


def test_nbeats():
    train, val = windows()
    check_forecaster(lambda: forecasting.NBeats.from_dataset(train, widths=[8, 16]), train, val)


def retinanet():
    """A small one of the kind that DeepForest would download."""
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    head = RetinaNetHead(8, 1, 1)
    for layer in head.classification_head.modules():
        if isinstance(layer, nn.Conv2d):  # so that scores differ from place to place
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return RetinaNet(
        backbone,
        1,
        min_size=64,
        max_size=64,
        anchor_generator=AnchorGenerator(((12,),), ((1.0,),)),
        head=head,
        nms_thresh=0.05,
        score_thresh=0.1,
        detections_per_img=6,
    )


def annotate_crowns(empty):
    """Write 8 images and their CSV file. Return the mAP at 0.5 that counts the empty images too."""
    pictures = [to_pil_image(image) for image in scenes(8, side=64)[0]]
    with torch.no_grad():  # an untrained model finds only what it has drawn itself
        found = retinanet().eval()([to_tensor(picture) for picture in pictures])
    rows, true = [], []
    for number, (picture, own) in enumerate(zip(pictures, found, strict=True)):
        picture.save(f"{number}.png")
        assert len(own["boxes"]) == 6
        boxes = [] if number in empty else [*own["boxes"][::2].round().tolist(), [20, 20, 60, 60]]
        rows += [[f"{number}.png", *box, "Tree"] for box in boxes or [[0, 0, 0, 0]]]
        true.append({"boxes": torch.tensor(boxes).view(-1, 4), "labels": torch.zeros(len(boxes)).long()})
    pd.DataFrame(rows, columns=["image_path", "xmin", "ymin", "xmax", "ymax", "label"]).to_csv(
        "crowns.csv", index=False
    )
    return float(MeanAveragePrecision()(found, true)["map_50"])


@pytest.mark.parametrize(
    "empty",
    [(), (1, 4), (2, 3, 5), (0, 1, 5)],
    ids=["no_empty_image", "empty_images", "empty_batch", "empty_first_batch"],
)
def test_deepforest(empty):
    of_all_images = annotate_crowns(empty)

    def fit(callbacks):
        module = deepforest(model=retinanet(), config_args={"num_classes": 1, "batch_size": 2})
        module.set_labels({"Tree": 0})
        for split in (module.config.train, module.config.validation):
            split.csv_file, split.root_dir = "crowns.csv", "."
        module.config.train.lr, module.config.validation.val_accuracy_interval = 0, 1
        # It keeps the sanity check's batches in the first epoch's metrics.
        module.create_trainer(callbacks=callbacks, max_epochs=2, **QUIET)
        module.trainer.fit(module)
        return module.trainer

    logged = logged_alone(fit)
    assert 0.2 < logged["map_50"] < 0.8
    # DeepForest keeps empty images from its mAP, so the boxes found in them cost nothing.
    assert (logged["map_50"] - of_all_images > 0.03) == bool(empty)
    ours = watched(fit, logged)
    assert ours["recorder/val/map_50"] == pytest.approx(logged["map_50"], abs=0.011)
    assert ours["recorder/val/count"] == 8 - len(empty)
    assert ours["recorder/val/verified"] == 1


def photograph_parts(masks):
    """Write grey parts, some with a stain that may be too faint to find. Return their data module."""
    noise = np.random.default_rng(0)
    for folder in ("train", "good", "stained", "masks"):
        Path("parts", folder).mkdir(parents=True, exist_ok=True)
    for folder, count in (("train", 16), ("good", 6), ("stained", 6)):
        for number in range(count):
            pixels, mask = noise.integers(100, 140, (32, 32, 3), np.uint8), np.zeros((32, 32), np.uint8)
            if folder == "stained":
                mask[4 + 2 * number : 14 + 2 * number, 8:18] = 255
                pixels[mask > 0] += 80 * (number % 2)
                Image.fromarray(mask).save(f"parts/masks/{number}.png")
            Image.fromarray(pixels).save(f"parts/{folder}/{number}.png")
    return Folder(
        "parts",
        "train",
        Path("parts").resolve(),
        abnormal_dir="stained",
        normal_test_dir="good",
        mask_dir="masks" if masks else None,
        train_batch_size=8,
        eval_batch_size=8,
        num_workers=0,
        val_split_mode="same_as_test",
    )


class Accuracy(AnomalibMetric, BinaryAccuracy):
    """As anomalib's documentation adopts a metric of torchmetrics."""


@pytest.mark.parametrize("masks", [False, True], ids=["labels", "masks"])
@pytest.mark.parametrize("stage", ["val", "test"])
def test_padim(stage, masks):
    """Its scores are distances. A callback picks their threshold after validation, and applies it in a test.

    We may refuse that. Otherwise we must judge as the test does, which has the same samples.
    """
    metrics = [Accuracy(["pred_label", "gt_label"], prefix="image_")]
    metrics += [Accuracy(["pred_mask", "gt_mask"], prefix="pixel_")] * masks
    random.seed(0)  # which features it keeps
    module = Padim(
        "resnet18.a1_in1k",
        ["layer1"],
        n_features=8,
        pre_processor=Padim.configure_pre_processor((32, 32)),
        evaluator=Evaluator(test_metrics=metrics),
        visualizer=False,
    )
    parts, alone = photograph_parts(masks), Engine(**QUIET)
    alone.fit(module, datamodule=parts)
    (logged,) = alone.test(module, datamodule=parts, verbose=False)
    assert 0.5 < logged["image_Accuracy"] < 1

    def evaluate(callbacks):  # not in a fit, where a refusal after the first training step is only a warning
        engine = Engine(callbacks, **QUIET)
        (engine.validate if stage == "val" else engine.test)(module, datamodule=parts, verbose=False)
        return xai.load_run(engine.trainer.log_dir).last().scalars

    try:
        evaluate([xai.Recorder()])  # the defaults may stand aside where a Recorder on its own raises
    except ValueError as error:
        arguments = "|".join(inspect.signature(xai.Recorder).parameters)
        assert re.search(rf"`({arguments})`|\b({arguments})=", str(error)), error
        return
    ours = evaluate(xai.default_callbacks(probes=2))
    if f"recorder/{stage}/pixel_accuracy" in ours:
        assert ours[f"recorder/{stage}/pixel_accuracy"] == pytest.approx(logged["pixel_Accuracy"])
    else:
        assert ours[f"recorder/{stage}/accuracy"] == pytest.approx(logged["image_Accuracy"])
    assert ours[f"recorder/{stage}/count"] == 12
    verified = ours[f"recorder/{stage}/verified"]
    assert verified == 1 if stage == "test" else verified != 0  # it logs nothing in validation
