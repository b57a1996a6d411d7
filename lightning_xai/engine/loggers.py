"""Pictures, tables and scalars for each kind of logger, from either of Lightning's two packages."""

import io
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from lightning_xai.records.cells import cells
from lightning_xai.records.columns import hash_text
from lightning_xai.records.names import file_name
from lightning_xai.render.writers import Pages

_NOT_FOR_MLFLOW = re.compile(r"[^a-zA-Z0-9_/. -]")
_LONGEST_FOR_MLFLOW = 240  # of 250, with room for a logger's prefix


def _is(logger: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(logger).__mro__)


def would_alter(logger: Any, name: str) -> bool:
    """Tell whether a logger would refuse a scalar's name, or drop characters and so could merge two."""
    return _is(logger, "MLFlowLogger") and (
        len(name) > _LONGEST_FOR_MLFLOW or bool(_NOT_FOR_MLFLOW.search(name))
    )


def _for_mlflow(name: str) -> str:
    spelled = name.replace("=", " is ").replace("&", " and ")
    if _NOT_FOR_MLFLOW.search(spelled) or re.search(" (is|and) ", name) or len(spelled) > _LONGEST_FOR_MLFLOW:
        return f"{_NOT_FOR_MLFLOW.sub('_', spelled)[:230]} {hash_text(name) % 16**8:08x}"
    return spelled


def send_scalars(logger: Any, scalars: Mapping[str, float], step: int) -> None:
    """Log scalars under names that the logger keeps apart."""
    logger.log_metrics({_for_mlflow(n) if would_alter(logger, n) else n: v for n, v in scalars.items()}, step)


def send_pages(logger: Any, pages: Pages, step: int) -> bool:
    """Log pictures and tables. Return whether the logger takes them."""
    images = ((tag, Image.open(io.BytesIO(one.encoded_image_string))) for tag, one in pages.pictures.items())
    if _is(logger, "TensorBoardLogger"):
        pages.to_tensorboard(logger.experiment, step)
    elif _is(logger, "MLFlowLogger"):
        for tag, image in images:
            logger.experiment.log_image(logger.run_id, image, f"xai/{_folder(tag)}/{step:08d}.png")
        for tag, text in pages.texts.items():
            logger.experiment.log_text(logger.run_id, text, f"xai/{_folder(tag)}/{step:08d}.md")
    elif _is(logger, "WandbLogger"):
        import wandb

        media: dict[str, Any] = {tag: wandb.Image(image) for tag, image in images}
        for tag, table in pages.tables.items():
            header, *rows = cells(table.rows)
            media[tag] = wandb.Table(
                [f"{name} ({i})" if name in header[:i] else name for i, name in enumerate(header)], rows
            )
        logger.log_metrics(media, step)
    else:
        return False
    return True


def _folder(tag: str) -> str:
    return file_name(tag).replace("%", "~")
