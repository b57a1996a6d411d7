"""Making one pass of a validation and the closing pass that has completed it."""

from dataclasses import replace

import pyarrow as pa

from lightning_xai.records import ledger
from lightning_xai.records.columns import positions_in
from lightning_xai.records.run import StoredPass, write_results


def absorb(stored: StoredPass, earlier: StoredPass) -> StoredPass | None:
    """Add an earlier pass's results to a written one, and return its new manifest.

    None says that their samples or predictions differ, as under random augmentation, so that both must stay.
    """
    rows, others = stored.ledger(), earlier.ledger()
    places = positions_in(ledger.column(rows, "id"), ledger.column(others, "id"))
    if len(rows) != len(others) or (places < 0).any():
        return None
    others, compared = others.take(places), "prediction" if stored.task == ledger.CLASSIFICATION else "loss"
    if not others[compared].equals(rows[compared]):
        return None
    columns = {name: table[name] for table in (others, rows) for name in table.column_names}
    write_results(
        stored.location,
        pa.table(columns, metadata=rows.schema.metadata),
        {tag: earlier.table(tag) for tag in earlier.tables.keys() - stored.tables.keys()},
        earlier.arrays() | stored.arrays(),
        earlier.evidence() | stored.evidence(),
    )
    names = "scalars", "tables", "callbacks", "findings", "faults"
    joined = {name: getattr(earlier, name) | getattr(stored, name) for name in names}
    return replace(stored, signed=[*earlier.signed, *stored.signed], **joined)
