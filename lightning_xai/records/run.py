"""The stored run: a folder per pass under `<log_dir>/xai/passes/`. `docs/stored-runs.md` has the format."""

import json
import math
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.core import url_to_fs

from lightning_xai.records.evidence import as_json
from lightning_xai.records.names import file_name, suggest
from lightning_xai.records.report import Report

FORMAT_VERSION = 2
PREVIEWS = pa.schema({"id": pa.string(), "picture": pa.binary(), "text": pa.string()})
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


def _write_table(url: str, table: pa.Table) -> None:
    with _open(f"{url}.tmp", "wb") as file:
        pq.write_table(
            table.replace_schema_metadata({"lightning_xai.format_version": str(FORMAT_VERSION)}), file
        )
    system, path = url_to_fs(url)
    system.mv(f"{path}.tmp", path)


def write_pass(stored: "StoredPass", ledger: pa.Table, report: Report, previews: pa.Table) -> None:
    """Write the data of a pass. Readers ignore it until `commit_pass`."""
    files = {"ledger": ledger} | {f"tables/{file_name(tag)}": t.rows for tag, t in report.tables.items()}
    for name, table in files.items():
        _write_table(f"{stored.location}/{name}.parquet", table)
    if report.arrays:
        with _open(f"{stored.location}/arrays.npz", "wb") as file:
            np.savez(file, **report.arrays)  # type: ignore[arg-type]
    if report.evidence:
        write_file(f"{stored.location}/evidence.json", json.dumps(as_json(report.evidence)).encode())
    if len(previews):
        _write_table(f"{stored.previews_folder}/{stored.number:06d}.parquet", previews)


def _read_json(url: str) -> dict[str, Any] | None:
    try:
        with _open(url) as file:
            return dict(json.load(file))
    except FileNotFoundError:
        return None


def load_verdict(folder: str) -> dict[str, Any] | None:
    """Return a run's `verdict.json`, if it had gates."""
    return _read_json(f"{folder}/verdict.json")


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
        callbacks: The kind of each callback that reported on it, by name: the class of ours that it extends.
        findings: Their plain sentences.
        series: Names the passes of one stage and one call of the Trainer, which share their previews.
        signed: The callbacks whose maps speak for and against a class.
    """

    location: str
    stage: str
    epoch: int
    step: int
    seed: int
    class_names: list[str] = field(repr=False)
    scalars: dict[str, float] = field(repr=False)
    tables: dict[str, str] = field(repr=False)
    callbacks: dict[str, str] = field(repr=False)
    findings: dict[str, str] = field(repr=False)
    series: str = field(repr=False)
    signed: list[str] = field(repr=False)

    def __hash__(self) -> int:
        return hash((self.location, self.series))

    @property
    def number(self) -> int:
        """Its place among the run's passes, from 1."""
        return int(self.location.rpartition("/")[2])

    @property
    def previews_folder(self) -> str:
        """Where the previews of its series are."""
        return f"{self.location.rpartition('/passes/')[0]}/previews/{file_name(self.series)}"

    def named(self, kind: str) -> list[str]:
        """Return the names of the callbacks of one kind that reported on it."""
        return [name for name, own in self.callbacks.items() if own == kind]

    def ledger(self, columns: list[str] | None = None) -> pa.Table:
        """Return the ledger, a row per sample."""
        return _read_table(f"{self.location}/ledger.parquet", columns)

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Return a table by the name that it has in TensorBoard, such as `slices/val/table`."""
        if name not in self.tables:
            raise ValueError(f"This pass has no table {name!r}. {suggest(name, self.tables)}")
        return _read_table(f"{self.location}/tables/{file_name(name)}.parquet", columns)

    def evidence(self) -> dict[str, Any]:
        """Return its sheets and cards, as JSON."""
        return _read_json(f"{self.location}/evidence.json") or {}

    def previews(self) -> pa.Table:
        """Return the small pictures or the texts that its series has of samples."""
        system, path = url_to_fs(self.previews_folder)
        names = (
            [entry.rpartition("/")[2] for entry in system.ls(path, detail=False)]
            if system.exists(path)
            else []
        )
        parts = [
            _read_previews(f"{self.previews_folder}/{name}") for name in names if name.endswith(".parquet")
        ]
        return pa.concat_tables([PREVIEWS.empty_table(), *parts])

    def arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Return the arrays whose names start with `prefix`, by the rest of their names."""
        system, path = url_to_fs(f"{self.location}/arrays.npz")
        if not system.exists(path):
            return {}
        with system.open(path) as file, np.load(file, allow_pickle=False) as archive:
            return {name.removeprefix(prefix): archive[name] for name in archive if name.startswith(prefix)}


def _read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    with _open(url) as file:
        return pq.ParquetFile(file).read(columns)


_read_previews = lru_cache(512)(_read_table)  # a series has a unique name, and its files never change


def load_pass(location: str) -> StoredPass | None:
    """Return the pass at `location`, or None if it was never completed or has been removed."""
    if (manifest := _read_json(f"{location}/{_MANIFEST}")) is None:
        return None
    if (version := manifest.pop("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"{location} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning_xai."
        )
    manifest["scalars"] = {name: math.nan if v is None else v for name, v in manifest["scalars"].items()}
    return StoredPass(location=location, **(_from_version_1(manifest) if version == 1 else manifest))


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    kinds = ("Occlusion", "LIME", "IntegratedGradients")
    return manifest | {"signed": [name for name, kind in manifest["callbacks"].items() if kind in kinds]}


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

    def having(self, scalar: str) -> StoredPass:
        """Return the last pass that has a scalar."""
        for stored in reversed(self.passes):
            if scalar in stored.scalars:
                return stored
        known = {name for stored in self.passes for name in stored.scalars}
        raise ValueError(f"The run in {self.folder} has no scalar {scalar!r}. {suggest(scalar, known)}")


def read_run(folder: str, earlier: Run | None = None) -> Run:
    """Return the completed passes in an `xai` folder. Those of an earlier reading are reused."""
    known = {stored.location: stored for stored in earlier.passes} if earlier else {}
    locations = [f"{folder}/passes/{number:06d}" for number in _pass_numbers(folder)]
    if (
        locations
        and locations[0] in known
        and getattr(load_pass(locations[0]), "series", "") != known[locations[0]].series
    ):
        known = {}  # the folder has been emptied and used again
    return Run(folder, list(filter(None, (known.get(where) or load_pass(where) for where in locations))))


def load_run(log_dir: str | os.PathLike[str]) -> Run:
    """Open the run that the callbacks stored under `log_dir` (the Trainer's `log_dir`).

    Raises:
        FileNotFoundError: If no completed pass is there.
    """
    folder = xai_folder(log_dir)
    for candidate in (folder, folder.removesuffix("/xai")):
        if (run := read_run(candidate)).passes:
            return run
    system, path = url_to_fs(os.fspath(log_dir))
    below = [run.removesuffix("/xai/passes") for run in system.glob(f"{path}/**/xai/passes", maxdepth=4)]
    hint = f"Did you mean {below[-1]!r}?" if below else "Pass the `log_dir` of a Trainer that has validated."
    raise FileNotFoundError(f"No stored pass under {os.fspath(log_dir)!r}. {hint}")


def evenly_spaced(entries: list[Any], most: int) -> list[Any]:
    """Return at most `most` entries, the first and the last among them."""
    if len(entries) <= most:
        return entries
    return [entries[round(index * (len(entries) - 1) / (most - 1))] for index in range(most)]
