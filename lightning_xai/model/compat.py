"""Every use of torch's private parts, so that a new release of torch has one file to break."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def wrapper_tensor(kind: type, shape: tuple[int, ...], strides: tuple[int, ...], like: Tensor) -> Any:
    """Return a tensor of a subclass that has a shape but no memory of its own."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=like.dtype, device=like.device)  # type: ignore[attr-defined,arg-type]


def operator_arguments(operator: Any, args: Any) -> dict[str, Any]:
    """Return the arguments of an ATen operator by name, with its defaults."""
    names = operator._schema.arguments
    return {one.name: args[i] if i < len(args) else one.default_value for i, one in enumerate(names)}


def version(tensor: Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return tensor._version


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Tell whether one tensor is a view of the other."""
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def place_in_memory(tensor: Tensor) -> Hashable | None:
    """Return what is equal for two tensors exactly if they show the same memory in the same way."""
    with torch._C.DisableTorchFunctionSubclass():
        if not torch._C._has_storage(tensor) or tensor.is_nested:
            return None
        memory = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
        return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which a module keeps its buffers. Writing to it runs none of the user's code."""
    return module._buffers


def call_methods(module: nn.Module) -> tuple[str, ...]:
    """Return the methods through which a call enters a module: before its hooks, and behind them."""
    compiled = getattr(module, "_compiled_call_impl", None) is not None
    return "_compiled_call_impl" if compiled else "_call_impl", "forward"


def is_compiled(root: nn.Module | None) -> bool:
    """Tell whether any of a model is compiled, in which case a hook would be missed or cost a recompile."""
    marks = ("_orig_mod", "_compiler_ctx", "_compiled_call_impl")
    modules = () if root is None else root.modules()
    return any(getattr(module, mark, None) is not None for module in modules for mark in marks)


def is_compiled_function(function: Callable[..., Any]) -> bool:
    """Tell whether a function came from `torch.compile`."""
    return hasattr(function, "_torchdynamo_orig_callable")


def uncompiled_name(name: str) -> str:
    """Return the name that a submodule or a weight has without `torch.compile`."""
    return name.replace("_orig_mod.", "")


def eager() -> AbstractContextManager[Any]:
    """Return a context in which compiled functions run as plain Python."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def compiler_stance() -> Callable[[], AbstractContextManager[Any]]:
    """Return what makes a context with the compiler's present stance, to undo `eager` for a while."""
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return nullcontext
    stance = frames._stance
    return lambda: torch.compiler.set_stance(
        stance.stance, skip_guard_eval_unsafe=stance.skip_guard_eval_unsafe, force_backend=stance.backend
    )


@contextmanager
def without_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Take one active mode off torch's stack. Other modes and tensor subclasses go on working."""
    above = []
    while (top := _pop_mode()) is not mode:
        above.append(top)
    for other in reversed(above):
        _push_mode(other)
    try:
        yield
    finally:
        for _ in above:
            _pop_mode()
        for other in (mode, *reversed(above)):
            _push_mode(other)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Switch cuDNN off. `cudnn.flags` would also reset its other flags, and raises under `fp32_precision`."""
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


@contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """Make `checkpoint(use_reentrant=True)` a plain call, because it does not allow `autograd.grad`."""
    module: Any = torch.utils.checkpoint
    original = module.CheckpointFunction
    module.CheckpointFunction = SimpleNamespace(apply=lambda function, keep_rng, *args: function(*args))
    try:
        yield
    finally:
        module.CheckpointFunction = original


def persistent_buffers(model: nn.Module) -> list[Tensor]:
    """Return the buffers that a checkpoint would hold, without running the model's hooks for saving."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


def cpu_has_bfloat16() -> bool:
    """Tell whether the processor multiplies in bfloat16 itself."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def plugin_backend() -> Any:
    """Return the module of a device that a package has added to torch, if it has a generator."""
    backend: Any = vars(torch).get(torch._C._get_privateuse1_backend_name())
    return backend if hasattr(backend, "get_rng_state") and backend.is_available() else None


def saved_for_backward(node: Any, name: str) -> Any:
    """Return what a node of the autograd graph has saved, unless getting it would run the model again."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    return None if getattr(raw, "unpack_hook", None) is not None else getattr(node, f"_saved_{name}", None)


def tapped_iterator(loader: Any, tap: Callable[[Any], Any]) -> Any:
    """Return a new iterator of a DataLoader, whose source of indices has gone through `tap`."""
    own, sampler = vars(loader), loader._index_sampler
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    own[name] = tap(sampler)
    try:
        return type(loader)._get_iterator(loader)
    finally:
        own[name] = sampler


@contextmanager
def tapping(loader: Any, tap: Callable[[Any], Any]) -> Iterator[None]:
    """Make a plain DataLoader's iterators by `tapped_iterator`, and leave any other loader alone."""
    plain = getattr(type(loader), "_get_iterator", None) is torch.utils.data.DataLoader._get_iterator
    if plain:
        vars(loader)["_get_iterator"] = partial(tapped_iterator, loader, tap)
        if loader._iterator is not None:  # its workers persist
            loader._iterator._index_sampler = tap(loader._index_sampler)
    try:
        yield
    finally:
        if plain and vars(loader).pop("_get_iterator", None) and loader._iterator is not None:
            loader._iterator._index_sampler = loader._index_sampler


def sampler_of(iterator: Any) -> Any:
    """Return the batch sampler from which a DataLoader's iterator takes its indices."""
    return getattr(iterator, "_index_sampler", None)


def without_torch_function() -> AbstractContextManager[Any]:
    """Return a context whose torch calls no mode and no tensor subclass sees."""
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return]


def has_additive_state(metric: Any) -> bool:
    """Tell whether a torchmetrics object has states, and each is a list or a sum over its updates."""
    return bool(metric._defaults) and all(
        isinstance(default, list) or getattr(metric._reductions[name], "__name__", "") == "dim_zero_sum"
        for name, default in metric._defaults.items()
    )


def is_repeated_update(metric: Any) -> bool:
    """Tell whether a torchmetrics object's `forward` is updating it a second time, for the batch's value."""
    return bool(metric._enable_grad and (metric.full_state_update is not False or metric.dist_sync_on_step))


def stop_syncing(metric: Any) -> None:
    """Make a torchmetrics object compute its result from this process's state alone."""
    metric.sync_on_compute = metric._to_sync = False
