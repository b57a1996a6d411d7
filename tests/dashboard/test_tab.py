"""A real TensorBoard over real runs, in headless Chromium."""

import json
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from browsing import MARKS, open_tab, show, tensorboard
from kit import column, evaluate, sentiment
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from runs import CLASSES, HOSTILE, make_run
from sklearn.metrics import confusion_matrix
from torch import nn, tensor

import lightning_xai as xai
from lightning_xai.cli import main

pytestmark = MARKS


def right(stored):
    return column(stored.ledger(), "label") == column(stored.ledger(), "prediction")


def test_the_slider_reaches_every_pass(page, address, logs):
    tab = open_tab(page, address, run="first")
    expect(tab.get_by_text("recorder/val/count is 90, within min=90 (the weights")).to_be_visible()
    for stored in xai.load_run(logs / "first").passes:
        tab.get_by_label("Pass", exact=True).fill(str(stored.epoch))
        expect(tab.locator("output")).to_have_text(f"epoch {stored.epoch}")
        expect(tab.get_by_text(stored.findings["interventions/val/worst"])).to_be_visible()


def test_slices_sort_filter_and_lead_to_their_errors(page, address, logs):
    tab, stored = open_tab(page, address, run="first"), xai.load_run(logs / "first").last()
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
    expect(tab.locator(".sample .id")).to_have_text([f"id {one}" for one in ids])
    expect(tab.locator(".sample img")).to_have_count(len(ids))


def test_two_runs_are_paired_and_a_cell_shows_its_samples(page, address, logs):
    tab, (a, b) = (
        open_tab(page, address, run="first"),
        (right(xai.load_run(logs / name).last()) for name in ("first", "second")),
    )
    show(tab, "Paired errors")
    tab.get_by_label("Run B").select_option("second")
    expect(tab.locator(".cell b")).to_have_text(
        [str(cell.sum()) for cell in (a & b, a & ~b, ~a & b, ~a & ~b)]
    )
    tab.get_by_text("Only A is right").click()
    expect(tab.locator(".sample")).to_have_count(min(int((a & ~b).sum()), 24))
    shown = {int(text.removeprefix("id ")) for text in tab.locator(".sample .id").all_inner_texts()}
    assert shown and shown <= set(np.flatnonzero(a & ~b))


def test_conditions_and_explanations(page, address, logs):
    tab, run = open_tab(page, address, run="first"), xai.load_run(logs / "first")
    show(tab, "Conditions")
    expected = [f"{stored.scalars['interventions/val/a%2Fb/accuracy']:.2f}" for stored in run.passes]
    expect(tab.locator(".heat").first.get_by_role("row", name="a/b").locator("td")).to_have_text(expected)
    expect(tab.locator(".sheet").first.locator("img")).to_have_count(12)
    expect(tab.locator(".heat").first.get_by_role("row", name="fgsm at 1/255").locator("td")).to_have_count(
        12
    )
    show(tab, "Explanations")
    tab.get_by_label("Method").select_option("saliency")
    tab.get_by_label("Order").select_option("most drifted first")
    ids = run.last().table("saliency/val/probes")["id"].to_pylist()
    expect(tab.locator(".pair .id")).to_have_text([f"id {one}" for one in ids])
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
    tab = open_tab(page, address, run="first")
    expect(tab.locator("html")).to_have_attribute("data-theme", "light")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(tab.locator("html")).to_have_attribute("data-theme", "dark")


def test_it_fills_while_training_runs_under_the_other_loader(page, tmp_path):
    class Rule(nn.Module):
        def forward(self, texts):
            return tensor(sentiment(texts))

    with tensorboard(tmp_path, "--load_fast=false") as url:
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
        expect(tab.get_by_label("Run", exact=True).locator("option")).to_have_text(
            ["later", "texts"], timeout=20_000
        )
        expect(tab.get_by_text("New run: later")).to_be_visible()
        expect(tab.locator(".words")).to_have_text(batch["text"][0])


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
    expect(page.get_by_role("tab").first).to_be_visible()
    for name, evidence in {
        "Paired errors": ".sample img",
        "Slices": ".track",
        "Confusions": ".matrix",
        "Conditions": ".sheet img",
        "Explanations": ".probe img",
        "Tables": ".grid",
        "Overview": "canvas",
    }.items():
        show(page, name)
        expect(page.locator(evidence).first).to_be_visible()
        expect(page.locator(".error")).to_have_count(0)
    assert sum(not url.startswith("data:") for url in requests) == 1


def test_the_confusion_matrix_opens_its_samples(page, address, logs):
    tab, rows = open_tab(page, address, run="first", view="Confusions"), xai.load_run(logs / "first").ledger()
    counts = confusion_matrix(column(rows, "label"), column(rows, "prediction"))
    expect(tab.locator(".matrix tbody td")).to_have_text([str(one or "") for one in counts.ravel()])
    said = counts[2].argmax()
    tab.locator(".matrix tbody td").nth(6 + int(said)).click()
    inside = column(rows, "id")[(column(rows, "label") == 2) & (column(rows, "prediction") == said)]
    expect(tab.get_by_role("heading", name="猫")).to_be_visible()
    expect(tab.locator("[aria-busy=true]")).to_have_count(0)
    assert {one[3:] for one in tab.locator(".sample .id").all_inner_texts()} <= set(inside)


def test_a_samples_page_and_the_address_that_holds_it(page, address, logs, browser):
    tab, run = (
        open_tab(page, address, run="first", view="Explanations", method="saliency"),
        xai.load_run(logs / "first"),
    )
    tab.get_by_label("Pass", exact=True).fill("5")
    key = run.passes[5].arrays("saliency/val/")["ids"][0]
    tab.locator(".pair").first.click()
    lines = [one.ledger().to_pandas().set_index("id").loc[key] for one in run.passes]

    def check(tab):
        expect(tab.get_by_role("heading", name=f"Sample {key}")).to_be_visible()
        expect(tab.locator("output")).to_have_text("epoch 5")
        expect(tab.locator(".steps small")).to_have_text([f"{one['confidence']:.2f}" for one in lines])

    check(tab)
    expect(tab.locator(".facts").get_by_role("row", name="site")).to_contain_text(lines[5]["site"])
    expect(tab.locator(".grid").get_by_role("row", name="a/b")).to_contain_text(
        CLASSES[lines[5]["interventions/a%2Fb/prediction"]]
    )
    held = lines[5]["fgsm/epsilon=0.003922/correct"]
    expect(tab.locator(".grid").get_by_role("row", name="at 1/255")).to_contain_text(
        "stays right" if held else "wrong"
    )
    expect(tab.locator(".frames").first.locator("figcaption span:first-child")).to_have_text(
        ["anchors, epoch 5", "saliency, epoch 5"]
    )
    page.reload()
    check(tab)
    (colleague := browser.new_page()).goto(page.url)
    check(colleague.frame_locator("iframe[src*='xai']"))
    colleague.close()
    page.evaluate("history.back()")
    expect(tab.get_by_label("Method")).to_have_value("saliency")
    expect(tab.locator("output")).to_have_text("epoch 5")


def test_drift_from_the_first_pass(page, address, logs):
    tab = open_tab(page, address, run="first", view="Explanations", method="saliency", order="drift")
    tab.get_by_label("Drift from").select_option("the first pass")
    first, *_, last = (one.arrays("saliency/val/")["maps"] for one in xai.load_run(logs / "first").passes)
    drifts = xai.functional.drift(tensor(first), tensor(last)).distance.sort(descending=True).values
    expect(tab.locator(".drift")).to_have_text([f"drift {one:.3f}" for one in drifts])
    expect(tab.get_by_text("first, epoch 0")).to_have_count(6)


def test_a_server_that_is_slow_or_away(page, address):
    tab, held = open_tab(page, address, run="first"), []
    expect(gate := tab.get_by_text("recorder/val/count is 90")).to_be_visible()
    page.route("**/view?*", lambda route: route.abort())
    expect(away := tab.get_by_text("TensorBoard does not answer. What")).to_be_visible()
    page.wait_for_timeout(300)
    expect(gate).to_be_visible()
    show(tab, "Explanations")
    expect(tab.get_by_role("alert")).to_have_text("TensorBoard does not answer.")
    page.unroute("**/view?*")
    expect(away).to_have_count(0)
    expect(tab.locator(".pair")).to_have_count(6)
    page.route("**/view?*probes*", lambda route: held.append(route))
    tab.get_by_label("Pass", exact=True).fill("3")
    expect(tab.locator(".loading")).to_be_visible()
    expect(tab.locator("[aria-busy=true]:has(.pair)")).to_have_css("opacity", "0.12")
    page.unroute_all(behavior="ignoreErrors")


def test_either_run_of_a_comparison_is_set_against_the_other(page, logs):
    assert main(["compare", str(logs / "first"), str(logs / "second"), "-o", "page.html"]) == 0
    a, b = (right(xai.load_run(logs / name).last()) for name in ("first", "second"))
    page.goto(Path("page.html").resolve().as_uri())
    page.get_by_label("Run", exact=True).select_option(index=1)
    expect(page.get_by_role("heading", name="B is the chosen pass")).to_be_visible()
    expect(page.locator(".cell", has_text="Only B is right").locator("b")).to_have_text(str((b & ~a).sum()))
