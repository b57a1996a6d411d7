"""The Recorder: how to read a batch, and the ledger of every prediction."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from lightning_xai.callbacks import overview, unlabelled
from lightning_xai.callbacks.galleries import GALLERY_SIZE, gallery
from lightning_xai.engine.compat import put_first
from lightning_xai.engine.hooks import HookHost
from lightning_xai.engine.journal import install_journal, withdraw_verdict
from lightning_xai.engine.observer import observers_of
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.probes import Probes
from lightning_xai.engine.reading import BatchReader, Selector, name_attributes
from lightning_xai.engine.samples import Batch
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.stages import follow_labels
from lightning_xai.engine.stamp import Stamp, run_folder
from lightning_xai.maskers.base import Masker
from lightning_xai.model.forward import Forward
from lightning_xai.model.pixels import PixelSpace
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.ledger import CLASSIFICATION
from lightning_xai.records.metadata import Metadata
from lightning_xai.records.names import check_choice, check_count
from lightning_xai.records.report import Report
from lightning_xai.records.results.base import Results
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import StoredPass
from lightning_xai.tasks.base import TaskName
from lightning_xai.tasks.classification.scores import Outputs
from lightning_xai.tasks.regression.unscaling import unscaler
from lightning_xai.tasks.wrapping import TASKS

_MOST_STAGES, _MOST_FRAMES = 20, 5


class Recorder(HookHost):
    """Keeps every prediction of each validation and test pass, from the forward that the step already ran.

    All other callbacks work from its recording and settings. Where none is listed, a default one serves.

    Args:
        inputs: An index, a key or a function of the batch. By default item 0 or a usual key like `image`, if
            the model reads it, or else the largest field that it reads.
        labels: An index, a key or a function of the batch. By default those that the step compares with, or
            else item 1 or a usual key such as `label`. Where the step has several heads, it picks one.
        task: `"classification"`, `"regression"`, `"segmentation"` or `"detection"`. By default the step shows
            it.
        tolerance: For the last three, the error up to which a sample counts as right: by default a quarter of
            the labels' standard deviation, or 0.3 in its IoU or its F1.
        ids: The index, key or function that gives a unique name per sample. By default its index in the
            dataset, or a fingerprint of its content where the loader's order is not fixed.
        groups: The index, key or function that says which samples belong together (a video, a patient).
            Intervals and tests respect it.
        attributes: Keys of the batch to keep, or names mapped to an index, a key or a function.
        metadata: A DataFrame, or a CSV or Parquet file, whose columns become attributes, joined by id.
            `groups` may name one of them.
        metadata_id: Its column of ids. By default the key given as `ids`, or else `id`.
        forward: From inputs to logits, where we cannot follow the step: `f(module, inputs)`,
            `f(inputs)`, or the name of a method or submodule.
        outputs: Whether the model returns `"logits"` or `"probabilities"`. By default this is found out.
        threshold: The probability above which a binary model says yes; for a multilabel model also one per
            label. By default the step's, or else 0.5. For a detector, the score from which a box counts in
            F1. For a score that is neither a logit nor a probability, such as a distance, the score above
            which a sample is positive.
        prior: A weight for each class, by which the module multiplies the probabilities before it decides,
            if it does so at the end of the epoch or in NumPy. Adding `b` to a logit is a weight of `exp(b)`.
        unscale: How a regressor's module brings its predictions and labels to their real units, if it does
            so at the end of the epoch or in NumPy: a (mean, std) pair, a fitted scaler with
            `inverse_transform`, or a function of a (samples, outputs) tensor.
        ignore_index: A label to leave out, beside -100. By default that of the step's loss or metric.
        verify: Whether to compare our metrics with the module's own after each pass, or the name of the one
            scalar of the module to compare with. A contradiction fails every gate on our predictions.
        class_names: The name of each class. Labels may then be these names. By default those of the model's
            `config.id2label`, or of the dataset's `classes`.
        multilabel: True if each output is a yes or no of its own, or the `class_names` to follow of such a
            model. Both need `class_names`. Each is then a binary task with its own stage, such as `val_dog`.
            With True, more than 20 labels share one stage and one table.
        normalize: The (mean, std) with which pixels became the inputs. By default that of the dataset's
            torchvision or timm transform, where it is certain. (0, 1) says that there is none.
        bounds: The valid range of a pixel, or None.
        regions: By name: a box (top, left, height, width), a mask, or a key or function of the batch.
        masker: Names the parts of a sample for LIME, SHAP, Anchors and, on texts and rows, Occlusion and
            Saliency.
        probes: How many samples the explainers follow (seeded, stratified by label), or their ids.
        seed: Picks the probes and the galleries, and seeds random conditions.
        previews: Of how many more errors per pass to store a small picture or the text, for the dashboard.
        keep: Delete this run's stored passes but for the last so many of each stage, and those that a
            callback still compares with. By default all stay.
        every_n_epochs: How often to show the galleries. A pass is recorded whenever any callback is due.
        name: The first part of its scalars' names. Two callbacks of one kind need two names.
    """

    kind, default_name = "Recorder", "recorder"
    needs_labels = False

    def __init__(
        self,
        inputs: Selector | None = None,
        labels: Selector | None = None,
        *,
        task: TaskName | None = None,
        tolerance: float | None = None,
        ids: Selector | None = None,
        groups: Selector | None = None,
        attributes: Sequence[int | str] | Mapping[str, Selector] = (),
        metadata: Any = None,
        metadata_id: str | None = None,
        forward: Forward | None = None,
        outputs: Outputs | None = None,
        threshold: float | Sequence[float] | None = None,
        prior: Sequence[float] | None = None,
        unscale: Any = None,
        ignore_index: int | None = None,
        verify: bool | str = True,
        class_names: Sequence[str] | None = None,
        multilabel: bool | Sequence[str] = False,
        normalize: tuple[Any, Any] | None = None,
        bounds: tuple[float, float] | None = (0.0, 1.0),
        regions: Mapping[str, Any] | None = None,
        masker: Masker | None = None,
        probes: int | Sequence[int | str] = 32,
        seed: int = 0,
        previews: int = 200,
        keep: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_epochs, name)
        check_count("seed", seed, 0)
        check_choice("task", task or CLASSIFICATION, TASKS)
        if tolerance is not None and not 0 <= tolerance < np.inf:
            raise ValueError(f"`tolerance` must be a number of at least 0, got {tolerance!r}.")
        if outputs is not None:
            check_choice("outputs", outputs, ("logits", "probabilities"))
        check_count("keep", 1 if keep is None else keep)
        check_count("abs(ignore_index)", abs(ignore_index or 0), 0)
        check_count("previews", previews, 0)
        if not isinstance(verify, bool | str) or verify == "":
            raise TypeError(f"`verify` must be True, False or the name of a logged scalar, got {verify!r}.")
        key = metadata_id or (ids if isinstance(ids, str) else "id")
        table = (
            None
            if metadata is None
            else Metadata(metadata, key).spelled([groups, *name_attributes(attributes)])
        )
        joined = table.names if table else []
        table_groups = groups if isinstance(groups, str) and groups in joined else None
        if "group" in joined and table_groups != "group":
            raise ValueError(
                "`metadata` has a column 'group'. Rename it, or pass groups='group' if it is that."
            )
        names = _names(class_names)
        reader = BatchReader(
            inputs,
            labels,
            ids,
            None if table_groups else groups,
            {n: s for n, s in name_attributes(attributes).items() if not (n == s and n in joined)},
            dict(regions or {}),
            names,
            follow_labels(multilabel, names),
        )
        self.settings = Settings(
            reader=reader,
            task=task,
            tolerance=None if tolerance is None else float(tolerance),
            label_stages={}
            if multilabel is True and len(reader.multilabel) > _MOST_STAGES
            else reader.multilabel,
            metadata=table,
            metadata_groups=table_groups,
            forward=forward,
            outputs=outputs,
            threshold=_thresholds(threshold, len(names or ()) if multilabel or task == "segmentation" else 1),
            ignore_index=ignore_index,
            prior=_prior(prior),
            unscale=unscaler(unscale),
            verify=verify,
            space=PixelSpace.of(normalize, bounds),
            finds_space=normalize is None,
            masker=masker,
            probes=Probes.of(probes),
            seed=int(seed),
            previews=previews,
            keep=keep,
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        install_recorder(trainer, stage)

    def scalar_names(self, trainer: Trainer) -> list[str]:
        return [
            "count",
            "confidence",
            "verified",
            *dict.fromkeys(name for kind in possible_tasks(trainer) for name in kind.scalar_names()),
        ]

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        if not current.labelled:
            return unlabelled.offer(self.name, batch, current)
        if batch.task.graded:
            overview.offer(self.name, batch, current, self.is_due(current.trainer))
        if batch.task.graded or not self.is_due(current.trainer):
            return {}

        def reservoir(name: str) -> Any:
            return current.reservoir(f"{self.name}/{name}", GALLERY_SIZE, use="show")

        reservoir("confident_errors").offer(batch, batch.wrong, -batch.results.confidence)
        reservoir("random_wrong").offer(batch, batch.wrong)
        reservoir("random_right").offer(batch, ~batch.wrong)
        return {}

    def report(self, current: Pass) -> Report:
        if not current.labelled:
            return unlabelled.report(self.name, current)
        results = current.results()
        count, errors, metric = len(results), int((~results.correct).sum()), results.headline
        value, low, high = map(metric.text, results.overall())
        sentence = f"{metric.heading} is {value} on {count:,} samples ({low} to {high})."
        report = Report({"count": float(count)}, {metric.name: sentence})
        report.include(results.describe(current.class_names))
        if not current.classifies:
            report.include(overview.report(self.name, current, partial(self._earlier, current)))
        if not current.classifies or not self.is_due(current.trainer):
            return report
        for name, title, rule in (
            ("confident_errors", "Most confident errors", f"The highest confidence among {errors} errors."),
            ("random_wrong", "Random errors", f"Drawn with seed {self.settings.seed} from {errors} errors."),
            (
                "random_right",
                "Random right answers",
                f"Drawn with seed {self.settings.seed} from {count - errors}.",
            ),
        ):
            report.include(gallery(current, current.kept(f"{self.name}/{name}"), name, title, rule))
        return report

    def _earlier(self, current: Pass) -> list[tuple[int, Mapping[str, Any]]]:
        def read(stored: StoredPass) -> Mapping[str, Any]:
            return stored.arrays(f"{self.name}/{current.stage}/") if current.has_samples_of(stored) else {}

        entries = self.spaced_history(current, _MOST_FRAMES)
        return [(one["epoch"], arrays) for one in entries if (arrays := self.recall(one, read, needed=False))]

    def remember(self, stored: StoredPass) -> None:
        if self.settings.keep is not None or stored.task != CLASSIFICATION:
            super().remember(stored)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        withdraw_verdict(trainer, exception)


def _thresholds(threshold: Any, labels: int) -> tuple[float, ...] | None:
    if threshold is None:
        return None
    values = to_numpy(threshold).reshape(-1)
    if values.dtype.kind not in "fi" or len(values) not in (1, labels) or not np.isfinite(values).all():
        raise ValueError(
            "`threshold` must be one number, or with `multilabel` one for each of `class_names`; "
            f"got {threshold!r}."
        )
    return tuple(values.astype(float).tolist())


def _prior(prior: Any) -> tuple[float, ...] | None:
    if prior is None:
        return None
    weights = to_numpy(prior).reshape(-1)
    if weights.dtype.kind not in "fi" or len(weights) < 2 or not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(f"`prior` must be a positive weight for each class, got {prior!r}.")
    return tuple(weights.astype(float).tolist())


def _names(class_names: Any) -> list[str] | None:
    if isinstance(class_names, Mapping):  # such as a Hugging Face id2label
        return [str(name) for _, name in sorted(class_names.items(), key=lambda item: int(item[0]))]
    return None if class_names is None else [str(name) for name in class_names]


def recorder_of(trainer: Trainer) -> Recorder | None:
    """Return the Trainer's Recorder."""
    recorders = [observer for observer in observers_of(trainer) if isinstance(observer, Recorder)]
    if len(recorders) > 1:
        raise ValueError(
            "A Trainer takes one Recorder, which all callbacks share. Merge their settings. `Defaults` and "
            "`default_callbacks` hold one, and take its arguments."
        )
    return recorders[0] if recorders else None


def possible_tasks(trainer: Trainer) -> list[type[Results]]:
    """Return the tasks that a Trainer's passes can be of: all, until the user or a step has said."""
    recorder = recorder_of(trainer)
    known = recorder.conductor.tasks if recorder and recorder.conductor else set()
    names = [recorder.settings.task] if recorder and recorder.settings.task else sorted(known) or list(TASKS)
    if recorder and recorder.settings.reader.multilabel:
        names = [CLASSIFICATION if recorder.settings.label_stages else "multilabel"]
    return [RESULTS[name] for name in names]


def headlines(trainer: Trainer) -> list[str]:
    """Return the name of the first metric of each of those tasks."""
    return [kind.metrics[0].name for kind in possible_tasks(trainer)]


def install_recorder(trainer: Trainer, stage: str) -> None:
    """Make sure that the Trainer has a Recorder, first in its list and ready.

    Being first, it sees the validated weights at the end of a pass, before a callback such as
    `WeightAveraging` swaps them back, and it logs before any other callback reads a scalar.
    """
    journal = None if stage == "predict" else install_journal(trainer)
    recorder = recorder_of(trainer) or Recorder()
    put_first(trainer, recorder)
    if recorder.conductor is None:
        recorder.open(trainer, journal.stamp if journal else Stamp(run_folder(trainer)))
