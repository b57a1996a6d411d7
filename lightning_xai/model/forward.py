"""The user's own `Recorder(forward=...)`, in any of its three forms."""

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import nn

Forward = str | Callable[..., Any]


def call_forward(forward: Forward, module: nn.Module, inputs: Any) -> Any:
    """Call a method or submodule by its name, `f(inputs)`, or `f(module, inputs)`."""
    if isinstance(forward, str):
        return attrgetter(forward)(module)(inputs)
    return forward(module, inputs) if takes_module(forward) else forward(inputs)


def takes_module(forward: Forward) -> bool:
    """Tell whether it works on whichever module it is given."""
    if isinstance(forward, str | nn.Module):
        return isinstance(forward, str)
    parameters = inspect.signature(forward).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2
