"""What one rank notes of the training steps. It only keeps references, and computes once in many steps."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_xai.engine.picking import Picked, per_sample
from lightning_xai.engine.reading import pick
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.training.indices import next_indices
from lightning_xai.engine.training.losses import MIXED, Judged, judged_by, of_scores
from lightning_xai.functional.discovery.properties import sketch
from lightning_xai.functional.discovery.signatures import Content, content_of, signatures
from lightning_xai.maskers.tabular.masker import TabularMasker
from lightning_xai.model.devices import fetch
from lightning_xai.model.fingerprints import sample_hashes
from lightning_xai.model.inputs import Layout
from lightning_xai.records.columns import as_ids, concatenate, to_numpy
from lightning_xai.records.sightings import SampleSignatures, Sightings

EMBEDDING_WIDTH = 96
_MOST_STEPS, _MOST_VALUES, _PATIENCE = 256, 2**22, 50
_MIXED = "its labels are mixed or soft, as under Mixup and CutMix, so no loss is about one sample."
_NO_INDICES = (
    "nothing says which samples its batches hold, as with a stream or with several loaders. "
    "Put a name for each into the batch, and pass Recorder(ids=...)."
)
_NO_LOSS = (
    "no classification loss of its samples was found. Return {'loss': ..., 'logits': ...} from training_step."
)


@dataclass
class _Step:
    """One batch. `given` are its own labels, which the step may number anew."""

    indices: np.ndarray | None
    ids: Any
    given: Tensor | None
    count: int
    signed: tuple[Tensor, Tensor] | None = None
    losses: list[Judged] = field(default_factory=list)
    logits: Tensor = field(init=False)
    labels: Tensor = field(init=False)
    embedding: Tensor | None = None


@dataclass(frozen=True)
class StepNotes:
    """What a rank has noted since it was last asked, and why no more, if it has given up."""

    sightings: list[Sightings]
    copies: list[SampleSignatures]
    refusal: str


class TrainingListener:
    """Follows the training steps of one call of the Trainer.

    Attributes:
        signing: Whether to take the signatures of the inputs.
        refusal: Why the training cannot be followed, once that is known.
        loader: That of the training.
        content: What its inputs are, if they can be compared.
        head: The linear layer that makes the scores, if one does.
        classes: How many there are.
        embeddings: The samples' ids and what that layer has read, for this epoch and the one before.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self.signing, self.refusal, self.classes, self._mixed = True, "", 0, False
        self.loader: Any = None
        self.content: Content | None = None
        self.head: nn.Linear | None = None
        self.embeddings: tuple[list[tuple[pa.Array, np.ndarray]], ...] = ([], [])
        self._step: _Step | None = None
        self._waiting: list[_Step] = []
        self._notes, self._choice = StepNotes([], [], ""), dict[int, int | None]()
        self._values = self._noted_steps = self._missed = 0

    def field(self, batch: Any, name: str) -> Any:
        """Return a training batch's inputs, labels or ids, or None. It need not be like validation's."""
        reader = self._settings.reader
        with suppress(ValueError, LookupError, AttributeError, TypeError):
            if name != "ids":
                return reader.usual_field(batch, name)
            return None if reader.ids is None else pick(batch, reader.ids, name)
        return None

    def inputs(self, batch: Any) -> Any:
        """Return a batch's inputs as validation's are recorded, if they are tensors or texts."""
        found = self.field(batch, "inputs")
        samples = per_sample(found, count) if (count := Picked(found, None).count) else [None]
        return (
            None
            if samples[0] is None
            else Layout.of(samples, self._trainer.lightning_module).standard(samples)
        )

    def sign(self, inputs: Any) -> tuple[Tensor, Tensor] | None:
        """Return the signatures and the hashes of inputs, if they are of the training's kind."""
        content = content_of(inputs, isinstance(self._settings.masker, TabularMasker))
        self.content = self.content or content
        if content is None or content != self.content:
            return None
        found = signatures(inputs, content, self._settings.padding)
        return found if content == "rows" else found.half(), sample_hashes(inputs)

    def before(self, batch: Any) -> None:
        """Note which samples a batch holds, and their inputs before the step can change them."""
        self.loader, indices = next_indices(self._trainer)
        ids, given = self.field(batch, "ids"), self.field(batch, "labels")
        if indices is None and ids is None:
            raise ValueError(_NO_INDICES)
        count = len(indices if ids is None else ids)  # type: ignore[arg-type]
        indices = indices if indices is not None and len(indices) == count else None
        given = given.clone() if isinstance(given, Tensor) and given.shape[:1] == (count,) else None
        self._step = _Step(indices, ids, given, count)
        if self.signing and (inputs := self.inputs(batch)) is not None and len(inputs) == count:
            self._step.signed = self.sign(inputs)

    def backward(self, loss: Tensor) -> None:
        """Note what a loss judges, while its graph is whole."""
        if (step := self._step) is None:
            return
        found = list(judged_by(loss, step.count))
        heads: dict[Any, Judged] = {}
        for one in [one for one in found if one.hard] or found:
            first = heads.setdefault(one.source, one)
            if first is not one:  # the same scores against other labels are Mixup's
                first.labels.masked_fill_(first.labels != one.labels, MIXED)
        step.losses += heads.values()
        if (
            heads
            and (chosen := self._choose(step)) is not None
            and any(chosen is one for one in heads.values())
        ):
            step.embedding = chosen.embedding
            if self.head is None and not self._noted_steps and step.embedding is not None:
                layers = (
                    one for one in self._trainer.lightning_module.modules() if isinstance(one, nn.Linear)
                )
                self.head = next((one for one in layers if one.weight is chosen.weight), None)

    def _choose(self, step: _Step) -> Judged | None:
        """Of several heads, take the first that judges the batch's labels, or else of all that agree."""
        if len(losses := step.losses) > 1 and len(losses) not in self._choice:
            wanted = losses[0].labels if step.given is None else step.given.reshape(step.count, -1)[:, 0]
            same = [torch.equal(one.labels, wanted.to(one.labels)) for one in losses]
            self._choice[len(losses)] = (
                same.index(True) if (all if step.given is None else any)(same) else None
            )
        index = self._choice.get(len(losses), 0)
        return losses[index] if losses and index is not None else None

    def after(self, output: Any) -> None:
        """End a step that has returned `output`."""
        step, self._step = self._step, None
        if step is None:
            return
        chosen = self._choose(step)
        if chosen is None and isinstance(output, Mapping) and "logits" in output and step.given is not None:
            chosen = of_scores(output["logits"], step.given) if len(output["logits"]) == step.count else None
        if chosen is None or (self.classes and chosen.logits.shape[1] != self.classes):
            self._missed += 1
            if self._missed > _PATIENCE and not self._noted_steps:
                raise ValueError(_NO_LOSS)
            return
        step.logits, step.labels, step.losses = chosen.logits, chosen.labels, []
        self.classes, self._noted_steps = chosen.logits.shape[1], self._noted_steps + 1
        self._waiting.append(step)
        self._values += sum(
            one.numel() for one in (step.logits, step.embedding, *(step.signed or ())) if one is not None
        )
        if len(self._waiting) >= _MOST_STEPS or self._values > _MOST_VALUES:
            self._digest()

    def _columns(self, steps: list[_Step]) -> dict[str, np.ndarray]:
        """Return a row per sample of some steps, by one move to the host."""
        chances = torch.cat([one.logits for one in steps]).float().log_softmax(1)
        columns = {"label": torch.cat([one.labels for one in steps])}
        place = columns["label"].clamp(0, self.classes - 1)[:, None]
        columns["own"] = chances.gather(1, place)[:, 0]
        columns["best"], columns["rival"] = chances.scatter(1, place, -torch.inf).max(1)
        optional = {
            "given": [
                one.given.reshape(-1)
                for one in steps
                if one.given is not None and one.given.numel() == one.count
            ],
            "embedding": [
                one.embedding for one in steps if one.embedding is not None and self.head is not None
            ],
            "signature": [one.signed[0] for one in steps if one.signed],
            "hash": [one.signed[1] for one in steps if one.signed],
        }
        columns |= {name: torch.cat(parts) for name, parts in optional.items() if len(parts) == len(steps)}
        if "embedding" in columns:
            columns["embedding"] = sketch(columns["embedding"], EMBEDDING_WIDTH).half()
        return dict(zip(columns, map(to_numpy, fetch(*columns.values())), strict=True))

    def _digest(self) -> None:
        steps, self._waiting, self._values = self._waiting, [], 0
        labels = (columns := self._columns(steps))["label"]
        batch = np.repeat(np.arange(len(steps)), [one.count for one in steps])
        # Among mixed samples, one that is made of two of the same class would look plain.
        kept = ~np.isin(batch, batch[labels == MIXED]) & (labels >= 0) & (labels < self.classes)
        kept &= np.isfinite(columns["own"] - columns["best"])
        self._mixed = bool((labels == MIXED).any())
        if not kept.any():
            return
        indices = np.concatenate(
            [np.full(one.count, -1) if one.indices is None else one.indices for one in steps]
        )
        ids = (
            pa.array(indices)
            if steps[0].ids is None
            else concatenate([as_ids(one.ids, "`ids`") for one in steps])
        )
        columns = {"given": np.full(len(labels), -1), **columns, "index": indices}
        if not kept.all():
            ids, columns = ids.filter(kept), {name: one[kept] for name, one in columns.items()}
        self._notes.sightings.append(
            Sightings.of(
                ids, *(columns[name] for name in ("index", "given", "label", "own", "best", "rival"))
            )
        )
        if "signature" in columns:
            self._notes.copies.append(SampleSignatures(ids, columns["signature"], columns["hash"]))
        if "embedding" in columns:
            self.embeddings[1].append((ids, columns["embedding"]))

    def start_epoch(self) -> None:
        """Forget the embeddings of the epoch before the last."""
        self.embeddings = self.embeddings[1], []

    def take(self) -> StepNotes:
        """Return what has been noted, and forget it."""
        if self._waiting:
            self._digest()
        notes, self._notes = self._notes, StepNotes([], [], "")
        silence = _MIXED if self._mixed else _NO_LOSS if self._missed else ""
        return StepNotes(notes.sightings, notes.copies, self.refusal or ("" if notes.sightings else silence))
