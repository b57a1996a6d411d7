"""Finding a mistyped name of one of our scalars before any training is spent."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from lightning.pytorch import Trainer

from lightning_xai.callbacks.gate.verdicts import UnknownMetric
from lightning_xai.engine.observer import BaseObserver, observers_of
from lightning_xai.records.names import matches, suggest
from lightning_xai.records.run import TRAINING

_TYPO_SIMILARITY = 0.85  # `val_los` is this close to `val_loss`, and `val_f1` is not to `val_f2`


def _known_names(trainer: Trainer, stage: str) -> list[str]:
    return [
        f"{observer.name}/{stage}/{name}"
        for observer in observers_of(trainer)
        if stage != TRAINING or observer.kind == "TrainingAudit"
        for name in (*observer.scalar_names(trainer), "seconds")
    ]


def _hint(metric: str, trainer: Trainer, stage: str) -> str:
    return suggest(metric, [name.replace("{}", "<value>") for name in _known_names(trainer, stage)])


def _may_fit(pattern: str, promise: str) -> bool:
    """Tell whether a name with `*` and one with `{}` can be the same."""
    mine, theirs = pattern.split("/"), promise.replace("{}", "*").split("/")
    return len(mine) == len(theirs) and all(
        matches(a, b) or matches(b, a) or ("*" in a and "*" in b) for a, b in zip(mine, theirs, strict=True)
    )


def is_ours(metric: str, trainer: Trainer) -> bool:
    """Tell whether a scalar's name begins with that of one of the Trainer's observers."""
    first, _, rest = metric.partition("/")
    return bool(rest) and first in {observer.name for observer in observers_of(trainer)}


def looks_mistyped(metric: str, logged: Iterable[str], trainer: Trainer) -> bool:
    """Tell whether a name that has no value yet is one of ours, or nearly one that the module has logged."""
    return is_ours(metric, trainer) or bool(get_close_matches(metric, list(logged), cutoff=_TYPO_SIMILARITY))


def is_promised(metric: str, trainer: Trainer) -> bool:
    """Tell whether one of our callbacks has such a scalar whatever the data, though perhaps not at once."""
    names = _known_names(trainer, metric.split("/")[1]) if is_ours(metric, trainer) else []
    return any(matches(metric, name) for name in names if "{}" not in name)


def check_name(metric: str, trainer: Trainer) -> None:
    """Raise if a name is recognisably a wrong one of ours."""
    first, _, rest = metric.partition("/")
    match = re.fullmatch(r"((?:val|test|train)(?:_[^/]*)?|[^/]*\*[^/]*)/.+", rest)
    known = _known_names(trainer, stage := match[1] if match else "val")
    if is_ours(metric, trainer):
        if not any(_may_fit(metric, name) for name in known):
            raise UnknownMetric(f"No callback logs {metric!r}. {_hint(metric, trainer, stage)}")
    elif match and "*" not in first:
        alike = [name.partition("/")[0] for name in known if name.partition("/")[2] == rest]
        if first in _default_names(BaseObserver) or get_close_matches(first, alike):
            raise UnknownMetric(
                f"No callback in this Trainer logs {metric!r}. {_hint(metric, trainer, stage)}"
            )


def check_stage(metric: str, stages: list[str]) -> None:
    """Raise if the loaders give none of the stages that a name of ours asks for."""
    wanted = metric.split("/")[1]
    if wanted != TRAINING and "*" not in wanted[:1] and not any(matches(wanted, stage) for stage in stages):
        names = [metric.replace(f"/{wanted}/", f"/{stage}/", 1) for stage in stages]
        raise UnknownMetric(f"The loaders give no {metric!r}. {suggest(metric, names)}")


def _default_names(kind: type[BaseObserver]) -> set[str]:
    own = {kind.default_name} if hasattr(kind, "default_name") else set()
    return own.union(*map(_default_names, kind.__subclasses__()))
