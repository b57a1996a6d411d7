"""What we cannot follow is refused, and the remedy that the refusal names works."""

import pytest
import torch
import torch.nn.functional as F
from kit import Module, evaluate, images, loader, network
from styles import PRIOR, Stepping, predictions, validate

import lightning_xai as xai

X = torch.rand(48, 8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(48) % 2


def two_heads(m, x, first, second):
    return m.a(x).argmax(1) == first, F.cross_entropy(m.b(x), second)


def test_labels_pick_one_of_several_heads():
    module, data = Stepping(two_heads), (X, Y, Y.flip(0) + 1)
    with pytest.raises(
        ValueError, match=r"2 heads with labels: .*self\.a against the batch's '1'.*self\.b .*'2'.*labels="
    ):
        validate(module, data)
    for labels, net in ((1, module.a), (2, module.b), (lambda batch: batch[2] * 1, module.b)):
        assert (
            predictions(validate(module, data, xai.Recorder(labels=labels))[1]) == net(X).argmax(1).tolist()
        )


def test_a_function_picks_one_column_of_the_labels():
    module = Stepping(lambda m, x, y: (m.a(x).argmax(1) == y[:, 0], m.b(x).argmax(1) == y[:, 1]))
    data = X, torch.stack([Y, Y], 1)
    with pytest.raises(ValueError, match="2 heads"):
        validate(module, data)
    stored = validate(module, data, xai.Recorder(labels=lambda batch: batch[1][:, 1]))[1]
    assert predictions(stored) == module.b(X).argmax(1).tolist()


def test_labels_of_a_head_that_the_step_does_not_judge():
    module = Stepping(lambda m, x, y, other: F.cross_entropy(m.both(x)["aux"], y))
    with pytest.raises(ValueError, match="compares none"):
        validate(module, (X, Y, 1 - Y), xai.Recorder(labels=2))


def in_numpy(m, x, y):
    logits = m.a(x)
    return F.cross_entropy(logits, y).item(), ((logits.numpy() - PRIOR.numpy()).argmax(1) == y.numpy()).mean()


UNCLEAR = {
    "2 heads": lambda m, x, y: [F.cross_entropy(logits, y) for logits in m.both(x).values()],
    "out of torch": in_numpy,
    "outside torch": lambda m, x, y: torch.from_numpy((m.a(x).numpy() - PRIOR.numpy()).argmax(1)) == y,
    "no loss": lambda m, x, y: m.kept.append(m.a(x) - PRIOR),
}


@pytest.mark.parametrize("message", UNCLEAR)
@pytest.mark.filterwarnings("ignore:.*predicts other classes")
def test_forward_is_the_remedy_for_a_step_that_leaves_doubt(message):
    module = Stepping(UNCLEAR[message])
    with pytest.raises(ValueError, match=rf"{message}.*Recorder\(forward="):
        validate(module, (X, Y))
    recorder = xai.Recorder(forward=lambda m, x: m.a(x) - PRIOR)
    assert (
        predictions(validate(module, (X, Y), recorder, xai.Saliency())[1])
        == (module.a(X) - PRIOR).argmax(1).tolist()
    )


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: [(m.one(x)[:, 0].sigmoid() > cut) == y for cut in (0.2, 0.6)],
        lambda m, x, y: (
            F.binary_cross_entropy_with_logits(z := m.one(x)[:, 0], 1.0 * y),
            [p > 0.2 for p in z.sigmoid().tolist()],
        ),
    ],
)
def test_threshold_is_the_remedy_for_one_that_we_cannot_see(step):
    module = Stepping(step)
    with pytest.raises(ValueError, match=r"Recorder\(threshold="):
        validate(module, (X, Y))
    stored = validate(module, (X, Y), xai.Recorder(threshold=0.2))[1]
    assert predictions(stored) == (module.one(X)[:, 0].sigmoid() > 0.2).tolist()


def test_returned_logits_must_give_what_the_step_decided():
    class Returning(Stepping):
        def validation_step(self, batch):
            logits = self.a(batch[0])
            self.log("accuracy", ((logits - 3 * PRIOR).argmax(1) == batch[1]).float().mean())
            return {"logits": logits}

    with pytest.raises(ValueError, match="other classes than the 'logits'"):
        validate(Returning(None), (X, Y))


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda x: x / x.amax(), "other samples of its batch"),
        (lambda x: x - x.mean(0), "other samples of its batch"),
        (lambda x: x / float(x.sum() / len(x)), "into Python"),
        (lambda x: torch.from_numpy(x.numpy() ** 2), "leaves torch"),
        (lambda x: x + torch.randn_like(x), "deterministic"),
    ],
)
def test_predictions_are_recorded_where_the_model_cannot_be_asked(prepare, message):
    x = X.index_fill(1, torch.tensor([0]), 1)  # as in images, each sample reaches the largest value
    module = Stepping(lambda m, x, y: m.kept.append(own := m.a(prepare(x)).argmax(1)) or own == y)
    assert (
        predictions(validate(module, (x, Y), *xai.default_callbacks())[1]) == torch.cat(module.kept).tolist()
    )
    with pytest.raises(ValueError, match=rf"{message}.*Recorder\(forward="):
        validate(module, (x, Y), xai.Saliency())


def test_a_branch_is_followed_as_long_as_the_inputs_take_it():
    module = Stepping(lambda m, x, y: F.cross_entropy(m.a(x / 255 if x.max() > 2 else x), y))
    stored = validate(module, (X, Y), xai.Interventions({"dark": lambda x: x / 2}))[1]
    assert stored.ledger()["interventions/dark/prediction"].to_pylist() == module.a(X / 2).argmax(1).tolist()
    with pytest.raises(ValueError, match=r"another branch.*Recorder\(forward="):
        validate(module, (X, Y), xai.Interventions({"bright": lambda x: x * 9}))


def test_an_ordinal_head_without_a_decision_is_refused():
    def step(module, inputs, labels):
        F.binary_cross_entropy_with_logits(module.levels(inputs), 1.0 * (labels[:, None] > torch.arange(3)))

    with pytest.raises(ValueError, match="ordinal"):
        validate(Stepping(step), (X, Y))


def test_scores_that_are_no_probabilities_are_never_read_as_such():
    class OfLogs(Module):
        def loss(self, batch):
            return torch.nn.functional.nll_loss(self(batch[0]).log(), batch[1])

    model, declared = (
        torch.nn.Sequential(network(), torch.nn.Softmax(1)).eval(),
        xai.Recorder(outputs="probabilities"),
    )
    found = evaluate(OfLogs(model), loader(), declared).ledgers["val"]["prediction"].to_pylist()
    assert found == model(images()[0]).argmax(1).tolist()
    with pytest.raises(ValueError, match="outside"):
        evaluate(network(), loader(), xai.Recorder(outputs="probabilities"))
    with pytest.raises(ValueError, match="outside"):
        xai.functional.occlusion(network(), images()[0], outputs="probabilities")


def test_votes_that_exceed_one_are_explained():
    class Voting(Module):
        def validation_step(self, batch):
            votes = self(batch[0]).exp() + 1
            self.log("accuracy", (votes.argmax(1) == batch[1]).float().mean())

    assert evaluate(Voting(), loader(), xai.Saliency()).scalars["saliency/val/empty_rate"] == 0
