"""Timing our side and a peer's in turns, and keeping the results."""

import logging
import tempfile
import threading
import time
import warnings
from dataclasses import dataclass

import psutil
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_xai as xai

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESULTS = []

warnings.simplefilter("ignore")
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


def record(table, **cells):
    """Keep a row for one of the tables of `page.py`, and show it."""
    RESULTS.append({"table": table, **cells})
    print(*cells.values(), sep=" | ", flush=True)


def figure(measure, value):
    record("figures", measure=measure, value=value)


@dataclass
class Timing:
    seconds: float
    megabytes: float
    result: object


def timed(work):
    """Return how long it took, and the most memory that the process (or its GPU) held meanwhile."""
    process, done, peaks = psutil.Process(), threading.Event(), [0]

    def watch():
        while not done.wait(0.02):
            peaks.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    try:
        result = work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else max(*peaks, process.memory_info().rss)
    return Timing(seconds, peak / 2**20, result)


def race(work, peer, settings, ours, agreement, rounds=2):
    """Record a row per interface of ours. Each side's time is its best over the rounds.

    Args:
        work: What is done.
        peer: The peer's name.
        settings: The peer's call for each of its settings. Later rounds repeat only the fastest.
        ours: Our call, by interface.
        agreement: From our result and the peer's to a few words.
        rounds: How often to run each side.
    """
    mine = {through: [timed(call)] for through, call in ours.items()}
    tried = {setting: timed(call) for setting, call in settings.items()}
    best = min(tried, key=lambda setting: tried[setting].seconds)
    theirs = [tried[best]]
    sides = [(theirs, settings[best]), *((mine[through], ours[through]) for through in reversed(ours))]
    for turn in range(rounds - 1):  # each round in the opposite order of the one before
        for timings, call in sides[:: -1 if turn % 2 else 1]:
            timings.append(timed(call))
    against = min(timing.seconds for timing in theirs)
    for through, timings in mine.items():
        record(
            "races",
            work=work,
            through=through,
            ours=round(min(timing.seconds for timing in timings), 5),
            peer=f"{peer}{f', {best}' * bool(best)}",
            theirs=round(against, 5),
            memory=f"{timings[0].megabytes:.0f} / {theirs[0].megabytes:.0f}",
            agreement=agreement(timings[0].result, theirs[0].result),
        )


def by_batch_size(call, sizes):
    return {f"batch {size}": lambda size=size: call(size) for size in sizes}


def largest_error(ours, theirs):
    ours, theirs = (torch.as_tensor(maps).detach().cpu() for maps in (ours, theirs))
    return f"error {float((ours - theirs).norm() / theirs.norm()):.0e}"


def evaluate(model, batches, *callbacks):
    """Run callbacks as a user would, with TensorBoard's events and the stored run written."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"logger": TensorBoardLogger(folder), "enable_progress_bar": False, "accelerator": DEVICE}
        report = xai.evaluate(model, batches, callbacks, **options)
    for module in model.modules():
        module.training = False
    return report


def loader(inputs, labels, size=32):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs.cpu(), labels.cpu()), size)
