"""Verifying each pass of a Trainer against the module's own metrics, once its epoch-end hooks have run."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
from lightning.pytorch import Trainer

from lightning_xai.engine.compat import logged_scalars
from lightning_xai.engine.observer import observers_of
from lightning_xai.records.names import printable, say, suggest
from lightning_xai.records.verification import Verification
from lightning_xai.step.verification.claims import LoggedScalar, family_of
from lightning_xai.step.verification.variants import BatchRows, Variants
from lightning_xai.step.verification.verify import Verifier
from lightning_xai.step.verification.watch import MetricWatch, UpdatedMetric


@dataclass
class _Loader:
    """Our results on one loader. A multilabel model has a stage and a ledger for each label."""

    stages: list[str] = field(default_factory=list)
    ledgers: list[pa.Table] = field(default_factory=list)
    batches: Sequence[BatchRows] = ()
    class_names: Sequence[str] = ()
    unrelated: set[Hashable] = field(default_factory=set)


class PassVerifier:
    """Serves one call of the Trainer.

    Args:
        trainer: The Trainer.
        verify: The Recorder's argument.
    """

    def __init__(self, trainer: Trainer, verify: bool | str) -> None:
        self._trainer, self._verify = trainer, verify
        self._watch: MetricWatch | None = None
        self._loaders: dict[int, _Loader] = {}
        self._earlier: dict[str, Verification] = {}  # each stage's last outcome, with its epoch
        self._printed: set[tuple[str, str]] = set()

    def start(self) -> None:
        """Begin to note the updates of the module's metric objects."""
        self.stop()
        self._loaders = {}
        if self._verify is True or isinstance(self._verify, str):
            self._watch = MetricWatch(self._trainer.lightning_module)
            self._watch.start()

    def stop(self) -> None:
        """Leave the module's metric objects alone. Calling it again does nothing."""
        if self._watch is not None:
            self._watch.stop()

    def enter_step(self, loader: int | None) -> None:
        """Attribute the next updates to a loader, or with None to the end of the epoch."""
        if self._watch is not None:
            self._watch.loader = loader

    def exclude(self, loader: int, unrelated: Iterable[Hashable]) -> None:
        """Ignore scalars (by name) and metric objects (by `id`) that are not about our predictions."""
        self._loaders.setdefault(loader, _Loader()).unrelated.update(unrelated)

    def add(
        self,
        loader: int,
        stage: str,
        rows: pa.Table,
        batches: Sequence[BatchRows],
        class_names: Sequence[str],
    ) -> None:
        """Take in the ledger of a stage. Runs on rank 0."""
        own = self._loaders.setdefault(loader, _Loader())
        own.stages.append(stage)
        own.ledgers.append(rows)
        own.batches, own.class_names = batches, class_names

    def verify(self, epoch: int, is_closing: bool) -> dict[str, Verification]:
        """Return the outcome for each stage, and print a contradiction the first time. Runs on rank 0."""
        loaders, self._loaders = {index: own for index, own in self._loaders.items() if own.stages}, {}
        metrics, self._watch = self._watch.updated if self._watch else [], None
        ours = {observer.name for observer in observers_of(self._trainer)}
        logged = [] if is_closing else logged_scalars(self._trainer)
        scalars = [own for own in logged if not ("/" in own.name and own.name.partition("/")[0] in ours)]
        outcomes = self._outcomes(loaders, scalars, metrics)
        found = {}
        for index, loader in loaders.items():
            for stage in loader.stages:
                found[stage] = self._with_history(stage, outcomes[index], epoch, is_closing)
            if found[stage].is_contradicted:
                task = Variants(loader.ledgers, ()).task
                where = f"{stage} in epoch {epoch}" if self._trainer.state.fn == "fit" else stage
                self._print_once(
                    stage, "mismatch", f"Metric mismatch on {where}. {found[stage].explanation(task)}"
                )
        return found

    def _outcomes(
        self, loaders: dict[int, _Loader], scalars: list[LoggedScalar], metrics: list[UpdatedMetric]
    ) -> dict[int, Verification]:
        if self._verify is False:
            return dict.fromkeys(loaders, Verification("off"))
        half = "16" in str(self._trainer.precision)
        verifiers = {}
        for index, own in loaders.items():
            # Labels with missing values have ledgers of different samples, which cannot be pooled.
            if all(rows["id"].equals(own.ledgers[0]["id"]) for rows in own.ledgers):
                verifiers[index] = Verifier(Variants(own.ledgers, own.batches), own.class_names, half)
        named = [scalar for scalar in scalars if scalar.name == self._verify]
        if isinstance(self._verify, str) and not named and scalars and not self._trainer.testing:
            hint = suggest(self._verify, [scalar.name for scalar in scalars])
            message = f"Recorder(verify={self._verify!r}) names no scalar of this pass, so all were compared."
            self._print_once("", "unknown", f"{message} {hint}")
        found = dict.fromkeys(loaders, Verification("nothing_to_compare"))
        for index, verifier in verifiers.items():
            skipped = loaders[index].unrelated
            shared = [own for own in named or scalars if own.loader is None]
            others = [other for other in verifiers.values() if other is not verifier]
            shared = [own for own in shared if _may_be_about(own, verifier, others)]
            own_scalars = [own for own in named or scalars if own.loader == index] + shared
            if named:
                found[index] = verifier.verify_named(own_scalars[0]) if own_scalars else found[index]
                continue
            own_metrics = [
                own for own in metrics if own.loader == index or (own.loader is None and not others)
            ]
            found[index] = verifier.verify(
                [own for own in own_scalars if own.name not in skipped and id(own.metric) not in skipped],
                [own for own in own_metrics if id(own.metric) not in skipped],
            )
        return found

    def _with_history(self, stage: str, outcome: Verification, epoch: int, is_closing: bool) -> Verification:
        """Let the last outcome stand where the module's hooks did not run, or gave nothing this time."""
        earlier = self._earlier.get(stage)
        if earlier and (is_closing or outcome.status == "nothing_to_compare"):
            return replace(earlier, epoch=None) if earlier.epoch == epoch else earlier
        if outcome.name:
            self._earlier[stage] = replace(outcome, epoch=epoch)
        return outcome

    def _print_once(self, stage: str, kind: str, message: str) -> None:
        if (stage, kind) not in self._printed:
            self._printed.add((stage, kind))
            say(printable(message))


def _may_be_about(scalar: LoggedScalar, verifier: Verifier, others: Sequence[Verifier]) -> bool:
    """Tell whether a scalar from the end of the epoch counts for one of several loaders.

    It does if it matches that loader, or if it matches none and is no blend of their values either.
    """
    if not others or verifier.verify([scalar], []).status == "confirmed":
        return True
    values = [own.variants.usual(family_of(scalar.name) or "") for own in (verifier, *others)]
    blend = any(min(values) <= scalar.value / scale <= max(values) for scale in (1, 100))
    return not blend and all(other.verify([scalar], []).is_contradicted for other in others)
