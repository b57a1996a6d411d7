"""The stages of a validation or test: one per loader, and for a multilabel model one per label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_xai.engine.compat import takes_turns
from lightning_xai.records.names import escape, suggest


@dataclass(frozen=True)
class Stage:
    """What one ledger is about.

    Attributes:
        name: `val` or `test`, then the loader's name or index if there are several, then the label's name.
        index: The loader's index.
        loader: The loader, unless its batches are mixed with those of others.
        column: The label's column, for a multilabel model.
    """

    name: str
    index: int
    loader: Any
    column: int | None


def follow_labels(multilabel: bool | Sequence[str], class_names: Sequence[str] | None) -> dict[str, int]:
    """Return the column of each label that `Recorder(multilabel=...)` asks for, by name."""
    if not multilabel:
        return {}
    if class_names is None or len(set(class_names)) < len(class_names):
        raise ValueError("`multilabel` needs `class_names`, a different name for each output of the model.")
    wanted = (
        class_names if multilabel is True else [multilabel] if isinstance(multilabel, str) else multilabel
    )
    for name in set(wanted) - set(class_names):
        raise ValueError(
            f"`multilabel` must be True or some of `class_names`, got {name!r}. {suggest(name, class_names)}"
        )
    return {name: list(class_names).index(name) for name in wanted}


def find_stages(kind: str, loaders: Any, labels: Mapping[str, int]) -> list[Stage]:
    """Return the stages of the Trainer's loaders. `kind` is `val`, `test` or `predict`."""
    columns: dict[str, int | None] = {f"_{escape(name)}": column for name, column in labels.items()}
    return [
        Stage(name + suffix, index, loader, column)
        for index, (name, loader) in enumerate(_name_loaders(kind, loaders).items())
        for suffix, column in (columns or {"": None}).items()
    ]


def batch_count(trainer: Trainer, loader: int) -> float:
    """Return how many batches this rank takes from a loader of the pass that is running."""
    loop = "predict" if trainer.predicting else "test" if trainer.testing else "val"
    counts = getattr(trainer, f"num_{loop}_batches")
    return float(counts[loader] if isinstance(counts, list) else counts)


def _name_loaders(kind: str, loaders: Any) -> dict[str, Any]:
    """Return each loader by its stage: `val`, or `val_0` and `val_1`, or `val_<key>` for a dict."""
    combined = loaders if hasattr(loaders, "flattened") else CombinedLoader(loaders, "sequential")
    if len(combined.flattened) == 1:
        return {kind: combined.flattened[0]}
    if not takes_turns(combined):  # each batch then holds a batch of every loader
        return {kind: None}
    keyed = isinstance(combined.iterables, Mapping) and len(combined.iterables) == len(combined.flattened)
    names = combined.iterables if keyed else range(len(combined.flattened))
    return {f"{kind}_{escape(str(n))}": loader for n, loader in zip(names, combined.flattened, strict=True)}
