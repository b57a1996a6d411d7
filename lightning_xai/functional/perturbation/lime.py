"""LIME: a linear model of the class probability around one sample."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.functional.explanation import PartsExplanation, Target
from lightning_xai.functional.perturbation.masking import Masked, check_queries, masked
from lightning_xai.functional.perturbation.surrogate import SELECTIONS, Fit, Surrogate
from lightning_xai.maskers.base import Masker, Masks, Parts
from lightning_xai.model.predictor import Model
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.names import check_choice, check_count
from lightning_xai.stats.shapley import all_coalitions
from lightning_xai.stats.threads import one_blas_thread
from lightning_xai.tasks.base import TaskModel, TaskName
from lightning_xai.tasks.classification.labels import as_classes, check_classes
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.classification.task import count_classes

_Known = dict[Hashable, tuple[np.ndarray, np.ndarray]]  # by target: neighbours, and their scores


@dataclass(frozen=True)
class LimeExplanation(PartsExplanation):
    """Signed weights: how much keeping each part adds to the probability of the target.

    Attributes:
        errors: (N, parts): each weight's standard error over other seeds, for the same choice of parts.
            It is 0 where all masks were enumerated.
        intercept: (N,): the linear model with all parts hidden.
        fit: (N,): its weighted R2; NaN where the probability never changed.
        also: The explanation of each further class, from the same predictions.
    """

    errors: Tensor
    intercept: Tensor
    fit: Tensor
    also: dict[int, "LimeExplanation"] = field(repr=False)

    def _errors(self, row: int) -> Tensor | None:
        return self.errors[row]

    def _remarks(self, row: int) -> list[str]:
        return [f"R² {float(self.fit[row]):.2f}"]


def check_options(
    num_samples: int | None, num_features: int | None, selection: str, kernel_width: float | None
) -> None:
    """Raise `ValueError` for an option that `lime` cannot work with."""
    check_queries("num_samples", num_samples, 2)
    check_count("num_features", 1 if num_features is None else num_features)
    check_choice("selection", selection, SELECTIONS)
    if kernel_width is not None and not kernel_width > 0:
        raise ValueError(f"`kernel_width` must be positive, got {kernel_width!r}.")


def lime(
    model: Model,
    inputs: Any,
    masker: Masker | None = None,
    target: Target | None = None,
    *,
    num_samples: int | None = None,
    num_features: int | None = None,
    selection: str = "auto",
    kernel_width: float | None = None,
    also: Sequence[int] = (),
    class_names: Sequence[str] | None = None,
    outputs: Outputs | None = None,
    seed: int = 0,
    task: TaskName = "classification",
    batch_size: int | None = None,
) -> LimeExplanation:
    """Fit a linear model to the probabilities of a sample's neighbours (Ribeiro, Singh and Guestrin, 2016).

    Costs at most `num_samples` forward passes per sample. Where that is enough for every mask, each is asked
    once, and the weights are those to which sampling converges.

    Args:
        model: Any callable from a batch like `inputs` to logits or probabilities.
        inputs: Images, strings, token ids or rows.
        masker: Names the parts. By default that of the kind of data; tables need theirs.
        target: The class to explain, for all samples or for each; by default the predicted one. Or a class's
            name, a `Versus`, or a function from the model's outputs to a score per sample.
        num_samples: Neighbours per sample: by default 1,000 of an image, and 5,000 of a text or a row.
        num_features: How many parts to select. By default all.
        selection: `"forward"`, `"highest_weights"`, `"lasso"`, or `"auto"`: forward for up to six parts.
        kernel_width: By default 0.25 in cosine distance, and for rows 0.75 x sqrt(features).
        also: Further classes to explain.
        class_names: For showing the result.
        outputs: Whether `model` returns `"logits"` or `"probabilities"`. By default this is found out,
            except for a single column from outside torch.
        seed: Every sample's neighbours are drawn from it afresh, so neither batch size nor order matters.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. It says what the model
            returns, and what a target or a label is.
        batch_size: Inputs per call of the model.

    Examples:
        >>> model = lambda texts: torch.tensor([4.0 * ("good" in text) - 2 for text in texts])
        >>> lime(model, ["a good book"]).top(0, 1)
        [('good', 0.7616)]
    """
    check_options(num_samples, num_features, selection, kernel_width)
    with masked(model, inputs, masker, target, task, outputs, batch_size, class_names) as batch:
        further, read = as_classes(also, "also").tolist(), batch.model.task
        if not read.graded:
            check_classes(torch.tensor(further), count_classes(batch.logits), "also")
        targets = [
            batch.target,
            *(read.target(read.targets(one, len(batch.parts)), batch.logits) for one in further),
        ]
        fits = []
        whole = to_numpy(torch.stack([read.score(batch.logits, one, "probability") for one in targets], 1))
        known: _Known = {}
        for row, parts, own in batch:

            def ask(model: TaskModel, inputs: Any, row: int = row) -> Tensor:
                found = model(inputs)
                wanted = (one[row].expand(len(inputs), *one.shape[1:]) for one in targets)
                return torch.stack([read.score(found, one, "probability") for one in wanted], 1)

            generator = np.random.default_rng(seed)
            masks, exact = _masks(parts, num_samples or parts.num_samples, kernel_width, generator)
            neighbours, place = _distinct(parts, masks.kept[:-1], generator)
            scores = whole[row, None]
            if len(neighbours):
                score = partial(parts.score, ask=ask, batch_size=batch_size)
                if parts.shared and not own.extras:
                    found = _sharing(
                        partial(score, own), neighbours, known, to_numpy(batch.target[row]).tobytes()
                    )
                else:
                    found = score(own, neighbours) if exact else batch.roughly(score, row, neighbours)
                scores = np.concatenate([found[place], scores])
            with one_blas_thread():
                surrogate = Surrogate(masks, exact)
                fits.append([surrogate.fit(one.astype(float), num_features, selection) for one in scores.T])
        first, *rest = (
            _collect(batch, *pair, class_names) for pair in zip(targets, zip(*fits, strict=True), strict=True)
        )
        return replace(first, also=dict(zip(further, rest, strict=True)))


def _sharing(
    score: Callable[[np.ndarray], np.ndarray], neighbours: np.ndarray, known: _Known, target: Hashable
) -> np.ndarray:
    """Return the neighbours' scores, and ask only about those that the first row of this target lacked."""
    if target not in known:
        known[target] = neighbours, score(neighbours)
    first, scores = known[target][0], known[target][1].copy()
    if len(new := np.unique(np.flatnonzero(neighbours != first) // first.shape[1])):
        scores[new] = score(neighbours[new])
    return scores


def _masks(
    parts: Parts, count: int, width: float | None, generator: np.random.Generator
) -> tuple[Masks, bool]:
    """Return masks with the whole sample last, and whether there are no others."""
    whole = np.ones((1, len(parts)), bool)
    if not len(parts):
        return Masks(whole, np.ones(1)), True
    if parts.random or 2 ** len(parts) > count:
        drawn = parts.masks(count - 1, width, generator)
        return Masks(np.concatenate([drawn.kept, whole]), np.append(drawn.weights, 1), drawn.paired), False
    kept = all_coalitions(len(parts))
    return Masks(
        kept, np.maximum(count * parts.chances(kept), kept.all(1)) * parts.closeness(kept, width)
    ), True


def _distinct(parts: Parts, masks: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, Any]:
    """Return the neighbours to ask about, each once, and where each mask's stands among them."""
    if parts.random or not len(masks):
        return parts.draw(masks, generator), slice(None)
    packed = np.packbits(masks, axis=1)
    _, first, place = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    # Texts of like length share a batch, and its padding.
    order = np.argsort(masks[first].sum(1), kind="stable")
    return parts.draw(masks[first[order]], generator), np.argsort(order)[place]


def _collect(
    batch: Masked, target: Tensor, fits: Sequence[Fit], class_names: Sequence[str] | None
) -> LimeExplanation:
    weights = batch.stack([fit.weights for fit in fits])
    return LimeExplanation(
        values=batch.maps(weights),
        target=target,
        logits=batch.logits,
        weights=weights,
        parts=batch.parts,
        class_names=None if class_names is None else list(class_names),
        task=batch.model.task,
        errors=batch.stack([fit.errors for fit in fits]),
        intercept=weights.new_tensor([fit.intercept for fit in fits]),
        fit=weights.new_tensor([fit.r2 for fit in fits]),
        also={},
    )
