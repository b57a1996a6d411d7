"""Making one pass of a validation and the closing pass that has completed it."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.columns import positions_in
from lightning_xai.records.files import write_file, write_table, writing
from lightning_xai.records.names import file_name
from lightning_xai.records.run import StoredPass


def absorb(stored: StoredPass, earlier: StoredPass) -> StoredPass | None:
    """Add an earlier pass's results to a written one, and return its new manifest.

    None says that their samples or predictions differ, as under random augmentation, so that both must stay.
    """
    rows, others = stored.ledger(), earlier.ledger()
    places = positions_in(ledger.column(rows, "id"), ledger.column(others, "id"))
    if len(rows) != len(others) or (places < 0).any():
        return None
    if not (others := others.take(places))["prediction"].equals(rows["prediction"]):
        return None
    columns = {name: table[name] for table in (others, rows) for name in table.column_names}
    write_table(f"{stored.location}/ledger.parquet", pa.table(columns, metadata=rows.schema.metadata))
    for tag in earlier.tables.keys() - stored.tables.keys():
        write_table(f"{stored.location}/tables/{file_name(tag)}.parquet", earlier.table(tag))
    if arrays := earlier.arrays():
        arrays |= stored.arrays()
        with writing(f"{stored.location}/arrays.npz") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
    if evidence := earlier.evidence():
        write_file(f"{stored.location}/evidence.json", json.dumps(evidence | stored.evidence()).encode())
    names = "scalars", "tables", "callbacks", "findings", "faults"
    joined = {name: getattr(earlier, name) | getattr(stored, name) for name in names}
    return replace(stored, signed=[*earlier.signed, *stored.signed], **joined)
