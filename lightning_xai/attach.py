"""Lightning's callback entry point. Every Trainer calls it, so it imports nothing until it has work."""

import os
from typing import Any

VARIABLE = "LIGHTNING_XAI_CONFIG"


def callbacks() -> list[Any]:
    """Return the callbacks of the YAML file that the environment variable names, or none."""
    if not (path := os.environ.get(VARIABLE)):
        return []
    from lightning_xai.callbacks.config import load_callbacks

    return load_callbacks(path)
