import pytest
from runs import make_run


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    make_run(folder, "first", epochs=12)
    make_run(folder, "second", seed=1)
    return folder
