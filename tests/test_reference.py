"""The API reference has every public name, with its arguments and an example that runs."""

import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import lightning_xai as xai

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
SECTIONS = {
    section.split()[0]: section
    for page in sorted(FOLDER.glob("*.md"))
    for section in page.read_text().split("\n::: ")[1:]
}
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (xai, xai.functional)
    for name in module.__all__
    if name != "functional"
}


def test_every_public_name_is_in_the_reference():
    listed = [pkgutil.resolve_name(name) for name in SECTIONS]
    assert [name for name, thing in PUBLIC.items() if thing not in listed] == []


@pytest.mark.parametrize("name", SECTIONS)
def test_its_example_runs(name):
    exec(re.search(r"```python\n(.*?)```", (FOLDER / "README.md").read_text(), re.S)[1], scope := {})
    texts = [pkgutil.resolve_name(name).__doc__, *re.findall(r"```pycon\n(.*?)```", SECTIONS[name], re.S)]
    examples = doctest.DocTestParser().get_doctest("\n\n".join(texts), scope, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False).run(examples)
    assert attempted and not failed


@pytest.mark.parametrize("name", PUBLIC)
def test_its_arguments_are_described_in_place(name):
    text = inspect.getdoc(PUBLIC[name])
    assert not re.search(r": (As in|As for|Likewise)", text)
    if "Args:" in text:
        described = re.findall(r"^    \**(\w+): ", text.split("Args:")[1].split("\n\n")[0], re.M)
        assert sorted(described) == sorted(inspect.signature(PUBLIC[name]).parameters)
