"""The Recorder's arguments, checked and frozen, as all callbacks of a Trainer read them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from lightning_xai.engine.probes import Probes
from lightning_xai.engine.reading import BatchReader
from lightning_xai.functional.discovery.properties import PROPERTIES
from lightning_xai.maskers.base import Masker
from lightning_xai.model.forward import Forward
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.ledger import CORE_COLUMNS
from lightning_xai.records.metadata import Metadata
from lightning_xai.step.traced import Options
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.regression.unscaling import Unscale


@dataclass(frozen=True)
class Settings:
    """`Recorder` documents each.

    Attributes:
        reader: Knows the fields of a batch.
        label_stages: The column of each label of a multilabel model that has a stage of its own.
        metadata_groups: The column of `metadata` that holds the groups, if one does.
        space: How inputs relate to pixels.
        finds_space: Whether the user has left the normalisation to be read from the dataset.
    """

    reader: BatchReader
    task: str | None
    tolerance: float | None
    label_stages: Mapping[str, int]
    metadata: Metadata | None
    metadata_groups: str | None
    forward: Forward | None
    outputs: Outputs | None
    threshold: tuple[float, ...] | None
    ignore_index: int | None
    prior: tuple[float, ...] | None
    unscale: Unscale | None
    verify: bool | str
    space: PixelSpace
    finds_space: bool
    masker: Masker | None
    probes: Probes
    seed: int
    previews: int
    keep: int | None

    @property
    def padding(self) -> int | None:
        """The id of the padding token, if the masker has a tokenizer."""
        return getattr(getattr(self.masker, "tokenizer", None), "pad_token_id", None)

    @property
    def step_options(self) -> Options:
        """The arguments that say how to read a step."""
        reader = self.reader
        return Options(
            self.task,
            self.outputs,
            self.threshold,
            self.ignore_index,
            bool(reader.multilabel),
            len(reader.class_names or ()),
            reader.labels is not None,
            self.forward is not None,
        )

    def with_attributes(self, names: Iterable[str]) -> "Settings":
        """Also read the fields of the batch that a callback slices by, and that nobody has listed."""
        wanted = {name for name in names if "/" not in name}
        settings = replace(self, metadata=self.metadata and self.metadata.spelled(wanted - {*CORE_COLUMNS}))
        listed, joined = settings.reader.attributes, settings.metadata.names if settings.metadata else ()
        further = wanted - {*CORE_COLUMNS, *listed, *joined}
        attributes = {**listed, **{name: name for name in sorted(further - {*PROPERTIES})}}
        reader = replace(
            settings.reader, attributes=attributes, properties=frozenset(further & {*PROPERTIES})
        )
        return replace(settings, reader=reader)
