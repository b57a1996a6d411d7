"""Which classes a classifier takes for which."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes
from lightning_xai.records.names import distinct_names
from lightning_xai.records.report import ALARM, Report, Table
from lightning_xai.stats.intervals import rate

_LISTED, _NAMED, _LEAST_COUNT = 30, 3, 8
_ALARMING_SHARE, _ALARMING_RATIO = 0.08, 2  # of a class, and over the mean of all pairs


def confusions(rows: pa.Table, class_names: Sequence[str], explained: np.ndarray) -> Report:
    """Rank the confusions, and name the pairs that stand out. Errors that are `explained` raise no alarm."""
    labels = ledger.values(rows, "label")
    predictions = ledger.values(rows, "prediction")
    names = distinct_names(class_names)
    wrong, groups = (labels != predictions) & (predictions >= 0), group_codes(ledger.groups(rows), len(rows))
    if not wrong.any():
        return Report()
    pairs, counts = np.unique(labels[wrong] * len(names) + predictions[wrong], return_counts=True)
    sizes, report, lines, told = np.bincount(labels), Report(), [], set[frozenset[int]]()
    usual = wrong.mean() / (len(names) - 1)
    # Between the count and the share, so that neither a large class nor a tiny one leads for its size alone.
    for place in np.argsort(-counts / np.sqrt(sizes[pairs // len(names)]), kind="stable")[:_LISTED]:
        true, predicted = divmod(int(pairs[place]), len(names))
        own = labels == true
        share, low, high = rate(predictions[own] == predicted, None if groups is None else groups[own])
        lines.append(
            {"true": names[true], "predicted": names[predicted], "count": int(counts[place])}
            | {"share": share, "share_low": low, "share_high": high}
        )
        alarming = low > max(_ALARMING_SHARE, _ALARMING_RATIO * usual) and counts[place] >= _LEAST_COUNT
        alarming &= not explained[own & (predictions == predicted)].all()
        if (
            (alarming or not told)
            and len(told) < _NAMED
            and (pair := frozenset((true, predicted))) not in told
        ):
            sentence = f"{names[true]} is taken for {names[predicted]} in {share:.0%} of {sizes[true]:,}"
            if back := np.count_nonzero((labels == predicted) & (predictions == true)):
                sentence += (
                    f", and {names[predicted]} for {names[true]} in {back / sizes[predicted]:.0%} of "
                    f"{sizes[predicted]:,}"
                )
            report.findings[f"{ALARM * bool(alarming)}confusion_{len(told)}"] = (
                f"{'Class ' * names[true].isdecimal()}{sentence}."
            )
            told.add(pair)
    report.tables["confusions"] = Table(
        "The confusions, with their share of the true class.", pa.Table.from_pylist(lines)
    )
    return report
