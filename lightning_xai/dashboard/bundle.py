"""The page's files as one script, so that it needs no build step and no further requests."""

import json
from importlib.resources import files

_SCRIPTS = (
    "vendor/uPlot.iife.min.js data.js widgets.js samples.js overview.js slices.js "
    "paired.js conditions.js explanations.js tables.js app.js"
)
_STYLES = "vendor/uPlot.min.css style.css"


def read(name: str) -> str:
    """Return one of the page's files."""
    return files("lightning_xai.dashboard").joinpath(f"page/{name}").read_text("utf-8")


def script() -> str:
    """Return the script that defines `render`."""
    styles = json.dumps("\n".join(map(read, _STYLES.split())))
    preact = (
        f"(function () {{ {read('vendor/htm-preact.min.js')}\n}}).call(globalThis)"  # a module has no `this`
    )
    return ";\n".join([f"const STYLES = {styles}", preact, *map(read, _SCRIPTS.split())])
