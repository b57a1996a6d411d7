"""Noting what one pass adds to the state of the module's torchmetrics objects.

A metric's own state can include training batches or earlier epochs, and the module may reset it before we
could read it. So we accumulate the change that each update makes, which costs no second update.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.wrappers import BootStrapper

from lightning_xai.model import compat
from lightning_xai.model.isolation import Overrides


@dataclass
class UpdatedMetric:
    """A torchmetrics object that the module has updated during a pass.

    Attributes:
        name: Its attribute in the module.
        metric: The module's own object, which we never change.
        loader: The index of the loader whose steps updated it, or None for the end of the epoch.
        added: What those updates have added to each of its states.
    """

    name: str
    metric: Metric
    loader: int | None
    added: dict[str, Any] = field(default_factory=dict)

    def fresh_copy(self) -> Metric:
        """Return an empty copy on the CPU that never communicates with other ranks."""
        states = self.metric.metric_state.values()
        empty = copy.deepcopy(self.metric, {id(state): [] for state in states if isinstance(state, list)})
        compat.stop_syncing(empty)
        empty.reset()
        return empty.cpu()

    def result(self) -> Any:
        """Return the metric of this pass's updates alone."""
        metric = self.fresh_copy()
        for name, added in self.added.items():
            added = compat.tree_map_only(Tensor, Tensor.cpu, added)
            setattr(metric, name, added if isinstance(added, list) else getattr(metric, name) + added)
        return metric.compute()


class MetricWatch:
    """Stands in for the `update` method of each of a module's metrics, from `start` until `stop`.

    Attributes:
        loader: The index of the loader whose step is running, or None between steps.
    """

    def __init__(self, root: nn.Module) -> None:
        self.loader: int | None = None
        self._updated: dict[tuple[int, int | None], UpdatedMetric] = {}
        self._unreadable: set[int] = set()
        # torchmetrics leaves `update` out of pickles and copies, so no stand-in can end up in one.
        self._overrides = Overrides(
            {metric: {"update": self._stand_in(name, metric)} for name, metric in _metrics_in(root)}
        )

    def start(self) -> None:
        """Begin to note updates."""
        self._overrides.__enter__()

    def stop(self) -> None:
        """Give the metrics their own methods back. Calling it again does nothing."""
        self._overrides.__exit__()

    @property
    def updated(self) -> list[UpdatedMetric]:
        """The metrics that were updated, once for each loader."""
        return [entry for entry in self._updated.values() if id(entry.metric) not in self._unreadable]

    def _stand_in(self, name: str, metric: Metric) -> Callable[..., Any]:
        update = metric.update

        @torch.compiler.disable
        @wraps(update)
        def noting_update(*args: Any, **kwargs: Any) -> Any:
            if compat.is_repeated_update(metric):
                return update(*args, **kwargs)
            with compat.without_torch_function():
                before = {
                    key: state.clone() if isinstance(state, Tensor) else len(state)
                    for key, state in metric.metric_state.items()
                }
            result = update(*args, **kwargs)
            with compat.without_torch_function():
                self._note(name, metric, before)
            return result

        return noting_update

    def _note(self, name: str, metric: Metric, before: Mapping[str, Any]) -> None:
        entry = self._updated.setdefault((id(metric), self.loader), UpdatedMetric(name, metric, self.loader))
        try:
            for key, state in metric.metric_state.items():
                if isinstance(state, Tensor):
                    entry.added[key] = entry.added.get(key, 0) + (state - before[key]).detach()
                else:
                    entry.added.setdefault(key, []).extend(state[before[key] :])
        except (RuntimeError, TypeError, AttributeError):  # a state has changed its shape or its type
            self._unreadable.add(id(metric))


def _metrics_in(root: nn.Module) -> Iterator[tuple[str, Metric]]:
    """Yield the metrics whose states add up over updates, also those in plain lists and dicts."""
    found = dict(root.named_modules())
    for attribute, held in vars(root).items():
        if isinstance(held, dict | list | tuple) and not attribute.startswith("_"):
            parts = held.items() if isinstance(held, dict) else enumerate(held)
            for key, part in parts:
                if isinstance(part, nn.Module):
                    found |= dict(part.named_modules(prefix=f"{attribute}[{key!r}]"))
    resampled = {
        id(m) for owner in found.values() if isinstance(owner, BootStrapper) for m in owner.modules()
    }
    for name, metric in {id(metric): (name, metric) for name, metric in found.items()}.values():
        if (
            isinstance(metric, Metric)
            and id(metric) not in resampled
            and type(metric).__module__ != "torchmetrics.aggregation"
            and compat.has_additive_state(metric)
            and next(metric.parameters(), None) is None
        ):
            yield f"self.{name}", metric
