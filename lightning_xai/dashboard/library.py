"""The runs that may be shown. A request can name only these, so it never chooses a path."""

import math
import time
from collections.abc import Callable, Mapping

from lightning_xai.dashboard.folders import Folders
from lightning_xai.records.run import Run, StoredPass, read_run

_SECONDS_FRESH = 1.0


class Library:
    """Runs by name. A completed pass never changes, so each is read once.

    Args:
        find: Returns the `xai` folder of each run, by name.
    """

    def __init__(self, find: Callable[[], Mapping[str, str]]) -> None:
        self._find, self._read_at = find, -_SECONDS_FRESH
        self._folders: dict[str, Run] = {}
        self._runs: dict[str, Run] = {}

    @staticmethod
    def under(log_dir: str) -> "Library":
        """Return the runs under a log directory, named as TensorBoard names them."""
        return Library(Folders(log_dir))

    def runs(self) -> dict[str, Run]:
        """Return the runs that have a pass, as they are now."""
        if time.monotonic() - self._read_at >= _SECONDS_FRESH:
            self._folders = {name: self._read(name, folder) for name, folder in sorted(self._find().items())}
            self._runs = {
                title: run for item in self._folders.items() for title, run in _apart(*item).items()
            }
            self._read_at = time.monotonic()
        return self._runs

    def _read(self, name: str, folder: str) -> Run:
        try:
            return read_run(folder, self._folders.get(name))
        except (ValueError, OSError) as error:  # it must not cost the other runs
            return Run(folder, [], [str(error)])

    @staticmethod
    def of(runs: Mapping[str, Run]) -> "Library":
        """Return these runs as they are, and never read them again."""
        library = Library(dict)
        library._runs, library._folders, library._read_at = dict(runs), dict(runs), math.inf
        return library

    def problems(self) -> list[str]:
        """Return a message for each file that could not be read."""
        return [message for run in self._folders.values() for message in run.damaged]

    def run(self, name: str) -> Run:
        """Return a run by its name."""
        if (run := self._runs.get(name) or self.runs().get(name)) is None:
            raise ValueError(f"There is no run {name!r}.")
        return run

    def stored(self, name: str, number: int) -> StoredPass:
        """Return a pass by its run and its number."""
        for stored in self.run(name).passes:
            if stored.number == number:
                return stored
        raise ValueError(f"Run {name!r} has no pass {number!r}.")


def _apart(name: str, folder: Run) -> dict[str, Run]:
    """Return the runs that have used a folder. The one that has written last has the folder's name."""
    runs = list(dict.fromkeys(stored.run for stored in reversed(folder.passes)))
    titles = [name, *(f"{name} (earlier run {number})" for number in range(len(runs) - 1, 0, -1))]
    return {title: folder.of_run(run) for title, run in zip(titles, runs, strict=False)}
