"""However a step rearranges or thins out its rows, each row of the ledger has the error of its own sample."""

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import column
from styles import validate
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, StackDataset
from torchmetrics import MeanAbsoluteError

import lightning_xai as xai

COUNT, BATCH = 17, 7  # the last batch has three samples
LENGTHS = torch.tensor([4, 9, 2, 7, 5, 8, 3, 6, 2, 9, 4, 7, 3, 5, 3, 9, 6])
REAL = torch.arange(9) < LENGTHS[:, None]


class Around(L.LightningModule):
    """`step(module, *batch)` is the body of the validation step, and `net` is the model."""

    def __init__(self, step, net, metric=None):
        super().__init__()
        self.step, self.net, self.metric = step, net.requires_grad_(), metric

    def validation_step(self, batch):
        self.step(self, *batch)


def recorded(module, *fields, **options):
    data = DataLoader(StackDataset(*fields), BATCH)
    scalars, stored = validate(module, data, xai.Recorder(**options))
    return scalars, stored.ledger().sort_by("id")


def assert_errors(scalars, ledger, errors, counted=None):
    """Check each sample's mean absolute error, and the pooled one, over the values that count."""
    errors = errors.detach().abs().reshape(COUNT, -1)
    counted = torch.ones_like(errors).bool() if counted is None else counted.reshape(COUNT, -1)
    expected = [float(own[keep].mean()) for own, keep in zip(errors, counted, strict=True)]
    assert ledger["id"].to_pylist() == list(range(COUNT))
    assert column(ledger, "loss") == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert scalars["recorder/val/mae"] == pytest.approx(float(errors[counted].mean()), rel=1e-4)


def assert_overlaps(scalars, ledger, predicted, labels, counted, classes):
    """Check each sample's counts per class, and the mean IoU, over the positions that count."""
    ours, true = (
        (F.one_hot(own, classes) * counted[..., None]).flatten(1, -2) for own in (predicted, labels)
    )
    assert ledger["id"].to_pylist() == list(range(COUNT))
    for name, flags in {"intersection": ours & true, "predicted": ours, "true": true}.items():
        assert ledger[f"pixels/{name}"].to_pylist() == flags.sum(1).tolist(), name
    iou = (ours & true).sum((0, 1)) / (ours | true).sum((0, 1))
    assert scalars["recorder/val/miou"] == pytest.approx(float(iou.mean()))


def log_accuracy(module, scores, labels):
    module.log("val_loss", F.cross_entropy(scores, labels))
    module.log("val_acc", (scores.argmax(1) == labels).float().mean())


def log_error(module, predicted, labels):
    module.log("val_error", (predicted - labels).abs().mean())


def sorted_before(net, x, y, key):
    order = key.sort(descending=True).indices
    return net(x[order]), y[order]


def sorted_after(net, x, y, key):
    order = key.argsort()
    return net(x).index_select(0, order), y.index_select(0, order)


def sorted_and_restored(net, x, y, key):
    order = key.argsort()
    return net(x[order])[order.argsort()], y


def one_by_one(net, x, y, key):
    return torch.cat([net(row[None]) for row in x]), y


ORDERS = [sorted_before, sorted_after, sorted_and_restored, one_by_one]


@pytest.mark.parametrize("arrange", ORDERS)
def test_a_classifier_that_rearranges_its_batch(arrange):
    x, y, net = 3 * torch.randn(COUNT, 6), torch.randint(5, (COUNT,)), nn.Linear(6, 5)
    module = Around(lambda m, *batch: log_accuracy(m, *arrange(m.net, *batch)), net)
    ledger = recorded(module, x, y, LENGTHS, attributes={"length": 2})[1]
    assert ledger["label"].to_pylist() == y.tolist()
    assert ledger["prediction"].to_pylist() == net(x).argmax(1).tolist()
    assert column(ledger, "loss") == pytest.approx(
        F.cross_entropy(net(x), y, reduction="none").tolist(), 1e-4
    )
    (name,) = (name for name in ledger.column_names if name.endswith("length"))
    assert ledger[name].to_pylist() == LENGTHS.tolist()


@pytest.mark.parametrize("arrange", ORDERS)
def test_a_regressor_that_rearranges_its_batch(arrange):
    x, y, net = torch.randn(COUNT, 6), torch.randn(COUNT, 2), nn.Linear(6, 2)
    module = Around(lambda m, *batch: log_error(m, *arrange(m.net, *batch)), net)
    scalars, ledger = recorded(module, x, y, LENGTHS)
    assert_errors(scalars, ledger, net(x) - y)
    assert column(ledger, "outputs/label") == pytest.approx(y.numpy())


def test_a_classifier_that_masks_whole_samples():
    x, y, net = 3 * torch.randn(COUNT, 6), torch.randint(5, (COUNT,)), nn.Linear(6, 5)
    usable = LENGTHS > 3
    module = Around(lambda m, x, y, keep: log_accuracy(m, m.net(x)[keep], y[keep]), net)
    scalars, ledger = recorded(module, x, y, usable)
    assert ledger["id"].to_pylist() == usable.nonzero()[:, 0].tolist()
    assert ledger["prediction"].to_pylist() == net(x).argmax(1)[usable].tolist()
    assert scalars["recorder/val/accuracy"] == pytest.approx(
        np.mean((net(x).argmax(1) == y)[usable].tolist())
    )


UNPADDINGS = {
    "packed": lambda values, n: (
        pack_padded_sequence(values, n.cpu(), batch_first=True, enforce_sorted=False).data
    ),
    "packed with time first": lambda values, n: (
        pack_padded_sequence(values.transpose(0, 1), n.cpu(), enforce_sorted=False).data
    ),
    "masked": lambda values, n: values[torch.arange(9, device=n.device) < n[:, None]],
    "sliced": lambda values, n: torch.cat([values[row, : n[row]] for row in range(len(n))]),
}


@pytest.mark.parametrize("way", UNPADDINGS)
def test_a_tagger_that_removes_its_padding(way):
    words, tags, net = torch.randint(40, (COUNT, 9)), torch.randint(5, (COUNT, 9)), nn.Embedding(40, 5)
    unpad = UNPADDINGS[way]
    module = Around(lambda m, words, tags, n: log_accuracy(m, unpad(m.net(words), n), unpad(tags, n)), net)
    assert_overlaps(*recorded(module, words, tags, LENGTHS), net(words).argmax(2), tags, REAL, 5)


@pytest.mark.parametrize("way", UNPADDINGS)
def test_a_regressor_of_sequences_that_removes_its_padding(way):
    x, y, net = torch.randn(COUNT, 9, 4), torch.randn(COUNT, 9, 1), nn.Linear(4, 1)
    unpad = UNPADDINGS[way]
    module = Around(lambda m, x, y, n: log_error(m, unpad(m.net(x), n), unpad(y, n)), net)
    assert_errors(*recorded(module, x, y, LENGTHS), net(x) - y, REAL)


def masked_at_once(predicted, labels, valid):
    yield predicted[valid], labels[valid]


def masked_image_by_image(predicted, labels, valid):
    for index in range(len(labels)):
        yield predicted[index][valid[index]], labels[index][valid[index]]


def cropped(predicted, labels, valid):
    yield predicted[:, 2:-1, 3:], labels[:, 2:-1, 3:]


def cropped_and_masked_image_by_image(predicted, labels, valid):
    for own, true, keep in zip(predicted, labels, valid, strict=True):
        yield own[2:-1, 3:][keep[2:-1, 3:]], true[2:-1, 3:][keep[2:-1, 3:]]


def sorted_and_masked(predicted, labels, valid):
    order = valid.sum((1, 2)).argsort()
    yield predicted[order][valid[order]], labels[order][valid[order]]


SELECTIONS = [
    masked_at_once,
    masked_image_by_image,
    cropped,
    cropped_and_masked_image_by_image,
    sorted_and_masked,
]


def scenes():
    """Return images of 10 by 12 pixels, and masks that keep another share of each."""
    return torch.randn(COUNT, 2, 10, 12), torch.rand(COUNT, 10, 12) < torch.linspace(0.3, 0.9, COUNT).view(
        -1, 1, 1
    )


def selected(select, valid):
    """Return which pixels a selection keeps, by giving it their numbers."""
    numbers = torch.arange(valid.numel()).view_as(valid)
    return torch.isin(numbers, torch.cat([own.flatten() for own, _ in select(numbers, numbers, valid)]))


@pytest.mark.parametrize("select", SELECTIONS)
def test_a_segmenter_that_scores_a_part_of_each_image(select):
    (x, valid), y, net = scenes(), torch.randint(4, (COUNT, 10, 12)), nn.Conv2d(2, 4, 3, padding=1)

    def step(module, x, y, valid):
        pairs = select(module.net(x).argmax(1), y, valid)
        module.log("val_hits", sum((own == true).sum() for own, true in pairs).float())

    found = recorded(Around(step, net), x, y, valid)
    assert_overlaps(*found, net(x).argmax(1), y, selected(select, valid), 4)


@pytest.mark.parametrize("select", SELECTIONS)
def test_a_dense_regressor_that_scores_a_part_of_each_image(select):
    (x, valid), y, net = scenes(), torch.randn(COUNT, 10, 12), nn.Conv2d(2, 1, 3, padding=1)

    def step(module, x, y, valid):
        for own, true in select(module.net(x)[:, 0], y, valid):
            module.metric.update(own.flatten(), true.flatten())

    scalars, ledger = recorded(Around(step, net, MeanAbsoluteError()), x, y, valid)
    assert_errors(scalars, ledger, net(x)[:, 0] - y, selected(select, valid))
    assert scalars["recorder/val/verified"] == 1


ADJUSTMENTS = {
    "clamp": lambda own, true: (own.clamp(0.7, 0.9), true),
    "scale": lambda own, true: (own * 35, true * 35),
    "scale and clamp": lambda own, true: ((own * 5.4).clamp(max=4), true),
    "median scaling": lambda own, true: (own * (true.median() / own.median()), true),
}


@pytest.mark.parametrize("name", ADJUSTMENTS)
def test_depths_that_are_adjusted_image_by_image_after_a_mask(name):
    (x, valid), adjust = scenes(), ADJUSTMENTS[name]
    y = (0.5 + torch.rand(COUNT, 10, 12)) * torch.linspace(1, 6, COUNT).view(-1, 1, 1) * valid
    net = nn.Sequential(nn.Conv2d(2, 1, 3, padding=1), nn.Softplus())

    def step(module, x, y):
        for own, true in zip(module.net(x)[:, 0], y, strict=True):
            measured = true > 0
            module.metric.update(*adjust(own[measured], true[measured]))

    errors = torch.zeros_like(y)
    for index, keep in enumerate(valid):
        errors[index, keep] = torch.sub(*adjust(net(x)[index, 0, keep].detach(), y[index, keep]))
    assert_errors(*recorded(Around(step, net, MeanAbsoluteError()), x, y), errors, valid)


@pytest.mark.parametrize("masked", [False, True])
def test_a_density_that_is_summed_to_a_count(masked):
    (x, valid), y, net = scenes(), torch.rand(COUNT, 10, 12), nn.Conv2d(2, 1, 3, padding=1)

    def count(density, region):
        return (density * region if masked else density).flatten(1).sum(1)

    def step(module, x, y, region):
        density = module.net(x)[:, 0]
        module.log("val_loss", F.mse_loss(density, y))
        module.metric.update(count(density, region), count(y, region))

    scalars, ledger = recorded(Around(step, net, MeanAbsoluteError()), x, y, valid)
    assert_errors(scalars, ledger, count(net(x)[:, 0], valid) - count(y, valid))
    assert column(ledger, "label") == pytest.approx(count(y, valid).numpy(), rel=1e-5)


def test_forward_is_given_the_dict_of_inputs():
    history, level, y = torch.randn(COUNT, 11), torch.randn(COUNT, 1), torch.randn(COUNT, 4)
    net = nn.Linear(11, 4)

    def forecast(module, inputs):
        return module.net(inputs["history"] - inputs["level"]) + inputs["level"]

    module = Around(lambda m, inputs, y: log_error(m, forecast(m, inputs), y), net)
    found = recorded(
        module, StackDataset(level=level, history=history), y, inputs=0, labels=1, forward=forecast
    )
    assert_errors(*found, net(history - level) + level - y)


@pytest.mark.parametrize(("name", "part"), [("before", slice(5)), ("future", slice(5, None))])
def test_a_nested_field_is_picked_by_the_name_that_the_refusal_gives(name, part):
    x, net = torch.randn(COUNT, 8), nn.Linear(8, 7)
    targets = {"before": torch.randn(COUNT, 5), "future": torch.randn(COUNT, 2)}

    def step(module, window, weight):
        before, future = module.net(window["series"]).split([5, 2], 1)
        module.log("val_loss", F.mse_loss(before, window["before"]) + F.mse_loss(future, window["future"]))

    fields = StackDataset(series=x, **targets), torch.ones(COUNT)
    with pytest.raises(ValueError, match=rf"2 heads.*'0\.{name}'.*labels="):
        recorded(Around(step, net), *fields)
    assert_errors(*recorded(Around(step, net), *fields, labels=f"0.{name}"), net(x)[:, part] - targets[name])


@pytest.mark.parametrize("as_object", [False, True])
def test_of_several_quantiles_the_one_in_the_metric_is_recorded(as_object):
    x, y = torch.randn(COUNT, 8), torch.randn(COUNT, 3)
    net = nn.Sequential(nn.Linear(8, 15), nn.Unflatten(1, (3, 5)))

    def step(module, x, y):
        quantiles, levels = module.net(x), x.new_tensor([0.05, 0.25, 0.5, 0.75, 0.95])
        misses = y[..., None] - quantiles
        module.log("val_loss", torch.maximum(levels * misses, (levels - 1) * misses).mean())
        module.log("val_mae", (module.metric if as_object else F.l1_loss)(quantiles[..., 2].contiguous(), y))

    scalars, ledger = recorded(Around(step, net, MeanAbsoluteError() if as_object else None), x, y)
    assert_errors(scalars, ledger, net(x)[..., 2] - y)
    assert scalars["recorder/val/verified"] == 1
