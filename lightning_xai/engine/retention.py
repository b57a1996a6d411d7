"""Finding a run's earlier passes after it has moved, and deleting those that `keep` no longer covers."""

from collections.abc import Iterator, Sequence
from typing import Any

from lightning_xai.engine.observer import BaseObserver, open_entry
from lightning_xai.engine.stamp import Stamp
from lightning_xai.records.files import xai_folder
from lightning_xai.records.run import delete_pass, pass_location

_LEVELS = 4  # how far above a checkpoint its run is looked for


def retain(stage: str, keep: int, observers: Sequence[BaseObserver], stamp: Stamp) -> None:
    """Delete the passes that this run has written to this folder, but for the last and those still in use."""
    needed = {entry["location"] for observer in observers for entry in observer.needs(stage)}
    needed |= {pass_location(stamp.folder, number) for number in stamp.spared}
    recorder = next(observer for observer in observers if observer.kind == "Recorder")
    for entry in recorder.passes(stage)[:-keep]:
        if (location := entry["location"]) in needed:
            continue
        own = _folder(entry) == stamp.folder and open_entry(entry) is not None
        if own:
            delete_pass(location)
        for observer in observers if own else [recorder]:
            observer.forget(stage, location)


def relocate(observers: Sequence[BaseObserver], folder: str, checkpoint: str) -> None:
    """Point the passes that a checkpoint remembers to where they are now: a run may be moved or copied."""
    entries = [entry for observer in observers for entry in _entries(observer.state)]
    above = [xai_folder(checkpoint).rsplit("/", level + 2)[0] for level in range(_LEVELS)]
    for old in {_folder(entry) for entry in entries}:
        own, pieces = [entry for entry in entries if _folder(entry) == old], old.split("/")
        beside = [f"{top}/{'/'.join(pieces[-count:])}" for count in range(1, _LEVELS + 1) for top in above]
        # An entry of format 1 is known only by its epoch, so the place of its checkpoint says more.
        for new in [folder, *beside] if "identity" in own[0] else beside:
            moved = [entry | {"location": new + entry["location"].removeprefix(old)} for entry in own]
            if open_entry(max(moved, key=lambda entry: entry["location"])) or open_entry(moved[0]):
                for entry, now in zip(own, moved, strict=True):
                    entry.update(now)
                break


def _folder(entry: dict[str, Any]) -> str:
    return str(entry["location"].rpartition("/passes/")[0])


def _entries(state: Any) -> Iterator[dict[str, Any]]:
    if isinstance(state, dict) and {"location", "epoch"} <= state.keys():
        yield state
    elif isinstance(state, dict | list):
        for inner in state.values() if isinstance(state, dict) else state:
            yield from _entries(inner)
