"""Building callbacks from YAML in LightningCLI's or Hydra's form."""

from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import Callback

from lightning_xai.records.settings import read_yaml


def load_callbacks(path: str) -> list[Callback]:
    """Return the list `callbacks` of a file, at its top or under `trainer`."""
    content = read_yaml(Path(path))
    listed = content.get("trainer", content).get("callbacks")
    if not isinstance(listed, list) or not listed:
        raise ValueError(f"{path} has no list `callbacks:`, whose entries have `class_path` and `init_args`.")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callbacks", type=list[Callback])
    try:
        return list(
            parser.instantiate(parser.parse_object({"callbacks": _with_class_paths(listed)})).callbacks
        )
    except ArgumentError as error:
        raise ValueError(f"{path} does not describe callbacks: {error}") from error


def _with_class_paths(content: Any) -> Any:
    """Rewrite each `_target_` of Hydra as LightningCLI has it."""
    if isinstance(content, list):
        return list(map(_with_class_paths, content))
    if not isinstance(content, dict):
        return content
    entries = {key: _with_class_paths(value) for key, value in content.items()}
    return {"class_path": entries.pop("_target_"), "init_args": entries} if "_target_" in entries else entries
