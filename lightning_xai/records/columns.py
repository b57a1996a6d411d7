"""Users' values (ids, groups, attributes) as Arrow columns, whatever container they came in."""

import hashlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def to_numpy(values: Any) -> np.ndarray:
    """Return a tensor on any device, an Arrow column or any array-like as a NumPy array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    return np.asarray(values)


def as_column(values: Any, name: str) -> pa.Array:
    """Return one value per sample as an Arrow array in which None and NaN are null."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, str | bytes) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{name} must have one value per sample, got the single value {values!r}.")
    if hasattr(values, "detach") or isinstance(values, np.ndarray):
        values = np.array(to_numpy(values))
        if values.size != len(values):
            raise ValueError(f"{name} must have one value per sample, got shape {values.shape}.")
        values = values.reshape(-1)
    column = values if isinstance(values, pa.Array) else _convert(values)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        raise ValueError(f"{name} must have one number or text per sample, got {column[0].as_py()!r}.")
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if column.type == pa.float16() else column
        column = pc.add(column, pa.scalar(0.0, column.type))  # -0.0 and 0.0 are one value
        return pc.if_else(pc.is_nan(column), None, column)
    if is_ordered(column) or pa.types.is_boolean(column.type) or pa.types.is_null(column.type):
        return column
    if pa.types.is_binary(column.type):
        return pa.array(
            [one and one.decode(errors="backslashreplace") for one in column.to_pylist()], pa.string()
        )
    return column.cast(pa.string())


def _convert(values: Any) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        plain = [_legible(value.item() if hasattr(value, "item") else value) for value in values]
    try:
        return pa.array(plain, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if value is None or value != value else str(value) for value in plain])


def _legible(value: Any) -> Any:
    """Spell out the bytes of a file name that is not UTF-8, which Python holds as lone surrogates."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def as_ids(values: Any, name: str) -> pa.Array:
    """Return ids as a column. Dates name a sample as their text."""
    column = as_column(values, name)
    return pa.array(as_texts(column), pa.string()) if pa.types.is_temporal(column.type) else column


def is_numeric(column: pa.Array) -> bool:
    """Tell whether the column holds integers or floats."""
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def is_ordered(column: pa.Array) -> bool:
    """Tell whether the column holds numbers, dates, times or durations."""
    return is_numeric(column) or bool(pa.types.is_temporal(column.type))


def as_numbers(column: pa.Array) -> np.ndarray:
    """Return an ordered column as floats, with NaN for null. Dates, times and durations count seconds."""
    if pa.types.is_temporal(column.type):
        return np.asarray(_ticks(column).cast(pa.float64(), safe=False)) * _seconds_per_tick(column.type)
    return np.asarray(column if pa.types.is_floating(column.type) else column.cast(pa.float64(), safe=False))


def _ticks(column: pa.Array) -> pa.Array:
    return column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())


def _seconds_per_tick(kind: pa.DataType) -> float:
    unit = getattr(kind, "unit", "day" if kind == pa.date32() else "ms")
    return {"day": 86400.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}[unit]


def value_text(number: np.floating, kind: pa.DataType | None) -> str:
    """Return the shortest text that reads back as a number that `as_numbers` gave for a column of a type."""
    if kind is None or not pa.types.is_temporal(kind):
        return np.format_float_positional(number, trim="-")
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return str(timedelta(seconds=float(number)))
    moment = pa.scalar(round(float(number) * 1e6), pa.timestamp("us", getattr(kind, "tz", None))).as_py()
    return str(moment).removesuffix(" 00:00:00")


def concatenate(chunks: Sequence[pa.Array]) -> pa.Array:
    """Join batches of one column. Batches that disagree on the type become numbers, or else text."""
    typed = [chunk for chunk in chunks if chunk.null_count < len(chunk)]
    types = {chunk.type for chunk in typed}
    if len(types) <= 1:
        common = types.pop() if types else chunks[0].type
    elif all(pa.types.is_timestamp(kind) for kind in types):
        common = pa.timestamp("us", next(iter(types)).tz)
    elif all(map(is_numeric, typed)):
        common = pa.float64() if any(map(pa.types.is_floating, types)) else pa.int64()
    else:
        return pa.array([text for chunk in chunks for text in as_texts(chunk)], pa.string())
    return pa.concat_arrays([chunk.cast(common) for chunk in chunks])


def as_texts(column: pa.Array) -> list[str | None]:
    """Return each value as the text that names it: 2.0 is "2", and null is None."""
    if pa.types.is_boolean(column.type):
        return [None if value is None else str(value) for value in column.to_pylist()]
    if pa.types.is_temporal(column.type):
        return [
            None if np.isnan(number) else value_text(number, column.type) for number in as_numbers(column)
        ]
    return list(column.cast(pa.string()).to_pylist())


def encode(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index into the sorted distinct values, and those values (null last)."""
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    encoded = column.dictionary_encode(null_encoding="encode")
    order = pc.array_sort_indices(encoded.dictionary).to_numpy()
    return np.argsort(order)[encoded.indices.to_numpy()], encoded.dictionary.take(order)


def members(codes: np.ndarray) -> list[np.ndarray]:
    """Return the rows that have each code."""
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])


def hash_text(text: str) -> int:
    """Return a 64-bit hash that is the same in every process."""
    return int.from_bytes(
        hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest(), "little"
    )


def scramble(keys: np.ndarray, seed: int = 0) -> np.ndarray:
    """Map integers one-to-one to 64-bit values that look random (SplitMix64), differently for each seed."""
    mixed = keys.astype(np.uint64) + np.uint64(hash_text(str(seed)))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def id_keys(ids: pa.Array) -> np.ndarray:
    """Return a 64-bit key for each id."""
    if pa.types.is_integer(ids.type):
        return np.asarray(ids).astype(np.uint64)
    return np.array([hash_text(str(text)) for text in as_texts(ids)], dtype=np.uint64)


def repeated(column: pa.Array) -> list[Any]:
    """Return the values that occur more than once."""
    counts = pc.value_counts(column)
    return list(counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist())


def positions_in(ids: pa.Array, others: pa.Array) -> np.ndarray:
    """Return where each of `ids` stands in `others`, or -1. Ids of different types are compared as text."""
    if ids.type != others.type:
        ids, others = ids.cast(pa.string()), others.cast(pa.string())
    return np.asarray(pc.index_in(ids, value_set=others).fill_null(-1))


def group_codes(groups: Any, count: int) -> np.ndarray | None:
    """Return each sample's group as an index. Samples whose group is missing count as one group."""
    if groups is None:
        return None
    column = as_column(groups, "`groups`")
    check_length("`groups`", len(column), count)
    return encode(column)[0]


def check_length(name: str, length: int, count: int) -> None:
    """Raise `ValueError` unless something has one value per sample."""
    if length != count:
        raise ValueError(f"{name} must have a value for each of the {count} samples, got {length}.")
