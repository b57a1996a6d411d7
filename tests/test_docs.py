"""The catalogue and the example run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import yaml
from kit import (
    OBSERVERS,
    QUIET,
    Module,
    classes_for,
    dict_loader,
    evaluate,
    fit_one,
    images,
    loader,
    network,
    passes,
)
from lightning.pytorch.cli import LightningCLI

import lightning_xai as xai
from lightning_xai.cli import main

ROOT = Path(__file__).parents[1]
CARDS = {card.read_text().split()[1]: card for card in (ROOT / "callbacks").glob("[a-z]*.md")}
each_callback = pytest.mark.parametrize("kind", [*OBSERVERS, xai.Gate], ids=lambda kind: kind.__name__)


def code_of(page):
    return re.search(r"```python\n(.*?)```", page.read_text(), re.S)[1]


def has_run(callback, fitted):
    if isinstance(callback, xai.Gate):
        return callback.verdict.passed
    return f"{callback.name}/val/seconds" in passes(fitted)[-1].scalars


@each_callback
def test_the_cards_example_runs(kind):
    callback = eval(code_of(CARDS[kind.__name__]), {"xai": xai})
    assert type(callback) is kind and has_run(callback, fit_one(callback))


@each_callback
@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_the_yaml_runs_under_lightning_cli(kind):
    config = CARDS[kind.__name__].with_suffix(".yaml")
    arguments, defaults = ["fit", "--config", str(config)], {**QUIET, "max_epochs": 2}
    classes = classes_for(kind)

    class Own(Module):
        def __init__(self):
            super().__init__(network(classes))

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(seed=1, classes=classes)

        def val_dataloader(self):
            return dict_loader(12, classes=classes)

    fitted = LightningCLI(Own, Data, args=arguments, trainer_defaults=defaults).trainer
    (callback,) = [one for one in fitted.callbacks if type(one) is kind]
    given = yaml.safe_load(config.read_text())["trainer"]["callbacks"][0]["init_args"]
    assert has_run(callback, fitted) and callback.every_n_epochs == given.get("every_n_epochs", 1)


def test_the_callback_that_the_architecture_page_adds():
    exec(code_of(ROOT / "docs/architecture.md"), scope := {"xai": xai})
    best = network().eval()(images()[0]).topk(2).values
    found = evaluate(network(), loader(), scope["Margin"]()).scalars["margin/val/mean"]
    assert found == pytest.approx((best[:, 0] - best[:, 1]).mean().item())


def test_every_link_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("callbacks/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert len(links) > 30 and [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_example_fails_the_shortcut_and_passes_the_control():
    subprocess.run([sys.executable, ROOT / "examples/shortcut.py"], check=True)
    cheat, control = (
        xai.load_run(f"runs/shortcut/{name}/version_0").last().scalars for name in ("shortcut", "control")
    )
    assert cheat["recorder/val/accuracy"] > control["recorder/val/accuracy"] > 0.85
    assert (
        cheat["interventions/val/swap_mark/accuracy_drop"]
        > 0.3
        > 0.02
        > control["interventions/val/swap_mark/accuracy_drop"]
    )
    assert cheat["saliency/val/region/mark"] > 0.15 > 0.02 > control["saliency/val/region/mark"]


@pytest.mark.slow
def test_the_defaults_name_three_planted_faults_and_none_in_the_control():
    printed = subprocess.run(
        [sys.executable, ROOT / "examples/findings.py"], capture_output=True, text=True
    ).stdout
    faulty, clean = printed.split("\nclean\n")
    for fault in ("window at 0, 0", "(brightness|contrast) <=", "Check the labels"):
        assert re.search(fault, faulty) and not re.search(fault, clean), printed


@pytest.mark.slow
def test_the_tutorial_finds_the_cause_fixes_it_and_gates_it(capsys):
    page = (ROOT / "docs/tutorial.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), scope := {})
    assert "window at 0, 0" in capsys.readouterr().out
    assert scope["before"]["interventions/val/no_sticker/accuracy"] < 0.4
    assert scope["before"]["interventions/val/only_sticker/accuracy"] > 0.3
    commands = re.findall(r"^lightning-xai (.*)  # exits with", page, re.M)
    assert [main(arguments.split()) for arguments in commands] == [1, 0, 0]
