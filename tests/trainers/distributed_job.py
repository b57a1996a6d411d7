"""The script that the tests launch: `distributed_job.py SCENARIO STRATEGY DEVICES NODES`."""

import sys
from pathlib import Path

import lightning as L
import torch
import worlds
from kit import QUIET, Module, dict_loader, every_observer, images, loader, network, one_per_family
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import lightning_xai as xai


class Scripted(Module):
    """Its weights change by a fixed rule, so that they are the same on any number of devices."""

    def training_step(self, batch, batch_idx):
        return 0 * self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.loss(batch)

    test_step = validation_step

    def on_train_epoch_start(self):
        self.net[1].eval()
        self.net[3].weight.data += 0.02 * self.net[3].weight.data.roll(1, 0)


class Stream(IterableDataset):
    """Gives every rank all samples, or rank 0 three times as many as rank 1."""

    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):
        rows = range(23)
        if self.sharded and torch.distributed.is_initialized():
            rows = rows[17:] if torch.distributed.get_rank() else rows[:17]
        pixels, labels = images(23)
        return ((pixels[row], labels[row]) for row in rows)


class Sharded(Scripted):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_epoch_start(self):
        self.net[1].eval()


def sharded(devices):
    """Record a model whose weights are split over the ranks, and see an explainer refused."""

    def trainer(*callbacks):
        logger = TensorBoardLogger("logs", "", version=f"{devices}x1")
        split = ModelParallelStrategy(devices, 1)
        return L.Trainer(callbacks=list(callbacks), strategy=split, devices=devices, logger=logger, **QUIET)

    trainer(xai.SliceMetrics("camera"), xai.PairedErrors()).validate(Sharded(), dict_loader(23, 5))
    trainer(xai.Saliency()).validate(Sharded(), dict_loader(23, 5))


class Unsynced(Module):
    def on_validation_epoch_end(self):
        self.log("rank", float(self.global_rank))
        self.log("epoch_loss", float(self.current_epoch), sync_dist=True)


def judged(devices):
    """Close on the final and the best weights, whose batch norms differ by rank. Gate an unsynced scalar."""
    gates = [xai.Gate("slices/val/worst_accuracy", min=0, weights=weights) for weights in ("best", "last")]
    stopping = [ModelCheckpoint(monitor="epoch_loss"), EarlyStopping("epoch_loss", patience=1)]
    callbacks = [xai.SliceMetrics(every_n_epochs=9), *gates, xai.Gate("rank", max=0.5), *stopping]
    L.Trainer(callbacks=callbacks, devices=devices, logger=False, max_epochs=9, **QUIET).fit(
        Unsynced(), loader(), loader(80)
    )


def tasks(devices):
    """Validate each task but classification twice, on samples that do not divide by the ranks."""
    for task in worlds.HEADLINES:
        logger = TensorBoardLogger("logs", task, version=f"{devices}x1")
        trainer = L.Trainer(callbacks=worlds.observers(task), devices=devices, logger=logger, **QUIET)
        for _ in range(2):
            trainer.validate(worlds.World(task), worlds.data(task, 13, 5), verbose=False)


def audited(devices):
    """Train without learning, so that the figures do not depend on the batches."""
    pixels, labels = images(45, seed=1)
    pixels[7], pixels[3] = pixels[20], images()[0][5]
    module = Module(network().eval().apply(lambda part: setattr(part, "train", lambda mode=True: part)))
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0)
    logger = TensorBoardLogger("logs", "", version=f"{devices}x1")
    trainer = L.Trainer(
        callbacks=xai.default_callbacks(), devices=devices, logger=logger, max_epochs=3, **QUIET
    )
    trainer.fit(module, DataLoader(TensorDataset(pixels, labels), 4, shuffle=True), loader(23, 5))
    trainer.predict(module, DataLoader(images(23)[0], 5))


def main(scenario, strategy, devices, nodes):
    torch.set_num_threads(1)
    if scenario in ("tasks", "sharded", "judged", "audited"):
        return globals()[scenario](devices)
    if strategy == "inference":  # Lightning leaves inference mode on unless the backend is exactly "gloo"
        strategy = DDPStrategy(process_group_backend="cpu:gloo")
    callbacks = every_observer() if scenario == "equal" else one_per_family()
    data = {
        "odd": dict_loader(23, 5),
        "shuffled": dict_loader(23, 5, shuffle=True),
        "uneven": DataLoader(Stream(True), 5),
        "repeated": DataLoader(Stream(False), 5),
        "one": loader(1),
    }
    if scenario == "gate":
        callbacks += [xai.Gate("fgsm/val/accuracy", min=1.1, patience=1), ModelCheckpoint(save_last=True)]
    callbacks.append(EarlyStopping(f"fgsm/val{'_odd' * (scenario == 'equal')}/accuracy"))
    logger = TensorBoardLogger("logs", "", version=f"{devices}x{nodes}")
    trainer = L.Trainer(
        callbacks=callbacks,
        strategy=strategy,
        devices=devices,
        num_nodes=nodes,
        max_epochs=2,
        logger=logger,
        **QUIET,
    )
    module = Scripted()
    try:
        trainer.fit(module, loader(8), data if scenario == "equal" else data["odd"])
        trainer.test(module, data["odd"], verbose=False)
    except xai.GateFailed:
        Path(f"failed_{trainer.global_rank}").touch()
        raise


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
    if torch.distributed.is_initialized():  # Gloo's threads can abort an interpreter that exits under them
        torch.distributed.destroy_process_group()
