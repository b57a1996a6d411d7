"""Batches that are more than a tensor of inputs and a tensor of labels."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from kit import Module, images, trainer
from styles import Stepping, predictions, validate
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import lightning_xai as xai


class Whole(Stepping):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.step(self, batch)


def test_an_episode_is_recorded_for_its_queries():
    def step(m, x, y):
        (support, queries), (known, wanted) = m.encoder(x).chunk(2), y.chunk(2)
        classes = torch.unique(known).sort()[0]
        prototypes = torch.stack([support[torch.where(known == one)[0]].mean(0) for one in classes])
        scores = F.log_softmax(-(prototypes[None] - queries[:, None]).pow(2).sum(2), 1)
        labels = (classes[None] == wanted[:, None]).long().argmax(-1)
        m.log("accuracy", (scores.argmax(1) == labels).float().mean())
        return F.cross_entropy(scores, labels)

    y = torch.arange(48) % 3 + 10 * (torch.arange(48) // 12)
    data = torch.rand(48, 8) + 0.7 * F.one_hot(y % 10, 8), y
    scalars, stored = validate(Stepping(step), data, *xai.default_callbacks(), batch_size=12)
    assert 0.4 < scalars["recorder/val/accuracy"] == pytest.approx(scalars["accuracy"])
    assert stored.ledger()["id"].to_pylist() == [row for row in range(48) if row % 12 >= 6]
    with pytest.raises(ValueError, match="other samples of its batch"):
        validate(Stepping(step), data, xai.Saliency(), batch_size=12)


@dataclass
class Graph:
    x: torch.Tensor
    edges: torch.Tensor
    y: torch.Tensor
    val_mask: torch.Tensor


def test_the_nodes_of_one_graph():
    graph = Graph(torch.rand(30, 8), torch.randint(30, (2, 70)), torch.arange(30) % 4, torch.rand(30) < 0.5)

    def logits(m, g):
        return m.a(g.x.index_add(0, g.edges[0], g.x[g.edges[1]]))

    module = Whole(lambda m, g: F.cross_entropy(logits(m, g)[g.val_mask], g.y[g.val_mask]))
    data = DataLoader([graph], collate_fn=lambda graphs: graphs[0])
    stored = validate(module, data, *xai.default_callbacks())[1]
    assert stored.ledger()["id"].to_pylist() == torch.where(graph.val_mask)[0].tolist()
    assert predictions(stored) == logits(module, graph)[graph.val_mask].argmax(1).tolist()
    with pytest.raises(ValueError, match="through 'edges'"):
        validate(module, data, xai.Saliency())


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_list_of_images_of_several_sizes(shuffle):
    class Listed(Module):
        def validation_step(self, batch):
            F.cross_entropy(torch.cat([self.net(image[None]) for image in batch[0]]), torch.tensor(batch[1]))

    pairs = [(images(1, seed=n, size=(8 + n, 9))[0][0], n % 3) for n in range(10)]
    data = DataLoader(
        pairs, 4, shuffle, collate_fn=lambda some: [list(part) for part in zip(*some, strict=True)]
    )
    module = Listed().eval()
    stored = validate(module, data, *xai.default_callbacks())[1]
    expected = [(label, int(module.net(image[None]).argmax())) for image, label in pairs]
    assert sorted(zip(stored.ledger()["label"].to_pylist(), predictions(stored), strict=True)) == sorted(
        expected
    )
    assert len(stored.previews()) > 0


def test_explainers_name_the_inputs_that_they_leave_out():
    module = Whole(
        lambda m, b: F.cross_entropy(m.a(b["continuous"]) + m.table(b["categorical"]).sum(1), b["target"])
    )
    module.table = nn.Embedding(5, 4)
    data = DataLoader(
        StackDataset(
            categorical=torch.randint(5, (48, 3)), continuous=torch.rand(48, 8), target=torch.arange(48) % 4
        ),
        16,
    )
    for inputs, other, width in ((None, "categorical", 8), ("categorical", "continuous", 3)):
        recorder = xai.Recorder(inputs, masker=xai.TabularMasker(), probes=2)
        stored = validate(module, data, recorder, xai.LIME(num_samples=50))[1]
        assert f"leaves out {other!r}" in stored.findings["lime/val/other_inputs"]
        assert other in stored.tables["lime/val/probes"]
        assert stored.arrays("lime/val/")["maps"].shape == (2, width)


def test_token_ids_are_not_taken_for_columns():
    module = Stepping(lambda m, x, y: F.cross_entropy(m.words(x), y))
    module.words, data = nn.EmbeddingBag(50, 2), (torch.randint(50, (48, 6)), torch.arange(48) % 2)
    for callback in (xai.ShortcutScan(), xai.LIME(), xai.Occlusion()):
        with pytest.raises(ValueError, match="token ids or a table"):
            validate(module, data, callback)


def test_sequences_that_are_sorted_by_length_stay_sorted():
    def logits(m, x, lengths):
        return m.a(m.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0][-1])

    module = Stepping(lambda m, x, y, lengths: F.cross_entropy(logits(m, x, lengths), y))
    module.lstm, x, lengths = nn.LSTM(3, 8), torch.rand(16, 9, 3), torch.arange(9, 1, -1).repeat(2)
    stored = validate(
        module, (x, torch.arange(16) % 4, lengths), xai.Saliency(), xai.Occlusion(), xai.FGSM(), batch_size=8
    )[1]
    arrays = stored.arrays("saliency/val/")
    assert arrays["maps"].any(2).sum(1).tolist() == lengths[arrays["ids"].astype(int)].tolist()


@pytest.mark.parametrize("features", [lambda m, x: m.encoder(x), lambda m, x: F.normalize(m.encoder(x))])
def test_a_loader_that_only_fills_a_bank_of_features_is_left_out(features):
    class Neighbours(Stepping):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            if dataloader_idx == 0:
                return self.kept.append((features(self, batch[0]), batch[1]))
            bank, labels = map(torch.cat, zip(*self.kept, strict=True))
            votes = F.one_hot(labels[(features(self, batch[0]) @ bank.T).topk(5).indices], 4).sum(1).float()
            self.log("accuracy", (votes.argsort(descending=True)[:, 0] == batch[1]).float().mean())

    data, validating = (
        DataLoader(TensorDataset(torch.rand(48, 8), torch.arange(48) % 4), 16),
        trainer(xai.Recorder()),
    )
    scalars = validating.validate(Neighbours(None), [data, data], verbose=False)[1]
    assert scalars["recorder/val_1/accuracy"] == pytest.approx(scalars["accuracy/dataloader_idx_1"])
    assert [one.stage for one in xai.load_run(validating.log_dir).passes] == ["val_1"]
