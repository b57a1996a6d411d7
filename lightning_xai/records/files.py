"""Reading and writing the files of a stored run, on any fsspec file system. A path is never a pattern."""

import json
import math
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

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
    """Make the next numbered folder inside a folder, and return its number, which no other job gets."""
    number = max(numbers_in(url), default=0) + 1
    while not _claim(f"{url}/{number:06d}"):  # another Trainer shares the log directory
        number += 1
    return number


def _claim(url: str) -> bool:
    """Make a folder, and tell whether it is ours alone."""
    system, path = url_to_fs(url)
    if isinstance(system, LocalFileSystem):
        with suppress(FileExistsError):
            Path(path).mkdir(parents=True)
            return True
        return False
    # An object store has no exclusive create. Each job writes its own marker and then looks for others, so
    # of two jobs that claim one folder, at least one sees the other and moves on.
    write_file(f"{url}/{(marker := f'.claim-{uuid.uuid4().hex}')}", b"")
    if names_in(url) == [marker]:
        return True
    system.rm_file(f"{path}/{marker}")
    return False


@contextmanager
def writing(url: str) -> Iterator[Any]:
    """Open a file, so that a reader finds its earlier content or all of the new."""
    system, path = url_to_fs(url)
    system.makedirs(folder := path.rpartition("/")[0], exist_ok=True)
    if type(system).mv is AbstractFileSystem.mv:
        # An object store shows a file only once it is whole, and has no rename but one that takes patterns.
        with system.open(path, "wb") as file:
            yield file
        return
    temporary = f"{folder}/.{uuid.uuid4().hex}.tmp"
    try:
        with system.open(temporary, "wb") as file:
            yield file
        # On Windows, fsspec's local `mv` copies over an existing file, which is not atomic.
        (os.replace if isinstance(system, LocalFileSystem) else system.mv)(temporary, path)
    except BaseException:
        with suppress(OSError):
            system.rm_file(temporary)
        raise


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
