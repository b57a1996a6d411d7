"""Reading gates from YAML."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lightning_xai.records.names import suggest
from lightning_xai.records.settings import read_yaml

_LIMITS = ("min", "max", "max_drop", "max_rise")
_KEYS = ("metric", *_LIMITS, "baseline", "alpha", "weights", "name", "after_epoch", "stage")
_OF_TRAINING = ("patience", "every_n_epochs")


def read_limit(value: Any, name: str) -> float:
    """Return a limit as a number. YAML reads 1e-3 as text."""
    try:
        return float(str(value))
    except ValueError:
        raise ValueError(f"`{name}` must be a number such as 0.4, got {value!r}.") from None


def read_gates(path: Path, gate_classes: Collection[str] = ()) -> list[dict[str, Any]]:
    """Return every gate of a file: the entries of each `gates` list, and the arguments of each Gate.

    Args:
        path: A file of gates, or LightningCLI's or Hydra's configuration.
        gate_classes: The names of classes that are known to extend Gate.
    """
    gates = list(_gates_in(read_yaml(path, keep_empty=True), path, gate_classes))
    if not gates:
        raise ValueError(f"{path} has no gates. List them under `gates:`, each with a `metric` and a limit.")
    for gate in gates:
        if not isinstance(gate, dict) or not isinstance(gate.get("metric"), str):
            raise ValueError(f"Each gate in {path} needs a `metric`, got {gate!r}.")
        for key in (key for key, value in gate.items() if value is None or value == ""):
            raise ValueError(f"A gate in {path} has no value for {key!r}. Give it one, or remove the key.")
        for key in set(gate) - {*_KEYS, *_OF_TRAINING}:
            raise ValueError(f"A gate in {path} has the unknown key {key!r}. {suggest(key, _KEYS)}")
    return gates


def _gates_in(content: Any, path: Path, gate_classes: Collection[str]) -> Iterator[Any]:
    if isinstance(content, list):
        for item in content:
            yield from _gates_in(
                {"class_path": item} if item in ("Gate", *gate_classes) else item, path, gate_classes
            )
    if not isinstance(content, dict):
        return
    if kind := content.get("class_path") or content.get("_target_"):
        nested = (content.get("init_args") or {}) | (content.get("dict_kwargs") or {})
        arguments = (
            nested if "class_path" in content else {k: v for k, v in content.items() if k != "_target_"}
        )
        name = str(kind).rpartition(".")[2]
        if (
            re.search("Gate(?![a-z])", name)
            or name in gate_classes
            or ("metric" in arguments and set(arguments) & set(_LIMITS))
        ):
            # LightningCLI writes `null` for each argument that is left at its default.
            yield {key: value for key, value in arguments.items() if value is not None}
            return
    for key, value in content.items():
        if key == "gates" and "class_path" not in content:
            if not isinstance(value, list):
                raise ValueError(f"`gates` in {path} must be a list of gates, got {value!r}.")
            for gate in value:
                is_callback = isinstance(gate, dict) and {"class_path", "_target_"} & set(gate)
                yield from _gates_in(gate, path, gate_classes) if is_callback else [gate]
        else:
            yield from _gates_in(value, path, gate_classes)
