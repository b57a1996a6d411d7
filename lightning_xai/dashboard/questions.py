"""The questions that the page is likely to ask, which a report answers in advance."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice, pairwise, permutations
from typing import Any

import numpy as np

from lightning_xai.dashboard.views.source import explains
from lightning_xai.records.pairing import CELLS
from lightning_xai.records.run import Run, StoredPass

Ask = Callable[..., dict[str, Any]]
_MOST_SLICES, _MOST_CELLS, _MOST_SAMPLES = 40, 12, 80


def ask_all(runs: Mapping[str, Run], ask: Ask) -> None:
    """Ask about each pass of the runs, and about the last passes of any two."""
    ask("runs")
    ask("glance")
    for name, run in runs.items():
        ask("verdict", name)
        ask("findings", name)
        for stage in dict.fromkeys(stored.stage for stored in run.passes):
            _about_a_stage(name, [one for one in run.passes if one.stage == stage], ask)
    for (name, run), (other, theirs) in permutations(runs.items(), 2):
        for stage in {one.stage for one in run.passes} & {one.stage for one in theirs.passes}:
            _pair(ask, name, run.last(stage).number, other, theirs.last(stage).number)
            for own, beside in (
                (a, b) for a in run.passes for b in theirs.passes if a.stage == b.stage == stage
            ):
                ask("same_samples", name, own.number, other, beside.number)


def _pair(ask: Ask, *both: Any) -> None:
    ask("paired", *both)
    for cell in CELLS:
        ask("cell", *both, cell, 0)


def _about_a_stage(name: str, passes: list[StoredPass], ask: Ask) -> None:
    ask("history", name, passes[0].stage)
    firsts = {callback: one.number for one in reversed(passes) for callback in one.callbacks}
    shown = [list(_about_a_pass(name, stored, firsts, ask)) for stored in passes]
    for key in islice(dict.fromkeys(shown[-1]), _MOST_SAMPLES):
        ask("sample", name, passes[-1].number, key)
    for before, now in [*pairwise(passes), (passes[0], passes[-1])][: 2 * len(passes) - 2]:
        _pair(ask, name, now.number, name, before.number)


def _about_a_pass(name: str, stored: StoredPass, firsts: Mapping[str, int], ask: Ask) -> Iterator[str]:
    """Ask about a pass, and yield the ids of the samples that it shows, the most prominent first."""
    here = name, stored.number

    def ids(answer: dict[str, Any]) -> list[str]:
        return [one["id"] for one in answer.get("samples", answer.get("probes", ()))]

    ask("summary", *here)
    yield from ids(ask("errors", *here, "", None, 0))
    for table in stored.tables:
        ask("table", *here, table, 0)
    for callback in stored.callbacks:
        ask("sheets", *here, callback)
        if explains(stored, callback):
            yield from ids(ask("probes", *here, callback))
            ask("probes", *here, callback, firsts[callback])
    if "counts" in (matrix := ask("confusions", *here)):
        counts = np.array(matrix["counts"])
        np.fill_diagonal(counts, 0)
        for place in np.argsort(-counts, axis=None, kind="stable")[
            : min(_MOST_CELLS, np.count_nonzero(counts))
        ]:
            yield from ids(
                ask("confused", *here, *(matrix["classes"][i] for i in divmod(place, len(counts))), 0)
            )
    for callback in stored.named("SliceMetrics"):
        for row in ask("slices", *here, callback).get("rows", ())[:_MOST_SLICES]:
            yield from ids(ask("errors", *here, callback, row["key"], 0))
