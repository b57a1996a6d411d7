"""What every callback promises. The classes are found, so a new one is tested without being listed."""

import copy
import inspect
import pickle
import random
import re

import numpy as np
import pytest
import torch
from kit import (
    OBSERVERS,
    Module,
    classes_for,
    evaluate,
    every_observer,
    figures,
    fit,
    fit_one,
    loader,
    make,
    network,
    passes,
    trainer,
)
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai
from lightning_xai.dashboard.library import Library
from lightning_xai.dashboard.views import Views

each_callback = pytest.mark.parametrize("kind", OBSERVERS, ids=lambda kind: kind.__name__)


@each_callback
@pytest.mark.parametrize("classes", [1, 3])
def test_fit_validate_test_and_evaluate_agree(kind, classes):
    if kind is xai.TrainingAudit or classes > classes_for(kind):
        pytest.skip("it needs a training, or two classes")
    module, data = Module(network(classes)), loader(classes=classes)
    fitting = trainer(make(kind), max_epochs=1)
    fitting.fit(module, loader(classes=classes, seed=1), data)
    expected = pytest.approx(figures(passes(fitting)[0].scalars), nan_ok=True)
    assert figures(trainer(make(kind)).validate(module, data, verbose=False)[0]) == expected
    (tested,) = trainer(make(kind)).test(module, data, verbose=False)
    assert figures({name.replace("/test/", "/val/"): value for name, value in tested.items()}) == expected
    assert figures(evaluate(module.net, data, make(kind)).scalars) == expected
    assert tested[f"{kind.default_name}/test/seconds"] > 0


@each_callback
def test_name_and_schedule(kind):
    callback = make(kind, name="mine", every_n_epochs=2)
    fitted = fit_one(callback, max_epochs=5)
    assert [stored.epoch for stored in passes(fitted) if "mine/val/seconds" in stored.scalars] == [1, 3, 4]
    promised = [
        re.escape(name).replace(r"\{\}", ".*") for name in [*callback.scalar_names(fitted), "seconds"]
    ]
    logged = [name.split("/", 2)[2] for name in fitted.callback_metrics if name.startswith("mine/")]
    assert len(logged) > 1 and all(re.fullmatch("|".join(promised), name) for name in logged)


@each_callback
def test_a_used_callback_pickles_without_the_model(kind):
    callback = make(kind)
    fit_one(callback)
    pickled = pickle.dumps(callback)
    assert b"BatchNorm2d" not in pickled
    assert pickle.loads(pickled).state_dict() == callback.state_dict()
    assert inspect.getdoc(kind).count("Args:") == 1


def test_neither_list_order_nor_batch_size_changes_a_result():
    expected = figures(passes(fit(*every_observer()))[-1].scalars)
    assert figures(passes(fit(*reversed(every_observer())))[-1].scalars) == pytest.approx(
        expected, nan_ok=True
    )
    rebatched = passes(fit(*every_observer(), validation=loader(batch_size=7)))[-1]
    assert figures(rebatched.scalars) == pytest.approx(expected, abs=1e-4, nan_ok=True)


class Manual(Module):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def noisy(pixels):
    return (pixels + (random.random() + np.random.rand() + torch.rand(()).item()) / 100).clamp(0, 1)


def state_of(module):
    parts = list(module.modules())
    return {
        "weights": {name: value.tolist() for name, value in module.state_dict().items()},
        "gradients": [p.grad if p.grad is None else p.grad.tolist() for p in module.parameters()],
        "flags": [p.requires_grad for p in module.parameters()] + [part.training for part in parts],
        "hooks": [(len(p._forward_hooks), len(p._forward_pre_hooks), "forward" in vars(p)) for p in parts],
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
    }


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
@pytest.mark.parametrize(
    ("style", "options"),
    [
        (Module, {}),
        (Module, {"accumulate_grad_batches": 3, "val_check_interval": 2}),
        (Manual, {"val_check_interval": 3}),
        (Module, {"precision": "bf16-mixed"}),
    ],
)
def test_training_is_bit_identical(style, options):
    def train(*callbacks):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        module = style(network(dropout=0.3))
        module.net[1].eval()
        module.net[0].requires_grad_(False)
        trainer(*callbacks, **options).fit(module, loader(64, shuffle=True), loader(shuffle=True))
        return state_of(module)

    others = xai.Interventions({"noisy": noisy}, name="own"), xai.PairedErrors(network(seed=1), name="other")
    assert train(*every_observer(), *others, xai.Gate("recorder/val/count", min=0)) == train()


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true"])
def test_evaluate_leaves_the_model_and_the_data_as_they_were(precision, pytestconfig):
    if precision == "64-true" and pytestconfig.getoption("device").endswith("mps"):
        pytest.skip("this device has no float64")
    net, (pixels, labels) = network(dropout=0.3), loader().dataset.tensors
    net[1].eval()
    net(pixels).sum().backward()
    before, original = state_of(net), copy.deepcopy(pixels)
    evaluate(net, [(pixels, labels)], *every_observer(), precision=precision)
    assert state_of(net) == before and torch.equal(pixels, original)


def test_an_error_in_the_step_leaves_nothing_on_the_model():
    class Failing(Module):
        def validation_step(self, batch, batch_idx):
            self(batch[0][:, :1])

    module = Failing()
    before = state_of(module)["hooks"]
    with pytest.raises(RuntimeError, match="channels"):
        trainer(*every_observer()).validate(module, DataLoader(TensorDataset(*loader().dataset.tensors)))
    assert state_of(module)["hooks"] == before


def test_two_callbacks_of_one_kind_need_two_names():
    with pytest.raises(RuntimeError, match=r"more than one stateful callback"):
        fit(xai.Saliency(), xai.Saliency())
    with pytest.raises(ValueError, match="Set `name=`"):
        fit(xai.Saliency(), xai.GradCAM(name="saliency"))


@pytest.mark.parametrize("name", ["a", "z"])
def test_any_callback_can_slice_by_a_column_that_another_derives(name):
    stored = passes(fit(xai.SliceMetrics("suspects/times_wrong", name=name), xai.SuspectLabels()))[-1]
    assert stored.scalars[f"{name}/val/suspects%2Ftimes_wrong=0/accuracy"] == 1


def test_no_callback_can_change_the_ledger():
    class Meddling(xai.Calibration):
        def report(self, current):
            current.ledger = current.ledger[:1]

    with pytest.raises(AttributeError, match="ledger"):
        evaluate(network(), loader(), Meddling())


def test_readers_take_a_subclass_for_what_it_extends(capsys):
    def answers(*kinds):
        folder = fit(*(kind() for kind in kinds), xai.Findings()).log_dir
        views = Views(Library.under(folder))
        return (
            views.paired(".", 2, ".", 1)["slices"],
            views.answer('["probes", ".", 2, "occlusion"]'),
            capsys.readouterr().out.split("\n")[0],
        )

    kinds = xai.Recorder, xai.SliceMetrics, xai.Occlusion
    assert answers(*(type("Mine", (kind,), {}) for kind in kinds)) == answers(*kinds)
