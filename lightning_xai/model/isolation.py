"""Contexts that leave the user's model and random state as they were."""

import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.model.compat import eager, own_buffers, plugin_backend


def _generators() -> list[Any]:
    """Return torch's global generators, of the devices that are in use."""
    started = [one for one in (torch.cuda, torch.xpu) if one.is_initialized()]
    others = [
        _Generator(one)
        for one in (torch.mps if torch.backends.mps.is_available() else None, plugin_backend())
        if one
    ]
    return [
        torch.default_generator,
        *(generator for one in started for generator in one.default_generators),
        *others,
    ]


class _Generator:
    """That of a backend that has functions for it, and no object."""

    def __init__(self, backend: Any) -> None:
        self.get_state, self.set_state = backend.get_rng_state, backend.set_rng_state
        self.manual_seed = getattr(backend, "manual_seed_all", None) or backend.manual_seed


class RandomState:
    """A snapshot of the global generators of torch, NumPy and Python."""

    def __init__(self) -> None:
        self._torch = [(generator, generator.get_state()) for generator in _generators()]
        self._numpy: Any = np.random.get_state()
        self._python = random.getstate()

    def restore(self) -> None:
        """Put every generator back."""
        for generator, state in self._torch:
            generator.set_state(state)
        np.random.set_state(self._numpy)
        random.setstate(self._python)

    def was_used(self) -> bool:
        """Tell whether anything has drawn from a generator since the snapshot."""
        numpy: Any = np.random.get_state()
        return (
            any(not torch.equal(generator.get_state(), state) for generator, state in self._torch)
            or not np.array_equal(numpy[1], self._numpy[1])
            or numpy[2:] != self._numpy[2:]
            or random.getstate() != self._python
        )


@contextmanager
def private_randomness() -> Iterator[None]:
    """Undo whatever the block does to the global generators."""
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


def reseed(seed: int) -> None:
    """Seed the global generators, for users' code that draws from them. Only inside `private_randomness`."""
    for generator in _generators():
        generator.manual_seed(seed % 2**63)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def untouched(model: nn.Module | None) -> Iterator[None]:
    """Run the block eagerly, in eval mode and without gradients, and leave no trace on the model.

    Inference mode is switched off, because a tensor that the model caches under it would break a later
    training step. Buffers are swapped for copies, because quantisation observers update theirs in eval mode.
    """
    modules = [] if model is None else list(model.modules())
    modes = [module.training for module in modules]
    buffers = [(m, name, b) for m in modules for name, b in own_buffers(m).items() if type(b) is Tensor]
    with private_randomness(), torch.inference_mode(False), torch.no_grad(), eager():
        try:
            for module in modules:
                if module.training:
                    module.training = False  # eval() would run overrides that, like LoRA's, change weights
            for module, name, buffer in buffers:
                own_buffers(module)[name] = buffer.clone()
            yield
        finally:
            for module, mode in zip(modules, modes, strict=True):
                if module.training != mode:
                    module.training = mode
            for module, name, buffer in buffers:
                # A cache that grew stays, to agree with the attribute in which the module notes its size.
                if getattr(own_buffers(module)[name], "shape", buffer.shape) == buffer.shape:
                    own_buffers(module)[name] = buffer


@contextmanager
def hooked(hooks: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give modules a forward hook each, for the block alone."""
    with ExitStack() as stack:
        for module, hook in hooks.items():
            stack.enter_context(module.register_forward_hook(hook))
        yield


class Overrides:
    """Stand-ins for methods of modules. They shadow a method on the one object, and leave its class alone."""

    def __init__(self, methods: Mapping[nn.Module, Mapping[str, Callable[..., Any]]]) -> None:
        # By `id`, because the hash of a torchmetrics object changes with its state.
        self._modules = list(methods)
        self._methods = {id(module): own for module, own in methods.items()}
        self._displaced: dict[int, dict[str, Any]] = {}

    def install(self, modules: Iterable[nn.Module]) -> None:
        """Put the stand-ins of these modules in place."""
        for module in modules:
            own, methods = vars(module), self._methods[id(module)]
            self._displaced[id(module)] = {name: own[name] for name in methods if name in own}
            own.update(methods)

    def remove(self, modules: Iterable[nn.Module]) -> None:
        """Give these modules their own methods back."""
        for module in modules:
            if (displaced := self._displaced.pop(id(module), None)) is not None:
                for name in self._methods[id(module)]:
                    vars(module).pop(name, None)
                vars(module).update(displaced)

    def __enter__(self) -> None:
        self.install(self._modules)

    def __exit__(self, *error: object) -> None:
        self.remove(self._modules)


_MODULES_OWN = frozenset(vars(nn.Module()))


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Let the block work on copies of each module's lists, dicts and tensors, such as a metric's state."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    copies: dict[int, Any] = {}
    try:
        for own, before in saved:
            own.update(
                {name: _copy(value, copies) for name, value in before.items() if name not in _MODULES_OWN}
            )
        yield
    finally:
        for own, before in saved:
            own.clear()
            own.update(before)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is Tensor or isinstance(value, np.ndarray):
        copies[id(value)] = value.detach().clone() if isinstance(value, Tensor) else value.copy()
    elif type(value) in (list, dict, set, deque, defaultdict, OrderedDict, Counter):
        copies[id(value)] = own = copy.copy(value)
        for key in list(own) if isinstance(own, dict) else () if isinstance(own, set) else range(len(own)):
            own[key] = _copy(own[key], copies)
    return copies.get(id(value), value)
