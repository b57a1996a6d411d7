"""The tab over runs as people have them: sparse, flipped, of rows, renamed, remote and still going."""

import io
import shutil
import subprocess
import sys
from base64 import b64decode
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from browsing import MARKS, open_tab, show, tensorboard
from kit import Module, column, evaluate, images, loader, trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from playwright.sync_api import expect
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import lightning_xai as xai
from lightning_xai.cli import main

pytestmark = MARKS
LONG = "resnet50_imagenet_pretrained_lr0.001_bs256_cosine_augmented/version_"
CLASSES = ["a_class_name_of_forty_letters_and_signs_", "café", "x"]


class Flipping(TensorDataset):
    """Upside down in every other pass."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        pixels, label = super().__getitem__(index)
        return pixels.flip(1) if (self.reads - 1) // len(self) % 2 else pixels, label


def train(folder, name, *callbacks, data=None, epochs=1, module=None, test=False):
    logger = TensorBoardLogger(folder, "", version=name)
    own = trainer(*callbacks, max_epochs=epochs, logger=logger, num_sanity_val_steps=0)
    with suppress(xai.GateFailed):
        own.fit(module := module or Module(), loader(seed=1), data or loader())
        if test:
            own.test(module, [loader(), loader(seed=5)], verbose=False)
    return xai.load_run(own.log_dir)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, elsewhere = (tmp_path_factory.mktemp(name) for name in ("awkward", "elsewhere"))
    train(folder, "sparse", *xai.default_callbacks(class_names=CLASSES), data=loader(120, seed=1), epochs=12)
    gates = xai.Gate("second/test_1/label=2/accuracy", min=1.1), xai.Gate("fgsm/val/accuracy", min=0)
    slices = xai.SliceMetrics(), xai.SliceMetrics("label", name="second", min_count=2)
    attack = xai.FGSM([0.5 / 255, 1 / 255, 64 / 255])
    train(folder, f"{LONG}10", *slices, attack, xai.Saliency(), *gates, epochs=3, test=True)
    train(folder, f"{LONG}2", xai.Saliency(), xai.Gate("recorder/val/count", min=1))
    train(folder, "flipped", xai.Saliency(), data=DataLoader(Flipping(*images(seed=7)), 16), epochs=2)
    rows = torch.randn(60, 5, generator=torch.Generator().manual_seed(0))
    data, masker = DataLoader(StackDataset(rows, (rows[:, 0] > 0).long()), 20), xai.TabularMasker(rows)
    callbacks = xai.Saliency(), xai.LIME(masker), xai.Anchors(masker)
    evaluate(nn.Linear(5, 2), data, *callbacks, logger=TensorBoardLogger(elsewhere, "", version="rows"))
    (folder / "linked").symlink_to(elsewhere / "rows")
    (folder / "flipped/circle").symlink_to(folder)
    return folder


@pytest.fixture(scope="module")
def address(folder):
    with tensorboard(
        folder, "--path_prefix=/behind/proxy", "--load_fast=false", "--reload_interval=0"
    ) as url:
        yield url


def test_all_runs_come_first(page, address, folder):
    tab = open_tab(page, address)
    names = ["flipped", "linked", f"{LONG}2", f"{LONG}10", "sparse"]
    expect(tab.locator(".grid td:first-child")).to_contain_text(names)
    expect(tab.locator(".grid td:nth-child(2)")).to_have_text(
        ["No gates"] * 2 + ["Passed", "Failed", "No gates"]
    )
    accuracy = xai.load_run(folder / "sparse").last().scalars["recorder/val/accuracy"]
    expect(tab.get_by_role("row", name="sparse").locator("td").nth(2)).to_contain_text(f"{accuracy:.3f}")
    tab.get_by_role("button", name="verdict").click()
    expect(tab.locator(".grid td").first).to_contain_text(f"{LONG}10")
    tab.get_by_placeholder("Search runs").fill(" LEAKED ")
    expect(tab.locator(".grid tbody tr")).to_have_count(1)
    tab.locator(".grid tbody tr").click()
    expect(tab.get_by_label("Run", exact=True)).to_have_value("sparse")


def test_evidence_stays_on_passes_in_which_its_callback_did_not_run(page, address, folder):
    tab = open_tab(page, address, run="sparse")
    tab.get_by_label("Pass", exact=True).fill("6")
    alarm = xai.load_run(folder / "sparse").last("val", 4).findings["training_audit/val/alarm/leaks"]
    expect(tab.locator(".finding", has_text=alarm)).to_contain_text("epoch 4")
    show(tab, "Slices")
    expect(tab.get_by_text("From epoch 4, the nearest in which slices ran.")).to_be_visible()
    table = tab.locator(".scroll").first
    expect(table).to_contain_text(CLASSES[0])
    assert table.evaluate("box => box.scrollWidth <= box.clientWidth")
    tab.get_by_placeholder("Filter slices").fill(" CAFE ")
    expect(tab.locator(".grid td:first-child")).to_have_text(["label=café"])


def test_an_errors_page_has_its_map_and_its_neighbours(page, address, folder):
    table = xai.load_run(folder / "sparse").last("train").table("training_audit/train/neighbours")[:5]
    tab = open_tab(page, address, run="sparse", sample=table["id"][0].as_py())
    expect(tab.locator(".sample:has-text('similarity') .id")).to_have_text(
        [f"train {one}" for one in column(table, "neighbour_id")]
    )
    expect(tab.get_by_text("saliency of the error, epoch 11")).to_be_visible()
    tab.locator(".sample:has-text('similarity') img").first.click()
    expect(tab.get_by_label("Stage")).to_have_value("train")
    expect(tab.locator(".facts")).to_contain_text("training_audit/margin")
    tab.get_by_role("button", name="Close").click()
    expect(tab.get_by_label("Stage")).to_have_value("val")


def test_a_gate_leads_to_its_stage_callback_and_slice(page, address):
    tab = open_tab(page, address, run=f"{LONG}10", stage="val")
    tab.get_by_label("Pass", exact=True).fill("0")
    tab.get_by_text("second/test_1/label=2/accuracy").click()
    expect(tab.get_by_label("Stage")).to_have_value("test_1")
    expect(tab.get_by_label("Callback")).to_have_value("second")
    expect(tab.locator(".grid .chosen td:first-child")).to_have_text("label=2")


def test_budgets_are_written_and_sorted_as_amounts(page, address):
    tab = open_tab(page, address, run=f"{LONG}10", stage="val", view="Conditions")
    expect(tab.locator(".heat tbody th")).to_have_text(
        ["unchanged", "fgsm at 0.5/255", "fgsm at 1/255", "fgsm at 0.251"]
    )
    tab.get_by_role("button", name="Tables").click()
    expect(tab.get_by_role("cell", name="0.5/255")).to_be_visible()
    table = tab.locator(".panel", has=tab.get_by_role("heading", name="smallest epsilon"))
    table.get_by_role("button", name="epsilon").click()
    texts = table.locator("td:last-child").all_inner_texts()
    amounts = [float({"wrong already": 0, "not found": "inf"}.get(one, one)) for one in texts]
    assert amounts == sorted(amounts) and texts != sorted(texts)


def test_beside_a_shorter_run_and_one_on_other_data(page, address):
    tab = open_tab(page, address, run=f"{LONG}10", stage="val", view="Explanations", beside=f"{LONG}2")
    expect(tab.locator(".pair").first.locator(".side")).to_have_text(["A, epoch 2", "B, epoch 0"])
    tab.get_by_label("Run", exact=True).select_option(f"{LONG}2")
    expect(tab.locator(".u-legend")).to_contain_text("B: from the previous pass")
    tab.get_by_label("Beside").select_option("flipped")
    expect(tab.get_by_text("flipped has other samples")).to_be_visible()
    expect(tab.locator(".side")).to_have_count(0)
    show(tab, "Paired errors")
    expect(tab.get_by_text("This is the first pass")).to_be_visible()


def test_heat_lies_on_the_picture_that_was_explained(page, address):
    tab, seen = open_tab(page, address, run="flipped", view="Explanations"), []
    for epoch in (1, 0):
        tab.get_by_label("Pass", exact=True).fill(str(epoch))
        expect(tab.get_by_text("This is its first pass")).to_have_count(1 - epoch)
        expect(tab.locator(".drift")).to_have_count(32 * epoch)
        content = tab.locator(".layers img").first.get_attribute("src").partition(",")[2]
        seen.append(np.asarray(Image.open(io.BytesIO(b64decode(content))), float))
    assert np.abs(seen[0] - seen[1][::-1]).mean() < 6 < np.abs(seen[0] - seen[1]).mean()


def test_rows_get_bars_the_explained_class_a_key_and_readable_rules(page, address, folder):
    tab, stored = (
        open_tab(page, address, run="linked", view="Explanations", method="saliency"),
        xai.load_run(folder / "linked").last(),
    )
    strongest = stored.arrays("saliency/val/")["maps"][0].argmax()
    expect(tab.locator(".bars td").first).to_have_text(f"x{strongest}")
    tab.get_by_label("Method").select_option("lime")
    first = stored.table("lime/val/probes").to_pylist()[0]
    expect(tab.locator(".about").first).to_have_text(f"for {first['label']}, R² {first['fit']:.2f}")
    expect(tab.locator(".key")).to_contain_text("for what is explained")
    show(tab, "Tables")
    tab.get_by_role("button", name="lime", exact=True).click()
    assert tab.locator("td.long").first.bounding_box()["width"] > 400


def test_a_report_holds_the_passes_with_evidence_and_no_dead_end(page, folder):
    assert main(["report", str(folder / "sparse"), "-o", "page.html"]) == 0
    page.goto(Path("page.html").resolve().as_uri())
    expect(page.get_by_text("This report holds 4 of the run's 13 passes")).to_be_visible()
    for place, epoch in enumerate((4, 9, 11)):
        page.get_by_label("Pass", exact=True).fill(str(place))
        expect(page.locator("output")).to_have_text(f"epoch {epoch}")
    show(page, "Explanations")
    page.get_by_role("button", name="Play").click()
    expect(page.locator("output")).to_have_text("epoch 9")
    show(page, "Slices")
    expect(page.get_by_text("The first 24 of")).to_be_visible()
    page.locator(".sample").first.click()
    expect(page.locator(".input img")).to_be_visible()


def test_the_view_stays_as_passes_come_and_a_run_is_replaced(page, tmp_path):
    own = trainer(xai.Recorder(), logger=TensorBoardLogger(tmp_path, "", version="run"))
    own.validate(Module(), loader(120), verbose=False)
    with tensorboard(tmp_path) as url:
        tab = open_tab(page, url, view="Slices")
        expect(tab.get_by_label("Follow new passes")).to_be_checked()
        own.validate(Module(), loader(120), verbose=False)
        expect(tab.locator("output")).to_have_text("epoch 0 (2 of 2)")
        tab.get_by_role("button", name="Next").click()
        expect(tab.get_by_label("Follow new passes")).not_to_be_checked()
        own.validate(Module(), loader(120), verbose=False)
        expect(tab.get_by_text("A new pass has come")).to_be_visible()
        expect(tab.locator("output")).to_have_text("epoch 0 (2 of 3)")
        expect(tab.locator(".pager")).to_contain_text("25")
        show(tab, "Overview")
        expect(tab.get_by_text("on 120 samples")).to_be_visible()
        shutil.rmtree(tmp_path / "run")
        train(tmp_path, "run", xai.Recorder(), data=loader(33), epochs=3)
        expect(tab.get_by_text("on 33 samples")).to_be_visible()


def test_a_run_of_two_processes_in_a_remote_folder(page, tmp_path):
    script = (
        "from kit import *; trainer(xai.Saliency(), devices=2, strategy='ddp_fork').fit(Module(), "
        "loader(), loader(23))"
    )
    tests = Path(__file__).parents[1]
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(tests)!r}); {script}"], check=True
    )
    upload = "import fsspec; fsspec.filesystem('memory').put('logs', '/bucket', recursive=True)"
    with tensorboard("memory://bucket", "--load_fast=false", before=upload) as url:
        tab = open_tab(page, url, view="Explanations")
        expect(tab.locator(".pair .map")).to_have_count(23)
        tab.locator(".pair").last.click()
        expect(tab.locator(".steps > *")).to_have_count(2)


def test_the_worst_of_many_classes_has_pictures_of_its_errors(page, tmp_path):
    labels, random = torch.arange(12_000) % 1000, torch.Generator().manual_seed(0)
    wrong = (torch.rand(12_000, generator=random) < 0.15) | ((labels == 417) & (torch.arange(12_000) > 999))
    pixels = ((labels + wrong) % 1000 / 1000).view(-1, 1, 1, 1).expand(-1, 1, 4, 4)

    class Reader(nn.Module):
        def forward(self, pixels):
            return -(1000 * pixels[:, 0, 0, :1] - torch.arange(1000)).abs()

    logger = TensorBoardLogger(tmp_path, "", version="many")
    evaluate(Reader(), DataLoader(TensorDataset(pixels, labels), 250), xai.SliceMetrics(), logger=logger)
    assert main(["report", logger.log_dir, "-o", "page.html"]) == 0
    page.goto(Path("page.html").resolve().as_uri())
    page.get_by_text("The worst slice is label=417").click()
    expect(page.get_by_role("heading", name="Errors in label=417")).to_be_visible()
    expect(page.locator(".sample")).to_have_count(int(wrong[labels == 417].sum()))
    assert page.locator(".sample img").count() >= 9
