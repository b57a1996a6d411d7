"""Reading a user's YAML file."""

from pathlib import Path
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key, which would silently drop a gate or a limit."""
        keys = [key.value for key, _ in node.value]
        for key, _ in node.value:
            if keys.count(key.value) > 1:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


class _KeepingEmpty(_Loader):
    """Tells a value that was left empty, which is an empty text, from `null`."""


_KeepingEmpty.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None if node.value else "")


def read_yaml(path: Path, keep_empty: bool = False) -> dict[str, Any]:
    """Return the mapping that a file holds. With `keep_empty`, a key without a value has "" and not None."""
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _KeepingEmpty if keep_empty else _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(
            f"{path} must hold a mapping, such as `callbacks:` or `gates:` with a list under it."
        )
    return content
