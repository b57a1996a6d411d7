"""The audit knows each training sample, however the batches are made, and finds what has been planted."""

import io
from contextlib import nullcontext

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as nnf
from kit import Module, column, images, network, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    StackDataset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import lightning_xai as xai
import lightning_xai.functional as F
from lightning_xai.cli import main


def blobs(count=600, classes=3, seed=0):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=random)
    return torch.randn(count, 8, generator=random) + 5 * nnf.one_hot(labels, 8), labels


ROWS, LABELS = blobs(60)
LOADER = DataLoader(TensorDataset(*blobs(30, seed=1)), 16)


class Linear(Module):
    def __init__(self, outputs=3, rate=0.0, step=None):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            super().__init__(nn.Linear(8, outputs))
            self.other = nn.Linear(8, 5)
        self.rate, self.step = rate, step

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch[:2]) if self.step else self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def audited(module, training, validation=LOADER, *callbacks, **options):
    fitted = trainer(xai.TrainingAudit(), *callbacks, **options)
    fitted.fit(module, training, validation)
    return xai.load_run(fitted.log_dir), fitted


def check_margins(run, module, rows=ROWS, labels=LABELS, ids=None):
    ledger, logits = run.ledger("train"), module.cpu().net(rows).detach()
    logits = nnf.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    places = column(ledger, "id") if ids is None else [ids.index(one) for one in column(ledger, "id")]
    margins = logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    assert len(places) > len(rows) / 2 and column(ledger, "label").tolist() == labels[places].tolist()
    assert column(ledger, "training_audit/margin") == pytest.approx(margins[places].numpy(), abs=0.02)


def alarms(stored):
    return {name.rpartition("/")[2].removeprefix("alarm_") for name in stored.findings if "alarm" in name}


DATA = TensorDataset(ROWS, LABELS)
LOADERS = {
    "shuffled": lambda: DataLoader(DATA, 7, shuffle=True, drop_last=True),
    "workers": lambda: DataLoader(DATA, 7, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(DATA, 7, shuffle=True, num_workers=2, persistent_workers=True),
    "weighted": lambda: DataLoader(DATA, 7, sampler=WeightedRandomSampler(LABELS + 1.0, 90)),
    "whole batches": lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 7, False)),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 5, "val_check_interval": 2}])
def test_each_margin_is_that_of_its_sample(name, options):
    check_margins(audited(module := Linear(), LOADERS[name](), max_epochs=4, **options)[0], module)


def focal(module, rows, labels):
    each = nnf.cross_entropy(module(rows), labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


STEPS = {
    "focal": focal,
    "smoothed": lambda m, x, y: nnf.cross_entropy(m(x), y, torch.ones(3), label_smoothing=0.1),
    "one-hot": lambda m, x, y: nnf.cross_entropy(m(x), nnf.one_hot(y, 3).float()),
    "log-softmax": lambda m, x, y: nnf.nll_loss(m(x).log_softmax(1), y),
    "second head": lambda m, x, y: (
        nnf.cross_entropy(m.other(x), x.argmin(1) % 5) + nnf.cross_entropy(m(x), y)
    ),
    "by hand": lambda m, x, y: {"loss": nnf.multi_margin_loss(out := m(x), y), "logits": out},
}


@pytest.mark.parametrize("name", STEPS)
def test_any_loss(name):
    check_margins(audited(module := Linear(step=STEPS[name]), LOADERS["shuffled"]())[0], module)


def test_one_logit():
    training, validation = (
        DataLoader(TensorDataset(ROWS, LABELS % 2), 7, shuffle=on) for on in (True, False)
    )
    check_margins(audited(module := Linear(1), training, validation)[0], module, labels=LABELS % 2)


class Stream(IterableDataset):
    def __iter__(self):
        return ((ROWS[n], LABELS[n], f"{n:03d}") for n in torch.randperm(60).tolist())


def mixup(module, rows, labels):
    logits = module(0.7 * rows + 0.3 * rows.roll(1, 0))
    return 0.7 * nnf.cross_entropy(logits, labels) + 0.3 * nnf.cross_entropy(logits, labels.roll(1))


def by_size(samples):
    return default_collate(sorted(samples, key=lambda sample: sample[0].sum()))


@pytest.mark.parametrize(
    ("step", "training", "why"),
    [
        (mixup, LOADERS["shuffled"](), "Mixup"),
        (None, DataLoader(Stream(), 7), "stream"),
        (None, DataLoader(DATA, 7, shuffle=True, collate_fn=by_size), "collate function"),
        (lambda m, x, y: m(x).square().mean(), LOADERS["shuffled"](), "no classification loss"),
    ],
)
def test_it_says_where_it_cannot_know_and_its_gate_fails(step, training, why):
    gate = xai.Gate("training_audit/train/suspect_rate", max=1)
    with pytest.warns(RuntimeWarning, match=why), pytest.raises(xai.GateFailed, match=why):
        audited(Linear(step=step), training, LOADER, gate, max_epochs=3)


def test_a_stream_with_ids():
    module, stream = Linear(), DataLoader(Stream(), 7)
    check_margins(
        audited(module, stream, stream, xai.Recorder(ids=2))[0], module, ids=[f"{n:03d}" for n in range(60)]
    )


@pytest.mark.parametrize("share", [0, 0.05, 0.25])
def test_wrong_labels_and_their_likely_labels(share):
    rows, true = blobs()
    labels, wrong = true.clone(), set(range(int(600 * share)))
    labels[: len(wrong)] = (labels[: len(wrong)] + torch.arange(len(wrong)) % 2 + 1) % 3
    training = DataLoader(TensorDataset(rows, labels), 32, shuffle=True)
    run, fitted = audited(Linear(rate=0.05), training, max_epochs=5)
    found = F.suspect_labels(fitted.log_dir, "train")
    assert len(set(column(found, "id")) ^ wrong) <= 0.15 * len(wrong) + 2
    assert ("wrong_labels" in alarms(run.last("train"))) == bool(share)
    assert (
        not share
        or np.mean(column(found, "likely_label").astype(int) == true[column(found, "id")].numpy()) > 0.9
    )


def test_a_resumed_training_goes_on_counting():
    saver, training = ModelCheckpoint(), DataLoader(DATA, 7, shuffle=True)
    audited(Linear(), training, LOADER, saver, enable_checkpointing=True)
    resumed = trainer(xai.TrainingAudit(), max_epochs=5)
    resumed.fit(Linear(), training, LOADER, ckpt_path=saver.best_model_path)
    assert set(column(xai.load_run(resumed.log_dir).ledger("train"), "training_audit/times_seen")) == {5}


def pairs(log_dir, stage):
    return {
        (one["id"], one["twin_id"]): one
        for one in F.find_duplicates(log_dir).to_pylist()
        if one["stage"] == stage
    }


def test_copies_leaks_and_neighbours_of_images(tmp_path):
    (pixels, labels), (others, theirs) = (images(200, seed=seed, size=(16, 16)) for seed in (1, 2))
    pixels[150], pixels[151] = pixels[0], pixels[2] * 0.9 + 0.01 * torch.rand(3, 16, 16)
    others[:9], theirs[:9] = pixels[10:19] + 0.005 * (torch.arange(9) > 3).view(9, 1, 1, 1), labels[10:19]
    training, validation = (
        DataLoader(TensorDataset(pixels, labels), 16, shuffle=True),
        DataLoader(TensorDataset(others, theirs), 50),
    )
    with pytest.raises(xai.GateFailed, match=r"0\.045"):
        audited(Module(), training, validation, xai.Gate("training_audit/val/leak_rate", max=0))
    run, within = (
        xai.load_run("logs/lightning_logs/version_0"),
        pairs("logs/lightning_logs/version_0", "train"),
    )
    assert {key: (one["exact"], one["conflict"]) for key, one in within.items()} == {
        (150, 0): (True, False),
        (151, 2): (False, True),
    }
    assert set(pairs("logs/lightning_logs/version_0", "val")) == {(n, n + 10) for n in range(9)}
    right = column(run.ledger(), "label") == column(run.ledger(), "prediction")
    assert run.last().scalars["training_audit/val/accuracy_without_leaks"] == pytest.approx(right[9:].mean())
    assert "leaks" in alarms(run.last())
    assert main(["export", "logs/lightning_logs/version_0", "-o", "out"]) == 0
    names = " ".join(path.name for path in (tmp_path / "out").iterdir())
    assert all(name in names for name in ("wrong_labels", "duplicates", "leaks", "neighbours"))
    assert Image.open(io.BytesIO((tmp_path / "out/train/150.jpg").read_bytes())).width >= 16


def test_neighbours_are_nearest_by_the_cosine_of_what_the_head_reads():
    table = (
        audited(Linear(), LOADERS["shuffled"](), max_epochs=3)[0]
        .last("train")
        .table("training_audit/train/neighbours")
    )
    cosines = nnf.normalize(LOADER.dataset.tensors[0]) @ nnf.normalize(ROWS).T
    found = cosines[column(table, "id"), column(table, "neighbour_id")].view(-1, 5)
    assert len(found) and found.numpy() == pytest.approx(
        cosines[column(table, "id")[::5]].topk(5).values.numpy(), abs=0.03
    )
    assert (
        column(table, "neighbour_label").astype(int).tolist()
        == LABELS[column(table, "neighbour_id")].tolist()
    )


@pytest.mark.parametrize("as_ids", [False, True])
def test_copies_of_texts(as_ids):
    words = torch.randint(1, 500, (260, 24), generator=torch.Generator().manual_seed(0))
    words[100], words[201], words[202] = words[3], words[5], words[6]
    words[202, -1] = 1
    texts = words if as_ids else [" ".join(f"w{one}" for one in row) for row in words.tolist()]

    class Reader(Module):
        def loss(self, batch):
            read = (
                batch["text"]
                if as_ids
                else torch.tensor([[int(one[1:]) for one in text.split()] for text in batch["text"]])
            )
            return nnf.cross_entropy(self(read), batch["label"])

    parts = (
        StackDataset(text=texts[rows], label=words[rows, 0] % 2) for rows in (slice(200), slice(200, None))
    )
    module = Reader(nn.Sequential(nn.EmbeddingBag(500, 4), nn.Linear(4, 2)))
    folder = audited(module, *(DataLoader(one, 32) for one in parts))[1].log_dir
    assert (set(pairs(folder, "train")), set(pairs(folder, "val"))) == ({(100, 3)}, {(1, 5), (2, 6)})


def test_rows_of_a_few_frequent_values_are_no_leak():
    random = torch.Generator().manual_seed(0)
    rows = torch.randint(2, (900, 8), generator=random).float()
    parts = (DataLoader(TensorDataset(one, one[:, 0].long()), 64) for one in rows.split(600))
    run = audited(Linear(rate=0.1), *parts)[0]
    assert run.last().scalars["training_audit/val/leak_rate"] > 0.8
    assert not {"leaks", "duplicates"} & (alarms(run.last()) | alarms(run.last("train")))


def test_it_never_calls_the_model_and_leaves_the_loader_as_it_was():
    def calls(*callbacks):
        L.seed_everything(0, verbose=False)
        module, seen, training = Module(network()), [], DataLoader(TensorDataset(*images()), 7, shuffle=True)
        module.net.register_forward_pre_hook(lambda _, args: seen.append(args[0].sum().item()))
        trainer(*callbacks).fit(module, training, DataLoader(TensorDataset(*images(seed=1)), 16))
        return seen, type(training), sorted(vars(training))

    assert calls(xai.TrainingAudit()) == calls()


@pytest.mark.parametrize(
    ("change", "epochs", "known"), [("flip", 2, True), ("crop", 2, False), ("flip", 1, False)]
)
def test_no_leak_gate_passes_where_augmentation_may_hide_the_leaks(change, epochs, known):
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            pixels, label = super().__getitem__(index)
            step = int(torch.randint(16, ()))
            return (
                nnf.interpolate(pixels[None, :, step % 7 :, step // 2 :], 16)[0]
                if change == "crop"
                else pixels.flip(2)
                if step % 2
                else pixels
            ), label

    training = DataLoader(Augmented(*images(200, seed=1, size=(16, 16))), 16, shuffle=True)
    validation = DataLoader(TensorDataset(*images(50, seed=2, size=(16, 16))), 50)
    with nullcontext() if known else pytest.raises(xai.GateFailed):
        audited(
            Module(),
            training,
            validation,
            xai.Gate("training_audit/val/leak_rate", max=0.5),
            max_epochs=epochs,
        )
