"""We record what the step decided, and the callbacks that call the model ask that same function."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
from kit import column
from styles import JUDGES, PREDICTIONS, PRIOR, SCORES, Stepping, comparing, halved, predictions, validate
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import lightning_xai as xai


def rows(count=49):  # the last batch has one sample
    return torch.rand(count, 8)


def mirrored(pixels):
    return 1 - pixels


@pytest.mark.parametrize("name", PREDICTIONS)
def test_predictions_conditions_and_attacks_are_the_steps(name):
    predict, x = PREDICTIONS[name], rows()
    module = Stepping(comparing(predict))
    own, changed = (predict(module, one).long() for one in (x, mirrored(x)))
    assert len(own.unique()) > 1 and not torch.equal(own, changed)
    conditions = xai.Interventions({"same": lambda pixels: pixels, "mirrored": mirrored})
    scalars, stored = validate(module, (x, own.roll(1).where(x[:, 0] < 0.3, own)), conditions, xai.FGSM(1e-7))
    assert predictions(stored) == own.tolist()
    assert scalars["recorder/val/accuracy"] == pytest.approx(scalars["accuracy"])
    assert scalars["interventions/val/same/flip_rate"] == 0
    assert scalars["interventions/val/same/score_change"] == pytest.approx(0, abs=1e-6)
    assert stored.ledger()["interventions/mirrored/prediction"].to_pylist() == changed.tolist()
    assert scalars["fgsm/val/accuracy"] == pytest.approx(scalars["accuracy"])


@pytest.mark.parametrize("name", JUDGES)
def test_any_way_to_judge_shows_the_scores(name):
    x, y = rows(), torch.randint(4, (49,))
    module = Stepping(lambda m, x, y: JUDGES[name](m, m.a(x) - PRIOR, y))
    _, stored = validate(module, (x, y), xai.Saliency())
    logits = (module.a(x) - PRIOR).detach()
    assert predictions(stored) == logits.argmax(1).tolist()
    assert column(stored.ledger(), "loss") == pytest.approx(
        F.cross_entropy(logits, y, reduction="none"), abs=1e-5
    )
    arrays = stored.arrays("saliency/val/")
    assert arrays["maps"] == pytest.approx(module.a.weight[arrays["labels"]].abs().detach().numpy())


@pytest.mark.parametrize(
    "scores", [lambda m, x: m.one(x), lambda m, x: m.one(x).sigmoid(), lambda m, x: m.squashed(x)]
)
def test_a_metrics_threshold_decides_and_the_confidence_stays_the_models(scores):
    x, y = rows(48), torch.randint(2, (48,))
    module = Stepping(lambda m, x, y: m.binary.update(scores(m, x)[:, 0], y))
    scalars, stored = validate(module, (x, y), xai.SliceMetrics())
    chance = scores(module, x)[:, 0].detach()
    chance = chance.sigmoid() if chance.min() < 0 else chance
    assert scalars["slices/val/label=1/recall"] == pytest.approx(
        float(module.binary.compute()["BinaryRecall"])
    )
    assert column(stored.ledger(), "confidence") == pytest.approx(
        chance.where(chance > 0.2, 1 - chance), abs=1e-5
    )


def test_the_users_threshold_comes_first():
    x, module = rows(), Stepping(comparing(PREDICTIONS["threshold"]))
    _, stored = validate(module, (x, torch.ones(49)), xai.Recorder(threshold=0.7))
    assert predictions(stored) == (module.one(x)[:, 0].sigmoid() > 0.7).tolist()


def test_each_label_of_a_multilabel_model_has_the_steps_threshold():
    x, cuts = rows(), torch.tensor([0.2, 0.5, 0.8])
    module = Stepping(lambda m, x, y: (m.levels(x).sigmoid() > cuts) == y)
    validate(
        module, (x, torch.rand(49, 3) < 0.5), xai.Recorder(multilabel=True, class_names="abc"), xai.FGSM(1e-7)
    )
    for name, expected in zip("abc", (module.levels(x).sigmoid() > cuts).T, strict=True):
        stored = xai.load_run(".").last(f"val_{name}")
        assert predictions(stored) == expected.tolist()
        assert stored.scalars[f"fgsm/val_{name}/accuracy"] == stored.scalars[f"recorder/val_{name}/accuracy"]


LEFT_OUT = {
    "ignore_index": lambda m, x, y: F.cross_entropy(m.a(x), y, ignore_index=9),
    "rows before the model": lambda m, x, y: F.cross_entropy(m.a(x[y != 9]), y[y != 9]),
    "rows of the logits": lambda m, x, y: F.cross_entropy(m.a(x)[y != 9], y[y != 9]),
    "rows of the classes": lambda m, x, y: m.a(x).argmax(1)[y != 9] == y[y != 9],
    "class by class": lambda m, x, y: [m.a(x)[y == n].argmax(1) == y[y == n] for n in range(4)],
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_samples_that_the_step_leaves_out_are_left_out(name):
    x, y = rows(48), torch.randint(4, (48,)).masked_fill(torch.arange(48) % 5 == 0, 9)
    module = Stepping(LEFT_OUT[name])
    _, stored = validate(module, (x, y), xai.Interventions({"mirrored": mirrored}))
    assert stored.ledger()["id"].to_pylist() == torch.where(y != 9)[0].tolist()
    assert predictions(stored) == module.a(x[y != 9]).argmax(1).tolist()
    expected = module.a(mirrored(x[y != 9])).argmax(1).tolist()
    assert stored.ledger()["interventions/mirrored/prediction"].to_pylist() == expected


def test_labels_and_inputs_are_those_that_the_step_uses():
    x, y = rows(), torch.randint(4, (49,))
    module = Stepping(lambda m, name, other, x, y: F.cross_entropy(m.a(x), y - 1))
    _, stored = validate(module, (torch.arange(49), y.roll(1), x, y + 1), xai.Saliency())
    assert stored.ledger()["label"].to_pylist() == y.tolist()
    assert stored.arrays("saliency/val/")["maps"].shape == (32, 8)


def test_classes_of_minus_one_and_one():
    x, y = rows(), torch.randint(2, (49,))
    module = Stepping(lambda m, x, y: m.one(x)[:, 0].sign() == y)
    scalars, _ = validate(module, (x, 2.0 * y - 1))
    assert scalars["recorder/val/accuracy"] == ((module.one(x)[:, 0] > 0) == y).double().mean()


def test_a_step_that_sorts_its_batch_keeps_each_id_with_its_sample():
    def step(m, x, y):
        order = x[:, 0].argsort()
        return F.cross_entropy(m.a(x[order]), y[order])

    x, module = rows(), Stepping(step)
    ledger = validate(module, (x, torch.randint(4, (49,))))[1].ledger().sort_by("id")
    assert ledger["prediction"].to_pylist() == module.a(x).argmax(1).tolist()


def test_an_auxiliary_loss_and_a_reconstruction_give_way_to_the_decision():
    def step(m, x, y):
        both = m.both(x)
        loss = F.cross_entropy(both["aux"], y) + F.mse_loss(m.encoder(x)[:, :8], x)
        m.log("sure", (both["main"].softmax(1).amax(1) > 0.9).float().mean())
        return loss, both["main"].argmax(1) == y

    x, module = rows(), Stepping(step)
    assert (
        predictions(validate(module, (x, torch.randint(4, (49,))))[1])
        == module.both(x)["main"].argmax(1).tolist()
    )


@pytest.mark.parametrize("inputs", [None, lambda batch: batch[0].float() / 255])
def test_integer_inputs_that_the_step_scales(inputs):
    x = torch.randint(256, (49, 1, 2, 4), dtype=torch.uint8)
    module = Stepping(lambda m, x, y: F.cross_entropy(m.a((x.float() / 255).flatten(1)), y))
    arrays = validate(module, (x, torch.arange(49) % 4), xai.Recorder(inputs), xai.Saliency())[1].arrays(
        "saliency/val/"
    )
    expected = module.a.weight[arrays["labels"]].abs().view(-1, 2, 4).detach() / (1 if inputs else 255)
    assert arrays["maps"] == pytest.approx(expected.numpy(), rel=1e-4)


def test_a_step_with_an_autocast_of_its_own():
    x, module = rows(), Stepping(lambda m, x, y: F.cross_entropy(halved(m, x), y))
    _, stored = validate(module, (x, torch.arange(49) % 4), xai.Interventions({"mirrored": mirrored}))
    assert (
        stored.ledger()["interventions/mirrored/prediction"].to_pylist()
        == halved(module, 1 - x).argmax(1).tolist()
    )


def test_a_checkpoint_as_the_reference_goes_the_same_way_with_its_own_weights():
    predict, x = PREDICTIONS["cosine"], rows()
    module, other = Stepping(comparing(predict)), Stepping(None)
    torch.save(other.state_dict(), "other.pt")
    for reference in ("other.pt", other):
        _, stored = validate(module, (x, predict(module, x)), xai.PairedErrors(reference))
        assert stored.ledger()["paired/reference"].to_pylist() == predict(other, x).tolist()


def test_replaying_changes_nothing_that_the_step_writes_to():
    def step(m, x, y):
        m.scratch[: len(x)] = m.a(x)
        return F.cross_entropy(m.scratch[: len(x)], y)

    x, module = rows(48), Stepping(step)
    module.scratch = torch.zeros(16, 4)
    validate(module, (x, torch.arange(48) % 4), xai.Interventions({"mirrored": mirrored}))
    assert torch.equal(module.scratch, module.a(x[32:]))


def test_no_activation_outlives_its_use_and_no_batch_its_step():
    seen = []

    def step(m, x, y):
        assert all(one.expired() for one in seen)
        large = x[:, :, None] * x[:, None]
        hidden = StorageWeakRef(large.untyped_storage())
        logits = m.a(large.sum(1))
        del large
        assert hidden.expired()
        seen.append(StorageWeakRef(logits.untyped_storage()))
        F.cross_entropy(logits, y)

    gc.disable()
    try:
        scalars, _ = validate(Stepping(step), (rows(48), torch.arange(48) % 4), xai.Saliency())
    finally:
        gc.enable()
    assert scalars["recorder/val/count"] == 48


BEFORE = [
    lambda x: x,
    lambda x: x.view(len(x), 2, 4).transpose(1, 2).reshape(x.shape[0], -1),
    lambda x: (x - 0.5).abs().sqrt(),
    lambda x: x.clone().mul_(2).sub_(0.5),
    lambda x: x / x.max(),
    lambda x: x - x.mean(0),
    lambda x: x * 2 if x.mean() > 0.5 else x,
    lambda x: x / x.max().item(),
    lambda x: torch.from_numpy(x.numpy() ** 2),
    lambda x: x.roll(1, 0),
]
AFTER = [
    lambda z: z,
    lambda z: z / 3,
    lambda z: -z,
    lambda z: z + PRIOR,
    lambda z: z.softmax(1),
    lambda z: z.softmax(0),
    lambda z: z[:, [2, 0, 3, 1]],
    lambda z: z.clamp(-1, 1),
    lambda z: torch.tensor(z.tolist()) - PRIOR,
]
DECIDE = [
    lambda z: z.argmax(1),
    lambda z: z.min(-1).indices,
    lambda z: z.topk(2)[1][:, 1],
    lambda z: z.sort(descending=True)[1][:, 0],
    lambda z: 3 - z.argmax(1),
    lambda z: (z[:, 0] > 0.3).long(),
    lambda z: (z[:, 1] > z[:, 1].median()).long(),
    lambda z: (z[:, :3] > 0.1).sum(1),
    lambda z: ((z[:, 0] > 0) & (z[:, 1] > 0)).long(),
    lambda z: z.argmax(1).where(z.amax(1) > 0.4, 0),
    lambda z: torch.as_tensor((z.numpy() + PRIOR.numpy()).argmax(1)),
]


def random_step(draw):
    # Half of the time a piece is one of the first, which can always be followed.
    before, after, decide = (
        draw.choice(pieces[: draw.choice([4, None])]) for pieces in (BEFORE, AFTER, DECIDE)
    )
    scores, has_loss = draw.choice(list(SCORES.values())), draw.random() < 0.5

    def predict(m, x, y=None):
        logits = scores(m, before(x))
        if has_loss and y is not None:
            F.cross_entropy(logits, y)
        return decide(after(logits))

    return predict


def test_random_steps_are_followed_or_refused_and_never_misread():
    outcomes = []
    for seed in range(120):
        torch.manual_seed(seed)
        predict, x, conditions = (
            random_step(random.Random(seed)),
            rows(21),
            xai.Interventions({"mirrored": mirrored}),
        )
        module = Stepping(lambda m, x, y, predict=predict: m.kept.append(own := predict(m, x, y)) or own == y)
        conditions.optional = True
        try:
            _, stored = validate(module, (x, torch.randint(2, (21,))), conditions, batch_size=8)
        except ValueError as error:
            assert "Recorder(" in str(error), seed
            outcomes.append("refused")
            continue
        assert predictions(stored) == torch.cat(module.kept).tolist(), seed
        outcomes.append("asked" if "interventions" in stored.callbacks else "recorded")
        if outcomes[-1] == "asked":
            with torch.no_grad():
                expected = torch.cat([predict(module, part) for part in mirrored(x).split(8)])
            found = torch.tensor(stored.ledger()["interventions/mirrored/prediction"].to_pylist())
            assert (found == expected).all() or tied(predict), seed
    assert outcomes.count("asked") > 45 and outcomes.count("recorded") > 10 and "refused" in outcomes


def tied(predict):
    """Among equal scores, each of torch's rankings prefers another."""
    return AFTER[7] in [cell.cell_contents for cell in predict.__closure__]


def test_a_head_can_be_replaced_between_passes():
    x, module = rows(), Stepping(lambda m, x, y: F.cross_entropy(m.a(x), y))
    callback = xai.Saliency()
    for _ in range(2):
        module.a = nn.Linear(8, 4)
        assert (
            predictions(validate(module, (x, torch.arange(49) % 4), callback)[1])
            == module.a(x).argmax(1).tolist()
        )
