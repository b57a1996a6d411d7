"""LIME and Anchors as callbacks, and the other explainers on texts and rows."""

import numpy as np
import pytest
import torch
from kit import QUARTERS, Frog, Module, bert, column, evaluate, passes, sentiment, tokenizer, trainer
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import lightning_xai as xai
from lightning_xai import functional as F

TEXTS = ["the movie was not bad", "not good", "a good book.", "the unwatchable movie was bad, not fine"]


def test_the_frog():
    recorder = xai.Recorder(masker=xai.ImageMasker(QUARTERS, 0), regions={"frog": QUARTERS == 1})
    report = evaluate(Frog(), [(torch.ones(1, 3, 4, 4), torch.ones(1))], recorder, xai.LIME(), xai.Anchors())
    assert report.scalars["lime/val/region/frog"] == pytest.approx(0.970050 / 1.010969, abs=1e-5)
    assert [
        report.scalars[f"anchors/val/{n}"] for n in ("precision", "coverage", "length", "found_rate")
    ] == [1, 0.5, 1, 1]
    (_, visible), (_, anchor), *_ = report.figures["anchors/val/cards"].cards[0].pictures
    assert (anchor[:80, 90:] == visible[:80, 90:]).all() and (anchor[90:] != visible[90:]).all()


def test_raw_strings_need_no_setting():
    class Rule(nn.Module):
        def forward(self, texts):
            return torch.tensor(sentiment(texts))

    data = DataLoader(StackDataset(text=TEXTS, label=torch.tensor([2, 0, 2, 0])), 3)
    report = evaluate(Rule(), data, xai.LIME(), xai.Anchors(), xai.Occlusion())
    rules = dict(
        zip(*report.tables["anchors/val/rules"].rows.select(["id", "rule"]).to_pydict().values(), strict=True)
    )
    assert (rules[0], rules[2]) == ("IF not AND bad THEN 2", "IF good THEN 2")
    for name in ("lime", "occlusion"):
        strongest = {
            row["id"]: row["strongest"] for row in report.tables[f"{name}/val/probes"].rows.to_pylist()
        }
        assert strongest[2].startswith("good (+")


@pytest.mark.parametrize("own_step", [True, False])
def test_token_ids_keep_their_attention_mask(own_step):
    class Wrapped(Module):
        def validation_step(self, batch, batch_idx):
            self.net(**batch)

    model, words, labels = bert(), tokenizer(), torch.tensor([1, 0, 1, 0])
    batch, masker = (
        {**words(TEXTS, padding=True, return_tensors="pt"), "labels": labels},
        xai.TextMasker(words),
    )
    callbacks = xai.Recorder(masker=masker), xai.LIME(), xai.Occlusion(), xai.Saliency(), xai.Anchors()
    report = evaluate(Wrapped(model) if own_step else model, [batch], *callbacks)
    rows = report.arrays["lime/val/ids"].astype(int)
    for name in ("lime", "occlusion"):
        expected = getattr(F, name)(model, TEXTS, masker=masker, target=labels).weights[rows]
        assert report.arrays[f"{name}/val/maps"] == pytest.approx(expected.numpy(), abs=1e-4)
    assert not report.arrays["saliency/val/maps"][batch["attention_mask"][rows] == 0].any()
    shown = {bar.name for card in report.figures["saliency/val/cards"].cards for bar in card.bars}
    assert "unwatchable" in shown and shown <= set(" ".join(TEXTS).replace(",", "").replace(".", "").split())


class Threshold(Module):
    """Says yes where the chosen columns are all above 0."""

    def __init__(self, columns):
        super().__init__(nn.Identity())
        self.columns = columns

    def forward(self, rows):
        return 50 * rows[:, self.columns].amin(1)


def table():
    rows = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    return rows, DataLoader(TensorDataset(rows, (rows[:, 0] > 0).long()), 64)


def test_the_background_comes_from_the_data_and_rules_are_in_the_users_units():
    (rows, data), masker = (
        table(),
        xai.TabularMasker(feature_names=["age", "pay", "debt"], bins={"age": [40]}),
    )
    recorder = xai.Recorder(masker=masker, normalize=([40, 0, 0], [10, 1, 1]))
    report = evaluate(
        Threshold([0]), data, recorder, xai.Anchors(samples="all"), xai.LIME(samples="all", num_samples=200)
    )
    assert set(report.tables["anchors/val/rules"].rows["rule"].to_pylist()) == {
        "IF age > 40 THEN 1",
        "IF age <= 40 THEN 0",
    }
    above = (rows[:, 0] > 0).numpy()
    assert column(report.ledgers["val"], "anchors/coverage") == pytest.approx(
        np.where(above, above.mean(), 1 - above.mean())
    )
    assert report.scalars["lime/val/fit"] == pytest.approx(column(report.ledgers["val"], "lime/fit").mean())
    assert report.scalars["lime/val/fit"] > 0.9


def test_changes_of_the_rules_between_passes():
    rows, data = table()
    probes = (rows.amin(1) > 0).nonzero()[:3, 0].tolist()
    masker = xai.TabularMasker(rows, bins=dict.fromkeys(range(3), (0,)))
    run = trainer(xai.Recorder(masker=masker, probes=probes), xai.Anchors(), xai.LIME())
    for columns in ([0, 1], [0, 1], [0, 2]):
        run.validate(Threshold(columns), data, verbose=False)
    _, same, changed = passes(run)
    assert same.scalars["anchors/val/drift"] == same.scalars["anchors/val/changed_rate"] == 0
    assert same.scalars["lime/val/drift"] == pytest.approx(0)
    assert (changed.scalars["anchors/val/drift"], changed.scalars["anchors/val/changed_rate"]) == (2 / 3, 1)
    assert changed.scalars["lime/val/drift"] == pytest.approx(0.5, abs=0.1)
    assert changed.table("anchors/val/rules").select(["gained", "lost"]).to_pylist()[0] == {
        "gained": "x2 > 0",
        "lost": "x1 > 0",
    }
