"""A `collate_fn` that sorts or refills its batch, and a step that skips one, leave each sample its own id."""

import gc

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from kit import trainer
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

import lightning_xai as xai

GENERATOR = torch.Generator().manual_seed(3)
LENGTHS = torch.randint(1, 6, (45,), generator=GENERATOR)
SERIES = [torch.rand(int(length), 3, generator=GENERATOR) for length in LENGTHS]
LABELS = torch.randint(3, (45,), generator=GENERATOR)
SUMS = torch.stack([series.sum(0) for series in SERIES])
LOSSES = F.cross_entropy(SUMS, LABELS, reduction="none")


class Summing(L.LightningModule):
    def __init__(self, logits_of):
        super().__init__()
        self.head, self.logits_of = nn.Linear(3, 3, bias=False), logits_of
        nn.init.eye_(self.head.weight)

    def validation_step(self, batch):
        logits = self.head(self.logits_of(batch[0]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean(), batch_size=len(logits))


def losses_by_id(module, data, **options):
    trainer(xai.Recorder(**options), logger=False).validate(module, data, verbose=False)
    rows = xai.load_run(".").ledger().to_pydict()
    return dict(zip(rows["id"], rows["loss"], strict=True))


def by_length(pad):
    def collate(samples):
        samples = [sample for sample in samples if sample is not None]
        samples.sort(key=lambda sample: -len(sample[0]))
        series, labels, names = zip(*samples, strict=True)
        return pad(list(series)), torch.stack(labels), torch.tensor(names) if pad is pack_sequence else None

    return collate


PADDINGS = {
    "right": (lambda series: pad_sequence(series, True), lambda inputs: inputs.sum(1)),
    "left": (lambda series: pad_sequence(series, True, padding_side="left"), lambda inputs: inputs.sum(1)),
    "time first": (pad_sequence, lambda inputs: inputs.sum(0)),
}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("missing", [(), (2, 20, 44)])
def test_a_batch_that_is_sorted_by_length_keeps_the_ids_of_the_dataset(padding, missing):
    pad, logits_of = PADDINGS[padding]
    samples = [None if i in missing else (SERIES[i], LABELS[i], i) for i in range(45)]
    found = losses_by_id(Summing(logits_of), DataLoader(samples, 8, collate_fn=by_length(pad)))
    assert found == pytest.approx({i: float(LOSSES[i]) for i in range(45) if i not in missing}, abs=1e-5)


def test_rows_that_no_tensor_tells_apart_are_refused_and_ids_are_the_remedy():
    module = Summing(lambda packed: pad_packed_sequence(packed)[0].sum(0))
    samples = [(SERIES[i], LABELS[i], i) for i in range(45)]
    collate = by_length(pack_sequence)
    with pytest.raises(ValueError, match=r"reorders samples.*ids="):
        losses_by_id(module, DataLoader(samples, 16, collate_fn=lambda batch: collate(batch)[:2]))
    found = losses_by_id(module, DataLoader(samples, 16, collate_fn=collate), ids=2)
    assert found == pytest.approx(dict(enumerate(LOSSES.tolist())), abs=1e-5)


def test_a_batch_that_is_refilled_is_refused_but_only_if_a_sample_is_missing():
    def refill(samples):
        kept = [sample for sample in samples if sample is not None]
        return default_collate(kept + kept[: len(samples) - len(kept)])

    samples, module = list(zip(SUMS, LABELS, strict=True)), Summing(lambda inputs: inputs)
    found = losses_by_id(module, DataLoader(samples, 8, collate_fn=refill))
    assert found == pytest.approx(dict(enumerate(LOSSES.tolist())), abs=1e-5)
    samples[19] = None
    with pytest.raises(ValueError, match="replaces the samples that it drops"):
        losses_by_id(module, DataLoader(samples, 8, collate_fn=refill))


class Skipping(Summing):
    def __init__(self, looks_first):
        super().__init__(None)
        self.looks_first = looks_first

    def validation_step(self, batch):
        known = batch[1] >= 0
        if self.looks_first and not known.any():
            return
        logits = self.head(batch[0])
        if known.any():
            self.log("val_loss", F.cross_entropy(logits[known], batch[1][known]))


@pytest.mark.parametrize(("looks_first", "start"), [(True, 0), (True, 16), (False, 16)])
def test_a_batch_without_any_label_that_the_step_skips_is_left_out(looks_first, start):
    labels = LABELS.clone()
    labels[start : start + 10] = -1
    found = losses_by_id(Skipping(looks_first), DataLoader(TensorDataset(SUMS, labels), 8))
    assert found == pytest.approx({i: float(LOSSES[i]) for i in range(45) if labels[i] >= 0}, abs=1e-5)


def test_a_step_that_skips_every_batch_is_refused_and_forward_is_the_remedy():
    class Idle(Summing):
        def validation_step(self, batch):
            assert batch[1].max() < 3

    data = DataLoader(TensorDataset(SUMS, LABELS), 8)
    with pytest.raises(ValueError, match=r"returned early from every batch.*forward="):
        losses_by_id(Idle(None), data)
    found = losses_by_id(Idle(None), data, forward="head")
    assert found == pytest.approx(dict(enumerate(LOSSES.tolist())), abs=1e-5)


@pytest.mark.parametrize("restores", [False, True])
def test_scores_that_are_kept_of_a_sorted_batch_meet_their_own_labels(restores):
    class Keeping(Summing):
        def validation_step(self, batch):
            order = batch[0][:, 0].argsort()
            logits = self.head(batch[0][order])
            self.kept = logits[order.argsort()] if restores else logits

    found = losses_by_id(Keeping(None), DataLoader(TensorDataset(SUMS, LABELS), 8))
    assert found == pytest.approx(dict(enumerate(LOSSES.tolist())), abs=1e-5)


def test_samples_that_keep_their_own_tensors_are_found_after_a_sort():
    class OfTuples(Summing):
        def validation_step(self, batch):
            super().validation_step((batch[0], torch.stack(batch[1])))

    def collate(samples):
        return tuple(zip(*sorted(samples, key=lambda sample: len(sample[0])), strict=True))

    module = OfTuples(lambda series: torch.stack([own.sum(0) for own in series]))
    found = losses_by_id(module, DataLoader(list(zip(SERIES, LABELS, strict=True)), 8, collate_fn=collate))
    assert found == pytest.approx(dict(enumerate(LOSSES.tolist())), abs=1e-5)


def test_loading_again_changes_neither_the_dataset_nor_the_collate_function():
    class Rows(Dataset):
        def __init__(self):
            self.rows, self.closed = [series.tolist() for series in SERIES], []

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index], LABELS[index]

        def __del__(self):
            self.closed.append(True)

    class Collator:
        def __init__(self):
            self.generator, self.sizes, self.calls = torch.Generator().manual_seed(0), [], 0

        def __call__(self, samples):
            self.calls += 1
            self.sizes.append(float(torch.rand((), generator=self.generator)))
            samples.sort(key=lambda sample: -len(sample[0]))
            for rows, _ in samples:
                rows += [[0.0] * 3] * (len(samples[0][0]) - len(rows))
            return torch.tensor([rows for rows, _ in samples]), torch.stack([label for _, label in samples])

    def state_after(run):
        data = DataLoader(Rows(), 8, collate_fn=Collator())
        run(data)
        gc.collect()
        return data.dataset.rows, data.dataset.closed[:], data.collate_fn.sizes, data.collate_fn.calls

    module = Summing(lambda inputs: inputs.sum(1))
    assert state_after(lambda data: losses_by_id(module, data)) == state_after(list)


def test_a_last_batch_that_the_step_skips_for_its_length_is_left_out():
    class WholeBatches(Summing):
        def validation_step(self, batch):
            if len(batch[0]) == 8:
                super().validation_step(batch)

    found = losses_by_id(WholeBatches(lambda inputs: inputs), DataLoader(TensorDataset(SUMS, LABELS), 8))
    assert found == pytest.approx(dict(enumerate(LOSSES[:40].tolist())), abs=1e-5)
