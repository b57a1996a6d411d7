"""A device named `simgpu` whose tensors live in host memory, and that refuses what a real one refuses.

Like CUDA, it raises for mixed devices, `.numpy()`, a generator of the CPU and kernels that are not
deterministic, and it has a generator of its own. Like Apple's MPS, if `like_mps` is set, it has no float64.
It counts each time that the host would wait. It proves where tensors are, and says nothing of speed, cuDNN
or NCCL. Importing it changes torch for the whole process, through private parts of torch.
"""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import _C, Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "simgpu"
like_mps = False
generator = torch.Generator()
waits = Counter()  # by the line of our source that has caused them, and their kind

_ON_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index")
_READING = (
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique",
    "_unique2",
    "unique_dim",
)
_NO_HOST_SCALARS = ("cat", "stack", "index_select", "gather")
_VIEWS = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
)
_COMPOSITES = ("convolution", "convolution_backward", "copy_", "native_group_norm", "native_layer_norm")
_NOT_DETERMINISTIC = (
    *(
        "avg_pool3d_backward",
        "_adaptive_avg_pool2d_backward",
        "_adaptive_avg_pool3d_backward",
        "histc",
        "put_",
    ),
    *("adaptive_max_pool2d_backward", "grid_sampler_2d_backward", "upsample_bicubic2d_backward"),
)
_AUTOCAST = {
    None: "conv1d conv2d conv3d linear matmul mm bmm addmm scaled_dot_product_attention",
    torch.float32: "layer_norm cross_entropy_loss binary_cross_entropy_with_logits",
}


class Backend(_DummyBackendModule):
    def manual_seed_all(self, seed):
        generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)


def is_there(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def is_on_host(value):
    return isinstance(value, Tensor) and value.device.type != NAME


def alias(tensor, host):
    """Let a tensor of the device be a view of one of the host."""
    memory = host.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory = memory
    layout = host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, tensor, storage, *layout)
    return tensor


def to_device(value):
    if not isinstance(value, Tensor):
        return value
    if like_mps and value.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return alias(_C._acc.create_empty_tensor((0,), value.dtype), value)


def to_host(value):
    if not is_there(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    host, memory = torch.empty(0, dtype=value.dtype), getattr(value.untyped_storage(), "memory", None)
    return host if memory is None else host.set_(memory, value.storage_offset(), value.shape, value.stride())


def wait(kind):
    frame = sys._current_frames()[threading.main_thread().ident]  # backward runs on a thread of its own
    while frame and ("/lightning_xai/" not in frame.f_code.co_filename or frame.f_code.co_name == "to_numpy"):
        frame = frame.f_back
    if frame and frame.f_code.co_name != "__torch_function__":  # which only passes the user's calls on
        waits[f"{frame.f_code.co_filename.rpartition('/lightning_xai/')[2]}:{frame.f_lineno}", kind] += 1


def check_placement(operator, name, args, hosts):
    mixed = RuntimeError(
        f"Expected all tensors to be on the same device, but found {DEVICE} and cpu ({operator})"
    )
    if name == "copy_":
        if hosts and (is_there(args[1]) or not any(args[2:])):  # an upload need not block
            wait("to host" if is_there(args[1]) else "to device")
    elif name in _INDEXING:
        if is_on_host(args[0]) or (name != "index" and is_on_host(args[2]) and args[2].ndim):
            raise mixed
        for index in args[1]:
            if index is not None and (is_on_host(index) or index.dtype == torch.bool):
                wait("to device" if is_on_host(index) else "mask")
    elif any(
        one.ndim or name in _NO_HOST_SCALARS or (operator._schema.is_mutable and one is args[0])
        for one in hosts
    ):
        raise mixed


def check_call(operator, name, args, leaves):
    check_placement(operator, name, args, list(filter(is_on_host, leaves)))
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if name in _NOT_DETERMINISTIC and torch.get_deterministic_debug_mode() == 2:
        raise RuntimeError(f"{name}_cuda does not have a deterministic implementation")
    if name in _READING:
        wait(name)


@contextmanager
def own_generator(wanted):
    saved = torch.get_rng_state() if wanted else None
    if wanted:
        torch.set_rng_state(generator.get_state())
    yield
    if wanted:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)


def kernel(operator):
    """Return an operator for the device: that of the CPU, on the memory behind its tensors."""
    name, draws = operator.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in operator.tags
    takes_tensor = [str(argument.type) == "Tensor" for argument in operator._schema.arguments]

    def run(*args, **kwargs):
        with _C.DisableTorchFunction():
            check_call(operator, name, args, leaves := tree_leaves((args, kwargs)))
            twins = {id(leaf): (leaf, to_host(leaf)) for leaf in leaves if isinstance(leaf, Tensor)}
            args, kwargs = tree_map(
                lambda leaf: twins[id(leaf)][1] if id(leaf) in twins else to_host(leaf), (args, kwargs)
            )
            unwrapped = any(
                wanted and isinstance(one, int | float)
                for wanted, one in zip(takes_tensor, args, strict=False)
            )
            with own_generator(draws), _C._AutoDispatchBelowADInplaceOrView(), _C._DisableAutocast():
                result = (operator.overloadpacket if unwrapped else operator)(*args, **kwargs)
            for tensor, host in twins.values() if operator._schema.is_mutable else ():
                if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
                    alias(tensor, host)
            originals = {id(host): tensor for tensor, host in twins.values()}
            return tree_map(
                lambda one: originals[id(one)] if id(one) in originals else to_device(one), result
            )

    return run


def autocast(operator, dtype):
    def run(*args, **kwargs):
        def cast(value):
            wanted = is_there(value) and value.is_floating_point() and value.dtype != torch.float64
            return value.to(dtype or torch.get_autocast_dtype(NAME)) if wanted else value

        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)):
            return operator(*tree_map(cast, args), **kwargs)

    return run


def register_operators():
    kernels, rest, has = (
        torch.library.Library("aten", "IMPL"),
        torch.library.Library("_", "IMPL"),
        _C._dispatch_has_kernel_for_dispatch_key,
    )
    for full in (name for name in _C._dispatch_get_all_op_names() if name.startswith("aten::")):
        name, _, overload = full.removeprefix("aten::").partition(".")
        needed = has(full, "CPU") or (name in _COMPOSITES and not overload)
        if needed and name != "_fused_sdp_choice" and not has(full, "CompositeImplicitAutograd"):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernels.impl(
                operator,
                partial(operator.redispatch, _ON_CPU) if name in _VIEWS else kernel(operator),
                "PrivateUse1",
            )
    rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for dtype, names in _AUTOCAST.items():
        for operator in (getattr(torch.ops.aten, name).default for name in names.split()):
            kernels.impl(operator, autocast(operator, dtype), "AutocastPrivateUse1")
    return kernels, rest


def register_storages():
    """The device has no allocator, so a whole storage is copied through the memory behind it."""
    kind = torch.UntypedStorage
    cpu, clone = kind.cpu, kind.clone
    kind.cpu = lambda own: own.memory.clone() if hasattr(own, "memory") else cpu(own)
    kind.clone = lambda own: (
        to_device(torch.empty(0, dtype=torch.uint8).set_(own.cpu())).untyped_storage()
        if hasattr(own, "memory")
        else clone(own)
    )
    torch.serialization.register_package(
        0, lambda own: "cpu" if own.device.type == NAME else None, lambda *args: None
    )
    torch.__future__.set_swap_module_params_on_conversion(True)  # `.to()` keeps each Parameter, as on CUDA


_LIBRARIES = register_operators()  # their kernels go when they do
register_storages()


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options(precision=None):
    """Return the arguments with which a Trainer runs on the device."""
    options = {"accelerator": Accelerator(), "devices": 1, "strategy": SingleDeviceStrategy(DEVICE)}
    if "mixed" not in str(precision):
        return options | {"precision": precision}
    scaler = torch.amp.GradScaler("cpu", enabled=False) if precision == "16-mixed" else None
    return options | {"precision": None, "plugins": [MixedPrecision(precision, NAME, scaler)]}
