"""Whether scalars have changed from those of baseline runs by more than a margin, and more than luck."""

from collections.abc import Mapping, Sequence
from functools import cache
from operator import methodcaller

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes
from lightning_xai.records.measures import measures
from lightning_xai.records.run import StoredPass
from lightning_xai.stats.paired import drop_test, spread_test

Passes = Mapping[str, StoredPass | None]  # the pass of each scalar


def significant_changes(
    own: Passes, baselines: Sequence[Passes], margin: float, drop: bool
) -> dict[str, float]:
    """Return each scalar's p-value for a drop, or else a rise, beyond `margin`, corrected for their number.

    The worst of several accuracies has dropped if one that is now below the limit has.

    Raises:
        SampleMismatch: If a baseline is about other samples.
    """
    read = cache(methodcaller("ledger"))

    @cache
    def aligned(stored: StoredPass, other: StoredPass) -> pa.Table:
        return ledger.align(read(stored), read(other), f"the baseline {other.location.partition('/xai/')[0]}")

    tests: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray | None]] = {}
    parts: dict[str, list[str]] = {}
    sign = 1.0 if drop else -1.0
    for scalar, stored in own.items():
        others = [other for run in baselines if (other := run[scalar]) is not None]
        if stored is None or len(others) < len(baselines):
            raise ValueError(f"`alpha` needs the samples behind a scalar, and {scalar} is not one of ours.")
        groups = group_codes(ledger.groups(read(stored)), len(read(stored)))
        before = [_values(other, aligned(stored, other), scalar) for other in others]
        worst = np.mean([other.scalars[scalar] for other in others])
        parts[scalar] = []
        for name, (values, rows) in measures(stored, read(stored), scalar).items():
            if any(name not in one for one in before):
                raise ValueError(f"only one of this run and its baseline has {name}.")
            earlier = sign * np.stack([one[name][rows] for one in before])
            tests[name] = earlier, sign * values[rows], None if groups is None else groups[rows]
            parts[scalar] += [name] * (
                name == scalar or not drop or bool(values[rows].mean() < worst - margin)
            )
    chances = np.array(
        [drop_test(_typical(before), after, margin, groups) for before, after, groups in tests.values()]
    )
    if len(baselines) > 1:
        means = np.array([after.mean() for _, after, _ in tests.values()])
        chances = np.maximum(chances, spread_test([before for before, _, _ in tests.values()], means, margin))
    corrected = dict(zip(tests, np.minimum(chances * len(tests), 1).tolist(), strict=True))  # Bonferroni's
    return {scalar: min((corrected[name] for name in names), default=1.0) for scalar, names in parts.items()}


def _values(stored: StoredPass, rows: pa.Table, scalar: str) -> dict[str, np.ndarray]:
    return {name: values for name, (values, _) in measures(stored, rows, scalar).items()}


def _typical(runs: np.ndarray) -> np.ndarray:
    """Return the values of the run whose mean is nearest to that of all."""
    return np.asarray(runs[np.abs(runs.mean(1) - runs.mean()).argmin()])
