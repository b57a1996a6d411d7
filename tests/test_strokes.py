"""Two linear models whose reasons are known, through the functions and through the callbacks."""

import pytest
import torch
from kit import Module, evaluate, passes, stroke_model, strokes, trainer
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai
from lightning_xai import functional as F


def change_corner(pixels, labels):
    pixels[:, :, :2, :2] = (1 - labels).view(-1, 1, 1, 1)
    return pixels


def shift(rows):
    def condition(pixels):
        pixels[:, :, 2:, 2:] = pixels[:, :, 2:, 2:].roll(rows, 2)
        return pixels

    return condition


CONDITIONS = {"corner": change_corner, "shift1": shift(1), "shift2": shift(2)}
ACCURACY = {"A": [0.0, 1.0, 1.0], "B": [1.0, 0.775, 0.5]}
REGIONS = {"corner": (0, 0, 2, 2), "stroke": (2, 2, 4, 4)}
PROBABILITIES = {"A": (0.8910, 0.1057, 0.8910), "B": (0.9589, 0.9589, 0.4995)}


def data(**options):
    return DataLoader(TensorDataset(*strokes(**options)), 16)


@pytest.mark.parametrize("kind", "AB")
def test_accuracy_under_each_condition(kind):
    effects = F.interventions(stroke_model(kind), *strokes(), CONDITIONS)
    assert [effect.accuracy for effect in effects.values()] == ACCURACY[kind]
    scalars = evaluate(stroke_model(kind), data(), xai.Interventions(CONDITIONS)).scalars
    assert scalars["recorder/val/accuracy"] == 1
    for name, accuracy in zip(CONDITIONS, ACCURACY[kind], strict=True):
        assert scalars[f"interventions/val/{name}/accuracy"] == accuracy
        assert scalars[f"interventions/val/{name}/accuracy_drop"] == pytest.approx(1 - accuracy)
        assert scalars[f"interventions/val/{name}/flip_rate"] == pytest.approx(1 - accuracy)
        assert scalars[f"interventions/val/{name}/score_change"] == pytest.approx(effects[name].score_change)


def test_condition_matrix_has_a_column_per_model():
    report = evaluate(
        stroke_model("A"), data(), xai.Interventions(CONDITIONS, references={"B": stroke_model("B")})
    )
    assert report.tables["interventions/val/condition_matrix_table"].rows.to_pydict() == {
        "condition": ["unchanged", *CONDITIONS],
        "this model": [1.0, *ACCURACY["A"]],
        "B": [1.0, *ACCURACY["B"]],
    }


def test_paired_errors_on_the_changed_corner():
    pixels, labels = strokes(changed_corner=True)
    table = F.paired_errors(*((stroke_model(kind)(pixels)[:, 0] > 0) == labels for kind in "AB"))
    assert (table.counts, table.p_value) == ((0, 0, 40, 0), pytest.approx(2**-39))
    scalars = evaluate(
        stroke_model("A"), data(changed_corner=True), xai.PairedErrors(stroke_model("B"))
    ).scalars
    assert (scalars["paired/val/only_current"], scalars["paired/val/only_reference"]) == (0, 40)
    assert scalars["paired/val/p_value"] == pytest.approx(2**-39)


@pytest.mark.parametrize("kind", "AB")
def test_probability_with_a_region_hidden(kind):
    original, *hidden = PROBABILITIES[kind]
    expected = pytest.approx([original - after for after in hidden], abs=1e-4)
    result = F.occlusion(stroke_model(kind), strokes()[0][1:2], 1, score="probability", regions=REGIONS)
    assert result.logits.sigmoid().item() == pytest.approx(original, abs=1e-4)
    assert [result.regions[name,].item() for name in REGIONS] == expected
    recorder = xai.Recorder(regions=REGIONS, probes=[1])
    report = evaluate(stroke_model(kind), data(), recorder, xai.Occlusion(score="probability"))
    assert [report.scalars[f"occlusion/val/drop/{name}"] for name in REGIONS] == expected
    assert report.ledgers["val"]["confidence"][1].as_py() == pytest.approx(original, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "score", "peak", "in_corner"),
    [("A", "logit", 1.0688, 1), ("B", "logit", 0.8026, 0), ("B", "probability", 0.0316, 0)],
)
def test_saliency(kind, score, peak, in_corner):
    maps = F.saliency(stroke_model(kind), strokes()[0][:2], score=score).values
    assert maps[1].max().item() == pytest.approx(peak, abs=1e-4)
    assert F.region_share(maps, REGIONS["corner"]).tolist() == [in_corner] * 2
    assert score == "probability" or torch.equal(maps[0], maps[1])
    validating = trainer(xai.Recorder(regions=REGIONS, probes=[1]), xai.Saliency(score=score))
    validating.validate(Module(stroke_model(kind)), data(), verbose=False)
    assert passes(validating)[0].arrays()["saliency/val/maps"].max() == pytest.approx(peak, abs=1e-4)
    assert validating.callback_metrics["saliency/val/region/corner"] == in_corner


def test_fgsm_moves_a_linear_logit_by_epsilon_times_the_l1_norm():
    model, (pixels, labels) = stroke_model("B"), strokes()
    pixels = 0.3 + 0.4 * pixels  # so that nothing is clipped
    epsilons, norm = [0.05, 0.195, 0.25], model[1].weight.abs().sum()
    margins = (model(pixels)[:, 0] * (2 * labels - 1)).detach()
    attack = F.fgsm(model, pixels, labels, epsilons)
    scalars = evaluate(model, DataLoader(TensorDataset(pixels, labels), 16), xai.FGSM(epsilons)).scalars
    for index, epsilon in enumerate(epsilons):
        after = model(attack.adversarial()[index])[:, 0] * (2 * labels - 1)
        torch.testing.assert_close(after, margins - epsilon * norm)
        assert torch.equal(attack.correct[index], margins > epsilon * norm)
        assert scalars[f"fgsm/val/epsilon={epsilon}/accuracy"] == attack.accuracy[index]
    assert attack.accuracy[0] == 1 > attack.accuracy[1] > 0 == scalars["fgsm/val/accuracy"]
