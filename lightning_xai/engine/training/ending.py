"""The pass about the training set, which is stored when `fit` ends."""

import warnings
from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_xai.engine.conductor import Conductor
from lightning_xai.engine.observer import BaseObserver
from lightning_xai.engine.publisher import Closing
from lightning_xai.engine.ranks import on_first_rank
from lightning_xai.model.isolation import private_randomness
from lightning_xai.records.calls import Observation
from lightning_xai.records.report import Report
from lightning_xai.records.run import TRAINING
from lightning_xai.render.writers import Pages


def with_training(trainer: Trainer, conductor: Conductor, known: Observation) -> Observation:
    """Return what is known of the final weights, with what has been found in the training set."""
    for observer in conductor.able:
        if type(observer).after_training is BaseObserver.after_training:
            continue
        with private_randomness():
            numbers, why = _store(trainer, conductor, observer, known.epoch)
        numbers, why = on_first_rank(trainer, lambda found=(numbers, why): found)  # type: ignore[misc]
        missing = {f"{observer.name}/{TRAINING}": why} if why else {}
        known = replace(known, passes=[*known.passes, *numbers], missing=known.missing | missing)
        if why and trainer.is_global_zero and not observer.optional:
            warnings.warn(why, RuntimeWarning, stacklevel=1)
    return known


def _store(
    trainer: Trainer, conductor: Conductor, observer: BaseObserver, epoch: int
) -> tuple[list[int], str]:
    """Return the numbers of the passes that have been stored, or why there is none."""
    try:
        found = observer.after_training(conductor.blank_pass(TRAINING, epoch))
    except Exception as error:  # no fault of ours ends a training
        return [], f"{observer.name} cannot audit the training: {error}"
    if found is None or not trainer.is_global_zero:
        return [], ""
    (current, own, previews), publisher = found, conductor.publisher
    report, pages = Report(ledgers={TRAINING: current.ledger}), Pages()
    report.include(own, f"{observer.name}/{TRAINING}/")
    pages.add(report)
    publisher.start(Closing(epoch, frozenset(), False))
    publisher.write(current, report, pages, previews, [observer], {})
    publisher.log(trainer.lightning_module, report.scalars)
    publisher.publish()
    conductor.report.include(report)
    return [stored.number for stored in publisher.stored], publisher.lost.get(TRAINING, "")
