"""Unedited modules for regression, segmentation and detection give their own metric under the defaults."""

import lightning as L
import pytest
import segmentation_models_pytorch as smp
import torch
import transformers
from kit import QUIET
from monai import data as monai_data
from monai import inferers, losses, metrics, transforms
from monai.networks.nets import UNet
from torch.utils.data import DataLoader, StackDataset
from torchgeo import trainers
from torchmetrics.detection import MeanAveragePrecision
from worlds import scenes

import lightning_xai as xai

IMAGES, MASKS, OBJECTS = scenes(12, side=64)
SAME = {"same": lambda pixels: pixels + 0}


def fit(module, batches, *others, epochs=1, **options):
    """Return what the module has logged, and our last pass. Asking the model again must give the same."""
    callbacks = [*xai.default_callbacks(probes=2, **options), xai.Interventions(SAME), *others]
    trainer = L.Trainer(
        callbacks=callbacks, max_epochs=epochs, logger=False, enable_checkpointing=False, **QUIET
    )
    trainer.fit(module, batches, batches)
    stored = xai.load_run(".").last()
    assert stored.faults == {}
    assert stored.scalars["interventions/val/worst_drop"] == pytest.approx(0, abs=2e-3)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}, stored.scalars


@pytest.mark.parametrize("dense", [False, True])
def test_torchgeo_regression(dense):
    areas = (MASKS == 1).sum((1, 2))
    module = (
        trainers.PixelwiseRegressionTask("unet", "resnet18") if dense else trainers.RegressionTask("resnet18")
    )
    logged, ours = fit(
        module,
        DataLoader(StackDataset(image=IMAGES, **({"mask": MASKS * 1.5} if dense else {"label": areas})), 6),
        xai.GradCAM(),
    )
    assert [ours["recorder/val/mae"], ours["recorder/val/rmse"]] == pytest.approx(
        [logged["val_MAE"], logged["val_RMSE"]], rel=1e-4
    )
    assert ours["recorder/val/verified"] == 1


@pytest.mark.parametrize(
    ("task", "loss", "ignored"),
    [
        ("multiclass", "ce", None),
        ("multiclass", "jaccard", 0),
        ("binary", "bce", None),
        ("multilabel", "bce", None),
    ],
)
def test_torchgeo_segmentation(task, loss, ignored):
    masks = {
        "multiclass": MASKS,
        "binary": (MASKS == 1).long(),
        "multilabel": torch.stack([MASKS == 1, MASKS > 0], 1).long(),
    }[task]
    counts = {"multiclass": {"num_classes": 3}, "binary": {}, "multilabel": {"num_labels": 2}}[task]
    module = trainers.SemanticSegmentationTask(
        "unet", "resnet18", task=task, loss=loss, ignore_index=ignored, **counts
    )
    logged, ours = fit(
        module, DataLoader(StackDataset(image=IMAGES, mask=masks), 6), xai.GradCAM(), xai.FGSM(0.03)
    )
    own = next(
        value
        for name, value in logged.items()
        if name.startswith("val_") and name.endswith("Accuracy") and "Average" not in name
    )
    assert ours["recorder/val/pixel_accuracy"] == pytest.approx(own, abs=1e-5)
    assert ours["fgsm/val/miou"] < ours["recorder/val/miou"]
    assert ours["recorder/val/verified"] == 1


def test_torchgeo_detection():
    module = trainers.ObjectDetectionTask("faster-rcnn", "resnet18", num_classes=3, lr=0)
    module.model.transform.min_size, module.model.transform.max_size = (64,), 64
    module.model.rpn._post_nms_top_n = {"training": 20, "testing": 20}
    module.model.roi_heads.fg_bg_sampler.batch_size_per_image = 16
    with torch.no_grad():  # an untrained model finds only what it has drawn itself
        objects = module.model.eval()(IMAGES)
    batch = {
        "image": IMAGES,
        "bbox_xyxy": [one["boxes"][:6:2] for one in objects],
        "label": [one["labels"][:6:2] for one in objects],
    }
    logged, ours = fit(module.train(), DataLoader([batch], None), xai.GradCAM(), xai.FGSM(0.03))
    assert ours["recorder/val/map_50"] == pytest.approx(logged["val_map_50"], abs=0.011)
    assert ours["fgsm/val/map_50"] < logged["val_map_50"]
    assert ours["recorder/val/verified"] == 1


class Pets(L.LightningModule):
    """As that package's examples do it: raw pixels, a Dice loss, and counts kept for the end."""

    def __init__(self, mode):
        super().__init__()
        self.mode, self.counts, self.model = (
            mode,
            [],
            smp.FPN("resnet18", encoder_weights=None, classes=1 if mode == "binary" else 3),
        )
        self.loss = smp.losses.DiceLoss(mode)
        self.register_buffer("mean", torch.full((1, 3, 1, 1), 50.0))

    def forward(self, image):
        return self.model((image - self.mean) / 60)

    def training_step(self, batch):
        return self.loss(self(batch["image"]), batch["mask"])

    def validation_step(self, batch):
        image, mask = batch["image"], batch["mask"]
        assert image.ndim == 4 and mask.min() >= 0
        self.loss(logits := self.forward(image), mask)
        predicted = (logits.sigmoid() > 0.4).float() if self.mode == "binary" else logits.softmax(1).argmax(1)
        self.counts.append(
            smp.metrics.get_stats(
                predicted.long(), mask.long(), self.mode, num_classes=None if self.mode == "binary" else 3
            )
        )

    def on_validation_epoch_end(self):
        self.log(
            "iou", smp.metrics.iou_score(*map(torch.cat, zip(*self.counts, strict=True)), reduction="macro")
        )
        self.counts.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("mode", ["binary", "multiclass"])
def test_segmentation_models(mode):
    masks = (MASKS == 1)[:, None].float() if mode == "binary" else MASKS
    logged, ours = fit(
        Pets(mode),
        DataLoader(StackDataset(image=255 * IMAGES, mask=masks), 6),
        xai.GradCAM(),
        epochs=3,
        bounds=(0, 255),
    )
    assert ours[f"recorder/val/{'class=1/iou' if mode == 'binary' else 'miou'}"] == pytest.approx(
        logged["iou"], abs=1e-5
    )
    assert ours["recorder/val/verified"] == 1


class Spleen(L.LightningModule):
    """As MONAI's tutorials do it: sliding windows, and a Dice per volume after decollating."""

    def __init__(self):
        super().__init__()
        self._model = UNet(3, 1, 2, (4, 8), (2,))
        self.loss, self.dice = (
            losses.DiceLoss(to_onehot_y=True, softmax=True),
            metrics.DiceMetric(include_background=False),
        )
        self.post = [
            transforms.Compose(
                [transforms.EnsureType("tensor", device="cpu"), transforms.AsDiscrete(argmax, 2)]
            )
            for argmax in (True, False)
        ]

    def forward(self, images):
        return self._model(images)

    def training_step(self, batch):
        return self.loss(self(batch["image"]), batch["label"])

    def validation_step(self, batch):
        outputs = inferers.sliding_window_inference(batch["image"], (16, 16, 16), 4, self.forward)
        self.loss(outputs, batch["label"])
        self.dice(
            *(
                [post(one) for one in monai_data.decollate_batch(side)]
                for post, side in zip(self.post, (outputs, batch["label"]), strict=True)
            )
        )

    def on_validation_epoch_end(self):
        self.log("dice", self.dice.aggregate().item())
        self.dice.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def test_monais_sliding_windows():
    volumes = [torch.rand(1, 24, side, 20) for side in (24, 28, 24)]
    samples = [
        {"image": monai_data.MetaTensor(one), "label": monai_data.MetaTensor((one > 0.7).float())}
        for one in volumes
    ]
    logged, ours = fit(Spleen(), monai_data.DataLoader(samples, batch_size=1), xai.FGSM(0.05), epochs=3)
    rows = xai.load_run(".").ledger().to_pydict()
    both, predicted, true = (
        torch.tensor(rows[f"pixels/{name}"])[:, 1] for name in ("intersection", "predicted", "true")
    )
    assert float((2 * both / (predicted + true)).mean()) == pytest.approx(logged["dice"], abs=1e-5)
    assert ours["saliency/val/empty_rate"] == 0 and ours["fgsm/val/miou_drop"] > 0
    assert ours["recorder/val/verified"] == 1


class Detr(L.LightningModule):
    """As Hugging Face's tutorial does it; with `cut`, the step also takes torchmetrics' mAP."""

    def __init__(self, cut):
        super().__init__()
        self.model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        self.cut, self.metric = cut, MeanAveragePrecision()

    def training_step(self, batch):
        return None

    def validation_step(self, batch):
        labels = [{name: values.to(self.device) for name, values in one.items()} for one in batch["labels"]]
        outputs = self.model(
            pixel_values=batch["pixel_values"], pixel_mask=batch["pixel_mask"], labels=labels
        )
        self.log("loss", outputs.loss, batch_size=2)
        if self.cut is not None:
            self.metric.update(*decoded(outputs, labels, self.cut))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def decoded(outputs, labels, cut):
    from torchvision.ops import box_convert

    sizes = torch.stack([one["orig_size"] for one in labels])
    found = transformers.DetrImageProcessor().post_process_object_detection(outputs, cut, sizes)
    true = [
        {
            "boxes": box_convert(one["boxes"], "cxcywh", "xyxy") * size.flip(0).repeat(2),
            "labels": one["class_labels"],
        }
        for one, size in zip(labels, sizes, strict=True)
    ]
    return found, true


@pytest.mark.parametrize("cut", [None, 0.3])
def test_detr(cut):
    import skimage

    photographs = skimage.data.chelsea(), skimage.data.astronaut()
    boxes = [(17, [0, 0, 440, 295])], [(1, [20, 15, 345, 490]), (1, [400, 400, 50, 50])]
    notes = [
        {
            "image_id": number,
            "annotations": [
                {"category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
                for label, box in own
            ],
        }
        for number, own in enumerate(boxes)
    ]
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 200, "longest_edge": 320})
    batch, module = dict(processor(list(photographs), annotations=notes, return_tensors="pt")), Detr(cut)
    # The processor's labels are shares of the padded image; the tutorial pads after it has made them.
    batch["labels"] = [
        processor(one, annotations=own, return_tensors="pt")["labels"][0]
        for one, own in zip(photographs, notes, strict=True)
    ]
    _, ours = fit(
        module,
        DataLoader([batch], None, collate_fn=lambda one: one),
        xai.GradCAM(),
        normalize=(processor.image_mean, processor.image_std),
    )
    with torch.no_grad():
        expected = MeanAveragePrecision()(
            *decoded(
                module.model.eval()(batch["pixel_values"], batch["pixel_mask"]), batch["labels"], cut or 0
            )
        )
    assert (
        ours["recorder/val/map_50"] == pytest.approx(float(expected["map_50"]), abs=0.011)
        and expected["map_50"] > 0.5
    )
    assert ours["grad_cam/val/empty_rate"] == 0
    assert ours["recorder/val/verified"] != 0  # it logs only its loss
