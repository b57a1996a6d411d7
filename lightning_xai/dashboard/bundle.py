"""The page's modules as one script, so that it needs no build step and no further requests."""

import json
import re
from graphlib import TopologicalSorter
from importlib.resources import files

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";$', re.M)
_STYLES = "vendor/uPlot.min.css", "style.css"


def read(name: str) -> str:
    """Return one of the page's files."""
    return files("lightning_xai.dashboard").joinpath(f"page/{name}").read_text("utf-8")


def script() -> str:
    """Return the script that defines `render`. The modules share one scope, so their names must differ."""
    names = sorted(one.name for one in files("lightning_xai.dashboard").joinpath("page").iterdir())
    modules = {name: read(name) for name in names if name.endswith(".js")}
    order = TopologicalSorter({name: _IMPORT.findall(text) for name, text in modules.items()}).static_order()
    own = (re.sub(r"^export ", "", _IMPORT.sub("", modules[name]), flags=re.M) for name in order)
    styles = json.dumps("\n".join(map(read, _STYLES)))
    preact = (
        f"(function () {{ {read('vendor/htm-preact.min.js')}\n}}).call(globalThis)"  # a module has no `this`
    )
    return ";\n".join([f"const STYLES = {styles}", preact, read("vendor/uPlot.iife.min.js"), *own])
