"""The outcome of comparing our metrics with those that the user's module computes itself."""

import math
from dataclasses import dataclass
from typing import Literal

Status = Literal["confirmed", "contradicted", "nothing_to_compare", "off"]
_IGNORED_LABEL = "If it leaves out a label there, pass Recorder(ignore_index=...)."
_HIDDEN_DECISION = (
    "If the module applies a threshold or a class prior at the end of the epoch or in NumPy, pass the same "
    "as Recorder(threshold=...) or Recorder(prior=...). " + _IGNORED_LABEL
)
_REMEDIES = {
    "regression": (
        "If the module undoes a scaling of its targets at the end of the epoch or in NumPy, pass the same as "
        "Recorder(unscale=...): a (mean, std) pair, a fitted scaler or a function. " + _IGNORED_LABEL
    ),
    "detection": (
        "If the module drops or changes boxes at the end of the epoch, pass Recorder(forward=...), a "
        "function that returns the final boxes."
    ),
}


@dataclass(frozen=True)
class Verification:
    """Our metric beside the module's own, for one stage of one pass.

    Attributes:
        status: The outcome.
        name: The module's scalar or metric object that decided the outcome.
        metric: The name of our metric that it was compared with.
        theirs: The module's value, where it is one number.
        ours: Our value of the same metric.
        epoch: The epoch of the comparison, if an earlier pass made it because this one could not.
    """

    status: Status
    name: str = ""
    metric: str = ""
    theirs: float | None = None
    ours: float | None = None
    epoch: int | None = None

    @property
    def is_contradicted(self) -> bool:
        """Whether the module's own metric differs from ours, so that no gate may rely on our predictions."""
        return self.status == "contradicted"

    @property
    def scalar(self) -> float:
        """The value of `recorder/<stage>/verified`."""
        return {"confirmed": 1.0, "contradicted": 0.0}.get(self.status, math.nan)

    @property
    def clause(self) -> str:
        """The outcome in a few words, for a verdict or a headline."""
        if self.status in ("confirmed", "contradicted"):
            return f"{self.status} by {self.name}" + (f" in epoch {self.epoch}" * (self.epoch is not None))
        if self.status == "off":
            return "not verified, because of Recorder(verify=False)"
        return "not verified: the module logs nothing to compare with"

    def explanation(self, task: str) -> str:
        """Return the outcome in full sentences. A contradiction comes with both numbers and its remedies."""
        if not self.is_contradicted:
            return f"Our metrics are {self.clause}."
        numbers = f"The module's {self.name} differs from the same metric of our predictions"
        if self.theirs is not None and self.ours is not None:
            numbers = (
                f"The module's {self.name} is {self.theirs:.6g}, but our {self.metric} is {self.ours:.6g}"
            )
        when = f" in epoch {self.epoch}" * (self.epoch is not None)
        return (
            f"{numbers}{when}. Either we have recorded other predictions than the module evaluates, or it "
            f"uses a formula that we do not know. {_REMEDIES.get(task, _HIDDEN_DECISION)} If {self.name} "
            "measures something else, name the scalar to compare with as Recorder(verify='...'), or pass "
            "Recorder(verify=False)."
        )
