"""The page as one HTML file, with the answers to its likely questions inside."""

import json
from collections.abc import Iterator, Mapping
from html import escape
from itertools import pairwise
from typing import Any

from lightning_xai.dashboard.bundle import read, script
from lightning_xai.dashboard.library import Library
from lightning_xai.dashboard.views import Views
from lightning_xai.records.pairing import CELLS
from lightning_xai.records.run import Run, StoredPass, evenly_spaced

_MOST_SLICES = 40
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def html_report(runs: Mapping[str, Run], most_passes: int, start: Mapping[str, Any] | None = None) -> str:
    """Return a page that needs nothing else.

    Args:
        runs: The runs by name. The last passes of any two can be compared.
        most_passes: How many passes of each stage to include, the first and the last among them.
        start: The page's state when it opens.
    """
    views, answers = Views(Library(lambda: {name: run.folder for name, run in runs.items()})), {}
    shown = {name: _thinned(run, most_passes) for name, run in runs.items()}
    for question in _questions(shown, views):
        key = json.dumps(question, separators=(",", ":"), ensure_ascii=False)
        answers[key] = views.answer(key)
    listing = answers['["runs"]']["runs"]
    for run in listing:
        numbers = {stored.number for stage in shown[run["name"]].values() for stored in stage}
        run["passes"] = [one for one in run["passes"] if one["number"] in numbers]
    pictures: dict[str, int] = {}
    data = {"answers": _share_pictures(answers, pictures), "pictures": list(pictures), "start": start or {}}
    embedded = json.dumps(data).replace("<", "\\u003c")
    return (
        f'<!DOCTYPE html>\n<meta charset="utf-8">\n'
        f"<!--\n{read('vendor/LICENSES.txt').replace('--', '- -')}-->\n"
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{escape(' and '.join(runs))}: lightning_xai</title>\n"
        f'<body><script id="embedded" type="application/json">{embedded}</script>\n'
        f'<script type="module">{script()};\nrender();</script></body>\n'
    )


def _thinned(run: Run, most: int) -> dict[str, list[StoredPass]]:
    stages = dict.fromkeys(stored.stage for stored in run.passes)
    return {stage: evenly_spaced([p for p in run.passes if p.stage == stage], most) for stage in stages}


def _questions(shown: Mapping[str, Mapping[str, list[StoredPass]]], views: Views) -> Iterator[list[Any]]:
    yield ["runs"]
    for name, stages in shown.items():
        yield ["verdict", name]
        for stage, passes in stages.items():
            yield ["history", name, stage]
            for stored in passes:
                yield from _about_a_pass(name, stored, views)
            pairs = [
                (now, name, before)
                for before, now in [(passes[0],) * 2, *pairwise(passes), (passes[0], passes[-1])]
            ]
            for other, theirs in shown.items():
                pairs += [(passes[-1], other, some[-1]) for some in theirs.values() if other != name]
            for now, other, then in pairs:
                both = [name, now.number, other, then.number]
                yield from (["paired", *both], *(["cell", *both, cell, 0] for cell in CELLS))


def _about_a_pass(name: str, stored: StoredPass, views: Views) -> Iterator[list[Any]]:
    here = [name, stored.number]
    yield from (["summary", *here], ["errors", *here, "", None, 0])
    yield from (["table", *here, table, 0] for table in stored.tables)
    for callback in stored.named("SliceMetrics"):
        yield ["slices", *here, callback]
        for row in views.slices(name, stored.number, callback)["rows"][:_MOST_SLICES]:
            yield ["errors", *here, callback, row["key"], 0]
    for callback in stored.callbacks:
        if {f"{callback}/{stored.stage}/{table}" for table in ("probes", "rules")} & set(stored.tables):
            yield ["probes", *here, callback]


def _share_pictures(value: Any, pictures: dict[str, int]) -> Any:
    """Replace each picture by its number, so that one that occurs often is stored once."""
    if isinstance(value, list):
        return [_share_pictures(item, pictures) for item in value]
    if not isinstance(value, dict):
        return value
    if list(value) == ["jpeg"] and isinstance(value["jpeg"], str):
        return {"shared": pictures.setdefault(value["jpeg"], len(pictures))}
    return {name: _share_pictures(item, pictures) for name, item in value.items()}
