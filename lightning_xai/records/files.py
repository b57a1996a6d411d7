"""Reading and writing the files of a stored run, on any fsspec file system. A path is never a pattern."""

import json
import math
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

FORMAT_VERSION = 3


class DamagedFile(ValueError):
    """A file of a stored run cannot be read.

    Attributes:
        url: The file.
    """

    def __init__(self, url: str, cause: object = "") -> None:
        super().__init__(url, cause)
        self.url = url

    def __str__(self) -> str:
        return f"{self.url} is damaged ({self.args[1]}). Restore it, or remove it."


def xai_folder(log_dir: str | os.PathLike[str]) -> str:
    """Return the absolute path or URL of our folder in a log directory."""
    text = os.fspath(log_dir)
    return f"{text.rstrip('/') if '://' in text else url_to_fs(text)[1]}/xai"


def exists(url: str) -> bool:
    """Tell whether there is such a file or folder."""
    system, path = url_to_fs(url)
    return bool(system.exists(path))


def names_in(url: str) -> list[str]:
    """Return the names in a folder, which need not exist."""
    system, path = url_to_fs(url)
    entries = system.ls(path, detail=False, refresh=True) if system.exists(path) else []
    return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries)


def numbers_in(url: str) -> list[int]:
    """Return the numbered entries of a folder, in order."""
    return sorted(int(name) for name in names_in(url) if name.isdecimal())


def claim_number(url: str) -> int:
    """Make the next numbered folder inside a folder, and return its number."""
    number = max(numbers_in(url), default=0)
    while True:
        system, path = url_to_fs(f"{url}/{(number := number + 1):06d}")
        with suppress(FileExistsError):  # another Trainer shares the log directory
            system.mkdir(path, create_parents=True)
            return number


@contextmanager
def writing(url: str) -> Iterator[Any]:
    """Open a file, so that a reader finds its earlier content or all of the new."""
    system, path = url_to_fs(url)
    system.makedirs(folder := path.rpartition("/")[0], exist_ok=True)
    # An object store shows a file only once it is whole, and has no rename but one that takes patterns.
    renames = type(system).mv is not AbstractFileSystem.mv
    target = f"{folder}/.{uuid.uuid4().hex}.tmp" if renames else path
    with system.open(target, "wb") as file:
        yield file
    if renames:
        system.mv(target, path)


@contextmanager
def reading(url: str) -> Iterator[Any]:
    """Open a file, and name it if the block cannot make sense of it."""
    system, path = url_to_fs(url)
    with system.open(path) as file:
        try:
            yield file
        except (ValueError, TypeError, KeyError, EOFError, OSError, zipfile.BadZipFile) as error:
            raise DamagedFile(url, error) from error


def write_file(url: str, content: bytes) -> None:
    """Write a file whole."""
    with writing(url) as file:
        file.write(content)


def remove(url: str) -> None:
    """Remove a file, or a folder with all in it. It need not exist."""
    system, path = url_to_fs(url)
    if system.isfile(path):
        system.rm_file(path)
    elif system.exists(path):
        for folder, _, files in system.walk(path, topdown=False):
            for name in files:
                system.rm_file(f"{folder}/{name}")
            with suppress(FileNotFoundError):  # an object store has no folders of their own
                system.rmdir(folder)


def write_json(url: str, content: Mapping[str, Any]) -> None:
    """Write a JSON document that carries the format version."""
    text = json.dumps(
        {"format_version": FORMAT_VERSION, **content}, indent=1, ensure_ascii=False, allow_nan=False
    )
    write_file(url, text.encode(errors="backslashreplace"))


def read_json(url: str) -> dict[str, Any] | None:
    """Return a JSON document, or None if there is no such file."""
    try:
        with reading(url) as file:
            content = dict(json.load(file))
            newer = content.get("format_version", 0) > FORMAT_VERSION
    except FileNotFoundError:
        return None
    if newer:
        raise ValueError(
            f"{url} has format version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightning_xai."
        )
    return content


def json_number(value: float | None) -> float | None:
    """Return `value`, or None where JSON has no such number."""
    return value if value is not None and math.isfinite(value) else None


def write_table(url: str, table: pa.Table) -> None:
    """Write a table as Parquet, with the format version."""
    metadata = (table.schema.metadata or {}) | {b"lightning_xai.format_version": str(FORMAT_VERSION)}
    with writing(url) as file:
        pq.write_table(table.replace_schema_metadata(metadata), file)


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    """Return a Parquet table, or those of some columns that it has."""
    with reading(url) as file:
        # A thread of Arrow's that holds a Python file can abort the interpreter as that exits.
        return pq.ParquetFile(file, pre_buffer=False).read(columns, use_threads=False)
