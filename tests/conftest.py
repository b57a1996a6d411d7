import logging

import pytest
import torch


def pytest_configure():
    torch.set_num_threads(1)  # the tests run in parallel processes
    import lightning  # noqa: F401

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
