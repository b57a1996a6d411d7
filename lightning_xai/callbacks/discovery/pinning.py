"""From a slice that was found to the lines of code that follow it in later runs."""

import numpy as np

from lightning_xai.callbacks.performance.slicer import Slicer
from lightning_xai.engine.passes import Pass
from lightning_xai.functional.discovery.find_slices import FoundSlice
from lightning_xai.records.results.base import Results


def pin(one: FoundSlice, current: Pass, results: Results, name: str) -> str:
    """Return a SliceMetrics that has exactly this slice, and a Gate against its getting worse; or nothing.

    The pass's ledger must have each attribute under the name that `by=` takes.
    """
    by = [tuple({key: list(map(_edge, edges))} if edges else key for key, edges in one.edges.items())]
    by = by if len(by[0]) > 1 else list(by[0])  # type: ignore[arg-type]
    try:
        (partition,) = Slicer(by).partitions(current)
    except ValueError:  # such as a crossing of too many slices
        return ""
    code, metric = partition.codes[one.mask.argmax()], results.headline
    if not np.array_equal(partition.codes == code, one.mask):
        return ""
    now = results.estimates(one.mask.astype(int))[metric.name]
    slices = f"xai.SliceMetrics(by={by!r}, name={name!r})"
    if metric.sign > 0 and now.low[1] < 1e-9:  # it cannot get worse, so the gate could not fail
        return slices
    limit = f"min={now.low[1]:.2g}" if metric.sign > 0 else f"max={now.high[1]:.3g}"
    scalar = f"{name}/{current.stage}/{partition.keys[code]}/{metric.name}"
    return f"{slices}, xai.Gate({scalar!r}, {limit})"


def _edge(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:  # a date
        return text
