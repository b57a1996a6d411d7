"""Where a call of the Trainer stores its passes, and what it marks them with."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer

from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.records.files import xai_folder


def new_name() -> str:
    """Return a name that nothing else has."""
    return uuid.uuid4().hex[:12]


@dataclass
class Stamp:
    """The Journal keeps it current, and the Publisher reads it.

    Attributes:
        folder: That of the stored run.
        run: Names the training.
        weights: The fingerprint of the weights that are being evaluated.
        spared: The numbers of the passes that gates may yet be judged on.
    """

    folder: str
    run: str = field(default_factory=new_name)
    weights: str = ""
    spared: list[int] = field(default_factory=list)


def run_folder(trainer: Trainer) -> str:
    """Return the folder of the stored run. All ranks must call it."""
    return on_first_rank(trainer, lambda: own_folder(trainer))


def own_folder(trainer: Trainer) -> str:
    """Return the folder of the stored run as rank 0 knows it, without a word to the other ranks."""
    logger: Any = trainer.logger
    if logger is None or type(logger).__name__ == "DummyLogger":
        return xai_folder(trainer.default_root_dir)
    if logger.log_dir is not None:
        versioned = any(kind.__name__ in ("TensorBoardLogger", "CSVLogger") for kind in type(logger).__mro__)
        return xai_folder((logger.log_dir if versioned else logger.save_dir) or trainer.default_root_dir)
    # Such a logger's runs share one `log_dir`, and each has its own folder below, beside its checkpoints.
    getattr(logger, "experiment", None)  # a run has no version until it has started
    return xai_folder(f"{logger.save_dir or trainer.default_root_dir}/{logger.name}/{logger.version}")
