"""Progress of the work that follows a pass, in the Trainer's own kind of bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm


@contextmanager
def progress(trainer: Trainer, description: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar, which vanishes at the end. Without a progress bar, none shows."""
    bar = trainer.progress_bar_callback
    enabled = bar is not None and trainer.is_global_zero and getattr(bar, "is_enabled", True)
    if enabled and (rich := getattr(bar, "progress", None)) is not None:
        task = rich.add_task(description, total=total)
        try:
            yield lambda count: rich.update(task, advance=count, refresh=True)
        finally:
            rich.update(task, visible=False)  # Lightning before 2.6 finds its own tasks by their place
        return
    with Tqdm(
        desc=description,
        total=total,
        leave=False,
        delay=1,
        file=sys.stdout,
        disable=not enabled,
        unit="probe",
    ) as meter:
        yield meter.update
