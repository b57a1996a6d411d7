"""What the attacks' callbacks share: their columns, figures and examples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Trainer

from lightning_xai.callbacks.attacks.audit import AUDIT_SCALARS, audit_report, smallest_epsilons
from lightning_xai.callbacks.galleries import View, identity_lines, unchanged
from lightning_xai.callbacks.performance.slice_metrics import shared_slicer, slice_keys, slice_report
from lightning_xai.callbacks.performance.slicer import SliceBy, Slicer
from lightning_xai.callbacks.probing import Prober, labels_and_regions
from lightning_xai.callbacks.recorder import headlines, recorder_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.samples import Batch, Sample
from lightning_xai.functional.attacks.audit import smallest_epsilon
from lightning_xai.functional.attacks.base import Attack, Norm, check_epsilons
from lightning_xai.functional.slices.metrics import slice_table
from lightning_xai.functional.slices.partitions import Partition
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.ledger import measured_by
from lightning_xai.records.names import check_count
from lightning_xai.records.report import Curves, Report, Sheet, Table, Thumbnail
from lightning_xai.records.results.base import Results
from lightning_xai.render.marks import KEYS
from lightning_xai.render.pictures import picture
from lightning_xai.tasks.base import TaskModel

_SHOWN_SAMPLES, _SHOWN_EPSILONS = 4, 3


def _key(epsilon: float) -> str:
    return f"epsilon={epsilon:.4g}"


def _title(epsilon: float) -> str:
    """Return 8/255 for the budgets that people write so."""
    levels = round(epsilon * 255 * 20) / 20
    return f"{levels:g}/255" if 0 < epsilon < 0.2 and _is_written(levels, epsilon) else f"{epsilon:.4g}"


def _is_written(levels: float, epsilon: float) -> bool:
    """0.01 is 2.55/255 too, but is shorter as it is."""
    return abs(levels - epsilon * 255) < 1e-4 and not math.isclose(epsilon, float(f"{epsilon:.3g}"))


def _thinned(wholes: Sequence[Partition], table: pa.Table, min_count: int) -> dict[str, str]:
    """Return the keys and names of the slices that a subset lacks, or has made too small to be judged."""
    counts = dict(zip(table["key"].to_pylist(), table["count"].to_pylist(), strict=True))
    return {
        key: title
        for whole in wholes
        for key, title, count in zip(whole.keys, whole.titles, np.bincount(whole.codes), strict=True)
        if counts.get(key, 0) < (min_count if count >= min_count else 1)
    }


@dataclass
class _Probed:
    epsilons: list[float] = field(default_factory=list)  # the shortest step that breaks each probe


class AttackCallback(Prober):
    """The base of the callbacks that attack every sample, or a subset. The arguments are those of `FGSM`.

    Attributes:
        method: Its name in captions.
        norm: In which its budgets are measured.
        caveat: What its figure does not show.
    """

    method: str
    norm: Norm = "inf"
    caveat = "Stronger attacks exist."

    def __init__(
        self,
        epsilons: float | Sequence[float] | None = None,
        *,
        subset: int | None = None,
        by: SliceBy | None = None,
        examples: int = 4,
        audit_queries: int | None = 100,
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__("probes", every_n_epochs, name)
        check_count("examples", examples, 0)
        check_count("subset", 1 if subset is None else subset)
        self._given, self.subset = epsilons, subset
        self.epsilons = self._budgets(PixelSpace.of(None, None))
        self.examples, self.audit_queries, self.batch_size = examples, audit_queries, batch_size
        self.uses_probes = audit_queries is not None
        self._slicer = None if by is None else Slicer(by)

    def _budgets(self, space: PixelSpace) -> list[float]:
        budgets = sorted(set(check_epsilons(self._given, space, self.norm)))
        if len(set(map(_key, budgets))) < len(budgets):
            raise ValueError(f"`epsilons` must differ within their first four digits, got {budgets}.")
        return budgets

    def check(self, trainer: Trainer) -> None:
        if recorder := recorder_of(trainer):
            self.epsilons = self._budgets(recorder.settings.space)

    def wanted_attributes(self) -> Iterable[str]:
        return self._slicer.attributes() if self._slicer else ()

    def scalar_names(self, trainer: Trainer) -> list[str]:
        keys = [*map(_key, self.epsilons), *shared_slicer(trainer, self._slicer).key_patterns()]
        names = headlines(trainer)
        overall = [
            form.format(name) for name in names for form in ("{}", "{}_low", "{}_high", "{}_drop", "worst_{}")
        ]
        return [
            *overall,
            "worst_gap",
            "subset",
            *AUDIT_SCALARS,
            *(f"{key}/{name}" for key in keys for name in names),
        ]

    def attack(self, batch: Batch, current: Pass, **shared: Any) -> Attack:
        """Attack a batch."""
        raise NotImplementedError

    def _shared(self, current: Pass) -> dict[str, Any]:
        space = current.space
        return {
            "bounds": (space.low, space.high),
            "normalize": (space.mean, space.std),
            "batch_size": self.batch_size,
        }

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        queries = self.audit_queries and (0 if current.rehearsal else self.audit_queries)
        attack = self.attack(
            batch, current, audit_queries=queries, seed=current.settings.seed, **self._shared(current)
        )
        if batch.task.graded:
            each, harmless = attack.columns, batch.results.loss - attack.columns[-1]["loss"]
            columns = {
                f"{_key(e)}/{name}": v
                for e, own in zip(self.epsilons, each, strict=True)
                for name, v in own.items()
            }
        else:
            # "Right before the attack" is what validation saw, even where rounding makes a second forward
            # differ.
            held, predictions = batch.transfer.fetch(attack.correct, attack.predictions)
            correct = np.where(np.array(self.epsilons)[:, None] > 0, held.numpy(), True) & ~batch.wrong
            each, harmless = [{"prediction": own} for own in predictions], 2 * batch.wrong + correct[-1]
            columns = {f"{_key(e)}/correct": flags for e, flags in zip(self.epsilons, correct, strict=True)}

        def views(row: int) -> list[View]:
            sides = zip(attack.adversarial(slice(row, row + 1))[:, 0], attack.predictions, each, strict=True)
            return [View.of(batch, row, inputs, batch.labels, own, columns) for inputs, own, columns in sides]

        current.reservoir(f"{self.name}/examples", self.examples).offer(batch, priority=harmless, notes=views)
        if attack.audit is not None:
            columns |= {"misleading": attack.audit.misleading, "black_box": attack.audit.broken}
        return {**columns, "no_gradient": attack.no_gradient}

    def finish(self, current: Pass) -> None:
        def shortest(model: TaskModel, inputs: Any, probes: list[Sample]) -> list[float]:
            labels = labels_and_regions(probes)[0]
            return smallest_epsilon(model, inputs, labels, norm=self.norm, **self._shared(current)).tolist()

        if self.uses_probes and current.classifies:
            super().finish(current)
            current.state(self.name, _Probed).epsilons = self.share(current.probes, shortest, current)

    def report(self, current: Pass) -> Report:
        clean = current.results()
        attacked = {e: current.results(f"{self.name}/{_key(e)}/") for e in self.epsilons}
        audit = audit_report(self.name, {e: one.correct for e, one in attacked.items()}, current)
        metric = clean.headline
        report, name, largest = self._by_slice(current, attacked), metric.name, self.epsilons[-1]
        curve = {e: one.overall() for e, one in ({0.0: clean} | attacked).items()}
        report.scalars |= {f"{_key(e)}/{name}": curve[e][0] for e in self.epsilons}
        report.scalars |= {
            **dict(zip((name, f"{name}_low", f"{name}_high"), curve[largest], strict=True)),
            f"{name}_drop": metric.sign * (clean.overall()[0] - curve[largest][0]),
        }
        if (
            not current.classifies and audit.findings
        ):  # a sample that was not attacked would flatter the model
            report.scalars = dict.fromkeys(report.scalars, math.nan)
        report.include(audit)
        if current.whole is not None and len(clean) < len(current.whole.ledger):
            report.scalars["subset"] = float(len(clean))
        if self.uses_probes and current.classifies:
            report.include(smallest_epsilons(current.state(self.name, _Probed).epsilons, current))
        names = ("epsilon", name, f"{name}_low", f"{name}_high")
        lines = [dict(zip(names, (_title(e), *estimate), strict=True)) for e, estimate in curve.items()]
        caption = (
            f"Share of {len(clean)} samples right before and after"
            if current.classifies
            else f"{metric.heading} with each sample at its worst under"
        )
        value = metric.text(report.scalars[name])
        outcome = f"{value} stay right" if current.classifies else f"{metric.title} is {value}"
        low, high = (metric.text(report.scalars[f"{name}_{end}"]) for end in ("low", "high"))
        among = f" ({low} to {high}, from a subset of {len(clean):,})" * (self.subset is not None)
        report.findings[name] = f"Under {self.method} at {_title(largest)}, {outcome}{among}."
        report.tables["by_epsilon"] = Table(
            f"{caption} {self.method}. {self.caveat}", pa.Table.from_pylist(lines)
        )
        report.figures["curve"] = Curves(
            f"{metric.heading} under {self.method}, epoch {current.epoch}",
            "epsilon, in pixel units",
            f"robust {metric.title}",
            list(curve),
            {"all samples": [estimate[0] for estimate in curve.values()]},
            [_title(e) for e in curve],
            metric.sign > 0,
        )
        if samples := current.kept(f"{self.name}/examples"):
            report.include(self._examples(current, samples))
        return report

    def _by_slice(self, current: Pass, attacked: Mapping[float, Results]) -> Report:
        slicer, tables = shared_slicer(current.trainer, self._slicer), []
        (*smaller, largest), metric = self.epsilons, current.kind.metrics[0]
        columns = {
            "clean": current.results(),
            **{f"at {_title(e)}": attacked[e] for e in smaller},
            metric.name: attacked[largest],
        }
        partitions = wholes = slicer.partitions(current.whole or current)
        if current.whole is not None:
            partitions = [one.among(measured_by(current.whole.ledger, self.name)) for one in wholes]
        for partition in partitions:
            estimates = {name: own.estimates(partition.codes)[metric.name] for name, own in columns.items()}
            tables.append(slice_table(partition, np.bincount(partition.codes), slicer.min_count, estimates))
        report = slice_report(pa.concat_tables(tables), [metric.name], attacked[largest])
        table, report.columns = report.tables.pop("table"), slice_keys(partitions)
        caption = f"{metric.heading} is at epsilon {_title(largest)}. {table.caption}"
        if thin := _thinned(wholes, table.rows, slicer.min_count):
            report.scalars |= dict.fromkeys([f"worst_{metric.name}", "worst_gap"], math.nan)
            report.scalars = {f"{key}/{metric.name}": math.nan for key in thin} | report.scalars
            caption = report.findings["thin"] = (
                f"The subset of {self.name} has too few samples of {len(thin):,} slices, such as "
                f"{next(iter(thin.values()))}, so the worst slice is unknown. Raise `subset`."
            )
        report.tables["by_slice"] = Table(caption, table.rows)
        return report

    def _examples(self, current: Pass, samples: Sequence[Sample]) -> Report:
        report = Report()
        report.arrays = {
            "ids": np.array([sample.id for sample in samples]),
            "labels": np.array([sample.label for sample in samples]),
            "epsilons": np.array(self.epsilons),
            "seed": np.array(current.settings.seed),
        }
        rows, shown = [], range(len(self.epsilons))[-_SHOWN_EPSILONS:]
        for index, sample in enumerate(samples):
            adversarial = torch.stack([view.inputs for view in sample.notes])
            report.arrays[f"inputs/{index}"] = to_numpy(sample.inputs)
            report.arrays[f"adversarial/{index}"] = to_numpy(adversarial)
            if current.has_pictures and index < _SHOWN_SAMPLES:
                thumbnails = [
                    view.thumbnail(current, sample)
                    for view in (unchanged(sample), *(sample.notes[i] for i in shown))
                ]
                change = Thumbnail(picture(adversarial[-1] - sample.inputs, PixelSpace.of(None, None)))
                rows.append([Thumbnail(None, identity_lines(current, sample)), *thumbnails, change])
        if rows:
            report.figures["examples"] = report.evidence["examples"] = Sheet(
                f"Adversarial examples, epoch {current.epoch}",
                "Random samples, first of those that the largest epsilon breaks."
                if current.classifies
                else f"The samples that suffer most. {KEYS.get(current.task, '') * bool(samples[0].marks)}",
                rows,
                ["", "unchanged", *(f"ε = {_title(self.epsilons[i])}" for i in shown), "the change"],
            )
        return report
