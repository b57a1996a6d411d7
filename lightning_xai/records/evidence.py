"""Small pictures of samples, and sheets and cards as JSON: what the dashboard shows beside the numbers."""

import base64
import io
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from PIL import Image


def encode_picture(pixels: np.ndarray) -> bytes:
    """Return a uint8 RGB picture as a JPEG."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return file.getvalue()


def decode_picture(content: bytes) -> np.ndarray:
    """Return a JPEG as a uint8 RGB picture."""
    return np.asarray(Image.open(io.BytesIO(content), formats=["JPEG"]).convert("RGB"))


def as_json(value: Any) -> Any:
    """Return plain data in which a picture is `{"jpeg": base64}` and a number that is not finite is None."""
    if isinstance(value, np.ndarray):
        value = encode_picture(value)
    if isinstance(value, bytes):
        return {"jpeg": base64.b64encode(value).decode()}
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value
