"""The small pictures and the texts of samples that a stored run holds."""

import warnings
from functools import lru_cache

import pyarrow as pa

from lightning_xai.records.files import DamagedFile, exists, names_in, read_table

# `marked` shows the errors of one pass. `varies` says that the inputs differ from pass to pass.
PREVIEWS = pa.schema(
    {
        "id": pa.string(),
        "picture": pa.binary(),
        "text": pa.string(),
        "marked": pa.binary(),
        "varies": pa.bool_(),
    }
)
_read = lru_cache(512)(read_table)  # a series has a unique name, and its files never change


def previews_file(folder: str, number: int) -> str:
    """Return where one pass's previews are, in the folder of its series."""
    return f"{folder}/{number:06d}.parquet"


def read_previews(folder: str, number: int) -> pa.Table:
    """Return a series' previews, those of one pass first.

    Only its own can be `marked`. Another pass's has `varies` if it may not show what this pass has seen.
    """
    own, others = [PREVIEWS.empty_table()], list[pa.Table]()
    for url in (f"{folder}/{name}" for name in names_in(folder) if name.endswith(".parquet")):
        try:
            (own if url == previews_file(folder, number) else others).append(_read(url))
        except DamagedFile as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
    varies = any(
        "varies" in one.column_names and True in one["varies"][:1].to_pylist() for one in own + others
    )
    parts = [one.drop_columns("varies") if "varies" in one.column_names else one for one in own]
    parts += [
        one.select(PREVIEWS.names[:3]).append_column("varies", pa.repeat(varies, len(one))) for one in others
    ]
    return pa.concat_tables([PREVIEWS.empty_table(), *parts], promote_options="default")


def own_pictures(folder: str, number: int) -> dict[str, bytes]:
    """Return the pictures that one pass has stored, by id."""
    if not exists(url := previews_file(folder, number)):
        return {}
    return {
        row["id"]: row["picture"] for row in read_table(url, ["id", "picture"]).to_pylist() if row["picture"]
    }
