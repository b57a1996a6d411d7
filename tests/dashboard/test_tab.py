"""A real TensorBoard over real runs, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from kit import column, evaluate, sentiment
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect, sync_playwright
from runs import HOSTILE, make_run
from torch import nn, tensor

import lightning_xai as xai
from lightning_xai.cli import main

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"),
    pytest.mark.xdist_group("dashboard"),
]
expect.set_options(timeout=15_000)


@contextmanager
def tensorboard(folder, *flags):
    command = [
        Path(sys.executable).with_name("tensorboard"),
        "--logdir",
        folder,
        "--host=127.0.0.1",
        "--port=0",
    ]
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as file:
        process = subprocess.Popen([*command, *flags], stderr=file, env=os.environ | {"TMPDIR": scratch})
        try:
            deadline = time.monotonic() + 60
            while not (found := re.search(r"http://127\S+ ", log.read_text())):
                assert time.monotonic() < deadline and process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield found[0].strip()
        finally:
            process.kill()  # TensorBoard sometimes hangs on a polite signal; its data server ends with it
            process.wait()


@pytest.fixture(scope="module")
def address(logs):
    with tensorboard(logs) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert not errors and all(frame.title() != "hacked" for frame in page.frames)
    page.close()


def open_tab(page, url):
    page.goto(f"{url}#xai")
    return page.frame_locator("iframe[src*='xai']")


def show(tab, name):
    tab.get_by_role("tab", name=name).click()


def right(stored):
    return column(stored.ledger(), "label") == column(stored.ledger(), "prediction")


def test_the_slider_reaches_every_pass(page, address, logs):
    tab = open_tab(page, address)
    expect(tab.get_by_text("recorder/val/count is 90, within min=90 (the weights")).to_be_visible()
    for stored in xai.load_run(logs / "first").passes:
        tab.get_by_label("Pass", exact=True).fill(str(stored.epoch))
        expect(tab.locator("output")).to_have_text(f"epoch {stored.epoch}")
        expect(tab.get_by_text(stored.findings["interventions/val/worst"])).to_be_visible()


def test_slices_sort_filter_and_lead_to_their_errors(page, address, logs):
    tab, stored = open_tab(page, address), xai.load_run(logs / "first").last()
    tab.get_by_text("The worst slice is").click()
    names = tab.locator(".grid td:first-child")
    expect(tab.locator(".grid .chosen td:first-child")).to_have_text(
        stored.table("slices/val/table")["slice"][0].as_py()
    )
    for first in (f"label={HOSTILE}", "site=left"):
        tab.get_by_role("button", name="count").click()
        expect(tab.locator(".grid td:nth-child(2)").first).to_have_text(
            "60" if first == "site=left" else "30"
        )
    tab.get_by_placeholder("Filter slices").fill("<IMG")
    expect(names).to_have_text([f"label={HOSTILE}"])
    tab.get_by_placeholder("Filter slices").fill("left")
    names.click()
    errors = stored.ledger().filter(~right(stored) & (column(stored.ledger(), "site") == "left"))
    ids = errors.sort_by([("confidence", "descending")])["id"].to_pylist()[:24]
    expect(tab.locator(".sample .note")).to_have_text([f"id {one}" for one in ids])
    expect(tab.locator(".sample img")).to_have_count(len(ids))


def test_two_runs_are_paired_and_a_cell_shows_its_samples(page, address, logs):
    tab, (a, b) = (
        open_tab(page, address),
        (right(xai.load_run(logs / name).last()) for name in ("first", "second")),
    )
    show(tab, "Paired errors")
    tab.get_by_label("Run B").select_option("second")
    expect(tab.locator(".cell b")).to_have_text(
        [str(cell.sum()) for cell in (a & b, a & ~b, ~a & b, ~a & ~b)]
    )
    tab.get_by_text("Only A is right").click()
    expect(tab.locator(".sample")).to_have_count(min(int((a & ~b).sum()), 24))
    shown = {int(text.removeprefix("id ")) for text in tab.locator(".sample .note").all_inner_texts()}
    assert shown and shown <= set(np.flatnonzero(a & ~b))


def test_conditions_and_explanations(page, address, logs):
    tab, run = open_tab(page, address), xai.load_run(logs / "first")
    show(tab, "Conditions")
    expected = [f"{stored.scalars['interventions/val/a%2Fb/accuracy']:.2f}" for stored in run.passes]
    expect(tab.locator(".heat").first.get_by_role("row", name="a/b").locator("td")).to_have_text(expected)
    expect(tab.locator(".sheet img")).to_have_count(12)
    show(tab, "Explanations")
    tab.get_by_label("Method").select_option("saliency")
    tab.get_by_label("Order").select_option("most drifted first")
    ids = run.last().table("saliency/val/probes")["id"].to_pylist()
    expect(tab.locator(".pair > p .note")).to_have_text([f"id {one}" for one in ids])
    tab.get_by_label("Beside").select_option("second")
    expect(tab.locator(".map")).to_have_count(12)
    tab.get_by_label("Opacity").fill("0.25")
    expect(tab.locator(".map").first).to_have_css("opacity", "0.25")
    tab.get_by_role("button", name="Play").click()
    expect(tab.locator("output")).to_have_text("epoch 2")
    tab.get_by_role("button", name="Pause").click()
    tab.get_by_label("Method").select_option("anchors")
    expect(tab.locator(".rule")).to_have_count(12)


def test_it_follows_the_theme(page, address):
    tab = open_tab(page, address)
    expect(tab.locator("html")).to_have_attribute("data-theme", "light")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(tab.locator("html")).to_have_attribute("data-theme", "dark")


def test_it_fills_while_training_runs_under_the_other_loader_and_a_prefix(page, tmp_path):
    class Rule(nn.Module):
        def forward(self, texts):
            return tensor(sentiment(texts))

    with tensorboard(tmp_path, "--load_fast=false", "--path_prefix=/behind/proxy") as url:
        tab = open_tab(page, url)
        expect(tab.get_by_text("No pass is stored")).to_be_visible()
        batch = {"text": [f"not good {HOSTILE}"], "label": tensor([2])}
        evaluate(Rule(), [batch], xai.Occlusion(), logger=TensorBoardLogger(tmp_path, "", version="texts"))
        show(tab, "Slices")
        expect(tab.locator("blockquote")).to_have_text(batch["text"][0])
        show(tab, "Explanations")
        expect(tab.locator(".words")).to_have_text(batch["text"][0])
        expect(tab.locator(".bars .against")).to_have_count(1)
        make_run(tmp_path, "later", epochs=1)
        expect(tab.get_by_label("Run", exact=True).locator("option")).to_have_text(["later", "texts"])


@pytest.mark.parametrize(
    "question",
    [
        ["summary", "../logs0/first", 1],
        ["summary", "first", "../.."],
        ["table", "first", 1, "../ledger", 0],
        ["answer", "[]"],
    ],
)
def test_only_the_listed_runs_are_served(address, question):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(
            f"{address}data/plugin/xai/view?ask={urllib.parse.quote(json.dumps(question))}"
        )
    assert refusal.value.code == 400 and " no " in json.load(refusal.value)["error"]


@pytest.mark.parametrize("command", ["report", "compare"])
def test_a_report_works_alone(page, logs, command):
    runs = [str(logs / "first"), str(logs / "second")][: 1 + (command == "compare")]
    assert main([command, *runs, "-o", "page.html"]) == 0 and str(logs) not in Path("page.html").read_text()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("page.html").resolve().as_uri())
    for name, evidence in {
        "Paired errors": ".sample img",
        "Slices": ".track",
        "Conditions": ".sheet img",
        "Explanations": ".probe img",
        "Tables": ".grid",
        "Overview": "canvas",
    }.items():
        show(page, name)
        expect(page.locator(evidence).first).to_be_visible()
        expect(page.locator(".error")).to_have_count(0)
    assert sum(not url.startswith("data:") for url in requests) == 1
