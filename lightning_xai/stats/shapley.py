"""Shapley values of games: functions from which players take part to a number.

A `Plan` says which coalitions to ask about, and turns their worths into values. These always add up to the
worth of all players less that of none.
"""

import math
from itertools import combinations, islice

import numpy as np
from scipy.special import comb

from lightning_xai.stats.threads import one_blas_thread

Values = tuple[np.ndarray, np.ndarray]  # (games, players): the values, and their variances

_SIZE_TERMS, _PAIRS_PER_TERM, _MOST_THREES = 3, 5, 400


def all_coalitions(players: int) -> np.ndarray:
    """Return every coalition, with player j as bit j of its row's number."""
    return np.asarray(np.arange(2**players)[:, None] >> np.arange(players) & 1, bool)


def least_coalitions(players: int) -> int:
    """Return the fewest with which the values and their errors can be estimated."""
    return int(min(4 * players + 16, 2**players - 2))


class Exact:
    """Each player's mean contribution over all orders.

    Attributes:
        masks: The coalitions to ask about: all but those of none and of all players.
    """

    def __init__(self, players: int) -> None:
        self.masks = all_coalitions(players)[1:-1]
        weights, sizes = 1 / (players * comb(players - 1, np.arange(players))), self.masks.sum(1)[:, None]
        self._shares = np.where(self.masks, weights[sizes - 1], -weights[sizes])

    def solve(self, worths: np.ndarray, totals: np.ndarray) -> Values:
        """Return the values, from (games, masks) worths and each game's total, both less that of none."""
        with one_blas_thread():
            values = worths @ self._shares + totals[:, None] / self.masks.shape[1]
        return values, np.zeros_like(values)


class Regression:
    """Estimates the values from some coalitions, by the regression of Lundberg and Lee (2017).

    Coalitions come with their complements, which cancels what players do in twos, and without replacement,
    size by size. Further terms, whose own Shapley values are 0, take up what would otherwise be noise: that a
    game saturates, that a player matters more among few, and what the strongest do in threes.

    Args:
        players: More than four.
        count: Of the coalitions; at least `least_coalitions`.
        generator: Draws them.
    """

    def __init__(self, players: int, count: int, generator: np.random.Generator) -> None:
        masks, self._weights, self._drawn = _pairs(players, count // 2, generator)
        self.masks, self._signs = np.concatenate([masks, ~masks]), np.where(masks, 1.0, -1.0)
        self._share = share = self._signs.mean(1, keepdims=True)
        # Each term is 0 with none and with all, so no fit can change the sum.
        terms = [
            self._signs - share,
            share * (1 - share**2) * share ** (2 * np.arange(min(_SIZE_TERMS, (players - 3) // 2))),
        ]
        if len(masks) >= (_PAIRS_PER_TERM - 1) * players:
            sizes = np.arange(1, players)
            fewness = np.minimum(sizes, players - sizes) ** -0.5
            terms.append(terms[0] * (fewness - fewness.mean())[masks.sum(1) - 1, None])
        self._design = np.hstack(terms)
        self._plain = self._influence(self._design)

    def solve(self, worths: np.ndarray, totals: np.ndarray) -> Values:
        """Return the values that `Exact.solve` would, estimated.

        A single game also fits terms for triples.
        """
        pairs, players = self._signs.shape
        wanted = worths[:, :pairs] - worths[:, pairs:] - totals[:, None] * self._share.T
        values, variances = self._fit(self._design, self._plain, wanted)
        room = min(int((pairs - self._design.shape[1] - players) / _PAIRS_PER_TERM), _MOST_THREES)
        if len(worths) == 1 and room > 0:
            threes = self._signs[:, _strongest_threes(np.abs(values[0] + totals / players), room)]
            design = np.hstack([self._design, threes.prod(2) - threes.mean(2)])
            richer = self._fit(design, self._influence(design), wanted)
            values, variances = min((values, variances), richer, key=lambda fit: fit[1].sum())
        return values + totals[:, None] / players, variances

    def _influence(self, design: np.ndarray) -> np.ndarray:
        """Return the matrix that makes the coefficients of weighted least squares."""
        weighted = design * self._weights[:, None]
        with one_blas_thread():
            gram = weighted.T @ design
            ridge = 1e-10 * gram.trace() / len(gram) * np.eye(len(gram))  # the players' terms sum to 0
            return np.asarray(np.linalg.inv(gram + ridge) @ weighted.T)

    def _fit(self, design: np.ndarray, influence: np.ndarray, wanted: np.ndarray) -> Values:
        """Return the players' coefficients, and their variances by leaving each pair out (HC3)."""
        own = influence[: self._signs.shape[1]]
        own, leverage = own - own.mean(0), np.einsum("ij,ji->i", design, influence)
        with one_blas_thread():
            residuals = (wanted - wanted @ influence.T @ design.T) / np.maximum(1 - leverage, 0.05)
            return wanted @ own.T, (np.square(residuals) * (1 - self._drawn)) @ np.square(own).T


Plan = Exact | Regression


def plan_for(players: int, count: int, generator: np.random.Generator) -> Plan:
    """Return the best plan of at most `count` coalitions, or else the smallest."""
    count = max(count, least_coalitions(players))
    return Exact(players) if 2**players - 2 <= count else Regression(players, count, generator)


def some_games(bases: np.ndarray, changes: np.ndarray, count: int, generator: np.random.Generator) -> Values:
    """Draw about `count` of many games, evenly over their bases. Return them, and the chance that each had.

    A few games can carry much of a mean. So one with an unusual base has a higher chance, and so has one with
    a player that few have. `changes` is (games, players): who plays in each.
    """
    unusual = np.abs(bases - np.median(bases))
    rare = (changes / np.maximum(changes.mean(0), 1e-9)).max(1, initial=1)
    sizes = np.sqrt(rare) + unusual / (unusual.mean() or 1)
    chances = (count * sizes / sizes.sum()).clip(max=1)
    order = np.argsort(bases, kind="stable")
    games = order[np.diff((chances[order].cumsum() + generator.random()) // 1, prepend=0) > 0]
    return games, chances[games]


def mean_of_games(found: Values, chances: np.ndarray, own: np.ndarray, bases: np.ndarray) -> Values:
    """Return the mean values over all games and their variances, from those of some.

    Args:
        found: Of the some.
        chances: With which each was drawn.
        own: Their worths of none.
        bases: The same of all games. These correct for the draw, and make the values add up.
    """
    (values, variances), weights = found, 1 / chances / (1 / chances).sum()
    mean, centred = weights @ values, own - weights @ own
    if (spread := weights @ centred**2) > 0.01 * bases.var():
        slopes = weights * centred @ values / spread
    else:
        slopes = -(sizes := weights @ np.abs(values) + 1e-30) / sizes.sum()
    residuals = (values - mean - np.outer(centred, slopes)) * len(own) / max(len(own) - 2, 1)
    variance = weights**2 * chances @ variances + weights**2 * (1 - chances) @ residuals**2
    return mean + slopes * (bases.mean() - weights @ own), variance


def _pairs(
    players: int, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the smaller side of distinct pairs, their weights, and the share drawn of their size."""
    sizes = np.arange(1, players // 2 + 1)
    halves = np.where(2 * sizes == players, 0.5, 1)
    existing, masses = comb(players, sizes) * halves, halves / (sizes * (players - sizes))
    found, left, shares = [], count, np.sqrt(halves * masses)
    for place, size in enumerate(sizes.tolist()):  # what the small sizes cannot use goes to the others
        wanted = min(
            max(round(left * shares[place] / shares[place:].sum()), 1), round(min(existing[place], count))
        )
        found.append(_distinct(players, size, wanted, existing[place], generator))
        left -= wanted
    counts = np.array(list(map(len, found)))
    return (
        np.concatenate(found),
        (masses / counts).repeat(counts),
        (counts / existing).repeat(counts).clip(max=1),
    )


def _distinct(
    players: int, size: int, count: int, existing: float, generator: np.random.Generator
) -> np.ndarray:
    """Draw coalitions of one size without replacement. Of two halves, it is the one with the first player."""
    if existing <= 4 * count:
        members = np.array(list(islice(combinations(range(players), size), round(existing))))
        masks = np.zeros((count, players), bool)
        np.put_along_axis(masks, generator.permutation(members)[:count], True, 1)
        return masks
    keys = generator.random((2 * count + 8, players))
    keys[:, 0] *= 2 * size != players
    masks = keys <= np.partition(keys, size - 1)[:, size - 1, None]
    return np.asarray(masks[list({row.tobytes(): at for at, row in enumerate(masks)}.values())[:count]])


def _strongest_threes(strengths: np.ndarray, count: int) -> np.ndarray:
    """Return the sets of three players of which the product of the strengths is largest."""
    strongest = np.argsort(-strengths)[: math.ceil(2 * (6 * count) ** (1 / 3)) + 2]
    threes = np.array(list(combinations(strongest.tolist(), 3)))
    return threes[np.argsort(-strengths[threes].prod(1))[:count]]
