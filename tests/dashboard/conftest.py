import pytest
from browsing import CHROMIUM, tensorboard
from playwright.sync_api import sync_playwright
from runs import make_run


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    make_run(folder, "first", epochs=12)
    make_run(folder, "second", seed=1)
    return folder


@pytest.fixture(scope="session")
def address(logs):
    with tensorboard(logs, "--path_prefix=/behind/proxy") as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert not errors and all(frame.title() != "hacked" for frame in page.frames)
    page.close()
