"""Finding the stored runs under a log directory."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from fsspec.core import url_to_fs

from lightning_xai.records.files import xai_folder

_DEEPEST, _LEAST_SECONDS, _REST = 8, 8, 50


class Folders:
    """Calling it returns the `xai` folder of each run, named as TensorBoard names it.

    A log directory can be large or remote. So once a run is known, the search takes a fiftieth of the time.
    """

    def __init__(self, log_dir: str) -> None:
        self._log_dir, self._found, self._due = log_dir, dict[str, str](), 0.0
        self._system, self._root = url_to_fs(os.path.expanduser(log_dir))  # noqa: PTH111

    def __call__(self) -> dict[str, str]:
        if (start := time.monotonic()) >= self._due:
            self._system.invalidate_cache()
            self._found = dict(map(self._named, self._search(self._root.rstrip("/"), ())))
            rest = _REST * (time.monotonic() - start)
            self._due = start + max(rest, _LEAST_SECONDS * bool(self._found))
        return self._found

    def _named(self, folder: str) -> tuple[str, str]:
        name = folder.removeprefix(self._root.rstrip("/")).strip("/")
        remote = "://" in self._log_dir
        return name or ".", xai_folder(f"{self._log_dir.rstrip('/')}/{name}" if remote else folder)

    def _search(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        """Yield the runs' log directories. Links are followed, but not in a circle."""
        real = folder if "://" in self._log_dir else os.path.realpath(folder)
        if real in above or len(above) >= _DEEPEST:
            return
        with suppress(OSError):  # it may be gone, or another user's
            for entry in self._system.ls(folder, detail=True):
                path = entry["name"].rstrip("/")
                if path == folder or not (
                    entry["type"] == "directory" or (entry.get("islink") and self._system.isdir(path))
                ):
                    continue
                if path.endswith("/xai") and self._system.isdir(f"{path}/passes"):
                    yield folder
                else:
                    yield from self._search(path, (*above, real))
