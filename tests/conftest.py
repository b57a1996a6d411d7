import logging
import os
import sys
from pathlib import Path

import pytest
import torch

collect_ignore = ["devices/simulator.py"]  # importing it changes torch


def pytest_addoption(parser):
    choices = "cpu", "cuda", "mps", "simulated-cuda", "simulated-mps"
    parser.addoption("--device", choices=choices, default="cpu", help="where each Trainer of one device runs")


def pytest_configure(config):
    torch.set_num_threads(1)  # the tests run in parallel processes
    os.environ["OMP_NUM_THREADS"] = "1"  # and so do the programs that they start
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    name = config.getoption("device")
    config.device = torch.device("cpu" if name.startswith("simulated") else name)
    if name.startswith("simulated"):
        sys.path.append(str(Path(__file__).parent / "devices"))
        import simulator

        simulator.like_mps, config.device = name.endswith("mps"), simulator.DEVICE
        _redirect(lightning.Trainer, simulator.trainer_options)
    elif name != "cpu":
        # The tests' tolerances are those of float32.
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
        _redirect(lightning.Trainer, lambda precision: {"accelerator": name, "devices": 1})


def _redirect(trainer, options):
    plain = trainer.__init__

    def on_the_device(self, **given):
        alone = given.get("strategy", "auto") == "auto" and given.get("devices", 1) == 1
        plain(self, **given | (options(given.get("precision")) if alone else {}))

    trainer.__init__ = on_the_device


@pytest.fixture
def device(pytestconfig):
    if pytestconfig.device.type == "cpu":
        pytest.skip("needs --device")
    return pytestconfig.device


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
