"""Deleting the stored passes that `Recorder(keep=...)` no longer covers."""

from collections.abc import Sequence

from lightning_xai.engine.observer import BaseObserver
from lightning_xai.records.run import delete_pass


def retain(stage: str, written: Sequence[str], keep: int, observers: Sequence[BaseObserver]) -> None:
    """Of the locations that this run has `written`, delete all but the last and those still compared with."""
    needed = {entry["location"] for observer in observers for entry in observer.needs(stage)}
    for location in set(written[:-keep]) - needed:
        delete_pass(location)
        for observer in observers:
            observer.forget(stage, location)
