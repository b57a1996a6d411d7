"""The stored run: a folder per pass under `<log_dir>/xai/passes/`. `docs/stored-runs.md` has the format."""

import html
import json
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.core import url_to_fs

from lightning_xai.records.cells import in_notebook
from lightning_xai.records.evidence import as_json
from lightning_xai.records.files import (
    DamagedFile,
    claim_number,
    exists,
    json_number,
    numbers_in,
    read_json,
    read_table,
    reading,
    remove,
    write_file,
    write_json,
    write_table,
    writing,
    xai_folder,
)
from lightning_xai.records.names import file_name, suggest
from lightning_xai.records.previews import previews_file, read_previews
from lightning_xai.records.report import Report, Table
from lightning_xai.records.verification import Verification

TRAINING = "train"  # the stage of the pass about the training set
_MANIFEST = "pass.json"


def pass_location(folder: str, number: int) -> str:
    """Return the folder of one of a run's passes."""
    return f"{folder}/passes/{number:06d}"


def new_pass(folder: str) -> str:
    """Claim the folder of the run's next pass."""
    return pass_location(folder, claim_number(f"{folder}/passes"))


def write_results(
    location: str,
    ledger: pa.Table,
    tables: Mapping[str, pa.Table],
    arrays: Mapping[str, np.ndarray],
    evidence: Mapping[str, Any],
) -> None:
    """Write these files of a pass."""
    files = {"ledger": ledger} | {f"tables/{file_name(tag)}": rows for tag, rows in tables.items()}
    for name, table in files.items():
        write_table(f"{location}/{name}.parquet", table)
    if arrays:
        with writing(f"{location}/arrays.npz") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
    if evidence:
        write_file(f"{location}/evidence.json", json.dumps(evidence).encode())


def write_pass(stored: "StoredPass", ledger: pa.Table, report: Report, previews: pa.Table) -> None:
    """Write the data of a pass. Readers ignore it until `commit_pass`."""
    tables = {tag: table.rows for tag, table in report.tables.items()}
    write_results(stored.location, ledger, tables, report.arrays, as_json(report.evidence))
    if len(previews):
        write_table(previews_file(stored.previews_folder, stored.number), previews)


def commit_pass(stored: "StoredPass") -> None:
    """Make a written pass visible, in one atomic step."""
    manifest = {name: value for name, value in vars(stored).items() if name != "location"}
    manifest["scalars"] = {name: json_number(value) for name, value in stored.scalars.items()}
    manifest["verification"] = stored.verification and asdict(stored.verification)
    write_json(f"{stored.location}/{_MANIFEST}", manifest)


def delete_pass(location: str) -> None:
    """Remove a pass. Its manifest goes first, so that no reader finds half of it."""
    remove(f"{location}/{_MANIFEST}")
    remove(location)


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
        run: Names the training that it belongs to, also across a resume. A folder may hold several.
        weights: A fingerprint of the weights that it is about.
        faults: Why a callback has no result in it, by name.
        aside: Whether a `Run` does not list it: it was made out of turn to judge the best checkpoint, or a
            closing pass has taken in its results.
        task: The name of its task.
        verification: How our metrics compare with the module's own. It is None for a pass without labels,
            for the one about the training set, and in runs of format 1 and 2.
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
    run: str = field(repr=False)
    weights: str
    faults: dict[str, str] = field(repr=False)
    aside: bool = field(default=False, repr=False)
    task: str = field(default="classification", repr=False)
    verification: Verification | None = field(default=None, repr=False)

    def __hash__(self) -> int:
        return hash((self.location, self.series))

    @property
    def number(self) -> int:
        """Its place among the run's passes, from 1."""
        return int(self.location.rpartition("/")[2])

    @property
    def identity(self) -> str:
        """Names it among all passes anywhere, also after its run has been moved or copied."""
        return f"{self.series}/{self.number}"

    @property
    def previews_folder(self) -> str:
        """Where the previews of its series are."""
        return f"{self.location.rpartition('/passes/')[0]}/previews/{file_name(self.series)}"

    def _repr_html_(self) -> str:
        tables = {name: Table(caption, self.table(name)) for name, caption in self.tables.items()}
        heading = in_notebook(f"<b>{html.escape(self.stage)}, epoch {self.epoch}</b>")
        return heading + Report(self.scalars, self.findings, tables)._repr_html_()

    def named(self, kind: str) -> list[str]:
        """Return the names of the callbacks of one kind that reported on it."""
        return [name for name, own in self.callbacks.items() if own == kind]

    def ledger(self, columns: list[str] | None = None) -> pa.Table:
        """Return the ledger, a row per sample."""
        return read_table(f"{self.location}/ledger.parquet", columns)

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Return a table by the name that it has in TensorBoard, such as `slices/val/table`."""
        if name not in self.tables:
            raise ValueError(f"This pass has no table {name!r}. {suggest(name, self.tables)}")
        table = read_table(f"{self.location}/tables/{file_name(name)}.parquet", columns)
        if "id" not in table.column_names:
            return table
        return table.set_column(table.column_names.index("id"), "id", self._as_ids(table["id"]))

    def _as_ids(self, ids: Any) -> Any:
        """Return ids in the ledger's type. Passes of version 1 have some as text."""
        if not pa.types.is_string(ids.type):
            return ids
        with reading(f"{self.location}/ledger.parquet") as file:
            return ids.cast(pq.read_schema(file).field("id").type)

    def evidence(self) -> dict[str, Any]:
        """Return its sheets and cards, as JSON."""
        return read_json(f"{self.location}/evidence.json") or {}

    def previews(self) -> pa.Table:
        """Return the small pictures or the texts that its series has of samples, its own first."""
        return read_previews(self.previews_folder, self.number)

    def arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Return the arrays whose names start with `prefix`, by the rest of their names."""
        if not exists(url := f"{self.location}/arrays.npz"):
            return {}
        with reading(url) as file, np.load(file, allow_pickle=False) as archive:
            found = {name: archive[name] for name in archive if name.startswith(prefix)}
        for name in (name for name, own in found.items() if name.endswith("/ids") and own.dtype.kind == "U"):
            found[name] = np.array(self._as_ids(pa.array(found[name])).to_pylist())
        return {name.removeprefix(prefix): own for name, own in found.items()}


def load_pass(location: str) -> StoredPass | None:
    """Return the pass at `location`, or None if it was never completed or has been removed."""
    if (manifest := read_json(f"{location}/{_MANIFEST}")) is None:
        return None
    try:
        manifest = _from_version_1(manifest) if manifest.pop("format_version") == 1 else manifest
        manifest["scalars"] = {name: math.nan if v is None else v for name, v in manifest["scalars"].items()}
        manifest["verification"] = (own := manifest.get("verification")) and Verification(**own)
        return StoredPass(location=location, **manifest)
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedFile(f"{location}/{_MANIFEST}", repr(error)) from error


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """A pass of version 1 does not know its run, its weights or what was skipped."""
    kinds = ("Occlusion", "LIME", "IntegratedGradients")
    signed = [name for name, kind in manifest["callbacks"].items() if kind in kinds]
    return manifest | {"signed": signed, "run": "", "weights": "", "faults": {}}


@dataclass(frozen=True)
class Run:
    """The completed passes of a log directory, oldest first, and a message for each that is damaged."""

    folder: str
    passes: list[StoredPass] = field(repr=False)
    damaged: list[str] = field(default_factory=list, repr=False)

    def last(self, stage: str | None = None, epoch: int | None = None) -> StoredPass:
        """Return the last pass, or the last one of a stage or an epoch.

        A validation or a test is preferred to a prediction, and that to the pass about the training set.
        """
        latest_first = self.passes[::-1]
        for stored in sorted(
            latest_first, key=lambda one: (one.stage == TRAINING, one.stage[:7] == "predict")
        ):
            if stage in (None, stored.stage) and epoch in (None, stored.epoch):
                return stored
        held = {p.stage: [q.epoch for q in self.passes if q.stage == p.stage] for p in self.passes}
        summary = ", ".join(f"{name!r} for epochs {min(e)} to {max(e)}" for name, e in held.items())
        raise ValueError(f"{self.folder} has no pass with stage={stage!r}, epoch={epoch}. It has {summary}.")

    def ledger(self, stage: str | None = None, epoch: int | None = None) -> pa.Table:
        """Return the ledger of the last pass, or of the last one of a stage or an epoch."""
        return self.last(stage, epoch).ledger()

    def _repr_html_(self) -> str:
        latest = {stored.stage: stored for stored in self.passes if stored.run == self.passes[-1].run}
        heading = in_notebook(
            f"<p>{len(self.passes)} passes in {html.escape(self.folder)}. The last of each stage:</p>"
        )
        return heading + "".join(stored._repr_html_() for stored in latest.values())

    def of_run(self, run: str) -> "Run":
        """Return the passes of one of the runs that have used this folder."""
        return replace(self, passes=[stored for stored in self.passes if stored.run == run])


def read_run(folder: str, earlier: Run | None = None) -> Run:
    """Return the completed passes in an `xai` folder. Those of an earlier reading are reused."""
    known = {stored.location: stored for stored in earlier.passes} if earlier else {}
    passes, damaged = list[StoredPass](), []
    for location in (pass_location(folder, number) for number in numbers_in(f"{folder}/passes")):
        try:
            stored = known.get(location) if passes else None
            stored = stored or load_pass(location)
        except DamagedFile as error:
            damaged.append(str(error))
            continue
        if stored is not None and not stored.aside:
            if not passes and getattr(known.get(location), "series", None) != stored.series:
                known = {}  # the folder has been emptied and used again
            passes.insert(_place(stored, passes), stored)
    return Run(folder, passes, damaged)


def _place(stored: StoredPass, passes: list[StoredPass]) -> int:
    """The training of an epoch comes before its validation, although it is stored after it."""
    place = len(passes)
    while (
        stored.stage == TRAINING
        and place
        and (passes[place - 1].run, passes[place - 1].epoch) == (stored.run, stored.epoch)
    ):
        place -= 1
    return place


def find_folder(log_dir: str | os.PathLike[str]) -> str:
    """Return the `xai` folder that a user means by a log directory, or by that folder itself."""
    folder = xai_folder(log_dir)
    for candidate in (folder, folder.removesuffix("/xai")):
        if any(numbers_in(f"{candidate}/{kind}") for kind in ("passes", "calls")):
            return candidate
    system, path = url_to_fs(os.fspath(log_dir))
    below = sorted(where for where, names, _ in system.walk(path, maxdepth=3) if "xai" in names)
    hint = f"Did you mean {below[-1]!r}?" if below else "Pass the `log_dir` of a Trainer that has validated."
    raise FileNotFoundError(f"No stored pass under {os.fspath(log_dir)!r}. {hint}")


def load_run(log_dir: str | os.PathLike[str]) -> Run:
    """Open the run that the callbacks stored under `log_dir` (the Trainer's `log_dir`).

    Raises:
        FileNotFoundError: If no completed pass is there.
    """
    run = read_run(find_folder(log_dir))
    if not run.passes:
        raise FileNotFoundError(" ".join([f"No stored pass under {os.fspath(log_dir)!r}.", *run.damaged]))
    for message in run.damaged:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return run


def evenly_spaced(entries: list[Any], most: int) -> list[Any]:
    """Return at most `most` entries, the first and the last among them."""
    if len(entries) <= most:
        return entries
    return [entries[round(index * (len(entries) - 1) / (most - 1))] for index in range(most)]
