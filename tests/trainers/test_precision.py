"""Other precisions and compiled models."""

import lightning as L
import numpy as np
import pytest
import torch
from kit import Module, every_observer, figures, fit, images, loader, one_per_family, passes, trainer
from torch._dynamo.testing import CompileCounterWithBackend


def validated(module, **options):
    run = trainer(*every_observer(), **options)
    run.validate(module, loader(), verbose=False)
    return passes(run)[0]


@pytest.mark.filterwarnings("ignore:.*16-mixed")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true", "64-true"])
def test_results_are_those_of_the_trainers_precision(precision):
    run = trainer(*every_observer(), precision=precision, devices=1)
    module, (pixels, labels) = Module(), images()
    run.validate(module, loader(batch_size=40), verbose=False)
    stored, plugin, device = passes(run)[0], run.precision_plugin, run.strategy.root_device
    source = plugin.convert_input(pixels).to(device).requires_grad_()
    with plugin.forward_context():
        logits = module.eval().to(device)(source)
    (gradient,) = torch.autograd.grad(logits[range(40), labels].sum(), source)
    assert stored.ledger()["prediction"].to_pylist() == logits.argmax(1).tolist()
    arrays = stored.arrays("saliency/val/")
    expected = gradient.abs().amax(1).float().cpu().numpy()[arrays["ids"].astype(int)]
    assert arrays["maps"] == pytest.approx(expected, abs=0.02 * float(expected.max()))
    exact = validated(Module())
    for name in ("grad_cam/val/maps", "occlusion/val/maps"):
        assert np.corrcoef(stored.arrays()[name].ravel(), exact.arrays()[name].ravel())[0, 1] > 0.95


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_gives_the_same_and_is_not_compiled_again(whole):
    def train(*callbacks):
        torch.compiler.reset()
        module, counter = Module(), CompileCounterWithBackend("aot_eager")
        if whole:
            module = torch.compile(module, backend=counter)
        else:
            module.net = torch.compile(module.net, backend=counter)
        return fit(*callbacks, module=module, max_epochs=3), sum(
            "conv" in graph.code for graph in counter.graphs
        )

    if whole and L.__version__.startswith("2.4") and torch.__version__.startswith("2.6"):
        pytest.skip("these two cannot compile `self.log`, also without our callbacks")
    (compiled, count), eager = train(*one_per_family()), fit(*one_per_family(), max_epochs=3)
    expected = figures(passes(eager)[-1].scalars)
    assert figures(passes(compiled)[-1].scalars) == pytest.approx(expected, abs=1e-3, nan_ok=True)
    assert count == train()[1] > 0
