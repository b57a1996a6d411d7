"""Reading gates from YAML."""

from pathlib import Path
from typing import Any

from lightning_xai.records.names import suggest
from lightning_xai.records.settings import read_yaml

_KEYS = ("metric", "min", "max", "max_drop", "max_rise", "baseline", "name", "after_epoch")
_OF_TRAINING = ("patience", "stage", "every_n_epochs")


def read_limit(value: Any, name: str) -> float:
    """Return a limit as a number. YAML reads 1e-3 as text."""
    try:
        return float(str(value))
    except ValueError:
        raise ValueError(f"`{name}` must be a number such as 0.4, got {value!r}.") from None


def read_gates(path: Path) -> list[dict[str, Any]]:
    """Return the entries of a `gates` list, or the arguments of the Gates among a list of `callbacks`."""
    content = read_yaml(path)
    if "gates" in content:
        gates = content["gates"]
    else:
        callbacks = content.get("trainer", content).get("callbacks") or []
        gates = [
            one.get("init_args") for one in callbacks if str(one.get("class_path")).split(".")[-1] == "Gate"
        ]
    if not isinstance(gates, list) or not gates:
        raise ValueError(f"{path} has no gates. List them under `gates:`, each with a `metric` and a limit.")
    for gate in gates:
        if not isinstance(gate, dict) or not isinstance(gate.get("metric"), str):
            raise ValueError(f"Each gate in {path} needs a `metric`, got {gate!r}.")
        for key in (key for key, value in gate.items() if value is None and "gates" in content):
            raise ValueError(f"A gate in {path} has no value for {key!r}. Give it one, or remove the key.")
        for key in set(gate) - {*_KEYS, *_OF_TRAINING}:
            raise ValueError(f"A gate in {path} has the unknown key {key!r}. {suggest(key, _KEYS)}")
    return [{key: value for key, value in gate.items() if value is not None} for gate in gates]
