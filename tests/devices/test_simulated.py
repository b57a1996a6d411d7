"""The contract and the tests of devices, on the simulator."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_xai.model.batching import in_batches

TESTS = Path(__file__).parents[1]
SUITES = (
    TESTS / "callbacks/test_contract.py",
    TESTS / "devices/test_on_a_device.py",
    f"{TESTS}/tasks/test_contract_of_tasks.py::test_training_is_bit_identical_and_each_name_was_promised",
)
# The simulated MPS refuses all that the simulated CUDA does, and float64 too, so CUDA gets fewer tests.
# Every callback runs on both. For the whole contract, use `tests/run --device=simulated-mps`.
CHOSEN = {
    "simulated-mps": "test_on_a_device or of_tasks or leaves or options1 or (agree and 3-)",
    "simulated-cuda": "test_on_a_device or leaves or options3 or (agree and 1-)",
}


@pytest.mark.slow
@pytest.mark.parametrize("device", CHOSEN)
def test_on_the_simulator(device):
    options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--device={device}", "-k", CHOSEN[device]
    done = subprocess.run([sys.executable, "-m", "pytest", *options, *SUITES], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 5 GB)",
        "CUDA error: out of memory",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_each_way_to_run_out_of_memory_halves_the_batch(message):
    def work(rows):
        if rows.stop - rows.start > 2:
            raise RuntimeError(message)
        return torch.arange(8)[rows]

    assert torch.cat(in_batches(work, 8, 8)).tolist() == list(range(8))
