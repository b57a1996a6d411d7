"""Whether scalars have changed from those of baseline runs by more than a margin, and more than luck."""

from collections.abc import Mapping, Sequence
from functools import cache
from operator import methodcaller

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.measures import measures
from lightning_xai.records.run import StoredPass
from lightning_xai.stats.paired import drop_test, spread_test

Passes = Mapping[str, StoredPass | None]  # the pass of each scalar


def significant_changes(
    own: Passes, baselines: Sequence[Passes], margin: float, drop: bool
) -> dict[str, float]:
    """Return each scalar's p-value for a drop, or else a rise, beyond `margin`, corrected for their number.

    The worst of several slices has become worse if one that is now beyond the limit has.

    Raises:
        SampleMismatch: If a baseline is about other samples.
    """
    whole = cache(methodcaller("ledger"))

    @cache
    def read(stored: StoredPass, callback: str) -> pa.Table:
        rows = ledger.measured_by(table := whole(stored), callback)
        return table if len(rows) == len(table) else table.take(rows)

    @cache
    def aligned(stored: StoredPass, other: StoredPass, callback: str) -> pa.Table:
        name = f"the baseline {other.location.partition('/xai/')[0]}"
        return ledger.align(read(stored, callback), read(other, callback), name)

    tests: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray | None]] = {}
    parts: dict[str, list[str]] = {}
    sign = 1.0 if drop else -1.0
    for scalar, stored in own.items():
        others = [other for run in baselines if (other := run[scalar]) is not None]
        if stored is None or len(others) < len(baselines):
            raise ValueError(f"`alpha` needs the samples behind a scalar, and {scalar} is not one of ours.")
        callback = scalar.partition("/")[0]
        before = [measures(other, aligned(stored, other, callback), scalar) for other in others]
        limit = sign * np.mean([other.scalars[scalar] for other in others]) - margin
        parts[scalar] = []
        for name, now in measures(stored, read(stored, callback), scalar).items():
            if any(name not in one for one in before):
                raise ValueError(f"only one of this run and its baseline has {name}.")
            rows = now.members()
            values, groups = now.results.units(now.metric, rows, now.results)
            earlier = np.stack([one[name].results.units(now.metric, rows, now.results)[0] for one in before])
            if not (np.isfinite(values).all() and np.isfinite(earlier).all()):
                if name == scalar:
                    raise ValueError(f"{name} rests on too few samples for a test. Leave `alpha` out.")
                continue
            tests[name] = sign * earlier, sign * values, groups
            improves = sign != now.results.headline.sign
            parts[scalar] += [name] * (name == scalar or improves or bool(sign * values.mean() < limit))
    chances = np.array(
        [drop_test(_typical(before), after, margin, groups) for before, after, groups in tests.values()]
    )
    if len(baselines) > 1:
        means = np.array([after.mean() for _, after, _ in tests.values()])
        runs = [before for before, _, _ in tests.values()]
        flags = all(np.isin(one, (-1, 0, 1)).all() for one in runs)
        unit = 1.0 if flags else float(np.hstack(runs).std()) or 1.0  # the test counts in flips of a sample
        chances = np.maximum(chances, spread_test([one / unit for one in runs], means / unit, margin / unit))
    corrected = dict(zip(tests, np.minimum(chances * len(tests), 1).tolist(), strict=True))  # Bonferroni's
    return {
        scalar: min((corrected[name] for name in names), default=1.0 if tests else 0.0)
        for scalar, names in parts.items()
    }


def _typical(runs: np.ndarray) -> np.ndarray:
    """Return the values of the run whose mean is nearest to that of all."""
    return np.asarray(runs[np.abs(runs.mean(1) - runs.mean()).argmin()])
