"""SHAP: each part's fair share of the difference between a sample's score and the base."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from lightning_xai.functional.explanation import PartsExplanation, Target
from lightning_xai.functional.perturbation.masking import Masked, check_queries, masked
from lightning_xai.maskers.base import Masker, Parts
from lightning_xai.model.batching import chunks
from lightning_xai.model.predictor import Model
from lightning_xai.records.columns import to_numpy
from lightning_xai.render.plots import draw_swarm
from lightning_xai.render.swarms import FeatureValues
from lightning_xai.stats.shapley import (
    Exact,
    Plan,
    Values,
    least_coalitions,
    mean_of_games,
    plan_for,
    some_games,
)
from lightning_xai.tasks.base import Score, TaskModel, TaskName
from lightning_xai.tasks.classification.scores import Outputs

_USUAL_MASKS, _USUAL_FOR_ROWS, _EXACT_UP_TO = 1000, 200, 1024
_LEAST_GAMES, _FLAGS_AT_ONCE = 16, 2**22


@dataclass(frozen=True)
class ShapExplanation(PartsExplanation):
    """Shapley values as `weights`. A sample's add up to its `score` less its `base`.

    Attributes:
        errors: (N, parts): each value's standard error over other seeds; 0 where it is exact.
        base: (N,): the mean score with all parts hidden; for rows, that of the background.
        score: (N,): the target's logit or probability, whichever the model returns.
    """

    errors: Tensor
    base: Tensor
    score: Tensor

    def _by_feature(self) -> FeatureValues:
        rows = zip(self.parts, to_numpy(self.weights), strict=True)
        return FeatureValues.of((parts.features, values, parts.levels) for parts, values in rows)

    def importance(self) -> dict[str, float]:
        """Return the mean absolute value of each feature or word, the largest first."""
        return self._by_feature().importance()

    def beeswarm(self) -> Image:
        """Return a picture of all samples' values of the most important. Pass one `target` for all."""
        return draw_swarm(self._by_feature().swarm(f"SHAP values of {len(self.parts)} samples"))

    def _errors(self, row: int) -> Tensor | None:
        return self.errors[row]

    def _remarks(self, row: int) -> list[str]:
        return [f"from {float(self.base[row]):.3g} to {float(self.score[row]):.3g}"]


def shap(
    model: Model,
    inputs: Any,
    masker: Masker | None = None,
    target: Target | None = None,
    *,
    num_samples: int | None = None,
    class_names: Sequence[str] | None = None,
    outputs: Outputs | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> ShapExplanation:
    """Return each part's mean effect on the score over all orders of adding parts (Lundberg and Lee, 2017).

    A hidden part is what the masker puts in its place. For rows that is a background row's values, and the
    score is the mean over the background.

    Args:
        model: Any callable from a batch like `inputs` to logits or probabilities.
        inputs: Images, strings, token ids or rows.
        masker: Names the parts. By default that of the kind of data; tables need theirs.
        target: The class to explain, for all samples or for each; by default the predicted one. Or a class's
            name, a `Versus`, or a function from the model's outputs to a score per sample.
        num_samples: Masks per sample: by default 1,000 of an image or a text, and 200 of a row, or more for
            many parts. Each costs a forward pass, and for a row 128 or one per background row. The values are
            exact where that is enough for every mask: by default for ten parts, and a background of 128 rows.
        class_names: For showing the result.
        outputs: Whether `model` returns `"logits"` or `"probabilities"`. By default this is found out, except
            for a single column from outside torch.
        seed: Every sample's neighbours are drawn from it afresh, so neither batch size nor order matters.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Inputs per call of the model.

    Raises:
        ValueError: If a sample has a score, but the model gives none once parts of it are hidden.

    Examples:
        >>> import torch
        >>> model = lambda texts: torch.tensor([4.0 * ("very good" in text) - 1 for text in texts])
        >>> shap(model, ["very good book"]).top(0)
        [('very', 2.0), ('good', 2.0)]
    """
    check_queries("num_samples", num_samples, 2)
    with masked(model, inputs, masker, target, task, outputs, batch_size, class_names) as batch:
        games = _Games(batch, num_samples, seed, batch_size)
        values, errors, bases = zip(*(games.solve(row) for row in range(len(batch.parts))), strict=True)
        weights = batch.stack(list(values))
        return ShapExplanation(
            values=batch.maps(weights),
            target=batch.target,
            logits=batch.logits,
            weights=weights,
            parts=batch.parts,
            class_names=None if class_names is None else list(class_names),
            task=batch.model.task,
            errors=batch.stack(list(errors)),
            base=weights.new_tensor(bases),
            score=games.scores,
        )


class _Games:
    """A game is a sample's score as a function of which parts are kept, with one fill of the others."""

    def __init__(self, batch: Masked, num_samples: int | None, seed: int, batch_size: int | None) -> None:
        self._num_samples, self._seed = num_samples, seed
        self._plans: dict[tuple[int, int], Plan] = {}
        self._batch, self._batch_size, task = batch, batch_size, batch.model.task
        self._scale: Score = "probability" if batch.model.returns_probabilities else "logit"
        self.scores = task.score(batch.logits, batch.target, self._scale)
        self._wholes = to_numpy(self.scores).astype(float)
        self._bases: dict[Hashable, np.ndarray] = {}  # of a shared background, by target

    def _score(self, row: int, model: TaskModel, neighbours: np.ndarray) -> np.ndarray:
        def ask(model: TaskModel, inputs: Any) -> Tensor:
            target = self._batch.target[row]
            return model.task.score(model(inputs), target.expand(len(inputs), *target.shape), self._scale)

        scores = self._batch.parts[row].score(model, neighbours, ask, self._batch_size)
        if not np.isfinite(scores).all():
            raise ValueError(
                f"The model gives sample {row} a score, but none once parts of it are hidden. Choose another "
                "`fill` of the masker, such as 'mask' for texts, or a background without missing values."
            )
        return scores.astype(float)

    def _worths(self, row: int, masks: np.ndarray, fills: np.ndarray, exact: bool) -> np.ndarray:
        parts = self._batch.parts[row]
        # Texts of like length share a batch, and its padding.
        order = slice(None) if parts.shared else np.argsort(masks.sum(1), kind="stable")
        neighbours = parts.filled(masks, fills)[order]
        score, worths = partial(self._score, row), np.empty(len(masks))
        worths[order] = (
            score(self._batch.model.rows([row]), neighbours)
            if exact
            else self._batch.roughly(score, row, neighbours)
        )
        return worths

    def _bases_of(self, row: int) -> np.ndarray:
        parts = self._batch.parts[row]
        key = (
            to_numpy(self._batch.target[row]).tobytes()
            if parts.shared and not self._batch.model.extras
            else row
        )
        if key not in self._bases:
            self._bases[key] = self._worths(
                row, np.zeros((parts.fills, len(parts)), bool), np.arange(parts.fills), True
            )
        return self._bases[key]

    def solve(self, row: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Return a sample's values, their errors and its base."""
        parts, whole = self._batch.parts[row], float(self._wholes[row])
        if not np.isfinite(whole) or not len(parts):
            return np.full(len(parts), np.nan), np.full(len(parts), np.nan), whole
        bases, generator, changes = self._bases_of(row), np.random.default_rng(self._seed), parts.changes()
        (affordable, each) = self._afford(parts, changes.sum(1))
        games = np.arange(parts.fills)
        chances = np.ones(parts.fills)
        if affordable < parts.fills:
            games, chances = some_games(bases, changes, affordable, generator)
        # The parts that a fill changes are its game's players. Games share a plan, and each has them in its
        # own order, so that their errors cancel.
        orders = np.argsort(generator.random((len(games), len(parts))) - changes[games], 1)
        found, players = np.zeros((2, len(games), len(parts))), changes[games].sum(1)
        for count in np.unique(players[players > 0]).tolist():
            if (key := (count, each)) not in self._plans:
                self._plans[key] = plan_for(count, each, np.random.default_rng([self._seed, count]))
            plan, alike = self._plans[key], np.flatnonzero(players == count)
            for some in chunks(len(alike), max(_FLAGS_AT_ONCE // (len(plan.masks) * len(parts) or 1), 1)):
                own = alike[some]
                found[:, own[:, None], orders[own, :count]] = self._play(row, plan, games[own], orders[own])
        values, variances = mean_of_games((found[0], found[1]), chances, bases[games], bases)
        return values, np.sqrt(variances), float(bases.mean())

    def _afford(self, parts: Parts, players: np.ndarray) -> tuple[int, int]:
        """Return how many games to play, and the most masks for each."""
        least = least_coalitions(int(players.max()))
        usual = max(_USUAL_FOR_ROWS, least) if parts.shared else max(_USUAL_MASKS, 2 * least)
        queries = (self._num_samples or usual) * parts.fills_per_mask
        needed = np.sort(2.0 ** players.clip(1, 60) - 2)
        if needed.sum() <= max(queries, 0 if self._num_samples else _EXACT_UP_TO * parts.fills_per_mask):
            return parts.fills, int(needed[-1])
        # What the games that need few masks leave over goes to the others.
        left = queries - (needed.cumsum() - needed)
        each = int((left / np.arange(parts.fills, 0, -1)).max())
        return (parts.fills, each) if each >= least else (max(queries // least, _LEAST_GAMES), least)

    def _play(self, row: int, plan: Plan, games: np.ndarray, orders: np.ndarray) -> Values:
        """Return the values of the players of some games, which are the first of each one's order."""
        bases, (count, players) = self._bases_of(row)[games], plan.masks.shape
        padded = np.pad(plan.masks, ((0, 0), (0, orders.shape[1] - players)))
        masks = padded.take(orders.argsort(1), 1).swapaxes(0, 1).reshape(-1, orders.shape[1])
        worths = (
            self._worths(row, masks, games.repeat(count), isinstance(plan, Exact)) if count else np.zeros(0)
        )
        return plan.solve(worths.reshape(len(games), count) - bases[:, None], self._wholes[row] - bases)
