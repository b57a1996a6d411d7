"""Beam search for the conjunction of conditions under which errors are most frequent."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import xlogy

from lightning_xai.records.binning import column_edges
from lightning_xai.records.columns import as_column, as_numbers, as_texts, encode, is_ordered, value_text
from lightning_xai.records.names import MISSING

_QUANTILES, _EDGE_ROWS = 20, 20_000
_MOST_CATEGORIES, _MOST_WHOLE_CATEGORIES = 5000, 20
_BEAM, _VAGUE_SHARE = 16, 0.55
CodeRange = tuple[int, int, int]  # the attribute, and the lowest and the highest code


@dataclass(frozen=True)
class Attribute:
    """Each row's code, and the spans of codes that a condition can ask for, with their names.

    The codes of a number or a date count its `edges`.
    """

    codes: np.ndarray
    spans: dict[tuple[int, int], str]
    edges: list[str] | None = None

    @staticmethod
    def of(name: str, values: Any) -> "Attribute":
        """Read categories as equalities, and numbers and dates as one-sided ranges at their twentieths."""
        column = as_column(values, f"Attribute {name!r}")
        head = column[:: len(column) // _EDGE_ROWS + 1] if len(column) > _EDGE_ROWS else column
        known = as_numbers(head.drop_null()) if is_ordered(column) else np.zeros(0)
        if not len(known) or (len(np.unique(known)) <= _MOST_WHOLE_CATEGORIES and not (known % 1).any()):
            codes, distinct = encode(column)
            frequent = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_CATEGORIES]
            texts = [MISSING if text is None else text for text in as_texts(distinct.take(frequent))]
            places = np.full(len(distinct), len(frequent))
            places[frequent] = np.arange(len(frequent))
            return Attribute(
                places[codes].astype(np.int16), {(n, n): f"{name}={text}" for n, text in enumerate(texts)}
            )
        edges, numbers = column_edges(name, head.drop_null(), _QUANTILES), as_numbers(column)
        codes = np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers))
        spans = {(len(edges) + 1,) * 2: f"{name}={MISSING}"}
        texts = [value_text(edge, column.type) for edge in edges]
        for index, edge in enumerate(texts):
            spans |= {(0, index): f"{name} <= {edge}", (index + 1, len(edges)): f"{name} > {edge}"}
        return Attribute(
            codes.astype(np.int16), {(span[0], span[1]): text for span, text in spans.items()}, texts
        )


def meets(attributes: list[Attribute], rule: tuple[CodeRange, ...]) -> np.ndarray:
    """Tell which rows meet all conditions."""
    flags = [
        (attributes[index].codes >= low) & (attributes[index].codes <= high) for index, low, high in rule
    ]
    return np.asarray(np.all(flags, 0))


def rule_name(attributes: list[Attribute], rule: tuple[CodeRange, ...]) -> str:
    """Return a rule in words, without the conditions that another on the same attribute implies."""
    return " & ".join(
        attributes[index].spans[low, high]
        for index, low, high in rule
        if not any(
            other[0] == index and low <= other[1] <= other[2] <= high and other[1:] != (low, high)
            for other in rule
        )
    )


def rule_edges(attributes: list[Attribute], rule: tuple[CodeRange, ...]) -> dict[int, list[str]]:
    """Return the attributes that a rule is about, each with the edges at which it is cut.

    A category has none.
    """
    found = {}
    for index in dict.fromkeys(index for index, _, _ in rule):
        _, lows, highs = zip(*(one for one in rule if one[0] == index), strict=True)
        edges = attributes[index].edges or []
        found[index] = [edges[cut] for cut in (max(lows) - 1, min(highs)) if 0 <= cut < len(edges)]
    return found


def _evidence(errors: np.ndarray, counts: np.ndarray, all_errors: int, total: int) -> np.ndarray:
    """Return the log-likelihood ratio for a higher error rate inside than outside."""

    def likelihood(wrong: Any, count: Any) -> Any:
        return xlogy(wrong, wrong) + xlogy(count - wrong, count - wrong) - xlogy(count, count)

    ratio = (
        likelihood(errors, counts)
        + likelihood(all_errors - errors, total - counts)
        - likelihood(all_errors, total)
    )
    return np.where(errors * total > all_errors * counts, ratio, -np.inf)


def best_rule(
    attributes: list[Attribute],
    wrong: np.ndarray,
    rows: np.ndarray,
    max_conditions: int,
    min_count: int,
    vague: Collection[int] = (),
) -> tuple[CodeRange, ...] | None:
    """Return the rule with the most evidence among some rows. Each condition has a price.

    A conjunction must have far more evidence if it is about any `vague` attributes.
    """
    keys = [2 * attribute.codes[rows] + wrong[rows] for attribute in attributes]
    spans = [np.array(list(attribute.spans)).T for attribute in attributes]
    conditions = [(index, *span) for index, one in enumerate(attributes) for span in one.spans]
    owners = np.array([index for index, _, _ in conditions])
    price, totals = np.log(len(conditions)), (int(wrong[rows].sum()), len(rows))
    beam: list[tuple[tuple[CodeRange, ...], Any]] = [((), slice(None))]
    best: tuple[float, tuple[CodeRange, ...] | None] = (0.0, None)
    for length in range(1, max_conditions + 1):
        scored = {}
        for rule, members in beam:
            tallies = []
            for key, (low, high) in zip(keys, spans, strict=True):
                running = np.bincount(key[members], minlength=2 * high.max() + 4).reshape(-1, 2).cumsum(0)
                tallies.append(running[high] - running[low - 1] * (low > 0)[:, None])
            right, errors = np.concatenate(tallies).T
            size = len(keys[0][members])
            blurred = sum(index in vague for index, _, _ in rule) + np.isin(owners, list(vague))
            discount = _VAGUE_SHARE ** np.minimum(blurred, length - 1)
            scores = _evidence(errors, right + errors, *totals) * discount - price * (length - 0.5)
            scores[(right + errors < min_count) | (right + errors == size)] = -np.inf
            # One cut per attribute, so that the beam is not filled with neighbouring thresholds.
            for span in np.split(np.arange(len(scores)), np.cumsum([len(low) for low, _ in spans])[:-1]):
                if np.isfinite(scores[index := span[scores[span].argmax()]]):
                    scored[tuple(sorted([*rule, conditions[index]]))] = (
                        scores[index],
                        members,
                        conditions[index],
                    )
        ranked = sorted(scored.items(), key=lambda item: -item[1][0])[:_BEAM]
        if ranked and ranked[0][1][0] > best[0]:
            best = (ranked[0][1][0], ranked[0][0])
        beam = []
        for rule, (_, members, (index, low, high)) in ranked if length < max_conditions else ():
            codes = keys[index][members] >> 1
            inside = np.flatnonzero((codes >= low) & (codes <= high))
            beam.append((rule, inside if isinstance(members, slice) else members[inside]))
    return best[1]
