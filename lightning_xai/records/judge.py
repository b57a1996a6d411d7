"""Judging a number against limits."""

import math
from dataclasses import dataclass
from numbers import Real


@dataclass(frozen=True)
class Limits:
    """Inclusive limits on a value, and on its change from a baseline.

    Attributes:
        min: The lowest value that passes.
        max: The highest.
        max_drop: How far the value may be below the baseline's.
        max_rise: How far above.
    """

    min: float | None = None
    max: float | None = None
    max_drop: float | None = None
    max_rise: float | None = None

    def __post_init__(self) -> None:
        given = self.given
        if not given:
            raise ValueError(
                "A gate needs a limit: `min`, `max`, or `max_drop` or `max_rise` with `baseline`."
            )
        for name, limit in given.items():
            if not isinstance(limit, Real) or not math.isfinite(limit):
                raise ValueError(f"`{name}` must be a finite number, got {limit!r}.")
            object.__setattr__(self, name, float(limit))
        if given.get("min", -math.inf) > given.get("max", math.inf):
            raise ValueError(f"`min` must not exceed `max`, got {self.min} and {self.max}.")

    @property
    def given(self) -> dict[str, float]:
        """The limits that are set, by name."""
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    @property
    def relative(self) -> bool:
        """Whether a baseline is needed."""
        return self.max_drop is not None or self.max_rise is not None

    def __str__(self) -> str:
        return ", ".join(f"{name}={limit:g}" for name, limit in self.given.items())


def judge(value: float, limits: Limits, baseline: float | None = None, rounding: float = 1e-12) -> str | None:
    """Return why `value` breaks the limits, or None if it keeps them. A value that is not finite breaks them.

    Args:
        value: The number to judge.
        limits: What is allowed.
        baseline: The number from which `max_drop` and `max_rise` count.
        rounding: The relative error of the value's type. In float32, 0.9 is 0.89999998, and meets min=0.9.

    Examples:
        >>> judge(0.25, Limits(min=0.4))
        'is 0.25, below min=0.4'
    """
    if not math.isfinite(value):
        return f"is {value}, which cannot meet {limits}"
    reference = math.nan if baseline is None else baseline
    if limits.relative and not math.isfinite(reference):
        return f"is {value:.6g}, but the baseline is {reference}, so {limits} cannot be checked"
    for name, limit in limits.given.items():
        origin = reference if name in ("max_drop", "max_rise") else 0.0
        bound = origin - limit if name == "max_drop" else origin + limit
        excess = bound - value if name in ("min", "max_drop") else value - bound
        if excess > rounding * max(abs(value), abs(origin)):
            digits = next(n for n in range(6, 18) if f"{value:.{n}g}" != f"{bound:.{n}g}")
            if name in ("min", "max"):
                return f"is {value:.{digits}g}, {'below' if name == 'min' else 'above'} {name}={limit:g}"
            return f"is {value:.{digits}g} against {origin:.6g} in the baseline, beyond {name}={limit:g}"
    return None
