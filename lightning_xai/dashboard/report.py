"""The page as one HTML file, with the answers to its likely questions inside."""

import json
from collections.abc import Mapping
from dataclasses import replace
from html import escape
from typing import Any

from lightning_xai.dashboard.bundle import read, script
from lightning_xai.dashboard.library import Library
from lightning_xai.dashboard.questions import ask_all
from lightning_xai.dashboard.views import Views
from lightning_xai.records.run import Run, StoredPass, evenly_spaced

_IN_EVERY_PASS, _REMEMBERED = {"Recorder", "SuspectLabels"}, 16
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def html_report(runs: Mapping[str, Run], most_passes: int, start: Mapping[str, Any] | None = None) -> str:
    """Return a page that needs nothing else.

    Args:
        runs: The runs by name. The last passes of any two can be compared.
        most_passes: How many passes of each stage to include.
        start: The page's state when it opens.
    """
    shown = {name: _thinned(run, most_passes) for name, run in runs.items()}
    views, whole = Views(Library.of(shown), _REMEMBERED), Views(Library.of(runs))
    answers: dict[str, Any] = {}

    def ask(*question: Any) -> dict[str, Any]:
        key = json.dumps(question, separators=(",", ":"), ensure_ascii=False)
        if key not in answers:
            answers[key] = (whole if question[0] == "history" else views).answer(key)
        return dict(answers[key])

    ask_all(shown, ask)
    sizes = {name: len(run.passes) for name, run in runs.items()}
    pictures: dict[str, int] = {}
    data = {
        "answers": _share_pictures(answers, pictures),
        "pictures": list(pictures),
        "sizes": sizes,
        "start": start or {},
    }
    embedded = json.dumps(data).replace("<", "\\u003c")
    return (
        f'<!DOCTYPE html>\n<meta charset="utf-8">\n'
        f"<!--\n{read('vendor/LICENSES.txt').replace('--', '- -')}-->\n"
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{escape(' and '.join(runs))}: lightning_xai</title>\n"
        f'<body><script id="embedded" type="application/json">{embedded}</script>\n'
        f'<script type="module">{script()};\nrender();</script></body>\n'
    )


def _thinned(run: Run, most: int) -> Run:
    """Keep some passes of each stage: those with evidence, and always each callback's last."""
    kept = set[StoredPass]()
    for stage in {stored.stage for stored in run.passes}:
        passes = [one for one in run.passes if one.stage == stage]
        telling = [one for one in passes if {*one.callbacks.values()} - _IN_EVERY_PASS]
        kept |= {
            *evenly_spaced(telling or passes, most),
            *{n: one for one in passes for n in one.callbacks}.values(),
        }
    return replace(run, passes=[one for one in run.passes if one in kept])


def _share_pictures(value: Any, pictures: dict[str, int]) -> Any:
    """Replace each picture by its number, so that one that occurs often is stored once."""
    if isinstance(value, list):
        return [_share_pictures(item, pictures) for item in value]
    if not isinstance(value, dict):
        return value
    if list(value) == ["jpeg"] and isinstance(value["jpeg"], str):
        return {"shared": pictures.setdefault(value["jpeg"], len(pictures))}
    return {name: _share_pictures(item, pictures) for name, item in value.items()}
