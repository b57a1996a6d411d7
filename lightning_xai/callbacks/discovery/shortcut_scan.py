"""The ShortcutScan callback."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Trainer

from lightning_xai.callbacks.galleries import identity_lines, prediction_thumbnail
from lightning_xai.callbacks.probing import Prober
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch, Sample, stack_inputs
from lightning_xai.functional.discovery.pasting import PEAK, WindowPaster, WordPaster, paster_for
from lightning_xai.functional.discovery.shortcut_scan import Cue, confirm, rank_cues, screen
from lightning_xai.maskers.regions import region_mask
from lightning_xai.maskers.text.masker import TextMasker
from lightning_xai.model.inputs import map_shape
from lightning_xai.model.speedups.tuning import tuned
from lightning_xai.records import ledger
from lightning_xai.records.columns import group_codes
from lightning_xai.records.names import check_count
from lightning_xai.records.report import ALARM, Report, Sheet, Table, Thumbnail
from lightning_xai.render.pictures import outlined, picture
from lightning_xai.stats.intervals import rate
from lightning_xai.tasks.base import TaskModel

_SHOWN, _BY_CLASS, _REHEARSED = 4, 5, 4
_MOST_VALUES, _FEWEST = 2**26, 32


@dataclass(frozen=True)
class _Scan:
    samples: list[Sample]
    paster: WindowPaster | WordPaster
    after: np.ndarray


@dataclass
class _Scanning:
    scan: _Scan | None = None


def _labels_and_predictions(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([one.label for one in samples]), np.array([one.prediction for one in samples])


class ShortcutScan(Prober):
    """Finds the window, feature or word that decides the prediction, by pasting it from other classes.

    Args:
        window: The size of an image's parts: a side, or a tuple (height, width). By default a quarter of each
            side.
        stride: By default half the window.
        count: How many samples to scan, seeded and stratified. Each costs a forward pass per part.
        peaks: For cues that move: also paste each donor's most salient window over the sample's own.
        alarm: A finding is an alarm if the whole interval of a follow rate lies above this, or that of a
            flip rate above twice this.
        batch_size: Inputs per call of the model; by default chosen for the device.
        every_n_epochs: In `fit`, run in every n-th epoch and in the last.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "ShortcutScan", "shortcuts"
    tasks, uses_probes = ("classification",), False

    def __init__(
        self,
        window: int | tuple[int, ...] | None = None,
        stride: int | tuple[int, ...] | None = None,
        *,
        count: int = 128,
        peaks: bool = False,
        alarm: float = 0.25,
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__("probes", every_n_epochs, name)
        check_count("count", count, 2)
        self.window, self.stride, self.count, self.peaks = window, stride, count, peaks
        self.alarm, self.batch_size = alarm, batch_size

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return ["follow_rate", "flip_rate", *["peak_follow_rate"] * self.peaks]

    def uses_masker(self, current: Pass) -> bool:
        return not current.has_pictures and current.settings.masker is not None

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        count, first = self.count, batch.inputs[0]
        if self.optional and torch.is_tensor(first):  # as one of the defaults, it must not cost much memory
            count = min(count, max(_MOST_VALUES // first.numel(), _FEWEST))
        current.reservoir(
            f"{self.name}/samples",
            _REHEARSED if current.rehearsal else count,
            stratified=True,
            use="everywhere",
        ).offer(batch)
        return super().measure(batch, current)

    def finish(self, current: Pass) -> None:
        samples = current.kept(f"{self.name}/samples")
        masker = self.masker_for(stack_inputs([samples[0].inputs]), current)
        inputs: Any = [sample.inputs for sample in samples]
        if not isinstance(masker, TextMasker):  # a window goes only between samples of one size
            shapes = [getattr(one, "shape", ()) for one in inputs]
            usual = Counter(shapes).most_common(1)[0][0]
            samples = [sample for sample, shape in zip(samples, shapes, strict=True) if shape == usual]
            inputs = [sample.inputs for sample in samples]
            inputs = inputs if current.has_pictures else stack_inputs(inputs)
        labels, predictions = _labels_and_predictions(samples)
        if len(set(labels.tolist())) < 2:
            return
        right = labels == predictions
        paster = paster_for(
            inputs,
            labels,
            right,
            current.settings.seed,
            masker,
            window=self.window,
            stride=self.stride,
            peaks=self.peaks,
        )
        current.state(self.name, _Scanning).scan = _Scan(
            samples, paster, self._paste(paster, samples, current)
        )

    def _paste(self, paster: WindowPaster | WordPaster, samples: list[Sample], current: Pass) -> np.ndarray:
        places = {id(sample): row for row, sample in enumerate(samples)}

        def rows(few: list[Sample]) -> np.ndarray:
            return np.array([places[id(one)] for one in few])

        def paste(model: TaskModel, batch: Any, few: list[Sample]) -> list[tuple[np.ndarray, bool]]:
            found, rough = screen(paster, model, batch, rows(few), self.batch_size)
            return [(row, rough) for row in found]

        found, rough = zip(*self.share(samples, paste, current), strict=True)
        after = np.array(found)
        if any(rough) and isinstance(paster, WindowPaster):

            def again(columns: np.ndarray) -> list[np.ndarray]:
                return self.share(
                    samples,
                    lambda model, batch, few: list(
                        paster.again(tuned(model, batch, 0), rows(few), columns, self.batch_size)
                    ),
                    current,
                )

            confirm(paster.candidates, *_labels_and_predictions(samples), after, again)
        return after

    def report(self, current: Pass) -> Report:
        scan = current.state(self.name, _Scanning).scan
        cues = self._cues(scan, current) if scan else []
        fixed = [cue for cue in cues if cue.name != PEAK]
        report = Report({"follow_rate": fixed[0].follow_rate if fixed else np.nan})
        report.scalars["flip_rate"] = max((cue.flip_rate for cue in fixed), default=np.nan)
        if self.peaks:
            report.scalars["peak_follow_rate"] = next((c.follow_rate for c in cues if c.name == PEAK), np.nan)
        if not scan or not fixed:
            return report
        top = fixed[0]
        report.findings[f"{ALARM}shortcut" if top.low > self.alarm else "shortcut"] = (
            f"Pasting {top.name} from another class makes {top.follow_rate:.0%} of {top.count} "
            f"predictions follow it ({top.low:.0%} to {top.high:.0%})."
        )
        flipping = max(fixed, key=lambda cue: cue.flip_rate)
        _, low, high = rate(np.arange(flipping.count) < round(flipping.flip_rate * flipping.count), None)
        if top.low <= self.alarm < low / 2:
            report.findings[f"{ALARM}needed"] = (
                f"Pasting {flipping.name} from another class changes {flipping.flip_rate:.0%} of "
                f"{flipping.count} predictions ({low:.0%} to {high:.0%})."
            )
        rows = [cue.figures() for cue in cues]
        caption = "How often the prediction follows a donor of another class. Windows are at (top, left)."
        report.tables["table"] = Table(caption, pa.Table.from_pylist(rows))
        classes = sorted({label for cue in cues[:_BY_CLASS] for label in cue.by_class})
        columns = {
            cue.name: pa.array([cue.by_class.get(label) for label in classes], pa.float64())
            for cue in cues[:_BY_CLASS]
        }
        by_class = pa.table({"donor": [current.class_name(label) for label in classes], **columns})
        report.tables["by_class"] = Table(
            "The follow rate of the strongest parts, by the donor's class.", by_class
        )
        if top.box and current.has_pictures and len(top.followers):
            report.figures["examples"] = report.evidence["examples"] = self._examples(scan, top, current)
        return report

    def _cues(self, scan: _Scan, current: Pass) -> list[Cue]:
        groups = ledger.groups(current.ledger)
        if groups is not None:
            groups = groups.take(current.places(scan.samples))
        labels, before = _labels_and_predictions(scan.samples)
        return rank_cues(scan.paster.candidates, labels, before, scan.after, group_codes(groups, len(before)))

    def _examples(self, scan: _Scan, cue: Cue, current: Pass) -> Sheet:
        assert isinstance(scan.paster, WindowPaster)
        (inside,), rows = region_mask(cue.box, 1, map_shape(scan.samples[0].inputs[None]), cue.name), []
        for row in cue.followers[:_SHOWN]:
            sample, donor = scan.samples[row], scan.samples[scan.paster.donors[row]]
            pasted = torch.where(inside, donor.inputs, sample.inputs)
            own, given, both = (picture(x, current.space) for x in (sample.inputs, donor.inputs, pasted))
            thumbnails = [
                prediction_thumbnail(current, own, sample.label, sample.prediction),
                Thumbnail(outlined(given, [inside]), [f"is {current.class_name(donor.label)}"]),
                prediction_thumbnail(current, outlined(both, [inside]), sample.label, donor.label),
            ]
            rows.append([Thumbnail(None, identity_lines(current, sample)), *thumbnails])
        note = "Random samples that followed their donor. Is the outlined part the object?"
        return Sheet(f"What decides, epoch {current.epoch}", note, rows, ["", "sample", "donor", "pasted"])
