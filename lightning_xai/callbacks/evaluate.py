"""Running the callbacks on any model, without a training run."""

import copy
import inspect
import os
from collections.abc import Iterable, Sequence, Sized
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

import lightning.pytorch
import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils.data import DataLoader

from lightning_xai.callbacks.gate.gate import Gate
from lightning_xai.callbacks.gate.verdicts import raise_if_broken
from lightning_xai.callbacks.recorder import Recorder
from lightning_xai.engine.bundle import members_of
from lightning_xai.engine.compat import attached_trainer
from lightning_xai.engine.reading import named_fields, only_field
from lightning_xai.model.checkpoints import fitted_weights, read_checkpoint, read_weights
from lightning_xai.model.compat import tree_leaves
from lightning_xai.model.forward import call_forward
from lightning_xai.model.isolation import private_randomness
from lightning_xai.model.predictor import Predictor
from lightning_xai.model.structure import named_data
from lightning_xai.records.report import Report
from lightning_xai.render.notebook import DrawnReport
from lightning_xai.tasks.classification.scores import class_scores, find_scores
from lightning_xai.tasks.maps import named_output


class _CheckpointReader(TorchCheckpointIO):
    """Also reads a checkpoint that has objects among its hyperparameters, without running their code."""

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        return read_checkpoint(path)


class _Evaluated(LightningModule):
    """Gives a plain module a validation step, which passes it the fields that its `forward` names."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        super().__init__()
        self.evaluated_model, self._recorder, self.lacks_labels = model, recorder, False
        self._parameter_names = (
            [] if isinstance(model, ScriptModule) else list(inspect.signature(model.forward).parameters)[1:]
        )

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        model, settings = self.evaluated_model, self._recorder.settings
        forward, reader = settings.forward, settings.reader
        self.lacks_labels = reader.lacks_labels(batch, self._parameter_names)
        if self.lacks_labels and _overrides(model, "predict_step"):
            step: Any = model.predict_step
            return step(batch, batch_idx) if len(inspect.signature(step).parameters) > 1 else step(batch)
        inputs = reader.field(batch, "inputs")
        labels = None if self.lacks_labels else reader.field(batch, "labels")
        if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
            inputs = torch.as_tensor(inputs)
        if isinstance(inputs, Tensor) and (weight := Predictor(model, model).weight) is not None:
            inputs = inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else inputs.dtype)
        further = {  # such as an attention mask
            name: value
            for name, value in (named_fields(batch) if forward is None else {}).items()
            if name in self._parameter_names and value is not inputs and value is not labels
        }
        output = model(inputs, **further) if forward is None else call_forward(forward, model, inputs)
        task = self._recorder.settings.task
        if task == "detection" or any(name.endswith("boxes") for name, _ in named_data(output)):
            return {}
        if task in ("regression", "segmentation") or (
            task is None and getattr(labels, "ndim", 1) > 1 and find_scores(output, len(inputs)) is None
        ):
            return {"logits": named_output(output, task or "segmentation")}
        return {"logits": class_scores(output, len(inputs if labels is None else labels))}


def _lightning_base(model: nn.Module) -> type | None:
    return next((kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule"), None)


def _overrides(model: nn.Module, step: str) -> bool:
    base = _lightning_base(model)
    return base is not None and getattr(type(model), step) is not getattr(base, step)


class _Reached(Exception):
    """A step has got as far as the model."""


def _reach(*_: Any) -> None:
    raise _Reached


def _inputs_alone(loader: Any) -> Any:
    """Return a small batch of a loader whose samples are nothing but inputs, and else None."""
    if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, Sized):
        return None
    with private_randomness(), suppress(Exception):  # the pass will show what is wrong
        sample = loader.dataset[0]
        batch = loader.collate_fn(sample if loader.batch_sampler is None else [sample] * 3)
        return None if only_field(batch) is None else batch
    return None


def _misses_labels(model: Any, loader: Any) -> bool:
    """Tell whether a loader has inputs alone, and `validation_step` asks its batches for more.

    A step may also make its own labels, as one that forecasts does. So it is run up to its first layer.
    """
    if (batch := _inputs_alone(loader)) is None:
        return False
    with private_randomness(), ExitStack() as hooks, suppress(Exception):
        for part in model.modules():
            hooks.enter_context(part.register_forward_pre_hook(_reach))
        arguments = (batch, 0)[: len(inspect.signature(model.validation_step).parameters)]
        try:
            model.validation_step(*arguments)
        except (ValueError, LookupError, TypeError):
            return True
    return False


def evaluate(
    model: nn.Module,
    dataloader: Iterable[Any],
    callbacks: Sequence[Callback] | Callback = (),
    *,
    ckpt_path: str | os.PathLike[str] | None = None,
    **trainer_options: Any,
) -> Report:
    """Run one validation pass with the callbacks, and return their results.

    The pass is logged and stored as in training, under the stage `val`. The model keeps its weights,
    gradients, dtype, device and modes, and the random state is put back.

    Args:
        model: Any module that returns logits, boxes or (with `Recorder(task=...)`) values, or a
            LightningModule with a `validation_step`.
        dataloader: A loader, a list or dict of loaders, or a list of batches. A classifier's may lack labels.
        callbacks: Ours and any others.
        ckpt_path: Evaluate the weights of this checkpoint or state dict. The model gets its own back.
        **trainer_options: For the `Trainer`, such as `logger`, `precision` or `accelerator`. One device is
            the default.

    Raises:
        GateFailed: If a gate is broken.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, got {type(model).__name__}.")
    if isinstance(dataloader, list) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(dataloader)):
        dataloader = DataLoader(dataloader, batch_size=None)  # type: ignore[arg-type]
    listed = members_of(callbacks if isinstance(callbacks, Sequence) else [callbacks])
    recorder = next((callback for callback in listed if isinstance(callback, Recorder)), None)
    if recorder is None:
        listed.append(recorder := Recorder())
    # A LightningModule runs only in the Trainer of its own package: lightning or pytorch_lightning.
    base = _lightning_base(model)
    has_step = _overrides(model, "validation_step") and not _misses_labels(model, dataloader)
    package = (
        import_module(base.__module__.removesuffix(".core.module"))
        if base and has_step
        else lightning.pytorch
    )
    with private_randomness():
        trainer = package.Trainer(
            callbacks=listed, **{"devices": 1, "enable_checkpointing": False, **trainer_options}
        )
        if trainer.precision.endswith("true") and trainer.precision != "32-true":
            model = copy.deepcopy(model)  # Lightning converts the weights in place
        device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
        modes = [(module, module.training) for module in model.modules()]
        gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        for parameter, _ in gradients:
            parameter.grad = None  # or they would move to the device with it
        attached = attached_trainer(model)
        own = copy.deepcopy(model.state_dict()) if ckpt_path else None
        try:
            # For a module with a step, Lightning loads it, and runs the module's hooks for that.
            whole = has_step and str(ckpt_path).endswith(".ckpt")
            if ckpt_path and not whole:
                weights = fitted_weights(
                    read_weights(ckpt_path), model, f"the checkpoint {ckpt_path}", "instead"
                )
                model.load_state_dict(weights, strict=False)
            if whole and type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
                trainer.strategy.checkpoint_io = _CheckpointReader()
            module: Any = model if has_step else _Evaluated(model, recorder)
            trainer.validate(module, dataloader, ckpt_path if whole else None, verbose=False)
        except IndexError as error:
            if has_step and _inputs_alone(dataloader) is not None:
                raise ValueError(
                    "The batches hold only inputs, and `validation_step` seems to look for labels. "
                    "Pass the module's network instead, or use `trainer.predict`."
                ) from error
            raise
        finally:
            model.to(device)
            if own is not None:
                model.load_state_dict(own)
            for part, mode in modes:
                part.training = mode
            for parameter, gradient in gradients:
                parameter.grad = gradient
            if has_step:
                model.trainer = attached  # type: ignore[assignment]
    raise_if_broken([gate.verdict for gate in listed if isinstance(gate, Gate) and gate.awaits_test])
    report = DrawnReport(**vars(recorder.last_report))
    # The callbacks of a spawned process do not come back, but its scalars do.
    scalars = {**trainer.callback_metrics, **report.scalars}
    report.scalars = {name: float(value) for name, value in scalars.items()}
    if not report.scalars:
        raise ValueError("`dataloader` gave no sample to evaluate.")
    return report
