"""Finding slices with more errors than the rest, without being told where to look."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import ndtr
from scipy.stats import hypergeom

from lightning_xai.functional.discovery.slice_search import (
    Attribute,
    CodeRange,
    best_rule,
    meets,
    rule_edges,
    rule_name,
)
from lightning_xai.records.columns import check_length, group_codes, scramble
from lightning_xai.records.names import check_count
from lightning_xai.records.pairing import as_flags
from lightning_xai.render.notebook import Listed, figures_table
from lightning_xai.stats.intervals import rate

_LEAST_PER_CLASS = 20


@dataclass(frozen=True)
class FoundSlice:
    """A slice whose excess of errors has been confirmed on rows that did not choose it.

    Attributes:
        name: Its conditions, in words.
        mask: Which rows are in it.
        count: How many.
        error_rate: Among all of them. The search has inflated it a little, but not `p_value`.
        low: The lower end of that rate's 95% interval.
        high: The upper end.
        elsewhere: The error rate of all other rows.
        p_value: One-sided, and corrected for the number of slices tested.
        edges: The attributes that it is about, each with the edges at which it is cut, as text.
    """

    name: str
    mask: np.ndarray = field(repr=False, compare=False)
    count: int
    error_rate: float
    low: float
    high: float
    elsewhere: float
    p_value: float
    edges: dict[str, list[str]] = field(repr=False)

    def figures(self) -> dict[str, Any]:
        """Return its name and figures."""
        rate = {"error_rate": self.error_rate, "error_rate_low": self.low, "error_rate_high": self.high}
        return {
            "slice": self.name,
            "count": self.count,
            **rate,
            "elsewhere": self.elsewhere,
            "p_value": self.p_value,
        }

    def _repr_html_(self) -> str:
        return _as_html([self])


def _as_html(found: Sequence[FoundSlice]) -> str:
    return figures_table(
        found, "The slices with more errors: found on half of the rows, and confirmed on the others."
    )


def check_options(max_conditions: int, min_count: int, max_slices: int, alpha: float) -> None:
    """Raise `ValueError` for an option that `find_slices` cannot work with."""
    for name, count in (
        ("max_conditions", max_conditions),
        ("min_count", min_count),
        ("max_slices", max_slices),
    ):
        check_count(name, count)
    if not 0 < alpha < 1:
        raise ValueError(f"`alpha` must lie between 0 and 1, such as 0.05; got {alpha!r}.")


def find_slices(
    correct: Any,
    attributes: Mapping[str, Any],
    *,
    groups: Any = None,
    vague: Collection[str] = (),
    classes: Any = None,
    max_conditions: int = 3,
    min_count: int = 10,
    max_slices: int = 5,
    alpha: float = 0.05,
    seed: int = 0,
) -> list[FoundSlice]:
    """Search conjunctions of conditions on one half of the rows, and confirm them on the other.

    Each further slice is sought, and confirmed, among the rows that no earlier one holds, so there are no
    near-duplicates. Where errors are random, anything is found with probability at most `alpha`.

    Args:
        correct: Whether the model is right on each row.
        attributes: A value per row, by name, or a DataFrame. Numbers are cut at their twentieths.
        groups: Rows of one group stay in one half, and count as one piece of evidence.
        vague: Attributes that are hard to act on, such as a brightness. They join a conjunction only if that
            about doubles its evidence.
        classes: Each row's class. A vague slice that is weak only for the classes in it is passed over.
        max_conditions: The most conditions in a slice.
        min_count: The fewest rows of the searched half in a slice.
        max_slices: The most slices to return.
        alpha: The chance of any false finding.
        seed: Halves the rows.

    Examples:
        >>> dark = np.arange(400) % 4 == 0
        >>> [one.name for one in find_slices(~dark, {"dark": dark, "row": np.arange(400)})]
        ['dark=True']
    """
    check_options(max_conditions, min_count, max_slices, alpha)
    wrong = ~as_flags(correct, "correct")
    columns = [Attribute.of(str(name), attributes[name]) for name in attributes]
    if not columns:
        raise ValueError("`attributes` must have at least one column to search.")
    for name, column in zip(attributes, columns, strict=True):
        check_length(f"Attribute {name!r}", len(column.codes), len(wrong))
    codes = group_codes(groups, len(wrong))
    searched = scramble(np.arange(len(wrong)) if codes is None else codes, seed) % np.uint64(2) == 0
    free = np.ones(len(wrong), bool)
    kinds = group_codes(np.zeros(len(wrong)) if classes is None else classes, len(wrong))
    assert kinds is not None
    names = list(map(str, attributes))
    places = [index for index, name in enumerate(names) if name in vague]
    proposed: list[tuple[tuple[CodeRange, ...], np.ndarray, float]] = []
    while len(proposed) < max_slices:
        if (
            rule := best_rule(
                columns, wrong, np.flatnonzero(searched & free), max_conditions, min_count, places
            )
        ) is None:
            break
        mask, rows = meets(columns, rule), ~searched & free
        blurred = [index for index, _, _ in rule if index in places]
        if len(blurred) == len(rule) and _is_for_its_classes(
            wrong[searched & free], mask[searched & free], kinds[searched & free]
        ):
            columns = [
                Attribute(0 * one.codes, one.spans) if index in blurred else one
                for index, one in enumerate(columns)
            ]
            continue
        chance = _excess_test(wrong[rows], mask[rows], None if codes is None else codes[rows])
        rest = ~searched  # a slice can be weak beside the remaining rows and yet better than all others
        chance = max(
            chance,
            _excess_test(wrong[rest], mask[rest], None if codes is None else codes[rest]) if proposed else 0,
        )
        proposed.append((rule, mask, chance))
        free = free & ~mask
    found = []
    for rule, mask, chance in proposed:
        elsewhere = float(wrong[~mask].mean())
        if (p_value := chance * len(proposed)) <= alpha and wrong[mask].mean() > elsewhere:
            estimate = rate(wrong[mask], None if codes is None else codes[mask])
            edges = {names[index]: own for index, own in rule_edges(columns, rule).items()}
            found.append(
                FoundSlice(
                    rule_name(columns, rule), mask, int(mask.sum()), *estimate, elsewhere, p_value, edges
                )
            )
    return Listed(sorted(found, key=lambda one: one.p_value), _as_html)


def _is_for_its_classes(wrong: np.ndarray, inside: np.ndarray, classes: np.ndarray) -> bool:
    """Tell whether a slice's classes alone would give it half of its excess of errors."""
    counts = np.bincount(classes)
    if counts[classes].mean() < _LEAST_PER_CLASS:
        return False
    expected = (np.bincount(classes, wrong) / np.maximum(counts, 1))[classes]
    return bool(expected[inside].mean() - wrong.mean() > 0.5 * (wrong[inside].mean() - wrong.mean()))


def _excess_test(wrong: np.ndarray, inside: np.ndarray, groups: np.ndarray | None) -> float:
    """Return Fisher's one-sided p-value; with groups, the larger of it and a score test's by group."""
    if not inside.any() or inside.all() or not wrong[inside].any():
        return 1.0
    exact = float(hypergeom.sf(wrong[inside].sum() - 1, len(wrong), wrong.sum(), inside.sum()))
    if groups is None or exact == 1:
        return exact
    scores = np.bincount(groups, (inside - inside.mean()) * (wrong - wrong.mean()))
    return max(exact, float(ndtr(-scores.sum() / np.linalg.norm(scores))))
