"""Gradients that reach through frozen parts of a model and never touch a parameter's `.grad`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.model.compat import without_cudnn, without_reentrant_checkpoints
from lightning_xai.model.devices import any_kernel
from lightning_xai.model.inputs import widen
from lightning_xai.model.isolation import hooked
from lightning_xai.model.predictor import Predictor

_LOSS_SCALE = 32
_CASTS = (Tensor.long, Tensor.int, Tensor.to, Tensor.type)
_LOOKUPS = (F.embedding, F.embedding_bag, F.one_hot)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class _ThroughFrozenParts(TorchFunctionMode):
    """Keeps the graph alive inside the model's own `no_grad` and `inference_mode` blocks.

    Optionally it does so past `detach()` too. And it refuses a model that looks part of its input up in a
    table, where the gradient would say that this part does not matter.
    """

    def __init__(self, past_detach: bool) -> None:
        super().__init__()
        self._past_detach = past_detach
        self._codes: dict[int, Tensor] = {}  # integers that were made of values in the graph, by their `id`

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._past_detach and func in (Tensor.detach, torch.detach) and _in_graph(args):
            func = Tensor.clone
        if func is Tensor.requires_grad_ and _in_graph(args[0]):  # as when a step makes a tv_tensor
            return args[0]
        if func in _LOOKUPS and id(args[0]) in self._codes:
            raise ValueError(
                "The model casts part of its float input to integers and looks them up in an embedding, so "
                "that part has no gradient. Use occlusion or LIME with a TabularMasker, or pass the codes "
                "as a field of their own."
            )
        result = self._differentiably(func, args, kwargs)
        whole = isinstance(result, Tensor) and not result.is_floating_point()
        if whole and ((func in _CASTS and _in_graph(args[0])) or any(id(one) in self._codes for one in args)):
            self._codes[id(result)] = result
        return result

    def _differentiably(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self._differentiably(func, args, kwargs)
        if func in _RECURRENT:  # cuDNN refuses to differentiate these in eval mode
            with without_cudnn(), torch.enable_grad():
                return func(*args, **kwargs)
        if torch.is_grad_enabled() or func is Tensor.numpy or not _in_graph([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        with torch.enable_grad():
            return func(*args, **kwargs)


def _in_graph(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_in_graph, value))
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, nn.Parameter)


def differentiate(
    forward: Callable[[], tuple[Tensor, Sequence[Tensor]]], every_source: bool = True
) -> Sequence[Tensor | None]:
    """Return the gradients of a sum of scores.

    Args:
        forward: Runs the model; returns the scores and the tensors to differentiate by. It runs a second
            time if `detach()` cuts those off from the scores.
        every_source: Whether one tensor that is cut off is enough for the second run, or all must be.

    Returns:
        A gradient per tensor; None where the scores do not depend on it. For scores with several
        columns, the gradients of each column follow one another along the first axis.
    """
    try:
        return _differentiate(forward, every_source)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        return _differentiate(forward, every_source)  # as for `f /= f.norm()`, which validation allows


def _differentiate(
    forward: Callable[[], tuple[Tensor, Sequence[Tensor]]], every_source: bool
) -> Sequence[Tensor | None]:
    gradients: Sequence[Tensor | None] = ()
    for past_detach in (False, True):
        with torch.enable_grad():
            with without_reentrant_checkpoints(), _ThroughFrozenParts(past_detach):
                scores, sources = forward()
            gradients = [None] * len(sources)
            if scores.requires_grad and sources:
                with any_kernel():
                    gradients = _gradients(scores, sources)
        if (all if every_source else any)(gradient is not None for gradient in gradients):
            break
    return gradients


def _gradients(scores: Tensor, sources: Sequence[Tensor]) -> Sequence[Tensor | None]:
    if scores.ndim < 2:
        return torch.autograd.grad(scores.sum(), sources, allow_unused=True)
    each = [torch.autograd.grad(one, sources, retain_graph=True, allow_unused=True) for one in scores.sum(0)]
    return [None if own[0] is None else torch.cat(own) for own in zip(*each, strict=True)]


def _scaled(model: Predictor, logits: Tensor, objective: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the objective times a factor per sample that keeps its gradient in float16, and the factors."""
    if not model.is_half_precision:
        return objective(logits), logits.new_ones(len(logits))
    with torch.enable_grad():
        (slopes,) = torch.autograd.grad(objective(leaf := logits.detach().requires_grad_()).sum(), leaf)
    factors = (_LOSS_SCALE / slopes.abs().flatten(1).amax(1).clamp_min(1e-30)).log2().floor().exp2()
    return objective(logits) * factors, factors


def _unscaled(gradient: Tensor, factors: Tensor) -> Tensor:
    return widen(gradient) / factors.to(gradient.device).view(-1, *[1] * (gradient.ndim - 1))


def input_gradient(
    model: Predictor, inputs: Tensor, objective: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the logits of a batch, and the gradient of `objective(logits)` by the inputs."""
    source = widen(inputs).clone().requires_grad_()
    logits = factors = torch.empty(0)

    def forward() -> tuple[Tensor, list[Tensor]]:
        nonlocal logits, factors
        logits = model(source.clone())
        scores, factors = _scaled(model, logits, objective)
        return scores, [source]

    (gradient,) = differentiate(forward)
    if gradient is None:
        raise ValueError(
            "The model's output has no gradient by its inputs. It leaves torch on the way (through NumPy, "
            "`.data` or an integer cast). Pass a differentiable function "
            "(in a Trainer: Recorder(forward=...)), or use occlusion, which needs no gradient."
        )
    return logits.detach(), _unscaled(gradient, factors)


def embedding_gradient(
    model: Predictor, ids: Tensor, objective: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the logits of token ids, and the gradient by their embeddings, (*ids.shape, width)."""
    embeddings = (
        [] if model.module is None else [m for m in model.module.modules() if isinstance(m, nn.Embedding)]
    )
    sources: list[Tensor] = []
    logits, factors, turned = torch.empty(0), torch.empty(0), False

    def keep(module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        nonlocal turned
        # A multiple-choice model folds its choices into the batch, and a recurrent one may put time first.
        forms = (ids.reshape(-1, ids.shape[-1]), ids.transpose(0, -1))
        given = args[0].reshape(-1, args[0].shape[-1]) if args[0].ndim else args[0]
        matches = [given.shape == form.shape and torch.equal(given, form.to(given)) for form in forms]
        if sources or not any(matches):  # such as the embedding of positions
            return None
        turned = not matches[0]
        sources.append(output.detach().requires_grad_())
        return sources[0].clone()

    def forward() -> tuple[Tensor, list[Tensor]]:
        nonlocal logits, factors
        sources.clear()
        with hooked(dict.fromkeys(embeddings, keep)):
            logits = model(ids.clone())
        scores, factors = _scaled(model, logits, objective)
        return scores, sources

    (gradient,) = differentiate(forward) or [None]
    if gradient is None:
        raise ValueError(
            "Integer inputs have no gradient, and no nn.Embedding of the model looks them up. "
            "Pass the module itself and not a function, or use occlusion."
        )
    gradient = gradient.transpose(0, 1) if turned else gradient.reshape(*ids.shape, -1)
    return logits.detach(), _unscaled(gradient, factors)
