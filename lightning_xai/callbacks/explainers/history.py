"""The maps of the probes in one pass: storing them, and comparing them with another pass's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from lightning_xai.functional.map_measures import drift
from lightning_xai.model.batching import chunks
from lightning_xai.records.previews import own_pictures
from lightning_xai.records.report import Card
from lightning_xai.records.run import StoredPass

MEASURES = ("drift", "rank_correlation", "top_k_overlap", "centre_shift")
MOST_ROWS = 4  # of a filmstrip
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Explained:
    """One probe's map, with its label, its prediction and the probability of the explained class.

    `target` names that class. `picture` is what an earlier pass has seen, which augmentation makes another.
    """

    id: Any
    values: np.ndarray
    label: Any
    prediction: Any
    score: float
    loss: float
    figures: dict[str, float] = field(default_factory=dict)
    strongest: str | None = None
    card: Card | None = None
    features: Sequence[str] = ()
    target: str = ""
    picture: bytes | None = None


@dataclass(frozen=True)
class Frame:
    """The probes of one pass, by their ids as text."""

    epoch: int
    probes: dict[str, Explained]

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what is stored. Maps of different sizes are padded with zeros to the largest."""
        probes = list(self.probes.values())
        shapes = np.array([probe.values.shape for probe in probes])
        maps = np.zeros((len(probes), *shapes.max(0)), dtype=np.float32)
        for padded, probe in zip(maps, probes, strict=True):
            padded[tuple(map(slice, probe.values.shape))] = probe.values
        columns = {
            f"{name}s": np.array([getattr(p, name) for p in probes])
            for name in ("label", "prediction", "score")
        }
        columns["losses"] = np.array([probe.loss for probe in probes])
        return {"ids": np.array([probe.id for probe in probes]), "maps": maps, "shapes": shapes, **columns}

    @staticmethod
    def load(stored: StoredPass, prefix: str) -> "Frame":
        """Read what `arrays` gave."""
        arrays = stored.arrays(prefix)
        arrays.setdefault("losses", arrays["scores"] * math.nan)  # a classifier's pass may lack them
        columns = (
            arrays[name].tolist() for name in ("ids", "shapes", "labels", "predictions", "scores", "losses")
        )
        pictures = own_pictures(stored.previews_folder, stored.number)
        probes = {
            str(key): replace(
                Explained(key, padded[tuple(map(slice, shape))], *rest), picture=pictures.get(str(key))
            )
            for padded, (key, shape, *rest) in zip(arrays["maps"], zip(*columns, strict=True), strict=True)
        }
        return Frame(stored.epoch, probes)

    def only(self, keys: Sequence[str]) -> "Frame":
        """Return some of its probes, so that the memory of the others can go."""
        kept = {key: self.probes[key] for key in keys if key in self.probes}
        return Frame(self.epoch, {key: replace(one, values=one.values.copy()) for key, one in kept.items()})

    def find(self, key: str, label: float) -> Explained | None:
        """Return a probe, unless it is absent or its id named a sample with another label."""
        probe = self.probes.get(key)
        return probe if probe is not None and probe.label == label else None


def compare(before: Frame, after: Frame, device: torch.device) -> dict[str, dict[str, float]]:
    """Return the drift measures and whether the prediction flipped, for each probe that both frames have."""
    by_shape: dict[tuple[int, ...], list[tuple[str, Explained, Explained]]] = {}
    for key, new in after.probes.items():
        if (old := before.find(key, new.label)) and old.values.shape == new.values.shape:
            by_shape.setdefault(new.values.shape, []).append((key, old, new))
    moves = {}
    for pairs in (
        same[rows]
        for shape, same in by_shape.items()
        for rows in chunks(len(same), max(_VALUES_AT_ONCE // math.prod(shape), 1))
    ):
        _, olds, news = zip(*pairs, strict=True)
        moved = drift(
            *(
                torch.from_numpy(np.stack([one.values for one in side])).to(device, torch.float32)
                for side in (olds, news)
            )
        )
        for row, (key, old, new) in enumerate(pairs):
            moves[key] = {name: float(m[row]) for name, m in zip(MEASURES, vars(moved).values(), strict=True)}
            moves[key]["flip_rate"] = float(old.prediction != new.prediction)
    return moves


def most_moved(moves: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return the drift of the few probes that have moved most, the largest first."""
    drifts = [(key, move["drift"]) for key, move in moves.items() if not math.isnan(move["drift"])]
    return dict(sorted(drifts, key=lambda item: -item[1])[:MOST_ROWS])
