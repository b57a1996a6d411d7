"""The one judge. The Gate, `lightning-xai check` and the XAI tab all show what it makes of a run's facts."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from lightning_xai.records.calls import UNFINISHED, Facts, Observation, load_facts
from lightning_xai.records.judge import Limits, judge
from lightning_xai.records.measures import TESTABLE
from lightning_xai.records.names import check_choice, check_count, matches, suggest
from lightning_xai.records.results.tasks import METRICS
from lightning_xai.records.run import Run, StoredPass
from lightning_xai.records.samples import SmallSlices, check_same_samples
from lightning_xai.records.significance import significant_changes
from lightning_xai.records.verdicts import Verdict
from lightning_xai.records.verification import Verification

_LISTED = 3
_LATER = "A name that looks mistyped ends training; if it comes later, set `after_epoch` or stage='test'."


@dataclass(frozen=True)
class Criterion:
    """What one gate demands. `Gate` documents each field."""

    metric: str
    limits: Limits
    name: str
    alpha: float | None = None
    weights: Literal["last", "best"] = "last"
    after_epoch: int = 0
    stage: Literal["val", "test"] | None = None

    def __post_init__(self) -> None:
        check_count("after_epoch", self.after_epoch, 0)
        check_choice("stage", self.stage or "val", ("val", "test"))
        check_choice("weights", self.weights, ("last", "best"))
        if self.alpha is not None and not (0 < self.alpha < 1 and self.limits.relative):
            raise ValueError("`alpha` must lie between 0 and 1, and goes with `max_drop` or `max_rise`.")
        if self.alpha is not None and not any(
            matches(self.metric.rpartition("/")[2], one) for one in TESTABLE
        ):
            raise ValueError(
                "`alpha` needs one of a task's metrics, such as an accuracy, or the Recorder's loss, got "
                f"{self.metric!r}."
            )
        figure = METRICS.get(self.metric.rpartition("/")[2].removeprefix("worst_"))
        if figure and figure.sign < 0 and self.limits.max_drop is not None and self.limits.max_rise is None:
            raise ValueError(
                f"{self.metric} is an error, and rises when the model gets worse. Limit that with `max_rise`."
            )
        if self.weights == "best" and self.is_of_the_test:
            raise ValueError(
                "weights='best' is for validation. For the test, call trainer.test(ckpt_path='best')."
            )

    @property
    def is_of_validation(self) -> bool:
        """Whether `trainer.test` never gives its scalar."""
        return self.stage == "val" or bool(re.match(r"[^/]+/(val([_*][^/]*)?|train)/", self.metric))

    @property
    def is_of_the_test(self) -> bool:
        """Whether only `trainer.test` gives its scalar."""
        ours = re.match(r"[^/]+/(val|test)([_*][^/]*)?/", self.metric)
        named = (
            ours[1] == "test" if ours else bool(re.search(r"(?<![a-z])test(?![a-z])", self.metric.lower()))
        )
        return named if ours or self.stage is None else self.stage == "test"


@dataclass(frozen=True)
class Found:
    """A scalar's value on each rank, and where it is from: a pass of ours, or else the user's logging."""

    values: list[float]
    observation: Observation
    stored: StoredPass | None = None

    @property
    def rounding(self) -> float:
        """In float32, in which Lightning keeps a logged number, 0.9 is 0.89999998."""
        with np.errstate(over="ignore"):
            coarse = self.stored is None and all(float(np.float32(one)) == one for one in self.values)
        return float(np.finfo(np.float32).eps) if coarse else 1e-12


@dataclass
class Search:
    """The scalars that fit a criterion, and why any that should are missing."""

    found: dict[str, Found] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    known: set[str] = field(default_factory=set)
    observations: list[Observation] = field(default_factory=list)


def search(criterion: Criterion, facts: Facts) -> Search:
    """Look a criterion's scalars up. The latest call that has one comes first."""
    result, pattern = Search(), criterion.metric
    kinds = (
        ["test"]
        if criterion.is_of_the_test
        else ["val"]
        if criterion.is_of_validation
        else list(facts.observations)
    )
    best = facts.best if facts.trained else facts.observations.get("val")  # without a fit, there is no other
    own = [best] if criterion.weights == "best" else [facts.observations.get(kind) for kind in kinds]
    result.observations = list(filter(None, own))
    for observation in result.observations:
        scalars = {name: Found(values, observation) for name, values in observation.scalars.items()}
        owner = pattern.partition("/")[0]
        for stored in facts.passes(observation) if "/" in pattern or pattern not in scalars else ():
            ours = {
                name: value
                for name, value in stored.scalars.items()
                if name.partition("/")[0] in stored.callbacks
            }
            scalars |= {name: Found([value], observation, stored) for name, value in ours.items()}
        result.known |= set(scalars)
        fitting = (
            [name for name in scalars if matches(pattern, name)]
            if "*" in pattern
            else {pattern} & set(scalars)
        )
        result.found = {name: scalars[name] for name in fitting} | result.found
        prefix = "/".join(pattern.split("/")[:2])
        for name, why in observation.missing.items():
            whole = (
                name.endswith("/*")
                and matches(owner, name.removesuffix("/*"))
                and not _other_kind(pattern, observation)
            )
            if name not in result.found and (matches(pattern, name) or matches(prefix, name) or whole):
                result.missing.append(why)
    return result


def _other_kind(pattern: str, observation: Observation) -> bool:
    return pattern.partition("/")[2].startswith("val" if observation.kind == "test" else "test")


def judge_gate(criterion: Criterion, facts: Facts, baselines: Sequence[Facts] = ()) -> Verdict:
    """Return a gate's verdict. Whatever keeps it from judging fails it."""
    blank = Verdict(criterion.name, criterion.metric, criterion.limits.given, False, "")
    try:
        return _judge(criterion, facts, baselines, blank)
    except (ValueError, OSError) as error:  # such as a damaged file, or a baseline of other samples
        return replace(
            blank, reason=f"{criterion.metric} cannot be judged against {criterion.limits}: {error}"
        )


def _judge(criterion: Criterion, facts: Facts, baselines: Sequence[Facts], blank: Verdict) -> Verdict:
    metric, limits = criterion.metric, criterion.limits
    if facts.doubt:
        raise ValueError(facts.doubt)
    own = search(criterion, facts)
    # A test in a new Trainer does not know the epoch of its weights.
    early = [
        one
        for one in own.observations
        if one.kind == "val" and one.trained and one.epoch < criterion.after_epoch
    ]
    if not own.observations or early:
        hint = " Test in the log directory of the fit, or without this gate." * (
            list(facts.observations) == ["test"]
        )
        since = f" from epoch {criterion.after_epoch} on" if criterion.after_epoch else ""
        kind = (
            "test"
            if criterion.is_of_the_test
            else "validation of a best checkpoint"
            if criterion.weights == "best"
            else "validation"
        )
        return replace(
            blank, reason=f"{metric} was never judged against {limits}: no {kind} ran{since}.{hint}"
        )
    if not (own.found or own.missing) and (unseen := own.observations[0].unseen):
        return replace(blank, reason=f"{metric} was never judged against {limits}: {unseen}")
    if own.missing or not own.found:
        why = (
            own.missing[0] if own.missing else f"nothing has logged it. {suggest(metric, own.known)} {_LATER}"
        )
        return replace(
            blank, reason=f"{metric} has no value to meet {limits}: {why}", unknown=not own.missing
        )
    if contradiction := _contradiction(own.found):
        name, value = next((name, found.values[0]) for name, found in own.found.items())
        reason = f"{name} is {value:.6g}, but cannot be trusted to meet {limits}. {contradiction}"
        return replace(blank, reason=reason, value=value)
    before = [baseline_values(criterion, baseline) for baseline in baselines]
    for name in (name for other in before for name in set(other) ^ set(own.found)):
        raise ValueError(f"only one of this run and its baseline has {name}.")
    for name, other in ((name, other) for other in before for name in own.found):
        if _subset(name, own.found[name]) != _subset(name, other[name]):
            raise ValueError(
                f"its baseline has {name} of other samples. Give both the same `subset` and seed."
            )
    for baseline, other in zip(baselines, before, strict=True) if criterion.alpha is None else ():
        check_same_samples(_passes_behind(own.found, facts), _passes_behind(other, baseline))
    is_over_slices = "*" in "".join(metric.split("/")[2:3])  # a slice that the gate names is never skipped
    skipped = _too_small(criterion, own.found, before) if is_over_slices else []
    own.found = {name: found for name, found in own.found.items() if name not in skipped}
    broken = _broken(criterion, own.found, before)
    name = next(iter(broken), None) or min(
        own.found, key=lambda one: own.found[one].values[0] * (-1 if limits.max is not None else 1)
    )
    found, observation = own.found[name], own.found[name].observation
    reasons = [f"{one} {why}" for one, why in list(broken.items())[:_LISTED]]
    reasons += [f"{len(broken) - _LISTED} more"] * (len(broken) > _LISTED)
    if not broken and metric in facts.stopped_by:
        reasons = [f"{metric} broke its gate during training, which was stopped"]
    reason = "; ".join(reasons) or f"{name} is {found.values[0]:.6g}, within {limits}" + _scope(
        criterion, len(own.found)
    )
    reason += f"; skipped as too small to tell: {', '.join(skipped)}" * bool(skipped)
    verified = f"; {own_check.clause}" if (own_check := _verification(name, found)) else ""
    return replace(
        blank,
        passed=not reasons,
        reason=f"{reason} ({_weights(criterion, observation)}{verified}).",
        value=next((one for one in found.values if limits.relative or judge(one, limits)), found.values[0]),
        baseline=float(np.mean([np.mean(other[name].values) for other in before])) if before else None,
        epoch=observation.epoch,
        step=observation.step,
        weights=observation.weights,
    )


def _passes_behind(found: dict[str, Found], facts: Facts) -> dict[str, StoredPass]:
    """Return, by stage, the passes whose samples some scalars are about. For a user's scalar, that is all."""
    ours = {own.stored.stage: own.stored for name, own in found.items() if own.stored and _rates(name)}
    users = (own.observation for own in found.values() if own.stored is None)
    return {stored.stage: stored for observation in users for stored in facts.passes(observation)} | ours


def _rates(name: str) -> bool:
    """Tell whether one of our scalars is about the predictions, and not about the pass itself."""
    return name.split("/")[2:] not in (["seconds"], ["count"], ["verified"])


def _too_small(criterion: Criterion, found: dict[str, Found], before: list[dict[str, Found]]) -> list[str]:
    """Return the small slices that have no value, or that break a limit while their interval does not."""
    skipped, slices, limits = [], SmallSlices(), criterion.limits
    for name, own in found.items():
        if own.stored is None or (interval := slices.interval(own.stored, name)) is None:
            continue
        (value,), (low, high) = own.values, interval
        is_undefined = np.isnan([run[name].values[0] for run in (found, *before) if name in run]).any()
        may_be_higher = limits.min is not None and value < limits.min <= high
        may_be_lower = limits.max is not None and value > limits.max >= low
        if is_undefined or ((may_be_higher or may_be_lower) and not limits.relative):
            skipped.append(name)
    if len(skipped) == len(found):
        raise ValueError("every slice that it fits is too small to tell. Validate on more samples.")
    return skipped


def _verification(name: str, found: Found) -> Verification | None:
    """Return how a scalar's predictions compare with the module's metrics, if it depends on any."""
    return found.stored.verification if found.stored and _rates(name) else None


def _contradiction(found: dict[str, Found]) -> str:
    """Return why the module's own metrics contradict any of some scalars, or an empty text."""
    for name, own in found.items():
        if own.stored and (verification := _verification(name, own)) and verification.is_contradicted:
            return verification.explanation(own.stored.task)
    return ""


def _subset(name: str, found: Found) -> tuple[float, int] | None:
    """Return the size and the seed of the subset that a scalar is about, if it is not about all samples."""
    size = found.stored and found.stored.scalars.get("/".join([*name.split("/")[:2], "subset"]))
    return (size, found.stored.seed) if size and found.stored else None


def _scope(criterion: Criterion, count: int) -> str:
    luck = f" but for luck at alpha={criterion.alpha:g}" if criterion.alpha else ""
    return luck + f", as are the other {count - 1}" * (count > 1)


def _weights(criterion: Criterion, observation: Observation) -> str:
    which = "the best checkpoint" if criterion.weights == "best" and observation.trained else "the weights"
    return (
        f"{which} {observation.weights[:8]}".rstrip() + f" of epoch {observation.epoch}" * observation.trained
    )


def baseline_values(criterion: Criterion, baseline: Facts) -> dict[str, Found]:
    """Return a baseline's scalars that fit a criterion, or raise `ValueError` if it has none to trust."""
    own = search(criterion, baseline)
    if baseline.doubt or own.missing or not own.found:
        why = baseline.doubt.removesuffix(UNFINISHED) or (
            own.missing[0] if own.missing else suggest(criterion.metric, own.known)
        )
        raise ValueError(
            f"The run in {baseline.folder} has no scalar {criterion.metric!r} to compare with: {why}"
        )
    if contradiction := _contradiction(own.found):
        raise ValueError(f"The run in {baseline.folder} cannot serve as a baseline. {contradiction}")
    return own.found


def _broken(criterion: Criterion, found: dict[str, Found], before: list[dict[str, Found]]) -> dict[str, str]:
    """Return why each scalar that breaks the limits does so."""
    broken = {}
    for limit, amount in criterion.limits.given.items():
        one, exceeding = Limits(**{limit: amount}), {}
        for name, own in found.items():
            # Without a test, the spread between several baselines counts from the least demanding.
            values = [value for other in before for value in other[name].values]
            origin = (
                None
                if not values
                else float(
                    (np.mean if criterion.alpha else np.min if limit == "max_drop" else np.max)(values)
                )
            )
            if why := next(
                filter(None, (judge(value, one, origin, own.rounding) for value in own.values)), None
            ):
                exceeding[name] = why
                if not np.isfinite([*own.values, *values]).all():
                    broken[name] = why
        if criterion.alpha is not None and one.relative:
            sides = [{name: own.stored for name, own in run.items()} for run in (found, *before)]
            chances = significant_changes(sides[0], sides[1:], amount, limit == "max_drop")
            alpha = criterion.alpha / (
                1 + (criterion.limits.max_drop is not None and criterion.limits.max_rise is not None)
            )
            exceeding = {
                name: f"{why}, p = {chances[name]:.2g}"
                for name, why in exceeding.items()
                if chances[name] <= alpha
            }
        broken = exceeding | broken
    return broken


def load_baselines(sources: Sequence[Run | str | os.PathLike[str]], own: str = "") -> list[Facts]:
    """Return the facts of baseline runs. One of format 1 cannot say that it has ended, and is taken as it is.

    Args:
        sources: The runs.
        own: The folder of the call that is just beginning. A baseline there is the call before it.
    """
    loaded = [load_facts(source, beginning=own) for source in sources]
    return [replace(one, doubt="") if one.version == 1 else one for one in loaded]
