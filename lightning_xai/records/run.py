"""The stored run: a folder per pass under `<log_dir>/xai/passes/`. `docs/stored-runs.md` has the format."""

import json
import math
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.core import url_to_fs

from lightning_xai.records.names import file_name, suggest
from lightning_xai.records.report import Report

FORMAT_VERSION = 1
_MANIFEST = "pass.json"


def xai_folder(log_dir: str | os.PathLike[str]) -> str:
    """Return the absolute path or URL of our folder in a log directory."""
    system, path = url_to_fs(os.fspath(log_dir))
    return f"{system.unstrip_protocol(path) if '://' in os.fspath(log_dir) else path}/xai"


def _open(url: str, mode: str = "rb") -> Any:
    system, path = url_to_fs(url)
    if mode == "wb":
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
    return system.open(path, mode)


def write_file(url: str, content: bytes) -> None:
    """Write a file so that a reader finds its earlier content or all of the new."""
    system, path = url_to_fs(url)
    suffix = f".{uuid.uuid4().hex}.tmp"
    with _open(url + suffix, "wb") as file:
        file.write(content)
    system.mv(path + suffix, path)


def write_json(url: str, content: Mapping[str, Any]) -> None:
    """Write a JSON document that carries the format version."""
    document = {"format_version": FORMAT_VERSION, **content}
    write_file(url, json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False).encode())


def json_number(value: float | None) -> float | None:
    """Return `value`, or None where JSON has no such number."""
    return value if value is not None and math.isfinite(value) else None


def _pass_numbers(folder: str) -> list[int]:
    system, path = url_to_fs(f"{folder}/passes")
    entries = system.ls(path, detail=False, refresh=True) if system.exists(path) else []
    names = [entry.rstrip("/").rpartition("/")[2] for entry in entries]
    return sorted(int(name) for name in names if name.isdecimal())


def new_pass(folder: str) -> str:
    """Claim the folder of the run's next pass."""
    number = max(_pass_numbers(folder), default=0)
    while True:
        number += 1
        location = f"{folder}/passes/{number:06d}"
        system, path = url_to_fs(location)
        try:
            system.mkdir(path, create_parents=True)
        except FileExistsError:  # another Trainer shares the log directory
            continue
        return location


def write_pass(location: str, ledger: pa.Table, report: Report) -> None:
    """Write the data of a pass. Readers ignore it until `commit_pass`."""
    files = {"ledger": ledger} | {f"tables/{file_name(tag)}": t.rows for tag, t in report.tables.items()}
    for name, table in files.items():
        versioned = table.replace_schema_metadata({"lightning_xai.format_version": str(FORMAT_VERSION)})
        with _open(f"{location}/{name}.parquet.tmp", "wb") as file:
            pq.write_table(versioned, file)
        system, path = url_to_fs(f"{location}/{name}.parquet")
        system.mv(f"{path}.tmp", path)
    if report.arrays:
        with _open(f"{location}/arrays.npz", "wb") as file:
            np.savez(file, **report.arrays)  # type: ignore[arg-type]


def commit_pass(stored: "StoredPass") -> None:
    """Make a written pass visible, in one atomic step."""
    manifest = {name: value for name, value in vars(stored).items() if name != "location"}
    manifest["scalars"] = {name: json_number(value) for name, value in stored.scalars.items()}
    write_json(f"{stored.location}/{_MANIFEST}", manifest)


def delete_pass(location: str) -> None:
    """Remove a pass. Its manifest goes first, so that no reader finds half of it."""
    system, path = url_to_fs(location)
    for target in (f"{path}/{_MANIFEST}", path):
        if system.exists(target):
            system.rm(target, recursive=True)


@dataclass(frozen=True)
class StoredPass:
    """One pass over one loader.

    Attributes:
        location: Its folder.
        stage: `val` or `test`, with the loader's name or index where there were several.
        epoch: The Trainer's epoch.
        step: The step at which its scalars were logged.
        seed: The Recorder's seed.
        class_names: The name of each class.
        scalars: Our scalars and the user's own, as they stood at its end.
        tables: The caption of each table, by name.
    """

    location: str
    stage: str
    epoch: int
    step: int
    seed: int
    class_names: list[str] = field(repr=False)
    scalars: dict[str, float] = field(repr=False)
    tables: dict[str, str] = field(repr=False)

    def ledger(self) -> pa.Table:
        """Return the ledger, a row per sample."""
        return self._read("ledger")

    def table(self, name: str) -> pa.Table:
        """Return a table by the name that it has in TensorBoard, such as `slices/val/table`."""
        if name not in self.tables:
            raise ValueError(f"This pass has no table {name!r}. {suggest(name, self.tables)}")
        return self._read(f"tables/{file_name(name)}")

    def arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Return the arrays whose names start with `prefix`, by the rest of their names."""
        system, path = url_to_fs(f"{self.location}/arrays.npz")
        if not system.exists(path):
            return {}
        with system.open(path) as file, np.load(file, allow_pickle=False) as archive:
            return {name.removeprefix(prefix): archive[name] for name in archive if name.startswith(prefix)}

    def _read(self, name: str) -> pa.Table:
        with _open(f"{self.location}/{name}.parquet") as file:
            return pq.ParquetFile(file).read()


def load_pass(location: str) -> StoredPass | None:
    """Return the pass at `location`, or None if it was never completed or has been removed."""
    try:
        with _open(f"{location}/{_MANIFEST}") as file:
            manifest = json.load(file)
    except FileNotFoundError:
        return None
    if (version := manifest.pop("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"{location} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning_xai."
        )
    manifest["scalars"] = {name: math.nan if v is None else v for name, v in manifest["scalars"].items()}
    return StoredPass(location=location, **manifest)


@dataclass(frozen=True)
class Run:
    """The completed passes of a log directory, oldest first."""

    folder: str
    passes: list[StoredPass] = field(repr=False)

    def last(self, stage: str | None = None, epoch: int | None = None) -> StoredPass:
        """Return the last pass, or the last one of a stage or an epoch."""
        for stored in reversed(self.passes):
            if stage in (None, stored.stage) and epoch in (None, stored.epoch):
                return stored
        held = {p.stage: [q.epoch for q in self.passes if q.stage == p.stage] for p in self.passes}
        summary = ", ".join(f"{name!r} for epochs {min(e)} to {max(e)}" for name, e in held.items())
        raise ValueError(f"{self.folder} has no pass with stage={stage!r}, epoch={epoch}. It has {summary}.")

    def ledger(self, stage: str | None = None, epoch: int | None = None) -> pa.Table:
        """Return the ledger of the last pass, or of the last one of a stage or an epoch."""
        return self.last(stage, epoch).ledger()


def load_run(log_dir: str | os.PathLike[str]) -> Run:
    """Open the run that the callbacks stored under `log_dir` (the Trainer's `log_dir`).

    Raises:
        FileNotFoundError: If no completed pass is there.
    """
    folder = xai_folder(log_dir)
    for candidate in (folder, folder.removesuffix("/xai")):
        found = [load_pass(f"{candidate}/passes/{number:06d}") for number in _pass_numbers(candidate)]
        if any(found):
            return Run(candidate, [stored for stored in found if stored])
    system, path = url_to_fs(os.fspath(log_dir))
    below = [run.removesuffix("/xai/passes") for run in system.glob(f"{path}/**/xai/passes", maxdepth=4)]
    hint = f"Did you mean {below[-1]!r}?" if below else "Pass the `log_dir` of a Trainer that has validated."
    raise FileNotFoundError(f"No stored pass under {os.fspath(log_dir)!r}. {hint}")
