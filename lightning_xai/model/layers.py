"""Finding a model's feature maps, and reading their activations and gradients."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_xai.model.compat import uncompiled_name
from lightning_xai.model.gradients import differentiate
from lightning_xai.model.inputs import widen
from lightning_xai.model.isolation import hooked
from lightning_xai.model.predictor import Predictor
from lightning_xai.records.names import suggest

Layer = str | nn.Module
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = ("MaxPool", "AvgPool", "LPPool")
_MOST_PREFIX_TOKENS, _LIKELY_SITES = 16, 2


@dataclass(frozen=True)
class Site:
    """Where a feature map appears: one use of one module, and how its output is laid out."""

    name: str
    module: nn.Module
    use: int
    layout: Literal["channels_first", "channels_last", "tokens"]
    grid: tuple[int, ...]

    def as_map(self, values: Tensor) -> Tensor:
        """Return the module's output, or its gradient, as (N, channels, *grid)."""
        if self.layout == "tokens":
            values = values[:, -math.prod(self.grid) :].unflatten(1, self.grid)
        return widen(values if self.layout == "channels_first" else values.movedim(-1, 1))


def _named_layers(model: Predictor) -> dict[str, nn.Module]:
    if model.module is None or isinstance(model.module, torch.jit.ScriptModule):
        raise TypeError(
            "Grad-CAM reads a layer through hooks, so `model` must be an nn.Module that is not TorchScript. "
            "Pass the module itself, or use saliency or occlusion."
        )
    named = model.module.named_modules()
    hookable = ((name, module) for name, module in named if not isinstance(module, torch.jit.ScriptModule))
    return {uncompiled_name(name): module for name, module in hookable if name}


def _resolve(layer: Layer, layers: Mapping[str, nn.Module]) -> str:
    if isinstance(layer, nn.Module):
        matches = [name for name, module in layers.items() if module is layer]
    else:
        matches = [layer] if layer in layers else [name for name in layers if name.endswith(f".{layer}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"`layer` {layer!r} is ambiguous. Give its full name: {', '.join(matches[:6])}.")
    raise ValueError(f"`layer` must name a submodule of the model, got {layer!r}. {suggest(layer, layers)}")


def _first_tensor(output: Any) -> Tensor | None:
    first = output[0] if type(output) in (tuple, list) and output else output
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def _with_halvings(grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return a grid and those that patch merging makes of it."""
    grids = [grid]
    while max(grid) > 1:
        grids.append(tuple(size // 2 for size in grid))
        grid = tuple((size + 1) // 2 for size in grid)
        grids.append(grid)
    return grids


def _layout(shape: tuple[int, ...], grids: Sequence[tuple[int, ...]]) -> tuple[Any, tuple[int, ...]] | None:
    """Read an output's shape (without the batch axis) against the grids seen so far, the latest first."""
    for grid in grids:
        if shape[1:] == grid:
            return "channels_first", grid
        if len(grid) > 1 and shape[:-1] == grid:
            return "channels_last", grid
    if len(shape) == 2:
        fitting = [g for g in grids if len(g) > 1 and 0 <= shape[0] - math.prod(g) <= _MOST_PREFIX_TOKENS]
        if fitting:
            return "tokens", max(fitting, key=math.prod)
    return None


def _trace(model: Predictor, layers: Mapping[str, nn.Module], inputs: Tensor) -> list[Site]:
    """Run one sample, and list every output that is a feature map, in the order of finishing."""
    sites: list[Site] = []
    uses = dict.fromkeys(layers, 0)
    grids = _with_halvings(tuple(inputs.shape[2:] if inputs.ndim >= 4 else inputs.shape[1:]))
    convolved = False

    def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
        nonlocal grids, convolved
        uses[name] += 1
        values = _first_tensor(output)
        if values is None or values.ndim < 3 or len(values) != 1:
            return
        shape = tuple(values.shape[1:])
        pools = any(kind in type(module).__name__ for kind in _POOLS)
        if isinstance(module, (*_CONVOLUTIONS, nn.Upsample)) or (pools and convolved):
            grids, convolved = list(dict.fromkeys(_with_halvings(shape[1:]) + grids)), True
        if (found := _layout(shape, grids)) and math.prod(found[1]) > 1:
            sites.append(Site(name, module, uses[name] - 1, *found))

    with hooked({module: partial(note, name) for name, module in layers.items()}):
        model.rows(slice(1))(inputs[:1].clone())
    return sites


def find_sites(model: Predictor, inputs: Tensor, layer: Layer | Sequence[Layer] | None) -> list[Site]:
    """Return the sites of the named layers, or else the last feature map on which the output depends."""
    if (
        key := ("sites", inputs.shape[1:], tuple(layer) if isinstance(layer, list) else layer)
    ) not in model.memo:
        model.memo[key] = _find_sites(model, inputs, layer)
    sites: list[Site] = model.memo[key]
    return sites


def _find_sites(model: Predictor, inputs: Tensor, layer: Layer | Sequence[Layer] | None) -> list[Site]:
    layers = _named_layers(model)
    sites = _trace(model, layers, inputs)
    if layer is None:
        return [_last_feature_map(model, inputs, sites)]
    wanted = [layer] if isinstance(layer, str | nn.Module) else list(layer)
    if not wanted:
        raise ValueError("`layer` must name at least one layer, or be None to find one.")
    last_use = {site.name: site for site in sites}
    names = [_resolve(one, layers) for one in wanted]
    for name in names:
        if name not in last_use:
            raise ValueError(
                f"`layer` {name!r} gave no feature map: it did not run, or its output has no positions. "
                f"The last layers that give one are {list(last_use)[-4:]}."
            )
    return [last_use[name] for name in dict.fromkeys(names)]


def _last_feature_map(model: Predictor, inputs: Tensor, sites: Sequence[Site]) -> Site:
    def suits(site: Site) -> bool:
        kind = type(site.module).__name__
        # In a transformer, only a norm layer is sure to hold the token stream, not keys or attention.
        return "Norm" in kind if site.layout == "tokens" else "Adaptive" not in kind

    candidates = [site for site in sites if suits(site)] or sites
    one = model.rows(slice(1))
    for some in (candidates[-_LIKELY_SITES:], candidates):  # the last few need only a short backward pass
        _, read = read_sites(one, inputs[:1], some, lambda logits: logits[:, 0], every_site=False)
        connected = [(site, g) for site, (_, g) in zip(some, read, strict=True) if g is not None]
        if any(bool(gradient.any()) for _, gradient in connected):
            break
    if not connected:
        raise ValueError(
            "Grad-CAM found no layer with a feature map on which the output depends. It needs convolutions "
            "or image patches; for other models use saliency or occlusion."
        )
    # After a transformer's last attention the patches no longer matter. A head of zeros hides this.
    live = [site for site, gradient in connected if bool(gradient.any())]
    return live[-1] if live else connected[-1][0]


def read_sites(
    model: Predictor,
    inputs: Tensor,
    sites: Sequence[Site],
    objective: Callable[[Tensor], Tensor],
    every_site: bool = True,
) -> tuple[Tensor, list[tuple[Tensor, Tensor | None]]]:
    """Return a batch's logits, and at each site the activation and the gradient of `objective(logits)`."""
    wanted = {(site.module, site.use) for site in sites}
    kept: dict[tuple[nn.Module, int], Tensor] = {}
    uses: dict[nn.Module, int] = {}
    logits = torch.empty(0)

    def keep(module: nn.Module, args: Any, output: Any) -> Any:
        uses[module] = uses.get(module, -1) + 1
        values = _first_tensor(output)
        if (module, uses[module]) not in wanted or values is None:
            return None
        kept[module, uses[module]] = values if values.requires_grad else values.detach().requires_grad_()
        copy = kept[module, uses[module]].clone()  # for an in-place ReLU to overwrite
        return copy if values is output else type(output)([copy, *output[1:]])

    def forward() -> tuple[Tensor, list[Tensor]]:
        nonlocal logits
        uses.clear()
        with hooked({site.module: keep for site in sites}):
            logits = model(inputs.clone())
        return objective(logits), [kept[site.module, site.use] for site in sites]

    gradients = differentiate(forward, every_site)
    return logits.detach(), [
        (site.as_map(kept[site.module, site.use].detach()), None if grad is None else site.as_map(grad))
        for site, grad in zip(sites, gradients, strict=True)
    ]
