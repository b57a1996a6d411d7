"""Faults in the middle of a run, users' text, and what a run leaves on disk."""

import errno
import html
import re
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from kit import (
    Module,
    evaluate,
    events,
    every_observer,
    figures,
    fit,
    images,
    network,
    one_per_family,
    passes,
)
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.data import DataLoader, StackDataset

import lightning_xai as xai
from lightning_xai.records.names import escape, file_name
from lightning_xai.render import writers
from lightning_xai.render.markdown import to_markdown

AWKWARD = [
    "a|b",
    "../../x",
    "<b>&amp;</b>",
    "two\nlines",
    "__init__ *x* [a](b)",
    "猫 $x$",
    "a/b",
    "a%2Fb",
    "(missing)",
]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), KeyError("a later bug")])
def test_a_later_fault_skips_the_callback_and_fails_its_gate(error):
    module = Module()

    def condition(pixels):
        if module.current_epoch == 2:
            raise error
        return pixels

    gate = xai.Gate("interventions/val/same/accuracy_drop", max=0)
    with (
        pytest.warns(RuntimeWarning, match="interventions is skipped in epoch 2"),
        pytest.raises(xai.GateFailed, match=type(error).__name__),
    ):
        fit(xai.Interventions({"same": condition}), xai.Saliency(), gate, module=module, max_epochs=3)
    last = passes(module.trainer)[-1]
    assert last.epoch == 2 and "saliency/val/drift" in last.scalars
    assert not any(name.startswith("interventions") for name in last.scalars)


def test_a_full_disk_costs_the_pass_and_not_the_run(monkeypatch):
    module, write = Module(), pq.write_table

    def fill_up(*args):
        if module.current_epoch == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*args)

    monkeypatch.setattr(pq, "write_table", fill_up)
    with pytest.warns(RuntimeWarning, match="epoch 1 could not be written"):
        fitted = fit(*one_per_family(), module=module, max_epochs=3)
    assert [stored.epoch for stored in passes(fitted)] == [0, 2]
    assert len(events(fitted.log_dir).Scalars("recorder/val/accuracy")) == 3


def test_weights_that_turn_nan_fail_the_gates_and_crash_nothing():
    class Diverging(Module):
        def on_train_epoch_start(self):
            self.net[0].weight.data *= torch.nan if self.current_epoch else 1

    gates = xai.Gate("fgsm/val/accuracy", min=0.01), xai.Gate("saliency/val/drift", max=2)
    module = Diverging()
    with pytest.warns(RuntimeWarning) as caught, pytest.raises(xai.GateFailed, match="2 of 2"):
        fit(*every_observer(), *gates, module=module)
    assert not [warning for warning in caught if "skipped" in str(warning.message)]
    assert passes(module.trainer)[-1].scalars["recorder/val/nan_rate"] == 1


def test_retention_changes_no_number():
    def run(**options):
        callbacks = xai.Recorder(**options), xai.Saliency(pinned=1), xai.PairedErrors("best")
        return passes(fit(*callbacks, xai.Interventions({"blur": xai.Blur()}), max_epochs=7))

    whole, kept = run(), run(keep=2)
    best = max(whole, key=lambda stored: stored.scalars["recorder/val/accuracy"]).epoch
    assert [stored.epoch for stored in kept] == sorted({1, best, 5, 6})
    assert figures(kept[-1].scalars) == pytest.approx(figures(whole[-1].scalars), nan_ok=True)
    assert len(list(Path(kept[0].location).parent.iterdir())) == len(kept)


def test_users_text_stays_text(tmp_path):
    pixels, labels = images(len(AWKWARD), classes=len(AWKWARD))
    data = DataLoader(StackDataset(image=pixels, label=labels, name=AWKWARD, site=AWKWARD), 4)
    recorder = xai.Recorder(ids="name", class_names=AWKWARD, regions={"../r|1": (0, 0, 2, 2)})
    callbacks = (
        xai.SliceMetrics(["site"], name="../up"),
        xai.Interventions({"../c": xai.Blur()}),
        xai.Saliency(),
    )
    report = evaluate(
        network(len(AWKWARD)), data, recorder, *callbacks, logger=False, default_root_dir="deep/er"
    )
    assert sum(bool(re.fullmatch(r"[^/]+/val/site=[^/]+/accuracy", name)) for name in report.scalars) == len(
        AWKWARD
    )
    assert all(path.is_relative_to(tmp_path / "deep/er") for path in tmp_path.rglob("*") if path.is_file())
    assert xai.load_run("deep/er").ledger()["id"].to_pylist() == AWKWARD
    page = markdown_to_safe_html(to_markdown(report.tables["saliency/val/probes"]))
    cells = [re.findall(r"<td>(.*?)</td>", row, re.S) for row in page.split("<tr>")[2:]]
    assert not re.search(r"<(b|a|em|strong)\b", page)
    assert sorted(html.unescape(row[0].replace("<br>", "\n")) for row in cells) == sorted(AWKWARD)


def test_different_texts_never_share_a_name_or_a_file():
    alphabet = "a/.%2F=&\\\n"
    texts = {"".join(alphabet[i] for i in torch.randint(len(alphabet), (n % 5,))) for n in range(3000)}
    names = {escape(text) for text in [*texts, None, "(missing)"]}
    assert len(names) == len({file_name(name) for name in names}) == len(texts) + 2
    assert not any("/" in name or name in (".", "..") for name in names)


def test_training_goes_on_while_pictures_are_drawn(monkeypatch):
    trained, draw = threading.Event(), writers.draw
    monkeypatch.setattr(writers, "draw", lambda figure: trained.wait(30) and draw(figure))

    class Training(Module):
        def on_train_batch_end(self, *arguments):
            if self.current_epoch == 1:
                trained.set()

    fitted = fit(xai.Recorder(), module=Training())
    assert len(events(fitted.log_dir).Images("recorder/val/random_right")) == 2
