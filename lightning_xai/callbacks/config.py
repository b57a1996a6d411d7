"""Building callbacks from YAML in LightningCLI's form."""

from pathlib import Path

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
        return list(parser.instantiate(parser.parse_object({"callbacks": listed})).callbacks)
    except ArgumentError as error:
        raise ValueError(f"{path} does not describe callbacks: {error}") from error
